"""A preallocated KV cache in which the sequences of a prefix tree share their prefix."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from norglm.models import attention, batching, families
from norglm.models.attention import AttentionOptions
from norglm.models.prefix_tree import PrefixTree, build_tree_inputs

PLACEMENT_FIELD_COUNT = 4
DESCRIPTOR_HEADER_SIZE = 3
_PREFIX_OWNER = 0
_NO_OWNER = -1
_HEAD_ALIGNMENT = 8  # 16 bytes in bf16, for vectorized loads.
_INITIAL_DECODE_SLOTS = 2048  # The cache grows on demand, so a large `max_new_tokens` costs no memory in advance.


def get_cache_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the cache's dtype. With one query per row, attention on a CPU takes four times as long in bf16."""
    return torch.float32 if device.type == "cpu" else dtype


@functools.cache
def supports_triton(device: torch.device) -> bool:
    """Triton needs an Ampere or later GPU for bf16, and a C compiler for its kernel launcher."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(has_compiler and importlib.util.find_spec("triton"))


class KVCache:
    """The cache has one row for each tree. Each slot of a row holds one token, and has an owner and a position.

    The owner is 0 for the shared prefix, and otherwise the index of the sequence in its tree, from 1. A token attends
    to the slots up to its own that belong to the prefix or to its sequence, and whose positions are within the
    layer's sliding window, if it has one. Such a layer still stores every token.
    """

    def __init__(self, model: Any, prefix_trees: Sequence[PrefixTree], max_capacity: int) -> None:
        capacity = min(max(tree.token_count for tree in prefix_trees) + _INITIAL_DECODE_SLOTS, max_capacity)
        dtype = get_cache_dtype(model.dtype, model.device)
        allocate = functools.partial(torch.zeros, dtype=dtype, device=model.device)
        self._source_layers = families.get_kv_source_layers(model.config)
        self._buffers = [
            allocate(len(prefix_trees), kv_head_count, 2, capacity, head_size + -head_size % _HEAD_ALIGNMENT)
            for kv_head_count, head_size in families.get_kv_shapes(model.config)[: max(self._source_layers) + 1]
        ]
        self._owners = torch.full((len(prefix_trees), capacity), _NO_OWNER, dtype=torch.int32, device=model.device)
        self._positions = torch.zeros_like(self._owners)
        owner_count = 1 + max(len(tree.suffixes) for tree in prefix_trees)
        self._next_positions = np.outer([len(tree.prefix) for tree in prefix_trees], np.arange(owner_count) > 0)
        """By tree and owner, the position of the next token that gets a slot."""
        self._min_query_position = 0
        self._trees = prefix_trees
        self._max_capacity = max_capacity
        self._tree_indices = np.arange(len(prefix_trees))
        """The tree of each row, in ascending order."""
        self._lengths = np.zeros(len(prefix_trees), np.int64)
        """The number of reserved slots in each row."""

    @property
    def _layers(self) -> list[torch.Tensor]:
        """Each layer's buffer. A layer that shares another's keys and values overwrites them with equal values."""
        return [self._buffers[index] for index in self._source_layers]

    def build_prefill_inputs(self, tree_indices: Sequence[int]) -> dict[str, Any]:
        """Return the model's inputs for these trees. The forward pass stores their keys and values."""
        prefix_trees = [self._trees[index] for index in tree_indices]
        segments = [
            (row, owner, len(token_ids))
            for row, tree in zip(tree_indices, prefix_trees, strict=True)
            for owner, token_ids in enumerate([tree.prefix, *tree.suffixes])
        ]
        rows, owners, counts = np.array(segments).T
        token_rows, token_slots = self._tag_slots(rows, self._reserve_slots(rows, counts), owners, counts)
        inputs = build_tree_inputs(prefix_trees, self._owners.device)
        return inputs | {"layout": _PrefillLayout(self._layers, token_rows, token_slots, inputs["layout"])}

    def assign_slots(
        self, tree_indices: NDArray[np.int64], owners: NDArray[np.int64], counts: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Reserve `counts` consecutive slots for each unfinished sequence. `tree_indices` is in ascending order.

        Return the placement, of shape 4 x sequences: the row, the lane (the index among that row's unfinished
        sequences), the owner and the first slot. A row of -1 marks padding for the Triton kernels.
        """
        self._drop_finished_rows(np.unique(tree_indices))
        rows = np.searchsorted(self._tree_indices, tree_indices)
        lanes = np.arange(len(rows)) - np.searchsorted(rows, rows)
        slots = self._reserve_slots(rows, counts)
        self._min_query_position = int(self._next_positions[tree_indices, owners].min())
        self._tag_slots(rows, slots, owners, counts)
        return np.stack([rows, lanes, owners, slots])

    def build_kernel_layout(self, placement: torch.Tensor, descriptor: torch.Tensor) -> attention.Layout:
        """Fill `descriptor` with the capacity, and the addresses of the owners, the positions and each layer."""
        from norglm.inference.decode_attention import KernelLayout

        addresses = [tensor.data_ptr() for tensor in (self._owners, self._positions, *self._layers)]
        descriptor.copy_(torch.tensor([self._owners.shape[1], *addresses]))
        return KernelLayout(placement, descriptor, self._buffers[0].dtype, [layer.shape[-1] for layer in self._layers])

    def build_masked_layout(self, placement: torch.Tensor, lane_count: int) -> attention.Layout:
        """Return the equivalent of the Triton kernels in PyTorch operators, for the slots that `placement` has now."""
        rows, lanes, owners, slots = placement
        length = int(self._lengths.max())
        slot_owners = self._owners[rows, :length]
        is_causal = torch.arange(length, device=slots.device) <= slots[:, None]
        is_in_sequence = is_causal & ((slot_owners == _PREFIX_OWNER) | (slot_owners == owners[:, None]))

        @functools.cache
        def get_mask(window: int | None) -> tuple[slice, torch.Tensor]:
            # No token's position exceeds its slot, so the earlier slots are outside every window.
            first_slot = max(self._min_query_position - window + 1, 0) if window else 0
            is_visible = is_in_sequence[:, first_slot:]
            if window:
                distances = self._positions[rows, slots][:, None] - self._positions[rows, first_slot:length]
                is_visible = is_visible & (distances < window)
            # Unused lanes attend to every slot, since a fully masked query gives NaN.
            mask = self._buffers[0].new_zeros(len(self._owners), lane_count, length - first_slot)
            # The mask is additive, since each layer would otherwise convert a boolean one.
            mask[rows, lanes] = torch.where(is_visible, 0.0, -torch.inf).to(mask.dtype)
            return slice(first_slot, length), mask

        return _DecodeLayout(self._layers, rows, lanes, slots, get_mask)

    def _reserve_slots(self, rows: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Reserve `counts` slots in `rows`, growing the cache if necessary. Return each segment's first slot."""
        first_slots = np.empty_like(rows)
        for index, row in enumerate(rows):
            first_slots[index] = self._lengths[row]
            self._lengths[row] += counts[index]
        capacity = self._owners.shape[1]
        if (length := int(self._lengths.max())) > capacity:
            added_slots = min(2 * length, self._max_capacity) - capacity
            self._owners = torch.nn.functional.pad(self._owners, (0, added_slots), value=_NO_OWNER)
            self._positions = torch.nn.functional.pad(self._positions, (0, added_slots))
            for index, buffer in enumerate(self._buffers):
                self._buffers[index] = torch.nn.functional.pad(buffer, (0, 0, 0, added_slots))
        return first_slots

    def _tag_slots(
        self,
        rows: NDArray[np.int64],
        first_slots: NDArray[np.int64],
        owners: NDArray[np.int64],
        counts: NDArray[np.int64],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Record the owner and the positions of each segment's slots. Return the row and the slot of each token."""
        tree_indices = self._tree_indices[rows]
        first_positions = self._next_positions[tree_indices, owners]
        self._next_positions[tree_indices, owners] += counts
        tokens = np.repeat([rows, owners, first_slots, first_positions], counts, axis=1)
        tokens[2:] += batching.concatenate_ranges(0, counts)
        token_rows, token_owners, token_slots, token_positions = torch.from_numpy(tokens).to(self._owners.device)
        self._owners[token_rows, token_slots] = token_owners.int()
        self._positions[token_rows, token_slots] = token_positions.int()
        return token_rows, token_slots

    def _drop_finished_rows(self, unfinished_trees: NDArray[np.int64]) -> None:
        if 3 * len(unfinished_trees) > 2 * len(self._tree_indices):  # It copies the remaining rows, so do it rarely.
            return
        rows = np.searchsorted(self._tree_indices, unfinished_trees)
        device_rows = torch.from_numpy(rows).to(self._owners.device)
        self._tree_indices = unfinished_trees
        self._lengths = self._lengths[rows]
        self._owners = self._owners.index_select(0, device_rows)
        self._positions = self._positions.index_select(0, device_rows)
        for index, buffer in enumerate(self._buffers):
            self._buffers[index] = buffer.index_select(0, device_rows)


def _store_tokens(
    cache: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> None:
    cache[rows, :, :, slots, : key.shape[-1]] = torch.cat([key, value]).permute(2, 1, 0, 3).to(cache.dtype)


class _PrefillLayout(NamedTuple):
    """Stores the keys and values of the prompts, and computes their attention with `tree_layout`."""

    layers: list[torch.Tensor]
    rows: torch.Tensor
    slots: torch.Tensor
    tree_layout: attention.Layout

    def attend(
        self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        _store_tokens(self.layers[layer.layer_idx], self.rows, self.slots, key, value)
        return self.tree_layout.attend(layer, query, key, value, options)


class _DecodeLayout(NamedTuple):
    """Stores one new token of each sequence, which attends to the cache through an explicit mask."""

    layers: list[torch.Tensor]
    rows: torch.Tensor
    lanes: torch.Tensor
    slots: torch.Tensor
    get_mask: Callable[[int | None], tuple[slice, torch.Tensor]]
    """Returns, for a sliding window or None, the range of slots to read and the additive mask over them."""

    def attend(
        self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        slot_range, mask = self.get_mask(options.window)
        row_count, lane_count, _ = mask.shape
        cache = self.layers[layer.layer_idx]
        _store_tokens(cache, self.rows, self.slots, key, value)
        keys, values = cache[:, :, :, slot_range].unbind(2)
        tokens = query[0].transpose(0, 1).to(cache.dtype)
        is_dense = len(tokens) == row_count * lane_count
        if is_dense:
            queries = tokens.unflatten(0, (row_count, lane_count))
        else:
            queries = tokens.new_zeros(row_count, lane_count, *tokens.shape[1:])
            queries[self.rows, self.lanes] = tokens
        output = attention.compute_masked_attention(queries.transpose(1, 2), keys, values, options, mask)
        return (output.flatten(0, 1) if is_dense else output[self.rows, self.lanes])[None].to(query.dtype)
