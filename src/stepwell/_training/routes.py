"""Chooses, before each rollout and update of a model, between the fused way and SB3's own."""

import logging
import sys
from typing import Any

import torch
from stable_baselines3.common import buffers

from stepwell._training import versions, workers
from stepwell._training.known import UnknownError, is_unchanged, require
from stepwell._training.optimizer import FusedOptimizer
from stepwell._training.policy import FusedPolicy, TorchPolicy

_log = logging.getLogger("stepwell")


class Routes:
    """Keeps one model's fused policy and optimiser while they serve, and logs changes of route.

    Its methods raise `UnknownError` for what must take SB3's own code. A copy of it is empty.

    Attributes:
        latest: For `"Rollouts"` and `"Updates"`, the route last taken and the reason for it.
    """

    def __init__(self, ours: type, theirs: type) -> None:
        self.latest: dict[str, tuple[str, str]] = {}
        self._ours, self._theirs = ours, theirs
        self._policy: FusedPolicy | None = None
        self._optimizer: FusedOptimizer | None = None
        self._refused: Any = None
        """A policy that was unknown when it was last read."""

    def __reduce__(self) -> Any:
        return Routes, (self._ours, self._theirs)

    def policy(self, module: Any) -> FusedPolicy:
        """Return the fused form of a policy as it is now."""
        if torch._C._is_any_autocast_enabled():
            raise UnknownError("autocast is on")
        policy = self._policy
        if policy and policy.module is module and policy.weights.watch.holds():
            policy.weights.read()
            return policy
        self._policy, self._refused = None, module
        policy = FusedPolicy(module)
        if obstacle := versions.obstacle(self._ours, self._theirs):
            raise UnknownError(obstacle)
        self._policy, self._refused = policy, None
        workers.our_vec_env().warns_of_spinning = False
        return policy

    def policy_if_known(self, module: Any) -> FusedPolicy | None:
        """Do as `policy`, but spend no time on one that was refused at the last rollout."""
        try:
            return None if module is self._refused else self.policy(module)
        except UnknownError:
            return None

    def any_policy(self, model: Any) -> TorchPolicy:
        return self.policy_if_known(model.policy) or TorchPolicy(model.policy)

    def for_rollout(self, model: Any, inherited: Any, buffer: Any, steps: int) -> FusedPolicy:
        """Return the policy for a rollout. `inherited` is the method that ours stands before."""
        self._require_inherited(inherited, "collect_rollouts")
        require(buffer, _base_of(buffer), "add", "reset", "compute_returns_and_advantage")
        if steps != buffer.buffer_size:
            raise UnknownError(f"{steps} steps are asked for a buffer of {buffer.buffer_size}")
        if model._last_obs is None:
            raise UnknownError("there is no observation yet")
        return self.policy(model.policy)

    def for_update(self, model: Any, inherited: Any) -> tuple[FusedPolicy, FusedOptimizer]:
        """Return the policy and the optimiser for an update."""
        self._require_inherited(inherited, "train")
        buffer = model.rollout_buffer
        require(buffer, _base_of(buffer), "get", "_get_samples", "to_torch")
        if torch.is_anomaly_enabled() or not torch.is_grad_enabled():
            raise UnknownError("autograd is off, or is looking for anomalies")
        policy, optimizer = self.policy(model.policy), model.policy.optimizer
        if not (self._optimizer and self._optimizer.serves(optimizer, policy.weights)):
            self._optimizer = FusedOptimizer(optimizer, policy.weights)
        return policy, self._optimizer

    def place_of_actor(
        self, model: Any, layers: list[Any], callback: Any, uses_masks: bool
    ) -> tuple[str, str]:
        """Return the route of a rollout whose policy is fused, and the reason for it."""
        try:
            workers.require_possible(layers, model, uses_masks)
            if model.rollouts == "workers":
                return "workers", "that was asked for"
            workers.require_unnoticed(layers, model, callback)
        except UnknownError as error:
            return "lock step", str(error)
        return "workers", "nothing needs to see the steps as they happen"

    def note(self, part: str, route: str, reason: str, how: str = "") -> None:
        """Record the route of `"Rollouts"` or `"Updates"`, and log it if it is new."""
        if self.latest.get(part) != (route, reason):
            self.latest[part] = route, reason
            _log.info('%s take the route "%s"%s: %s.', part, route, how, reason)

    def _require_inherited(self, method: Any, name: str) -> None:
        if not is_unchanged(method, getattr(self._theirs, name)):
            raise UnknownError(f"the {name} of a base class is not SB3's")


def _base_of(buffer: Any) -> type:
    """Return the library's class of buffer that is nearest to this one's."""
    contrib = sys.modules.get("sb3_contrib.common.maskable.buffers")
    known = [buffers.RolloutBuffer, buffers.DictRolloutBuffer]
    known += [contrib.MaskableRolloutBuffer, contrib.MaskableDictRolloutBuffer] if contrib else []
    return next((it for it in type(buffer).__mro__ if it in known), buffers.RolloutBuffer)
