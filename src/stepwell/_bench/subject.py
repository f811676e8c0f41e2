"""The environment that a command works on, with all that is known of how it fails."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stepwell._bench.contenders import RESTARTING
from stepwell._bench.costs import Costs
from stepwell._bench.faults import Fault, FaultLog
from stepwell._bench.patience import Patience
from stepwell._bench.workload import Workload
from stepwell._policies.deadlines import Stage


@dataclass
class Subject:
    """An environment under test. Each fault that is noted changes how later runs treat it."""

    workload: Workload
    costs: Costs
    patience: Patience
    log: FaultLog

    @property
    def flaky(self) -> bool:
        return bool(self.log.lost_episodes)

    def pool_options(self, **own: Any) -> dict[str, Any]:
        """Return these options, with deadlines and, for a flaky environment, restarts."""
        return own | self.patience.pool_options(own["workers"]) | (RESTARTING if self.flaky else {})

    def note(self, fault: Fault) -> None:
        self.log.add(fault)
        self.adapt(fault)

    def adapt(self, fault: Fault) -> None:
        """Make later runs wait less after a hang, and skip a `close` that has failed."""
        self.patience = self.patience.after(fault)
        if fault.stage is Stage.CLOSE:
            make_env = partial(without_close, self.workload.make_env)
            self.workload = replace(self.workload, make_env=make_env)


def without_close(make_env: Callable[[], Any]) -> Any:
    """Build an environment whose `close` does nothing. The end of its process frees it."""
    env = make_env()
    with suppress(AttributeError):
        env.close = lambda: None
    return env
