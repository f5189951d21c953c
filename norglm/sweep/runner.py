"""Checks every run of a sweep, and then trains them one by one or submits them to Slurm."""

import gc
import math
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from norglm.config.base import ResumePolicy
from norglm.config.fields import get_keys_with_policy
from norglm.config.serialization import describe_changes
from norglm.energy.records import compute_total_kwh
from norglm.errors import Stopped, UserError
from norglm.hardware import get_device_by_name
from norglm.io import files
from norglm.io.schemas import Divergence, read_stored_fields
from norglm.redaction import redact_text
from norglm.registry import STAGES, check_job, pin_inputs
from norglm.run.directory import load_stored_recipe
from norglm.run.progress import log_info
from norglm.slurm import client
from norglm.slurm.config import ClusterConfig
from norglm.slurm.job import build_job_script, get_job_name, submit_job
from norglm.slurm.sites import load_site, split_site_overrides
from norglm.sweep.grid import Trial, build_trials, format_grid, format_settings
from norglm.sweep.ranking import rank_runs
from norglm.sweep.result import FILE_NAME, RunState, SweepResult, SweepRun
from norglm.training.resume import load_previous_launch

# With another value of one of these, a run that has finished or diverged is launched again.
_RELAUNCH_KEYS = ("train.skip_steps", "train.max_skipped")
_LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs")
_MAX_RESULT_UPDATES = 20  # Each reads every run, while the devices are idle.
_MAX_POLL_SECONDS = 30
_SQUEUE_TIMEOUT_SECONDS = 600  # A controller may be restarted during a sweep.


class _Outcome(NamedTuple):
    """What is known of a run that has left neither a result nor a record of divergence."""

    state: RunState
    error: str | None = None


def run_sweep(
    recipe_name: str | Path,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    grid: Mapping[str, Iterable[Any]],
    site_name: str | Path | None,
    metric_name: str | None,
    wait: bool,
) -> SweepResult:
    """Train each combination in this process, or on a site. Under a launcher, every rank calls this."""
    recipe_overrides, site_overrides = split_site_overrides(overrides)
    if (site_overrides or not wait) and not site_name:
        raise UserError("site.KEY=VALUE and --no-wait are for Slurm jobs. Pass --site too.")
    site = load_site(str(site_name), site_overrides) if site_name else None
    trials = build_trials(recipe_name, recipe_overrides, settings, format_grid(grid))
    metric = _select_metric(trials[0], metric_name)
    output_directory = trials[0].run_directory.parent
    _check_output_directory(output_directory)
    target, is_main_process = (site, True) if site else _describe_local_hardware()
    _check_trials(trials, target)
    pending_trials = [trial for trial in trials if _read_state(trial) == "unfinished"]
    if site:
        _validate_scripts(pending_trials, site)
    outcomes: dict[Path, _Outcome] = {}

    def update_result() -> SweepResult:
        runs = [_read_run(trial, metric, outcomes.get(trial.run_directory)) for trial in trials]
        result = rank_runs(trials, runs, metric)
        if is_main_process:
            result.write(output_directory / FILE_NAME)
        return result

    if is_main_process:
        update_result()
        for trial in pending_trials:
            pin_inputs(trial.recipe)
    if site:
        outcomes |= _run_jobs(pending_trials, site, wait)
        return update_result()
    update_interval = math.ceil(len(trials) / _MAX_RESULT_UPDATES)
    for index, trial in enumerate(pending_trials, 1):
        if is_main_process:
            log_info(f"[{index}/{len(pending_trials)}] {format_settings(trial.settings)}")
        if error := _train_trial(trial, target.world_size):
            outcomes[trial.run_directory] = _Outcome("failed", error)
            gc.collect()  # The traceback's reference cycles keep the failed run's model in memory.
            if is_main_process:
                log_info(error)
        if is_main_process and index % update_interval == 0:
            update_result()
    return update_result()


def _select_metric(trial: Trial, metric: str | None) -> str:
    """Check `metric` against the stage's result class, so that a typo is found before any run."""
    spec = STAGES[trial.recipe.stage].train
    assert spec
    fields = spec.result_class.model_fields
    names = [name for name, field in fields.items() if float in (field.annotation, *get_args(field.annotation)[:1])]
    if metric and metric not in names:
        raise UserError(f"--metric should be one of {', '.join(names)}, but is {metric}.")
    return metric or spec.default_metric


def _check_output_directory(directory: Path) -> None:
    result_path = directory / FILE_NAME
    has_contents = directory.is_file() or set(directory.glob("*")) - {files.get_temporary_path(result_path)}
    if has_contents and not SweepResult.read_if_exists(result_path):
        raise UserError(f"{directory} is not empty and contains no sweep. Set out= to a new or empty directory.")


