"""Generates completions for many prompts. A shared prefix is prefilled and cached once.

A model's own generation settings, such as top-k, are never used: the completions would then come from another policy
than the one that is trained or evaluated on them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from norglm.inference.decoding import SequenceState, decode_sequences, stack_histories
from norglm.inference.token_selection import SelectionConfig, select_tokens
from norglm.models import attention, batching, factory, long_rope, prefix_tree


class GenerationRequest(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    """The maximum number of tokens in a completion."""
    seed: Sequence[int] = ()
    """The only source of the request's random numbers, so they are the same in any batch and on any rank."""


@dataclass(frozen=True)
class Sampler:
    completion_count: int
    """The number of completions for each request."""
    temperature: float
    """0 means greedy decoding."""
    eos_token_ids: int | Sequence[int]
    """The EOS token id, or several."""
    max_cache_tokens: int
    """The maximum number of tokens in the KV cache."""
    no_repeat_ngram_size: int = 0
    """No n-gram of this size occurs twice, the prompt included."""
    is_complete: Callable[[list[int]], bool] | None = None
    """Another stop condition, which is given each prefix of a completion in turn."""
    top_p: float = 1.0
    top_k: int = 0

    @torch.no_grad()
    def generate_completions(self, model: Any, requests: Sequence[GenerationRequest]) -> list[list[list[int]]]:
        """Return `completion_count` completions for each request. An EOS token that ends a completion is included."""
        eos_token_ids = tuple(self.eos_token_ids) if isinstance(self.eos_token_ids, Sequence) else (self.eos_token_ids,)
        config = SelectionConfig(self.temperature, self.top_p, self.no_repeat_ngram_size, eos_token_ids, self.top_k)
        groups = []
        for request in requests:
            prompt = np.array(request.prompt, np.int64)
            generator = np.random.default_rng(request.seed)
            uniforms = generator.random((request.max_new_tokens, self.completion_count), np.float32)
            groups.append([SequenceState(prompt, column, eos_token_ids, self.is_complete) for column in uniforms.T])
        decode = decode_sequences if prefix_tree.supports_prefix_sharing(model) else _decode_with_transformers
        decode(model, [sequence for group in groups for sequence in group], config, self.max_cache_tokens)
        return [[sequence.completion for sequence in group] for group in groups]


def _decode_with_transformers(
    model: Any, sequences: Sequence[SequenceState], config: SelectionConfig, max_cache_tokens: int
) -> None:
    """Decode with `model.generate`, for the models that norglm's attention does not support."""
    factory.unwrap_model(model).generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
    max_batch_tokens = min(max_cache_tokens, 4 * batching.get_batch_token_budget(model.device))
    # All sequences of a batch take as many steps as the longest, which must not exceed any one's context.
    groups = defaultdict(list)
    for sequence in sequences:
        if max_new_tokens := sequence.remaining_tokens:
            switch_step = long_rope.get_switch_step(model.config, sequence.length, max_new_tokens)
            groups[max_new_tokens, switch_step].append(sequence)
    for (max_new_tokens, _), group in sorted(groups.items()):
        max_lengths = [sequence.length + max_new_tokens for sequence in group]
        for indices in batching.batch_by_token_budget(max_lengths, max_batch_tokens):
            _generate_batch(model, [group[index] for index in indices], config)


def _generate_batch(model: Any, sequences: list[SequenceState], config: SelectionConfig) -> None:
    """Let transformers run the model and manage the cache, but force it to use the tokens of `select_tokens`."""

    def force_tokens(input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        indices = [index for index, sequence in enumerate(sequences) if sequence.remaining_tokens]
        if unfinished := [sequences[index] for index in indices]:
            uniforms = torch.tensor([sequence.uniforms[len(sequence.completion)] for sequence in unfinished])
            positions = input_ids.new_tensor([sequence.length - 1 for sequence in unfinished])
            history = stack_histories(unfinished, input_ids.shape[1]) if config.no_repeat_ngram_size else positions
            token_ids = select_tokens(
                logits[indices], uniforms.to(logits.device), history.to(logits.device), positions, config
            )
            for sequence, token_id in zip(unfinished, token_ids.tolist(), strict=True):
                sequence.append_tokens([token_id])
        forced_ids = input_ids.new_tensor([sequence.last_token_id for sequence in sequences])
        return torch.zeros_like(logits).scatter_(1, forced_ids[:, None], 1)

    def is_finished(input_ids: torch.Tensor, logits: torch.Tensor, **unused: object) -> torch.Tensor:
        return input_ids.new_tensor([not sequence.remaining_tokens for sequence in sequences], dtype=torch.bool)

    with attention.disable_cudnn_attention():
        model.generate(
            **batching.pad_batch([sequence.prompt.tolist() for sequence in sequences], 0, model.device, "left"),
            max_new_tokens=sequences[0].remaining_tokens,
            logits_processor=[force_tokens],
            stopping_criteria=[is_finished],
        )
