"""`norglm evaluate noreval`: predicts and scores each prompt variant in turn, and then aggregates the scores."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from norglm.distributed.job import ActiveRun, log_scores, open_run, set_up_process
from norglm.errors import UserError
from norglm.evaluate.noreval import aggregation, preflight
from norglm.evaluate.noreval.config import NorevalRecipe
from norglm.evaluate.noreval.decontamination import check_decontamination
from norglm.evaluate.noreval.estimates import compute_block_samples
from norglm.evaluate.noreval.model import load_backend
from norglm.evaluate.noreval.preflight import NorevalJob
from norglm.evaluate.noreval.result import LANGUAGE_NAMES, NorevalResult
from norglm.evaluate.noreval.variant_metadata import (
    VariantMetadata,
    VariantScores,
    get_variant_path,
    read_scored_variants,
)
from norglm.evaluate.result import get_metadata_path
from norglm.harness.backend import HarnessBackend
from norglm.harness.task import Example, LoadedTask, Record
from norglm.io import files
from norglm.run import model_card
from norglm.run.progress import log_info
from norglm.run.stop_controller import StopController

_LIKELIHOOD_BATCH_SIZE = 64  # It fills a GPU, and is small enough that the ranks share a test set.


def run_evaluation(recipe: NorevalRecipe) -> NorevalResult:
    """Compute the predictions that the run directory lacks, and aggregate all of them. Every rank calls this function.

    Raises `Stopped` after saving, if a stop was requested.
    """
    stop_controller = StopController(Path(recipe.out), recipe.stop)
    device, distributed = set_up_process(recipe)
    job = preflight.build_job(recipe, device, distributed)

    with open_run(job, stop_controller) as run:
        finished_names = distributed.run_on_main_process(preflight.find_finished_variants, job)
        run.record_launch({"model": recipe.model}, {"model": job.model.base_model.fingerprint})
        run.start()
        run.start_scoring()

        get_backend = functools.cache(functools.partial(load_backend, job.model, recipe.seed))
        for index, variant in enumerate(job.variants, 1):
            if variant.name not in finished_names:
                if distributed.is_main_process:
                    log_info(f"== {variant.name} ({index}/{len(job.variants)})")
                _evaluate_variant(job, run, LoadedTask(variant), get_backend)
        get_backend.cache_clear()
        job.model.unload_model()
        result = distributed.run_on_main_process(_build_result, job)
        distributed.run_on_main_process(_publish_result, job, result)
        return run.finish(result)


def _evaluate_variant(
    job: NorevalJob, run: ActiveRun, task: LoadedTask, get_backend: Callable[[], HarnessBackend]
) -> None:
    def predict_batch(batch: Sequence[Example]) -> list[Record]:
        records = task.score_examples(batch, get_backend().answer_requests)
        return [{"index": example[0].doc_id} | record for example, record in zip(batch, records, strict=True)]

    examples = task.build_examples(job.prompt_options)
    path = get_variant_path(job.run_directory, task.variant.name)
    metadata = job.build_metadata(task.variant, examples)
    job.distributed.run_on_main_process(metadata.write, get_metadata_path(path))
    batch_size = _LIKELIHOOD_BATCH_SIZE
    if (request := examples[0][0]).request_type == "generate_until":
        batch_size = math.ceil(2 * job.model.chunk_size / request.repeats)
    run.map_resumable(path, examples, predict_batch, "example", batch_size)
    job.distributed.run_on_main_process(_score_variant, job, task, metadata)


def _score_variant(job: NorevalJob, task: LoadedTask, metadata: VariantMetadata) -> None:
    path = get_variant_path(job.run_directory, metadata.name)
    records = files.read_json_lines(path)
    metrics = task.aggregate_records(records)
    name = task.select_primary_metric(metrics)
    if task.is_mean_metric(name):
        samples = [record["metrics"][name] for record in records if name in record["metrics"]]
    else:
        samples = compute_block_samples(records, metrics[name], functools.partial(task.aggregate_metric, name))
    if not math.isfinite(metrics[name]):
        raise UserError(f"{metadata.name}: the metric {name} is {metrics[name]}. The predictions are in {path}.")
    metadata.scores = VariantScores(
        example_count=len(records),
        truncated_count=sum(record["truncated"] for record in records),
        primary_metric=name,
        primary_value=metrics[name],
        metrics={key: value for key, value in metrics.items() if math.isfinite(value)},
        samples=samples if all(map(math.isfinite, samples)) else [metrics[name]],
    )
    metadata.write(get_metadata_path(path))
    log_scores(job, {f"variants/{metadata.name}/{name}": metrics[name]})


def _build_result(job: NorevalJob) -> NorevalResult:
    """Aggregate this job's variants, and those of earlier commands in the same run directory."""
    recipe = job.recipe
    variants_by_task = read_scored_variants(job.run_directory)
    variants = [variant for members in variants_by_task.values() for variant in members]
    task_infos = [members[0].task for members in variants_by_task.values()]
    tasks = {
        name: aggregation.build_task_result(members, recipe.prompt_aggregation)
        for name, members in variants_by_task.items()
    }
    release = job.catalog.definitions.release if all(variant.release for variant in variants) else None
    averages = {
        name: aggregation.average_scores(tasks, weights)
        for name, weights in aggregation.compute_average_weights(task_infos).items()
    }
    complete_names = set()
    if release and not recipe.limit:
        task_by_variant = {name: variant.task for name, variant in job.catalog.variants.items()}
        complete_names = aggregation.find_complete_averages(task_by_variant, {variant.name for variant in variants})
    complete_averages = {name: score for name, score in averages.items() if name in complete_names}
    categories = {task.category for task in task_infos}
    return NorevalResult(
        model=recipe.model,
        step=recipe.step,
        release=release,
        num_fewshot=recipe.num_fewshot,
        limit=recipe.limit,
        chat_template=bool(job.prompt_options.apply_chat_template),
        prompt_aggregation=recipe.prompt_aggregation,
        is_complete="overall" in complete_averages,
        overall=complete_averages.get("overall"),
        by_category={name: score for name, score in complete_averages.items() if name in categories},
        by_language={code: score for code, score in complete_averages.items() if code in LANGUAGE_NAMES},
        partial_averages={name: score for name, score in averages.items() if name not in complete_names},
        skipped_tasks=[name for name in job.skipped_tasks if name not in tasks],
        tasks=tasks,
        decontamination=check_decontamination(recipe.model, tasks),
    )


def _publish_result(job: NorevalJob, result: NorevalResult) -> None:
    """Write the scores to the metrics log, which wandb mirrors, and to the model card."""
    scores = {f"noreval/{name}": score.value for name, score in result.complete_averages.items()}
    scores |= {f"noreval_partial/{name}": score.value for name, score in result.partial_averages.items()}
    log_scores(job, scores | {f"{name}/{task.metric}": task.score.value for name, task in result.tasks.items()})
    if not job.recipe.step:  # The card describes the final weights.
        model_card.add_scores(job.recipe.model, job.run_directory, "noreval", result.build_table())