def _describe_local_hardware() -> tuple[ClusterConfig, bool]:
    """Return the processes of this launch as a site, for the stages' checks, and whether this is the main process."""
    from norglm.distributed.context import DistributedContext
    from norglm.distributed.device import detect_device

    distributed = DistributedContext.from_environment()
    device_name = None
    with suppress(UserError):  # The memory of an unlisted GPU is checked when each run starts.
        device_name = get_device_by_name(detect_device(distributed).name).name
    site = ClusterConfig(
        time="UNLIMITED",
        nodes=distributed.world_size // distributed.local_world_size,
        gpus_per_node=0,
        processes_per_node=distributed.local_world_size,
        gpu=device_name,
    )
    return site, distributed.is_main_process


def _check_trials(trials: Sequence[Trial], site: ClusterConfig) -> None:
    """Raise one `UserError` with each distinct problem, and the first combination that has it."""
    trials_by_problem: dict[str, Trial] = {}
    for trial in trials:
        try:
            _check_unchanged_length(trial)
            check_job(trial.recipe, site)
        except UserError as error:
            trials_by_problem.setdefault(str(error), trial)
    if trials_by_problem:
        lines = [f"{format_settings(trial.settings)}: {problem}" for problem, trial in trials_by_problem.items()]
        raise UserError("\n  ".join(["No run was started.", *lines]))


def _check_unchanged_length(trial: Trial) -> None:
    """An extended run has had another learning rate schedule, so it must not be ranked with runs of that length."""
    previous_launch = load_previous_launch(trial.recipe)
    if previous_launch and (changes := describe_changes(previous_launch.recipe, trial.recipe, _LENGTH_KEYS)):
        raise UserError(
            f"{'; '.join(changes)}. An extended run cannot be compared with one that had this length from its start. "
            "Restore the length, or choose another out=."
        )


def _read_state(trial: Trial) -> RunState:
    has_result = (trial.run_directory / "result.json").is_file()
    has_diverged = Divergence.get_path(trial.run_directory).is_file()
    if not (has_result or has_diverged):
        return "unfinished"
    # A job that an earlier command queued may have trained with other settings, after this command's checks.
    keys = [*_RELAUNCH_KEYS, *_LENGTH_KEYS, *get_keys_with_policy(type(trial.recipe), ResumePolicy.FIXED)]
    if describe_changes(load_stored_recipe(trial.recipe), trial.recipe, keys):
        return "unfinished"
    return "finished" if has_result else "diverged"


def _read_run(trial: Trial, metric: str, outcome: _Outcome | None) -> SweepRun:
    run = SweepRun(out=trial.recipe.out, settings=trial.settings, state=_read_state(trial))
    run.kwh = compute_total_kwh(trial.run_directory)
    if run.state == "finished":
        result: Mapping[str, Any] = read_stored_fields(trial.run_directory / "result.json")
        run.value = result.get(metric)
        run.error = f"its result has no {metric}." if run.value is None else None
    elif run.state == "diverged":
        divergence = Divergence.read(Divergence.get_path(trial.run_directory))
        run.error = f"at step {divergence.step}, {divergence.symptom}."
    elif outcome:
        run.state = outcome.state
        run.error = outcome.error
    return run


def _train_trial(trial: Trial, world_size: int) -> str | None:
    """Train one run, and return its error message, if any. Every rank calls this."""
    import torch

    spec = STAGES[trial.recipe.stage].train
    assert spec
    try:
        spec.run(trial.recipe)
    except UserError as error:
        return str(error)
    except Exception as error:
        if isinstance(error, Stopped) or world_size > 1:  # The other ranks may be waiting in a collective.
            raise
        log_info(redact_text(traceback.format_exc()))
        return redact_text(f"{type(error).__name__}: {error}").partition("\n")[0]
    finally:
        torch.compiler.reset()  # The graphs of earlier runs would count towards the limit on recompilations.
    return None


def _validate_scripts(trials: Sequence[Trial], site: ClusterConfig) -> None:
    scripts = [build_job_script(trial.recipe, site) for trial in trials]
    if scripts:
        client.validate_script(scripts[0])  # All of them request the same resources.


def _run_jobs(trials: Sequence[Trial], site: ClusterConfig, wait: bool) -> dict[Path, _Outcome]:
    """Submit each trial that has no job in the queue, and with `wait`, return when all jobs have ended."""
    for trial in trials:
        if not client.is_queued(get_job_name(trial.recipe)):
            job_id = submit_job(trial.recipe, build_job_script(trial.recipe, site))
            log_info(f"Submitted job {job_id} for {format_settings(trial.settings)}")
    if not wait:
        return {trial.run_directory: _Outcome("queued") for trial in trials}
    _wait_for_jobs(trials)
    cause = "its job ended early, or was queued with other settings"
    return {
        trial.run_directory: _Outcome("failed", f"{cause}. See {trial.run_directory / 'slurm'}.") for trial in trials
    }


def _wait_for_jobs(trials: Sequence[Trial]) -> None:
    if trials:
        log_info(f"Waiting for {len(trials)} jobs. Ctrl-C leaves them running, and the same command waits again.")
    poll_seconds = 1.0
    for trial in trials:
        while client.is_queued(get_job_name(trial.recipe), _SQUEUE_TIMEOUT_SECONDS):
            time.sleep(poll_seconds)
            poll_seconds = min(1.1 * poll_seconds, _MAX_POLL_SECONDS)
