"""What a worker is told when it starts."""

from dataclasses import dataclass
from typing import Literal

from gymnasium.vector import AutoresetMode

from stepwell._protocol.deadlines import Deadlines
from stepwell._protocol.failures import FailurePolicy
from stepwell._protocol.payloads import Payload


@dataclass(frozen=True)
class WorkerConfig:
    """The options of a pool that its workers act on."""

    autoreset_mode: AutoresetMode
    failure_policy: FailurePolicy
    deadlines: Deadlines
    recycle_after: int | None = None
    seeds_by_episode: bool = False
    prefetch: int = 0
    vector_rewards: bool = False
    record_episodes: bool = False
    discount: float = 1.0
    journal: bool = False
    writes_failure_files: bool = False
    pin_workers: bool = True
    may_split_workers: bool = False
    """Whether the pool gives each environment a worker if they turn out to need one."""
    separated: frozenset[range] = frozenset()
    """The blocks whose workers have found that each instance needs a process."""
    carry: tuple[str, ...] = ()
    subworkers: Literal["threads", "tasks"] | None = None
    """What each environment runs on within its worker, if they do not run one after another."""

    @property
    def keeps_state(self) -> bool:
        """Whether a dead worker's rows are needed, to go on from them or to journal them."""
        return self.failure_policy.restarts or self.journal

    @property
    def replaces_instances(self) -> bool:
        """Whether new instances take over in the ordinary course of a run."""
        return bool(self.keeps_state or self.recycle_after or self.prefetch)

    def isolates(self, block: range) -> bool:
        """Return whether a worker gives each instance of this block a further process."""
        recycles = self.recycle_after is not None and len(block) == 1
        return not self.subworkers and (self.prefetch > 0 or recycles or block in self.separated)


@dataclass(frozen=True)
class WorkerSpec:
    """One worker's environments, with a factory for each."""

    block: range
    factories: list[Payload]
    config: WorkerConfig
