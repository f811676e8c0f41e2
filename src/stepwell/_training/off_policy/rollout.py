"""Takes steps for a replay buffer, as SB3's off-policy `collect_rollouts` does."""

from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit

from stepwell._training.known import is_silent
from stepwell._training.off_policy import replay
from stepwell._training.vec_envs import faster_steps


def collect(shown: dict[str, Any], layers: list[Any]) -> RolloutReturn:
    """Take a rollout. `shown` has the arguments of SB3's method, and serves as its `locals`."""
    model, env, callback, frequency, buffer, noise, learning_starts, log_interval = shown.values()
    count, steps, episodes = env.num_envs, 0, 0
    counts_steps = frequency.unit is TrainFrequencyUnit.STEP
    has_callback = not is_silent(callback)
    if model.use_sde:
        model._reset_sde_noise(count)
    callback.on_rollout_start()
    may_write = model._may_write_buffer(buffer)
    with (replacements := faster_steps(layers)):
        while (steps if counts_steps else episodes) < frequency.frequency:
            if model.use_sde and model.sde_sample_freq > 0 and steps % model.sde_sample_freq == 0:
                model._reset_sde_noise(count)
            actions, buffer_actions = model._sample_action(learning_starts, noise, count)
            new_obs, rewards, dones, infos = env.step(actions)
            model.num_timesteps += count
            steps += 1

            if has_callback:
                shown.update(num_collected_steps=steps, num_collected_episodes=episodes)
                shown.update(continue_training=True, actions=actions, buffer_actions=buffer_actions)
                shown.update(new_obs=new_obs, rewards=rewards, dones=dones, infos=infos)
                callback.update_locals(shown)
                replacements.take_out()  # It may save a layer, or step one.
                if not callback.on_step():
                    return RolloutReturn(steps * count, episodes, continue_training=False)
                replacements.put_in()
                shown.update(idx=count - 1, done=dones[-1])
                may_write = model._may_write_buffer(buffer)

            model._update_info_buffer(infos, dones)
            has_ended = any(ends := np.asarray(dones).tolist())
            if may_write and not has_ended:
                _store(model, buffer, buffer_actions, new_obs, rewards, dones, infos)
            else:
                model._store_transition(buffer, buffer_actions, new_obs, rewards, dones, infos)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            model._on_step()

            for row in np.flatnonzero(ends).tolist() if has_ended else ():
                episodes += 1
                model._episode_num += 1
                if noise is not None:
                    shown["kwargs"] = {"indices": [row]} if count > 1 else {}
                    noise.reset(**shown["kwargs"])
                if log_interval is not None and model._episode_num % log_interval == 0:
                    model.dump_logs()
    callback.on_rollout_end()
    return RolloutReturn(steps * count, episodes, continue_training=True)


def _store(model: Any, buffer: Any, actions: Any, new_obs: Any, rewards: Any, *ends: Any) -> None:
    """Do as `_store_transition`, for a plain buffer and a step at which no episode has ended."""
    if (normalizer := model._vec_normalize_env) is None:
        model._last_original_obs = model._last_obs
        replay.add(buffer, model._last_obs, new_obs, actions, rewards, *ends)
    else:
        obs, rewards = normalizer.get_original_obs(), normalizer.get_original_reward()
        replay.add(buffer, model._last_original_obs, obs, actions, rewards, *ends)
        model._last_original_obs = obs
    model._last_obs = new_obs
