"""Fills a rollout buffer step by step, as SB3's `collect_rollouts` does."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.utils import obs_as_tensor

from stepwell._training import kernels
from stepwell._training.known import changed_method, is_silent
from stepwell._training.on_policy.policy import TorchPolicy
from stepwell._training.vec_envs import Replacements


class Collection:
    """Takes the steps of one rollout, and stores them in its buffer.

    Attributes:
        step: How many steps have been stored.
        policy: What acts now. It may be changed at any step, even to one that is unknown.
        has_callback: Whether `learn` was given a callback.
    """

    def __init__(
        self,
        model: Any,
        env: Any,
        callback: Any,
        buffer: Any,
        steps: int,
        use_masking: bool | None,
        policy: TorchPolicy,
        refresh: Callable[[], TorchPolicy],
    ) -> None:
        """Take `collect_rollouts`' arguments, the policy, and a function that gives it anew.

        `use_masking` is `None` for an algorithm that has no masks.
        """
        self.model, self.env, self.callback, self.buffer = model, env, callback, buffer
        self.step, self.steps, self.use_masking = 0, steps, use_masking
        self.policy, self._refresh = policy, refresh
        self.has_callback = not is_silent(callback)
        self._locals = {"self": model, "env": env, "callback": callback}
        """The variables of SB3's loop, which callbacks are shown."""
        self._locals |= {"rollout_buffer": buffer, "n_rollout_steps": steps}
        self._locals |= {} if use_masking is None else {"use_masking": use_masking}

    def begin(self) -> None:
        self.buffer.reset()
        if self.model.use_sde:
            self.policy.reset_noise(self.env.num_envs)
        if self.has_callback:
            self.callback.on_rollout_start()
            self.policy = self._refresh()

    def may_write_buffer(self) -> bool:
        """Return whether writing to the buffer's arrays does what its `add` would."""
        buffer = self.buffer
        if changed_method(buffer, base_of_buffer(buffer.__class__), ["add"]):
            return False
        return (buffer.pos, buffer.buffer_size) == (self.step, self.steps)

    def take(self, steps: int, replacements: Replacements, act: Any = None) -> bool:
        """Take some steps, and return whether training goes on. `act` replaces the policy's."""
        with replacements:
            return self._take(steps, replacements, act)

    def _take(self, steps: int, replacements: Replacements, act: Any) -> bool:
        model, env, buffer, policy = self.model, self.env, self.buffer, self.policy
        count, masks, may_write = env.num_envs, None, self.may_write_buffer()
        for step in range(self.step, self.step + steps):
            if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                policy.reset_noise(count)
            obs = model._last_obs
            if self.use_masking:
                masks = np.array(env.env_method("action_masks"))
            flat_masks = None if masks is None else masks.reshape(count, -1)
            actions, values, log_probs = (act or policy.act)(obs, flat_masks)
            given = policy.for_env(actions, model.action_space)
            new_obs, rewards, dones, infos = results = env.step(given)
            model.num_timesteps += count

            if self.has_callback:
                self._show(step, obs, masks, given, actions, values, log_probs, *results)
                replacements.take_out()  # It may save a layer, or step one.
                if not self.callback.on_step():
                    return False
                replacements.put_in()
                self._locals |= {"idx": count - 1, "done": dones[-1]}
                may_write = self.may_write_buffer()
            if self.has_callback or not policy.is_in_place():
                self.policy = policy = self._refresh()

            model._update_info_buffer(infos, dones)
            if any(dones.tolist()):
                self.bootstrap(rewards, dones, infos)
            self.step = step + 1
            if may_write:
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
                if masks is not None:
                    kernels.store_step(step, buffer.action_masks, masks)
                buffer.pos = step + 1
            else:
                self._add(actions, rewards, values, log_probs, masks)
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
        buffer.full |= buffer.pos == buffer.buffer_size
        values, dones = self.policy.values(model._last_obs), model._last_episode_starts
        if changed_method(
            buffer, base_of_buffer(buffer.__class__), ["compute_returns_and_advantage"]
        ):
            buffer.compute_returns_and_advantage(last_values=self._tensor(values), dones=dones)
        else:
            columns = buffer.rewards, buffer.values, buffer.episode_starts, values, dones
            arrays: Any = [np.ascontiguousarray(it, np.float32) for it in columns]
            buffer.advantages[:] = kernels.advantages(*arrays, buffer.gamma, buffer.gae_lambda)  # type: ignore[call-arg]
            buffer.returns = buffer.advantages + buffer.values
        if self.has_callback:
            if self.use_masking is None:
                self._locals |= {"n_steps": self.step, "values": self._tensor(values)}
                self._locals["actions"] = self._as_stored(self._locals["actions"])
                self.callback.update_locals(self._locals)
            self.callback.on_rollout_end()

    def _add(self, actions: Any, rewards: Any, values: Any, log_probs: Any, masks: Any) -> None:
        self.buffer.add(
            *(self.model._last_obs, self._as_stored(actions), rewards),
            *(self.model._last_episode_starts, self._tensor(values), self._tensor(log_probs)),
            **{} if self.use_masking is None else {"action_masks": masks},
        )

    def _as_stored(self, actions: Any) -> Any:
        is_discrete = isinstance(self.model.action_space, spaces.Discrete)
        return actions.reshape(-1, 1) if is_discrete else actions

    def _show(self, step: int, obs: Any, masks: Any, given: Any, *results: Any) -> None:
        """Give the callback its `locals`. As in SB3, what it changes in place is what is stored."""
        shown, device = self._locals, self.policy.device
        shown["actions"], values, log_probs, *of_step = results
        shown["new_obs"], shown["rewards"], shown["dones"], shown["infos"] = of_step
        shown["n_steps"] = step
        is_array = type(obs) is np.ndarray
        shown["obs_tensor"] = self._tensor(obs) if is_array else obs_as_tensor(obs, device)
        shown["values"], shown["log_probs"] = self._tensor(values), self._tensor(log_probs)
        if self.use_masking is not None:
            shown["action_masks"] = masks
        else:
            shown["clipped_actions"] = given
        self.policy.show_distribution()
        self.callback.update_locals(shown)

    def _tensor(self, array: Any) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.policy.is_on_cpu else tensor.to(self.policy.device)


@cache
def base_of_buffer(kind: type) -> type:
    """Return the library's class of buffer that is nearest to this one."""
    contrib = sys.modules.get("sb3_contrib.common.maskable.buffers")
    known = [buffers.RolloutBuffer, buffers.DictRolloutBuffer]
    known += [contrib.MaskableRolloutBuffer, contrib.MaskableDictRolloutBuffer] if contrib else []
    return next((it for it in kind.__mro__ if it in known), buffers.RolloutBuffer)
