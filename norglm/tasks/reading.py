"""Reads a task's rows from data files: resolves the columns and converts each value to text."""

import ast
import io
import itertools
import re
import tokenize
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from norglm.config import input_version
from norglm.errors import UserError
from norglm.io import readers
from norglm.io.readers import InvalidRecord, Record, json_document
from norglm.io.readers.record import ClassIndex, InvalidCell
from norglm.io.remote_files import DataFile
from norglm.tasks import field_paths, legacy_readers
from norglm.tasks.builtin import TASKS
from norglm.tasks.config import Task

MAX_ROWS = 1_000_000
_INVALID_RECORD_MESSAGES = {
    "invalid_json": "it is not a JSON object",
    "not_utf8": "it is not UTF-8",
    "too_large": "it is too large to be an example",
    "extra_cells": "it has more cells than the header. Quote any cell that contains the separator",
}
_GROUP_FIELD = "{group}"  # No prompt field can have this name.


@dataclass(frozen=True)
class Row:
    source_location: str
    """The file and line number, for error messages."""
    fields: dict[str, str]
    target: str
    """The answer or the label."""
    group: str
    """Rows with the same group stay in the same split."""
    alternatives: tuple[str, ...] = ()
    """The answers after the first, if the answer column contains a list."""
    class_names: tuple[str, ...] = ()
    """The names that `target` is an index into, if the label column is a `datasets.ClassLabel`."""
    choices: tuple[str, ...] = ()
    """The texts to select from, in a multiple-choice task."""
    fewshot_examples: tuple["Row", ...] = ()
    """The rows that precede this one in its prompt, each followed by its `target`."""


class MissingColumnError(UserError):
    """A file has no column for `field`. `cause` is the message without the advice on which recipe key to set."""

    def __init__(self, cause: str, field: str, key_prefix: str = "task.") -> None:
        super().__init__(cause, field, key_prefix)
        self.cause = cause
        self.field = field
        self._key_prefix = key_prefix

    def __str__(self) -> str:
        key = "group" if self.field == _GROUP_FIELD else f"columns.{self.field}"
        return f"{self.cause} Rename one, or set {self._key_prefix}{key}=COLUMN."


def read_rows(
    task: Task,
    file: DataFile,
    expand_answers: bool = False,
    extra_fields: Sequence[str] = (),
    reference_field: str = "",
) -> Iterator[Row]:
    """Yield the rows of `file`, with every value as text.

    With `expand_answers`, a list of answers yields one row per answer. `extra_fields` are read in addition to the
    prompt's fields. If `reference_field` contains a list of alternatives, the first is used.
    """
    for location, values in read_task_columns(task, file, extra_fields):
        if reference_field:
            values[reference_field] = get_alternatives(values[reference_field], f"{location}: {reference_field}")[0]
        target_value = values[task.target_field]
        if expand_answers and isinstance(target_value, list):
            for item in target_value:
                answer = convert_to_text(item, f"{location}: {task.target_field}")
                yield build_row(task, location, values | {task.target_field: answer}, extra_fields)
        else:
            yield build_row(task, location, values, extra_fields)


def build_row(task: Task, location: str, values: Mapping[str, Any], extra_fields: Sequence[str] = ()) -> Row:
    """Convert `values`, an item of `read_task_columns`, to text."""
    fields = {name: convert_to_text(values[name], f"{location}: {name}") for name in task.field_names}
    group = convert_to_text(values.get(_GROUP_FIELD), f"{location}: {task.group}") or max(fields.values(), key=len)
    fields |= {name: convert_to_text(values[name], f"{location}: {name}") for name in extra_fields}
    target_value = values[task.target_field]
    description = f"{location}: {task.target_field}"
    target, *alternatives = get_alternatives(target_value, description)
    if alternatives and task.label:
        raise UserError(f"{description} has {len(alternatives) + 1} labels, expected 1.")
    class_names = target_value.class_names if isinstance(target_value, ClassIndex) else ()
    return Row(location, fields, target, group, tuple(alternatives), class_names)


