"""Encodes a task's prompts and answers. Every stage uses this module, so token ids cannot differ between stages."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Encoding

from norglm.config import input_version
from norglm.errors import UserError
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_template import wrap_prompt
from norglm.tasks.config import Task
from norglm.tasks.control_tokens import copy_text_tokenizer
from norglm.tasks.template import LiteralTokenId, TextSegment, split_template

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedTokenizerBase

TOO_LONG_ADVICE = "Raise task.max_tokens, or if it is the model's context length, use a model with a longer context."
# Truncated fields must keep `max_tokens` divided by this, or the answer has too little context.
_MIN_FIELD_TOKENS_DIVISOR = 8
_ANSWER_SAMPLE_SIZE = 2000
# Text beyond `max_tokens` times this many characters is dropped before tokenization.
_MAX_CHARACTERS_PER_TOKEN = 64


class Prompt(NamedTuple):
    token_ids: list[int]
    is_truncated: bool
    second_segment_start: int
    """The position of the first token with token type 1, as in BERT. The prompt's length if there is none."""
    dropped_example_count: int = 0
    """The number of few-shot examples that did not fit."""


class _EncodedSegment(NamedTuple):
    """The encoding of a text between the sentinels `prefix` and `suffix`. Either may be empty."""

    encoding: Encoding
    prefix: str
    suffix: str

    def strip_sentinels[T](self, values: list[T]) -> list[T]:
        return values[bool(self.prefix) : len(values) - bool(self.suffix)]

    def get_token_ids(self) -> list[int]:
        return self.strip_sentinels(self.encoding.ids)

    def get_end_offsets(self) -> list[int]:
        return self.strip_sentinels([end - len(self.prefix) for _, end in self.encoding.offsets])


@dataclass
class _FieldSpan:
    """The range of tokens that one field occupies in one segment of a prompt."""

    segment_index: int
    start: int
    stop: int


