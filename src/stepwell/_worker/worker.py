"""Runs a pool's commands on one block of environments, in whichever process that is."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from stepwell._buffers.actions import PackedActions
from stepwell._buffers.copying import copy_arrays
from stepwell._protocol.commands import (
    Abandon,
    Apply,
    Attach,
    BlockRows,
    Build,
    Call,
    Close,
    Command,
    Rebuild,
    Recover,
    Reset,
    Restore,
    Run,
    Step,
    Wait,
)
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import FailureAction
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import (
    ANSWERED,
    Description,
    Event,
    Failure,
    GaveUp,
    NeedsEventLoop,
    Overflow,
    Reply,
    Stopped,
    is_error,
)
from stepwell._protocol.settings import Setting
from stepwell._protocol.status import Status
from stepwell._worker.attachment import Attachment
from stepwell._worker.envs.builder import NeedsEventLoopError
from stepwell._worker.envs.carry.carrier import Carrier
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.exits import Interrupted, as_failure, ended_its_process
from stepwell._worker.envs.global_generators import GlobalGenerators, Stream
from stepwell._worker.envs.instance import Instance
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.envs.prefetch import PrefetchingEnv
from stepwell._worker.envs.sharing.check import SharingCheck
from stepwell._worker.plain_steps import PlainSteps
from stepwell._worker.recovery.recoverer import Pausable
from stepwell._worker.rollouts.actors import lendable
from stepwell._worker.rollouts.runner import Runner


@dataclass(frozen=True)
class WorkerHost:
    """What a backend provides to the worker that it runs."""

    status: Status
    build: Callable[[int, Payload, int, Outputs], Instance]
    """Builds an instance from the arguments that a `Builder` takes."""
    open_table: Callable[[Any], memoryview]
    streams: GlobalGenerators | None = None
    sharing_check: SharingCheck | None = None
    answer_partly: Callable[[Reply], int] | None = None
    """Sends part of the current command's answer, which outlives the worker, and returns its size.
    `None` in the caller's own process, where the pool runs rollouts itself."""
    open_store: Callable[[Any], memoryview | None] = lambda handle: None
    channel: Any = None
    """The `Channel` of its requests, if the worker may serve plain steps on that itself."""
    notices_due: Sized = ()