def read_task_columns(
    task: Task, file: DataFile, extra_fields: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's source location and the unconverted values of the task's fields and `extra_fields`."""
    field_names = (*task.field_names, *extra_fields, task.target_field)
    candidates = {name: task.columns.get(name, [name]) for name in field_names}
    if task.group:
        candidates[_GROUP_FIELD] = [task.group]
    optional = list(task.optional)
    if task.group == TASKS.get(task.name or "", {}).get("group"):  # A built-in task's default may be absent.
        optional.append(_GROUP_FIELD)
    return read_columns(file, candidates, optional, task.key_prefix)


def read_columns(
    file: DataFile, candidates: dict[str, list[str]], optional: Collection[str] = (), key_prefix: str = "task."
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's source location and its values by field name.

    `candidates` maps a field name to column paths, of which the first that the file has is read. Raises
    `MissingColumnError` if there is none for a field that is not in `optional`.
    """
    headers = [header for paths in candidates.values() for path in paths for header in (path, path.partition(".")[0])]
    required_columns = [paths for name, paths in candidates.items() if name not in optional]
    paths_by_field: dict[str, str] = {}
    is_nested = False
    for outer_location, outer_record in read_valid_records(file, headers):
        if not paths_by_field:
            is_nested = not all(field_paths.has_column(outer_record, paths) for paths in required_columns)
        nested_columns = required_columns if is_nested else []
        for location, record in field_paths.flatten_record(outer_location, outer_record, nested_columns):
            paths_by_field = paths_by_field or _resolve_columns(candidates, optional, record, file, key_prefix)
            yield location, {name: field_paths.get_value(record, path) for name, path in paths_by_field.items()}


def read_valid_records(file: DataFile, headers: list[str]) -> Iterator[tuple[str, Record]]:
    """Yield each record with its source location, and raise `UserError` at the first invalid one."""
    for location, record in read_located_records(file, headers):
        if isinstance(record, str):
            raise UserError(f"{location}: {record}.")
        yield location, record


def read_located_records(file: DataFile, headers: list[str]) -> Iterator[tuple[str, Record | str]]:
    """Yield each source location with its record, or with the reason why the record is invalid.

    `headers` are the expected column names, which distinguish a table's header from a title above it.
    """
    if readers.detect_format(file) == "text":
        raise UserError(f"{file} is plain text, expected columns. If it is a table, rename it to end in .csv.")
    if input_version.get_rules().uses_legacy_readers:
        records = legacy_readers.read_records(file, headers)
    else:
        records = readers.read_records(file, columns=headers)
    for line_number, record in records:
        location = f"{file}, line {line_number}"
        if isinstance(record, InvalidRecord):
            yield location, _INVALID_RECORD_MESSAGES[record.reason]
            continue
        # A document such as {"data": [...]} on one line is parsed as JSON Lines with a single record.
        is_wrapper = not any(field_paths.has_key(record, header) for header in headers)
        if is_wrapper and len(record_lists := json_document.find_record_lists(record)) == 1:
            for item_number, item in enumerate(record_lists[0], start=1):
                yield f"{location}, item {item_number}", item
        else:
            yield location, record


def convert_to_text(value: Any, description: str, trim: bool = True) -> str:
    """Return `value` as text that does not depend on the file format or the operating system that saved it.

    A list becomes one line per item. `description` identifies the value in error messages.
    """
    if isinstance(value, list):
        return "\n".join(convert_to_text(item, description) for item in value)
    if isinstance(value, dict):
        raise UserError(
            f"{description} is an object with the keys {', '.join(value)}, expected text. "
            "Select a key or a list index after a dot, as in answers.0.text."
        )
    if isinstance(value, InvalidCell):
        raise UserError(f"{description} {value.cause}")
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = str(value)
    if isinstance(value, bytes) or re.search("[\ud800-\udfff]", text):
        raise UserError(f"{description} is not text in UTF-8.")
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    return text.strip() if trim else text


def get_alternatives(value: Any, description: str, trim: bool = True) -> list[str]:
    """Return the distinct non-empty texts of a list, or the text of any other value. The result is never empty."""
    if not isinstance(value, list) or input_version.get_rules().joins_answer_lists:
        return [convert_to_text(value, description, trim)]
    texts = (convert_to_text(item, description, trim) for item in value)
    return list(dict.fromkeys(text for text in texts if text.strip())) or [""]


def parse_list_repr(value: Any) -> list[str] | None:
    """Return the strings of a list that was written to a cell as text, or None if `value` is anything else."""
    if isinstance(value, str) and value.startswith(("['", '["')):
        # Parsed by token, since a NumPy array's repr has no commas, and Python would concatenate its strings.
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            tokens = tokenize.generate_tokens(io.StringIO(value).readline)
            if all(isinstance(item, str) for item in ast.literal_eval(value)):  # Other items would be dropped.
                return [ast.literal_eval(token.string) for token in tokens if token.type == tokenize.STRING]
    return None


def collect_rows[T](rows: Iterable[T], description: object, allow_empty: bool = False) -> list[T]:
    """Return `rows` as a list. Raise as soon as they exceed `MAX_ROWS`, since every process keeps them in memory."""
    collected_rows = list(itertools.islice(rows, MAX_ROWS + 1))
    if len(collected_rows) > MAX_ROWS or not (collected_rows or allow_empty):
        actual_count = "more" if collected_rows else "none"
        raise UserError(f"{description} should have 1 to {MAX_ROWS:,} rows, and has {actual_count}.")
    return collected_rows


def find_empty_field(row: Row, task: Task) -> str | None:
    """Return the name of the first required field that is empty in `row`, or None."""
    required_fields = {name: text for name, text in row.fields.items() if name not in task.optional}
    required_fields[task.target_field] = row.target
    return next((name for name, text in required_fields.items() if not text), None)


def check_columns(task: Task, files: Iterable[DataFile]) -> None:
    """Read the first row of each file, so that a missing column is reported before any slow work."""
    for file in files:
        if next(read_rows(task, file), None) is None:
            raise UserError(f"{file} has no rows below its header.")


def check_skipped_rows(description: str, skipped: Mapping[str, int], row_count: int, advice: str = "") -> None:
    """Reject data of which more than half is unusable. `skipped` has the number of rows for each reason."""
    skipped_count = sum(skipped.values())
    if 2 * skipped_count > row_count and not input_version.get_rules().ignores_skipped_row_limit:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items() if count)
        raise UserError(
            f"{description}: {skipped_count:,} of {row_count:,} rows would be skipped ({reasons}). "
            + (advice or "Check the column names, or remove those rows.")
        )


def build_missing_column_error(
    file: DataFile, record: Record, field_name: str, paths: list[str], key_prefix: str = "task."
) -> MissingColumnError:
    actual_columns = ", ".join(key[:40] for key in list(record)[:30])
    cause = f"{file} has no column {' or '.join(paths)}. It has: {actual_columns}."
    return MissingColumnError(cause, field_name, key_prefix)


def _resolve_columns(
    candidates: dict[str, list[str]], optional: Collection[str], first_record: Record, file: DataFile, key_prefix: str
) -> dict[str, str]:
    """Return for each field the first of its candidate paths that `first_record` has."""
    paths_by_field = {}
    for name, paths in candidates.items():
        matching_path = next((path for path in paths if field_paths.has_column(first_record, [path])), "")
        if not matching_path and name not in optional:
            raise build_missing_column_error(file, first_record, name, paths, key_prefix)
        paths_by_field[name] = matching_path or paths[0]
    return paths_by_field
