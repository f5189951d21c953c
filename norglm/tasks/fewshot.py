"""Few-shot prompts: selects each row's examples, and prepends them to the prompt as further fields of its template."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING

import numpy as np

from norglm.errors import UserError
from norglm.tasks.chat_template import wrap_turns
from norglm.tasks.config import Task, escape_braces
from norglm.tasks.prompts import Prompt, PromptEncoder
from norglm.tasks.reading import Row

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedTokenizerBase

# A row may have the input of one candidate, and the group of another.
_SPARE_CANDIDATE_COUNT = 2


def sample_candidates(pool: Sequence[Row], task: Task, count: int, seed: int) -> list[Row]:
    """Return `count` rows of `pool` and some spares, with distinct inputs and, as far as possible, distinct groups."""
    shuffled_rows = (pool[index] for index in np.random.default_rng(seed).permutation(len(pool)))
    distinct_rows = list({_get_input_key(row, task): row for row in shuffled_rows}.values())
    rows_by_group = {row.group: row for row in distinct_rows}
    other_rows = (row for row in distinct_rows if rows_by_group[row.group] is not row)
    return list(itertools.islice(itertools.chain(rows_by_group.values(), other_rows), count + _SPARE_CANDIDATE_COUNT))


def attach_examples(rows: Sequence[Row], candidates: Sequence[Row], task: Task, count: int) -> list[Row]:
    """Give each row the first `count` candidates, so that the prompts share a prefix.

    A row never gets a candidate with its own input, and one of its own group only if no other is left.
    """
    keyed_candidates = [(_get_input_key(candidate, task), candidate) for candidate in candidates]
    rows_with_examples = []
    for row in rows:
        input_key = _get_input_key(row, task)
        examples = [candidate for key, candidate in keyed_candidates if key != input_key]
        if len(examples) < count:
            raise UserError(
                f"{task.key_prefix}num_fewshot is {count}, but only {len(examples)} few-shot examples differ from "
                f"{row.source_location}. Lower it, or set {task.key_prefix}fewshot_data= to more rows."
            )
        examples.sort(key=lambda example: example.group == row.group)
        rows_with_examples.append(dataclasses.replace(row, fewshot_examples=tuple(examples[:count])))
    return rows_with_examples


def merge_fields(row: Row) -> dict[str, str]:
    """Return the fields of `row` and of its few-shot examples, by their names in the result of `build_template`."""
    fields = dict(row.fields)
    for index, example in enumerate(row.fewshot_examples):
        fields |= {_format_field_name(index, name): text for name, text in example.fields.items()}
        fields[_format_field_name(index)] = example.target
    return fields


def build_template(task: Task, count: int, delimiter: str, tokenizer: PreTrainedTokenizerBase | None = None) -> str:
    """Return `task.prompt` after `count` answered copies of it, which are earlier turns with `task.chat_template`."""
    prompts = [_rename_fields(task, index) for index in range(count)]
    answers = [f"{{{_format_field_name(index)}}}" for index in range(count)]
    if tokenizer and task.chat_template:
        return wrap_turns([*itertools.chain(*zip(prompts, answers, strict=True)), task.prompt], tokenizer)
    added_tokens = tokenizer.added_tokens_decoder.values() if tokenizer else ()
    special_tokens = tuple(token.content for token in added_tokens if token.special)
    separator = "" if task.prompt[-1].isspace() or task.prompt.endswith(special_tokens) else " "
    examples = (
        prompt + separator + answer + escape_braces(delimiter) for prompt, answer in zip(prompts, answers, strict=True)
    )
    return "".join(examples) + task.prompt


class FewshotPromptEncoder:
    """The counterpart of `PromptEncoder` for the results of `merge_fields`.

    A prompt that is too long loses complete examples, from the last one, before its own fields are truncated.
    """

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase, count: int, delimiter: str) -> None:
        @functools.cache
        def get_encoder(example_count: int) -> PromptEncoder:
            if not example_count:
                return PromptEncoder(task, tokenizer)
            prompt = build_template(task, example_count, delimiter, tokenizer)
            return PromptEncoder(task.model_copy(update={"prompt": prompt, "chat_template": None}), tokenizer)

        self._count = count
        self._get_encoder = get_encoder
        get_encoder(count)  # A chat template that rejects the turns fails before the model loads.

    def encode_answers(self, texts: Sequence[str]) -> list[list[int]]:
        return self._get_encoder(0).encode_answers(texts)

    def encode_prompts(self, rows: Sequence[Mapping[str, str]], answers: Sequence[Sized] = ()) -> list[Prompt | None]:
        prompts = self._get_encoder(self._count).encode_prompts(rows, answers)
        return [
            prompt if _is_complete(prompt) else self._drop_examples(row, answer)
            for prompt, row, answer in zip(prompts, rows, answers or [()] * len(rows), strict=True)
        ]

    def _drop_examples(self, row: Mapping[str, str], answer: Sized) -> Prompt | None:
        @functools.cache
        def encode_prompt(example_count: int) -> Prompt | None:
            return self._get_encoder(example_count).encode_prompts([row], [answer])[0]

        counts = range(1, self._count)
        max_count = bisect.bisect_left(counts, True, key=lambda count: not _is_complete(encode_prompt(count)))
        prompt = encode_prompt(max_count)
        return prompt._replace(is_truncated=True, dropped_example_count=self._count - max_count) if prompt else None


def _is_complete(prompt: Prompt | None) -> bool:
    return prompt is not None and not prompt.is_truncated


def _get_input_key(row: Row, task: Task) -> tuple[object, ...]:
    """Rows with equal keys are the same question, even if their choices are in another order."""
    return *(row.fields[name] for name in task.field_names), frozenset(row.choices)


def _rename_fields(task: Task, index: int) -> str:
    return "".join(
        escape_braces(literal) + (f"{{{_format_field_name(index, name)}}}" if name else "")
        for literal, name in task.template
    )


def _format_field_name(index: int, name: str = "") -> str:
    """Return the name of a field of the few-shot example at `index`. Without `name`, it is that of its answer."""
    return f"fewshot#{index}#{name}"
