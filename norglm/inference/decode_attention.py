"""Triton kernels for the attention of one decoding step, with the KV cache split among programs.

They read the cache's addresses and capacity from a tensor. A CUDA graph that contains them is therefore valid for any
cache, and the cache is freed between calls, for example for the training pass between two rollouts.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton interprets annotations, so only the compile-time constants have them.

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from norglm.models.attention import AttentionOptions

_MAX_SPLITS = 16
_TARGET_PROGRAM_COUNT = 2048  # Several waves on an H100's 132 multiprocessors.
_MIN_DOT_SIZE = 16
_KEY_BLOCK_BYTES = 2**14
_MAX_PREFETCHED_FEATURES = 256


@triton.jit
def _get_key_pointer(descriptor, layer_index, row, kv_head, dtype, KV_HEADS: tl.constexpr, PADDED_SIZE: tl.constexpr):
    """Return the pointer to one head's cached keys, and the offset from there to its values."""
    head_stride = tl.load(descriptor) * PADDED_SIZE
    layer = tl.multiple_of(tl.load(descriptor + 3 + layer_index).to(tl.pointer_type(dtype)), 16)
    return layer + (row * KV_HEADS + kv_head) * 2 * head_stride, head_stride


@triton.jit
def _apply_softcap(scores, SOFTCAP: tl.constexpr):
    """Return `SOFTCAP * tanh(scores / SOFTCAP)`, or `scores` for 0. Triton has no portable tanh."""
    if SOFTCAP > 0:
        scores = 2 * SOFTCAP / (1 + tl.exp(scores * (-2 / SOFTCAP))) - SOFTCAP
    return scores


