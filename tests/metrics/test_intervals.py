import numpy as np
import pytest
from scipy import stats

from norglm.metrics.intervals import Metric, compute_intervals, compute_paired_changes, compute_wilson_interval


def build_mean_metrics(values):
    return {"mean": Metric.from_values(values, (-np.inf, np.inf))}


@pytest.mark.parametrize("sample_count", [2, 5, 31, 1000])
def test_the_change_of_a_mean_matches_the_paired_t_test(sample_count):
    baseline, differences = np.random.default_rng(sample_count).normal(size=(2, sample_count))
    before = build_mean_metrics(100 * baseline)
    after = build_mean_metrics(100 * baseline + differences)
    change = compute_paired_changes(before, after, range(sample_count))["mean"]
    expected = stats.ttest_1samp(differences, 0)
    assert change.after - change.before == pytest.approx(differences.mean()) == np.mean(change.interval)
    assert np.ptp(change.interval) == pytest.approx(np.ptp(expected.confidence_interval()), rel=0.06)
    assert change.p_value == pytest.approx(expected.pvalue, abs=0.02)
    intervals = compute_intervals(build_mean_metrics(differences), range(sample_count))
    assert intervals["mean"] == pytest.approx(change.interval)


@pytest.mark.parametrize(("after_value", "expected_p_value"), [(1, 1), (2, 0)])
def test_a_constant_difference_has_a_p_value_of_0_or_1(after_value, expected_p_value):
    changes = compute_paired_changes(build_mean_metrics([1] * 4), build_mean_metrics([after_value] * 4), range(4))
    assert changes["mean"].p_value == expected_p_value


def test_repeating_examples_within_a_group_does_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=20)
    expected = compute_intervals(build_mean_metrics(values), range(20))["mean"]
    actual = compute_intervals(build_mean_metrics(values.repeat(9)), np.arange(20).repeat(9))["mean"]
    assert actual == pytest.approx(expected)
    assert compute_intervals(build_mean_metrics(values), [0] * 20) == {}


def test_the_wilson_interval_has_a_positive_width_at_100_percent():
    assert compute_wilson_interval(100, 8) == pytest.approx((67.56, 100), abs=0.01)
    assert compute_wilson_interval(50, 100) == pytest.approx((40.38, 59.62), abs=0.01)
