"""Scores summaries with a reward model."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from norglm.errors import UserError
from norglm.models.shared_prefix import CompletionGroup, compute_scores
from norglm.rlhf.context import RlhfContext
from norglm.rlhf.dataset import Article

REWARD_CLASS_NAMES = ["reward"]
"""The labels of a reward model's classification head, which has a single output."""


def compute_rewards(
    context: RlhfContext,
    reward_model: Any,
    articles: Sequence[Article],
    samples: list[list[list[int]]],
    micro_batch_size: int,
) -> list[list[float]]:
    """Return the reward of each summary in `samples`, which has a list of token id lists for each of `articles`."""
    groups = _build_reward_inputs(context, articles, samples)
    return [
        [
            score - context.get_unfinished_penalty(token_ids)
            for score, token_ids in zip(scores, completions, strict=True)
        ]
        for scores, completions in zip(score_groups(reward_model, groups, micro_batch_size), samples, strict=True)
    ]


@torch.no_grad()
def score_groups(reward_model: Any, groups: Sequence[CompletionGroup], micro_batch_size: int) -> list[list[float]]:
    """Return each group's scores, which are copied to the host once."""
    batch_scores = [compute_scores(reward_model, batch) for batch in itertools.batched(groups, micro_batch_size)]
    scores = torch.cat(batch_scores).tolist() if batch_scores else []
    return split_by_lengths(scores, [len(group.completions) for group in groups])


def encode_summaries(context: RlhfContext, summaries_by_article: Sequence[Sequence[str]]) -> list[list[list[int]]]:
    encodings = context.prompt_encoder.encode_answers(list(itertools.chain.from_iterable(summaries_by_article)))
    return split_by_lengths(encodings, list(map(len, summaries_by_article)))


def _build_reward_inputs(
    context: RlhfContext, articles: Sequence[Article], samples: list[list[list[int]]]
) -> list[CompletionGroup]:
    """Decode and tokenize the summaries again, as in training, so that another tokenization of a text gains nothing."""
    answer_tokens = context.task.answer_tokens or 0
    texts = [list(map(context.decode_summary, completions)) for completions in samples]
    groups = []
    for article, completions, encodings in zip(articles, samples, encode_summaries(context, texts), strict=True):
        # Invalid UTF-8 takes more tokens the second time. With more than `max_length`, the article would not fit.
        max_length = max(answer_tokens, *map(len, completions), (context.task.max_tokens or 0) // 2)
        # Truncation keeps the final EOS token.
        truncated = [token_ids[:-1][: max_length - 1] + token_ids[-1:] for token_ids in encodings]
        groups.append(CompletionGroup(article.prompt_ids.tolist(), truncated))

    # `prompt_ids` is short enough for a summary of `answer_tokens`. A longer summary needs a shorter prompt.
    longest_completions = [max(group.completions, key=len) for group in groups]
    overlong_indices = [index for index, token_ids in enumerate(longest_completions) if len(token_ids) > answer_tokens]
    prompts = context.prompt_encoder.encode_prompts(
        [articles[index].row.fields for index in overlong_indices],
        [longest_completions[index] for index in overlong_indices],
    )
    for index, prompt in zip(overlong_indices, prompts, strict=True):
        if prompt is None:
            raise UserError(
                f"A summary of {len(longest_completions[index])} tokens leaves too few of task.max_tokens="
                f"{context.task.max_tokens} for its article. Lower task.answer_tokens."
            )
        groups[index] = CompletionGroup(prompt.token_ids, groups[index].completions)
    return groups


def split_by_lengths[T](items: list[T], lengths: Sequence[int]) -> list[list[T]]:
    offsets = itertools.accumulate(lengths, initial=0)
    return [items[start:stop] for start, stop in itertools.pairwise(offsets)]
