"""`blueprint/options.json`: the settings that a run derived from its initial model, and must keep when it resumes."""

from pathlib import Path

from norglm.io.schemas import VersionedModel

ASSETS_DIRECTORY = "blueprint"
FILE_NAME = "options.json"


class RunOptions(VersionedModel):
    """The defaults apply to a run from random weights, and to a run without this file."""

    data_seed: int | None = None
    """Replaces the recipe's `seed` for the sample order, which would otherwise replay that of an ancestor run."""
    balances_experts: bool = False
    """Whether the load-balancing loss of a mixture of experts is added to the training loss."""


def read_run_options(run_directory: Path) -> RunOptions:
    return RunOptions.read_if_exists(run_directory / ASSETS_DIRECTORY / FILE_NAME) or RunOptions()
