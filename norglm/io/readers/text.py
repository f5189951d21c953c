"""Splits plain text into documents."""

from collections.abc import Iterator
from functools import partial
from typing import IO

from norglm.errors import UserError
from norglm.io.readers import record
from norglm.io.readers.record import Record, TextUnit


def iterate_bounded_lines(file: IO[str]) -> Iterator[str]:
    """Yield the lines of `file`. A line over `MAX_RECORD_SIZE` is rejected without being read completely."""
    read_line = partial(file.readline, record.MAX_RECORD_SIZE + 1)
    for line_number, line in enumerate(iter(read_line, ""), start=1):
        _check_size(line_number, len(line))
        yield line


def read_records(lines: Iterator[str], unit: TextUnit) -> Iterator[tuple[int, Record]]:
    document_lines: list[str] = []
    first_line_number = 0
    character_count = 0
    for line_number, line in enumerate(lines, start=1):
        is_blank = line.isspace()
        if not document_lines:
            if is_blank:
                continue
            first_line_number = line_number
            character_count = 0
        document_lines.append(line)
        character_count += len(line)
        _check_size(first_line_number, character_count)
        if unit == "line" or (unit == "paragraph" and is_blank):
            yield first_line_number, {"text": "".join(document_lines)}
            document_lines = []
    if document_lines:
        yield first_line_number, {"text": "".join(document_lines)}


def _check_size(line_number: int, character_count: int) -> None:
    if character_count > record.MAX_RECORD_SIZE:
        raise UserError(
            f"line {line_number}: one document is over {record.MAX_RECORD_SIZE:,} characters. "
            "Put each document on a separate line, and for text files set text_unit=line."
        )
