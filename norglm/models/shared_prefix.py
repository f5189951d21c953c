"""Log-probabilities and scores of many prompts' completions in one forward pass, which processes each prompt once.

Without norglm's attention, each completion gets its own row. Neither path pads on the left, so no position shifts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from norglm.models import batching, factory, families, loss, packing, prefix_tree
from norglm.models.prefix_tree import PrefixTree


class CompletionGroup(NamedTuple):
    """One prompt and its completions. None of them is empty."""

    prompt: list[int]
    completions: list[list[int]]


class CompletionBatch(NamedTuple):
    inputs: dict[str, Any]
    output_indices: torch.Tensor
    """For each completion token, the index of the input token that predicts it, counted over all rows."""
    targets: torch.Tensor
    """The completion tokens, concatenated."""
    mask: torch.Tensor
    """A mask of shape (completions, maximum completion length) that is false after each completion's end."""
    mask_indices: torch.Tensor
    """The index of each of `targets` in the flattened `mask`."""


def build_completion_batch(model: Any, groups: Sequence[CompletionGroup]) -> CompletionBatch:
    completions = [completion for group in groups for completion in group.completions]
    lengths = list(map(len, completions))
    if prefix_tree.supports_prefix_sharing(model):
        trees = list(map(_build_input_tree, groups))
        inputs = prefix_tree.build_tree_inputs(trees, model.device)
        output_indices = prefix_tree.locate_suffix_ends(trees, lengths)
    else:
        sequences = [group.prompt + completion[:-1] for group in groups for completion in group.completions]
        inputs = batching.build_causal_inputs(model, sequences)
        ends = inputs["input_ids"].shape[1] * np.arange(len(sequences)) + list(map(len, sequences))
        output_indices = batching.concatenate_ranges(ends - lengths, lengths)
    mask = batching.build_length_mask(lengths)
    arrays = (output_indices, batching.concatenate_ids(completions), mask, np.flatnonzero(mask))
    return CompletionBatch(inputs, *(batching.copy_to_device(array, model.device) for array in arrays))


def _build_input_tree(group: CompletionGroup) -> PrefixTree:
    """Return the tokens that predict the completions. Those that all completions start with join the prefix."""
    suffixes = [completion[:-1] for completion in group.completions]
    shared_count = prefix_tree.count_shared_tokens(min(suffixes), max(suffixes))
    return PrefixTree(group.prompt + suffixes[0][:shared_count], [suffix[shared_count:] for suffix in suffixes])


def compute_log_probs(
    model: Any, batch: CompletionBatch, temperature: float, head: loss.TokenLossHead | None = None
) -> torch.Tensor:
    """Return each completion token's log-probability, in the shape of `batch.mask` and 0 where that is false.

    `head` replaces the output layer and `temperature`, for a model that `families.supports_chunked_loss`.
    """

    def select_outputs(outputs: torch.Tensor) -> torch.Tensor:
        return outputs.flatten(0, 1).index_select(0, batch.output_indices)

    def compute_logits(outputs: torch.Tensor) -> torch.Tensor:
        logits = transform.compute_logits(output_layer(outputs).float())
        return logits / temperature if temperature != 1 else logits

    output_layer = model.get_output_embeddings()
    if families.supports_chunked_loss(model.config):
        outputs = select_outputs(factory.unwrap_model(model).base_model(**batch.inputs).last_hidden_state)
        transform = families.get_logit_transform(model.config)
    else:
        # A hook keeps whatever the model does to its logits.
        with output_layer.register_forward_pre_hook(lambda _, arguments: select_outputs(arguments[0]).unsqueeze(0)):
            outputs = model(**batch.inputs).logits.squeeze(0)
        output_layer = torch.nn.Identity()
        transform = families.LogitTransform()
    chunk_size = loss.get_max_chunk_size(model.config.vocab_size, outputs.is_cuda)
    if head is None:
        losses = loss.compute_token_losses(compute_logits, outputs, batch.targets, chunk_size)
    else:
        losses = head(outputs, batch.targets)
    return losses.new_zeros(batch.mask.numel()).index_copy(0, batch.mask_indices, -losses).view_as(batch.mask)


def compute_scores(model: Any, groups: Sequence[CompletionGroup]) -> torch.Tensor:
    """Return the score of each completion of each group, as a transformers classifier with one output computes it."""
    pad_token_id = model.config.pad_token_id
    sequences = [group.prompt + completion for group in groups for completion in group.completions]
    if prefix_tree.supports_prefix_sharing(model):
        trees = [PrefixTree(*group) for group in groups]
        distances_to_end = [
            len(sequence) - packing.find_last_token_index(sequence, pad_token_id) for sequence in sequences
        ]
        indices = prefix_tree.locate_suffix_ends(trees, distances_to_end)[np.cumsum([0, *distances_to_end[:-1]])]
        hidden_states = model.base_model(**prefix_tree.build_tree_inputs(trees, model.device)).last_hidden_state
        scores = model.score(hidden_states.squeeze(0).index_select(0, batching.copy_to_device(indices, model.device)))
    else:
        inputs = batching.pad_batch(sequences, pad_token_id, model.device)
        scores = model(**inputs, use_cache=False).logits
    return cast(torch.Tensor, scores[:, 0].float())
