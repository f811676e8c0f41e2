"""What a pool can ask of a worker. `Worker.handle` runs each, and `replies` has what comes back.

`rows` are indices into the worker's block, and `None` means all of them, in order. A list in a
command has an entry for each of its rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from stepwell._buffers.actions import PackedActions
from stepwell._buffers.agents import Agents
from stepwell._buffers.columns import Rows
from stepwell._buffers.table import Schema
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import FailureAction, FailureState
from stepwell._protocol.payloads import Payload
from stepwell._protocol.settings import Setting
from stepwell._protocol.state import EnvState, Episode

BlockRows: TypeAlias = list[int] | None


@dataclass(slots=True)
class Build:
    """Build the environments. The result is a `Description` of each."""


@dataclass(slots=True)
class Attach:
    """Open the table, which can be laid out only once the environments' spaces are known."""

    schema: Schema
    handle: Any
    """What the backend needs to open the table's memory."""


OMITS_SAME_TEXT = 0x80
"""The bit that stands for `Step.omits_same_text`, in the dtype's letter of a step's short form."""


@dataclass(slots=True)
class Step:
    """Step these rows. The result is an `Overflow`, or `None` if the table holds everything."""

    rows: BlockRows
    actions: PackedActions
    omits_same_text: bool = False
    """Whether the pool is sure to hold the rows' variable-size observations from before this step.
    The result then omits them if they are all unchanged text. Only a `StepPlan` can be sure."""


@dataclass(slots=True)
class Reset:
    """Reset these rows. The result is an `Overflow`."""

    rows: BlockRows
    root_seeds: list[int]
    seeds: list[int | None]
    options: list[Payload | None]


@dataclass(frozen=True)
class PolicySource:
    """A policy that chooses the actions of some environments, with their share of its arguments."""

    policy: Payload
    """Opens as the policy, and a list of the random generators within it."""
    seeds: list[int]
    """A number that the caller has drawn from each of those generators."""
    env_ids: list[int]
    inputs: Any
    state: Any
    agents: Agents | None
    torch_seed: int | None = None
    """A number that the caller has drawn from torch's global generator."""


class StorePlace(NamedTuple):
    """Says where a worker is to write its frames."""

    handle: Any
    """What the worker needs to open the store's memory."""
    width: int
    positions: Rows
    choices: slice
    """Its part of the store's `choices`."""


@dataclass(slots=True)
class Run:
    """Step these rows many times, with given actions or with a policy.

    A rollout takes all its `steps`, and its partial replies and its result are each a `Segment`.
    Any other run steps no row past the end of its episode, and its result is a `Played`.
    """

    rows: BlockRows
    source: PolicySource | list[PackedActions] | Payload | None
    """A policy, the actions of every step, or `Chunks`. `None` for the one that it had before."""
    steps: range = range(0)
    """The steps that remain of a rollout."""
    store: StorePlace | None = None
    most_bytes: int = 0
    """Once its partial replies pass this, the worker answers, so that the pool can free them."""
    is_chunked: bool = False
    """Whether the policy returns chunks."""
    is_rollout: bool = False


@dataclass(slots=True)
class Restore:
    """Bring these rows to given states. The result is an `Overflow`."""

    states: list[EnvState]
    cause: str | None = None
    """The failure of the worker that this one replaces; `None` for what the user has saved."""
    rows: BlockRows = None
    keeps_histories: bool = False
    """If so, the states are a snapshot's, and of their histories only the root seeds count."""

    @property
    def is_saved(self) -> bool:
        return self.cause is None


@dataclass(slots=True)
class Call:
    """Run `function(env, argument)` on the live instances. The result is a value for each."""

    rows: BlockRows
    function: Callable[[Any, Any], Any]
    argument: Payload
    stage: Stage = Stage.CALL


@dataclass(slots=True)
class Apply:
    """Give each row a setting, for later instances too. Each result is `(value, is_kept)`."""

    rows: BlockRows
    settings: list[Setting]


@dataclass(slots=True)
class Rebuild:
    """Close the instances of these rows, so that their next resets build new ones."""

    rows: BlockRows


@dataclass(slots=True)
class Recover:
    """Take the pool's decision about a `Stopped` row. The paused command is then sent again."""

    action: FailureAction
    state: FailureState
    delay: float = 0.0
    episode: Episode | str | None = None
    """For a replay: the row's episode, or why the journal lacks it."""


@dataclass(slots=True)
class Abandon:
    """Give up the paused command, since the pool could not read why it was paused."""


@dataclass(slots=True)
class Wait:
    """Do nothing for a while. A replacement gets this first, after failures in a row."""

    seconds: float


@dataclass(slots=True)
class Close:
    """Close every environment. This is a worker's last command."""


WritesRows: TypeAlias = Step | Reset | Run | Restore
"""The commands that write their rows of the table."""

Command: TypeAlias = (
    WritesRows | Build | Attach | Call | Apply | Rebuild | Recover | Abandon | Wait | Close
)

InstanceMethod: TypeAlias = Literal[
    "describe",
    "prepare",
    "reset",
    "step",
    "run",
    "carry",
    "apply",
    "generator_state",
    "set_generator_state",
]


@dataclass(slots=True)
class InstanceCall:
    """Call a method of an `Instance`, in a worker that holds nothing but that one."""

    method: InstanceMethod
    arguments: tuple[Any, ...] = ()
    cores: set[int] | None = None
    """The cores that the worker is to take back first, if it was pinned to wake it."""
