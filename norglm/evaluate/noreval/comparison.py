"""Paired tests between two NorEval evaluations, for `norglm score compare`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from norglm.errors import UserError
from norglm.evaluate.noreval import aggregation
from norglm.evaluate.noreval.config import PromptAggregation
from norglm.evaluate.noreval.estimates import Estimate, sum_estimates
from norglm.evaluate.noreval.result import NorevalResult
from norglm.evaluate.noreval.variant_metadata import ScoredVariant, read_scored_variants
from norglm.harness.task_info import TaskInfo
from norglm.metrics.intervals import MetricChange, build_change


class _Difference(NamedTuple):
    before: float
    change: Estimate


def compare_runs(first_run: Path, second_run: Path) -> dict[str, dict[str, MetricChange]]:
    """Return the changes in the normalized averages and in each task's score, on the variants that both runs have."""
    results = [_read_result(run) for run in (first_run, second_run)]
    prompt_aggregation, second_aggregation = (result.prompt_aggregation for result in results)
    if prompt_aggregation != second_aggregation:
        raise UserError(
            f"{first_run} has prompt_aggregation={prompt_aggregation}, and {second_run} has {second_aggregation}. "
            "Repeat one command with the other value, which reuses its predictions."
        )
    second_variants = {
        variant.name: variant for variants in read_scored_variants(second_run).values() for variant in variants
    }
    tasks = []
    normalized_differences = {}
    changes = {}
    for name, variants in read_scored_variants(first_run).items():
        before = [variant for variant in variants if variant.name in second_variants]
        after = [second_variants[variant.name] for variant in before]
        if not before:
            continue
        _check_pairing(before, after, f"{first_run} and {second_run}")
        task = before[0].task
        difference = _compute_difference(before, after, prompt_aggregation)
        if not difference.change.degrees_of_freedom:
            raise UserError(f"{name} has only one example, and a paired test needs at least two.")
        tasks.append(task)
        changes[name] = {before[0].scores.primary_metric: _build_change(_rescale_difference(difference, task, 0))}
        normalized_differences[name] = _rescale_difference(difference, task, task.random_baseline)
    if not changes:
        raise UserError(f"{first_run} and {second_run} have no task in common.")

    averages = {}
    for name, weights in aggregation.compute_average_weights(tasks).items():
        average = _sum_differences([normalized_differences[member] for member in weights], list(weights.values()))
        is_complete = all(name in result.complete_averages for result in results)
        averages[name if is_complete else f"{name} (partial)"] = {"normalized": _build_change(average)}
    return averages | changes


def _read_result(run_directory: Path) -> NorevalResult:
    try:
        return NorevalResult.read(run_directory / "result.json")
    except (UserError, OSError):
        raise UserError(f"{run_directory} is not a finished run of `norglm evaluate noreval`.") from None


def _check_pairing(before: Sequence[ScoredVariant], after: Sequence[ScoredVariant], description: str) -> None:
    for first, second in zip(before, after, strict=True):
        if first.examples_fingerprint != second.examples_fingerprint:
            raise UserError(f"{first.name}: {description} do not contain the same examples, so they cannot be paired.")
        if first.task != second.task or first.scores.primary_metric != second.scores.primary_metric:
            raise UserError(f"{first.name}: {description} have different metrics or baselines for this task.")
        if not first.task.is_partitioned and len(first.scores.samples) != len(before[0].scores.samples):
            raise UserError(f"{first.name} and {before[0].name} are prompts of one task, but have different examples.")


def _compute_difference(
    before: Sequence[ScoredVariant], after: Sequence[ScoredVariant], prompt_aggregation: PromptAggregation
) -> _Difference:
    if before[0].task.is_partitioned:
        differences = [_subtract_means([first], [second]) for first, second in zip(before, after, strict=True)]
        return _sum_differences(differences, aggregation.compute_subset_weights(before))
    if prompt_aggregation == "mean":
        return _subtract_means(before, after)
    first, second = (max(variants, key=lambda variant: variant.scores.primary_value) for variants in (before, after))
    return _subtract_means([first], [second])


def _subtract_means(before: Sequence[ScoredVariant], after: Sequence[ScoredVariant]) -> _Difference:
    before_value, after_value = (
        float(np.mean([variant.scores.primary_value for variant in variants])) for variants in (before, after)
    )
    before_samples, after_samples = (
        np.mean([variant.scores.samples for variant in variants], axis=0) for variants in (before, after)
    )
    return _Difference(before_value, Estimate.from_samples(after_value - before_value, after_samples - before_samples))


def _sum_differences(differences: Sequence[_Difference], weights: Sequence[float]) -> _Difference:
    before = float(np.dot([difference.before for difference in differences], weights))
    return _Difference(before, sum_estimates([difference.change for difference in differences], weights))


def _rescale_difference(difference: _Difference, task: TaskInfo, baseline: float) -> _Difference:
    scale = aggregation.rescale_value(baseline + 1, task, baseline) - aggregation.rescale_value(
        baseline, task, baseline
    )
    before = aggregation.rescale_value(difference.before, task, baseline)
    return _Difference(before, sum_estimates([difference.change], [scale]))


def _build_change(difference: _Difference) -> MetricChange:
    before, change = difference
    return build_change(before, before + change.value, math.sqrt(change.variance), change.degrees_of_freedom)
