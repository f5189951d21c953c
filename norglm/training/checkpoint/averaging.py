"""Reads the mean of several checkpoints of a run, one parameter at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch

from norglm.training.checkpoint.format import CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory


class CheckpointMean:
    def __init__(self, run_directory: Path, steps: Sequence[int], other_checkpoints: Sequence[Path] = ()) -> None:
        """`other_checkpoints` are checkpoint directories of other runs of the same model."""
        self.run_directory = run_directory
        directories = [get_checkpoint_directory(run_directory, step) for step in steps]
        self.readers = [CheckpointReader(directory) for directory in (*directories, *other_checkpoints)]

    def read_weight(self, name: str) -> torch.Tensor:
        """Return the fp32 mean of the parameter `name`. The sum is in place, so it needs the memory of one read."""
        weight = self.readers[0].read_weight(name)
        for reader in self.readers[1:]:
            reader.read_into(weight.view(-1), f"{name}/weight", accumulate=True)
        return weight.div_(len(self.readers))
