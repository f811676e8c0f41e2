"""Makes an environment's episodes those that its `Monitor` records, as `evaluate_policy` does.

Wrappers for training, such as SB3's for Atari, clip rewards and end an episode at each lost life.
The `Monitor` or `RecordEpisodeStatistics` beneath them sees the true game.
"""

import sys
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium
from gymnasium.wrappers import RecordEpisodeStatistics

from stepwell._util.attributes import core_of, layers_of
from stepwell.adapting import NEW_LIFE

GAME_LENGTH = "stepwell_game_length"
"""In a game's last info, the number of steps that its monitor has counted."""


class WholeGamesFactory(partial[Any]):
    """Calls a factory, and adds `WholeGames` if the environment has wrappers above a monitor.

    As a `partial`, it lets a pool see which factory it holds.
    """

    def __call__(self, /) -> Any:
        env = super().__call__()
        sb3 = sys.modules.get("stable_baselines3.common.monitor")
        monitors = RecordEpisodeStatistics, getattr(sb3, "Monitor", ())
        # Beneath a wrapper that weighs objectives, a monitor's rewards are vectors.
        if isinstance(env, monitors) or hasattr(core_of(env), "reward_space"):
            return env
        for above, layer in pairwise(layers_of(env)):
            if isinstance(layer, monitors) and isinstance(env, gymnasium.Wrapper):
                above.env = _Game(layer)
                return WholeGames(env, above.env)
        return env


class _GameOverError(Exception):
    """Stops a reset that would begin another game."""


class _Game(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Wraps the monitor directly, to see the game's own rewards, steps and resets."""

    must_reset = is_between_lives = has_ended = False
    pending_reward, length = 0.0, 0
    _observation: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if self.is_between_lives:
            raise _GameOverError
        self.must_reset = self.has_ended = False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        if self.must_reset:
            # `EpisodicLifeEnv` goes on with an unfinished game, unless it is told that it is over.
            return self._observation, 0.0, True, False, {}
        self._observation, reward, terminated, truncated, _ = transition = self.env.step(action)
        self.pending_reward += float(reward)
        self.length += 1
        self.has_ended = terminated or truncated
        return transition


class WholeGames(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives the game's own rewards, and resets the wrappers after a life without ending."""

    def __init__(self, env: gymnasium.Env[Any, Any], game: _Game) -> None:
        super().__init__(env)
        self._game = game

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        game, self._options = self._game, options
        game.must_reset, game.is_between_lives = True, False
        game.pending_reward, game.length = 0.0, 0
        first = self.env.reset(seed=seed, options=options)
        if game.must_reset:
            raise RuntimeError(
                f"the reset of {self.env} did not begin a new game beneath its monitor; evaluate "
                "it without the wrapper that holds resets back"
            )
        return first

    def step(self, action: Any) -> Any:
        game = self._game
        observation, _, terminated, truncated, info = self.env.step(action)
        if terminated and not (truncated or game.has_ended):
            game.is_between_lives = True
            with suppress(_GameOverError):
                after, _ = self.env.reset(options=self._options)
                if not game.has_ended:
                    observation, terminated, info = after, False, {**info, NEW_LIFE: True}
            game.is_between_lives = False
        if terminated or truncated:
            info = {**info, GAME_LENGTH: game.length}
        reward, game.pending_reward = game.pending_reward, 0.0
        return observation, reward, terminated, truncated, info
