"""Attention kernels for sequences that are concatenated along the token axis, with their logsumexp exposed.

Query, key, value and output have shape (tokens, heads, head_size). Key and value may have fewer heads than the query.
The logsumexp has shape (heads, query tokens). The backward pass takes `output` and `logsumexp` as arguments, so the
caller can pass those of a softmax over more keys than this call has.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]
"""The gradients of query, key and value."""
MAX_FLASH_HEAD_SIZE = 256


class SequenceRanges(NamedTuple):
    """The query and key range of each sequence. No range is empty, and they are equal if `is_causal`."""

    query_offsets: Tensor
    """Cumulative lengths from 0, as int32 on the device."""
    key_offsets: Tensor
    max_query_length: int
    max_key_length: int
    is_causal: bool


class Kernel(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor, SequenceRanges, float], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, SequenceRanges, float], Gradients]


@functools.cache
def select_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    if device.type == "cpu":
        return Kernel(_run_cpu_forward, _run_cpu_backward)
    if _supports_flash(device, dtype, head_size):
        return adapt_logsumexp(Kernel(_run_flash_forward, _run_flash_backward), device, dtype)
    return adapt_logsumexp(Kernel(_run_efficient_forward, _run_efficient_backward), device, dtype)


@functools.cache
def select_window_kernel(device: torch.device, dtype: torch.dtype, head_size: int, window: int) -> Kernel | None:
    """Return a fused kernel for causal calls with a sliding window of `window` tokens, or None if there is none."""
    if torch.version.hip or not _supports_flash(device, dtype, head_size):  # On ROCm it depends on the build.
        return None
    forward = functools.partial(_run_flash_forward, window=window)
    return adapt_logsumexp(Kernel(forward, functools.partial(_run_flash_backward, window=window)), device, dtype)


def _supports_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    accepts_inputs = device.type == "cuda" and dtype != torch.float32 and head_size <= MAX_FLASH_HEAD_SIZE
    return accepts_inputs and torch.cuda.get_device_capability(device) >= (8, 0)


def adapt_logsumexp(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Wrap a kernel whose logsumexp is padded to (sequences, heads, max_query_length), and return others unchanged.

    The memory-efficient kernel pads it, on CUDA to a multiple of 32. Flash attention pads it on ROCm in torch 2.11,
    but not in 2.16. One small call shows which layout this build has.
    """
    heads = torch.zeros(5, 1, 8, device=device, dtype=dtype)
    offsets = torch.tensor([0, 2, 5], device=device, dtype=torch.int32)
    _, sample = kernel.forward(heads, heads, heads, SequenceRanges(offsets, offsets, 3, 3, True), 1.0)
    if sample.dim() == 2:
        return kernel
    alignment = 1 if sample.shape[2] == 3 else sample.shape[2]

    def run_forward(
        query: Tensor, key: Tensor, value: Tensor, sequences: SequenceRanges, scale: float
    ) -> tuple[Tensor, Tensor]:
        output, logsumexp = kernel.forward(query, key, value, sequences, scale)
        sequence_indices, positions = locate_tokens(sequences.query_offsets, len(query))
        return output, logsumexp[sequence_indices, :, positions].T

    def run_backward(
        grad_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        sequences: SequenceRanges,
        scale: float,
    ) -> Gradients:
        padded_length = -(-sequences.max_query_length // alignment) * alignment
        padded = logsumexp.new_full((len(sequences.query_offsets) - 1, len(logsumexp), padded_length), torch.inf)
        sequence_indices, positions = locate_tokens(sequences.query_offsets, len(query))
        padded[sequence_indices, :, positions] = logsumexp.T
        return kernel.backward(grad_output, query, key, value, output, padded, sequences, scale)

    return Kernel(run_forward, run_backward)


def locate_tokens(offsets: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
    """Return each token's sequence index and its position in that sequence, given the cumulative lengths."""
    token_indices = torch.arange(token_count, device=offsets.device, dtype=offsets.dtype)
    sequence_indices = torch.searchsorted(offsets, token_indices, right=True) - 1
    return sequence_indices, token_indices - offsets[sequence_indices]


def _get_flash_mask_options(is_causal: bool, window: int | None) -> tuple[bool, dict[str, int]]:
    """Return `is_causal` and the window's keywords, as `torch.nn.attention.varlen` passes them to these operators."""
    return (False, {"window_size_left": window - 1, "window_size_right": 0}) if window else (is_causal, {})


def _run_flash_forward(
    query: Tensor, key: Tensor, value: Tensor, sequences: SequenceRanges, scale: float, window: int | None = None
) -> tuple[Tensor, Tensor]:
    # With a maximum of 1 and grouped heads, the kernel takes a decoding path that rearranges the logsumexp.
    *ranges, is_causal = sequences._replace(max_query_length=max(sequences.max_query_length, 2))
    is_causal, window_options = _get_flash_mask_options(is_causal, window)
    output, logsumexp, *_ = aten._flash_attention_forward.default(
        query, key, value, *ranges, 0.0, is_causal, False, scale=scale, **window_options
    )
    return output, logsumexp


def _run_flash_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    sequences: SequenceRanges,
    scale: float,
    window: int | None = None,
) -> Gradients:
    *ranges, is_causal = sequences
    is_causal, window_options = _get_flash_mask_options(is_causal, window)
    rng_state = query.new_empty(2, dtype=torch.uint64)  # It is read only with dropout.
    tensors = (grad_output, query, key, value, output, logsumexp)
    gradients: Gradients = aten._flash_attention_backward.default(
        *tensors, *ranges, 0.0, is_causal, rng_state, rng_state, scale=scale, **window_options
    )
    return gradients


def _run_efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, sequences: SequenceRanges, scale: float
) -> tuple[Tensor, Tensor]:
    *ranges, is_causal = sequences
    output, logsumexp, *_ = aten._efficient_attention_forward.default(
        *_expand_heads(query, key, value), None, *ranges, 0.0, int(is_causal), True, scale=scale
    )
    return output[0], logsumexp


