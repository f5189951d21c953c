"""The checkpoint format: fp32 weights and optimizer state by parameter name, with a checksum for each shard.

Each rank writes the shards that it owns, and reads the ranges that it needs from any rank's files. Nothing is gathered,
and a checkpoint loads at any world size and ZeRO stage.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from norglm.io import files
from norglm.io.schemas import CorruptFileError, VersionedModel
from norglm.training.optimizer import ShardedOptimizer

METADATA_FILE = "checkpoint.json"
_FILE_BYTES = 2**30


class TensorShard(NamedTuple):
    """The elements of the flattened tensor `key` from index `start`, in memory."""

    key: str
    shape: tuple[int, ...]
    start: int
    values: torch.Tensor


class ShardMetadata(BaseModel):
    """Elements `start` to `stop` of the flattened tensor `key`, which has the form `PARAMETER/STATE_NAME`."""

    key: str
    shape: tuple[int, ...]
    start: int
    stop: int
    file: str
    checksum: str


class CheckpointMetadata(VersionedModel):
    step: int
    updates: int
    slices: list[ShardMetadata]


class CheckpointReader:
    """Reads one checkpoint. Raises `CorruptFileError` if data is missing or has the wrong checksum."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        if not (directory / METADATA_FILE).is_file():
            raise CorruptFileError(f"{directory / METADATA_FILE} is missing.")
        self.metadata = CheckpointMetadata.read(directory / METADATA_FILE)
        self._shards_by_key: dict[str, list[ShardMetadata]] = defaultdict(list)
        for shard in self.metadata.slices:
            self._shards_by_key[shard.key].append(shard)

    def read_into(self, destination: torch.Tensor, key: str, start: int = 0, accumulate: bool = False) -> None:
        """Copy or add the elements of the flattened tensor `key` from index `start` to the 1-D `destination`."""
        stop = start + len(destination)
        filled_count = 0
        for shard in self._shards_by_key[key]:
            overlap_start = max(start, shard.start)
            overlap_stop = min(stop, shard.stop)
            if overlap_start < overlap_stop:
                values = self._read_shard(shard)[overlap_start - shard.start : overlap_stop - shard.start]
                overlap = destination[overlap_start - start : overlap_stop - start]
                (overlap.add_ if accumulate else overlap.copy_)(values)
                filled_count += len(values)
        if filled_count != len(destination):
            raise CorruptFileError(f"{self.directory} lacks part of {key}.")

    def read_weight(self, name: str) -> torch.Tensor:
        """Return the unsharded fp32 weight of the parameter `name`."""
        weight = torch.empty(self._shards_by_key[f"{name}/weight"][0].shape)
        self.read_into(weight.view(-1), f"{name}/weight")
        return weight

    def _read_shard(self, shard: ShardMetadata) -> torch.Tensor:
        path = self.directory / shard.file
        try:
            with safe_open(path, "pt") as file:
                values: torch.Tensor = file.get_tensor(f"{shard.key}@{shard.start}")
        except (SafetensorError, FileNotFoundError) as error:
            raise CorruptFileError(f"{path} cannot be read ({error}).") from None
        if _compute_checksum(values) != shard.checksum:
            raise CorruptFileError(f"{path} has the wrong checksum for {shard.key}.")
        return values


def _compute_checksum(values: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(values.view(torch.uint8).numpy().data)


def write_shards(directory: Path, rank: int, shards: Iterable[TensorShard]) -> list[ShardMetadata]:
    """Write `shards` to files of about 1 GiB. Only one file's tensors are in host memory at a time."""
    metadata = []
    for file_index, group in enumerate(_group_into_files(shards)):
        file_name = f"rank-{rank:05}-{file_index:03}.safetensors"
        host_tensors = {}
        for key, shape, start, device_values in group:
            values = device_values.cpu()
            host_tensors[f"{key}@{start}"] = values
            stop = start + len(values)
            checksum = _compute_checksum(values)
            metadata.append(
                ShardMetadata(key=key, shape=shape, start=start, stop=stop, file=file_name, checksum=checksum)
            )
        try:
            save_file(host_tensors, directory / file_name)
        except SafetensorError as error:
            errno_match = re.search(r"os error (\d+)", str(error))
            raise OSError(int(errno_match[1]) if errno_match else 0, str(error)) from None
        files.fsync_path(directory / file_name)
    return metadata


def _group_into_files(shards: Iterable[TensorShard]) -> list[list[TensorShard]]:
    groups: list[list[TensorShard]] = []
    group_bytes = 0
    for shard in shards:
        if not groups or group_bytes >= _FILE_BYTES:
            groups.append([])
            group_bytes = 0
        groups[-1].append(shard)
        group_bytes += shard.values.nbytes
    return groups


def list_state_shards(optimizer: ShardedOptimizer) -> list[TensorShard]:
    """Return views of this rank's master weights and moments, with their checkpoint keys."""
    return [
        TensorShard(f"{shard.name}/{state_name}", shard.shape, shard.start, values)
        for shard, state in optimizer.shard_states.items()
        for state_name, values in state.items()
    ]


def load_optimizer_state(directory: Path, optimizer: ShardedOptimizer) -> None:
    """Load this rank's master weights, moments and update count."""
    reader = CheckpointReader(directory)
    for shard in list_state_shards(optimizer):
        reader.read_into(shard.values, shard.key, shard.start)
    optimizer.update_count.fill_(reader.metadata.updates)


def load_master_weights(directory: Path, optimizer: ShardedOptimizer) -> None:
    """Load this rank's master weights, and leave the moments unchanged."""
    reader = CheckpointReader(directory)
    for shard, state in optimizer.shard_states.items():
        reader.read_into(state["weight"], f"{shard.name}/weight", shard.start)
