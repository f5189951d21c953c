"""Packs sequences with a common prefix into one row, in which the prefix occurs once. It needs norglm's attention."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from norglm.models import attention, batching, varlen_attention

# These bound the size of a tree, which is never split across batches.
_MAX_SUFFIX_COUNT = 64
_MAX_SUFFIX_TOKENS = 2048


class PrefixTree(NamedTuple):
    """Each suffix continues the prefix, and does not attend to the other suffixes."""

    prefix: list[int]
    suffixes: list[list[int]]

    @property
    def token_count(self) -> int:
        return len(self.prefix) + sum(map(len, self.suffixes))


def supports_prefix_sharing(model: Any) -> bool:
    return bool(model.config._attn_implementation == attention.IMPLEMENTATION_NAME)


def build_prefix_trees(
    sequences: Sequence[list[int]], min_shared_ratio: float = 0.5
) -> Iterator[tuple[PrefixTree, list[int]]]:
    """Yield each tree and its indices in `sequences`. A prefix has at least `min_shared_ratio` of each one's tokens.

    The sorted sequences are partitioned by dynamic programming, so that the trees have the fewest tokens in total.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    lengths = [len(sequences[index]) for index in order]
    shared_counts = [count_shared_tokens(sequences[left], sequences[right]) for left, right in pairwise(order)]
    # Entry `stop` describes the best partition of `order[:stop]`: the tokens saved, and its last tree's start and
    # prefix length.
    partitions = [(0, 0, 0)]
    for last, length in enumerate(lengths):
        best_partition = (partitions[last][0], last, length)
        prefix_length = max_length = total_length = length
        for start in reversed(range(max(last + 1 - _MAX_SUFFIX_COUNT, 0), last)):
            prefix_length = min(prefix_length, shared_counts[start])
            max_length = max(max_length, lengths[start])
            total_length += lengths[start]
            suffix_tokens = total_length - (last + 1 - start) * prefix_length
            if prefix_length < min_shared_ratio * max_length or suffix_tokens > _MAX_SUFFIX_TOKENS:
                break
            saved_tokens = partitions[start][0] + (last - start) * prefix_length
            if saved_tokens >= best_partition[0]:
                best_partition = (saved_tokens, start, prefix_length)
        partitions.append(best_partition)

    groups = []
    stop = len(order)
    while stop:
        _, start, prefix_length = partitions[stop]
        members = order[start:stop]
        suffixes = [sequences[index][prefix_length:] for index in members]
        groups.append((PrefixTree(sequences[members[0]][:prefix_length], suffixes), members))
        stop = start
    return reversed(groups)


def count_shared_tokens(first: list[int], second: list[int]) -> int:
    """Return the length of the common prefix, by bisection, since comparing slices takes no loop in Python."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def build_tree_inputs(trees: Sequence[PrefixTree], device: torch.device) -> dict[str, Any]:
    """Return the model's inputs: one row with the tokens of each tree in turn, the prefix before the suffixes."""
    segments = [segment for prefix, suffixes in trees for segment in (prefix, *suffixes)]
    first_positions = [position for prefix, suffixes in trees for position in (0, *[len(prefix)] * len(suffixes))]
    position_ids = batching.concatenate_ranges(first_positions, list(map(len, segments)))
    lengths = [[len(prefix), *map(len, suffixes)] for prefix, suffixes in trees]
    return {
        "input_ids": batching.copy_to_device(batching.concatenate_ids(segments)[None], device),
        "position_ids": batching.copy_to_device(position_ids[None], device),
        "layout": attention.PackedLayout(varlen_attention.build_segments(lengths, device)),
        "use_cache": False,
    }


def locate_suffix_ends(trees: Sequence[PrefixTree], counts: Sequence[int]) -> NDArray[np.int64]:
    """Return the indices in the row of `build_tree_inputs` of the last `counts[i]` tokens of each suffix `i`.

    Where a suffix has fewer tokens than that, the first of them are the last of its prefix.
    """
    ranges: list[tuple[int, int]] = []
    remaining_counts = iter(counts)
    end = 0
    for prefix, suffixes in trees:
        end += len(prefix)
        prefix_end = end
        for suffix in suffixes:
            end += len(suffix)
            count = next(remaining_counts)
            suffix_count = min(count, len(suffix))
            prefix_count = count - suffix_count
            ranges += [(prefix_end - prefix_count, prefix_count), (end - suffix_count, suffix_count)]
    return batching.concatenate_ranges(*np.array(ranges).T)
