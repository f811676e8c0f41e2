"""The public engine."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.util import Finalize
from time import perf_counter
from types import MappingProxyType, TracebackType
from typing import Any, NoReturn, Self, TypeVar, Unpack

import numpy as np
from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from stepwell._backends.handle import Future
from stepwell._buffers.actions import ActionCodec
from stepwell._buffers.agents import Agents, KnownAgents, OpenAgents, acting_masks, fold_actions
from stepwell._buffers.tree import Tree
from stepwell._errors import error_of
from stepwell._pool import assembly
from stepwell._pool.batch import Batch, PlacedOverflow, overflows_of
from stepwell._pool.closing import log_all, shut_down, shut_down_quietly
from stepwell._pool.commands import CommandBuilder, Seed
from stepwell._pool.multi_agent_batch import MultiAgentBatch
from stepwell._pool.options import PoolOptions, ResetOptions, resolve
from stepwell._pool.partition import EnvIds, EnvSubset, read_only
from stepwell._pool.pending import PendingSteps, SentPart
from stepwell._pool.pending_call import PendingCall, Waiter, results_of
from stepwell._pool.plan import StepPlan
from stepwell._pool.playing import Plays, Progress, progress_of
from stepwell._pool.rollouts.collector import Collector, Finish, Policy, PolicyIn
from stepwell._pool.rollouts.rollout import Rollout
from stepwell._pool.spaces import agree_on_shapes, agree_on_spaces
from stepwell._pool.statistics import EnvStatus, Statistics, times
from stepwell._pool.storage import checkpoint, failure_file
from stepwell._pool.storage import snapshot as snapshots
from stepwell._pool.storage.archive import File, name_of
from stepwell._protocol.commands import Run
from stepwell._protocol.settings import call_arguments
from stepwell._protocol.state import EnvState
from stepwell._util.arguments import one_each, whole_number
from stepwell._worker.rollouts.actors import actions_of

EnvFactory = Callable[[], Any]
"""A function that builds one environment."""
_Result = TypeVar("_Result")


class Pool:
    """Steps environments in parallel: all at once, any subset, or whichever are ready first.

    Wherever `env_ids` is given, values and results have an entry for each id, in that order.
    `None` means all. A pool is for one thread at a time. A call takes effect whole or not at all,
    whenever Ctrl-C or another signal comes, except that with `workers=0` Ctrl-C stops an
    environment at once.

    Example:
        >>> import gymnasium, stepwell
        >>> with stepwell.Pool([lambda: gymnasium.make("CartPole-v1")] * 4) as pool:
        ...     _ = pool.reset(seed=0)
        ...     pool.step([0, 1], env_ids=[3, 1]).obs.shape
        (2, 4)

    Args:
        env_fns: Functions that each build one environment.
        **options: See `PoolOptions`.

    Attributes:
        options: The value of every option, read-only.
        worker_of: The index of the worker that holds each environment.
        blocks: The ranges of environments whose work is done in order and becomes ready together:
            those of each worker or, with threads or async environments, each one alone.
        reward_space: The space of one environment's rewards, or `None` without `vector_rewards`.
        possible_agents: `None` for single-agent environments; empty if they name none.
        metadata: The metadata of environment 0. `render_mode` and `spec` are its too.
    """

    __module__ = "stepwell"

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Unpack[PoolOptions]) -> None:
        options = resolve(options)
        factories = assembly.checked_factories(env_fns)
        if isinstance(options["reset_options"], list | tuple):
            one_each(options["reset_options"], len(factories), "reset_options")
        self._group = group = assembly.new_group(factories, options)
        # Unlike `weakref.finalize`, this is skipped in forks, and at exit it runs before
        # `multiprocessing` terminates its daemons.
        self._finalizer = Finalize(self, shut_down_quietly, (group,), exitpriority=10)
        try:
            descriptions = group.build(factories)
            agree = agree_on_shapes if options["lenient"] else agree_on_spaces
            self._spaces = spaces = agree(descriptions, options)
            self._schema = assembly.new_schema(spaces, group.config)
            group.attach(self._schema)
        except BaseException:
            self._finalizer.cancel()
            shut_down(group, patience=0)
            raise

        if options["failure_dir"]:
            write = partial(failure_file.write, options, factories, descriptions)
            group.failures.write_failure = write
        self._guard, self._states, self._partition = group.guard, group.states, group.partition
        codec, by_episode = ActionCodec(spaces.single_action), group.config.seeds_by_episode
        self._commands = CommandBuilder(group.backend, codec, self._states.histories, by_episode)
        self._pending = PendingSteps(group)
        self._waiter = Waiter(group, partial(_closed_error, options["lenient"]))
        self._built_at, self._waited = perf_counter(), 0.0

        self._agents: Agents | None = None
        self.possible_agents: tuple[Any, ...] | None = None
        if descriptions[0].multi_agent:
            agent_spaces = descriptions[0].agent_spaces
            self._agents = KnownAgents(agent_spaces) if agent_spaces else OpenAgents()
            self.possible_agents = agent_spaces.agents if agent_spaces else ()
        self._plan = group.plan = StepPlan.of(weakref.proxy(group), self._schema, options["copy"])
        self._collector = Collector(group, self._schema, self._agents)
        actions = Tree(self._schema.action_space)
        self._plays = Plays(group, actions, self._agents)

        self.closed = False
        self.options: Mapping[str, Any] = MappingProxyType(options)
        self.num_envs = len(factories)
        self.env_ids = self._partition.everyone.array
        self.worker_of = read_only(group.real_partition.worker_of)
        self.blocks = tuple(self._partition.blocks)
        self.autoreset_mode = group.config.autoreset_mode
        self.single_observation_space = spaces.single_observation
        self.single_action_space = spaces.single_action
        self.reward_space = spaces.reward
        self.metadata = descriptions[0].metadata
        self.render_mode = descriptions[0].render_mode
        self.spec = descriptions[0].spec
        if options["reset_options"] is not None:
            try:
                self.set_reset_options(options["reset_options"])
            except BaseException:
                log_all(self._close(0))
                raise

    @property
    def observation_space(self) -> Space[Any]:
        """The space of a batch of observations, with a row for every environment."""
        return self._spaces.observation

    @property
    def action_space(self) -> Space[Any]:
        """The space of a batch of actions, with a row for every environment."""
        return self._spaces.action

    def reset(
        self, env_ids: EnvIds = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        """Start new episodes, and return their first observations.

        Args:
            env_ids: The environments to reset.
            seed: An int, or one for each. With `"index"` seeding, an int gives environment `i` the
                seed `seed + i`. With `"episode"` seeding, these are roots from which seeds come.
            options: A dict for all of them, or one for each, in place of `reset_options`.
        """
        with self._guard:
            # After a failure in `recv`, others may still be in flight. A reset abandons them.
            has_failed = bool(self._pending.of_env) and any(self._states.need_reset.values())
            subset = self._select_to_write(env_ids, may_be_pending=has_failed)
            futures = self._commands.reset(subset, seed, options)
            if has_failed:
                self._pending.remove(subset.env_ids)
            return self._run(subset, futures)

    def step(self, actions: Any, env_ids: EnvIds = None) -> Batch:
        """Step these environments and return their results, whatever else is in flight.

        Args:
            actions: A batch, nested like the action space. For several agents, a batch for each
                agent in a dict, or a dict for each row.
            env_ids: The environments to step.
        """
        plan = self._plan if env_ids is None else None
        if plan and (batch := plan.step(actions, self._finish_step)) is not None:
            return batch
        with self._guard:
            subset = self._select_to_write(env_ids)
            batch = self._run(subset, self._step_futures(subset, actions))
            if plan and type(actions) is np.ndarray:
                plan.begin()
            return batch

    def send(self, actions: Any, env_ids: EnvIds = None) -> PendingCall[Batch]:
        """Start a step, whose results come from `recv` or from the future that this returns.

        The actions are copied at once.
        """
        with self._guard:
            subset = self._select_to_write(env_ids, may_be_held=True)
            futures = self._step_futures(subset, actions)
            parts = self._pending.start(subset, futures, self._waiter.submit)
            return PendingCall(self._waiter, parts, self._receive)

    def send_reset(
        self, env_ids: EnvIds = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> PendingCall[Batch]:
        """Start a `reset`, whose results come from `recv` or from the future that this returns."""
        with self._guard:
            subset = self._select_to_write(env_ids, may_be_held=True)
            futures = self._commands.reset(subset, seed, options)
            parts = self._pending.start(subset, futures, self._waiter.submit)
            return PendingCall(self._waiter, parts, self._receive)

    def recv(
        self,
        min_envs: int | None = None,
        max_envs: int | None = None,
        timeout: float | None = None,
        *,
        env_ids: EnvIds = None,
    ) -> Batch:
        """Return the results that are ready, those sent earliest first.

        To keep every worker busy, answer whichever environments come back:

            pool.send_reset()
            while training:
                batch = pool.recv(min_envs=8)
                pool.send(policy(batch.obs), batch.env_ids)

        Args:
            min_envs: How many to wait for. By default all in flight, or `max_envs` if fewer.
            max_envs: How many to take at most. The rest stay in flight.
            timeout: Seconds to wait before raising `TimeoutError`, which loses nothing.
            env_ids: In place of the two counts: wait for just these, which one `send` was given.
        """
        with self._guard:
            subset, start = self._select_to_write(env_ids, may_be_pending=True), perf_counter()
            if self._plays.has_played:
                self._refuse_plays()
            if env_ids is None:
                taken = self._pending.take_ready(min_envs, max_envs, timeout)
            elif min_envs is None and max_envs is None:
                taken = self._pending.take_send(subset, timeout)
            else:
                raise ValueError("give recv either env_ids, or min_envs and max_envs")
            self._waited += perf_counter() - start
            return self._batch(*taken)

    def wait(
        self,
        futures: Iterable[PendingCall[_Result]],
        count: int | None = None,
        timeout: float | None = None,
    ) -> list[PendingCall[_Result]]:
        """Wait until `count` of these futures are done, and return all that are, in their order.

        It takes no result. It returns early, with fewer, if one has failed, after `timeout`, or
        at `wake`.

        Args:
            futures: What `send` and the other `send_` methods of this pool have returned.
            count: How many to wait for. By default all.
            timeout: Seconds to wait at most.
        """
        calls = list(futures)
        count = len(calls) if count is None else whole_number(count, "count", 0)
        if count > len(calls):
            raise ValueError(f"count={count} is more than the {len(calls)} futures")
        with self._guard:
            start = perf_counter()
            done = self._waiter.wait(calls, count, timeout)
            self._waited += perf_counter() - start
            return done

    def wake(self) -> None:
        """End the `wait` that is running, or else the next that would block. Any thread may."""
        self._waiter.wake()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Hold back what is sent within this block, and start it all at the end or before any wait.

        With threads, async environments or Ray, many small sends then travel as one message.
        """
        outer = self._waiter.held
        self._waiter.held = outer or []
        try:
            yield
        finally:
            with self._guard:
                self._waiter.submit_held(None if outer is None else [])

    def collect(
        self,
        policy: Policy,
        steps: int,
        *,
        env_ids: EnvIds = None,
        inputs: Any = None,
        state: Any = None,
        policy_in: PolicyIn = "workers",
        groups: int | None = None,
    ) -> Rollout:
        """Take many steps with a policy, in which no worker waits for another or for the caller.

        The results are those of as many calls of `step`, and the pool goes on from there:

            rollout = pool.collect(lambda obs, ids, starts: (obs @ weights).argmax(1), 128)

        Each worker gets a copy of the policy with every call, so it is never stale, and what it
        changes in itself is lost. A random generator within it is seeded anew in each copy.

        Args:
            policy: Called as `policy(obs, env_ids, episode_start)` with one worker's rows. Returns
                their actions, or a `PolicyOutput`. If it raises, so does this call, and the error's
                `steps_taken` says by `env_id` how far each got.
            steps: How many each environment takes.
            env_ids: The environments to step.
            inputs: `[steps, envs, ...]`, or a dict of such. The policy gets its rows for the step
                as the keyword `inputs`. Send noise this way, and any number of workers acts alike.
            state: `[envs, ...]`, or a dict or tuple of such, for a recurrent policy. It gets its
                rows as the keyword `state`, and returns the next in a `PolicyOutput`.
            policy_in: `"caller"` runs the policy itself in this process, for a GPU or for one that
                can't be pickled. It serves each worker that is ready while the others step.
            groups: With the policy in the caller, joins the workers into this many groups, and
                calls it with all the rows of a group. Use 1 or 2 if a call costs more than a step.
        """
        with self._guard:
            subset = self._select_to_write(env_ids)
            arguments = policy, steps, inputs, state, policy_in, groups
            finish = self._collector.collect(subset, *arguments)
            return self._finish_rollout(finish)

    def send_collect(
        self,
        policy: Policy,
        steps: int,
        *,
        env_ids: EnvIds = None,
        inputs: Any = None,
        state: Any = None,
        policy_in: PolicyIn = "workers",
        groups: int | None = None,
    ) -> PendingCall[Rollout]:
        """Start a `collect` without waiting for it, so as to learn from the last one meanwhile.

        Later calls for the same workers run after it. With `policy_in="caller"` or `workers=0`
        nothing can run meanwhile, so the steps are taken before this returns.
        """
        with self._guard:
            subset = self._select_to_write(env_ids)
            arguments = policy, steps, inputs, state, policy_in, groups
            finish = self._collector.collect(subset, *arguments)
            if finish.futures:
                self._group.leave_running(finish.futures)
            return PendingCall(
                self._waiter,
                finish.futures,
                lambda _, timeout: self._finish_rollout(finish, timeout),
            )

    def send_play(
        self, source: Any, env_ids: EnvIds = None, *, chunked: bool = False
    ) -> dict[int, PendingCall[list[Progress]]]:
        """Start steps that stop at the end of an episode, and of which only the outcome is kept.

        It needs `autoreset_mode="Disabled"`. Chunks and policies bypass the journal, so they can't
        go with `on_failure="replay"`, `save` or `snapshot`.

        Args:
            source: The actions for one step, as a policy returns them. Or a policy, as for
                `collect`, which each worker follows until one of its episodes ends. A pool takes
                one policy, and each worker keeps its copy.
            env_ids: The environments to step. They are in flight until their result is taken.
            chunked: Whether the actions, or those of the policy, are `[rows, steps, ...]`.

        Returns:
            By index in `blocks`, the future of a `Progress` for each of its environments.
        """
        with self._guard:
            subset = self._select_to_write(env_ids, may_be_held=True)
            if self.autoreset_mode is not AutoresetMode.DISABLED:
                raise ValueError('send_play needs autoreset_mode="Disabled"')
            source = source if callable(source) else actions_of(source)
            if chunked or callable(source):
                futures = self._plays.futures(subset, source, chunked)
            else:
                futures = self._step_futures(subset, source)
            return {
                it.part.worker: PendingCall(self._waiter, [it], self._progress)
                for it in self._pending.start(subset, futures, self._waiter.submit)
            }

    def step_many(self, actions: Any, env_ids: EnvIds = None) -> Rollout:
        """Take many steps whose actions are known already, and wait only once.

        Args:
            actions: `[steps, envs, ...]` at each leaf of the action space, or a list of batches.
                For several agents, every one of `possible_agents` needs an action at every step.
            env_ids: The environments to step.
        """
        with self._guard:
            subset = self._select_to_write(env_ids)
            return self._finish_rollout(self._collector.step_many(subset, actions))

    @property
    def in_flight(self) -> tuple[int, ...]:
        """The environments that were sent work and not yet received, earliest first."""
        return self._pending.in_order()

    @property
    def needs_reset(self) -> Mapping[int, str]:
        """The environments that can't be stepped until a reset, each with any failure's cause."""
        return self._states.need_reset.copy()

    def discard(self, env_ids: EnvIds = None) -> None:
        """Forget work in flight. It still runs, before any that is sent later."""
        with self._guard:
            self._refuse_in_handler()
            self._pending.remove(self._partition.select(env_ids).env_ids)

    def observe(self, env_ids: EnvIds = None) -> Any:
        """Return the latest observations, without stepping."""
        with self._guard:
            where = self._select_to_read(env_ids).where
            rows = self._states.table.buffers.observations.read(where, self.options["copy"])
            return self._agents.observations(rows)[0] if self._agents else rows

    def ended(self, env_ids: EnvIds = None) -> NDArray[np.bool_]:
        """Return, for each environment, whether its latest step ended its episode."""
        with self._guard:
            where, buffers = self._select_to_read(env_ids).where, self._states.table.buffers
            flags: NDArray[np.bool_] = buffers.terminated[where] | buffers.truncated[where]
            return flags

    def agent_mask(self, env_ids: EnvIds = None) -> dict[Any, NDArray[np.bool_]]:
        """Return, by agent, whether the next step of each environment uses its action."""
        with self._guard:
            return self._agent_mask(self._select(env_ids))

    def rebuild(self, env_ids: EnvIds = None) -> None:
        """Close these instances. Their next reset, which must come before a step, builds anew."""
        self.send_rebuild(env_ids).result()

    def send_rebuild(self, env_ids: EnvIds = None) -> PendingCall[None]:
        """Start a `rebuild` without waiting for the instances to close."""
        with self._guard:
            subset = self._select_to_write(env_ids)
            self._group.wait_for_writes(subset)  # A discarded reset would make them steppable.
            futures = self._commands.rebuild(subset)
            self._states.require_reset(subset.env_ids)
            self._waiter.submit(futures)
            return PendingCall(self._waiter, futures, self._wait)

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        env_ids: EnvIds = None,
    ) -> tuple[Any, ...]:
        """Call a method on the live instances, and return each result.

        An attribute that is no method is returned as it is. A call that changes an environment is
        repeated on its spares and rebuilt instances. For one that must not be, choose `map`.
        """
        return self._ask(env_ids, self._call_futures, name, args, kwargs, None)

    def send_call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        env_ids: EnvIds = None,
        repeat: bool | None = None,
    ) -> PendingCall[tuple[Any, ...]]:
        """Start a `call` without waiting for it, when there is other work to do meanwhile.

        With `repeat=True` it is a `broadcast`. With `False`, no other instance ever gets it.
        """
        with self._guard:
            futures = self._call_futures(self._select_for_call(env_ids), name, args, kwargs, repeat)
            self._waiter.submit(futures)
            return PendingCall(self._waiter, futures, self._results)

    def broadcast(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        env_ids: EnvIds = None,
    ) -> tuple[Any, ...]:
        """Call a method that changes a setting, so that spares and rebuilt instances get it too.

        Only the latest call is kept among those that differ in a last number or array alone. So
        `broadcast("set_param", ("wind", 2))` replaces an earlier wind, and not an earlier gravity.
        """
        return self._ask(env_ids, self._commands.broadcast, name, args, kwargs)

    def map(self, function: Callable[[Any], Any], *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Run `function(env)` in the workers, when no one method or attribute gives the answer."""
        return self._ask(env_ids, self._commands.map, function)

    def get_attr(self, name: str, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute through any wrappers, when it must not be called even if it can be."""
        return self._ask(env_ids, self._commands.get_attr, name)

    def set_attr(self, name: str, values: Any, *, env_ids: EnvIds = None) -> None:
        """Set an attribute, on later instances too. A list or tuple holds a value for each."""
        self._ask(env_ids, self._commands.set_attr, name, values)

    def set_reset_options(self, options: ResetOptions, *, env_ids: EnvIds = None) -> None:
        """Change `reset_options`, from each environment's next episode on. `None` clears them."""
        self._ask(env_ids, self._commands.set_reset_options, options)

    def render(self, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return what each environment's `render` does."""
        return self.call("render", env_ids=env_ids)

    def statistics(self) -> Statistics:
        """Return counts of failures, and where the time went. It still answers after `close`."""
        if not self.closed:
            elapsed = perf_counter() - self._built_at
            waited = self._waited + (self._plan.waited if self._plan else 0)
            self._times = times(self._states.table, self._partition.blocks, elapsed, waited)
        return Statistics(**self._group.failures.counts(), **self._times)

    def status(self, env_id: int) -> EnvStatus:
        """Return one environment's failures and their causes, as far as replies have shown."""
        if not 0 <= env_id < self.num_envs:
            raise ValueError(f"there is no environment {env_id}: ids run to {self.num_envs - 1}")
        episodes = int(self._states.table.episodes[env_id])
        return self._group.failures.status(env_id, episodes, self._group.carry_log.against_spares)

    def save(self, path: File) -> None:
        """Write every running episode, with its settings and carried state. Needs `journal=True`.

        `path` may be a file that is open in binary mode. Any other is replaced as a whole or not at
        all. It waits for any steps in flight, and saves the state after them, so a signal handler
        may call it at any time.
        """
        with self._guard:
            self._require_journal("save")
            self._group.wait_for_writes(self._partition.everyone)
            checkpoint.save(path, self._group, self._schema)

    def restore(self, path: File) -> Batch:
        """Replay the episodes of a checkpoint, so that the run goes on as it would have.

        The pool must have been built from the same factories, with any number of workers.

        Returns:
            The observations at the checkpoint, and the flags of episodes that had just ended.

        Raises:
            ValueError: The file can't be used. Nothing has changed.
            ReplayError: Some environments did not repeat their episodes, and must be reset.
        """
        with self._guard:
            everyone = self._select_to_write(None)
            self._require_journal("restore")
            self._group.wait_for_writes(everyone)
            saved = checkpoint.load(path, self._group, self._schema)
            return self._restore(name_of(path), everyone, saved, keeps_histories=False)

    def snapshot(self, env_id: int) -> snapshots.Snapshot:
        """Return one environment's running episode, for `load_snapshot`. Needs `journal=True`."""
        with self._guard:
            self._require_journal("snapshot")
            subset = self._select_to_read([env_id])
            self._states.check_steppable(subset.env_ids, before="a snapshot")
            return snapshots.take(subset.env_ids[0], self._group, self._schema)

    def load_snapshot(self, snapshot: snapshots.Snapshot, env_ids: EnvIds = None) -> Batch:
        """Have these environments go on as the snapshot's source would, until the episode ends.

        Each runs the episode again from its start. Its later episodes have its own seeds, settings
        and carried state. The result and the errors are as for `restore`.
        """
        with self._guard:
            subset = self._select_to_write(env_ids)
            self._require_journal("load_snapshot")
            self._group.wait_for_writes(subset)
            saved = snapshots.load(snapshot, subset.env_ids, self._group, self._schema)
            return self._restore(snapshots.NAME, subset, saved, keeps_histories=True)

    def close(self, timeout: float | None = None) -> None:
        """Close every environment and end the workers. It may be called again.

        Args:
            timeout: Seconds to let work in flight go on, which is 3 s at most for one call. The
                environments' own closing has `close_timeout`.
        """
        errors = self._close(timeout)
        if errors and not self._group.config.failure_policy.restarts:
            raise errors[0]
        log_all(errors)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            log_all(self._close(None))  # They must not hide the error that is on its way.

    def __repr__(self) -> str:
        return f"Pool(num_envs={self.num_envs}, workers={len(self._group.real_partition.blocks)})"

    def __getstate__(self) -> NoReturn:
        raise error_of(
            (TypeError, RuntimeError),
            "a pool can't be copied or pickled; stepwell.SyncVectorEnv can, and save() and "
            "restore() carry episodes from one pool to another",
        )

    def _close(self, patience: float | None) -> list[BaseException]:
        if self.closed or not self._finalizer.still_active():
            return []
        if not self._group.background.stop(partial(self._close, patience)):
            return []
        with self._guard:
            self.statistics()
            self.closed = True
            self._finalizer.cancel()
            self._waiter.close()
            return shut_down(self._group, patience)

    def _check_open(self) -> None:
        if self.closed:
            raise self._waiter.closed_error()

    def _refuse_in_handler(self) -> None:
        if self._guard.nested:
            raise RuntimeError(
                "a signal handler can't step, reset or receive while the call that it interrupted "
                "is still waiting; set a flag, and act after that call"
            )

    def _require_journal(self, method: str) -> None:
        self._waiter.begin()
        if not self._group.config.journal:
            raise ValueError(f"{method} needs a pool that was built with journal=True")
        if self._plays.has_played:
            raise ValueError(f"{method} needs every step, and the journal lacks those of send_play")

    def _refuse_plays(self) -> None:
        if any([type(part.command) is Run for part in self._pending.of_env.values()]):
            raise ValueError("recv can't take the work of send_play; ask its futures first")

    def _select(self, env_ids: EnvIds) -> EnvSubset:
        """Return these environments, none of which may be in flight."""
        self._waiter.begin()
        subset = self._partition.select(env_ids)
        self._pending.check_free(subset.env_ids)
        return subset

    def _select_for_call(self, env_ids: EnvIds) -> EnvSubset:
        self._check_open()
        subset = self._partition.select(env_ids)
        if not self.options["lenient"]:
            self._pending.check_free(subset.env_ids)
        return subset

    def _select_to_read(self, env_ids: EnvIds) -> EnvSubset:
        subset = self._select(env_ids)
        self._group.wait_for_writes(subset)
        return subset

    def _select_to_write(
        self, env_ids: EnvIds, may_be_pending: bool = False, may_be_held: bool = False
    ) -> EnvSubset:
        if self.closed or self._guard.nested or self._waiter.held:
            self._check_open()
            self._refuse_in_handler()
            self._waiter.begin(is_waiting=not may_be_held)
        subset = self._partition.everyone if env_ids is None else self._partition.select(env_ids)
        if self._pending.of_env and not may_be_pending:
            self._pending.check_free(subset.env_ids)
        return subset

    def _agent_mask(self, subset: EnvSubset) -> dict[Any, NDArray[np.bool_]]:
        if self._agents is None:
            raise TypeError("these environments have a single agent")
        self._group.wait_for_writes(subset)
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        return acting_masks(self._agents, self._states.table.buffers, subset.where, same_step)

    def _step_futures(self, subset: EnvSubset, actions: Any) -> list[Future]:
        if self._states.need_reset:
            self._states.check_steppable(subset.env_ids, self._group.being_reset)
        if self._agents:
            acting = partial(self._agent_mask, subset)
            actions = fold_actions(self._agents, actions, subset.env_ids, acting)
        return self._commands.step(subset, actions)

    def _run(self, subset: EnvSubset, futures: list[Future]) -> Batch:
        """Submit steps or resets, and return their results."""
        start = perf_counter()
        self._group.submit(futures)
        return self._await(subset, futures, start)

    def _finish_step(self, futures: list[Future]) -> Batch:
        """Return the results of a step that the plan has begun, and turn the plan on again."""
        assert self._plan is not None
        self._check_open()
        batch = self._await(self._partition.everyone, futures, perf_counter())
        self._plan.begin()
        return batch

    def _await(self, subset: EnvSubset, futures: list[Future], start: float) -> Batch:
        if error := self._group.wait(futures):
            self._states.require_reset(subset.env_ids, error)  # Their results are lost.
            raise error
        self._waited += perf_counter() - start
        return self._batch(subset, overflows_of(futures))

    def _restore(
        self, name: str, subset: EnvSubset, saved: list[EnvState], keeps_histories: bool
    ) -> Batch:
        """Bring these environments to states from a checkpoint or a snapshot."""
        futures = self._commands.restore(subset, saved, keeps_histories)
        self._states.begin_restoring(subset.env_ids, saved, keeps_histories)
        self._group.submit(futures)
        self._wait(futures)
        if self._states.unrestored:
            raise checkpoint.unrestored_error(name, self._states.unrestored)
        self._states.end_restoring()
        return self._batch(subset, overflows_of(futures))

    def _take(self, parts: list[SentPart], timeout: float | None) -> list[PlacedOverflow]:
        self._refuse_in_handler()
        start = perf_counter()
        overflows = self._pending.take(parts, timeout)
        self._waited += perf_counter() - start
        return overflows

    def _receive(self, parts: list[SentPart], timeout: float | None) -> Batch:
        return self._batch(parts[0].sent, self._take(parts, timeout))

    def _progress(self, parts: list[SentPart], timeout: float | None) -> list[Progress]:
        (sent,), overflows = parts, self._take(parts, timeout)
        if type(sent.command) is Run:
            return self._plays.progress(sent)
        own = self._partition.select(sent.part.env_ids)
        rows = range(len(own.env_ids))
        return progress_of(self._batch(own, [(rows, overflow) for _, overflow in overflows]))

    def _ask(
        self, env_ids: EnvIds, build: Callable[..., list[Future]], *arguments: Any
    ) -> tuple[Any, ...]:
        with self._guard:
            self._waiter.begin()
            futures = build(self._select_for_call(env_ids), *arguments)
            self._group.submit(futures)
            return self._results(futures)

    def _call_futures(
        self,
        subset: EnvSubset,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        repeat: bool | None,
    ) -> list[Future]:
        args, kwargs = call_arguments(name, args, kwargs)
        may_matter = name != "render" and (args or kwargs or self._group.config.replaces_instances)
        if repeat or (repeat is None and may_matter):
            return self._commands.broadcast(subset, name, args, kwargs, is_tentative=not repeat)
        return self._commands.call(subset, name, args, kwargs)

    def _wait(self, futures: list[Future], timeout: float | None = None) -> None:
        if error := self._group.wait(futures, timeout):
            raise error

    def _results(self, futures: list[Future], timeout: float | None = None) -> tuple[Any, ...]:
        self._wait(futures, timeout)
        return results_of(futures)

    def _finish_rollout(self, finish: Finish, timeout: float | None = None) -> Rollout:
        start = perf_counter()
        try:
            rollout = finish(timeout)
        except BaseException:
            if finish.futures and not self.closed:  # It was interrupted, and its workers go on.
                self._group.leave_running(finish.futures)
            raise
        self._waited += perf_counter() - start
        return rollout

    def _batch(self, subset: EnvSubset, overflows: list[PlacedOverflow]) -> Batch:
        """Copy these environments' rows out of the table."""
        reader = self._states.records
        if subset.readers is None or (reader.layouts and not subset.reads_records):
            subset.reads_records = has_records = bool(reader.layouts)
            buffers = self._states.table.buffers
            subset.readers = buffers.readers(subset.where, self.options["copy"], has_records)
        results: Any = map(operator.call, subset.readers)
        rows = Batch(subset.array, reader, overflows, *results)
        if self._agents is None:
            return rows
        return MultiAgentBatch(rows, self._agents, self.autoreset_mode is AutoresetMode.SAME_STEP)


def _closed_error(is_lenient: bool) -> Exception:
    if is_lenient:  # A closed pipe, as in SB3, raises `OSError`.
        return error_of((ClosedEnvironmentError, OSError), "the pool is closed")
    return ClosedEnvironmentError("the pool is closed")
