"""Chooses, before each rollout and update of a model, between the fused way and SB3's own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

import stepwell
from stepwell._training import versions
from stepwell._training.known import UnknownError, is_unchanged
from stepwell._training.optimizer import FusedOptimizer
from stepwell._training.tensors import Arrays, Parameters

# Reading a policy anew is slow, so one that is changed at nearly every step is left to torch. A
# budget decides that, in the time that one fused step saves.
_COST_OF_READING, _MOST_BUDGET, _REFILL = 4, 40, 0.05

_log = logging.getLogger("stepwell")


class Routes:
    """Keeps one model's fused policy and optimisers while they serve, and logs changes of route.

    Its methods raise `UnknownError` for what must take SB3's own code. It is pickled as `()`.

    Attributes:
        latest: For `"Rollouts"` and `"Updates"`, the route last taken, the reason for it, and
            whether it is SB3's own code.
        unshown: Within `unobserved`, the optimisers whose `grad`s are out of date. Else `None`.
        memory: What `hold_memory` returned for the model's policy.
    """

    def __init__(self, ours: type, theirs: type, fuse: Callable[[Any, int], Any]) -> None:
        """`fuse` makes the fused form of a policy, for a number of cores."""
        self.latest: dict[str, tuple[str, str, bool]] = {}
        self.unshown: dict[str, FusedOptimizer] | None = None
        self.memory: list[Any] = []
        self._ours, self._theirs, self._fuse = ours, theirs, fuse
        self._policy: Any = None
        self._optimizers: dict[str, FusedOptimizer] = {}
        self._cores = stepwell.usable_cores()
        self._refused: Any = None
        """A policy that was unknown when it was last read."""
        self._budget: float = _MOST_BUDGET

    def __reduce__(self) -> Any:
        return tuple, ()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Wrap a call of `learn` in which only the environments run code of the user's.

        Each `grad` is then set at its end, and the modules are checked only before each update.
        """
        self._policy = self._policy and self._if_unchanged(self._policy.module)
        self.unshown = {}
        try:
            yield
        finally:
            self.show_gradients()
            self.unshown = None

    def show_gradients(self) -> None:
        while self.unshown:
            self.unshown.popitem()[1].show_gradients()

    def policy_for_a_step(self, module: Any) -> Any:
        """Return the fused form of a policy, or `None` if it is unknown or changes too often."""
        if policy := self._if_unchanged(module, self.unshown is None):
            self._budget += self._budget < _MOST_BUDGET
            return policy
        if module is self._refused or torch._C._is_any_autocast_enabled():
            return None
        if self._budget < 0:
            self._budget += _REFILL
            return None
        self._budget -= _COST_OF_READING
        try:
            return self._read(module)
        except UnknownError:
            return None

    def for_rollout(self, model: Any, inherited: Any) -> Any:
        """Return the policy for a rollout. `inherited` is the method that ours overrides."""
        self._require_inherited(inherited, "collect_rollouts")
        if model._last_obs is None:
            raise UnknownError("there is no observation yet")
        return self._if_unchanged(model.policy, self.unshown is None) or self._read(model.policy)

    def for_update(self, model: Any, inherited: Any) -> Any:
        """Return the policy for an update."""
        self._require_inherited(inherited, "train")
        if torch.is_anomaly_enabled() or not torch.is_grad_enabled():
            raise UnknownError("autograd is off, or is looking for anomalies")
        return self._if_unchanged(model.policy) or self._read(model.policy)

    def optimizer(
        self, name: str, theirs: Any, holder: Arrays, parameters: Parameters
    ) -> FusedOptimizer:
        """Return the fused form of one of the model's optimisers, as it is now."""
        kept = self._optimizers.get(name)
        if not (kept and kept.serves(theirs, holder)):
            kept = self._optimizers[name] = FusedOptimizer(theirs, holder, parameters)
        return kept

    def note(self, part: str, route: str, reason: str, is_slow: bool = False) -> None:
        """Record the route of `"Rollouts"` or `"Updates"`, and log it if it is new."""
        if self.latest.get(part) != (route, reason, is_slow):
            self.latest[part] = route, reason, is_slow
            how = " in SB3's own loop" * (is_slow and part == "Rollouts")
            _log.info('%s take the route "%s"%s: %s.', part, route, how, reason)

    def _if_unchanged(self, module: Any, checks_modules: bool = True) -> Any:
        policy = self._policy
        if policy is None or policy.module is not module or torch._C._is_any_autocast_enabled():
            return None
        watch = policy.weights.watch
        if not (watch.holds() if checks_modules else watch.tensors_hold()):
            return None
        policy.weights.read()
        return policy

    def _read(self, module: Any) -> Any:
        self._policy, self._refused = None, module
        if torch._C._is_any_autocast_enabled():
            raise UnknownError("autocast is on")
        policy = self._fuse(module, self._cores)
        if obstacle := versions.obstacle(self._ours, self._theirs):
            raise UnknownError(obstacle)
        self._policy, self._refused = policy, None
        return policy

    def _require_inherited(self, method: Any, name: str) -> None:
        if not is_unchanged(method, getattr(self._theirs, name)):
            raise UnknownError(f"the {name} of a base class is not SB3's")
