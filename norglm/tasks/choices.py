"""Multiple choice: reads each row's choices, and resolves its label to the text of the correct one."""

import dataclasses
import json
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from norglm.errors import UserError
from norglm.io.remote_files import DataFile
from norglm.tasks import labels, reading
from norglm.tasks.config import Task
from norglm.tasks.reading import Row


def read_choice_rows(task: Task, file: DataFile, choice_fields: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of `file` with their `choices`, from one column that contains a list or from several columns."""
    for location, values in reading.read_task_columns(task, file, choice_fields):
        cells = [values[name] for name in choice_fields]
        description = f"{location}: {', '.join(choice_fields)}"
        if len(cells) == 1:
            cells = _parse_choice_list(cells[0], description)
        choices = [reading.convert_to_text(cell, description) for cell in cells]
        while choices and not choices[-1]:  # A row may have fewer choices than the table has columns.
            choices.pop()
        yield dataclasses.replace(reading.build_row(task, location, values), choices=tuple(choices))


def resolve_correct_choices(rows: Sequence[Row], task: Task) -> list[Row]:
    """Return `rows` with the text of the correct choice as `target`, and without repeated choices."""
    return [
        dataclasses.replace(row, target=row.choices[index], choices=tuple(dict.fromkeys(row.choices)))
        for row, index in zip(rows, _find_correct_indices(rows, task), strict=True)
    ]


def _parse_choice_list(cell: Any, description: str) -> list[Any]:
    if isinstance(cell, list):
        return cell
    text = reading.convert_to_text(cell, description)
    with suppress(ValueError, RecursionError):
        if isinstance(json_value := json.loads(text), list):
            return json_value
    choices = reading.parse_list_repr(text)
    if text and not choices:
        raise UserError(
            f'{description} is {text[:80]!r}, expected a list such as ["Oslo", "Bergen"]. '
            "For one choice per column, list the columns in choices."
        )
    return choices or []


def _find_correct_indices(rows: Sequence[Row], task: Task) -> list[int]:
    """Interpret the labels by `task.labels`, or else in the one format that is valid for every row."""
    if task.labels:
        label_indices = {f"one of {task.key_prefix}labels": labels.build_label_index(task)}
    elif all(row.target in row.choices for row in rows):
        return [row.choices.index(row.target) for row in rows]
    else:
        indices = range(max(len(row.choices) for row in rows))
        label_indices = {
            "an index from 0": {str(index): index for index in indices},
            "a number from 1": {str(index + 1): index for index in indices},
            "a letter": dict(zip(string.ascii_lowercase, indices, strict=False)),
        }

    indices_by_format = {
        name: [label_index.get(labels.normalize_label(row.target), len(row.choices)) for row in rows]
        for name, label_index in label_indices.items()
    }
    invalid_rows_by_format = {
        name: [row for row, index in zip(rows, correct_indices, strict=True) if index >= len(row.choices)]
        for name, correct_indices in indices_by_format.items()
    }
    valid_formats = [name for name, invalid_rows in invalid_rows_by_format.items() if not invalid_rows]
    if len(valid_formats) == 1:
        return indices_by_format[valid_formats[0]]
    advice = f"list the label of each choice in order, as in {task.key_prefix}labels='[1, 2, 3, 4]'."
    if valid_formats:
        raise UserError(f"The labels in the column {task.label} could be {' or '.join(valid_formats)}: {advice}")
    if not task.labels:
        invalid_rows_by_format["the text of a choice"] = [row for row in rows if row.target not in row.choices]
    name, (row, *_) = min(invalid_rows_by_format.items(), key=lambda item: len(item[1]))
    raise UserError(
        f"{row.source_location}: the label {row.target[:80]!r} selects none of the {len(row.choices)} choices as "
        f"{name}. Correct it, or {advice}"
    )
