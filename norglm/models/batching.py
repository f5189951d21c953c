"""Groups token sequences into batches, and builds their tensors on the host."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from norglm.models import long_rope


def batch_by_token_budget(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, longest first.

    A batch has at most `max_tokens` tokens when padded to its first sequence, unless that is its only sequence.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        batch_size = max(max_tokens // max(lengths[order[start]], 1), 1)
        yield order[start : start + batch_size]
        start += batch_size


def get_batch_token_budget(device: torch.device) -> int:
    """Return the number of tokens in a forward pass beyond which matrix products get no faster."""
    return 2048 if device.type == "cpu" else 16_384


def pad_batch(
    sequences: Sequence[list[int]], pad_token_id: int, device: torch.device, padding_side: str = "right"
) -> dict[str, torch.Tensor]:
    """Return the `input_ids` and `attention_mask` of `sequences`."""
    mask = build_length_mask(list(map(len, sequences)))
    mask = mask if padding_side == "right" else mask[:, ::-1]
    input_ids = np.full(mask.shape, pad_token_id, np.int64)
    input_ids[mask] = concatenate_ids(sequences)
    return {
        "input_ids": copy_to_device(input_ids, device),
        "attention_mask": copy_to_device(mask.astype(np.int64), device),
    }


def build_causal_inputs(model: Any, sequences: Sequence[list[int]]) -> dict[str, Any]:
    """Pad on the right. A causal model does not attend to that, so only LongRoPE needs the mask, for the lengths."""
    inputs = pad_batch(sequences, 0, model.device)
    if long_rope.get_threshold(model.config) is None:
        del inputs["attention_mask"]
    return {**inputs, "use_cache": False}


def build_length_mask(lengths: ArrayLike) -> NDArray[np.bool_]:
    """Return a matrix whose row `i` is true in its first `lengths[i]` columns."""
    column = np.asarray(lengths)[:, None]
    return np.arange(column.max()) < column


def concatenate_ids(sequences: Iterable[Sequence[int]]) -> NDArray[np.int64]:
    return np.fromiter(itertools.chain.from_iterable(sequences), np.int64)


def concatenate_ranges(starts: ArrayLike, lengths: ArrayLike) -> NDArray[np.int64]:
    """Return `range(start, start + length)` for each pair, concatenated."""
    counts = np.asarray(lengths, np.int64)
    shifts = np.asarray(starts, np.int64) - (counts.cumsum() - counts)
    return np.arange(counts.sum()) + shifts.repeat(counts)


def copy_to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy through pinned memory, so that the host does not wait for the queued kernels."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
