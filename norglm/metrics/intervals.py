"""95% confidence intervals that keep their coverage on small samples.

Bootstrap percentile intervals are too narrow for few examples, so the bootstrap standard error is combined with
Student's t distribution.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

_RESAMPLE_COUNT = 1000
_NORMAL_CRITICAL_VALUE = 1.959964

FloatArray = NDArray[np.float64]
Interval = tuple[float, float]


def _compute_ratio(totals: FloatArray) -> float:
    return float(totals[0] / totals[1]) if totals[1] else 0.0


class Metric(NamedTuple):
    """A corpus-level metric expressed by additive per-example statistics, so that it can be resampled cheaply."""

    statistics: FloatArray
    """Shape (example_count, statistic_count)."""
    score_function: Callable[[FloatArray], float] = _compute_ratio
    """Maps the column sums of `statistics` to the score. The default divides the first sum by the second."""
    bounds: Interval = (0, 100)
    """The range to which confidence intervals are clipped."""

    @classmethod
    def from_values(cls, values: Sequence[float], bounds: Interval = (0, 100)) -> "Metric":
        """Build the metric whose score is the mean of `values`."""
        return cls(np.column_stack([values, np.ones(len(values))]), bounds=bounds)

    @property
    def value(self) -> float:
        return self.score_function(self.statistics.sum(0))


class MetricChange(BaseModel):
    before: float
    after: float
    interval: Interval
    """The 95% confidence interval of `after - before`."""
    p_value: float
    """Two-sided, under the null hypothesis of no change."""


def compute_intervals(metrics: Mapping[str, Metric], groups: Sequence[Hashable]) -> dict[str, Interval]:
    """Compute each metric's confidence interval by a cluster bootstrap.

    `groups` has a key per example. Examples with equal keys, such as questions on one article, are resampled
    together. The result is empty if there are fewer than two groups.
    """
    group_count = len(set(groups))
    if group_count < 2:
        return {}
    critical_value = _compute_t_critical_value(group_count - 1)
    bootstrap_scores = _compute_bootstrap_scores(list(metrics.values()), groups)
    intervals = {}
    for (name, metric), scores in zip(metrics.items(), bootstrap_scores, strict=True):
        margin = critical_value * _compute_standard_error(scores, group_count)
        lower_bound, upper_bound = metric.bounds
        intervals[name] = (max(metric.value - margin, lower_bound), min(metric.value + margin, upper_bound))
    return intervals


def compute_paired_changes(
    before: Mapping[str, Metric], after: Mapping[str, Metric], groups: Sequence[Hashable]
) -> dict[str, MetricChange]:
    """Run a paired bootstrap test for each metric that is in both `before` and `after`.

    Both must be computed on the same examples, which must form at least two groups.
    """
    names = [name for name in before if name in after]
    group_count = len(set(groups))
    scores = _compute_bootstrap_scores([metrics[name] for name in names for metrics in (before, after)], groups)
    changes = {}
    for name, before_scores, after_scores in zip(names, scores[::2], scores[1::2], strict=True):
        standard_error = _compute_standard_error(after_scores - before_scores, group_count)
        changes[name] = build_change(before[name].value, after[name].value, standard_error, group_count - 1)
    return changes


def build_change(before: float, after: float, standard_error: float, degrees_of_freedom: float) -> MetricChange:
    """Run a t-test on `after - before`, which has `standard_error`."""
    difference = after - before
    margin = _compute_t_critical_value(degrees_of_freedom) * standard_error
    return MetricChange(
        before=before,
        after=after,
        interval=(difference - margin, difference + margin),
        p_value=_compute_p_value(difference, standard_error, degrees_of_freedom),
    )


def compute_wilson_interval(percent: float, trial_count: int) -> Interval:
    """Compute the Wilson score interval of a percentage, which has a positive width even at 0 and 100."""
    proportion = percent / 100
    correction = _NORMAL_CRITICAL_VALUE**2 / trial_count
    center = proportion + correction / 2
    margin = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4)
    lower = 100 * (center - margin) / (1 + correction)
    upper = 100 * (center + margin) / (1 + correction)
    return max(lower, 0), min(upper, 100)


def _compute_bootstrap_scores(metrics: list[Metric], groups: Sequence[Hashable]) -> list[FloatArray]:
    """Return each metric's scores on the same bootstrap resamples of the groups."""
    group_indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    group_count = len(group_indices)
    statistics = np.hstack([metric.statistics for metric in metrics])
    group_totals = np.zeros((group_count, statistics.shape[1]))
    np.add.at(group_totals, [group_indices[group] for group in groups], statistics)

    generator = np.random.default_rng(0)
    resample_totals = []
    for _ in range(_RESAMPLE_COUNT):
        multiplicities = np.bincount(generator.integers(group_count, size=group_count), minlength=group_count)
        resample_totals.append(multiplicities @ group_totals)

    column_offsets = np.cumsum([metric.statistics.shape[1] for metric in metrics])[:-1]
    totals_by_metric = np.hsplit(np.array(resample_totals), column_offsets)
    return [
        np.array(list(map(metric.score_function, totals)))
        for metric, totals in zip(metrics, totals_by_metric, strict=True)
    ]


def _compute_standard_error(bootstrap_scores: FloatArray, group_count: int) -> float:
    return math.sqrt(group_count / (group_count - 1)) * float(bootstrap_scores.std())


def _compute_t_critical_value(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # Imported on use: recipe classes import this module.

    return float(stdtrit(degrees_of_freedom, 0.975))


def _compute_p_value(difference: float, standard_error: float, degrees_of_freedom: float) -> float:
    from scipy.special import stdtr

    if not standard_error:
        return 0.0 if difference else 1.0
    return float(2 * stdtr(degrees_of_freedom, -abs(difference) / standard_error))
