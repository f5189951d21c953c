"""Tokenizes preference pairs. A pair is one `Example`, with the ids of its prompt and of both completions in turn."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from norglm.dpo.config import PreferenceColumns
from norglm.dpo.preferences import Preference, read_preferences
from norglm.errors import UserError
from norglm.finetune.encoders import ExampleEncoder, SkippedRow
from norglm.finetune.examples import Example
from norglm.finetune.splitting import hash_group
from norglm.io.remote_files import DataFile
from norglm.tasks import chat_prompts
from norglm.tasks.chat_encoding import ChatEncoder, EncodedConversation
from norglm.tasks.config import Task
from norglm.tasks.conversations import Conversation, InvalidConversationError, Message
from norglm.tasks.overlap import compute_fingerprint
from norglm.tasks.prompts import PromptEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LocatedRow = tuple[str, Preference | InvalidConversationError]


class _EncodedPair(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]
    is_truncated: bool


def split_pair(pair: Example) -> list[NDArray[np.int32]]:
    """Return the token ids of the prompt, the chosen completion and the rejected one."""
    return np.split(pair.token_ids, [len(pair.token_ids) - pair.answer_length, pair.second_segment_start])


def get_completion_lengths(pairs: Sequence[Example]) -> NDArray[np.int64]:
    """Return the lengths of each pair's chosen and rejected completion, in shape (pairs, 2)."""
    lengths = (list(map(len, split_pair(pair)[1:])) for pair in pairs)
    return np.fromiter(lengths, np.dtype((np.int64, 2)), len(pairs))


class PairEncoder(ExampleEncoder):
    """Encodes pairs as conversations if `task` is the chat task, and else with its prompt template.

    Both completions get the same prompt, and are never truncated: that would change the texts that were compared.
    """

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase, columns: PreferenceColumns) -> None:
        super().__init__(task)
        self._columns = columns
        self._encoder = ChatEncoder(tokenizer) if task.is_chat else PromptEncoder(task, tokenizer)

    def read_rows(self, files: Iterable[DataFile]) -> Iterator[_LocatedRow]:
        return (row for file in files for row in read_preferences(file, self._columns))

    def _encode_batch(self, rows: tuple[_LocatedRow, ...]) -> Iterator[Example]:
        for location, preference in rows:
            try:
                if isinstance(preference, InvalidConversationError):
                    raise preference
                yield self._encode_pair(location, preference)
            except InvalidConversationError as error:
                self.skipped_rows.append(SkippedRow(location, error.reason, error.cause))
            except UserError as error:
                raise UserError(f"{location}: {error}") from None

    def _encode_pair(self, location: str, preference: Preference) -> Example:
        if isinstance(self._encoder, ChatEncoder):
            prompt, chosen, rejected, is_truncated = self._encode_messages(self._encoder, preference)
        else:
            prompt, chosen, rejected, is_truncated = self._encode_text(self._encoder, preference)
        if chosen == rejected:
            raise InvalidConversationError("identical", "chosen and rejected have the same tokens")
        # The group and the fingerprint are those of fine-tuning, so that an ancestor's prompts are recognized.
        row = chat_prompts.build_row(
            location, Conversation([*preference.prompt.messages, preference.chosen], preference.prompt.tools)
        )
        return Example(
            token_ids=np.array(prompt + chosen + rejected, np.int32),
            answer_length=len(chosen) + len(rejected),
            second_segment_start=len(prompt) + len(chosen),
            label=0,
            group_hashes=hash_group(row.group),
            is_truncated=is_truncated,
            fingerprint=compute_fingerprint(row.fields if self._task.is_chat else {"prompt": row.group}),
            source_location=location,
        )

    def _encode_text(self, encoder: PromptEncoder, preference: Preference) -> _EncodedPair:
        if not preference.is_text:
            raise UserError("it has messages, a system prompt or tools, which need task.format=chat.")
        chosen, rejected = encoder.encode_answers([preference.chosen["content"], preference.rejected["content"]])
        prompt_text: str = preference.prompt.messages[0]["content"]
        fields = dict.fromkeys(self._task.field_names, prompt_text)
        (prompt,) = encoder.encode_prompts([fields], [max(chosen, rejected, key=len)])
        if prompt is None:
            raise self._build_length_error()
        return _EncodedPair(prompt.token_ids, chosen, rejected, prompt.is_truncated)

    def _encode_messages(self, encoder: ChatEncoder, preference: Preference) -> _EncodedPair:
        history = [
            message | {"weight": 0} if message["role"] == "assistant" else message
            for message in preference.prompt.messages
        ]

        def encode(reply: Message, max_tokens: int | None) -> EncodedConversation:
            encoded = encoder.encode_conversation(replace(preference.prompt, messages=[*history, reply]), max_tokens)
            if encoded is None:
                raise self._build_length_error()
            return encoded

        chosen = encode(preference.chosen, self._task.max_tokens)
        rejected = encode(preference.rejected, self._task.max_tokens)
        while chosen.dropped_turn_count < rejected.dropped_turn_count:
            chosen = encode(preference.chosen, len(chosen.token_ids) - 1)
        while rejected.dropped_turn_count < chosen.dropped_turn_count:
            rejected = encode(preference.rejected, len(rejected.token_ids) - 1)
        chosen_start, chosen_stop = chosen.assistant_spans[-1]
        rejected_start, rejected_stop = rejected.assistant_spans[-1]
        # A completion's first token may merge with the end of the prompt.
        start = min(chosen_start, rejected_start)
        if chosen.token_ids[:start] != rejected.token_ids[:start]:
            raise InvalidConversationError("different_prompts", "the chat template renders the two prompts differently")
        return _EncodedPair(
            chosen.token_ids[:start],
            chosen.token_ids[start:chosen_stop],
            rejected.token_ids[start:rejected_stop],
            chosen.dropped_turn_count > 0,
        )

    def _build_length_error(self) -> InvalidConversationError:
        cause = f"a completion leaves too few of task.max_tokens={self._task.max_tokens} for the prompt"
        return InvalidConversationError("too_long", cause)
