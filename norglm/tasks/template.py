"""Splits a prompt template into special tokens and text segments, with the tokens that the tokenizer adds."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from norglm.tasks.config import Task

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

_PAIR_SEPARATOR_PATTERN = r" ?\[SEP\] ?"

type TextSegment = list[tuple[str, str | None]]
"""Pairs of a literal text and the name of the field that follows it, if any."""
type Segment = int | TextSegment
"""The id of a special token, or the text between two special tokens."""


class LiteralTokenId(int):
    """The id of a special token that the template contains, as opposed to one that the tokenizer adds."""


class _AddedTokens(NamedTuple):
    """The special tokens that a tokenizer adds before a text, between the texts of a pair, and after a text."""

    prefix_ids: list[int]
    separator_ids: list[int]
    suffix_ids: list[int]
    has_token_types: bool


def split_template(task: Task, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Segment], int | None]:
    """Return the segments of `task.prompt`, and the index of the segment that starts the second text of a pair.

    The index is None unless the prompt is a pair and the tokenizer gives the second text its own token type.
    """
    prefix_ids, separator_ids, suffix_ids, has_token_types = _detect_added_tokens(tokenizer)
    special_ids = {
        token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
    }
    is_pair = bool(task.label and separator_ids and len(re.findall(_PAIR_SEPARATOR_PATTERN, task.prompt)) == 1)
    patterns = [_PAIR_SEPARATOR_PATTERN] if is_pair else []
    patterns += map(re.escape, sorted(special_ids, key=len, reverse=True))
    delimiter_pattern = "|".join(patterns) or "(?!)"  # (?!) never matches.

    segments: list[Segment] = [[]]
    second_text_index = None
    for literal, field_name in task.template:
        *texts_and_delimiters, remainder = re.split(f"({delimiter_pattern})", literal)
        for text, delimiter in zip(texts_and_delimiters[::2], texts_and_delimiters[1::2], strict=True):
            _append_text(segments, text, None)
            if is_pair and re.fullmatch(_PAIR_SEPARATOR_PATTERN, delimiter):
                segments += separator_ids
                second_text_index = len(segments)
            else:
                segments.append(LiteralTokenId(special_ids[delimiter]))
        _append_text(segments, remainder, field_name)

    if second_text_index:
        second_text_index = sum(segment != [] for segment in segments[:second_text_index])
    segments = [segment for segment in segments if segment != []]
    if segments[: len(prefix_ids)] == prefix_ids:  # The template already starts with them.
        prefix_ids = []
    if not task.label:  # An answer continues the prompt, so the prompt must not be terminated.
        suffix_ids = []
    segments = [*prefix_ids, *segments, *suffix_ids]
    if second_text_index and has_token_types:
        return segments, len(prefix_ids) + second_text_index
    return segments, None


def _append_text(segments: list[Segment], literal: str, field_name: str | None) -> None:
    """Extend the last text segment, or start a new one after a special token."""
    if isinstance(segments[-1], int):
        segments.append([])
    assert isinstance(segments[-1], list)
    if literal or field_name:
        segments[-1].append((literal, field_name))


def _detect_added_tokens(tokenizer: PreTrainedTokenizerBase) -> _AddedTokens:
    pair_encoding = tokenizer("a", "b")
    prefix_ids, suffix_ids = _group_added_token_ids(tokenizer("a"))
    separator_ids = _group_added_token_ids(pair_encoding)[1]
    if tokenizer.sep_token_id not in separator_ids:
        separator_ids = []
    return _AddedTokens(prefix_ids, separator_ids, suffix_ids, any(pair_encoding.get("token_type_ids", [])))


def _group_added_token_ids(encoding: BatchEncoding) -> list[list[int]]:
    """Return the ids of the added tokens before the first text of `encoding`, and then those after each text."""
    groups: list[list[int]] = [[]]
    for token_id, sequence_id in zip(encoding.input_ids, encoding.sequence_ids(), strict=True):
        if sequence_id is None:
            groups[-1].append(token_id)
        elif len(groups) == sequence_id + 1:
            groups.append([])
    return groups
