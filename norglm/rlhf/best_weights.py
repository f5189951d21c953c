"""The adapter weights with the best validation score, and the earlier bests that a resumed run may roll back to."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from norglm.io import files
from norglm.training.checkpoint.paths import list_checkpoint_steps

FILE_NAME = "best.safetensors"


class BestStep(NamedTuple):
    step: int
    score: float


def read_best_step(run_directory: Path) -> BestStep | None:
    if not (run_directory / FILE_NAME).exists():
        return None
    with safe_open(run_directory / FILE_NAME, "pt") as file:
        return BestStep(int(file.metadata()["step"]), float(file.metadata()["score"]))


def get_best_step(run_directory: Path) -> int:
    return best.step if (best := read_best_step(run_directory)) else 0


def save_weights(run_directory: Path, weights: dict[str, torch.Tensor], best: BestStep) -> None:
    path = run_directory / FILE_NAME
    if previous := read_best_step(run_directory):
        with files.write_atomically(run_directory / f"best-{previous.step:08}.safetensors") as temporary_path:
            shutil.copyfile(path, temporary_path)
    with files.write_atomically(path) as temporary_path:
        save_file(weights, temporary_path, {"format_version": "1", "step": str(best.step), "score": repr(best.score)})
    # No run resumes from before its oldest checkpoint.
    oldest_step = min(list_checkpoint_steps(run_directory), default=0)
    backups = _find_backups(run_directory)
    for step in [step for step in backups if step <= oldest_step][:-1]:
        backups[step].unlink()


def roll_back_to_step(run_directory: Path, last_step: int) -> None:
    """Discard the weights of all steps after `last_step`, and restore the best of the others."""
    backups = _find_backups(run_directory)
    for step in [step for step in backups if step > last_step]:
        backups.pop(step).unlink()
    if (best := read_best_step(run_directory)) and best.step > last_step:
        if backups:
            backups[max(backups)].replace(run_directory / FILE_NAME)
        else:
            (run_directory / FILE_NAME).unlink()


def _find_backups(run_directory: Path) -> dict[int, Path]:
    """Return the paths by ascending step."""
    paths = sorted(run_directory.glob(f"best-{'[0-9]' * 8}.safetensors"))
    return {int(path.stem.removeprefix("best-")): path for path in paths}
