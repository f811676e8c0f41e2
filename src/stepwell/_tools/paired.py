"""Compares measurements that took turns, so that a drift in the machine's speed cancels."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A median, and an interval that holds the true one with probability `confidence`."""

    median: float
    low: float
    high: float
    confidence: float

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def median(samples: Sequence[float]) -> Estimate:
    """Estimate the median of independent samples, whatever their distribution.

    The interval is the sign test's: the innermost pair of samples that reaches 95% confidence.
    Fewer than six samples cannot reach it, and give their whole range at a lower confidence.
    """
    ordered = sorted(samples)
    trimmed = 0
    while _coverage(len(ordered), trimmed + 1) >= CONFIDENCE:
        trimmed += 1
    return Estimate(
        median=statistics.median(ordered),
        low=ordered[trimmed],
        high=ordered[-1 - trimmed],
        confidence=_coverage(len(ordered), trimmed),
    )


def _coverage(count: int, trimmed: int) -> float:
    """Return the chance that the median lies among the samples left after trimming both ends."""
    outcomes_per_tail = sum(math.comb(count, below) for below in range(trimmed + 1))
    return 1 - 2 * outcomes_per_tail / (1 << count)


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Estimate the median of round-by-round ratios, in which drift that both sides felt cancels."""
    return median([a / b for a, b in zip(numerators, denominators, strict=True)])


def turn_order(entrants: Sequence[T], round_index: int) -> list[T]:
    """Return the entrants, reversed in odd rounds so that a steady drift favours nobody."""
    return list(reversed(entrants) if round_index % 2 else entrants)