def _run_efficient_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    sequences: SequenceRanges,
    scale: float,
) -> Gradients:
    *ranges, is_causal = sequences
    rng_state = query.new_empty((), dtype=torch.int64)  # It is read only with dropout.
    tensors = (grad_output[None], *_expand_heads(query, key, value), None, output[None])
    grad_query, grad_key, grad_value, _ = aten._efficient_attention_backward.default(
        *tensors, *ranges, logsumexp, 0.0, rng_state, rng_state, int(is_causal), False, scale=scale
    )
    groups = (key.shape[1], -1)
    return grad_query[0], grad_key[0].unflatten(1, groups).sum(2), grad_value[0].unflatten(1, groups).sum(2)


def _expand_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The memory-efficient kernel needs a batch axis, and a key and value head for each query head."""
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    return query[None], key[None], value[None]


def _run_cpu_forward(
    query: Tensor, key: Tensor, value: Tensor, sequences: SequenceRanges, scale: float
) -> tuple[Tensor, Tensor]:
    """torch has no variable-length kernel for a CPU, where one call for each sequence costs little."""
    outputs, logsumexps = zip(
        *(
            aten._scaled_dot_product_flash_attention_for_cpu.default(*heads, 0.0, sequences.is_causal, scale=scale)
            for heads in zip(
                *_split_sequences(sequences.query_offsets, query),
                *_split_sequences(sequences.key_offsets, key, value),
                strict=True,
            )
        ),
        strict=True,
    )
    return _join_sequences(outputs), _join_sequences(logsumexps).T


def _run_cpu_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    sequences: SequenceRanges,
    scale: float,
) -> Gradients:
    run_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    gradients = (
        run_backward(*tensors, 0.0, sequences.is_causal, scale=scale)
        for tensors in zip(
            *_split_sequences(sequences.query_offsets, grad_output, query),
            *_split_sequences(sequences.key_offsets, key, value),
            *_split_sequences(sequences.query_offsets, output, logsumexp.T),
            strict=True,
        )
    )
    grad_query, grad_key, grad_value = map(_join_sequences, zip(*gradients, strict=True))
    return grad_query, grad_key, grad_value


def _split_sequences(offsets: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Split each tensor of shape (tokens, heads, ...) into views of shape (1, heads, length, ...)."""
    lengths = [stop - start for start, stop in itertools.pairwise(offsets.tolist())]
    return [tensor.transpose(0, 1)[None].split_with_sizes(lengths, dim=2) for tensor in tensors]


def _join_sequences(tensors: tuple[Tensor, ...]) -> Tensor:
    """Invert `_split_sequences` for one tensor."""
    views = [tensor.transpose(1, 2) for tensor in tensors]
    return (views[0] if len(views) == 1 else torch.cat(views, dim=1))[0]
