"""Gives a model the embeddings of its chat template's tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_template import ChatTemplateError


class ChatTokens(NamedTuple):
    end_of_turn_ids: Sequence[int] = ()
    new_ids: Sequence[int] = ()
    """The tokens of a newly installed template. Their embeddings are initialized when the model is loaded."""
    untrained_ids: Sequence[int] = ()
    """The tokens whose embeddings must be trained under LoRA too."""


def is_chat_model(tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]) -> bool:
    """Return whether the model has a chat template and stops at its end-of-turn token.

    Some base models, such as Qwen's, include the template of their chat variant, but were not trained with it.
    """
    if not (tokenizer.chat_template and tokenizer.is_fast):
        return False
    try:
        end_of_turn_ids = ChatEncoder(tokenizer).end_of_turn_ids
    except ChatTemplateError:  # A template that rejects a plain exchange is for another kind of input.
        return False
    return not end_of_turn_ids or not set(end_of_turn_ids).isdisjoint(eos_token_ids)


def extend_embeddings(model: Any, vocab_size: int) -> None:
    if model.config.vocab_size < vocab_size:
        with torch.random.fork_rng(devices=[]):  # The random rows are overwritten, and must not affect the run.
            model.resize_token_embeddings(vocab_size, mean_resizing=False)


@torch.no_grad()
def initialize_embeddings(model: Any, token_ids: Sequence[int], source_token_id: int) -> None:
    """Copy the input and output embeddings of `source_token_id` to `token_ids`, extending the vocabulary if needed."""
    from peft.utils.integrations import gather_params_ctx  # It takes seconds to import.

    extend_embeddings(model, max(token_ids) + 1)
    for parameter in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        with gather_params_ctx(parameter):  # ZeRO 3 has sharded it.
            parameter[list(token_ids)] = parameter[source_token_id].clone()
