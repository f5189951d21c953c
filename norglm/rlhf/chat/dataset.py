"""Reads the prompts of chat RL, and divides them into disjoint splits."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from norglm.errors import UserError
from norglm.finetune.splitting import SplitPolicy
from norglm.io.readers import Record
from norglm.io.remote_files import DataFile
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.rlhf.splitting import SplitDataset, group_examples, pop_examples, read_split_rows, select_evaluation_splits
from norglm.tasks import chat_prompts, reading
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.conversations import Conversation, InvalidConversationError, format_message, parse_conversation
from norglm.tasks.overlap import compute_fingerprint, hash_text, normalize_text

_MIN_PROMPT_COUNT = 10
_HEADERS = ["prompt", "instruction", "messages", "conversations", "conversation"]


@dataclass(frozen=True)
class ChatPrompt:
    conversation: Conversation
    """The turns that the policy sees, which exclude those that truncation dropped."""
    row: Record
    """The row of the data file. It is empty unless `reward.function` needs it."""
    key: int
    """The value of `compute_prompt_key` before truncation, which duplicates share."""
    group_text: str
    example_fingerprint: int
    prompt_ids: NDArray[np.int32]
    is_truncated: bool

    @property
    def last_user_turn(self) -> str:
        return list_user_turns(self.conversation)[-1]


class PromptSplits(NamedTuple):
    rl: list[ChatPrompt]
    validation: list[ChatPrompt]
    held_out: list[ChatPrompt]


@dataclass(frozen=True)
class PromptDataset(SplitDataset[PromptSplits]):
    notes: list[str]
    """The reasons why rows were skipped, with an example of each."""


class SkippedRows:
    """Counts the skipped rows of a recipe key by reason, and keeps the first of each reason as an example."""

    def __init__(self, recipe_key: str) -> None:
        self.recipe_key = recipe_key
        self.counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def add_row(self, source_location: str, error: InvalidConversationError) -> None:
        self.counts[error.reason] += 1
        self._examples.setdefault(error.reason, f" {source_location}: {error.cause}.")

    def format_notes(self) -> list[str]:
        return [
            f"{self.recipe_key}: skipped {count:,} as {reason}.{self._examples.get(reason, '')}"
            for reason, count in self.counts.items()
        ]

    def check_ratio(self, usable_count: int) -> None:
        """Raise `UserError` if most rows are unusable. Duplicates are not counted."""
        counts = {reason: count for reason, count in self.counts.items() if reason != "copy"}
        examples = "".join(self._examples.values()).strip()
        reading.check_skipped_rows(self.recipe_key, counts, usable_count + sum(counts.values()), examples)


def list_user_turns(conversation: Conversation) -> list[str]:
    return [message["content"] for message in conversation.messages if message["role"] == "user"]


def compute_prompt_key(conversation: Conversation) -> int:
    """Return a hash of `conversation` that ignores whitespace and letter case."""
    turns = [f"{message['role']}: {normalize_text(format_message(message))}" for message in conversation.messages]
    return hash_text(json.dumps([turns, conversation.tools]))


def compute_example_fingerprint(prompt: Conversation) -> int:
    """Return the fingerprint that chat fine-tuning records for `prompt` with any reply."""
    conversation = Conversation([*prompt.messages, {"role": "assistant", "content": ""}], prompt.tools)
    return compute_fingerprint(chat_prompts.build_row("", conversation).fields)


def hash_prompts(prompts: Iterable[ChatPrompt]) -> str:
    """Return a fingerprint of the token ids of `prompts`, in their order."""
    digest = xxhash.xxh3_128()
    for prompt in prompts:
        digest.update(f"{prompt.key} {len(prompt.prompt_ids)} ".encode() + prompt.prompt_ids.tobytes())
    return digest.hexdigest()


def drop_oldest_turns(conversation: Conversation, turn_count: int) -> Conversation:
    """Apply the `dropped_turn_count` of an encoded conversation, which keeps its leading system turns."""
    messages = conversation.messages
    system_count = conversation.find_exchange_starts()[0]
    return Conversation(messages[:system_count] + messages[system_count + turn_count :], conversation.tools)


def _read_records(data_files: Sequence[DataFile], skipped_rows: SkippedRows) -> list[tuple[str, Record]]:
    """Return the valid records of `data_files`, each with its source location."""

    def iterate_records() -> Iterator[tuple[str, Record]]:
        for data_file in data_files:
            for location, record in reading.read_located_records(data_file, _HEADERS):
                if isinstance(record, str):
                    skipped_rows.add_row(location, InvalidConversationError("invalid_record", record))
                else:
                    yield location, record

    return reading.collect_rows(iterate_records(), skipped_rows.recipe_key, allow_empty=True)


def build_dataset(
    recipe: ChatRlhfRecipe, encoder: ChatEncoder, max_prompt_tokens: int, policy: SplitPolicy
) -> PromptDataset:
    """Tokenize, deduplicate and split `recipe.data`. The seed has no effect, so all runs hold out the same."""
    skipped_rows = SkippedRows("data")
    records = read_split_rows(recipe.data, lambda data_files: _read_records(data_files, skipped_rows))

    seen_keys = set[int]()
    groups = {}
    for split in ("test", "validation", "train"):  # The test rows come first, so that they keep a duplicated prompt.
        prompts = []
        for location, record in records[split]:
            try:
                prompt = _encode_prompt(record, encoder, max_prompt_tokens, keeps_row=bool(recipe.reward.function))
            except InvalidConversationError as error:
                skipped_rows.add_row(location, error)
                continue
            if prompt.key in seen_keys:
                skipped_rows.counts["copy"] += 1
            else:
                seen_keys.add(prompt.key)
                prompts.append(prompt)
        groups[split] = group_examples(prompts, policy)
    skipped_rows.check_ratio(len(seen_keys))
    if len(groups["train"]) < _MIN_PROMPT_COUNT:
        message = f"data has {len(groups['train'])} distinct training prompts, and RL needs {_MIN_PROMPT_COUNT}."
        raise UserError(" ".join([message, *skipped_rows.format_notes()]))

    held_out, validation, train_groups = select_evaluation_splits(
        groups["test"], groups["validation"], groups["train"], recipe.split, policy, skipped_rows.counts
    )
    splits = PromptSplits(pop_examples(train_groups, math.inf), validation, held_out)
    return PromptDataset(splits, policy, skipped_rows.counts, skipped_rows.format_notes())


def _encode_prompt(record: dict[str, Any], encoder: ChatEncoder, max_prompt_tokens: int, keeps_row: bool) -> ChatPrompt:
    conversation = parse_conversation(record, requires_reply=False)
    if conversation.messages[-1]["role"] == "assistant":  # The policy generates this reply.
        conversation, _ = conversation.split_last_reply()
    if not list_user_turns(conversation):
        raise InvalidConversationError("no_user_turn", "it has no user turn before its last reply")
    encoded = encoder.encode_prompt(conversation, max_prompt_tokens)
    if encoded is None:
        cause = f"its last exchange has over {max_prompt_tokens:,} tokens, which is max_tokens minus reply_tokens"
        raise InvalidConversationError("too_long", cause)
    return ChatPrompt(
        conversation=drop_oldest_turns(conversation, encoded.dropped_turn_count),
        row=record if keeps_row else {},
        key=compute_prompt_key(conversation),
        group_text=list_user_turns(conversation)[0],
        example_fingerprint=compute_example_fingerprint(conversation),
        prompt_ids=np.array(encoded.token_ids, np.int32),
        is_truncated=encoded.dropped_turn_count > 0,
    )
