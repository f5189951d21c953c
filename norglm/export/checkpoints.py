"""Selects checkpoints of a run, and writes their mean as a Hugging Face model directory with its card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from norglm.config.loader import read_config_tree
from norglm.config.stage import Stage
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import RunInfo
from norglm.run.branch_point import read_branch_point
from norglm.run.config import Precision
from norglm.run.lineage import find_checkpoint_run
from norglm.run.model_card import write_model_card
from norglm.training.checkpoint.paths import get_checkpoint_directory, list_checkpoint_steps


@dataclass(frozen=True)
class CheckpointSelection:
    run_directory: Path
    """The directory that has `checkpoints/`, which for RLHF is that of a step."""
    steps: list[int]
    other_runs: Sequence["CheckpointSelection"] = ()
    """The checkpoints of related pretraining runs that are in the mean too."""

    @classmethod
    def from_steps(cls, run_directory: Path, steps: Sequence[int]) -> Self:
        """Select `steps`, by default the newest. Of an RLHF run, these are the steps of its policy."""
        run_directory = find_checkpoint_run(run_directory)
        available_steps = list_checkpoint_steps(run_directory)
        if not available_steps:
            raise UserError(f"{run_directory} has no checkpoint. Pass the out= directory of a training run.")
        if missing_steps := [step for step in steps if step not in available_steps]:
            raise UserError(
                f"{run_directory} has no checkpoint of step {missing_steps[0]}. "
                f"It has {', '.join(map(str, available_steps))}."
            )
        return cls(run_directory, sorted(set(steps)) or available_steps[-1:])

    @classmethod
    def from_branches(cls, run_directories: Sequence[Path], steps: Sequence[int]) -> Self:
        """Select `steps` of each run, by default its newest. The runs must descend from one pretraining run."""
        first, *others = (cls.from_steps(directory, steps) for directory in run_directories)
        if len({directory.resolve() for directory in run_directories}) < len(run_directories):
            raise UserError("A run is named twice. Name each run of the mean once.")
        for other in others:
            if _read_root_id(other.run_directory) != _read_root_id(first.run_directory):
                raise UserError(
                    f"{first.run_directory} and {other.run_directory} are not branches of one pretraining run, so the "
                    "mean of their weights would not be a working model. Start them with branch.run=."
                )
        return replace(first, other_runs=others)

    @cached_property
    def recipe_tree(self) -> dict[str, Any]:
        return read_config_tree(self.run_directory / "recipe.yaml")

    @property
    def is_pretraining(self) -> bool:
        return bool(self.recipe_tree["stage"] == Stage.PRETRAIN)

    @property
    def default_directory(self) -> Path:
        name = get_checkpoint_directory(self.run_directory, self.steps[0]).name
        if len(self.steps) > 1:  # A list of all steps could exceed the maximum length of a name.
            name = f"mean-{self.steps[0]:08}-{self.steps[-1]:08}-{files.hash_values(self.steps)[:6]}"
        return self.run_directory / "exports" / name

    def write_model(self, directory: Path, precision: Precision | None) -> None:
        """Write the mean to `directory`. `precision` defaults to the run's `export_precision`."""
        from norglm.training.checkpoint.averaging import CheckpointMean

        other_checkpoints = [
            get_checkpoint_directory(other.run_directory, step) for other in self.other_runs for step in other.steps
        ]
        checkpoints = CheckpointMean(self.run_directory, self.steps, other_checkpoints)
        precision = precision or self.recipe_tree["export_precision"]
        if self.is_pretraining:
            from norglm.pretrain import model_assets

            model_assets.export_mean(checkpoints, directory, precision)
        else:
            from norglm.finetune import export, export_settings

            export.export_mean(export_settings.load_export_job(self.run_directory, precision), checkpoints, directory)

    def write_card(self, directory: Path) -> None:
        if self.other_runs:
            self._write_card_of_branches(directory)
            return
        step_list = "; ".join(f"{step:,}" for step in self.steps)
        description = "the mean of the weights of steps" if len(self.steps) > 1 else "the weights of step"
        note = f"These are {description} {step_list}."
        if self.recipe_tree["stage"] == Stage.RLHF_RL:  # Its card describes the enclosing run.
            note += " The energy is that of the whole run so far."
            write_model_card(directory, self.run_directory.resolve().parent, note)
        else:
            write_model_card(directory, self.run_directory, note, exported_steps={self.run_directory: self.steps[-1]})

    def _write_card_of_branches(self, directory: Path) -> None:
        checkpoint_names = [
            f"{selection.run_directory.resolve().name} at step {step:,}"
            for selection in (self, *self.other_runs)
            for step in selection.steps
        ]
        note = (
            f"These are the mean of the weights of {'; '.join(checkpoint_names)}. "
            "The settings are those of the first run."
        )
        exported_steps = {selection.run_directory: selection.steps[-1] for selection in (self, *self.other_runs)}
        write_model_card(directory, self.run_directory, note, exported_steps=exported_steps)


def _read_root_id(run_directory: Path) -> str:
    """Return the id of the run that trained the first steps of `run_directory`, even if that run was deleted."""
    branch_point = read_branch_point(run_directory)
    return branch_point.root_id if branch_point else RunInfo.read(run_directory / "run.json").id
