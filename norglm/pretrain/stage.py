"""A pretraining run from recipe to export."""

import gc
from pathlib import Path

from norglm.distributed.job import open_run, set_up_process
from norglm.pretrain import branch, preflight
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.result import PretrainResult
from norglm.run.directory import lock_for_reading
from norglm.run.stop_controller import StopController
from norglm.training.resume import load_finished_result


def run_pretraining(recipe: PretrainRecipe) -> PretrainResult:
    """Train the recipe's model in `recipe.out`, or resume that run. Every rank of a job calls this.

    Raises `Stopped`, after saving a checkpoint, if a stop was requested.
    """
    stop_controller = StopController(Path(recipe.out), recipe.stop)
    device, distributed = set_up_process(recipe)
    with lock_for_reading(Path(recipe.data)):
        job = preflight.build_job(recipe, device, distributed)
        if device.is_gpu:
            gc.collect()  # DeepSpeed's reference cycles may still hold the memory of an earlier run in this process.

        with open_run(job, stop_controller) as run:
            distributed.run_on_main_process(preflight.check_same_run, recipe, job.manifest)
            steps = recipe.total_steps
            if result := distributed.run_on_main_process(load_finished_result, recipe, steps, PretrainResult):
                return result
            distributed.run_on_main_process(branch.snapshot_parent, recipe)
            parent_location = distributed.run_on_main_process(branch.find_parent_location, recipe)
            parent_locations = {"model": recipe.model, "data": recipe.data, "branch.run": parent_location}
            run.record_launch(parent_locations, {"data": job.manifest.fingerprint}, compiled=job.uses_compile)
            run.start()
            distributed.run_on_main_process(branch.adopt_snapshot, recipe)

            # transformers and DeepSpeed take seconds to import, which the errors above should not wait for.
            from norglm.pretrain import model_assets, train

            distributed.run_on_main_process(model_assets.write_assets, job)
            metrics = train.train_model(job, run)
            # Exporting from the checkpoint proves that it is readable, and needs no gathering.
            model_directory = job.run_directory / "model"
            distributed.run_on_main_process(
                model_assets.export_checkpoint, job.run_directory, steps, model_directory, recipe.export_precision
            )
            return run.finish(PretrainResult.from_metrics(metrics, job.dimensions.parameter_count))
