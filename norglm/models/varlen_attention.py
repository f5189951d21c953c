"""Causal attention over packed sequences and prefix trees, as one operator that `torch.compile` does not trace into.

Each prefix and each suffix attends to itself in one causal kernel call. A second, non-causal call takes the suffix
queries of every tree against that tree's prefix keys. The two softmaxes are merged by their logsumexp.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from norglm.models import batching
from norglm.models.blockwise_attention import BlockwiseKernel
from norglm.models.varlen_kernels import Kernel, SequenceRanges, locate_tokens, select_kernel, select_window_kernel

_HEADER_SIZE = 8


@dataclass(frozen=True)
class Segments:
    """Describes which tokens attend to which. Only the tensors' lengths vary, so one compiled graph takes all."""

    indices: Tensor
    """The concatenated offsets and token indices of both kernel calls, as int32 on the device."""
    host_indices: Tensor | None
    """A copy of `indices` on the host, after a header with the length of each array and the maximum sequence lengths.

    With None, `indices` has only the offsets of sequences of equal length.
    """


def build_segments(trees: Sequence[Sequence[int]], device: torch.device) -> Segments:
    """Describe a packed row. Each of `trees` is the length of a prefix followed by the lengths of its suffixes."""
    segment_lengths: list[int] = []
    shared_prefixes: list[tuple[int, int, int]] = []
    start = 0
    for prefix_length, *suffix_lengths in trees:
        suffix_lengths = [length for length in suffix_lengths if length]
        suffix_total = sum(suffix_lengths)
        if len(suffix_lengths) < 2:
            segment_lengths.append(prefix_length + suffix_total)
        else:
            segment_lengths += [prefix_length, *suffix_lengths]
            if prefix_length:
                shared_prefixes.append((start, prefix_length, suffix_total))
        start += prefix_length + suffix_total
    starts, prefix_lengths, suffix_totals = np.array(shared_prefixes, np.int64).reshape(-1, 3).T
    index_arrays: list[NDArray[np.int64]] = [
        np.cumsum([0, *filter(None, segment_lengths)]),
        np.cumsum([0, *suffix_totals]),
        np.cumsum([0, *prefix_lengths]),
        batching.concatenate_ranges(starts + prefix_lengths, suffix_totals),
        batching.concatenate_ranges(starts, prefix_lengths),
    ]
    max_lengths = [max(segment_lengths), suffix_totals.max(initial=0), prefix_lengths.max(initial=0)]
    header = np.array([*map(len, index_arrays), *max_lengths])
    indices = batching.copy_to_device(np.concatenate(index_arrays, dtype=np.int32), device)
    host_indices = torch.from_numpy(np.concatenate([header, *index_arrays], dtype=np.int32))
    torch._dynamo.maybe_mark_dynamic(indices, 0)
    torch._dynamo.maybe_mark_dynamic(host_indices, 0)
    return Segments(indices, host_indices)


def build_uniform_segments(sequence_count: int, length: int, device: torch.device) -> Segments:
    """Describe sequences of equal `length`. It copies nothing from the host, so a compiled block can call it."""
    return Segments(length * torch.arange(sequence_count + 1, dtype=torch.int32, device=device), None)


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """All tensors have shape (tokens, heads, head_size), and on a GPU `head_size` must be a multiple of 8.

    A query attends to at most the last `window` positions, its own included. `softcap` bounds the scores by a tanh.
    """
    output: Tensor = _run_forward(query, key, value, segments.indices, segments.host_indices, scale, window, softcap)[0]
    return output


class _KernelCalls(NamedTuple):
    causal: SequenceRanges
    shared: SequenceRanges | None
    """The suffix queries against the prefix keys, if any prefix has several suffixes."""
    suffix_indices: Tensor
    prefix_indices: Tensor


def _unpack_calls(indices: Tensor, host_indices: Tensor | None, token_count: int) -> _KernelCalls:
    if host_indices is None:
        length = token_count // (len(indices) - 1)
        return _KernelCalls(SequenceRanges(indices, indices, length, length, True), None, indices[:0], indices[:0])
    *array_lengths, max_length, max_suffix_total, max_prefix_length = host_indices[:_HEADER_SIZE].tolist()
    offsets, suffix_offsets, prefix_offsets, suffix_indices, prefix_indices = indices.split_with_sizes(array_lengths)
    causal = SequenceRanges(offsets, offsets, max_length, max_length, True)
    shared = SequenceRanges(suffix_offsets, prefix_offsets, max_suffix_total, max_prefix_length, False)
    return _KernelCalls(causal, shared if max_prefix_length else None, suffix_indices, prefix_indices)


