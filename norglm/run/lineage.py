"""The ancestors of a run: the runs that produced its corpus and its base model, and their ancestors."""

import math
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from norglm.config.stage import RLHF_STAGES, RLHF_STEPS
from norglm.energy.estimate import Grid
from norglm.energy.records import read_energy_records
from norglm.energy.report import EnergyReport, build_report
from norglm.errors import UserError
from norglm.io.schemas import CorruptFileError, ParentRun, RunInfo
from norglm.run import metrics_log
from norglm.run.branch_point import read_branch_point

_EXPORT_PATH = re.compile(r"exports/(?:step|mean-\d+)-(\d+)(?:-\w+)?")


class Lineage(NamedTuple):
    runs: dict[str, Path]
    """Run directories by short name, with ancestors first."""
    notes: list[str]
    """One sentence for each ancestor that could not be found."""
    last_steps: dict[Path, int]
    """For each run of which only a checkpoint was used, the last step that counts."""

    def build_energy_report(self, grid: Grid | None = None) -> EnergyReport:
        """Return the energy of `runs` without the steps after `last_steps`. `grid` replaces the recorded grids."""
        kwh_limits = {}
        notes = []
        for name, directory in self.runs.items():
            last_step = self.last_steps.get(directory)
            if last_step and (kwh := _read_partial_kwh(directory, last_step)) is not None:
                kwh_limits[directory] = kwh
                notes.append(f"{name} is counted up to step {last_step:,}. Its later steps were not used.")
        return build_report(self.runs, grid, [*notes, *self.notes], kwh_limits)


def read_run_info(run_directory: Path) -> RunInfo | None:
    return RunInfo.read_if_exists(run_directory / "run.json")


def find_checkpoint_run(run_directory: Path) -> Path:
    """Return the directory that has the run's `checkpoints/`. For an RLHF run, these are its policy's."""
    run_info = read_run_info(run_directory)
    has_policy = run_info and run_info.stage in RLHF_STAGES and (run_directory / "rl").is_dir()
    return run_directory / "rl" if has_policy else run_directory


def find_source_run(path: Path) -> Path | None:
    """Return the run directory of `path`, which is a run or its model, adapter or export.

    For a step of an RLHF run, this is the directory of the enclosing run.
    """
    if not path.exists():
        return None
    for directory in (path.resolve(), *path.resolve().parents[:2]):
        with suppress(CorruptFileError):  # Other programs write a run.json too.
            if run_info := read_run_info(directory):
                is_nested = run_info.stage in RLHF_STEPS and read_run_info(directory.parent)
                return directory.parent if is_nested else directory
    return None


def find_parents(run_directory: Path, locations: Mapping[str, str | None]) -> dict[str, ParentRun]:
    """Return the runs that produced `locations`, by recipe key. A location that no run produced is omitted."""
    parents = {}
    for key, location in locations.items():
        if location and (parent_directory := find_source_run(Path(location).expanduser())):
            relative_location = os.path.relpath(Path(location).expanduser().resolve(), parent_directory)
            export_match = _EXPORT_PATH.fullmatch(relative_location)
            parents[key] = ParentRun(
                id=RunInfo.read(parent_directory / "run.json").id,
                path=str(parent_directory),
                relative=os.path.relpath(parent_directory, run_directory.resolve()),
                last_step=int(export_match[1]) if export_match else None,
            )
    return parents


def find_parent_directory(parent: ParentRun, child_directory: Path) -> Path | None:
    """Look for `parent` at its relative path, since runs are often moved together, and then at its absolute path."""
    for directory in ((child_directory.resolve() / parent.relative).resolve(), Path(parent.path)):
        # Below a directory without search permission, `access` returns False where `is_file` would raise.
        if os.access(directory / "run.json", os.R_OK) and RunInfo.read(directory / "run.json").id == parent.id:
            return directory
    return None


def resolve_lineage(
    paths: Sequence[Path], include_ancestors: bool = True, exported_steps: Mapping[Path, int] | None = None
) -> Lineage:
    """Return each run in `paths` once. A path may also be a directory of runs, or the model of a run.

    `exported_steps` has the last step of each of `paths` that does not count in full.
    """
    if not paths:
        raise UserError("Name at least one run.")
    requested_runs = [run.resolve() for path in paths for run in _find_runs(path.expanduser())]
    requested_ids = {run_info.id for run in requested_runs if (run_info := read_run_info(run))}
    ordered_runs: dict[Path, None] = {}
    visited: set[Path] = set()
    notes: set[str] = set()
    last_steps: dict[Path, float] = {}

    def extend_run(run_directory: Path, last_step: int | None) -> None:
        last_steps[run_directory] = max(last_steps.get(run_directory, 0), last_step or math.inf)

    def visit_run(run_directory: Path) -> None:
        visited.add(run_directory)
        if include_ancestors and (run_info := read_run_info(run_directory)):
            for name in run_info.outside:
                notes.add(f"{name} came from no run that is known here, and is not counted.")
            branch_point = read_branch_point(run_directory)
            if branch_point and "branch.run" not in run_info.parents and branch_point.run_id not in requested_ids:
                notes.add(_describe_missing_ancestor(branch_point.run))  # It was gone before the first launch.
            for key, parent in run_info.parents.items():
                parent_directory = find_parent_directory(parent, run_directory)
                if parent_directory:
                    last_step = branch_point.step if branch_point and key == "branch.run" else parent.last_step
                    extend_run(parent_directory, last_step)
                if parent_directory and parent_directory not in visited:
                    visit_run(parent_directory)
                elif not parent_directory and parent.id not in requested_ids:
                    notes.add(_describe_missing_ancestor(parent.path))
        ordered_runs[run_directory] = None

    requested_steps = {path.resolve(): step for path, step in (exported_steps or {}).items()}
    for run_directory in requested_runs:
        extend_run(run_directory, requested_steps.get(run_directory))
        visit_run(run_directory)
    runs = {_get_short_name(run, ordered_runs): run for run in ordered_runs}
    return Lineage(runs, sorted(notes), {run: int(step) for run, step in last_steps.items() if step < math.inf})


def _describe_missing_ancestor(path: str) -> str:
    return f"The ancestor {Path(path).name} is not counted: it was moved or deleted. Pass its directory too."


def _read_partial_kwh(run_directory: Path, step: int) -> float | None:
    """Return the energy that the run logged at `step`, or None if that is unknown or it logged no later step."""
    if (branch_point := read_branch_point(run_directory)) and step <= branch_point.step:
        return 0.0
    last_records = metrics_log.read_recent_metrics(run_directory, sys.maxsize, max_count=1)
    if not last_records or last_records[0]["step"] <= step:
        return None
    return metrics_log.read_step_metrics(run_directory, step).get("kwh")


def _get_short_name(run_directory: Path, all_directories: Collection[Path]) -> str:
    """Return the shortest suffix of `run_directory` that is unique among `all_directories`."""
    for length in range(1, len(run_directory.parts)):
        suffix = run_directory.parts[-length:]
        if sum(directory.parts[-length:] == suffix for directory in all_directories) == 1:
            return str(Path(*suffix))
    return str(run_directory)


def _is_run(directory: Path) -> bool:
    """A directory of the energy hook has energy records and no `run.json`."""
    return (directory / "run.json").is_file() or bool(read_energy_records(directory))


def _find_runs(path: Path) -> list[Path]:
    if _is_run(path):
        return [path]
    if child_runs := sorted(filter(_is_run, path.glob("*/"))):
        return child_runs
    if source_run := find_source_run(path):
        return [source_run]
    raise UserError(f"{path} has no energy log. Pass the directory that a run was given as `out`.")
