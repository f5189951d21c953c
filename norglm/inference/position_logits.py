"""Computes a language model's logits at one position of each sequence: a mask token, or a causal model's last token."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from norglm.models import attention, batching, factory, prefix_tree


@torch.no_grad()
def compute_position_logits(
    model: Any, sequences: Sequence[list[int]], positions: Sequence[int]
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yield each batch's indices into `sequences` and its logits, of shape (batch, vocabulary).

    The output layer, which is often half of the compute, runs only at `positions`.
    """
    max_tokens = batching.get_batch_token_budget(model.device) // 2
    pad_token_id = max(model.config.pad_token_id or 0, 0)
    for indices in batching.batch_by_token_budget(list(map(len, sequences)), max_tokens):
        batch_positions = [positions[index] for index in indices]
        inputs = batching.pad_batch([sequences[index] for index in indices], pad_token_id, model.device)
        if prefix_tree.supports_prefix_sharing(model):
            del inputs["attention_mask"]  # norglm's attention is causal, so no token attends to the right padding.
        hook = partial(_select_positions, batch_positions)
        with factory.unwrap_model(model).base_model.register_forward_hook(hook), attention.disable_cudnn_attention():
            logits = model(**inputs).logits
        # A few models bypass the hook by calling the submodules of their base model directly.
        logits = logits[:, 0] if logits.shape[1] == 1 else logits[range(len(indices)), batch_positions]
        yield indices, logits.float()


def _select_positions(positions: list[int], module: Any, inputs: Any, output: Any) -> None:
    output.last_hidden_state = output.last_hidden_state[range(len(positions)), positions][:, None]
