"""Works out how to meet a failure again, which is what a failure file holds."""

from gymnasium.vector import AutoresetMode

from stepwell._backends.handle import Future
from stepwell._pool.env_states import EnvStates
from stepwell._pool.rollouts.future import RolloutFuture
from stepwell._protocol.commands import Reset, Step
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.replies import Failure
from stepwell._protocol.state import Episode, FailedCall, History, Reproducer, Start
from stepwell._worker.envs.managed import episode_seed


def reproducer_of(call: FailedCall, episode: Episode | str, history: History) -> Reproducer | str:
    """Return how to meet a failure of `call` after `episode`, or the reason why that is unknown."""
    reset, settings = call.reset, history.settings
    if settings.obstacle:
        return settings.obstacle
    if reset is not None and reset.options is None:
        reset = reset._replace(options=settings.reset_options)
    if reset is not None and (reset.seed is not None or isinstance(episode, str)):
        latest = call.carried or history.carried
        values = (latest and latest.values) or {}
        return Reproducer(Episode(reset, list(settings)), [], carried=values)
    if isinstance(episode, str):
        return episode
    # An unseeded reset depends on where the episode before it left the generator.
    options, values = reset.options if reset else None, history.values_for(episode)
    return Reproducer(episode, call.actions, reset is not None, options, values)


def call_during(
    failure: Failure, future: Future, states: EnvStates, config: WorkerConfig
) -> FailedCall | None:
    """Return the call in which a worker died or hung, if it is known. Roll the table back first."""
    env_id, env_ids = failure.env_id, future.part.env_ids
    command = future.next_step if type(future) is RolloutFuture else future.command
    if env_id is None or env_id not in env_ids or not isinstance(command, Step | Reset):
        return None
    position = env_ids.index(env_id)
    actions, seed, options, root = [], None, None, states.histories[env_id].root_seed
    if isinstance(command, Reset):
        seed, options = command.seeds[position], command.options[position]
        root = command.root_seeds[position]
    elif config.autoreset_mode is not AutoresetMode.NEXT_STEP or failure.stage is Stage.STEP:
        assert states.journal is not None
        actions = [list(states.journal.codec.unpack(command.actions))[position]]
    if config.seeds_by_episode and root is not None:
        episode = int(states.table.episodes[env_id]) + 1 if seed is None else 0
        seed = episode_seed(root, env_id, episode)
    return FailedCall(actions, None if failure.stage is Stage.STEP else Start(seed, None, options))
