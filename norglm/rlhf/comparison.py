"""The `comparison` step: evaluate the fine-tuned and the final model on the held-out articles."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from norglm.distributed.job import ActiveRun
from norglm.energy.records import compute_total_kwh, find_energy_directories
from norglm.io import files
from norglm.metrics.intervals import Metric, MetricChange, compute_paired_changes
from norglm.metrics.scores import build_text_metrics
from norglm.models.base_model import BaseModelInfo
from norglm.rlhf.context import RlhfContext, StepContext
from norglm.rlhf.dataset import Article, hash_articles
from norglm.rlhf.policy import Policy
from norglm.rlhf.report import SUMMARY_SAMPLE_FORMAT, SampleFormat, format_samples, format_summary
from norglm.rlhf.result import ComparisonResult, PolicyMetrics, RewardMetrics, RlhfResult
from norglm.rlhf.reward import RewardModel
from norglm.rlhf.step_directory import load_step_result, open_step
from norglm.tasks.overlap import Overlap


class Comparison(NamedTuple):
    changes: dict[str, MetricChange]
    overlap: Overlap
    before_records: list[Any]
    after_records: list[Any]


def compare(context: RlhfContext, finetuned_location: str, reward: RewardModel, policy: Policy) -> RlhfResult:
    """Compare `policy` with the model at `finetuned_location`, and return the result of the complete run."""
    input_fingerprints = {"articles": hash_articles(context.splits.held_out), "encoder": context.encoder.fingerprint}
    comparison = run_comparison(
        context,
        finetuned_location,
        policy,
        input_fingerprints,
        unit="article",
        predict_batch=functools.partial(_predict_summaries, context),
        compute_changes=_compute_changes,
    )
    result = _build_result(context, reward, policy, comparison)
    write_comparison_text(context, comparison, format_summary(result), SUMMARY_SAMPLE_FORMAT)
    return result


def run_comparison(
    context: StepContext,
    initial_location: str,
    policy: Policy,
    input_fingerprints: Mapping[str, str],
    *,
    unit: str,
    predict_batch: Callable[[Any, Sequence[Any]], list[Any]],
    compute_changes: Callable[[list[Any], list[Any]], dict[str, MetricChange]],
) -> Comparison:
    """Run the step for any task. `unit` names an example in progress messages.

    `predict_batch` maps a model and held-out examples to records. `compute_changes` is given both models' records.
    """
    held_out = context.dataset.splits.held_out
    overlap = context.count_overlap(held_out)
    initial_model = context.inspect_model(initial_location)
    final_model = context.inspect_model(policy.location)
    # A model that is stored in fp32 is evaluated in fp32, since rounding could hide what RL changed.
    dtype = torch.float32 if final_model.config.dtype == torch.float32 else None
    # At step 0 the final model is the initial one, so they share their predictions.
    has_changed = policy.result.best_step > 0
    model_fingerprints = {"after": final_model.fingerprint if has_changed else "", "before": initial_model.fingerprint}
    input_fingerprints = {**model_fingerprints, **input_fingerprints}
    job = context.build_inference_job("comparison")
    before_path = job.run_directory / "before.jsonl"
    after_path = job.run_directory / "after.jsonl" if has_changed else before_path

    def write_predictions(run: ActiveRun, model_info: BaseModelInfo, output_path: Path) -> None:
        model = context.load_inference_model(model_info, dtype=dtype)
        run.map_resumable(output_path, held_out, functools.partial(predict_batch, model), unit)

    run_on_main_process = context.distributed.run_on_main_process
    with open_step(job, context.stop_controller) as run:
        result = load_step_result(job, input_fingerprints, ComparisonResult, allow_rerun=True)
        if result is None:
            run.record_launch({}, input_fingerprints)
            run.start()
            write_predictions(run, initial_model, before_path)
            if has_changed:
                write_predictions(run, final_model, after_path)
        before_records = run_on_main_process(files.read_json_lines, before_path)
        after_records = run_on_main_process(files.read_json_lines, after_path)
        if result is None:
            changes = run_on_main_process(compute_changes, before_records, after_records)
            result = run.finish(ComparisonResult(changes=changes, overlap=overlap))
    return Comparison(result.changes, overlap, before_records, after_records)


def build_outcome_fields(context: StepContext, policy: Policy, comparison: Comparison) -> dict[str, Any]:
    """Return the fields of `RlOutcome`, except `verdict` and `caveats`."""
    return policy.result.model_dump(include=set(PolicyMetrics.model_fields)) | {
        "changes": comparison.changes,
        "overlap": comparison.overlap,
        "cut": context.dataset.truncated_count,
        "left_out": context.dataset.skipped_counts,
        "kwh_by_step": context.distributed.run_on_main_process(_compute_kwh_by_step, context.run_directory),
    }


def write_comparison_text(
    context: StepContext, comparison: Comparison, summary: str, sample_format: SampleFormat
) -> None:
    samples = format_samples(sample_format, comparison.before_records, comparison.after_records)
    path = context.run_directory / "comparison.txt"
    context.distributed.run_on_main_process(files.write_text, path, f"{summary}\n\n{samples}\n")


def format_verdict(
    change: MetricChange,
    best_step: int,
    held_out_count: int,
    overlap_count: int = 0,
    metric_name: str = "similarity",
    unit: str = "articles",
) -> str:
    lower, upper = change.interval
    held_out = f"{held_out_count:,} held-out {unit}"
    if not best_step:
        return "RL did not help: no checkpoint beat the fine-tuned model in validation, so the final model is that one."
    if overlap_count:
        return (
            f"RL's effect is unknown: an ancestor trained on {overlap_count:,} of the {held_out}. "
            f"Set data= to {unit} that it has not trained on."
        )
    if lower > 0:
        return f"RL helped: {metric_name} rose on the {held_out}."
    if upper < 0:
        return f"RL did not help: {metric_name} fell on the {held_out}."
    return f"RL did not help in a way that {held_out} can show: the change may be chance."


def _compute_kwh_by_step(run_directory: Path) -> dict[str, float]:
    return {directory.name: compute_total_kwh(directory) for directory in find_energy_directories(run_directory)}


def _predict_summaries(context: RlhfContext, model: Any, articles: Sequence[Article]) -> list[dict[str, Any]]:
    predictions = [context.decode_summary(token_ids) for (token_ids,) in context.generate_summaries(model, articles)]
    references = [article.summary for article in articles]
    similarities = context.encoder.similarities(references, [[prediction] for prediction in predictions])
    return [
        {"prediction": prediction, "reference": reference, "similarity": similarity}
        for prediction, reference, (similarity,) in zip(predictions, references, similarities, strict=True)
    ]


def _compute_changes(before_records: list[Any], after_records: list[Any]) -> dict[str, MetricChange]:
    article_indices = range(len(before_records))
    return compute_paired_changes(_build_metrics(before_records), _build_metrics(after_records), article_indices)


def _build_metrics(records: list[Any]) -> dict[str, Metric]:
    text_metrics = build_text_metrics(records)
    similarity = Metric.from_values([record["similarity"] for record in records])
    return {"similarity": similarity} | {name: text_metrics[name] for name in ("rouge1", "rougeL", "bleu", "words")}


def _build_result(context: RlhfContext, reward: RewardModel, policy: Policy, comparison: Comparison) -> RlhfResult:
    changes = comparison.changes
    overlap = comparison.overlap
    similarity = changes["similarity"]
    verdict = format_verdict(similarity, policy.result.best_step, len(context.splits.held_out), overlap.count)
    if changes["rougeL"].interval[1] < 0:
        verdict += " ROUGE-L fell, so read the summaries before you trust the reward."
    return RlhfResult(
        **reward.result.model_dump(include=set(RewardMetrics.model_fields)),
        **build_outcome_fields(context, policy, comparison),
        similarity_before=similarity.before,
        similarity_after=similarity.after,
        verdict=verdict,
        caveats=_list_caveats(context, overlap),
        articles=context.dataset.split_sizes,
    )


def _list_caveats(context: RlhfContext, held_out_overlap: Overlap) -> list[str]:
    caveats = held_out_overlap.format_warnings("held-out articles")
    validation_overlap = context.count_overlap(context.splits.validation)
    if validation_overlap.count:
        caveats.append(validation_overlap.format_note("validation articles"))
    if context.recipe.reward.preferences:
        caveats.append("RL followed your preferences, which similarity does not measure.")
    return caveats
