"""Reads a JSON file that is one document: a list of objects, bare or wrapped in an object, or a table by column."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

from norglm.errors import UserError
from norglm.io.readers.record import CODE_FENCE, InvalidRecord, NumberedRecord, Record, read_all_bytes


def is_document_start(prefix: bytes) -> bool:
    """Return whether `prefix` starts a single document. In JSON Lines, the first line closes its object."""
    return (
        re.match(r"\s*(\[|\{\s*[\r\n])", _blank_code_fences(prefix.decode("utf-8-sig", "replace")), re.ASCII)
        is not None
    )


def find_record_lists(record: Record) -> list[list[Record]]:
    """Return the values of `record` that are lists of objects."""
    lists = (value for value in record.values() if isinstance(value, list) and value)
    return [items for items in lists if all(isinstance(item, dict) for item in items)]


def read_records(stream: IO[bytes]) -> Iterator[NumberedRecord]:
    """Yield each record with its one-based index in the list."""
    content = read_all_bytes(stream, "JSON list")
    try:
        document = json.loads(_blank_code_fences(content.decode("utf-8-sig")), strict=False)
    except json.JSONDecodeError as error:
        raise UserError(f"line {error.lineno}: it is not valid JSON ({error.msg}).") from None
    if isinstance(document, dict) and (rows := _convert_table(document)):
        document = rows
    elif isinstance(document, dict):
        record_lists = find_record_lists(document)
        if len(record_lists) > 1:
            raise UserError("line 1: the object contains several lists. Save the one to read in a separate file.")
        document = record_lists[0] if record_lists else [document]
    for record_number, item in enumerate(document, start=1):
        yield record_number, item if isinstance(item, dict) else InvalidRecord("invalid_json", str(item)[:2000])


def expand_single_record(records: Iterator[NumberedRecord]) -> Iterator[NumberedRecord]:
    """Yield `records`, or the rows of the only record if it is a table, as a document on one line is parsed."""
    head = list(itertools.islice(records, 1))
    rows = _convert_table(head[0][1]) if head and isinstance(head[0][1], dict) else []
    if rows:
        head += itertools.islice(records, 1)
    if rows and len(head) == 1:
        yield from enumerate(rows, start=1)
    else:
        yield from itertools.chain(head, records)


def _blank_code_fences(text: str) -> str:
    """Remove the code fences around a document. The line breaks stay, for the line numbers in errors."""
    if not (opening_fence := CODE_FENCE.match(text)):
        return text
    return "\n" * opening_fence[0].count("\n") + text[opening_fence.end() :].rstrip().rstrip("`~")


def _convert_table(document: Record) -> list[Record]:
    """Return the rows of a dict of columns, or of pandas' `columns`, `index` or `split` orientation. Otherwise []."""
    values = list(document.values())
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        names = document["columns"]
        rows = document["data"]
        if isinstance(rows, list) and all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        is_wrapper = len(find_record_lists(document)) == len(values)
        return [] if is_wrapper else [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(map(str.isdecimal, document)):
            return values
        if all(map(str.isdecimal, values[0])):
            return [{name: column[index] for name, column in document.items()} for index in values[0]]
    return []