class PromptEncoder:
    """Tokenizes and truncates the prompts and answers of `task`.

    Special tokens are recognized in the prompt template. In the data they are encoded as plain text.
    """

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast or task.max_tokens is None:
            raise UserError(f"model: {tokenizer.name_or_path} needs a tokenizer.json.")
        if task.answer and tokenizer.eos_token_id is None:
            raise UserError(f"model: the tokenizer of {tokenizer.name_or_path} has no EOS token to end an answer with.")
        self._max_tokens = task.max_tokens
        self._max_characters = _MAX_CHARACTERS_PER_TOKEN * task.max_tokens
        self._eos_token_id = tokenizer.eos_token_id
        if task.chat_template:
            task = task.model_copy(update={"prompt": wrap_prompt(task.prompt, tokenizer)})
            self._eos_token_id = next(iter(ChatEncoder(tokenizer).end_of_turn_ids), tokenizer.eos_token_id)
        self._task = task
        self._text_tokenizer = copy_text_tokenizer(tokenizer)
        self._segments, self._second_text_index = split_template(task, tokenizer)
        # A special token affects the text beside it: it may strip whitespace, and SentencePiece adds no space after it.
        # So text is encoded next to sentinels that have those tokens' flags, and that no user's text contains.
        self._sentinels: dict[int, str] = {}
        for index, segment in enumerate(self._segments):
            if isinstance(segment, LiteralTokenId) and not input_version.get_rules().ignores_adjacent_special_tokens:
                token = tokenizer.added_tokens_decoder[segment]
                sentinel = f"<{uuid.uuid4().hex}>"
                self._text_tokenizer.add_tokens(
                    [AddedToken(sentinel, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)]
                )
                self._sentinels[index] = sentinel

    def encode_answers(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids that each of `texts` has as a continuation of the prompt, followed by the EOS token."""
        # Encoding an answer after the end of the prompt keeps the tokenizer from adding a leading space of its own.
        prompt_end, separator = self._get_answer_context()
        prompt_end_ids = self._encode_texts([prompt_end])[0].ids
        texts = [text[: self._max_characters] for text in texts]
        encodings = self._encode_texts([prompt_end + separator + text for text in texts])
        answers = []
        for text, encoding in zip(texts, encodings, strict=True):
            token_ids = encoding.ids
            if token_ids[: len(prompt_end_ids)] == prompt_end_ids:
                token_ids = token_ids[len(prompt_end_ids) :]
            else:  # The tokenizer merged the end of the prompt with the start of the answer.
                token_ids = self._encode_texts([text])[0].ids
            answers.append([*token_ids, self._eos_token_id])
        return answers

    def encode_prompts(self, rows: Sequence[Mapping[str, str]], answers: Sequence[Sized] = ()) -> list[Prompt | None]:
        """Return each row's prompt, or None if truncation would leave too little of its fields.

        Truncation reserves `task.answer_tokens`, or the length of the row's item in `answers` if that is greater.
        If it reserved each answer's exact length, a model could learn to stop by counting positions.
        """
        reserved_lengths = [max(len(answer), self._task.answer_tokens or 0) for answer in answers or [()] * len(rows)]
        character_range = slice(self._max_characters) if self._task.cut == "end" else slice(-self._max_characters, None)
        rows = [{name: text[character_range] for name, text in row.items()} for row in rows]
        batches_by_segment = {
            index: self._encode_segment(index, segment, rows)
            for index, segment in enumerate(self._segments)
            if not isinstance(segment, int)
        }
        prompts = []
        for row_index, (row, reserved_length) in enumerate(zip(rows, reserved_lengths, strict=True)):
            encoded_segments = {index: batch[row_index] for index, batch in batches_by_segment.items()}
            prompts.append(self._assemble_prompt(row, encoded_segments, self._max_tokens - reserved_length))
        return prompts

    def _get_answer_context(self) -> tuple[str, str]:
        """Return a text that tokenizes like the end of the prompt, and the separator between it and an answer."""
        if isinstance(self._segments[-1], int):
            return self._sentinels.get(len(self._segments) - 1, ""), ""
        literal, field_name = self._task.template[-1]
        last_character = "." if field_name else literal[-1:]
        needs_space = last_character and not last_character.isspace()
        return last_character, " " if needs_space else ""

    def _encode_segment(
        self, index: int, segment: TextSegment, rows: Sequence[Mapping[str, str]]
    ) -> list[_EncodedSegment]:
        prefix = self._sentinels.get(index - 1, "")
        suffix = self._sentinels.get(index + 1, "")
        texts = ("".join(literal + row[name] if name else literal for literal, name in segment) for row in rows)
        encodings = self._encode_texts([prefix + text + suffix for text in texts])
        return [_EncodedSegment(encoding, prefix, suffix) for encoding in encodings]

    def _encode_texts(self, texts: list[str]) -> list[Encoding]:
        encodings: list[Encoding] = self._text_tokenizer.encode_batch(texts, add_special_tokens=False)
        return encodings

    def _assemble_prompt(
        self, row: Mapping[str, str], encoded_segments: dict[int, _EncodedSegment], max_length: int
    ) -> Prompt | None:
        """Concatenate the segments of one prompt, and truncate its fields to fit the prompt in `max_length` tokens."""
        ids_by_segment = [
            [int(segment)] if isinstance(segment, int) else encoded_segments[index].get_token_ids()
            for index, segment in enumerate(self._segments)
        ]
        excess_length = sum(map(len, ids_by_segment)) - max_length
        if excess_length > 0:
            spans = self._find_field_spans(row, encoded_segments)
            lengths = [span.stop - span.start for span in spans]
            if sum(lengths) - excess_length < max(self._max_tokens // _MIN_FIELD_TOKENS_DIVISOR, 1):
                return None
            truncated_lengths = _compute_truncated_lengths(lengths, excess_length)
            # Delete from the last span first, so that the positions of the earlier spans stay valid.
            for span, length in reversed(list(zip(spans, truncated_lengths, strict=True))):
                self._truncate_field(ids_by_segment[span.segment_index], span, length)
        token_ids = [token_id for segment_ids in ids_by_segment for token_id in segment_ids]
        if not token_ids:
            return None
        return Prompt(token_ids, excess_length > 0, sum(map(len, ids_by_segment[: self._second_text_index])))

    def _find_field_spans(
        self, row: Mapping[str, str], encoded_segments: dict[int, _EncodedSegment]
    ) -> list[_FieldSpan]:
        spans = []
        for index, segment in enumerate(self._segments):
            if isinstance(segment, int):
                continue
            end_offsets = encoded_segments[index].get_end_offsets()
            start = 0
            for literal, name in segment:
                start += len(literal)
                stop = start + (len(row[name]) if name else 0)
                if positions := [position for position, offset in enumerate(end_offsets) if start < offset <= stop]:
                    spans.append(_FieldSpan(index, positions[0], positions[-1] + 1))
                start = stop
        return spans

    def _truncate_field(self, token_ids: list[int], span: _FieldSpan, max_length: int) -> None:
        """Delete tokens from `token_ids` in place, so that at most `max_length` of those in `span` remain."""
        if self._task.cut == "end":
            del token_ids[span.start + max_length : span.stop]
        elif max_length < span.stop - span.start:
            del token_ids[span.start : self._find_line_start(token_ids, span.stop - max_length, span.stop)]

    def _find_line_start(self, token_ids: list[int], start: int, stop: int) -> int:
        """Return the first position that follows a newline in the first half of `start:stop`, or else `start`.

        Truncating there removes complete turns of a conversation.
        """
        for position in range(start, (start + stop) // 2 + 1):
            if "\n" in self._text_tokenizer.decode(token_ids[position - 1 : position]):
                return position
        return start


def infer_answer_tokens[T: Task](
    task: T,
    answers: Iterable[str],
    tokenizer: PreTrainedTokenizerBase,
    create_encoder: Callable[..., Any] = PromptEncoder,
) -> T:
    """Return `task` with `answer_tokens` inferred from the first `answers`, unless the recipe sets it."""
    if not task.answer or task.answer_tokens:
        return task
    answer_ids = create_encoder(task, tokenizer).encode_answers(list(itertools.islice(answers, _ANSWER_SAMPLE_SIZE)))
    percentile_length = int(np.percentile(list(map(len, answer_ids)) or [1], 95, method="higher"))
    return task.model_copy(update={"answer_tokens": max(min(percentile_length, (task.max_tokens or 0) // 2), 1)})


def _compute_truncated_lengths(lengths: list[int], excess_length: int) -> list[int]:
    """Reduce the sum of `lengths` by `excess_length`, longest first, so an article is truncated before its question."""
    remaining_tokens = sum(lengths) - excess_length
    truncated_lengths = list(lengths)
    for assigned_count, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        truncated_lengths[index] = min(lengths[index], remaining_tokens // (len(lengths) - assigned_count))
        remaining_tokens -= truncated_lengths[index]
    return truncated_lengths
