"""Converts the rows of data files to examples, and keeps track of the rows that are skipped."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from norglm.finetune.examples import Example
from norglm.finetune.splitting import hash_group
from norglm.io.remote_files import DataFile
from norglm.tasks import chat_prompts, conversations, reading
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_template import ChatTemplateError
from norglm.tasks.config import Task
from norglm.tasks.conversations import Conversation, InvalidConversationError
from norglm.tasks.labels import build_label_index, get_class_index
from norglm.tasks.overlap import compute_fingerprint
from norglm.tasks.prompts import TOO_LONG_ADVICE, PromptEncoder
from norglm.tasks.reading import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ENCODING_BATCH_SIZE = 512


class SkippedRow(NamedTuple):
    location: str
    reason: str
    """The short name that the row is counted under."""
    cause: str


class ExampleEncoder(ABC):
    def __init__(self, task: Task) -> None:
        self.row_count = 0
        self.skipped_rows: list[SkippedRow] = []
        self._task = task

    @property
    def skipped_counts(self) -> dict[str, int]:
        """The number of skipped rows for each reason."""
        return dict(Counter(row.reason for row in self.skipped_rows))

    def read_rows(self, files: Iterable[DataFile]) -> Iterator[Any]:
        return read_rows(self._task, files)

    def encode_rows(self, rows: Iterable[Any]) -> Iterator[Example]:
        """Encode the items of `read_rows`."""
        for batch in itertools.batched(rows, _ENCODING_BATCH_SIZE):
            self.row_count += len(batch)
            yield from self._encode_batch(batch)

    def format_notes(self) -> list[str]:
        """Return a sentence for each reason for which rows were skipped."""
        rows_by_reason = defaultdict(list)
        for row in self.skipped_rows:
            rows_by_reason[row.reason].append(row)
        notes = []
        for reason, rows in rows_by_reason.items():
            notes.append(f"Skipped {len(rows):,}, where {rows[0].cause}. The first is {rows[0].location}.")
            if reason == "too_long":
                notes.append(TOO_LONG_ADVICE)
        return notes

    @abstractmethod
    def _encode_batch(self, rows: tuple[Any, ...]) -> Iterator[Example]: ...


class _RowEncoder(ExampleEncoder):
    """Encodes rows with a prompt, and an answer or a label."""

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(task)
        self._prompt_encoder = PromptEncoder(task, tokenizer)
        self._label_index = build_label_index(task)

    def _encode_batch(self, rows: tuple[Row, ...]) -> Iterator[Example]:
        complete_rows = [row for row in rows if self._check_fields(row)]
        answers: list[list[int]] = [[]] * len(complete_rows)
        if self._task.answer:
            answers = self._prompt_encoder.encode_answers([row.target for row in complete_rows])
        prompts = self._prompt_encoder.encode_prompts([row.fields for row in complete_rows], answers)
        for row, prompt, answer in zip(complete_rows, prompts, answers, strict=True):
            if prompt is None:
                cause = f"the answer leaves too few of task.max_tokens={self._task.max_tokens} for the prompt"
                self.skipped_rows.append(SkippedRow(row.source_location, "too_long", cause))
                continue
            yield Example(
                token_ids=np.array(prompt.token_ids + answer, np.int32),
                answer_length=len(answer),
                second_segment_start=prompt.second_segment_start,
                label=get_class_index(row, self._task, self._label_index) if self._task.label else 0,
                group_hashes=hash_group(row.group),
                is_truncated=prompt.is_truncated,
                fingerprint=compute_fingerprint(row.fields),
                source_location=row.source_location,
            )

    def _check_fields(self, row: Row) -> bool:
        """Return whether `row` has every required field, and otherwise record it as skipped."""
        if field_name := reading.find_empty_field(row, self._task):
            advice = f" (task.optional={field_name} allows that)" if field_name in self._task.field_names[1:] else ""
            cause = f"{field_name} is empty{advice}"
            self.skipped_rows.append(SkippedRow(row.source_location, f"empty_{field_name}", cause))
        return not field_name


class _ConversationEncoder(ExampleEncoder):
    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(task)
        self._chat_encoder = ChatEncoder(tokenizer)

    def _encode_batch(self, rows: tuple[tuple[str, Conversation | InvalidConversationError], ...]) -> Iterator[Example]:
        for location, conversation in rows:
            if isinstance(conversation, InvalidConversationError):
                result: Example | SkippedRow = SkippedRow(location, conversation.reason, conversation.cause)
            else:
                result = self._encode_conversation(location, conversation)
            if isinstance(result, SkippedRow):
                self.skipped_rows.append(result)
            else:
                yield result

    def _encode_conversation(self, location: str, conversation: Conversation) -> Example | SkippedRow:
        prompt, reply = conversation.split_last_reply()  # The turns after the last reply affect no target.
        try:
            encoded = self._chat_encoder.encode_conversation(
                Conversation([*prompt.messages, reply], prompt.tools), self._task.max_tokens
            )
        except InvalidConversationError as error:
            return SkippedRow(location, error.reason, error.cause)
        except ChatTemplateError as error:
            raise ChatTemplateError(f"{location}: {error}") from None
        if encoded is None:
            return SkippedRow(
                location, "too_long", f"the last exchange exceeds task.max_tokens={self._task.max_tokens}"
            )
        if not encoded.assistant_spans:
            return SkippedRow(location, "zero_weight", "every assistant turn has weight 0")
        spans = np.array(encoded.assistant_spans, np.int32)
        row = chat_prompts.build_row(location, conversation)
        return Example(
            token_ids=np.array(encoded.token_ids[: spans[-1, 1]], np.int32),
            answer_length=int(np.diff(spans).sum()),
            second_segment_start=0,
            label=0,
            group_hashes=hash_group(row.group),
            is_truncated=encoded.dropped_turn_count > 0,
            fingerprint=compute_fingerprint(row.fields),
            packed_spans=spans.tobytes(),
            source_location=row.source_location,
        )


def create_encoder(task: Task, tokenizer: PreTrainedTokenizerBase) -> ExampleEncoder:
    return _ConversationEncoder(task, tokenizer) if task.is_chat else _RowEncoder(task, tokenizer)


def read_rows(task: Task, files: Iterable[DataFile]) -> Iterator[Any]:
    """Yield each `Row` of `files`, or for the chat task each item of `read_conversations`."""
    for file in files:
        yield from conversations.read_task_conversations(task, file) if task.is_chat else reading.read_rows(task, file)
