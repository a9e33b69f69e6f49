"""Metrics, and their confidence intervals for events that depend on their neighbours in time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

BLOCKS = 20
_T_QUANTILE = 2.093  # Student's t at 97.5%, with BLOCKS - 1 degrees of freedom.

# A figure of the events that a boolean mask keeps, or None where it is undefined.
type Statistic = Callable[[np.ndarray], float | None]


def mean(values: np.ndarray) -> Statistic:
    return lambda kept: float(values[kept].mean()) if kept.any() else None


def normalized_entropy(labels: np.ndarray, losses: np.ndarray) -> Statistic:
    """The loss over that of predicting the rate of all `labels`. A constant label has none.

    A few events, such as the misses, often all have one label, so their own rate would not do.
    """
    rate = float(labels.sum()) / max(len(labels), 1)

    def statistic(kept: np.ndarray) -> float | None:
        if not (0 < rate < 1 and kept.any()):
            return None
        share = labels[kept].mean()
        baseline = -(share * math.log(rate) + (1 - share) * math.log(1 - rate))
        return float(losses[kept].mean() / baseline)

    return statistic


def auc(labels: np.ndarray, scores: np.ndarray) -> Statistic:
    """The chance that a positive outscores a negative. A tie counts half."""
    distinct, levels = np.unique(scores, return_inverse=True)

    def statistic(kept: np.ndarray) -> float | None:
        positives, negatives = (
            np.bincount(levels[kept & side], minlength=len(distinct)) for side in (labels, ~labels)
        )
        pairs = int(positives.sum()) * int(negatives.sum())
        return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None

    return statistic


def excess_percent(losses: np.ndarray, reference: np.ndarray) -> Statistic:
    """How much higher one NE is than another on the same events, whose normaliser cancels."""

    def statistic(kept: np.ndarray) -> float | None:
        total = reference[kept].sum()
        return float(100 * (losses[kept].sum() / total - 1)) if total > 0 else None

    return statistic


def difference(first: Statistic, second: Statistic) -> Statistic:
    def statistic(kept: np.ndarray) -> float | None:
        a, b = first(kept), second(kept)
        return None if a is None or b is None else a - b

    return statistic


def blocks_of(events: int) -> np.ndarray:
    """Numbers `BLOCKS` stretches of consecutive events, of equal length."""
    return np.arange(events) * BLOCKS // events


def estimate(statistic: Statistic, kept: np.ndarray) -> dict[str, Any]:
    """The `value` on the `kept` events, which are in time order, and its 95% `interval`.

    A jackknife leaves out one block at a time, so events within a block may depend on each other.
    """
    value, interval = statistic(kept), None
    if value is not None and kept.sum() >= BLOCKS:
        block = np.full(len(kept), -1)
        block[kept] = blocks_of(int(kept.sum()))
        partial = np.array([statistic(kept & (block != b)) for b in range(BLOCKS)], np.float64)
        margin = _T_QUANTILE * math.sqrt((BLOCKS - 1) * partial.var())
        interval = [value - margin, value + margin] if math.isfinite(margin) else None
    return {"value": value, "interval": interval}