class Worker:
    attachment: Attachment
    """Exists from the `Attach` command on."""

    def __init__(self, spec: WorkerSpec, host: WorkerHost) -> None:
        self._spec = spec
        self._host = host
        self._events: list[Event] = []
        self._check = host.sharing_check
        self._paused: Pausable[Any] | None = None
        """The rest of a command that waits for the pool's decision about a failure."""
        self._recovery: Recover | None = None
        self._seeded_reset: tuple[int, int] | None = None
        """The seed and the environment of a reset that the policy's stream has yet to follow."""
        self._plain_steps: PlainSteps | None = None
        self._behind: set[PrefetchingEnv] = set()
        self._with_unsent: set[int] = set()
        """The rows whose carriers have something to tell the pool."""
        kind = partial(PrefetchingEnv, behind=self._behind) if spec.config.prefetch else ManagedEnv
        self.envs: list[ManagedEnv] = [
            kind(
                env_id,
                partial(host.build, env_id, factory),
                partial(host.status.begin, row),
                spec.config,
                Carrier(env_id, spec.config, partial(self._with_unsent.add, row)),
            )
            for row, (env_id, factory) in enumerate(zip(spec.block, spec.factories, strict=True))
        ]

    def handle(self, command: Command) -> Reply | None:
        """Run a command. The reply is `None` if there is neither a result nor an event.

        A failure that the pool must decide about pauses it. The worker then refuses other commands
        until it gets a `Recover`, and goes on when the paused one comes again.
        """
        if self._paused:
            if isinstance(command, Recover):
                self._recovery = command
                return None
            if not isinstance(command, Abandon | Close):
                recovery, self._recovery = self._recovery, None
                return self._go_on(self._paused, recovery) if recovery else Reply(None, (), True)
            self.abandon()
        if type(command) is not Step:
            return self._go_on(self._run_and_report(command), None)
        block, plain = self.attachment.block, self._plain_steps
        block.run(command)
        if plain and not (self._check or plain.serve(command)):
            return ANSWERED
        if block.stopped:
            return self._go_on(self._recover_step(command.rows), None)
        return self._reply(self._finish_step(command.rows, command.omits_same_text))

    def abandon(self) -> None:
        """Give up the present command, if a failure has left it unfinished."""
        paused, self._paused, self._recovery = self._paused, None, None
        if paused:
            paused.close()
            self._events.clear()  # Its errors are not those of the next command.
        if hasattr(self, "attachment") and self.attachment.block.stopped:
            self.attachment.block.undo()

    def _go_on(self, work: Pausable[Any], recovery: Any) -> Reply | None:
        """Run a command up to its end or its next pause."""
        self._paused = None
        try:
            stopped = work.send(recovery)
        except StopIteration as end:
            return self._reply(end.value)
        self._paused, events = work, self._events
        told = [event for event in events if not is_error(event)]
        events[:] = filter(is_error, events)  # The caller must not hear of these before the end.
        return Reply(stopped, told, is_paused=True)

    def _reply(self, result: Any) -> Reply | None:
        if self._events:
            events = self._events.copy()
            self._events.clear()
            return Reply(result, events)
        return None if result is None else Reply(result)

    def _run_and_report(self, command: Command) -> Pausable[Any]:
        result = yield from self._run(command)
        if self._check and not isinstance(command, Build | Close):
            self._conclude(self._check)
        self._top_up_spares()
        if isinstance(command, Build | Reset | Run | Restore | Rebuild):
            self._send_carried(getattr(command, "rows", None))
        return result

    def _conclude(self, check: SharingCheck) -> None:
        self._events += check.after_command()
        if check.is_over:
            self._check = None

    def _recover_step(self, rows: BlockRows) -> Pausable[Overflow | None]:
        yield from self.attachment.block.recover()
        return self._finish_step(rows)

    def _finish_step(self, rows: BlockRows, omits_same_text: bool = False) -> Overflow | None:
        overflow = self.attachment.out.overflow(rows, omits_same_text)
        if self._behind:
            self._top_up_spares()
        if self._with_unsent:
            self._send_carried(rows)
        if self._check:
            self._conclude(self._check)
        return overflow

    def _send_carried(self, rows: BlockRows) -> None:
        """Tell the pool of carried state only with the rows that it belongs to.

        A command that is rolled back so leaves the pool with the state of the episodes it shows.
        """
        for row in self._with_unsent.intersection(rows or self._with_unsent):
            self._with_unsent.remove(row)
            self._events += self.envs[row].carrier.unsent
            self.envs[row].carrier.unsent.clear()

    def _top_up_spares(self) -> None:
        for env in list(self._behind):
            env.top_up()

    @cached_property
    def _runner(self) -> Runner:
        surroundings = self._spec, self.attachment, self._host, self._events
        return Runner(*surroundings, self._rollout_step, self._recover_step, self._before_policy)

    @cached_property
    def _policy_stream(self) -> Stream | None:
        return self._host.streams.new() if self._host.streams else None

    def _before_policy(self, torch_seed: int | None) -> None:
        """Give the global generators to the policy, on a stream that no environment has."""
        if self._check:
            self._check.note_policy()
        if stream := self._policy_stream:
            if self._seeded_reset:
                stream.follow(*self._seeded_reset, purpose=1)
                self._seeded_reset = None
            stream.activate()
            if torch_seed is not None:
                stream.seed_torch(torch_seed)

    def _run(self, command: Command) -> Pausable[Any]:
        match command:
            case Run():
                if self._host.streams:  # A policy's module may seed as it is imported.
                    self._host.streams.spare.activate()
                return (yield from self._runner.run(command))
            case Build():
                return (yield from self._build())
            case Attach(schema, handle):
                host = self._host
                self.attachment = Attachment(
                    *(self._spec, self.envs, schema, host.open_table(handle)),
                    *(host.status, self._events),
                )
                if host.channel and PlainSteps.are_possible(self.attachment):
                    to_report = self._events, self._behind, self._with_unsent, host.notices_due
                    self._plain_steps = PlainSteps(
                        host.channel, self.attachment, host.status, to_report
                    )
                return None
            case Reset():
                for row, seed in zip(self._rows(command.rows), command.seeds, strict=True):
                    if seed is not None:
                        self._seeded_reset = seed, self.envs[row].env_id
                self.attachment.block.run(command)
                if self.attachment.block.stopped:
                    yield from self.attachment.block.recover()
                # The pool acts on the reply to a reset, so that is never empty.
                return self.attachment.out.overflow(command.rows) or Overflow([], None, {})
            case Restore():
                return (yield from self.attachment.restore(command))
            case Call():
                return (yield from self._on_each(command.rows, partial(self._call, command)))
            case Apply(rows, settings):
                by_row = dict(zip(self._rows(rows), settings, strict=True))
                return (yield from self._on_each(rows, partial(self._apply, by_row)))
            case Rebuild(rows):
                return (yield from self._on_each(rows, lambda row: self.envs[row].rebuild()))
            case Abandon():
                return None
            case Wait(seconds):
                return self._host.status.wait(seconds)
            case Close():
                return (yield from self._close())
            case _:
                raise TypeError(f"{command} is no command to begin")

    def _rollout_step(self, rows: BlockRows, actions: PackedActions) -> Overflow | None:
        """Take a step. If that stops a row, `_recover_step` is to finish it."""
        plain = None if rows or self._check else self._plain_steps
        if (reports := plain.step(actions) if plain else None) is None:
            self.attachment.block.run(Step(rows, lendable(actions)))
        return (
            None if reports is False or self.attachment.block.stopped else self._finish_step(rows)
        )

    def _build(self) -> Pausable[list[Description]]:
        """Build the environments, up to the first failure. The rest would usually repeat it."""
        descriptions: list[Description] = []
        check = self._check
        for env in self.envs:
            description = yield from self._first_build(env)
            if description is None:
                break
            # Repeats of one object are pickled once, which counts with thousands of environments.
            alike = descriptions and _alike(descriptions[0], description)
            descriptions.append(descriptions[0] if alike else description)
            if check and check.problem:
                break
        if check:
            check.look()
            self._events += [check.problem] if check.problem else []
        return descriptions

    def _first_build(self, env: ManagedEnv) -> Pausable[Description | None]:
        while True:
            try:
                return env.describe()
            except NeedsEventLoopError:
                self._events.append(NeedsEventLoop())
                return None
            except BaseException as raised:
                failure = Failure(env.env_id, Stage.CONSTRUCTION, as_failure(raised))
            recovery = yield Stopped(failure)
            if recovery.action is FailureAction.RAISE:
                self._events.append(GaveUp(env.env_id))
                return None
            env.drop_instance()
            self._host.status.wait(recovery.delay)

    def _call(self, command: Call, row: int) -> Any:
        instance = self.envs[row].live()
        self._host.status.begin(row, command.stage)
        return self._own(instance.run(command.function, command.argument))

    def _own(self, answer: Any) -> Any:
        # The next environment may fill the same array before the reply is sent.
        return copy_arrays(answer) if len(self.envs) > 1 and self._host.streams else answer

    def _apply(self, settings: dict[int, Setting], row: int) -> Any:
        answer, is_kept = self.envs[row].apply(settings[row])
        return self._own(answer), is_kept

    def _close(self) -> Pausable[None]:
        for row in self._rows(None):
            try:
                yield from self._on_each([row], lambda row: self.envs[row].close())
            except Interrupted:
                continue  # The others must be closed all the same.
        if hasattr(self, "attachment"):
            self.attachment.serial.release()

    def _rows(self, rows: BlockRows) -> Sequence[int]:
        return rows or range(len(self.envs))

    def _on_each(self, rows: BlockRows, function: Callable[[int], Any]) -> Pausable[list[Any]]:
        """Return `function(row)` for each row, or report its exception and give `None` for it."""
        results: list[Any] = []
        for row in self._rows(rows):
            result = None
            while True:
                try:
                    result = function(row)
                    break
                except BaseException as raised:
                    error, activity = as_failure(raised), self._host.status.activity()
                failure = Failure(self.envs[row].env_id, activity and activity.stage, error)
                if not ended_its_process(error) or failure.stage is Stage.CLOSE:
                    self._events.append(failure)
                    break
                # An instance's own process is gone, and with it a running episode.
                if not (yield from self.attachment.serial.survives(row, failure)):
                    break
            results.append(result)
        return results


def _alike(one: Description, other: Description) -> bool:
    return bool(
        one.observation_space == other.observation_space
        and one.action_space == other.action_space
        and one.reward_space == other.reward_space
        and one.agent_spaces == other.agent_spaces
        and (one.max_episode_steps, one.wrappers) == (other.max_episode_steps, other.wrappers)
        and repr(one.spec) == repr(other.spec)
    )
