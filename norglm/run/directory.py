"""The run directory: one job at a time may write to it, and unrelated contents are never overwritten."""

import fcntl
import platform
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

import norglm
from norglm.config.base import Recipe
from norglm.config.loader import load_config
from norglm.config.serialization import dump_recipe
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import RunInfo
from norglm.run.branch_point import SNAPSHOT_DIRECTORY, get_branch_point_path
from norglm.run.metadata import update_metadata
from norglm.run.stop_controller import STOP_FILE

_RECORDED_LIBRARIES = (
    "torch",
    "transformers",
    "deepspeed",
    "trl",
    "peft",
    "tokenizers",
    "fastokens",
    "numpy",
    "ftfy",
    "py3langid",
)
_WRITER_LOCK_FILE = ".lock"
_READERS_LOCK_FILE = ".readers.lock"


def read_existing_run(recipe: Recipe) -> RunInfo | None:
    """Return the run in `recipe.out`, or None if there is none. Raises `UserError` for any other contents."""
    run_directory = Path(recipe.out)
    info_path = run_directory / "run.json"
    if info_path.is_file():
        run_info = RunInfo.read(info_path)
        if run_info.stage != recipe.stage:
            raise UserError(f"{run_directory} contains a run of `norglm {run_info.stage}`. Choose another out=.")
        return run_info
    allowed_names = {
        _WRITER_LOCK_FILE,
        _READERS_LOCK_FILE,
        "slurm",
        STOP_FILE,
        files.get_temporary_path(info_path).name,
        files.get_temporary_path(run_directory / SNAPSHOT_DIRECTORY).name,
    }
    names = {path.name for path in run_directory.iterdir()} if run_directory.is_dir() else set()
    if get_branch_point_path(run_directory).is_file():  # A queued job's snapshot of its parent.
        allowed_names.add(SNAPSHOT_DIRECTORY)
    if names - allowed_names or (run_directory.exists() and not run_directory.is_dir()):
        raise UserError(f"{run_directory} is not empty and contains no run. Set out= to a new or empty directory.")
    return None


def load_stored_recipe[R: Recipe](recipe: R) -> R:
    """Return the recipe of the latest launch in `recipe.out`."""
    return load_config(type(recipe), Path(recipe.out) / "recipe.yaml")


@contextmanager
def lock_run_directory(recipe: Recipe) -> Iterator[None]:
    """Lock `recipe.out` for writing, and apply new metadata to a finished run. A killed job leaves no stale lock."""
    read_existing_run(recipe)
    run_directory = Path(recipe.out)
    run_directory.mkdir(parents=True, exist_ok=True)
    try:
        writer_lock = filelock.FileLock(run_directory / _WRITER_LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another job is writing to {run_directory}. Wait for it, or choose another out=.") from None
    error_message = f"A job is training on {run_directory}. Wait for it, or choose another out=."
    with writer_lock, _acquire_readers_lock(run_directory, "a", fcntl.LOCK_EX, error_message):
        update_metadata(recipe, is_same_run=False)
        with files.add_path_to_write_errors(run_directory):
            yield


def lock_for_reading(directory: Path) -> AbstractContextManager[None]:
    """Keep other jobs from writing to `directory`. The lock is shared, and needs no write permission."""
    if not (directory / _READERS_LOCK_FILE).exists():
        return nullcontext()
    error_message = f"Another job is writing to {directory}. Wait for it to finish."
    return _acquire_readers_lock(directory, "r", fcntl.LOCK_SH, error_message)


@contextmanager
def _acquire_readers_lock(directory: Path, open_mode: str, lock_type: int, error_message: str) -> Iterator[None]:
    with (directory / _READERS_LOCK_FILE).open(open_mode) as file:
        try:
            fcntl.flock(file, lock_type | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(error_message) from None
        except OSError:
            pass  # Some cluster file systems are mounted without flock support.
        yield


def write_launch_record(
    recipe: Recipe, hardware: dict[str, Any], input_fingerprints: dict[str, str], **lineage_fields: Any
) -> RunInfo:
    """Write `run.json` and `recipe.yaml` for a new launch. The caller must hold the directory's lock.

    `lineage_fields` are `parents`, `outside` and `hub_model` of `RunInfo`.
    """
    existing_run = read_existing_run(recipe)
    run_info = RunInfo(
        stage=str(recipe.stage),
        id=existing_run.id if existing_run else uuid.uuid4().hex,
        created=existing_run.created if existing_run else datetime.now(UTC).isoformat(timespec="seconds"),
        attempts=existing_run.attempts + 1 if existing_run else 1,
        versions=_get_library_versions(),
        hardware=hardware,
        inputs=input_fingerprints,
        **lineage_fields,
    )
    # The base model of a resumed run may have been moved or deleted, but it is still a parent.
    if existing_run and existing_run.parents.keys() - run_info.parents.keys():
        run_info = run_info.model_copy(
            update={
                "parents": existing_run.parents | run_info.parents,
                "outside": existing_run.outside,
                "hub_model": existing_run.hub_model,
            }
        )
    run_info.write(Path(recipe.out) / "run.json")
    files.write_text(Path(recipe.out) / "recipe.yaml", dump_recipe(recipe))
    return run_info


def _get_library_versions() -> dict[str, str]:
    versions = {"norglm": norglm.__version__, "python": platform.python_version()}
    for library in _RECORDED_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
