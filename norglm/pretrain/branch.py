"""Starts a run from a checkpoint of another run, its parent.

A branch first takes a snapshot of what it needs, in `branch/`, so that the parent may delete its checkpoint or be
deleted itself. The snapshot has the layout of a run directory. The first launch moves its checkpoint into the run, and
from there the branch resumes like any other run.
"""

import os
import shutil
from pathlib import Path

import xxhash

from norglm.config.loader import load_config
from norglm.config.serialization import describe_changes
from norglm.config.stage import Stage
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import Manifest, RunInfo
from norglm.pretrain import run_options
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.run_options import ASSETS_DIRECTORY
from norglm.pretrain.training_data import build_training_data
from norglm.run import metrics_log
from norglm.run.branch_point import SNAPSHOT_DIRECTORY, BranchPoint, get_branch_point_path, read_branch_point
from norglm.run.comparison import read_training_manifest
from norglm.run.lineage import read_run_info
from norglm.run.progress import log_info
from norglm.run.training_data import TrainingData
from norglm.shards.mixture import DataMixture, MixturePosition
from norglm.training.checkpoint.paths import KEEP_FILE, get_checkpoint_directory, list_checkpoint_steps
from norglm.training.loss_spikes import WINDOW_STEPS
from norglm.training.lr_scheduler import compute_learning_rate
from norglm.training.resume import describe_skipped_step_changes

# The checkpoint's tensors or the data position have no meaning with other values of these keys.
_INHERITED_KEYS = ("model", "architecture", "rope", "embeddings", "optimizer.name", "train.batch_size", "shuffle")
_REPORTED_KEYS = ("data", "weights", "phases", "seed", "document_masking", "fp8", "optimizer", "schedule")
_MAX_LEARNING_RATE_JUMP = 0.02  # As a fraction of the peak.


def build_mixture(
    recipe: PretrainRecipe, corpus_directory: Path, manifest: Manifest, branch_point: BranchPoint | None
) -> DataMixture:
    """Return the samples of `recipe`. Each source of a branch continues from the parent's position in it."""
    position = None
    if branch_point:
        position = MixturePosition(branch_point.step * recipe.train.batch_size, branch_point.sequence_counts)
    phases = recipe.get_sorted_phases()
    sequence_length = recipe.architecture.context
    return DataMixture(corpus_directory, manifest, phases, sequence_length, recipe.seed, recipe.shuffle, position)


def check_branch(recipe: PretrainRecipe, manifest: Manifest) -> BranchPoint | None:
    """Check `recipe` and its corpus against the parent, and return the branch point, or None if it is no branch."""
    if not recipe.branch.run:
        return None
    branch_point = _read_matching_snapshot(recipe) or _read_parent(recipe, manifest)[0]
    parent_recipe = _load_recipe(find_parent_files(recipe))
    differences = describe_changes(parent_recipe, recipe, _INHERITED_KEYS)
    differences += describe_skipped_step_changes(parent_recipe, recipe, branch_point.step)
    if branch_point.tokenizer_fingerprint != manifest.tokenizer.fingerprint:
        differences.append(f"data={recipe.data} has another tokenizer")
    if differences:
        raise UserError(
            f"Cannot branch from {recipe.branch.run}: {'; '.join(differences)}. A branch keeps those values. "
            f"To start from all of the parent's settings, pass {Path(recipe.branch.run, 'recipe.yaml')} as the recipe."
        )
    _check_replaced_weights(recipe, parent_recipe)
    return branch_point


def find_parent_files(recipe: PretrainRecipe) -> Path:
    """Return the directory with the parent's recipe and `blueprint/`: the snapshot, or else the parent itself."""
    return Path(recipe.out, SNAPSHOT_DIRECTORY) if _read_matching_snapshot(recipe) else Path(recipe.branch.run or "")


def find_parent_location(recipe: PretrainRecipe) -> str | None:
    """Return `branch.run`, or None if the parent is no longer there. Another run may have replaced it."""
    branch_point = _read_matching_snapshot(recipe)
    run_info = read_run_info(Path(recipe.branch.run)) if recipe.branch.run else None
    return recipe.branch.run if run_info and (not branch_point or branch_point.run_id == run_info.id) else None


