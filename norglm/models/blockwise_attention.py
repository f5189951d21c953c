"""An attention kernel of matrix products and softmax, for the sliding windows and soft caps that fused kernels lack.

It runs on any device. Each block of queries is multiplied only with the span of keys that it attends to, and the
backward pass recomputes the scores, so memory is linear in the sequence length. Shapes are as in `varlen_kernels`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from norglm.models.batching import copy_to_device
from norglm.models.varlen_kernels import Gradients, SequenceRanges, locate_tokens

_MASKED_SCORE = -1e30  # Finite, so that a query with no visible key gets a negligible logsumexp and no NaN.
_MIN_BLOCK_SIZE = 32
# The maximum number of queries and of scores in a block. A CPU's block stays in its cache.
_CPU_BLOCK_LIMITS = (128, 2**21)
_GPU_BLOCK_LIMITS = (1024, 2**26)


class _Block(NamedTuple):
    """Its tensors have shape (KV heads, queries x heads per KV head, keys or 1), and are in fp32."""

    queries: slice
    keys: slice
    weights: Tensor
    logsumexp: Tensor
    tanh_scores: Tensor | None


@dataclass(frozen=True)
class BlockwiseKernel:
    host_sequences: SequenceRanges
    """The `sequences` of the call, on the host. Reading the device's copy would synchronize in every layer."""
    window: int | None
    """The maximum number of tokens that a query attends to, itself included."""
    softcap: float | None
    query_distances: Tensor | int = 0
    """For each query, its position minus that of the last key of its range. It is on the host, and 0 if causal."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: SequenceRanges, scale: float
    ) -> tuple[Tensor, Tensor]:
        kv_head_count = key.shape[1]
        output = query.new_empty(query.shape)
        logsumexp = query.new_empty((*query.shape[:2], 1), dtype=torch.float32)
        for block in self._iterate_blocks(query, key, scale):
            block_output = block.weights.to(value.dtype) @ value[block.keys].transpose(0, 1)
            _ungroup_heads(block_output, output[block.queries], kv_head_count)
            _ungroup_heads(block.logsumexp, logsumexp[block.queries], kv_head_count)
        return output, logsumexp[..., 0].T

    def backward(
        self,
        grad_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        sequences: SequenceRanges,
        scale: float,
    ) -> Gradients:
        kv_head_count = key.shape[1]
        grad_query = query.new_empty(query.shape)
        grad_key = key.new_zeros(key.shape, dtype=torch.float32)
        grad_value = torch.zeros_like(grad_key)
        for queries, keys, weights, block_logsumexp, tanh_scores in self._iterate_blocks(query, key, scale):
            # `logsumexp` may cover more keys than this call, whose part of the softmax then sums to less than 1.
            softmax_mass = (block_logsumexp - _group_heads(logsumexp.T[queries, :, None], kv_head_count)).exp_()
            grad_block = (_group_heads(grad_output[queries], kv_head_count) * softmax_mass).to(value.dtype)
            grad_value[keys].transpose(0, 1).add_(weights.to(value.dtype).mT @ grad_block)
            grad_weights = (grad_block @ value[keys].permute(1, 2, 0)).float()
            mean_grad = (grad_block.float() * _group_heads(output[queries], kv_head_count)).sum(2, keepdim=True)
            grad_scores = grad_weights.sub_(mean_grad).mul_(weights)
            if tanh_scores is not None:
                grad_scores.addcmul_(grad_scores, tanh_scores.square_(), value=-1)
            grad_scores = grad_scores.to(key.dtype)
            _ungroup_heads(grad_scores @ key[keys].transpose(0, 1), grad_query[queries], kv_head_count)
            grad_key[keys].transpose(0, 1).add_(grad_scores.mT @ _group_heads(query[queries], kv_head_count))
        return grad_query.mul_(scale), grad_key.mul_(scale).to(key.dtype), grad_value.to(value.dtype)

    def _compute_key_ranges(self, query_count: int) -> NDArray[np.integer]:
        """Return the start and the stop of each query's keys. A window may leave that range empty."""
        sequences = self.host_sequences
        sequence_indices, positions = locate_tokens(sequences.query_offsets, query_count)
        starts = sequences.key_offsets[sequence_indices]
        stops = starts + positions + 1 if sequences.is_causal else sequences.key_offsets[sequence_indices + 1]
        if self.window:
            starts = starts.maximum(stops + self.query_distances - self.window)
        return torch.stack([starts, stops]).numpy()

    def _iterate_blocks(self, query: Tensor, key: Tensor, scale: float) -> Iterator[_Block]:
        """A block may span several sequences, so that short ones do not each cost a dozen kernel launches."""
        key_ranges = self._compute_key_ranges(len(query))
        starts, stops = copy_to_device(key_ranges, query.device)
        host_stops = key_ranges[1]
        host_starts = np.minimum(key_ranges[0], host_stops - 1)
        max_block_size, max_scores = _CPU_BLOCK_LIMITS if query.is_cpu else _GPU_BLOCK_LIMITS
        scores_per_query = query.shape[1] * int((host_stops - host_starts).max())
        block_size = min(max(max_scores // scores_per_query, _MIN_BLOCK_SIZE), max_block_size)
        key_indices = torch.arange(len(key), device=key.device)
        for first_query in range(0, len(query), block_size):
            queries = slice(first_query, first_query + block_size)
            keys = slice(int(host_starts[queries].min()), int(host_stops[queries].max()))
            is_visible = (key_indices[keys] >= starts[queries, None]) & (key_indices[keys] < stops[queries, None])
            mask = torch.where(is_visible, 0.0, _MASKED_SCORE)[:, None]
            products = (_group_heads(query[queries], key.shape[1]) @ key[keys].permute(1, 2, 0)).float()
            tanh_scores = products.mul_(scale / self.softcap).tanh_() if self.softcap else None
            scores = mask.add(products.unflatten(1, (len(mask), -1)), alpha=self.softcap or scale).flatten(1, 2)
            weights = scores.softmax(2)
            logsumexp = scores.amax(2, keepdim=True) - weights.amax(2, keepdim=True).log()
            yield _Block(queries, keys, weights, logsumexp, tanh_scores)


def _group_heads(states: Tensor, kv_head_count: int) -> Tensor:
    """Reshape (tokens, heads, features) to (KV heads, tokens x heads per KV head, features)."""
    return torch.unflatten(states, 1, (kv_head_count, -1)).transpose(0, 1).flatten(1, 2)


def _ungroup_heads(grouped: Tensor, destination: Tensor, kv_head_count: int) -> None:
    """Copy `grouped`, which has the shape that `_group_heads` returns, to `destination`."""
    destination.unflatten(1, (kv_head_count, -1)).copy_(grouped.unflatten(1, (len(destination), -1)).transpose(0, 1))
