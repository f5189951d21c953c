"""`norglm evaluate nlebench`: writes every prediction to a file, and then scores the files."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from norglm.config import input_version
from norglm.distributed.job import ActiveRun, log_scores, open_run, set_up_process
from norglm.evaluate.backends.base import TaskPredictor
from norglm.evaluate.nlebench import preflight
from norglm.evaluate.nlebench.config import NlebenchRecipe
from norglm.evaluate.nlebench.preflight import NlebenchJob
from norglm.evaluate.nlebench.result import NlebenchResult, TaskResult
from norglm.evaluate.nlebench.subtasks import Subtask
from norglm.evaluate.result import PredictionMetadata, TaskScores, get_metadata_path
from norglm.evaluate.score_cache import ScoreCache
from norglm.io import files
from norglm.io.schemas import find_prediction_files, get_predictions_path
from norglm.run import model_card
from norglm.run.progress import log_info
from norglm.run.stop_controller import StopController
from norglm.tasks.overlap import Overlap
from norglm.tasks.reading import Row


def run_evaluation(recipe: NlebenchRecipe) -> NlebenchResult:
    """Compute the predictions that the run directory lacks, and score all of them. Every rank calls this function.

    Raises `Stopped` after saving, if a stop was requested.
    """
    stop_controller = StopController(Path(recipe.out), recipe.stop)
    device, distributed = set_up_process(recipe)
    job = preflight.build_job(recipe, device, distributed)

    with open_run(job, stop_controller) as run:
        distributed.run_on_main_process(preflight.check_resumable, job)
        run.record_launch(_get_model_locations(recipe, job.subtasks), job.input_fingerprints)
        run.start()
        run.start_scoring()

        for backend, subtasks in itertools.groupby(job.subtasks, key=lambda subtask: subtask.backend):
            for subtask in subtasks:
                _predict_subtask(job, run, subtask)
            backend.unload_model()
        for subtask in job.subtasks:
            _score_subtask(job, run, subtask)
        return run.finish(distributed.run_on_main_process(_build_result, job))


def _predict_subtask(job: NlebenchJob, run: ActiveRun, subtask: Subtask) -> None:
    path = get_predictions_path(job.run_directory, subtask.name)
    job.distributed.run_on_main_process(_write_metadata, path, subtask)
    if job.distributed.is_main_process:
        log_info(f"== {subtask.name}")

    examples = subtask.examples
    if dependency := subtask.dependency:
        dependency_path = get_predictions_path(job.run_directory, dependency.subtask.name)
        dependency_records = job.distributed.run_on_main_process(files.read_json_lines, dependency_path)
        examples = dependency.build_examples([record["prediction"] for record in dependency_records])
    predict_batch = functools.partial(_predict_records, subtask.predictor)
    run.map_resumable(path, examples, predict_batch, "example", subtask.backend.chunk_size)


def _predict_records(predictor: TaskPredictor, examples: Sequence[Row]) -> list[dict[str, Any]]:
    """Return each example's record for the predictions file."""
    records = []
    for example, prediction in zip(examples, predictor.predict(examples), strict=True):
        group = files.hash_values(example.group)[:16]
        record = {"prediction": prediction["prediction"], "reference": example.target, "group": group} | prediction
        if example.alternatives:
            record["references"] = [example.target, *example.alternatives]
        if example.choices:
            record["choices"] = list(example.choices)
        records.append(record | {f"input.{name}": text for name, text in example.fields.items()})
    return records


def _score_subtask(job: NlebenchJob, run: ActiveRun, subtask: Subtask) -> None:
    path = get_predictions_path(job.run_directory, subtask.name)
    records = job.distributed.run_on_main_process(files.read_json_lines, path)
    source_field = subtask.predictor.task.source
    source_key = f"input.{source_field}" if source_field else None
    scores = job.scorers.score_records(records, source_key, ScoreCache(run, subtask.name))

    scores.data = subtask.data_description
    scores.left_out = dict(subtask.skipped_counts)
    scores.notes += input_version.format_notes(subtask.input_version)
    training_examples = job.training_examples.get(subtask.backend.name)
    scores.overlap = training_examples.count_overlap(subtask.example_fingerprints) if training_examples else Overlap()
    job.distributed.run_on_main_process(_save_scores, job, subtask, records, scores)


def _save_scores(job: NlebenchJob, subtask: Subtask, records: list[dict[str, Any]], scores: TaskScores) -> None:
    """Write the scores to the predictions file, its metadata, the metrics log and the model card."""
    path = get_predictions_path(job.run_directory, subtask.name)
    files.write_json_lines(path, records)
    _write_metadata(path, subtask, scores)
    log_scores(job, {f"{subtask.name}/{name}": value for name, value in scores.scores.items()})
    for location in _get_model_locations(job.recipe, [subtask]).values():
        table = scores.build_card_table(subtask.name, subtask.predictor.method)
        model_card.add_scores(location, job.run_directory, subtask.name, table)


def _write_metadata(predictions_path: Path, subtask: Subtask, scores: TaskScores | None = None) -> None:
    metadata = PredictionMetadata(
        model=subtask.backend.name,
        method=subtask.predictor.method,
        task=subtask.predictor.task.model_dump(mode="json"),
        made_from=subtask.input_fingerprint,
        input_version=subtask.input_version,
        scores=scores,
    )
    metadata.write(get_metadata_path(predictions_path))


def _get_model_locations(recipe: NlebenchRecipe, subtasks: list[Subtask]) -> dict[str, str]:
    """Return each subtask's adapter, or else its model, by recipe key. An endpoint's models have no location."""
    if recipe.endpoint.url:
        return {}
    locations = {}
    for subtask in subtasks:
        task = subtask.predictor.task
        if task.adapter:
            locations[f"{task.key_prefix}adapter"] = task.adapter
        elif task.model:
            locations[f"{task.key_prefix}model"] = task.model
        else:
            locations["model"] = recipe.model
    return locations


def _build_result(job: NlebenchJob) -> NlebenchResult:
    """Collect the scores of this job's subtasks, followed by those of earlier commands in the same run directory."""
    names = [subtask.name for subtask in job.subtasks] + list(find_prediction_files(job.run_directory))
    tasks = {}
    for name in dict.fromkeys(names):
        metadata = PredictionMetadata.read_if_exists(get_metadata_path(get_predictions_path(job.run_directory, name)))
        if metadata and metadata.scores:
            tasks[name] = TaskResult(**dict(metadata.scores), model=metadata.model, method=metadata.method)
    return NlebenchResult(tasks=tasks)
