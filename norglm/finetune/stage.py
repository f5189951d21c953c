"""The fine-tuning stage: check the inputs, lock the run directory, train and export."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from norglm.config import input_version
from norglm.distributed.context import init_distributed
from norglm.distributed.job import ActiveRun, open_run, set_up_process
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import find_dataset_files
from norglm.finetune.memory import MicroBatchPlan
from norglm.finetune.result import FinetuneResult
from norglm.models.path_resolution import resolve_model_path
from norglm.run.progress import log_info
from norglm.run.stop_controller import StopController
from norglm.training.resume import load_finished_result

if TYPE_CHECKING:
    from norglm.finetune.job import TaskJob


@input_version.use_run_version
def run_finetuning(recipe: FinetuneRecipe, stop_controller: StopController | None = None) -> FinetuneResult:
    """Start or resume the run in `recipe.out`. Every rank calls this.

    Raises `Stopped` if the run was asked to save and stop. Pass `stop_controller` if it is a step of a larger run.
    """
    stop_controller = stop_controller or StopController(Path(recipe.out), recipe.stop)
    device, distributed = set_up_process(recipe)
    model_location = resolve_model_path(recipe.model)
    dataset_files = find_dataset_files(recipe)
    # Importing transformers takes seconds, which should not delay the errors above.
    from norglm.finetune import preflight

    job = preflight.build_job(recipe, model_location, dataset_files, device, distributed)
    job = join_processes(job)

    with open_run(job, stop_controller) as run:
        distributed.run_on_main_process(preflight.check_resumable, job)
        if result := distributed.run_on_main_process(load_finished_result, recipe, job.total_steps, FinetuneResult):
            return result

        start_run(job, run)
        # This imports DeepSpeed, which a rejected or finished run does not need.
        from norglm.finetune import train

        metrics = train.train_with_retries(job, run)
        distributed.run_on_main_process(train.export_final_checkpoint, job)
        result = distributed.run_on_main_process(train.build_result, job, metrics)
        return run.finish(result)


def join_processes[JobType: TaskJob](job: JobType) -> JobType:
    """Join the process group, and return `job` with a micro-batch plan that fits on every rank."""
    init_distributed(job.distributed, job.recipe.stop.timeout)
    # Devices may differ in memory, but every rank must run the same number of micro-batches.
    micro_batch_plan = MicroBatchPlan.merge_plans(job.distributed.all_gather_object(job.micro_batch_plan))
    return replace(job, micro_batch_plan=micro_batch_plan)


def start_run(job: "TaskJob", run: ActiveRun) -> None:
    """Print the dataset's notes, record the launch and start tracking energy."""
    from norglm.finetune import ancestry, export_settings

    distributed = job.distributed
    if distributed.is_main_process:
        log_info("\n".join(job.dataset.notes))
    validation_dataset = replace(job.dataset, train=job.dataset.train[:0])
    run.record_launch(
        {"model": job.recipe.model},
        job.input_fingerprints | {"validation": validation_dataset.compute_fingerprint()},
        compiled=job.uses_compile,
        micro_batch=job.micro_batch_plan.micro_batch_size,
        activation_checkpointing=job.micro_batch_plan.activation_checkpointing,
    )
    distributed.run_on_main_process(
        ancestry.save_snapshot, job.run_directory, job.split_policy, job.base_model.fingerprint
    )
    distributed.run_on_main_process(job.dataset.write_skipped_rows, job.run_directory)
    distributed.run_on_main_process(export_settings.save_export_settings, job, job.build_saved_task())
    run.start()
