"""Does, after a rollout, all that SB3's `collect_rollouts` does after each of its steps."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.utils import obs_as_tensor

from stepwell._adapters.on_policy.experience import Experience
from stepwell._adapters.on_policy.wrapper_stack import WrapperStack
from stepwell._rollouts.nested import map_leaves


class Playback:
    """Shows recorded steps to a model's wrappers, callback and logs, and fills its buffer.

    Attributes:
        callback_used_env: Whether the callback has asked or told the environments anything. Those
            were not at the step that it took them to be at.
    """

    def __init__(
        self, model: Any, stack: WrapperStack, callback: BaseCallback, buffer: RolloutBuffer
    ) -> None:
        self.callback_used_env = False
        self._model, self._stack, self._callback, self._buffer = model, stack, callback, buffer
        self._has_callback = type(callback) is not ConvertCallback or callback.callback is not None
        self._locals: dict[str, Any] = {}
        self._cut_off: dict[tuple[int, int], Any] = {}
        """By step and environment, the final observations of truncated episodes."""

    def run(self, experience: Experience, arguments: dict[str, Any]) -> bool:
        """Return whether training is to go on. `arguments` are those of `collect_rollouts`."""
        model, buffer, rollout = self._model, self._buffer, experience.rollout
        self._store(experience)
        steps: Sequence[int] = range(len(rollout))
        if not (self._has_callback or self._stack.wrappers):
            # Nothing looks at the others, and building their infos would take much of the time.
            steps = sorted({*rollout._steps.eventful_steps(), len(rollout) - 1})
        start, goes_on = model.num_timesteps, True
        with self._stack.frozen():
            for step in steps:
                # Even after a stop, so that the wrappers arrive where the environments are.
                results = self._stack.play(rollout.actions[step], rollout[step])
                new_obs, rewards, dones, infos = results
                if goes_on:
                    model.num_timesteps = start + (step + 1) * len(dones)
                    goes_on = not self._has_callback or self._call_back(
                        experience, step, results, arguments
                    )
                if goes_on:
                    model._update_info_buffer(infos, dones)
                    buffer.rewards[step] = rewards
                    self._note_truncations(step, dones, infos)
                model._last_obs, model._last_episode_starts = new_obs, dones
        if goes_on:
            self._finish()
        return goes_on

    def _store(self, experience: Experience) -> None:
        buffer, rollout = self._buffer, experience.rollout
        map_leaves(_fill, buffer.observations, experience.obs)
        _fill(buffer.actions, experience.actions)
        buffer.values[:], buffer.log_probs[:] = experience.values, experience.log_probs
        buffer.rewards[:] = rollout.rewards
        buffer.episode_starts[0] = self._model._last_episode_starts
        buffer.episode_starts[1:] = rollout.ended[:-1]

    def _call_back(
        self, experience: Experience, step: int, results: Any, arguments: dict[str, Any]
    ) -> bool:
        """Give the callback the local variables of SB3's loop, and return its answer."""
        device, pool = self._model.device, self._stack.base.pool
        self._buffer.pos = step
        self._locals = {
            **arguments,
            **dict(zip(("new_obs", "rewards", "dones", "infos"), results, strict=True)),
            "n_steps": step,
            "obs_tensor": obs_as_tensor(map_leaves(itemgetter(step), experience.obs), device),
            "actions": experience.actions[step],
            "clipped_actions": experience.rollout.actions[step],
            "values": torch.as_tensor(experience.values[step, :, None], device=device),
            "log_probs": torch.as_tensor(experience.log_probs[step], device=device),
        }
        self._callback.update_locals(self._locals)
        before = pool._group.calls_submitted
        goes_on = self._callback.on_step()
        self.callback_used_env |= pool._group.calls_submitted != before
        return bool(goes_on)

    def _note_truncations(self, step: int, dones: Any, infos: list[dict[str, Any]]) -> None:
        for row in dones.nonzero()[0].tolist():
            final = infos[row].get("terminal_observation")
            if final is not None and infos[row].get("TimeLimit.truncated", False):
                self._cut_off[step, row] = final

    def _finish(self) -> None:
        """Add the value of what time limits cut off, and compute returns and advantages."""
        model, buffer, policy = self._model, self._buffer, self._model.policy
        with torch.no_grad():
            if self._cut_off:
                finals = map_leaves(lambda *each: np.array(each), *self._cut_off.values())
                rest = model.gamma * policy.predict_values(policy.obs_to_tensor(finals)[0])
                buffer.rewards[*np.transpose(list(self._cut_off))] += rest.cpu().numpy().ravel()
            values = policy.predict_values(obs_as_tensor(model._last_obs, model.device))
        buffer.pos, buffer.full = buffer.buffer_size, True
        buffer.compute_returns_and_advantage(last_values=values, dones=model._last_episode_starts)
        self._callback.update_locals(self._locals | {"values": values, "n_steps": buffer.pos})
        self._callback.on_rollout_end()


def _fill(target: Any, source: Any) -> None:
    """Copy an array into one of the buffer's, which gives a discrete value an axis of its own."""
    target[:] = source.reshape(target.shape)
