"""Computes the log-likelihoods of continuations, given their contexts."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from norglm.models import attention, batching, families, long_rope, loss, prefix_tree
from norglm.models.architecture import get_loss_chunk_size

ContinuationPair = tuple[list[int], list[int]]
"""The token ids of a context and of its continuation. Neither is empty."""


# Lower than for decoding, where each sequence of a tree also attends over the masked slots of the others.
_MIN_SHARED_RATIO = 0.1


class ContinuationScore(NamedTuple):
    log_likelihood: float
    """The summed log-probability of the continuation's tokens."""
    is_greedy: bool
    """Whether greedy decoding generates the continuation."""


def compute_log_likelihoods(model: Any, pairs: Sequence[ContinuationPair]) -> list[float]:
    """Return the summed log-probability of the continuation tokens of each pair."""
    return [score.log_likelihood for score in score_continuations(model, pairs)]


@torch.no_grad()
def score_continuations(
    model: Any, pairs: Sequence[ContinuationPair], before_forward: Callable[[], object] = lambda: None
) -> list[ContinuationScore]:
    """Return the score of each pair. `before_forward` is called before each forward pass of `model`."""
    output_layer: torch.nn.Module
    if prefix_tree.supports_prefix_sharing(model):
        batches = _iterate_hidden_states(model, pairs)
        # In fp32, since GPT-2's logits are near -100, where bf16 has a resolution of 0.5.
        output_layer = model.get_output_embeddings()
        if any(parameter.dtype != torch.float32 for parameter in output_layer.parameters()):
            output_layer = copy.deepcopy(output_layer).float()
        transform = families.get_logit_transform(model.config)
    else:
        batches = _iterate_logits(model, pairs)
        output_layer = torch.nn.Identity()
        transform = families.LogitTransform()
    chunk_size = loss.get_max_chunk_size(model.config.vocab_size, on_gpu=False)
    scores: dict[int, ContinuationScore] = {}
    while len(scores) < len(pairs):
        before_forward()
        indices, outputs = next(batches)
        continuations = [pairs[index][1] for index in indices]
        targets = batching.copy_to_device(batching.concatenate_ids(continuations), model.device)
        token_scores = []
        for chunk_outputs, chunk_targets in zip(outputs.split(chunk_size), targets.split(chunk_size), strict=True):
            logits = transform.compute_logits(output_layer(chunk_outputs.float()))
            losses = torch.nn.functional.cross_entropy(logits, chunk_targets, reduction="none")
            token_scores.append(torch.stack([losses, (logits.argmax(1) != chunk_targets).float()], 1))
        starts = np.cumsum([0, *map(len, continuations[:-1])])
        totals = np.add.reduceat(torch.cat(token_scores).cpu().double().numpy(), starts)
        for index, (total_loss, mismatch_count) in zip(indices, totals.tolist(), strict=True):
            scores[index] = ContinuationScore(-total_loss, not mismatch_count)
    return [scores[index] for index in range(len(pairs))]


def _iterate_hidden_states(model: Any, pairs: Sequence[ContinuationPair]) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yield each batch's indices into `pairs`, and the hidden states that predict its continuation tokens."""
    # Choices that differ only in their last token, such as A and B, have the same input.
    indices_by_input = defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        indices_by_input[tuple(context + continuation[:-1])].append(index)
    pair_indices = list(indices_by_input.values())
    groups = list(prefix_tree.build_prefix_trees(list(map(list, indices_by_input)), _MIN_SHARED_RATIO))
    max_tokens = batching.get_batch_token_budget(model.device)
    for batch in batching.batch_by_token_budget([tree.token_count for tree, _ in groups], max_tokens):
        trees = [groups[group_index][0] for group_index in batch]
        indices_by_suffix = [pair_indices[member] for group_index in batch for member in groups[group_index][1]]
        lengths_by_suffix = [[len(pairs[index][1]) for index in indices] for indices in indices_by_suffix]
        yield list(itertools.chain(*indices_by_suffix)), _compute_hidden_states(model, trees, lengths_by_suffix)


def _compute_hidden_states(
    model: Any, trees: list[prefix_tree.PrefixTree], lengths_by_suffix: list[list[int]]
) -> torch.Tensor:
    """Return the last `length` hidden states of each suffix, for each of its continuation lengths."""
    max_lengths = list(map(max, lengths_by_suffix))
    lengths = np.concatenate(lengths_by_suffix)
    stops = np.cumsum(max_lengths).repeat(list(map(len, lengths_by_suffix)))
    suffix_ends = prefix_tree.locate_suffix_ends(trees, max_lengths)
    indices = batching.copy_to_device(suffix_ends[batching.concatenate_ranges(stops - lengths, lengths)], model.device)
    hidden_states: torch.Tensor = model.base_model(
        **prefix_tree.build_tree_inputs(trees, model.device)
    ).last_hidden_state
    return hidden_states[0].index_select(0, indices)


def _iterate_logits(model: Any, pairs: Sequence[ContinuationPair]) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yield each batch's indices into `pairs`, and the logits that predict its continuation tokens."""
    lengths = [len(context) + len(continuation) - 1 for context, continuation in pairs]
    # The batches are small, since the model may compute logits for every token in them.
    for indices in batching.batch_by_token_budget(lengths, get_loss_chunk_size(on_gpu=True)):
        yield indices, _compute_logits(model, [pairs[index] for index in indices])


def _compute_logits(model: Any, pairs: list[ContinuationPair]) -> torch.Tensor:
    # The last token predicts nothing, but counts in the length that selects a LongRoPE table.
    stop = -1 if long_rope.get_threshold(model.config) is None else None
    inputs = batching.build_causal_inputs(model, [(context + continuation)[:stop] for context, continuation in pairs])
    length = inputs["input_ids"].shape[1]
    with attention.disable_cudnn_attention():
        logits = model(**inputs, logits_to_keep=length + 1 - min(len(context) for context, _ in pairs)).logits
    offset = length - logits.shape[1] + 1
    return torch.cat(
        [
            sequence_logits[len(context) - offset :][: len(continuation)]
            for sequence_logits, (context, continuation) in zip(logits, pairs, strict=True)
        ]
    )
