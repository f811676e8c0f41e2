"""The public engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from time import perf_counter
from types import TracebackType
from typing import Any, Self, Unpack

import numpy as np
from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from stepwell._pool import assembly
from stepwell._pool.agents import Agents, KnownAgents, OpenAgents, fold_actions
from stepwell._pool.batch import Batch
from stepwell._pool.flights import Flights, extras_of
from stepwell._pool.line import Ticket
from stepwell._pool.lock_step import LockStep
from stepwell._pool.multi_agent_batch import MultiAgentBatch
from stepwell._pool.options import PoolOptions, ResetOptions, resolve
from stepwell._pool.pending_call import PendingCall
from stepwell._pool.requests import Requests, Seed, one_each
from stepwell._pool.selection import EnvIds, Selection, read_only
from stepwell._pool.shutdown import log_all, shut_down, shut_down_quietly
from stepwell._pool.spaces import agree_on_spaces
from stepwell._pool.statistics import Statistics, times
from stepwell._pool.storage import checkpoint, failure_file
from stepwell._pool.storage.archive import FilePath
from stepwell._schema.actions import ActionCodec
from stepwell._schema.roster import ACTS

EnvFactory = Callable[[], Any]


class Pool:
    """Steps environments in parallel: all at once, any subset, or whichever are ready first.

    Wherever `env_ids` is given, values and results have an entry for each id, in that order.
    `None` means all. A pool is for one thread at a time.

    Args:
        env_fns: Functions that each build one environment.
        **options: See `PoolOptions`.

    Attributes:
        worker_of: The index of the worker that holds each environment.
        reward_space: That of one environment, or `None` without `vector_rewards`.
        possible_agents: `None` for single-agent environments; empty if they name none.
        metadata: That of environment 0, as are `render_mode` and `spec`.
    """

    __module__ = "stepwell"

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Unpack[PoolOptions]) -> None:
        options = resolve(options)
        factories = assembly.checked_factories(env_fns)
        if isinstance(options["reset_options"], list | tuple):
            one_each(options["reset_options"], len(factories), "reset_options")
        self._crew = crew = assembly.new_crew(factories, options)
        # Unlike `weakref.finalize`, this is skipped in forks, and at exit it runs before
        # `multiprocessing` terminates its daemons.
        self._finalizer = Finalize(self, shut_down_quietly, (crew,), exitpriority=10)
        self.closed = False
        try:
            descriptions = crew.build(factories)
            self._spaces = spaces = agree_on_spaces(descriptions, options)
            self._schema = assembly.new_schema(spaces, crew.rules)
            self._table = crew.attach(self._schema)
        except BaseException:
            self._close(patience=0)
            raise

        if folder := options["failure_dir"]:
            vectors = options["vector_rewards"]
            crew.ledger.write_failure = partial(failure_file.write, folder, descriptions, vectors)
        self._layout = crew.layout
        codec = ActionCodec(spaces.single_action)
        self._requests = Requests(crew, codec)
        self._flights = Flights(crew)
        self._copy = options["copy"]
        self._lock_step = LockStep(crew, codec)
        self._built_at, self._waited = perf_counter(), 0.0
        self._records = crew.ledger.records
        self._need_reset = crew.ledger.need_reset

        self._agents: Agents | None = None
        self.possible_agents: tuple[Any, ...] | None = None
        if descriptions[0].multi_agent:
            roster = descriptions[0].roster
            self._agents = KnownAgents(roster) if roster else OpenAgents()
            self.possible_agents = roster.agents if roster else ()

        self.num_envs = len(factories)
        self.env_ids = crew.layout.everyone.array
        self.worker_of = read_only(crew.layout.worker_of)
        self.autoreset_mode = crew.rules.autoreset_mode
        self.single_observation_space = spaces.single_observation
        self.single_action_space = spaces.single_action
        self.reward_space = spaces.reward
        self.metadata = descriptions[0].metadata
        self.render_mode = descriptions[0].render_mode
        self.spec = descriptions[0].spec
        if options["reset_options"] is not None:
            self.set_reset_options(options["reset_options"])

    @property
    def observation_space(self) -> Space[Any]:
        """That of a batch of all environments."""
        return self._spaces.observation

    @property
    def action_space(self) -> Space[Any]:
        """That of a batch of all environments."""
        return self._spaces.action

    def reset(
        self, env_ids: EnvIds = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        """Starts new episodes.

        Args:
            env_ids: The environments to reset.
            seed: An int, or one for each. With `"index"` seeding, an int gives environment `i` the
                seed `seed + i`. With `"episode"` seeding, these are roots from which seeds come.
            options: A dict for all of them, or one for each, in place of `reset_options`.
        """
        if self._flights.of_env and any(self._need_reset.values()):
            self.discard(env_ids)  # After a failure in `recv`, others may still be in flight.
        selection = self._select(env_ids)
        return self._run(selection, self._requests.reset(selection, seed, options))

    def step(self, actions: Any, env_ids: EnvIds = None) -> Batch:
        """Steps these environments and waits for them, whatever else is in flight.

        Several agents' actions are a batch for each agent in a dict, or a dict for each row.
        """
        if env_ids is None and not (self._need_reset or self._flights.of_env or self.closed):
            start, tickets = perf_counter(), self._lock_step.run(actions)
            self._waited += perf_counter() - start
            if tickets:
                return self._finish(self._layout.everyone, tickets)
            if tickets is not None:
                return self._batch(self._layout.everyone, tickets)
        selection = self._select(env_ids)
        return self._run(selection, self._step_tickets(selection, actions))

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Starts a step, whose results come from `recv`. The actions are copied at once."""
        ordinary = env_ids is None and not (self._need_reset or self._flights.of_env or self.closed)
        if ordinary and (tickets := self._lock_step.start(actions)):
            self._flights.add(self._layout.everyone, tickets)
            return
        selection = self._select(env_ids)
        self._send(selection, self._step_tickets(selection, actions))

    def send_reset(
        self, env_ids: EnvIds = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> None:
        """Starts a `reset`, whose results come from `recv`."""
        selection = self._select(env_ids)
        self._send(selection, self._requests.reset(selection, seed, options))

    def recv(
        self,
        min_envs: int | None = None,
        max_envs: int | None = None,
        timeout: float | None = None,
        *,
        env_ids: EnvIds = None,
    ) -> Batch:
        """Takes the results that are ready, those sent earliest first.

        Args:
            min_envs: How many to wait for. By default all in flight, or `max_envs` if fewer.
            max_envs: How many to take at most. The rest stay in flight.
            timeout: Seconds to wait before raising `TimeoutError`, which loses nothing.
            env_ids: In place of the two counts: wait for just these, which one `send` was given.
        """
        self._check_open()
        start = perf_counter()
        if env_ids is None:
            landed = self._flights.land(min_envs, max_envs, timeout)
        elif min_envs is None and max_envs is None:
            landed = self._flights.land_one(self._layout.select(env_ids), timeout)
        else:
            raise ValueError("give recv either env_ids, or min_envs and max_envs")
        self._waited += perf_counter() - start
        return self._batch(*landed)

    @property
    def in_flight(self) -> tuple[int, ...]:
        """The environments that were sent work and not yet received, earliest first."""
        return self._flights.in_order()

    def discard(self, env_ids: EnvIds = None) -> None:
        """Forgets work in flight. It still runs, before any that is sent later."""
        self._flights.remove(self._layout.select(env_ids).env_ids)

    def observe(self, env_ids: EnvIds = None) -> Any:
        """The latest observations, without stepping."""
        selection = self._select(env_ids)
        self._crew.settle(selection)
        rows = self._table.observations.read(selection.where, self._copy)
        return self._agents.observations(rows)[0] if self._agents else rows

    def ended(self, env_ids: EnvIds = None) -> NDArray[np.bool_]:
        """Whether the latest step of each ended its episode."""
        selection = self._select(env_ids)
        self._crew.settle(selection)
        flags: NDArray[np.bool_] = self._table.terminated | self._table.truncated
        return flags[selection.where]

    def agent_mask(self, env_ids: EnvIds = None) -> dict[Any, NDArray[np.bool_]]:
        """By agent, whether the next step of each environment uses its action."""
        if self._agents is None:
            raise TypeError("these environments have a single agent")
        going_on = ~self.ended(env_ids) | (self.autoreset_mode is AutoresetMode.SAME_STEP)
        rows = self._table.observations.read(self._select(env_ids).where, False)
        statuses = self._agents.observations(rows)[1]
        return {agent: (bits & ACTS > 0) & going_on for agent, bits in statuses.items()}

    def rebuild(self, env_ids: EnvIds = None) -> None:
        """Closes these instances. Their next reset, which must come before a step, builds anew."""
        selection = self._select(env_ids)
        self._need_reset.update(dict.fromkeys(selection.env_ids, ""))
        self._ask(env_ids, self._requests.rebuild).result()

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        env_ids: EnvIds = None,
    ) -> tuple[Any, ...]:
        """Calls a method of the live instances. An attribute that is no method is returned."""
        return self.send_call(name, args, kwargs, env_ids=env_ids).result()

    def send_call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        env_ids: EnvIds = None,
    ) -> PendingCall:
        """Starts a `call` without waiting for it."""
        return self._ask(env_ids, self._requests.call, name, args, kwargs)

    def broadcast(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        env_ids: EnvIds = None,
    ) -> tuple[Any, ...]:
        """Like `call`, for a method that changes a setting: later instances get it too.

        Only the latest call is kept among those that differ in their last argument alone.
        """
        return self._ask(env_ids, self._requests.broadcast, name, args, kwargs).result()

    def map(self, function: Callable[[Any], Any], *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Runs `function(env)` on the live instances, in their processes."""
        return self._ask(env_ids, self._requests.map, function).result()

    def get_attr(self, name: str, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Reads an attribute, through any wrappers. Never calls it."""
        return self._ask(env_ids, self._requests.get_attr, name).result()

    def set_attr(self, name: str, values: Any, *, env_ids: EnvIds = None) -> None:
        """Sets an attribute, on later instances too. A list or tuple holds a value for each."""
        self._ask(env_ids, self._requests.set_attr, name, values).result()

    def set_reset_options(self, options: ResetOptions, *, env_ids: EnvIds = None) -> None:
        """Changes `reset_options`, from each environment's next episode on. `None` clears them."""
        self._ask(env_ids, self._requests.set_reset_options, options).result()

    def render(self, env_ids: EnvIds = None) -> tuple[Any, ...]:
        return self.call("render", env_ids=env_ids)

    def statistics(self) -> Statistics:
        """Counts of failures, and where the time went. Still answers after `close`."""
        if not self.closed:
            elapsed = perf_counter() - self._built_at
            self._times = times(self._table, self._layout.blocks, elapsed, self._waited)
        return Statistics(**self._crew.ledger.counts(), **self._times)

    def save(self, path: FilePath) -> None:
        """Writes every running episode, with its settings and statistics. Needs `journal=True`.

        The file is replaced as a whole or not at all.
        """
        self._settle_journal("save")
        checkpoint.save(path, self._crew, self._schema)

    def restore(self, path: FilePath) -> Batch:
        """Replays the episodes of a checkpoint, so that the run goes on as it would have.

        The pool must have been built from the same factories, with any number of workers.

        Returns:
            The observations at the checkpoint, and the flags of episodes that had just ended.

        Raises:
            ValueError: The file can't be used. Nothing has changed.
            ReplayError: Some environments did not repeat their episodes, and must be reset.
        """
        everyone, ledger = self._settle_journal("restore"), self._crew.ledger
        saved = checkpoint.load(path, self._crew, self._schema)
        tickets = self._requests.restore(everyone, saved)
        self._need_reset.update(dict.fromkeys(everyone.env_ids, ""))
        ledger.histories[:] = [own.history for own in saved]
        ledger.unrestored = {}
        self._crew.submit(tickets)
        self._crew.wait(tickets)
        if ledger.unrestored:
            raise checkpoint.unrestored_error(path, ledger.unrestored)
        return self._batch(everyone, extras_of(tickets))

    def close(self, timeout: float | None = None) -> None:
        """Closes every environment and ends the workers. May be repeated.

        Args:
            timeout: Seconds to let work in flight go on. A call that holds closing up for 3 s
                is interrupted in any case.
        """
        errors = self._close(timeout)
        if errors and not self._crew.rules.restart_policy.restarts:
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
        return f"Pool(num_envs={self.num_envs}, workers={len(self._layout.blocks)})"

    def _close(self, patience: float | None) -> list[BaseException]:
        if self.closed or not self._finalizer.still_active():
            return []
        if hasattr(self, "_built_at"):
            self.statistics()
        self.closed = True
        for holder_of_shared_memory in ("_table", "_lock_step"):
            vars(self).pop(holder_of_shared_memory, None)
        self._finalizer.cancel()
        return shut_down(self._crew, patience)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("the pool is closed")

    def _select(self, env_ids: EnvIds) -> Selection:
        if self.closed:
            self._check_open()
        selection = self._layout.everyone if env_ids is None else self._layout.select(env_ids)
        if self._flights.of_env:
            self._flights.check_free(selection.env_ids)
        return selection

    def _settle_journal(self, method: str) -> Selection:
        everyone = self._select(None)
        if not self._crew.rules.journal:
            raise ValueError(f"{method} needs a pool that was built with journal=True")
        self._crew.settle(everyone)
        return everyone

    def _step_tickets(self, selection: Selection, actions: Any) -> list[Ticket]:
        if self._need_reset:
            self._crew.ledger.check_steppable(selection.env_ids)
        if self._agents:
            acting = partial(self.agent_mask, selection.env_ids)
            actions = fold_actions(self._agents, actions, selection.env_ids, acting)
        return self._requests.step(selection, actions)

    def _run(self, selection: Selection, tickets: list[Ticket]) -> Batch:
        self._crew.submit(tickets)
        return self._finish(selection, tickets)

    def _finish(self, selection: Selection, tickets: list[Ticket]) -> Batch:
        start = perf_counter()
        try:
            self._crew.wait(tickets)
        except Exception as error:
            self._crew.ledger.spoil(selection.env_ids, error)
            raise
        self._waited += perf_counter() - start
        return self._batch(selection, extras_of(tickets))

    def _send(self, selection: Selection, tickets: list[Ticket]) -> None:
        self._crew.submit(tickets)
        self._flights.add(selection, tickets)

    def _ask(self, env_ids: EnvIds, write: Callable[..., list[Ticket]], *what: Any) -> PendingCall:
        selection = self._select(env_ids)
        tickets = write(selection, *what)
        self._crew.submit(tickets)
        return PendingCall(self._wait_for_call, tickets, len(selection.env_ids))

    def _wait_for_call(self, tickets: list[Ticket], timeout: float | None) -> None:
        self._check_open()
        self._crew.wait(tickets, timeout)

    def _batch(self, selection: Selection, extras: list[Any]) -> Batch:
        if not selection.readers:
            selection.readers += self._table.readers(selection.where, self._copy)
        obs, rewards, terminated, truncated, endings, records, final_records = selection.readers
        rows = Batch(
            selection.array, obs(), rewards(), terminated(), truncated(), endings(), extras
        )
        if self._records.layouts:
            rows._reader, rows._records = self._records, records()
            if extras or rows._endings:
                rows._final_records = final_records()
        if self._agents is None:
            return rows
        return MultiAgentBatch(rows, self._agents, self.autoreset_mode is AutoresetMode.SAME_STEP)
