"""`branch/branch.json`: the step and the data position at which a branch leaves its parent run."""

from pathlib import Path

from norglm.io.schemas import VersionedModel

SNAPSHOT_DIRECTORY = "branch"


class BranchPoint(VersionedModel):
    run: str
    """The value of `branch.run`."""
    run_id: str
    root_id: str
    """The id of the first ancestor that is not a branch."""
    step: int
    tokenizer_fingerprint: str
    sequence_counts: dict[str, int]
    """The number of sequences that the parent had read from each token stream, by the stream's fingerprint."""


def get_branch_point_path(run_directory: Path) -> Path:
    return run_directory / SNAPSHOT_DIRECTORY / "branch.json"


def read_branch_point(run_directory: Path) -> BranchPoint | None:
    return BranchPoint.read_if_exists(get_branch_point_path(run_directory))