def snapshot_parent(recipe: PretrainRecipe) -> None:
    """Write `branch/` in `recipe.out`, unless `recipe` is no branch or no longer needs the parent."""
    run_directory = Path(recipe.out)
    snapshot_directory = run_directory / SNAPSHOT_DIRECTORY
    if list_checkpoint_steps(run_directory) or (run_directory / "model").is_dir():
        return
    if not recipe.branch.run:
        if read_branch_point(run_directory):  # A branch that was to be written here never started.
            files.remove_path(snapshot_directory)
        return
    if _read_matching_snapshot(recipe) and list_checkpoint_steps(snapshot_directory):
        return
    branch_point, parent_data = _read_parent(recipe, Manifest.read(Path(recipe.data, "manifest.json")))
    parent_directory = Path(recipe.branch.run)
    temporary_directory = files.get_temporary_path(snapshot_directory)
    files.remove_path(temporary_directory)
    try:
        _link_checkpoint(parent_directory, temporary_directory, branch_point.step)
        _copy_assets(parent_directory, temporary_directory)
        files.write_text(temporary_directory / "recipe.yaml", (parent_directory / "recipe.yaml").read_text("utf-8"))
        records = metrics_log.read_recent_metrics(parent_directory, branch_point.step, WINDOW_STEPS)
        metrics_log.append_metrics(temporary_directory, records, fsync=True)
        parent_data.write_to_run(temporary_directory)
        branch_point.write(temporary_directory / get_branch_point_path(run_directory).name)
        files.remove_path(snapshot_directory)
        # `commit_path` would change the mode of the linked files, which are the parent's too.
        temporary_directory.rename(snapshot_directory)
        files.fsync_path(run_directory)
    finally:
        files.remove_path(temporary_directory)


def adopt_snapshot(recipe: PretrainRecipe) -> None:
    """Make the parent's checkpoint and `blueprint/` the run's own. A run that has a checkpoint is left unchanged."""
    run_directory = Path(recipe.out)
    step = recipe.branch.step
    if not step or list_checkpoint_steps(run_directory):
        return
    snapshot_directory = run_directory / SNAPSHOT_DIRECTORY
    parent_recipe = _load_recipe(snapshot_directory)
    _copy_assets(snapshot_directory, run_directory)
    options = run_options.read_run_options(run_directory)
    if options.data_seed is not None and recipe.seed != parent_recipe.seed:
        options.data_seed = xxhash.xxh3_64_intdigest(str(options.data_seed).encode(), recipe.seed)
        options.write(run_directory / ASSETS_DIRECTORY / run_options.FILE_NAME)
    checkpoint_directory = get_checkpoint_directory(run_directory, step)
    checkpoint_directory.parent.mkdir(exist_ok=True)
    get_checkpoint_directory(snapshot_directory, step).rename(checkpoint_directory)
    log_info(_describe_branch(recipe, parent_recipe, step))


def _load_recipe(run_directory: Path) -> PretrainRecipe:
    return load_config(PretrainRecipe, run_directory / "recipe.yaml")


def _check_replaced_weights(recipe: PretrainRecipe, parent_recipe: PretrainRecipe) -> None:
    """Reject new sampling weights that a phase of the parent replaces before the branch's first step."""
    first_sample = recipe.inherited_steps * recipe.train.batch_size
    *ended_phases, phase = (phase for phase in recipe.get_sorted_phases() if phase.first_sample <= first_sample)
    parent_weights = {parent_phase.key: parent_phase.weights for parent_phase in parent_recipe.get_sorted_phases()}
    changed_keys = [ended.key for ended in ended_phases if ended.weights != parent_weights.get(ended.key)]
    if changed_keys and phase.weights == parent_weights.get(phase.key):
        raise UserError(
            f"The new {changed_keys[0]} would have no effect, since the parent's {phase.key} is active at step "
            f"{recipe.inherited_steps + 1:,}. Set the weights in {phase.key}, or remove it with {phase.key}=null."
        )


def _read_matching_snapshot(recipe: PretrainRecipe) -> BranchPoint | None:
    """Ignore a snapshot of another checkpoint, which a job that never started may have left."""
    branch_point = read_branch_point(Path(recipe.out))
    is_matching = branch_point and (branch_point.run, branch_point.step) == (recipe.branch.run, recipe.branch.step)
    return branch_point if is_matching else None


