"""Fills a rollout buffer step by step, as SB3's `collect_rollouts` does."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.utils import obs_as_tensor

from stepwell._training import kernels
from stepwell._training.policy import TorchPolicy
from stepwell._training.vec_envs import Replacements


class Collection:
    """One rollout in the making. The buffer's `pos` says how far it has come.

    Attributes:
        policy: What acts now. A callback may change the policy, even to one that is unknown.
        has_callback: Whether anybody is told of the steps.
    """

    def __init__(
        self, arguments: dict[str, Any], policy: TorchPolicy, refresh: Callable[[], TorchPolicy]
    ) -> None:
        """Take `collect_rollouts`' arguments by name, and a function that gives the policy anew."""
        self.model, self.env = arguments["self"], arguments["env"]
        self.buffer, self.callback = arguments["rollout_buffer"], arguments["callback"]
        self.policy, self._refresh = policy, refresh
        is_empty = type(self.callback) is ConvertCallback and self.callback.callback is None
        self.has_callback = not is_empty
        self._is_maskable = "use_masking" in arguments
        self._locals = arguments
        """The variables of SB3's loop, which callbacks are shown."""

    def begin(self) -> None:
        self.buffer.reset()
        if self.model.use_sde:
            self.policy.reset_noise(self.env.num_envs)
        if self.has_callback:
            self.callback.on_rollout_start()
            self.policy = self._refresh()

    def take(self, steps: int, replacements: Replacements, act: Any = None) -> bool:
        """Take some steps, and return whether training goes on. `act` replaces the policy's."""
        replacements.put_in()
        try:
            return self._take(steps, replacements, act)
        finally:
            replacements.take_out()

    def _take(self, steps: int, replacements: Replacements, act: Any) -> bool:
        model, env, buffer, policy = self.model, self.env, self.buffer, self.policy
        count, uses_masks, masks = env.num_envs, self._locals.get("use_masking"), None
        for step in range(buffer.pos, buffer.pos + steps):
            if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                policy.reset_noise(count)
            obs = model._last_obs
            if uses_masks:
                masks = np.array(env.env_method("action_masks"))
            flat_masks = None if masks is None else masks.reshape(count, -1)
            actions, values, log_probs = (act or policy.act)(obs, flat_masks)
            given = policy.bounds(actions) if policy.bounds else actions
            new_obs, rewards, dones, infos = results = env.step(given)
            model.num_timesteps += count

            if self.has_callback:
                self._show(step, obs, masks, given, actions, values, log_probs, *results)
                replacements.take_out()  # It may save a layer, or step one.
                if not self.callback.on_step():
                    return False
                replacements.put_in()
                self.policy = policy = self._refresh()
                self._locals |= {"idx": count - 1, "done": dones[-1]}

            model._update_info_buffer(infos, dones)
            if any(dones.tolist()):
                self.bootstrap(rewards, dones, infos)
            # fmt: off
            kernels.store_step(
                step,
                buffer.observations, model._last_obs,
                buffer.actions, actions,
                buffer.rewards, rewards,
                buffer.episode_starts, model._last_episode_starts,
                buffer.values, values,
                buffer.log_probs, log_probs,
            )
            # fmt: on
            if uses_masks:
                kernels.store_step(step, buffer.action_masks, masks)
            buffer.pos = step + 1
            model._last_obs, model._last_episode_starts = new_obs, dones
        return True

    def bootstrap(self, rewards: Any, dones: Any, infos: list[dict[str, Any]]) -> None:
        """Add to the rewards the value of what time limits have cut off."""
        for row in np.flatnonzero(dones).tolist():
            final = infos[row].get("terminal_observation")
            if final is not None and infos[row].get("TimeLimit.truncated", False):
                value = self.policy.value_of_one(final)
                rewards[row] += self.model.gamma * value[0]
                if self.has_callback:
                    self._locals["terminal_obs"] = self.policy.module.obs_to_tensor(final)[0]
                    self._locals["terminal_value"] = self._tensor(value)

    def end(self) -> None:
        """Compute the advantages and returns of the full buffer."""
        model, buffer = self.model, self.buffer
        buffer.full = True
        values = self.policy.values(model._last_obs)
        columns = buffer.rewards, buffer.values, buffer.episode_starts
        arrays: Any = [
            np.ascontiguousarray(it, np.float32)
            for it in (*columns, values, model._last_episode_starts)
        ]
        buffer.advantages[:] = kernels.advantages(*arrays, buffer.gamma, buffer.gae_lambda)  # type: ignore[call-arg]
        buffer.returns = buffer.advantages + buffer.values
        if self.has_callback:
            if not self._is_maskable:
                self._locals |= {"n_steps": buffer.pos, "values": self._tensor(values)}
                if isinstance(model.action_space, spaces.Discrete):
                    self._locals["actions"] = self._locals["actions"].reshape(-1, 1)
                self.callback.update_locals(self._locals)
            self.callback.on_rollout_end()

    def _show(self, step: int, obs: Any, masks: Any, given: Any, *results: Any) -> None:
        """Give the callback its `locals`. As in SB3, what it changes in place is what is stored."""
        shown, device = self._locals, self.policy.device
        shown["actions"], values, log_probs, *of_step = results
        shown["new_obs"], shown["rewards"], shown["dones"], shown["infos"] = of_step
        shown["n_steps"] = step
        is_array = type(obs) is np.ndarray
        shown["obs_tensor"] = self._tensor(obs) if is_array else obs_as_tensor(obs, device)
        shown["values"], shown["log_probs"] = self._tensor(values), self._tensor(log_probs)
        if self._is_maskable:
            shown["action_masks"] = masks
        else:
            shown["clipped_actions"] = given
        self.policy.show_distribution(obs, masks)
        self.callback.update_locals(shown)

    def _tensor(self, array: Any) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.policy.is_on_cpu else tensor.to(self.policy.device)
