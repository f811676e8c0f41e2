"""What a worker answers to a command: a result, and events that happened meanwhile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from stepwell._buffers.actions import PackedActions
from stepwell._buffers.agent_spaces import AgentSpaces
from stepwell._buffers.choices import Form
from stepwell._buffers.finals import Finals
from stepwell._buffers.info_records import Fields
from stepwell._buffers.packed_infos import PackedInfos
from stepwell._buffers.store import PackedFrames
from stepwell._errors import message_of
from stepwell._protocol.carried import Carried
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import FailureAction
from stepwell._protocol.state import FailedCall, Reproducer


@dataclass(frozen=True)
class Description:
    """What a built environment says about itself."""

    observation_space: Space[Any]
    action_space: Space[Any]
    reward_space: Space[Any] | None
    metadata: dict[str, Any]
    render_mode: str | None
    spec: EnvSpec | None
    multi_agent: bool = False
    """If so, the spaces above are those of its row, and `agent_spaces` has its agents'."""
    agent_spaces: AgentSpaces | None = None
    max_episode_steps: int | None = None
    wrappers: tuple[str, ...] = ()
    """The names of the wrappers that `gymnasium.make` did not add."""


@dataclass(slots=True)
class Overflow:
    """The results of a step or reset that don't fit the buffers, by position in its command."""

    infos: PackedInfos
    variable_observations: list[list[Any]] | None
    """For each leaf of the space that varies in size, a value for each position."""
    finals: Finals
    """The observations and infos that same-step autoreset has replaced."""


@dataclass(slots=True)
class Segment:
    """What the store lacks of some consecutive steps of a rollout, for the rows of one command."""

    stop: int
    """The number of steps that had been taken when the segment ended."""
    overflows: dict[int, Overflow] = field(default_factory=dict)
    """By frame, which is the number of steps taken."""
    actions: list[PackedActions] = field(default_factory=list)
    """Those that a policy chose in the last steps. Any before them are in the store's `choices`."""
    record: dict[str, Any] = field(default_factory=dict)
    """What it recorded in those steps, as `[step, row, ...]`."""
    form: Form | None = None
    """That of the worker's choices, in the segment with the first of them."""
    state: Any = None
    """Its state after the last step."""
    frames: PackedFrames | None = None
    """`None` where the worker has written them to the store."""
    goes_on: bool = False
    """Whether the worker waits to be asked for the remaining steps."""


@dataclass(slots=True)
class Played:
    """The result of a `Run` that is no rollout. Its lists have an entry for each position."""

    successes: list[bool | None]
    last_infos: list[Any]
    """`None` where the episode goes on."""
    variable_observations: list[list[Any]]
    has_policy: bool


@dataclass(frozen=True)
class Failure:
    """Something went wrong while a command ran. As an event, it is an error for the caller."""

    env_id: int | None
    stage: Stage | None
    error: BaseException
    streak: int = 0
    """The environment's failures in a row; 0 if this one left its episode running."""
    action: FailureAction = FailureAction.RAISE
    reproducer: Reproducer | str | None = None
    """With a `failure_dir`: how to meet the failure again, or why the journal can't say."""

    @property
    def cause(self) -> str:
        return cause_of(self.error)


def cause_of(error: BaseException) -> str:
    """Return an error's type and the first line of its message."""
    summary = message_of(error).partition("\n")[0]
    return f"{type(error).__name__}: {summary}"


class Stopped(NamedTuple):
    """The result of a paused command: an environment has raised, and awaits a `Recover`."""

    failure: Failure
    call: FailedCall | None = None
    """`None` if it was being built for the first time, or its process was killed in a replay.
    The failure's `streak` then counts the kills of that replay."""
    columns: Mapping[str, Any] = {}
    """The block's `RECOVERY_COLUMNS`, as a host sends no rows of an unfinished command."""


@dataclass(frozen=True)
class GaveUp:
    """An environment's failure is not survived. The pool has the error, since it has decided so."""

    env_id: int


class SharingProblem(NamedTuple):
    """This worker's environments must not share a process."""

    reason: str
    """Ends a sentence that goes "..., since they"."""
    nbytes: int
    """The memory that a process is likely to need."""
    separated: range | None = None
    """The worker's block, if it has given each instance a process itself."""


@dataclass(frozen=True)
class NeedsEventLoop:
    """An environment has turned out to be async, and was not built."""


@dataclass(frozen=True)
class Notices:
    """The worker has left notices in its queue, and these had no room there."""

    overflow: list[bytes]


@dataclass(frozen=True)
class Replayed:
    """An environment's episode has been run again, unless there was an obstacle."""

    env_id: int
    obstacle: str | None


@dataclass(frozen=True)
class CarriedState:
    """An environment has begun an episode with this carried state."""

    env_id: int
    update: Carried


@dataclass(frozen=True)
class InitialState:
    """An environment has been built for the first time, with this state to carry."""

    env_id: int
    carried: Carried | None
    missing: dict[str, list[str]]
    """The names in `carry` that it lacks, each with any that is close."""


@dataclass(frozen=True)
class NotCarried:
    """An attribute that outlives an episode does not reach new instances."""

    env_id: int
    label: str
    reason: str
    """Follows the label in a sentence."""


@dataclass(frozen=True)
class InfoLayout:
    """The worker has begun to write records of infos with these fields."""

    fields: Fields


@dataclass(frozen=True)
class RunStopped:
    """A run ends early through no fault of its environments, as when its policy raises."""

    error: BaseException


@dataclass(frozen=True)
class NextActions:
    """A rollout is about to take these actions. A failure file needs them if the worker dies."""

    actions: PackedActions


@dataclass(frozen=True)
class StepTaken:
    """A `Run` that is no rollout has taken a step. A failure file needs it in the journal."""

    rows: list[int] | None
    actions: PackedActions


RunEvent: TypeAlias = RunStopped | NextActions
CarryEvent: TypeAlias = InitialState | CarriedState | NotCarried
BuildEvent: TypeAlias = SharingProblem | NeedsEventLoop
FailureEvent: TypeAlias = Failure | GaveUp | Replayed
Event: TypeAlias = (
    FailureEvent | BuildEvent | Notices | InfoLayout | RunEvent | StepTaken | CarryEvent
)


def is_error(event: Event) -> bool:
    """Return whether an event makes its command fail."""
    return type(event) is Failure or type(event) is GaveUp


@dataclass(slots=True)
class Reply:
    """The answer to a command. A worker that has nothing to say answers `None` instead."""

    result: Any
    events: Sequence[Event] = ()
    is_paused: bool = False
    """If so, the command is unfinished. Either its result is `Stopped`, or it has none as it came
    after such a command, and was not begun."""


ANSWERED = Reply(None)
"""Stands for the reply to a request that its handler has answered itself."""
