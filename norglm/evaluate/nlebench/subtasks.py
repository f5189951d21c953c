"""A subtask is the work behind one predictions file. Each task has one, except NO-Multi-QA-Sum (see multi_qa.py)."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from norglm.config import input_version
from norglm.errors import UserError
from norglm.evaluate.backends.base import ModelBackend, TaskPredictor
from norglm.evaluate.config import EvalTaskConfig
from norglm.evaluate.nlebench.dataset import drop_incomplete_examples, read_fewshot_split, read_test_split
from norglm.io import files
from norglm.tasks import chat_prompts, choices, conversations, fewshot, labels, reading
from norglm.tasks.conversations import Conversation, InvalidConversationError
from norglm.tasks.overlap import compute_fingerprint
from norglm.tasks.reading import Row

# These keys only locate the model and the data, whose contents are fingerprinted instead, or affect only scoring.
_UNHASHED_TASK_KEYS = {"data", "fewshot_data", "file", "split", "model", "adapter", "columns", "source"}


class SubtaskDependency(NamedTuple):
    """An earlier subtask whose predictions are part of this subtask's prompts."""

    subtask: "Subtask"
    build_examples: Callable[[list[str]], list[Row]]
    """Returns the dependent subtask's examples, given the prediction texts of `subtask`."""


@dataclass(frozen=True)
class Subtask:
    name: str
    backend: ModelBackend
    predictor: TaskPredictor
    examples: list[Row]
    """As read from the data, without the fields that `dependency` adds."""
    dependency: SubtaskDependency | None
    data_description: str
    skipped_counts: Counter[str]
    input_fingerprint: str
    """The hash of everything that determines the predictions."""
    example_fingerprints: list[int]
    """The hash of each example's prompt fields, for detecting overlap with the training data."""
    input_version: int


def build_single_subtask(
    name: str, data_key: str, task: EvalTaskConfig, backend: ModelBackend, limit: int | None, seed: int
) -> Subtask:
    """Read the first `limit` examples of `task`. `data_key` is the recipe key of its data, for error messages.

    `seed` selects the few-shot examples.
    """
    if task.is_chat:
        return _build_chat_subtask(name, data_key, task, backend, limit)
    word_fields = labels.get_word_fields(task.label_words, task.key_prefix)
    read_file = functools.partial(reading.read_rows, extra_fields=word_fields)
    if task.choices:
        read_file = functools.partial(choices.read_choice_rows, choice_fields=task.choices)
    all_examples, data_description = read_test_split(data_key, task, read_file)
    examples, skipped_counts = drop_incomplete_examples(all_examples, task)
    if examples:
        reading.check_skipped_rows(f"{data_key}: {task.data}", skipped_counts, len(all_examples))
    fewshot_split = read_fewshot_split(data_key, task, read_file) if task.num_fewshot else None
    fewshot_pool, _ = drop_incomplete_examples(fewshot_split or [], task)

    if backend.saved_task and backend.saved_task.matches_task(task):
        task = backend.saved_task.apply_to_task(task)
    task, rows = _resolve_labels(task, examples + fewshot_pool, all_examples[0].class_names)
    fewshot_pool = rows[len(examples) :] if fewshot_split else rows
    examples = rows[: len(examples)][:limit]
    if not task.num_fewshot:
        return create_subtask(name, task, backend, examples, data_description, skipped_counts)

    candidates = fewshot.sample_candidates(fewshot_pool, task, task.num_fewshot, seed)
    examples = fewshot.attach_examples(examples, candidates, task, task.num_fewshot)
    subtask = create_subtask(name, task, backend, examples, data_description, skipped_counts)
    candidate_values = list(map(_get_hashed_values, candidates))
    return dataclasses.replace(
        subtask, input_fingerprint=files.hash_values(subtask.input_fingerprint, candidate_values)
    )


def _resolve_labels(
    task: EvalTaskConfig, rows: list[Row], class_names: Sequence[str]
) -> tuple[EvalTaskConfig, list[Row]]:
    """Return `task` with its classes, and `rows` with the name of a class or the text of a choice as `target`."""
    if task.choices:
        return task, choices.resolve_correct_choices(rows, task)
    if not task.label:
        return task, rows
    task = labels.infer_labels(task, Counter(row.target for row in rows), class_names)
    label_index = labels.build_label_index(task)
    return task, [
        dataclasses.replace(row, target=task.class_names[labels.get_class_index(row, task, label_index)])
        for row in rows
    ]


def _get_hashed_values(row: Row) -> tuple[object, ...]:
    return row.fields, row.target, row.group, *row.alternatives, *row.choices


def _build_chat_subtask(
    name: str, data_key: str, task: EvalTaskConfig, backend: ModelBackend, limit: int | None
) -> Subtask:
    """Each conversation is one example, whose reference is its last assistant turn."""
    rows, data_description = read_test_split(data_key, task, conversations.read_task_conversations)
    examples = [chat_prompts.build_row(location, row) for location, row in rows if isinstance(row, Conversation)]
    errors = [(location, row) for location, row in rows if isinstance(row, InvalidConversationError)]
    skipped_counts = Counter(error.reason for _, error in errors)
    if errors:
        first_location, first_error = errors[0]
        note = f"The first is {first_location}, where {first_error}."
        reading.check_skipped_rows(f"{data_key}: {task.data}", skipped_counts, len(rows), note)
        data_description += f", without {len(errors):,} malformed conversations. {note.removesuffix('.')}"
    return create_subtask(name, task, backend, examples[:limit], data_description, skipped_counts)


def create_subtask(
    name: str,
    task: EvalTaskConfig,
    backend: ModelBackend,
    examples: list[Row],
    data_description: str,
    skipped_counts: Counter[str],
    dependency: SubtaskDependency | None = None,
) -> Subtask:
    if not examples:
        raise UserError(f"{task.data} has no usable row for {name}: {skipped_counts.total():,} have an empty column.")
    predictor = backend.create_predictor(task, [example.target for example in examples])
    if task.num_fewshot:
        predictor = predictor._replace(method=f"{predictor.method}, {task.num_fewshot}-shot")
    input_fingerprint = files.hash_values(
        backend.fingerprint,
        predictor.method,
        predictor.task.model_dump(exclude=_UNHASHED_TASK_KEYS),
        list(map(_get_hashed_values, examples)),
        dependency.subtask.input_fingerprint if dependency else None,
    )
    prompt_fields = set(task.field_names)
    example_fingerprints = [
        compute_fingerprint({field: text for field, text in example.fields.items() if field in prompt_fields})
        for example in examples
    ]
    return Subtask(
        name=name,
        backend=backend,
        predictor=predictor,
        examples=examples,
        dependency=dependency,
        data_description=data_description,
        skipped_counts=skipped_counts,
        input_fingerprint=input_fingerprint,
        example_fingerprints=example_fingerprints,
        input_version=input_version.get_rules().version,
    )
