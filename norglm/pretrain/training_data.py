"""Builds a pretraining run's `training_data.json`."""

from pathlib import Path

from norglm.io.schemas import Manifest
from norglm.pretrain.config import PretrainRecipe
from norglm.run.branch_point import SNAPSHOT_DIRECTORY, read_branch_point
from norglm.run.training_data import InheritedData, SamplingPlan, TrainingData
from norglm.shards.mixture import DataMixture


def build_training_data(
    run_directory: Path, recipe: PretrainRecipe, manifest: Manifest, mixture: DataMixture
) -> TrainingData:
    """Describe the steps of `recipe`. A branch includes its parent's data, from the snapshot in `run_directory`."""
    data = TrainingData.from_manifest(manifest)
    data.sampling = SamplingPlan(
        streams=mixture.list_streams(),
        phases=mixture.phase_quotas,
        batch_size=recipe.train.batch_size,
        sequence_length=recipe.architecture.context,
        step_ranges=_list_trained_ranges(recipe),
    )
    branch_point = read_branch_point(run_directory)
    if branch_point and (parent_data := TrainingData.read_from_run(run_directory / SNAPSHOT_DIRECTORY)):
        run_name = Path(branch_point.run).resolve().name
        data.parent = InheritedData(
            run_id=branch_point.run_id, run_name=run_name, last_step=branch_point.step, data=parent_data
        )
    return data


def _list_trained_ranges(recipe: PretrainRecipe) -> list[tuple[int, int]]:
    """Return the inclusive ranges of the steps that are neither inherited nor in `train.skip_steps`."""
    skipped_ranges = recipe.train.list_skipped_ranges(recipe.total_steps)
    first_steps = [max(step, recipe.inherited_steps + 1) for step in (1, *(steps.stop for steps in skipped_ranges))]
    last_steps = [*(steps.start - 1 for steps in skipped_ranges), recipe.total_steps]
    return [(first, last) for first, last in zip(first_steps, last_steps, strict=True) if first <= last]