@triton.jit(do_not_specialize=["layer_index", "batch_size"])
def attend_to_split(
    query,
    query_head_stride,
    query_token_stride,
    split_outputs,
    split_logsumexps,
    placement,
    descriptor,
    layer_index,
    batch_size,
    scaling,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Attend to one split of a cache row, for a tile of its sequences and all query heads of one KV head."""
    TILE_SEQUENCES: tl.constexpr = BLOCK_M // GROUP_SIZE
    first_sequence = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    row = tl.load(placement + first_sequence)
    lane = tl.load(placement + batch_size + first_sequence)
    if (row < 0) | (lane % TILE_SEQUENCES != 0):
        return

    tile_index = tl.arange(0, BLOCK_M)
    sequences = first_sequence + tile_index // GROUP_SIZE
    heads = kv_head * GROUP_SIZE + tile_index % GROUP_SIZE
    in_tile = (tile_index < TILE_SEQUENCES * GROUP_SIZE) & (sequences < batch_size)
    in_tile &= tl.load(placement + sequences, mask=in_tile, other=-1) == row
    query_owners = tl.load(placement + 2 * batch_size + sequences, mask=in_tile, other=0).to(tl.int32)
    query_slots = tl.load(placement + 3 * batch_size + sequences, mask=in_tile, other=0).to(tl.int32)
    features = tl.arange(0, BLOCK_D)
    query_offsets = sequences * query_token_stride + heads * query_head_stride
    query_mask = in_tile[:, None] & (features < HEAD_SIZE)[None, :]
    queries = tl.load(query + query_offsets[:, None] + features[None, :], mask=query_mask, other=0.0)

    dtype: tl.constexpr = query.dtype.element_ty
    keys_pointer, value_offset = _get_key_pointer(descriptor, layer_index, row, kv_head, dtype, KV_HEADS, PADDED_SIZE)
    owners_pointer = tl.load(descriptor + 1).to(tl.pointer_type(tl.int32)) + row * tl.load(descriptor)
    length = tl.max(query_slots, 0)
    first_slot = 0
    if WINDOW > 0:
        positions_pointer = tl.load(descriptor + 2).to(tl.pointer_type(tl.int32)) + row * tl.load(descriptor)
        query_positions = tl.load(positions_pointer + query_slots, mask=in_tile, other=0)
        # No token's position exceeds its slot, so the earlier slots are outside every window.
        first_slot = tl.maximum(tl.min(tl.where(in_tile, query_positions, length), 0) - WINDOW + 1, 0)
    split_length = tl.cdiv(length - first_slot, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    split_start = first_slot + tl.program_id(1) * split_length
    split_end = tl.minimum(split_start + split_length, length)

    running_max = tl.full([BLOCK_M], -1e30, tl.float32)  # Finite, so that a fully masked block gives no NaN.
    running_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for block_start in range(split_start, split_end, BLOCK_N):
        slots = block_start + tl.arange(0, BLOCK_N)
        offsets = slots[:, None] * PADDED_SIZE + features[None, :]
        block_mask = (slots < split_end)[:, None] & (features < PADDED_SIZE)[None, :]
        keys = tl.load(keys_pointer + offsets, mask=block_mask, other=0.0)
        values = tl.load(keys_pointer + value_offset + offsets, mask=block_mask, other=0.0)
        owners = tl.load(owners_pointer + slots, mask=slots < split_end, other=-1)[None, :]
        is_visible = ((owners == 0) | (owners == query_owners[:, None])) & (slots[None, :] < query_slots[:, None])
        if WINDOW > 0:
            positions = tl.load(positions_pointer + slots, mask=slots < split_end, other=0)
            is_visible &= query_positions[:, None] - positions[None, :] < WINDOW
        scores = _apply_softcap(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scaling, SOFTCAP)
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        correction = tl.exp(running_max - new_max)
        running_sum = running_sum * correction + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(dtype), values, accumulator * correction[:, None], input_precision="ieee")
        running_max = new_max

    running_sum = tl.maximum(running_sum, 1.0)  # It is less than 1 only if no slot is visible.
    output_index = (sequences * (KV_HEADS * GROUP_SIZE) + heads) * tl.num_programs(1) + tl.program_id(1)
    tl.store(split_logsumexps + output_index, running_max + tl.log(running_sum), mask=in_tile)
    output_offsets = output_index[:, None] * HEAD_SIZE + features[None, :]
    tl.store(split_outputs + output_offsets, accumulator / running_sum[:, None], mask=query_mask)


@triton.jit(do_not_specialize=["layer_index", "batch_size", "split_count"])
def merge_splits(
    query,
    query_head_stride,
    query_token_stride,
    key,
    key_head_stride,
    key_token_stride,
    value,
    value_head_stride,
    value_token_stride,
    output,
    split_outputs,
    split_logsumexps,
    placement,
    descriptor,
    layer_index,
    batch_size,
    split_count,
    scaling,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Merge one head's splits with the new token's attention to itself, and append that token to the cache."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    kv_head = head // GROUP_SIZE
    row = tl.load(placement + sequence)
    slot = tl.load(placement + 3 * batch_size + sequence)
    features = tl.arange(0, BLOCK_D)
    in_head = features < HEAD_SIZE
    new_query = tl.load(query + sequence * query_token_stride + head * query_head_stride + features, in_head, 0.0)
    new_key = tl.load(key + sequence * key_token_stride + kv_head * key_head_stride + features, in_head, 0.0)
    new_value = tl.load(value + sequence * value_token_stride + kv_head * value_head_stride + features, in_head, 0.0)

    output_index = sequence * (KV_HEADS * GROUP_SIZE) + head
    splits = output_index * split_count + tl.arange(0, MAX_SPLITS)
    is_split = tl.arange(0, MAX_SPLITS) < tl.where(row < 0, 0, split_count)
    logsumexps = tl.load(split_logsumexps + splits, is_split, float("-inf"))
    split_offsets = splits[:, None] * HEAD_SIZE + features[None, :]
    outputs = tl.load(split_outputs + split_offsets, is_split[:, None] & in_head[None, :], 0.0)
    dtype: tl.constexpr = query.dtype.element_ty
    keys_pointer, value_offset = _get_key_pointer(descriptor, layer_index, row, kv_head, dtype, KV_HEADS, PADDED_SIZE)

    new_score = _apply_softcap(tl.sum(new_query.to(tl.float32) * new_key.to(tl.float32), 0) * scaling, SOFTCAP)
    max_score = tl.maximum(tl.max(logsumexps, 0), new_score)
    weights = tl.exp(logsumexps - max_score)
    new_weight = tl.exp(new_score - max_score)
    weighted_sum = tl.sum(weights[:, None] * outputs, 0) + new_weight * new_value.to(tl.float32)
    tl.store(output + output_index * HEAD_SIZE + features, weighted_sum / (tl.sum(weights, 0) + new_weight), in_head)

    if (row >= 0) & (head % GROUP_SIZE == 0):
        tl.store(keys_pointer + slot * PADDED_SIZE + features, new_key, in_head)
        tl.store(keys_pointer + value_offset + slot * PADDED_SIZE + features, new_value, in_head)


class KernelLayout(NamedTuple):
    """An `attention.Layout` for one new token of each sequence. `KVCache` documents the two tensors."""

    placement: torch.Tensor
    descriptor: torch.Tensor
    dtype: torch.dtype
    padded_head_sizes: list[int]
    """The head size of each layer's cache."""

    def attend(
        self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        _, head_count, batch_size, head_size = query.shape
        kv_head_count = key.shape[1]
        group_size = head_count // kv_head_count
        split_count = min(triton.cdiv(_TARGET_PROGRAM_COUNT, batch_size * kv_head_count), _MAX_SPLITS)
        padded_head_size = self.padded_head_sizes[layer.layer_idx]
        feature_block = max(triton.next_power_of_2(padded_head_size), _MIN_DOT_SIZE)
        output = query.new_empty(1, batch_size, head_count, head_size)
        shared_arguments = {
            "split_outputs": query.new_empty(batch_size, head_count, split_count, head_size, dtype=torch.float32),
            "split_logsumexps": query.new_empty(batch_size, head_count, split_count, dtype=torch.float32),
            "placement": self.placement,
            "descriptor": self.descriptor,
            "layer_index": layer.layer_idx,
            "batch_size": batch_size,
            "scaling": options.scale,
            "SOFTCAP": float(options.softcap or 0),
            "KV_HEADS": kv_head_count,
            "GROUP_SIZE": group_size,
            "HEAD_SIZE": head_size,
            "PADDED_SIZE": padded_head_size,
            "BLOCK_D": feature_block,
            "enable_fp_fusion": True,  # Triton 3.9 warns if it is unset, since its default is about to change.
        }
        query_arguments = self._get_strided_arguments(query)
        attend_to_split[batch_size * kv_head_count, split_count](
            *query_arguments,
            **shared_arguments,
            BLOCK_M=max(triton.next_power_of_2(group_size), _MIN_DOT_SIZE),
            BLOCK_N=min(max(_KEY_BLOCK_BYTES // (feature_block * self.dtype.itemsize), _MIN_DOT_SIZE), 64),
            WINDOW=options.window or 0,
            # Prefetching blocks of Gemma 4's 512 features would exceed the shared memory of some GPUs.
            **({"num_stages": 1} if feature_block > _MAX_PREFETCHED_FEATURES else {}),
        )
        merge_splits[batch_size, head_count](
            *query_arguments,
            *self._get_strided_arguments(key),
            *self._get_strided_arguments(value),
            output,
            **shared_arguments,
            split_count=split_count,
            MAX_SPLITS=_MAX_SPLITS,
        )
        return output

    def _get_strided_arguments(self, states: torch.Tensor) -> tuple[torch.Tensor, int, int]:
        states = states.to(self.dtype)
        if states.stride(3) != 1:
            states = states.contiguous()
        return states, states.stride(1), states.stride(2)
