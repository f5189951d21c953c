"""Computes the log-probabilities of preference pairs, with one pass over each prompt for both completions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from norglm.dpo.encoding import split_pair
from norglm.finetune.examples import Example
from norglm.models import families
from norglm.models.factory import unwrap_model
from norglm.models.loss import TokenLossHead
from norglm.models.shared_prefix import CompletionGroup, build_completion_batch, compute_log_probs


class PairScorer(nn.Module):
    """Wraps `model` so that the engine calls it, which DeepSpeed's hooks need."""

    def __init__(self, model: Any, chunk_size: int) -> None:
        super().__init__()
        self.model = model
        policy = unwrap_model(model)
        is_fused = families.supports_chunked_loss(policy.config) and type(policy.get_output_embeddings()) is nn.Linear
        self.head = TokenLossHead.from_model(policy, chunk_size) if is_fused else None

    def forward(self, *, pairs: Sequence[Example]) -> torch.Tensor:
        """Return the log-probability of each token in shape (pairs, 2, tokens), with 0 after a completion's end."""
        policy = unwrap_model(self.model)
        groups = [
            CompletionGroup(prompt.tolist(), [chosen.tolist(), rejected.tolist()])
            for prompt, chosen, rejected in map(split_pair, pairs)
        ]
        log_probs = compute_log_probs(policy, build_completion_batch(policy, groups), 1, self.head)
        return log_probs.view(len(pairs), 2, -1)
