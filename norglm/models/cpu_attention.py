"""Causal attention for training in bf16 on a CPU, where torch's fused kernel reaches a fifth of the matmul throughput.

It processes one block of queries at a time, whose scores stay in the CPU cache, and recomputes them in the backward
pass. Scores are rounded to bf16, as in transformers' eager attention. The fused kernel rounds differently, so a run
resumes with identical losses only with the kernel that it began with.
"""

from collections.abc import Iterator
from typing import Any

import torch

_QUERY_BLOCK_SIZE = 256
_SCORES_PER_BLOCK = 2**22


def _iterate_blocks(query: torch.Tensor, key: torch.Tensor) -> Iterator[tuple[slice, slice, slice, torch.Tensor]]:
    """Yield each block's slices of heads, queries and keys, and its attention weights. `query` is already scaled."""
    head_count, length, _ = query.shape
    block_size = min(_QUERY_BLOCK_SIZE, length)
    causal_mask = torch.full((block_size, block_size), -torch.inf, dtype=query.dtype).triu_(1)
    heads_per_block = max(torch.get_num_threads(), _SCORES_PER_BLOCK // (block_size * length))
    for first_head in range(0, head_count, heads_per_block):
        heads = slice(first_head, first_head + heads_per_block)
        for start in range(0, length, block_size):
            stop = min(start + block_size, length)
            scores = query[heads, start:stop] @ key[heads, :stop].mT
            scores[..., start:] += causal_mask[: stop - start, : stop - start]
            yield heads, slice(start, stop), slice(stop), torch.softmax(scores, 2, out=scores)


class _BlockwiseAttention(torch.autograd.Function):
    """All tensors have shape (heads, tokens, head_size)."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(query, key, value)
        output = torch.empty_like(value)
        for heads, queries, keys, weights in _iterate_blocks(query, key):
            output[heads, queries] = weights @ value[heads, keys]
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, ...]:
        query, key, value = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)
        for heads, queries, keys, weights in _iterate_blocks(query, key):
            grad_block = grad_output[heads, queries]
            grad_value[heads, keys].add_(weights.mT @ grad_block)
            grad_weights = grad_block @ value[heads, keys].mT
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, 2, weights.dtype)
            grad_query[heads, queries] = grad_scores @ key[heads, keys]
            grad_key[heads, keys].add_(grad_scores.mT @ query[heads, queries])
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


def compute_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float) -> torch.Tensor:
    """Map inputs of shape (batch, heads, tokens, head_size) to an output of (batch, tokens, heads, head_size)."""
    flat_inputs = (states.flatten(0, 1) for states in (query * scaling, key, value))
    output: torch.Tensor = _BlockwiseAttention.apply(*flat_inputs)
    return output.view(value.shape).transpose(1, 2)


def is_applicable(query: torch.Tensor, key: torch.Tensor) -> bool:
    is_eager_training = query.requires_grad and not torch.compiler.is_compiling()
    return query.is_cpu and query.dtype == torch.bfloat16 and is_eager_training and query.shape == key.shape