def _read_parent(recipe: PretrainRecipe, manifest: Manifest) -> tuple[BranchPoint, TrainingData]:
    """Return the parent's data position and training data. `manifest` is that of the branch's corpus."""
    assert recipe.branch.run and recipe.branch.step
    parent_directory = Path(recipe.branch.run)
    step = recipe.branch.step
    run_info = read_run_info(parent_directory)
    if run_info is None or run_info.stage != Stage.PRETRAIN:
        raise UserError(f"branch.run: {parent_directory} is not a pretraining run. Pass the out= directory of one.")
    if Path(recipe.out).resolve() == parent_directory.resolve():
        raise UserError(f"out and branch.run are both {parent_directory}. Set out= to a new directory.")
    if step not in (saved_steps := list_checkpoint_steps(parent_directory)):
        raise UserError(
            f"branch.step: {parent_directory} has no checkpoint of step {step}. "
            f"It has {', '.join(map(str, saved_steps)) or 'none'}."
        )
    parent_recipe = _load_recipe(parent_directory)
    parent_manifest = _find_parent_manifest(parent_directory, run_info, manifest)
    parent_branch_point = read_branch_point(parent_directory)
    # Counting reads no shard, so the corpus directory is not used.
    mixture = build_mixture(parent_recipe, Path(), parent_manifest, parent_branch_point)
    position = mixture.compute_position(step * parent_recipe.train.batch_size)
    # An earlier ancestor may have read streams that the parent's corpus lacks.
    inherited_counts = parent_branch_point.sequence_counts if parent_branch_point else {}
    branch_point = BranchPoint(
        run=recipe.branch.run,
        run_id=run_info.id,
        root_id=parent_branch_point.root_id if parent_branch_point else run_info.id,
        step=step,
        tokenizer_fingerprint=parent_manifest.tokenizer.fingerprint,
        sequence_counts=inherited_counts | position.sequence_counts,
    )
    return branch_point, build_training_data(parent_directory, parent_recipe, parent_manifest, mixture)


def _find_parent_manifest(parent_directory: Path, run_info: RunInfo, manifest: Manifest) -> Manifest:
    if manifest.fingerprint == run_info.inputs["data"]:
        return manifest
    if parent_manifest := read_training_manifest(parent_directory, run_info):
        return parent_manifest
    raise UserError(
        f"data is not the corpus that {parent_directory} trained on, and that corpus has been moved or changed, so "
        "the parent's data position is unknown. Restore the corpus, or pass it as data=."
    )


def _link_checkpoint(parent_directory: Path, output_directory: Path, step: int) -> None:
    """Hard-link the files of a checkpoint, which are never written in place, or copy them where linking fails."""
    source_directory = get_checkpoint_directory(parent_directory, step)
    target_directory = get_checkpoint_directory(output_directory, step)
    target_directory.mkdir(parents=True)
    try:
        # The metadata is last: if it is still there, the parent had not begun to delete the shards.
        for source in (*source_directory.glob("rank-*.safetensors"), source_directory / "checkpoint.json"):
            try:
                os.link(source, target_directory / source.name)
            except OSError:  # Another file system, or another user's file.
                files.fsync_path(shutil.copyfile(source, target_directory / source.name))
    except FileNotFoundError:
        raise UserError(
            f"branch.step: {source_directory} is incomplete, or was deleted while it was copied. Choose another step, "
            f"and protect its checkpoint with a file named {KEEP_FILE}."
        ) from None


def _copy_assets(source_directory: Path, output_directory: Path) -> None:
    files.remove_path(output_directory / ASSETS_DIRECTORY)
    with files.write_atomically(output_directory / ASSETS_DIRECTORY) as directory:
        shutil.copytree(source_directory / ASSETS_DIRECTORY, directory, copy_function=shutil.copyfile)
        directory.chmod(output_directory.stat().st_mode)  # The parent may be read-only.


def _describe_branch(recipe: PretrainRecipe, parent_recipe: PretrainRecipe, step: int) -> str:
    def compute_next_rate(source: PretrainRecipe) -> float:
        next_step = min(step + 1, source.total_steps)
        return compute_learning_rate(next_step, source.total_steps, source.optimizer.lr, source.schedule)

    lines = [f"Branching from {recipe.branch.run} at step {step:,}, for {recipe.total_steps - step:,} more steps"]
    lines += [f"  {change}" for change in describe_changes(parent_recipe, recipe, _REPORTED_KEYS)]
    parent_rate = compute_next_rate(parent_recipe)
    branch_rate = compute_next_rate(recipe)
    if abs(branch_rate - parent_rate) > _MAX_LEARNING_RATE_JUMP * parent_recipe.optimizer.lr:
        lines.append(
            f"  The learning rate jumps from {parent_rate:.3g} to {branch_rate:.3g}. For a cooldown from the peak, "
            f"set schedule.name=wsd schedule.decay_steps={recipe.total_steps - step}."
        )
    return "\n".join(lines)
