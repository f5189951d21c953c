"""Looks up columns in nested records by dotted paths, such as `answers.0.text`."""

from collections.abc import Iterator
from typing import Any

from norglm.errors import UserError
from norglm.io.readers import Record

_MISSING = object()


def get_value(record: Record, path: str) -> Any:
    """Return the value of the column named `path`, or else the nested value at that dotted path, or else None."""
    value = _get_child(record, path)
    if value is _MISSING:
        value = record
        for name in path.split("."):
            value = _get_child(value, name)
    return None if value is _MISSING else value


def has_key(record: Record, key: str) -> bool:
    return _get_child(record, key) is not _MISSING


def has_column(record: Record, paths: list[str]) -> bool:
    """Return whether any of `paths`, or its first component, is a key of `record`."""
    return any(has_key(record, key) for path in paths for key in (path, path.partition(".")[0]))


def flatten_record(
    source_location: str, record: Record, required_columns: list[list[str]]
) -> Iterator[tuple[str, Record]]:
    """Yield a record for each item of the nested list that has the columns which `record` lacks, as in SQuAD.

    Each item of `required_columns` lists the candidate paths of one column. A yielded record inherits the fields of
    the records that enclose it, and is paired with its source location.
    """
    missing_columns = [paths for paths in required_columns if not has_column(record, paths)]
    list_keys = []
    if missing_columns:
        list_keys = [key for key, value in record.items() if _has_nested_column(value, missing_columns)]
    if len(list_keys) > 1:
        raise UserError(
            f"{source_location}: the lists {' and '.join(list_keys)} both have the columns. "
            "Save one of them in a separate file."
        )
    if not list_keys:
        yield source_location, record
        return
    list_key = list_keys[0]
    inherited_fields = {key: value for key, value in record.items() if key != list_key}
    for index, item in enumerate(record[list_key]):
        if not isinstance(item, dict):
            raise UserError(f"{source_location}: {list_key}.{index} is not a JSON object.")
        yield from flatten_record(f"{source_location}, {list_key}.{index}", inherited_fields | item, missing_columns)


def _has_nested_column(value: Any, columns: list[list[str]]) -> bool:
    return isinstance(value, list) and any(
        any(has_column(item, paths) for paths in columns)
        or any(_has_nested_column(child, columns) for child in item.values())
        for item in value
        if isinstance(item, dict)
    )


def _get_child(value: Any, name: str) -> Any:
    """Return a field of an object, or an item of a list. A list also has `lines`, and the fields of its items."""
    if isinstance(value, dict) and name in value:
        return value[name]
    is_index = name.removeprefix("-").isdecimal()
    if isinstance(value, list):
        if is_index:
            return value[int(name)] if -len(value) <= int(name) < len(value) else _MISSING
        if name == "lines" and not any(isinstance(item, dict) for item in value):
            return [value]  # A single alternative, whose items `convert_to_text` joins.
        return [child for item in value if (child := _get_child(item, name)) is not _MISSING]
    if not isinstance(value, dict):
        return value if name == "lines" else _MISSING
    if is_index and value and all(isinstance(child, list) for child in value.values()):
        # The datasets library stores a list of objects as an object of lists.
        return {key: _get_child(child, name) for key, child in value.items()}
    return next((child for key, child in value.items() if key.strip().casefold() == name.casefold()), _MISSING)
