import numpy as np
import pytest
from scipy import stats

from norglm.evaluate.noreval import aggregation, comparison
from norglm.evaluate.noreval.estimates import Estimate, compute_block_samples
from norglm.evaluate.noreval.variant_metadata import ScoredVariant, VariantScores
from norglm.harness.task_info import TaskInfo

TASK = TaskInfo(name="quiz", category="knowledge", random_baseline=0.25)


def build_variant(samples):
    scores = VariantScores(
        example_count=len(samples),
        truncated_count=0,
        primary_metric="acc",
        primary_value=np.mean(samples),
        metrics={},
        samples=list(samples),
    )
    fingerprints = dict.fromkeys(["settings_fingerprint", "input_fingerprint", "examples_fingerprint"], "")
    return ScoredVariant(name="quiz_p0", task=TASK, release=None, scores=scores, **fingerprints)


def test_the_best_prompt_has_an_exact_interval_with_a_corrected_lower_bound():
    variants = [build_variant([1] * count + [0] * (50 - count)) for count in (30, 20)]
    result = aggregation.build_task_result(variants, "max")
    binomial = stats.binomtest(30, 50)
    expected = np.array([binomial.proportion_ci(0.975).low, binomial.proportion_ci(0.95).high])
    assert result.score.interval == pytest.approx(100 * expected)
    assert result.normalized.interval == pytest.approx(100 * (expected - 0.25) / 0.75)
    assert aggregation.build_task_result([build_variant([1])], "max").score.interval is None


def test_a_change_has_the_p_value_of_a_paired_t_test():
    before, after = np.random.default_rng(0).random((2, 3, 40))
    difference = comparison._compute_difference(
        list(map(build_variant, before)), list(map(build_variant, after)), "mean"
    )
    change = comparison._build_change(comparison._rescale_difference(difference, TASK, 0))
    expected = stats.ttest_rel(100 * after.mean(0), 100 * before.mean(0))
    assert change.p_value == pytest.approx(expected.pvalue)
    assert change.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize("example_count", [100, 2000])
def test_intervals_of_a_corpus_level_metric_have_their_coverage(example_count):
    def compute_f1(outcomes):
        _, error_count, true_positive_count = np.bincount(outcomes, minlength=3)
        return 2 * true_positive_count / (2 * true_positive_count + error_count)

    generator = np.random.default_rng(0)
    true_value = 2 * 0.3 / (2 * 0.3 + 0.25)
    covered_count = 0
    for _ in range(150):
        outcomes = generator.choice(3, example_count, p=[0.45, 0.25, 0.3]).tolist()
        value = compute_f1(outcomes)
        lower, upper = Estimate.from_samples(
            value, compute_block_samples(outcomes, value, compute_f1)
        ).compute_interval()
        covered_count += lower <= true_value <= upper
    assert 136 <= covered_count <= 148
