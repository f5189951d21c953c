"""Aggregates scores over prompts, tasks, categories and languages, as NorEval's dashboard does."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from norglm.evaluate.noreval.config import PromptAggregation
from norglm.evaluate.noreval.estimates import ALPHA, Estimate, compute_clopper_pearson_interval, sum_estimates
from norglm.evaluate.noreval.result import LANGUAGE_NAMES, Score, TaskResult
from norglm.evaluate.noreval.variant_metadata import ScoredVariant
from norglm.harness.task_info import TaskInfo
from norglm.metrics.intervals import Interval

Weights = dict[str, float]
"""The weight of each task in an average, by name."""

_FORMULATION_PATTERN = re.compile(r"_(cf|hybrid|mcf)_p\d+$")


def build_task_result(variants: Sequence[ScoredVariant], aggregation: PromptAggregation) -> TaskResult:
    task = variants[0].task
    score = _aggregate_variants(variants, aggregation)
    variants_by_formulation = defaultdict(list)
    for variant in variants:
        if match := _FORMULATION_PATTERN.search(variant.name):
            variants_by_formulation[match[1]].append(variant)
    combine_counts = sum if task.is_partitioned else max
    return TaskResult(
        metric=variants[0].scores.primary_metric,
        score=_rescale_score(score, task, baseline=0),
        normalized=_rescale_score(score, task, task.random_baseline) if task.category else None,
        category=task.category,
        languages=list(task.languages),
        example_count=combine_counts([variant.scores.example_count for variant in variants]),
        truncated_count=combine_counts([variant.scores.truncated_count for variant in variants]),
        by_formulation={
            name: _rescale_score(_aggregate_variants(members, aggregation), task, baseline=0)
            for name, members in variants_by_formulation.items()
        },
        variants={variant.name: variant.scores.metrics for variant in variants},
    )


def compute_category_weights(tasks: Sequence[TaskInfo]) -> dict[str, Weights]:
    categories = sorted({task.category for task in tasks if task.category})
    return {name: _get_equal_weights([task for task in tasks if task.category == name]) for name in categories}


def compute_language_weights(tasks: Sequence[TaskInfo]) -> dict[str, Weights]:
    """A task counts for each of its written standards. One that involves Sámi counts only for Sámi."""
    tasks_by_language = {
        code: [
            task
            for task in tasks
            if task.category and code in task.languages and (code == "sme" or "sme" not in task.languages)
        ]
        for code in LANGUAGE_NAMES
    }
    return {code: _get_equal_weights(members) for code, members in tasks_by_language.items() if members}


def compute_overall_weights(tasks: Sequence[TaskInfo]) -> Weights:
    """Each category has the same weight."""
    task_counts = Counter(task.category for task in tasks if task.category)
    return {task.name: 1 / (len(task_counts) * task_counts[task.category]) for task in tasks if task.category}


def compute_average_weights(tasks: Sequence[TaskInfo]) -> dict[str, Weights]:
    """Return the weights of each average that has a task: `overall`, the categories and the language codes."""
    weights_by_average = (
        {"overall": compute_overall_weights(tasks)} | compute_category_weights(tasks) | compute_language_weights(tasks)
    )
    return {name: weights for name, weights in weights_by_average.items() if weights}


def find_complete_averages(task_by_variant: Mapping[str, TaskInfo], scored_names: Collection[str]) -> set[str]:
    """Return the names of the averages over `task_by_variant` whose variants are all in `scored_names`."""
    incomplete_tasks = {task.name for name, task in task_by_variant.items() if name not in scored_names}
    weights_by_average = compute_average_weights(list(dict.fromkeys(task_by_variant.values())))
    return {name for name, weights in weights_by_average.items() if incomplete_tasks.isdisjoint(weights)}


def average_scores(tasks: Mapping[str, TaskResult], weights: Weights) -> Score:
    """Average the normalized scores. The distances to their lower and upper bounds add in quadrature."""
    scores = [(weight, score) for name, weight in weights.items() if (score := tasks[name].normalized)]
    value = sum(weight * score.value for weight, score in scores)
    distances = [weight * (np.array(score.interval) - score.value) for weight, score in scores if score.interval]
    if len(distances) < len(scores):
        return Score(value=value)
    lower_distance, upper_distance = np.linalg.norm(distances, axis=0)
    return Score(value=value, interval=(value - lower_distance, value + upper_distance))


def compute_subset_weights(variants: Sequence[ScoredVariant]) -> list[float]:
    sizes = [variant.scores.example_count if variant.task.weight_by_size else 1 for variant in variants]
    total_size = sum(sizes)
    return [size / total_size for size in sizes]


def rescale_value(value: float, task: TaskInfo, baseline: float) -> float:
    """Map `baseline` to 0 and the task's maximum to 100. A task outside NorEval has no known maximum."""
    return 100 * (value - baseline) / (task.max_score - baseline) if task.category else value


def _get_equal_weights(tasks: Sequence[TaskInfo]) -> Weights:
    return {task.name: 1 / len(tasks) for task in tasks}


def _aggregate_variants(variants: Sequence[ScoredVariant], aggregation: PromptAggregation) -> Score:
    estimates = [Estimate.from_samples(variant.scores.primary_value, variant.scores.samples) for variant in variants]
    values = [estimate.value for estimate in estimates]
    if variants[0].task.is_partitioned:
        pooled = sum_estimates(estimates, compute_subset_weights(variants))
        return Score(value=pooled.value, interval=pooled.compute_interval())
    if not all(estimate.degrees_of_freedom for estimate in estimates):
        return Score(value=max(values) if aggregation == "max" else float(np.mean(values)))
    if aggregation == "mean" and len(variants) > 1:
        # The prompts share their examples, so their errors are correlated. The mean standard error bounds the mean's.
        standard_error = np.mean([math.sqrt(estimate.variance) for estimate in estimates])
        example_error = Estimate(0.0, float(standard_error**2), estimates[0].degrees_of_freedom)
        mean = sum_estimates([Estimate.from_samples(float(np.mean(values)), values), example_error], [1, 1])
        return Score(value=mean.value, interval=mean.compute_interval())
    # Any of the prompts may be the best by chance, so the lower bound has a Bonferroni correction.
    intervals = [_compute_variant_interval(variant, ALPHA / 2 / len(variants)) for variant in variants]
    lower, upper = np.max(intervals, axis=0)
    return Score(value=max(values), interval=(lower, upper))


def _compute_variant_interval(variant: ScoredVariant, lower_tail: float) -> Interval:
    scores = variant.scores
    if variant.task.max_score == 1 and set(scores.samples) <= {0, 1} and len(scores.samples) == scores.example_count:
        return compute_clopper_pearson_interval(scores.samples, lower_tail)
    interval = Estimate.from_samples(scores.primary_value, scores.samples).compute_interval(lower_tail)
    assert interval
    return interval


def _rescale_score(score: Score, task: TaskInfo, baseline: float) -> Score:
    value = rescale_value(score.value, task, baseline)
    if not score.interval:
        return Score(value=value)
    bounds = np.clip(score.interval, 0, task.max_score) if task.category else score.interval
    lower, upper = (rescale_value(bound, task, baseline) for bound in bounds)
    return Score(value=value, interval=(lower, upper))
