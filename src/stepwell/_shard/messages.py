"""What a pool and a shard say to each other, whichever transport carries it."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from stepwell._schema.finals import Finals
from stepwell._schema.info_records import Fields
from stepwell._schema.packed_infos import PackedInfos
from stepwell._schema.roster import Roster
from stepwell._supervisor.deadlines import Deadlines, Stage
from stepwell._supervisor.restarts import RestartPolicy, Verdict

GeneratorState: TypeAlias = dict[str, Any] | None


class Parcel(Protocol):
    """A user's value on its way to environments. Once pickled, each opening gives a new copy."""

    def open(self) -> Any: ...


@dataclass(frozen=True)
class Loose:
    """A parcel that never leaves its process, or is inherited by a fork."""

    value: Any

    def open(self) -> Any:
        return self.value


@dataclass(frozen=True)
class Rules:
    """The options that shards act on."""

    autoreset_mode: AutoresetMode
    restart_policy: RestartPolicy
    deadlines: Deadlines
    recycle_after: int | None
    seeds_by_episode: bool
    prefetch: int
    vector_rewards: bool
    record_episodes: bool
    discount: float
    journal: bool
    reports_incidents: bool

    def isolates(self, block: range) -> bool:
        """Whether a worker gives each instance of this block a further process."""
        return self.prefetch > 0 or (self.recycle_after is not None and len(block) == 1)


@dataclass(frozen=True)
class ShardSpec:
    block: range
    factories: list[Parcel]
    rules: Rules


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
    """If so, the spaces are those of its rows, and `roster` has its agents'."""
    roster: Roster | None = None
    max_episode_steps: int | None = None
    wrappers: tuple[str, ...] = ()
    """The names of those that `gymnasium.make` did not add."""


@dataclass(frozen=True)
class Failure:
    """Something went wrong while a request was served."""

    env_id: int | None
    stage: Stage | None
    error: BaseException
    streak: int = 0
    """The environment's failures in a row; 0 if this one left its episode running."""
    verdict: Verdict = Verdict.RAISE
    incident: Any = None
    """With a `failure_dir`: an `Incident`, or the reason why the journal lacks one."""

    @property
    def cause(self) -> str:
        summary = str(self.error).partition("\n")[0]
        return f"{type(self.error).__name__}: {summary}"


@dataclass(frozen=True)
class PackingHarm:
    """Why this shard's environments should not share a process."""

    reason: str


@dataclass(frozen=True)
class Replay:
    """An environment's episode has been run again, unless there was an obstacle."""

    env_id: int
    obstacle: str | None


@dataclass(frozen=True)
class InfoLayout:
    """That of records which this shard has begun to write."""

    fields: Fields


Event: TypeAlias = Failure | PackingHarm | Replay | InfoLayout

Request: TypeAlias = tuple[Any, ...]
"""The name of a method, then its arguments."""

Reply: TypeAlias = tuple[Any, list[Event]] | None
"""The method's result and what else happened. `None` when there is nothing to say."""

Extras: TypeAlias = tuple[PackedInfos, list[list[Any]] | None, list[int], Finals]
"""What a step or reset can't put in the table: infos, variable-size observations, the positions
of rows that are no real transition, and what same-step autoreset has replaced."""


def raw_step(dtype_code: str) -> bytes:
    """Followed by the bytes of the actions, it stands for a step of a whole block. No pickle
    starts like it."""
    return dtype_code.encode()


def read_raw_step(payload: bytes) -> Request:
    return "step", None, (chr(payload[0]), payload[1:])
