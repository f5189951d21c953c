"""The `candidates` and `preferences` steps: sample summaries, and rank them into preference pairs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from norglm.distributed.job import ActiveRun
from norglm.errors import UserError
from norglm.io import files
from norglm.models.base_model import BaseModelInfo
from norglm.rlhf.context import RlhfContext
from norglm.rlhf.dataset import Article, build_record, hash_articles, map_fields_to_columns
from norglm.rlhf.preference_dataset import SummaryGroup, read_candidates, split_preferences
from norglm.rlhf.result import CandidatesResult, PreferencesResult
from norglm.rlhf.source_code import get_source_code
from norglm.rlhf.step_directory import load_step_result, open_step

Scorer = Callable[[Sequence[str], Sequence[Sequence[str]]], list[list[float]]]
"""Maps reference summaries, and a list of candidates for each, to a score for each candidate."""


def sample(context: RlhfContext, model_location: str) -> str:
    """Sample candidates for the `reward` and `held_out` splits, and return the path of their file."""
    recipe = context.recipe
    max_articles = recipe.reward.steps * recipe.reward.batch_size if recipe.reward.steps else None
    articles = context.splits.reward[:max_articles] + context.splits.held_out
    model_info = context.inspect_model(model_location)
    input_fingerprints = {
        "weights": model_info.fingerprint,
        "articles (reward.steps and reward.batch_size decide how many)": hash_articles(articles),
        "settings": files.hash_values(recipe.candidates.model_dump(), recipe.seed),
    }
    job = context.build_inference_job("candidates")
    candidates_path = job.run_directory / "candidates.jsonl"

    with open_step(job, context.stop_controller) as run:
        if not load_step_result(job, input_fingerprints, CandidatesResult):
            run.record_launch({}, input_fingerprints)
            run.start()
            _write_candidates(context, run, model_info, articles, candidates_path)
            run.finish(CandidatesResult(articles=len(articles)))
    return str(candidates_path)


def rank(context: RlhfContext, candidates_location: str, score: Scorer) -> str:
    """Pair the candidates of each article whose scores differ by over `reward.min_gap`, and return the pairs' path."""
    distributed = context.distributed
    groups, skipped_counts = distributed.run_on_main_process(read_candidates, candidates_location, context.task)
    scorer_source = "" if score == context.encoder.similarities else get_source_code(score)
    input_fingerprints = {
        "candidates": files.hash_values([(group.key, group.reference, group.summaries) for group in groups]),
        "settings": files.hash_values(context.recipe.reward.min_gap, context.encoder.fingerprint, scorer_source),
    }
    job = context.build_inference_job("preferences")
    scores_path = job.run_directory / "scores.jsonl"
    preferences_path = job.run_directory / "preferences.jsonl"

    with open_step(job, context.stop_controller) as run:
        if not load_step_result(job, input_fingerprints, PreferencesResult):
            run.record_launch({}, input_fingerprints)
            run.start()
            run.map_resumable(scores_path, groups, functools.partial(_score_candidates, score), "article")
            pair_count = distributed.run_on_main_process(_write_pairs, context, groups, scores_path, preferences_path)
            tie_count = sum(math.comb(len(group.summaries), 2) for group in groups) - pair_count
            run.finish(PreferencesResult(pairs=pair_count, near_ties=tie_count, left_out=skipped_counts))
    return str(preferences_path)


def _write_candidates(
    context: RlhfContext, run: ActiveRun, model_info: BaseModelInfo, articles: list[Article], output_path: Path
) -> None:
    model = context.load_inference_model(model_info)
    run.map_resumable(output_path, articles, functools.partial(_sample_candidates, context, model), "article")


def _sample_candidates(context: RlhfContext, model: Any, articles: Sequence[Article]) -> list[dict[str, Any]]:
    config = context.recipe.candidates
    samples = context.generate_summaries(model, articles, config.count, config.temperature)
    return [
        build_record(article.row, context.task) | {"candidates": list(map(context.decode_summary, completions))}
        for article, completions in zip(articles, samples, strict=True)
    ]


def _score_candidates(scorer: Scorer, groups: Sequence[SummaryGroup]) -> list[list[float]]:
    return scorer([group.reference for group in groups], [group.summaries for group in groups])


def _write_pairs(context: RlhfContext, groups: list[SummaryGroup], scores_path: Path, output_path: Path) -> int:
    """Write the preference pairs to `output_path`, and return their number."""
    records = []
    paired_groups = []
    for group, scores in zip(groups, files.read_json_lines(scores_path), strict=True):
        if group_records := list(_build_pair_records(context, group, scores)):
            records += group_records
            paired_groups.append(group)

    train_groups, held_out_groups = split_preferences(paired_groups, context.dataset, context.recipe.split)
    if not (train_groups and held_out_groups):
        raise UserError(
            f"Only {len(records)} pairs of candidates differ by reward.min_gap={context.recipe.reward.min_gap}, which "
            "is too few to train on and to hold out. Lower it, or raise candidates.temperature or candidates.count."
        )
    files.write_json_lines(output_path, records)
    return len(records)


def _build_pair_records(context: RlhfContext, group: SummaryGroup, scores: list[float]) -> Iterator[dict[str, Any]]:
    ranking = sorted(zip(scores, group.summaries, strict=True), reverse=True)
    article_columns = map_fields_to_columns({context.task.target_field: group.reference} | group.fields, context.task)
    for (chosen_score, chosen), (rejected_score, rejected) in itertools.combinations(ranking, 2):
        if chosen_score - rejected_score > context.recipe.reward.min_gap and chosen:
            yield {
                "chosen": chosen,
                "rejected": rejected,
                "chosen_score": round(chosen_score, 4),
                "rejected_score": round(rejected_score, 4),
                **article_columns,  # The long texts come last, which keeps the file readable.
            }
