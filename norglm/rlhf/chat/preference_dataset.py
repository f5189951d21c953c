"""Reads `reward.preferences`, and tokenizes it for the reward model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from norglm.dpo.config import PreferenceColumns
from norglm.dpo.preferences import read_preferences
from norglm.errors import UserError
from norglm.finetune.splitting import SplitPolicy
from norglm.io import files
from norglm.rlhf.chat import dataset
from norglm.rlhf.chat.dataset import ChatPrompt, SkippedRows
from norglm.rlhf.chat.reward_model import encode_replies
from norglm.rlhf.config import MAX_COMPLETIONS_PER_PROMPT, EvaluationSplitConfig
from norglm.rlhf.reward import RewardDataset
from norglm.rlhf.reward_module import PreferenceExample
from norglm.rlhf.splitting import group_examples, pop_examples
from norglm.tasks import reading, sources
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.conversations import Conversation, InvalidConversationError, Message, format_message
from norglm.tasks.overlap import normalize_text

_KEY = "reward.preferences"


class ChatPreferences(NamedTuple):
    dataset: RewardDataset
    train_fingerprints: list[int]
    notes: list[str]


@dataclass
class _ReplyGroup:
    """One prompt, with its distinct replies and the preferences among them."""

    prompt: Conversation
    replies: list[Message] = field(default_factory=list)
    pairs: list[tuple[int, int]] = field(default_factory=list)


class _EncodedGroup(NamedTuple):
    example: PreferenceExample
    group_text: str
    example_fingerprint: int


def load_preferences(
    location: str,
    encoder: ChatEncoder,
    max_tokens: int,
    evaluation_prompts: Sequence[ChatPrompt],
    config: EvaluationSplitConfig,
) -> ChatPreferences:
    """Return the pairs at `location`. Those on `evaluation_prompts` are held out, and more up to `config.held_out`."""
    skipped_rows = SkippedRows(_KEY)
    try:
        groups = _encode_groups(_read_groups(location, encoder, max_tokens, skipped_rows), encoder, max_tokens)
    except reading.MissingColumnError as error:
        raise UserError(f"{_KEY}: {error.cause} Rename one of the columns.") from None
    skipped_rows.check_ratio(sum(len(group.example.pairs) for group in groups))

    evaluation_texts = {normalize_text(prompt.group_text) for prompt in evaluation_prompts}
    held_out = [group for group in groups if normalize_text(group.group_text) in evaluation_texts]
    others = [group for group in groups if normalize_text(group.group_text) not in evaluation_texts]
    other_groups = group_examples(others, SplitPolicy())
    target_count = min(config.held_out * len(groups), config.most_held_out)
    held_out += pop_examples(other_groups, target_count - len(held_out), reserved_groups=1)
    train = pop_examples(other_groups, math.inf)
    if not (train and held_out):
        raise UserError(
            f"{_KEY}: {location} has {len(train)} training prompts and {len(held_out)} held-out prompts, and needs at "
            "least one of each. Add pairs for more prompts."
        )

    examples = [group.example for group in train + held_out]
    contents = [(example.prompt_ids.tolist(), example.completions, example.pairs) for example in examples]
    fingerprint = files.hash_values(contents, len(train))
    reward_dataset = RewardDataset(examples[: len(train)], examples[len(train) :], skipped_rows.counts, fingerprint)
    return ChatPreferences(reward_dataset, [group.example_fingerprint for group in train], skipped_rows.format_notes())


def _read_groups(location: str, encoder: ChatEncoder, max_tokens: int, skipped_rows: SkippedRows) -> list[_ReplyGroup]:
    groups: dict[int, _ReplyGroup] = {}
    data_files, _ = sources.find_data_files(_KEY, location)
    rows = (row for data_file in data_files for row in read_preferences(data_file, PreferenceColumns()))
    for source_location, preference in reading.collect_rows(rows, _KEY):
        if isinstance(preference, InvalidConversationError):
            skipped_rows.add_row(source_location, preference)
            continue
        prompt = preference.prompt
        replies = [preference.chosen, preference.rejected]
        if not encode_replies(encoder, prompt, replies, max_tokens):
            cause = f"its last exchange exceeds max_tokens={max_tokens}"
            skipped_rows.add_row(source_location, InvalidConversationError("too_long", cause))
            continue
        group = groups.setdefault(dataset.compute_prompt_key(prompt), _ReplyGroup(prompt))
        group.replies += [reply for reply in replies if reply not in group.replies]
        group.pairs.append((group.replies.index(replies[0]), group.replies.index(replies[1])))
        if len(group.replies) > MAX_COMPLETIONS_PER_PROMPT:
            raise UserError(f"{source_location}: a prompt may have at most {MAX_COMPLETIONS_PER_PROMPT} replies.")
    return list(groups.values())


def _encode_groups(groups: list[_ReplyGroup], encoder: ChatEncoder, max_tokens: int) -> list[_EncodedGroup]:
    encoded_groups = []
    for group in groups:
        if encoded := encode_replies(encoder, group.prompt, group.replies, max_tokens):
            example = PreferenceExample(
                prompt_ids=np.array(encoded.group.prompt, np.int32),
                completions=encoded.group.completions,
                pairs=group.pairs,
                text_lengths=[len(format_message(reply)) for reply in group.replies],
                is_truncated=encoded.is_truncated,
            )
            fingerprint = dataset.compute_example_fingerprint(group.prompt)
            encoded_groups.append(_EncodedGroup(example, dataset.list_user_turns(group.prompt)[0], fingerprint))
    return encoded_groups
