"""The entry point of RLHF: check the recipe, open the run directory, and run a chain of steps."""

from collections.abc import Callable

from norglm.config import input_version
from norglm.distributed.job import open_run, set_up_process
from norglm.finetune import ancestry
from norglm.io import files
from norglm.io.schemas import RunResult
from norglm.rlhf import preflight
from norglm.rlhf.config import RlhfRecipe
from norglm.rlhf.context import RlhfContext, StepContext
from norglm.rlhf.result import RlhfResult
from norglm.run.directory import read_existing_run
from norglm.run.progress import log_info

_LAST_SPLIT_FILE = "held_out.jsonl"  # If it exists, all splits were written completely.


@input_version.use_run_version
def run_rlhf(recipe: RlhfRecipe, chain: Callable[[RlhfContext], RlhfResult]) -> RlhfResult:
    """Run `chain`, each of whose steps resumes from what `recipe.out` contains. Every rank calls this.

    Raises `Stopped` if the run was asked to save and stop.
    """
    return run_steps(preflight.build_context(recipe, *set_up_process(recipe)), chain)


def run_steps[Context: StepContext, Result: RunResult](context: Context, chain: Callable[[Context], Result]) -> Result:
    """Open the run directory for any task, and run `chain` in it."""
    distributed = context.distributed
    with open_run(context, context.stop_controller) as run:
        distributed.run_on_main_process(context.check_resumable)
        if distributed.is_main_process:
            version_notes = input_version.format_notes(context.dataset.split_policy.version)
            log_info("\n".join([*context.format_data_summary(), *version_notes]))

        distributed.run_on_main_process(_invalidate_stale_splits, context)
        run.record_launch(
            context.parent_locations,
            context.input_fingerprints,
            activation_checkpointing=context.memory_plan.activation_checkpointing,
        )
        distributed.run_on_main_process(_save_splits, context)
        run.start(track_energy=False)  # Each step tracks its own energy.

        with context.stop_controller.catch_signals():  # A signal may also arrive between two steps.
            result = chain(context)
        return run.finish(result)


def _invalidate_stale_splits(context: StepContext) -> None:
    run_info = read_existing_run(context.recipe)
    if run_info and run_info.inputs["data"] != context.input_fingerprints["data"]:
        (context.splits_directory / _LAST_SPLIT_FILE).unlink(missing_ok=True)


def _save_splits(context: StepContext) -> None:
    ancestry.save_snapshot(context.run_directory, context.dataset.split_policy, context.base_model.fingerprint)
    if not (context.splits_directory / _LAST_SPLIT_FILE).exists():
        for name, examples in context.dataset.splits._asdict().items():
            records = map(context.build_split_record, examples)
            files.write_json_lines(context.splits_directory / f"{name}.jsonl", records)