def _unpack_host_calls(calls: _KernelCalls, host_indices: Tensor | None, token_count: int) -> _KernelCalls:
    """Return the equivalent of `calls` on the host, without reading from the device."""
    if host_indices is None:
        return _unpack_calls(torch.arange(0, token_count + 1, calls.causal.max_query_length), None, token_count)
    return _unpack_calls(host_indices[_HEADER_SIZE:], host_indices, token_count)


def _select_causal_kernel(
    query: Tensor, calls: _KernelCalls, host_indices: Tensor | None, window: int | None, softcap: float | None
) -> Kernel | BlockwiseKernel:
    if not softcap:
        if not window or window >= calls.causal.max_key_length:
            return select_kernel(query.device, query.dtype, query.shape[2])
        if kernel := select_window_kernel(query.device, query.dtype, query.shape[2], window):
            return kernel
    return BlockwiseKernel(_unpack_host_calls(calls, host_indices, len(query)).causal, window, softcap)


def _select_shared_kernel(
    query: Tensor, calls: _KernelCalls, host_indices: Tensor | None, window: int | None, softcap: float | None
) -> Kernel | BlockwiseKernel:
    """A fused kernel's window does not apply here, since each suffix's positions restart at the end of the prefix."""
    assert calls.shared
    max_suffix_length = min(calls.causal.max_query_length, calls.shared.max_query_length)
    if not softcap and (not window or window >= calls.shared.max_key_length + max_suffix_length):
        return select_kernel(query.device, query.dtype, query.shape[2])
    causal, shared, suffix_indices, _ = _unpack_host_calls(calls, host_indices, len(query))
    assert shared
    _, segment_positions = locate_tokens(causal.query_offsets, len(query))
    return BlockwiseKernel(shared, window, softcap, segment_positions[suffix_indices] + 1)


@torch.library.custom_op("norglm::varlen_attention", mutates_args=())
def _run_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor,
    host_indices: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    calls = _unpack_calls(indices, host_indices, len(query))
    causal, shared, suffix_indices, prefix_indices = calls
    kernel = _select_causal_kernel(query, calls, host_indices, window, softcap)
    output, logsumexp = kernel.forward(query, key, value, causal, scale)
    if shared:
        kernel = _select_shared_kernel(query, calls, host_indices, window, softcap)
        suffix_indices = suffix_indices.long()
        prefix_output, prefix_logsumexp = kernel.forward(
            query.index_select(0, suffix_indices),
            key.index_select(0, prefix_indices),
            value.index_select(0, prefix_indices),
            shared,
            scale,
        )
        suffix_logsumexp = logsumexp.index_select(1, suffix_indices)
        prefix_weight = (prefix_logsumexp - suffix_logsumexp).sigmoid_().T.unsqueeze(2)
        merged = output.index_select(0, suffix_indices).float().lerp_(prefix_output.float(), prefix_weight)
        output.index_copy_(0, suffix_indices, merged.to(output.dtype))
        logsumexp.index_copy_(1, suffix_indices, torch.logaddexp(prefix_logsumexp, suffix_logsumexp))
    return output.contiguous(), logsumexp.contiguous()


@torch.library.custom_op("norglm::varlen_attention_backward", mutates_args=())
def _run_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    indices: Tensor,
    host_indices: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    calls = _unpack_calls(indices, host_indices, len(query))
    causal, shared, suffix_indices, prefix_indices = calls
    kernel = _select_causal_kernel(query, calls, host_indices, window, softcap)
    grad_output = grad_output.contiguous()
    grad_query, grad_key, grad_value = kernel.backward(grad_output, query, key, value, output, logsumexp, causal, scale)
    if shared:
        kernel = _select_shared_kernel(query, calls, host_indices, window, softcap)
        grad_suffix_query, grad_prefix_key, grad_prefix_value = kernel.backward(
            grad_output.index_select(0, suffix_indices),
            query.index_select(0, suffix_indices),
            key.index_select(0, prefix_indices),
            value.index_select(0, prefix_indices),
            output.index_select(0, suffix_indices),
            logsumexp.index_select(1, suffix_indices),
            shared,
            scale,
        )
        grad_query.index_add_(0, suffix_indices, grad_suffix_query)
        grad_key.index_add_(0, prefix_indices, grad_prefix_key)
        grad_value.index_add_(0, prefix_indices, grad_prefix_value)
    return grad_query.contiguous(), grad_key.contiguous(), grad_value.contiguous()


@_run_forward.register_fake
def _allocate_outputs(query: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)


@_run_backward.register_fake
def _allocate_gradients(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *unused: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, indices, host_indices, *ctx.options = inputs
    ctx.save_for_backward(query, key, value, *output, indices, host_indices)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad_output: Tensor, grad_logsumexp: None) -> tuple[Tensor | None, ...]:
    return *_run_backward(grad_output, *ctx.saved_tensors, *ctx.options), None, None, None, None, None


_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)
