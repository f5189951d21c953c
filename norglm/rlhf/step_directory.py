"""Each step is a run in a subdirectory of the RLHF run. This module opens it, and decides whether it can resume."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from norglm.config.base import Recipe
from norglm.config.serialization import describe_changes
from norglm.distributed.context import DistributedContext
from norglm.distributed.job import ActiveRun, Job, open_run
from norglm.distributed.resumable_map import PARTIAL_SUFFIX
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import RunResult
from norglm.run.directory import load_stored_recipe, read_existing_run
from norglm.run.progress import log_info
from norglm.run.stop_controller import StopController

# A step resumes from these files, or from their partial versions.
_RESUMABLE_FILES = "result.json metrics.jsonl scores.jsonl preferences.jsonl before.jsonl after.jsonl".split()


class ResumeRules(NamedTuple):
    keys_by_step: Mapping[str, Sequence[str]]
    """The keys that are fixed once the step, or a later one, has saved progress.

    A step's `steps` and `epochs` are listed under the next step, so that a step can be extended until then.
    """
    change_messages: Mapping[str, str]
    """The keys that are compared by the fingerprint of their content, each with the message for a change."""


@contextmanager
def enter_step(step_directory: Path, distributed: DistributedContext) -> Iterator[None]:
    """Log the step's directory, and free the step's models when it ends.

    The block must hold its models only in functions that it calls, so that they are unreachable at its end.
    """
    if distributed.is_main_process:
        log_info(f"== {step_directory}")
    yield
    gc.collect()  # Reference cycles would keep the models in memory while the next step loads its own.


@contextmanager
def open_step(job: Job, stop_controller: StopController) -> Iterator[ActiveRun]:
    """Enter the step, and open its run. Every rank calls this."""
    with enter_step(job.run_directory, job.distributed), open_run(job, stop_controller) as run:
        yield run


def load_step_result[ResultType: RunResult](
    job: Job, input_fingerprints: Mapping[str, str], result_class: type[ResultType], *, allow_rerun: bool = False
) -> ResultType | None:
    """Return the result that the step saved for the same inputs, if any. Every rank calls this, inside `open_step`.

    Saved progress from other inputs raises `UserError`. With `allow_rerun` it is deleted instead.
    """
    job.distributed.run_on_main_process(_discard_stale_outputs, job, input_fingerprints, allow_rerun)
    return job.distributed.run_on_main_process(result_class.read_if_exists, job.run_directory / "result.json")


def check_steps_resumable(
    recipe: Recipe, rules: ResumeRules, fingerprints: Mapping[str, str], data_advice: str
) -> None:
    """Raise `UserError` if a key of `rules` has changed after its step, or a later one, saved progress.

    `data_advice` is appended to the message if `data` has changed.
    """
    keys_by_step, change_messages = rules
    run_directory = Path(recipe.out)
    run_info = read_existing_run(recipe)
    if run_info is None or not (run_directory / "recipe.yaml").exists():
        return
    stored_recipe = load_stored_recipe(recipe)
    step_directories = [run_directory / step_name for step_name in keys_by_step]

    for step_index, keys in enumerate(keys_by_step.values()):
        changed_inputs = [key for key in keys if run_info.inputs.get(key) != fingerprints.get(key)]
        differences = describe_changes(stored_recipe, recipe, [key for key in keys if key not in change_messages])
        differences += [change_messages[key] for key in changed_inputs]
        if not differences:
            continue
        stale_directories = [str(path) for path in step_directories[step_index:] if has_saved_progress(path)]
        if stale_directories:
            raise UserError(
                f"Cannot resume {run_directory}: {'; '.join(differences)}. Restore those values, "
                f"choose another out=, or delete {', '.join(stale_directories)} to rerun those steps."
                + (data_advice if "data" in changed_inputs else "")
            )


def has_saved_progress(step_directory: Path) -> bool:
    patterns = ("result.json", "checkpoints/step-*", "candidates.jsonl*")
    return any(any(step_directory.glob(pattern)) for pattern in patterns)


def _discard_stale_outputs(job: Job, input_fingerprints: Mapping[str, str], allow_rerun: bool) -> None:
    run_info = read_existing_run(job.recipe)
    if run_info is None:
        return
    changed_inputs = [name for name, value in input_fingerprints.items() if run_info.inputs.get(name) != value]
    if not changed_inputs:
        return
    if has_saved_progress(job.run_directory) and not allow_rerun:
        raise UserError(
            f"Cannot resume {job.run_directory}: it was computed from other {' and '.join(changed_inputs)}. "
            "Delete it and the directories of the later steps to rerun them, or choose another out=."
        )
    for name in _RESUMABLE_FILES:
        files.remove_path(job.run_directory / name)
        files.remove_path(job.run_directory / f"{name}{PARTIAL_SUFFIX}")
