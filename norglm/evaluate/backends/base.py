"""The interface of the model under evaluation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from norglm.errors import UserError
from norglm.evaluate.config import EvalTaskConfig
from norglm.tasks import labels
from norglm.tasks.config import SavedTask
from norglm.tasks.reading import Row

Prediction = dict[str, Any]
"""A backend's output for one example. It has at least `prediction`, and `cut`: whether the input was truncated."""


class TaskPredictor(NamedTuple):
    """A backend that is configured for one task."""

    task: EvalTaskConfig
    """The task, with its model-dependent defaults resolved."""
    method: str
    """How predictions are made. It is hashed into fingerprints, so rewording it breaks resuming."""
    predict: Callable[[Sequence[Row]], list[Prediction]]


class ModelBackend(Protocol):
    name: str
    fingerprint: str
    saved_task: SavedTask | None
    """The task on which the model was fine-tuned, if known."""
    chunk_size: int
    """The number of examples that a rank predicts between saves."""

    def create_predictor(self, task: EvalTaskConfig, references: list[str]) -> TaskPredictor:
        """Check that the model supports `task`. The lengths of `references` determine the default token limit."""

    def unload_model(self) -> None:
        """Release the model's memory."""


def check_label_words(task: EvalTaskConfig) -> None:
    if task.label_words and len(task.label_words) != len(task.class_names):
        raise UserError(
            f"{task.key_prefix}label_words should have a word for each of {', '.join(task.class_names)}, "
            f"but has {len(task.label_words)}."
        )


def get_choice_texts(task: EvalTaskConfig, example: Row) -> list[str]:
    """Return the text that a model gives for each of the choices of `example`, or else for each class of `task`."""
    return list(example.choices) or labels.format_words(task.label_words, example) or task.class_names


def get_class_names(task: EvalTaskConfig, example: Row) -> list[str]:
    """Return the value of `prediction` for each item of `get_choice_texts`."""
    return list(example.choices) or task.class_names


def verbalize_fewshot_labels(task: EvalTaskConfig, example: Row) -> Row:
    """Return `example` with each few-shot example's class replaced by the text that a model should give for it."""
    fewshot_examples = tuple(
        dataclasses.replace(row, target=get_choice_texts(task, row)[get_class_names(task, row).index(row.target)])
        for row in example.fewshot_examples
    )
    return dataclasses.replace(example, fewshot_examples=fewshot_examples)


def describe_truncation(is_truncated: bool, dropped_example_count: int = 0) -> Prediction:
    """Return the keys of a prediction that record truncated fields and dropped few-shot examples."""
    return {"cut": True, "dropped_examples": dropped_example_count} if dropped_example_count else {"cut": is_truncated}


def apply_stop_strings(text: str, stop_strings: Sequence[str]) -> str:
    """Return the text before the first stop string. Leading whitespace is removed first, as models often emit it."""
    text = text.lstrip()
    end = min((text.index(stop_string) for stop_string in stop_strings if stop_string in text), default=len(text))
    return text[:end]
