"""Resolves a run or a recipe, and returns the batch of one of its steps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from norglm.config.loader import load_config, read_stage
from norglm.config.serialization import describe_changes
from norglm.config.stage import INSPECTABLE_STAGES, Stage
from norglm.dpo.config import DpoRecipe
from norglm.errors import UserError
from norglm.finetune.config import FinetuneRecipe
from norglm.inspection.result import Batch
from norglm.io.schemas import RunInfo
from norglm.pretrain.config import PretrainRecipe
from norglm.run import metrics_log
from norglm.run.lineage import find_parent_directory, read_run_info

_LOCATION_KEYS = ("data", "model", "validation.data")
_RECIPE_CLASSES: dict[str | None, type[PretrainRecipe | FinetuneRecipe]] = {
    Stage.PRETRAIN: PretrainRecipe,
    Stage.FINETUNE: FinetuneRecipe,
    Stage.DPO: DpoRecipe,
}
_MAX_STEP = 10**12  # Beyond this, a sample index could overflow 64 bits.


def load_batch(
    source: str | Path, step: int, overrides: Sequence[str] = (), settings: Mapping[str, Any] | None = None
) -> Batch:
    """Return the batch of `step` in the run directory or recipe `source`. Nothing is written."""
    if not 1 <= step < _MAX_STEP:
        raise UserError(f"--step should be from 1 to the length of the run, but is {step:,}.")
    run_directory = Path(source).expanduser()
    run_info = read_run_info(run_directory) if run_directory.is_dir() else None
    recipe = _load_recipe(run_directory if run_info else source, run_info, overrides, settings or {})
    if isinstance(recipe, FinetuneRecipe):
        from norglm.inspection import finetuning

        batch = finetuning.decode_batch(recipe, run_info, step)
    elif step <= recipe.inherited_steps:
        batch = load_batch(_find_parent(recipe, run_info, step), step, overrides if run_info else ())
        batch.notes.append(f"This step is inherited from {recipe.branch.run}.")
        return batch
    else:
        from norglm.inspection import pretraining

        batch = pretraining.decode_batch(recipe, run_info, step)
    if step > batch.total_steps:
        raise UserError(f"--step is {step:,}, but {source} has {batch.total_steps:,} steps.")
    batch.skipped = recipe.train.is_skipped(step)
    record = metrics_log.read_step_metrics(run_directory, step) if run_info else {}
    batch.loss = record.get("loss")
    batch.loss_spike = record.get("loss_spike", False)
    return batch


def _load_recipe(
    source: str | Path, run_info: RunInfo | None, overrides: Sequence[str], settings: Mapping[str, Any]
) -> PretrainRecipe | FinetuneRecipe:
    if run_info is None and Path(source).is_dir():
        raise UserError(f"{source} is not a run directory: it has no run.json. Pass a run's out=, or a recipe.")
    recipe_name = Path(source, "recipe.yaml") if run_info else source
    stage = run_info.stage if run_info else read_stage(recipe_name)
    if stage not in INSPECTABLE_STAGES:
        raise UserError(f"{source} has the stage {stage}, but inspect takes: {', '.join(INSPECTABLE_STAGES)}.")
    recipe_class = _RECIPE_CLASSES[stage]
    recipe = load_config(recipe_class, recipe_name, overrides, **settings)
    if run_info is None:
        return recipe
    changes = describe_changes(load_config(recipe_class, recipe_name), recipe, list(recipe_class.model_fields))
    if other_changes := [change for change in changes if change.split()[0] not in _LOCATION_KEYS]:
        raise UserError(
            f"A run takes only new locations of {', '.join(_LOCATION_KEYS)}, but {other_changes[0]}. "
            f"To inspect other settings, pass {recipe_name} as a recipe."
        )
    return recipe.model_copy(update={"out": str(source)})  # The run may have been moved.


def _find_parent(recipe: PretrainRecipe, run_info: RunInfo | None, step: int) -> Path:
    if run_info is None:
        return Path(recipe.branch.run or "")
    parent = run_info.parents.get("branch.run")
    if parent and (directory := find_parent_directory(parent, Path(recipe.out))):
        return directory
    raise UserError(f"Step {step:,} was trained by {recipe.branch.run}, which was moved or deleted. Inspect that run.")
