"""Selects the next tokens from logits, with fixed shapes and no host synchronization."""

from typing import NamedTuple

import torch


class SelectionConfig(NamedTuple):
    temperature: float
    """0 means greedy decoding."""
    top_p: float
    no_repeat_ngram_size: int
    """The size of the n-grams that may not repeat, or 0 to allow all repetitions."""
    eos_token_ids: tuple[int, ...]
    top_k: int = 0
    """The number of most probable tokens to sample from, or 0 for all."""


def select_tokens(
    logits: torch.Tensor,
    uniforms: torch.Tensor,
    history: torch.Tensor,
    positions: torch.Tensor,
    config: SelectionConfig,
) -> torch.Tensor:
    """Sample by the inverse CDF at `uniforms`. `history` holds each sequence's token ids, up to index `positions`."""
    if config.no_repeat_ngram_size:
        logits = _ban_repeated_ngrams(logits, history, positions, config.no_repeat_ngram_size)
    if not config.temperature:
        return logits.argmax(1)
    if 0 < config.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(config.top_k).values[:, -1:], -torch.inf)
    probabilities = (logits.float() / config.temperature).softmax(1)
    if config.top_p >= 1:
        return _invert_cdf(probabilities, uniforms)
    probabilities, token_ids = probabilities.sort(dim=1, descending=True, stable=True)
    probabilities[:, 1:].masked_fill_(probabilities.cumsum(1)[:, :-1] >= config.top_p, 0)
    return token_ids.gather(1, _invert_cdf(probabilities, uniforms)[:, None])[:, 0]


def _invert_cdf(probabilities: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    cdf = probabilities.cumsum_(1)
    return torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)[:, 0].clamp(max=cdf.shape[1] - 1)


def _ban_repeated_ngrams(
    logits: torch.Tensor, history: torch.Tensor, positions: torch.Tensor, size: int
) -> torch.Tensor:
    if history.shape[1] < size:
        return logits
    batch_size, vocab_size = logits.shape
    ngram_count = history.shape[1] - size + 1
    is_match = torch.arange(size - 1, history.shape[1], device=logits.device) <= positions[:, None]
    for offset in range(size - 1):
        suffix_token = history.gather(1, (positions[:, None] + (offset + 2 - size)).clamp(min=0))
        is_match &= history[:, offset : offset + ngram_count] == suffix_token
    # The n-grams that do not match mark an extra column, which keeps the shapes fixed.
    banned_ids = history[:, size - 1 :].masked_fill(~is_match, vocab_size)
    is_banned = is_match.new_zeros(batch_size, vocab_size + 1).scatter_(1, banned_ids, True)
    return logits.masked_fill(is_banned[:, :vocab_size], -torch.inf)
