"""The values that the readers yield."""

import re
from dataclasses import dataclass
from typing import IO, Any, Literal, Self

from norglm.errors import UserError

Record = dict[str, Any]
TextUnit = Literal["paragraph", "line", "file"]

MAX_RECORD_SIZE = 32_000_000
"""Ten times a very long novel. The unit is bytes in JSON Lines and Parquet, and characters in text and tables."""
CODE_FENCE = re.compile(r"\s*(?:`{3,}|~{3,}) ?\w*\s*")
"""The line above or below a file's contents, if they were copied from a chat or a README."""


@dataclass(frozen=True)
class InvalidRecord:
    """A record that cannot be parsed, in an otherwise readable file."""

    reason: Literal["invalid_json", "not_utf8", "too_large", "extra_cells"]
    excerpt: str = ""
    """The start of the record's text."""


NumberedRecord = tuple[int, Record | InvalidRecord]
"""A record with the number of its first line, or with its one-based index in a format that has no lines."""


class InvalidCell(str):
    """A workbook cell whose text is not what its author meant. It is an error only in a column that is used."""

    cause: str

    @classmethod
    def create(cls, text: str, cause: str) -> Self:
        cell = cls(text)
        cell.cause = cause
        return cell


class ClassIndex(int):
    """A value of a `datasets.ClassLabel` column."""

    class_names: tuple[str, ...]

    @classmethod
    def create(cls, index: int, class_names: tuple[str, ...]) -> Self:
        value = cls(index)
        value.class_names = class_names
        return value


def read_all_bytes(stream: IO[bytes], format_name: str, max_bytes: int = 1_000_000_000) -> bytes:
    """Read a file in a format that cannot be streamed. Reject it if it has over `max_bytes`."""
    content = stream.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise UserError(f"line 1: a {format_name} may have at most {max_bytes:,} bytes. Save it as JSON Lines.")
    return content


def get_field(record: Record, name: str) -> Any:
    """Return the value of the field `name` in any letter case, or None if `record` has no such field."""
    if name in record:
        return record[name]
    return next((value for key, value in record.items() if key.strip().casefold() == name.casefold()), None)
