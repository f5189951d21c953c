"""The DPO stage: check the inputs, lock the run directory, compute the reference, train and export."""

from pathlib import Path

from norglm.config import input_version
from norglm.distributed.job import open_run, set_up_process
from norglm.dpo.config import DpoRecipe
from norglm.dpo.preferences import find_dataset_files
from norglm.dpo.result import DpoResult
from norglm.finetune.stage import join_processes, start_run
from norglm.models.path_resolution import resolve_model_path
from norglm.run.stop_controller import StopController
from norglm.training.resume import load_finished_result


@input_version.use_run_version
def run_dpo(recipe: DpoRecipe) -> DpoResult:
    """Start or resume the run in `recipe.out`. Every rank calls this. Raises `Stopped` if it was asked to stop."""
    stop_controller = StopController(Path(recipe.out), recipe.stop)
    device, distributed = set_up_process(recipe)
    model_location = resolve_model_path(recipe.model)
    dataset_files = find_dataset_files(recipe)
    # Importing transformers takes seconds, which should not delay the errors above.
    from norglm.dpo import preflight
    from norglm.finetune import retry
    from norglm.finetune.preflight import check_resumable

    job = join_processes(preflight.build_job(recipe, model_location, dataset_files, device, distributed))
    with open_run(job, stop_controller) as run:
        distributed.run_on_main_process(check_resumable, job)
        if result := distributed.run_on_main_process(load_finished_result, recipe, job.total_steps, DpoResult):
            return result

        start_run(job, run)
        # These import DeepSpeed and TRL, which a rejected or finished run does not need.
        from norglm.dpo import train
        from norglm.finetune.train import export_final_checkpoint

        metrics = retry.train_with_retries(job, lambda job: train.train_model(job, run))
        distributed.run_on_main_process(export_final_checkpoint, job)
        return run.finish(train.build_result(job, metrics))
