"""Sampling variance of metrics whose definitions are opaque functions of a list of examples."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit

from norglm.metrics.intervals import Interval

ALPHA = 0.05
_BLOCK_COUNT = 20
_MIN_BATCH_MEANS_EXAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    variance: float
    degrees_of_freedom: float
    """0 if there are too few observations to estimate the variance."""

    @classmethod
    def from_samples(cls, value: float, samples: ArrayLike) -> Self:
        """Give `value` the variance of the mean of `samples`."""
        count = np.size(samples)
        return cls(value, float(np.var(np.asarray(samples), ddof=1)) / count if count > 1 else 0.0, max(count - 1, 0))

    def compute_interval(self, lower_tail: float = ALPHA / 2) -> Interval | None:
        if not self.degrees_of_freedom:
            return None
        quantiles = stdtrit(self.degrees_of_freedom, [lower_tail, 1 - ALPHA / 2])
        lower, upper = self.value + quantiles * math.sqrt(self.variance)
        return float(lower), float(upper)


def sum_estimates(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Return the weighted sum of independent `estimates`, with the Welch-Satterthwaite degrees of freedom."""
    values, variances, degrees_of_freedom = np.array(estimates, float).T
    variances = variances * np.square(weights)
    denominator = (variances**2 / np.maximum(degrees_of_freedom, 1)).sum()
    total_degrees = variances.sum() ** 2 / denominator if denominator else degrees_of_freedom.sum()
    return Estimate(float(values @ weights), float(variances.sum()), float(total_degrees))


def compute_clopper_pearson_interval(outcomes: Sequence[float], lower_tail: float) -> Interval:
    """Return the exact interval of the proportion of ones in `outcomes`."""
    successes = sum(outcomes)
    failures = len(outcomes) - successes
    lower = betaincinv(successes, failures + 1, lower_tail) if successes else 0.0
    upper = betaincinv(successes + 1, failures, 1 - ALPHA / 2) if failures else 1.0
    return float(lower), float(upper)


def compute_block_samples[T](items: Sequence[T], value: float, aggregate: Callable[[list[T]], float]) -> list[float]:
    """Return one observation of a corpus-level metric for each random block of `items`, whose metric is `value`.

    They are jackknife pseudo-values, or for a large corpus the blocks' own scores, which cost one more pass in all.
    The blocks depend only on the number of items, so those of two runs are paired.
    """
    block_count = min(len(items), _BLOCK_COUNT)
    if block_count < 2:
        return [value]
    item_blocks = list(zip(items, np.random.default_rng(0).permutation(len(items)) % block_count, strict=True))
    if len(items) >= _MIN_BATCH_MEANS_EXAMPLES:
        return [aggregate([item for item, block in item_blocks if block == index]) for index in range(block_count)]
    return [
        block_count * value - (block_count - 1) * aggregate([item for item, block in item_blocks if block != index])
        for index in range(block_count)
    ]
