"""Computes the reference model's log-probabilities once, and stores them for later epochs and launches.

The reference is the model before its first update, so no second model is loaded. It must run before a checkpoint
is restored.
"""

import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora import LoraLayer
from torch import nn

from norglm.distributed.job import ActiveRun
from norglm.distributed.resumable_map import map_resumable
from norglm.dpo.job import DpoJob
from norglm.dpo.losses import sum_log_probs
from norglm.finetune import lora
from norglm.finetune.examples import Example
from norglm.finetune.sampler import EpochSampler
from norglm.io import files
from norglm.training.engine import Engine

DIRECTORY_NAME = "reference"
_FORMAT_VERSION = 1
_PAIRS_PER_WRITE = 32


def load_reference_log_probs(
    job: DpoJob, run: ActiveRun, engine: Engine, model: nn.Module, sampler: EpochSampler[int]
) -> NDArray[np.float32]:
    """Return the chosen and the rejected log-probability of each of `job.pairs`, or NaN if the run does not use it.

    Raises `Stopped` if a stop is requested, after saving the values that are computed.
    """
    distributed = job.distributed
    train_count = len(job.dataset.train)
    used_count = min(train_count, job.total_steps * job.recipe.train.batch_size)
    # A run that is extended appends to this order.
    order = np.concatenate([np.arange(train_count, len(job.pairs)), sampler.get_permutation(0)[:used_count]])
    # A file's weight repeats its pairs.
    _, first_indices, pair_ids = np.unique(job.pairs.indices, return_index=True, return_inverse=True)
    original_indices = first_indices[pair_ids]
    _, first_positions = np.unique(original_indices[order], return_index=True)
    indices = original_indices[order[np.sort(first_positions)]]
    directory = job.run_directory / DIRECTORY_NAME / _compute_fingerprint(job)
    distributed.run_on_main_process(_remove_other_directories, directory)

    values = distributed.run_on_main_process(_read_values, directory)
    if len(values) < len(indices):
        engine.eval()
        # An untrained adapter adds zeros, so skipping it only saves time.
        adapter_layers = [layer for layer in lora.find_layers(model) if isinstance(layer, LoraLayer)]
        with run.stop_controller.catch_signals(), job.disable_compilation(), lora.disable_layers(adapter_layers):
            map_resumable(
                directory / f"{len(values):09}.jsonl",
                job.pairs[indices[len(values) :]],
                lambda pairs: _compute_values(job, engine, pairs),
                distributed,
                run.stop_controller,
                "reference pair",
                _PAIRS_PER_WRITE,
                is_collective=True,
            )
        values = distributed.run_on_main_process(_read_values, directory)
    log_probs = np.full((len(job.pairs), 2), np.nan, np.float32)
    log_probs[indices] = values[: len(indices)]
    return log_probs[original_indices]


def _compute_fingerprint(job: DpoJob) -> str:
    """Hash what determines the values and their order. A run that has taken no step may change any of it."""
    recipe = job.recipe
    settings = [recipe.seed, recipe.method == "qlora", recipe.resolve_precision(job.device), recipe.loss.ld_alpha]
    return f"v{_FORMAT_VERSION}-{files.hash_values(job.input_fingerprints, settings)[:16]}"


def _remove_other_directories(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for other_directory in directory.parent.glob("v*-*/"):
        if other_directory != directory:
            shutil.rmtree(other_directory)


def _read_values(directory: Path) -> NDArray[np.float32]:
    """Concatenate the complete files, each of which is named for the index of its first row."""
    arrays: list[NDArray[np.float32]] = [np.empty((0, 2), np.float32)]
    for path in sorted(directory.glob("*.jsonl")):
        with path.open("rb") as lines:
            arrays.append(np.fromiter(map(json.loads, lines), np.dtype((np.float32, 2))))
    return np.concatenate(arrays)


@torch.no_grad()
def _compute_values(job: DpoJob, engine: Engine, pairs: Sequence[Example]) -> list[list[float]]:
    micro_batch_size = job.micro_batch_plan.micro_batch_size
    sums = [torch.empty((0, 2), device=job.distributed.device)]
    for index in range(math.ceil(_PAIRS_PER_WRITE / micro_batch_size)):
        if micro_batch := pairs[index * micro_batch_size : (index + 1) * micro_batch_size]:
            sums.append(sum_log_probs(engine(pairs=micro_batch), micro_batch, job.recipe.loss))
        elif job.has_collective_forward:
            engine(pairs=job.pairs[:1])
    return torch.cat(sums).tolist()
