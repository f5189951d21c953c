"""Finds the training examples of a model and its ancestors. For runs of 0.1.0 they are derived from the data."""

import glob
from collections.abc import Iterator
from pathlib import Path

from norglm.config import input_version
from norglm.config.base import Recipe
from norglm.config.loader import load_config, read_config_tree
from norglm.config.stage import Stage
from norglm.errors import UserError
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import build_dataset, find_dataset_files
from norglm.finetune.splitting import SplitPolicy
from norglm.io.schemas import RunInfo, VersionedModel
from norglm.models.loading import ModelSource
from norglm.run import lineage
from norglm.tasks import overlap, reading, sources
from norglm.tasks.config import SavedTask
from norglm.tasks.overlap import TrainingExamples

_SNAPSHOT_FILE = "inherited_examples.json"


class _Snapshot(VersionedModel):
    """Keeps a resumed run's split the same after an ancestor or its data is deleted."""

    model_fingerprint: str
    examples: TrainingExamples


def load_split_policy(recipe: Recipe, model_location: str, model_fingerprint: str) -> SplitPolicy:
    """Return the run's split policy, from its snapshot if that is of the same base model."""
    version = input_version.get_rules().version
    snapshot = _Snapshot.read_if_exists(Path(recipe.out, _SNAPSHOT_FILE))
    if snapshot and snapshot.model_fingerprint == model_fingerprint:
        return SplitPolicy(version, snapshot.examples)
    return SplitPolicy(version, load_training_examples(model_location))


def save_snapshot(run_directory: Path, policy: SplitPolicy, model_fingerprint: str) -> None:
    _Snapshot(model_fingerprint=model_fingerprint, examples=policy.inherited).write(run_directory / _SNAPSHOT_FILE)


def load_training_examples(location: str, descendants: tuple[Path, ...] = ()) -> TrainingExamples:
    """Return the examples that the model or adapter at `location` and its ancestors were fine-tuned on.

    Pretraining corpora are not included. `descendants` are the runs visited so far, which prevents a cycle.
    """
    try:
        if stored_examples := TrainingExamples.read_if_exists(Path(location, overlap.FILE_NAME)):
            return stored_examples
        run_directory = lineage.find_source_run(Path(location))
        if run_directory is None:
            return TrainingExamples(is_complete=SavedTask.from_model(location) is None)
        if run_directory in descendants:
            return TrainingExamples()
        run_info = RunInfo.read(run_directory / "run.json")
        examples = _derive_examples(run_directory, run_info)
        return examples.merge(_load_parent_examples(run_directory, run_info, descendants))
    except (UserError, OSError):  # An unreadable ancestor must not fail its descendant.
        return TrainingExamples(is_complete=False)


def _load_parent_examples(run_directory: Path, run_info: RunInfo, descendants: tuple[Path, ...]) -> TrainingExamples:
    if parent := run_info.parents.get("model"):
        if directory := lineage.find_parent_directory(parent, run_directory):
            location = directory / "model" if (directory / "model").is_dir() else directory
            return load_training_examples(str(location), (*descendants, run_directory))
        return TrainingExamples(is_complete=False)
    location = Path(read_config_tree(run_directory / "recipe.yaml").get("model") or "").expanduser()
    if (location / "config.json").is_file() and location.name:  # A model that was copied out of its run.
        return load_training_examples(str(location), (*descendants, run_directory))
    return TrainingExamples()


def _derive_examples(run_directory: Path, run_info: RunInfo) -> TrainingExamples:
    if run_info.stage not in (Stage.FINETUNE, Stage.RLHF):
        return TrainingExamples()
    try:
        if saved_task := SavedTask.from_model(str(run_directory / "model")):
            with input_version.use_version(input_version.get_stored_version(run_info)):
                if run_info.stage == Stage.RLHF:
                    return _read_rlhf_splits(run_directory, saved_task)
                return _reproduce_split(run_directory, run_info, saved_task)
    except (UserError, OSError):
        pass  # Its ancestors may still be known.
    return TrainingExamples(is_complete=False)


def _read_rlhf_splits(run_directory: Path, saved_task: SavedTask) -> TrainingExamples:
    paths = [run_directory / "parts" / f"{name}.jsonl" for name in ("sft", "reward", "rl")]
    files = [file for path in paths if path.stat().st_size for file in sources.find_data_files("data", str(path))[0]]
    recipe = read_config_tree(run_directory / "recipe.yaml")
    has_other_data = recipe.get("reward", {}).get("preferences") or recipe.get("candidates", {}).get("data")
    return TrainingExamples(is_complete=not has_other_data).add_fingerprints(
        overlap.compute_fingerprint(row.fields) for file in files for row in reading.read_rows(saved_task.task, file)
    )


def _reproduce_split(run_directory: Path, run_info: RunInfo, saved_task: SavedTask) -> TrainingExamples:
    """Split the run's data again, and accept the result only if it has the data fingerprint in `run.json`."""
    recipe = load_config(FinetuneRecipe, run_directory / "recipe.yaml")
    snapshot = _Snapshot.read_if_exists(run_directory / _SNAPSHOT_FILE)
    version = input_version.get_stored_version(run_info)
    policy = SplitPolicy(version, snapshot.examples if snapshot else TrainingExamples())
    for candidate in _resolve_data_paths(recipe, run_directory):
        tokenizer = ModelSource(str(run_directory / "model")).load_tokenizer()
        dataset = build_dataset(candidate, saved_task.task, find_dataset_files(candidate), tokenizer, policy)
        if dataset.compute_fingerprint() == run_info.inputs["data"]:
            return TrainingExamples().add_fingerprints(example.fingerprint for example in dataset.train)
    return TrainingExamples(is_complete=False)


def _resolve_data_paths(recipe: FinetuneRecipe, run_directory: Path) -> Iterator[FinetuneRecipe]:
    """Yield `recipe` for each possible working directory of the run that has its data. Nothing is downloaded."""
    if isinstance(recipe.data, list):  # Release 0.1.0, whose exports lack their fingerprints, had no such lists.
        return
    locations = [Path(location).expanduser() for location in (recipe.data, recipe.validation.data) if location]
    roots = (Path.cwd(), *run_directory.parents)
    for paths in dict.fromkeys(tuple(str(root / location) for location in locations) for root in roots):
        if all(Path(path).exists() or glob.glob(path, recursive=True) for path in paths):  # noqa: PTH207
            validation = recipe.validation.model_copy(update={"data": paths[1] if paths[1:] else None})
            yield recipe.model_copy(update={"data": paths[0], "validation": validation})
