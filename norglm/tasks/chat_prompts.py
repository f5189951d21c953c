"""Presents conversations as a task with one prompt and one answer: the last assistant turn and what precedes it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING

from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.conversations import Conversation, format_message
from norglm.tasks.prompts import Prompt, PromptEncoder
from norglm.tasks.reading import Row, convert_to_text

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedTokenizerBase

    from norglm.tasks.config import Task

_FIELD_NAME = "messages"
_MIN_TURN_CHARACTERS = 20


def build_row(source_location: str, conversation: Conversation) -> Row:
    """Return the row of `conversation`. Conversations with the same first user turn are in the same group."""
    prompt, reply = conversation.split_last_reply()
    first_question = next(message["content"] for message in conversation.messages if message["role"] == "user")
    fields = {_FIELD_NAME: json.dumps(vars(prompt), ensure_ascii=False)}
    return Row(source_location, fields, convert_to_text(format_message(reply), source_location), first_question)


def parse_prompt(fields: Mapping[str, str]) -> Conversation:
    """Return the conversation that `build_row` stored in `fields`."""
    return Conversation(**json.loads(fields[_FIELD_NAME]))


def shorten_conversation(conversation: Conversation) -> Conversation | None:
    """Drop the oldest exchange, or else a quarter of the longest turn. Return None if nothing is left to remove."""
    messages = conversation.messages
    if len(starts := conversation.find_exchange_starts()) > 1:
        return dataclasses.replace(conversation, messages=messages[: starts[0]] + messages[starts[1] :])
    longest = max(messages, key=lambda message: len(message["content"]))
    if len(longest["content"]) < _MIN_TURN_CHARACTERS:
        return None
    shortened = longest | {"content": longest["content"][: len(longest["content"]) * 3 // 4]}
    messages = [shortened if message is longest else message for message in messages]
    return dataclasses.replace(conversation, messages=messages)


def encode_shortened_prompt(encoder: ChatEncoder, conversation: Conversation, max_length: int) -> Prompt | None:
    """Unlike training, this shortens a turn that is too long, so that every model scores the same examples."""
    remainder: Conversation | None = conversation
    while remainder:
        if encoded := encoder.encode_prompt(remainder, max_length):
            is_truncated = remainder is not conversation or encoded.dropped_turn_count > 0
            return Prompt(encoded.token_ids, is_truncated, len(encoded.token_ids))
        remainder = shorten_conversation(remainder)
    return None


class ChatPromptEncoder:
    """The counterpart of `PromptEncoder` for the rows of `build_row`."""

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
        self._task = task
        self._chat_encoder = ChatEncoder(tokenizer)

    def encode_answers(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids that each of `texts` has as a reply, with the end-of-turn token."""
        answers = []
        for text in texts:
            messages = [{"role": "user", "content": "Hei"}, {"role": "assistant", "content": text}]
            encoded = self._chat_encoder.encode_conversation(Conversation(messages))
            assert encoded
            answers.append(encoded.token_ids[slice(*encoded.assistant_spans[0])])
        return answers

    def encode_prompts(self, rows: Sequence[Mapping[str, str]], answers: Sequence[Sized] = ()) -> list[Prompt | None]:
        """Return each row's prompt, truncated to reserve `task.answer_tokens` or the length of its answer."""
        reserved_lengths = [max(len(answer), self._task.answer_tokens or 0) for answer in answers or [()] * len(rows)]
        return [
            encode_shortened_prompt(
                self._chat_encoder, parse_prompt(fields), (self._task.max_tokens or 0) - reserved_length
            )
            for fields, reserved_length in zip(rows, reserved_lengths, strict=True)
        ]


def create_prompt_encoder(task: Task, tokenizer: PreTrainedTokenizerBase) -> PromptEncoder | ChatPromptEncoder:
    return ChatPromptEncoder(task, tokenizer) if task.is_chat else PromptEncoder(task, tokenizer)
