"""Paired bootstrap over utterances (Bisani and Ney, 2004)."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from steps_py.scoring.wer import ErrorCounts

_REPLICATE_COUNT = 10_000


class RelativeChange(NamedTuple):
    """A relative change of the error count in percent, with its 95% interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:+.1f}% [{self.low:+.1f}, {self.high:+.1f}]"


def _resample_sums(first: Sequence[int], second: Sequence[int]) -> np.ndarray:
    """Return the sums of `first` and `second` in each bootstrap replicate: (2, replicates)."""
    # Utterances with the same two counts are interchangeable, so large sets cost no more.
    pairs, counts = np.unique(np.column_stack([first, second]), axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(first), counts / len(first), _REPLICATE_COUNT)
    sums: np.ndarray = (draws @ pairs).T
    return sums


def compute_rate_interval(utterances: Collection[ErrorCounts]) -> list[float]:
    """Return the 95% interval of the pooled error rate of `utterances`, in percent."""
    errors, words = _resample_sums(
        [counts.total for counts in utterances], [counts.word_count for counts in utterances]
    )
    return list(np.percentile(100 * errors / np.maximum(words, 1), [2.5, 97.5]))


def compute_relative_change(
    baseline: Sequence[int], system: Sequence[int]
) -> RelativeChange | None:
    """Return the change from `baseline` to `system`, or None if `baseline` has no errors.

    Both hold the error counts of the same utterances, in the same order.
    """
    if not any(baseline):
        return None
    before, after = _resample_sums(baseline, system)
    low, high = np.percentile(100 * (after - before) / np.maximum(before, 1), [2.5, 97.5])
    return RelativeChange(100 * (sum(system) / sum(baseline) - 1), float(low), float(high))
