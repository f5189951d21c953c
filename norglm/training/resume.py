"""Checks whether a recipe can resume the run that is already in its output directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from norglm.config.base import ResumePolicy
from norglm.config.fields import get_keys_with_policy
from norglm.config.serialization import describe_changes
from norglm.errors import UserError
from norglm.io.schemas import RunInfo, TrainingResult
from norglm.run import metrics_log
from norglm.run.directory import load_stored_recipe, read_existing_run
from norglm.run.metadata import update_metadata
from norglm.run.progress import log_info
from norglm.training.checkpoint.paths import list_checkpoint_steps
from norglm.training.config import TrainingRecipe
from norglm.training.step_ranges import format_step_ranges


@dataclass(frozen=True)
class PreviousLaunch[RecipeType: TrainingRecipe]:
    recipe: RecipeType
    run_info: RunInfo
    saved_step: int
    """The step of the newest checkpoint, or 0 if there is none."""


def load_previous_launch[RecipeType: TrainingRecipe](recipe: RecipeType) -> PreviousLaunch[RecipeType] | None:
    """Return the launch recorded in `recipe.out`, or None if it took no step and so left nothing to protect."""
    run_directory = Path(recipe.out)
    run_info = read_existing_run(recipe)
    if run_info is None:
        return None
    saved_step = max(list_checkpoint_steps(run_directory), default=0)
    if not (saved_step or (run_directory / "model").is_dir() or any(metrics_log.read_metrics(run_directory))):
        return None
    return PreviousLaunch(load_stored_recipe(recipe), run_info, saved_step)


def check_resumable[RecipeType: TrainingRecipe](
    recipe: RecipeType,
    previous: PreviousLaunch[RecipeType],
    total_steps: int,
    content_differences: Sequence[str] = (),
    advice: str = "",
) -> None:
    """Raise `UserError` unless `recipe` continues `previous`.

    Args:
        content_differences: A description of each changed `FixedByContent` field, which only the stage can compare.
        advice: Text to append to the error message.
    """
    fixed_keys = get_keys_with_policy(type(recipe), ResumePolicy.FIXED)
    differences = [*describe_changes(previous.recipe, recipe, fixed_keys), *content_differences]
    differences += describe_skipped_step_changes(previous.recipe, recipe, previous.saved_step)
    if differences:
        message = f"Cannot resume {recipe.out}: {'; '.join(differences)}. Restore those values, or choose another out=."
        raise UserError(f"{message} {advice.strip()}".rstrip())
    check_total_steps(recipe, total_steps)


def describe_skipped_step_changes(before: TrainingRecipe, after: TrainingRecipe, completed_steps: int) -> list[str]:
    """Return a description if `train.skip_steps` differs in the steps that are already trained."""
    old_ranges = format_step_ranges(before.train.list_skipped_ranges(completed_steps))
    new_ranges = format_step_ranges(after.train.list_skipped_ranges(completed_steps))
    if old_ranges == new_ranges:
        return []
    return [
        f"train.skip_steps was [{', '.join(old_ranges)}] and is now [{', '.join(new_ranges)}] "
        f"up to step {completed_steps}, which is already trained"
    ]


def check_total_steps(recipe: TrainingRecipe, total_steps: int) -> None:
    """Raise `UserError` if the newest checkpoint in `recipe.out` is beyond `total_steps`."""
    saved_step = max(list_checkpoint_steps(Path(recipe.out)), default=0)
    if total_steps < saved_step:
        key = recipe.format_key("train.steps")
        raise UserError(
            f"Cannot resume {recipe.out}: it is at step {saved_step}, past {key}={total_steps}. "
            f"Set {key} to at least {saved_step}, or choose another out=."
        )


def load_finished_result[ResultType: TrainingResult](
    recipe: TrainingRecipe, total_steps: int, result_class: type[ResultType]
) -> ResultType | None:
    """Return the stored result if the run has nothing left to train or export, and otherwise None."""
    run_directory = Path(recipe.out)
    if not (run_directory / "model").is_dir():
        return None
    result = result_class.read_if_exists(run_directory / "result.json")
    is_trained = result is not None and result.steps == total_steps
    if is_trained and not describe_changes(load_stored_recipe(recipe), recipe, ["export_precision"]):
        update_metadata(recipe)
        log_info(f"{run_directory} is finished. More steps would train it further.")
        return result_class.read(run_directory / "result.json")
    if not list_checkpoint_steps(run_directory):
        raise UserError(
            f"{run_directory} contains a model but no checkpoint to resume from. Pass it as model=, with another out=."
        )
    return None
