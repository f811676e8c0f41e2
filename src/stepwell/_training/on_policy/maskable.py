"""The subclass of sb3-contrib's MaskablePPO, which is imported only when it is asked for."""

from typing import Any

import sb3_contrib
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.maskable.utils import is_masking_supported

from stepwell._training.algorithm import Fused
from stepwell._training.on_policy.algorithms import OnPolicy
from stepwell._training.on_policy.policy import FusedPolicy
from stepwell._training.on_policy.update import Update, train_ppo
from stepwell._training.optimizer import FusedOptimizer


class MaskablePPO(OnPolicy, sb3_contrib.MaskablePPO, replaces=sb3_contrib.MaskablePPO):
    """A faster version of sb3-contrib's MaskablePPO, with the same results up to rounding."""

    __module__ = "stepwell.sb3"
    _has_masks = True

    def collect_rollouts(
        self,
        env: Any,
        callback: Any,
        rollout_buffer: Any,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        """Fill the buffer as sb3-contrib does, and return whether training is to go on."""
        arguments = env, callback, rollout_buffer, n_rollout_steps, use_masking
        holds_masks = isinstance(rollout_buffer, MaskableRolloutBuffer | MaskableDictRolloutBuffer)
        if holds_masks and (not use_masking or is_masking_supported(env)):
            return self._collect_fused(*arguments)
        return super(OnPolicy, self).collect_rollouts(*arguments)  # It has the errors.

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> Any:
        """Return the policy's actions among those that the masks allow, and `state`."""
        actions = self._fused_actions(observation, deterministic, action_masks)
        if actions is None:
            arguments = observation, state, episode_start, deterministic, action_masks
            return super(Fused, self).predict(*arguments)
        return actions, state

    def _train_fused(self, policy: FusedPolicy, optimizer: FusedOptimizer) -> None:
        with Update(self, policy, optimizer, self.batch_size) as update:
            train_ppo(self, update, least_to_normalize=1)
