"""The episodes that `evaluate` is given, and the results that it returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964  # The normal quantile for a two-sided 95% interval.


@dataclass(frozen=True)
class Episode:
    """One episode to evaluate, which starts with `env.reset(seed=seed, options=options)`."""

    __module__ = "stepwell"

    seed: int
    options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        seed: Any = self.seed
        if (
            isinstance(seed, bool)
            or not isinstance(seed, int | np.integer)
            or not 0 <= seed < 2**63
        ):
            raise ValueError(f"an episode's seed must be a whole number from 0 up, not {seed!r}")
        if not (self.options is None or isinstance(self.options, Mapping)):
            raise TypeError(f"an episode's options must be a dict or None, not {self.options!r}")


class Outcome(NamedTuple):
    """The result of one episode. One that has an `error` could not be finished."""

    total: Any = None
    discounted: Any = None
    length: int = 0
    success: bool | None = None
    final_info: Any = None
    error: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """The results of `evaluate`, with a row for each episode, in the order of the episodes.

    It prints as a summary.

    Attributes:
        returns: Each episode's total reward. Vector rewards have a column for each objective, and
            multi-agent environments give a dict by agent. It is NaN for one that failed.
        lengths: Each episode's number of steps, or 0 if it failed.
        discounted_returns: Like `returns`, under the option `discount`.
        seeds: The seed that each episode's `reset` was given, with which to run it again.
        final_infos: The info of each episode's last step, without any key `"episode"`.
        success: Whether any step's info had a true `is_success` or `success`. It is `None` if no
            info of any episode had either key.
        errors: By its index, why each episode that kept failing could not be finished.
        resumed: How many episodes were read from the file `results`, and not run.
    """

    __module__ = "stepwell"

    returns: Any
    lengths: NDArray[np.int64]
    discounted_returns: Any
    seeds: NDArray[np.int64]
    final_infos: list[dict[Any, Any]] = field(default_factory=list)
    success: NDArray[np.bool_] | None = None
    errors: dict[int, str] = field(default_factory=dict)
    resumed: int = 0

    @property
    def success_rate(self) -> float | None:
        """The share of all episodes that succeeded. One that failed counts, as no success."""
        return None if self.success is None else float(self.success.mean())

    @property
    def success_interval(self) -> tuple[float, float] | None:
        """Wilson's 95% confidence interval for `success_rate`."""
        if (rate := self.success_rate) is None:
            return None
        weight = _Z**2 / len(self.seeds)
        centre = (rate + weight / 2) / (1 + weight)
        half = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
        return max(centre - half, 0.0), min(centre + half, 1.0)

    def __str__(self) -> str:
        count, parts = len(self.seeds), []
        if interval := self.success_interval:
            low, high = interval
            parts.append(f"success {self.success_rate:.1%} (95% interval {low:.1%} to {high:.1%})")
        if (finished := self.lengths > 0).any():
            parts.append(f"mean return {_mean(self.returns, finished)}")
            parts.append(f"mean length {_mean(self.lengths, finished)}")
        if self.errors:
            parts.append(f"{len(self.errors)} FAILED: no success, and left out of the means")
        earlier = f" ({self.resumed} of them from an earlier run's file)" * bool(self.resumed)
        return f"{count} episode{'s' * (count != 1)}{earlier}: {', '.join(parts)}"


def _mean(values: Any, where: NDArray[np.bool_]) -> str:
    if isinstance(values, dict):
        return " and ".join(f"{_mean(own, where)} for {agent}" for agent, own in values.items())
    return np.array2string(values[where].mean(axis=0), formatter={"float": "{:.4g}".format})


def evaluation_of(episodes: list[Episode], outcomes: list[Outcome], resumed: int) -> Evaluation:
    """Return the `Evaluation` of some episodes, given the outcome of each."""
    successes = [each.success for each in outcomes]
    is_reported = any(success is not None for success in successes)
    return Evaluation(
        _stack([each.total for each in outcomes]),
        np.array([each.length for each in outcomes], np.int64),
        _stack([each.discounted for each in outcomes]),
        np.array([each.seed for each in episodes], np.int64),
        [each.final_info or {} for each in outcomes],
        np.array(list(map(bool, successes))) if is_reported else None,
        {index: each.error for index, each in enumerate(outcomes) if each.error is not None},
        resumed,
    )


def _stack(values: list[Any]) -> Any:
    """Return an array of values, or one for each agent, with 0 where that agent was absent.

    `None` stands for an episode that failed, and becomes NaN.
    """
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        agents = dict.fromkeys(agent for value in known for agent in value)
        return {
            agent: _stack([None if value is None else value.get(agent, 0.0) for value in values])
            for agent in agents
        }
    blank = np.full(np.shape(known[0]) if known else (), np.nan)
    return np.array([blank if value is None else value for value in values])
