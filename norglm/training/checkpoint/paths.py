"""The locations of a run's checkpoints."""

import re
from pathlib import Path

KEEP_FILE = "keep"


def get_checkpoint_directory(run_directory: Path, step: int) -> Path:
    return run_directory / "checkpoints" / f"step-{step:08}"


def list_checkpoint_steps(run_directory: Path) -> list[int]:
    """Return the saved steps in ascending order. They are read from names, since copying changes modification times."""
    matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in (run_directory / "checkpoints").glob("*"))
    return sorted(int(match[1]) for match in matches if match)
