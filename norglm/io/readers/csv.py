"""Reads CSV and TSV files, detecting the separator, the quoting, and any title rows above the header."""

import csv
import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from norglm.errors import UserError
from norglm.io.readers import record
from norglm.io.readers.record import InvalidRecord, NumberedRecord, Record

_SEPARATORS = "\t;,|"  # The order breaks ties, in favour of the separator that is rarest in prose.
HEAD_LINE_COUNT = 200
"""Number of lines in which the header and the separator are detected."""
_MAX_HEAD_CHARACTERS = 1_000_000

Row = tuple[int, list[str]]
"""A line number and the cells of the row that starts on that line."""


class _SeparatorScore(NamedTuple):
    """How well a separator fits the first lines. Scores are compared field by field."""

    has_requested_column: bool = False
    has_consistent_columns: bool = False
    """The header has several columns, and most rows have as many."""
    is_single_column: bool = False
    matching_row_count: int = 0
    """Number of rows with as many cells as the header."""


def read_records(lines: Iterable[str], columns: Collection[str] | None) -> Iterator[NumberedRecord]:
    """Yield a record per row. Quoting is detected from all `lines` if they are a list, and otherwise from the first."""
    csv.field_size_limit(max(csv.field_size_limit(), record.MAX_RECORD_SIZE))
    # Files joined by `cat` each have a byte order mark.
    remaining_lines = (line.removeprefix("\ufeff") for line in lines)
    head_lines: list[str] = []
    character_count = 0
    for line in itertools.islice(remaining_lines, HEAD_LINE_COUNT):
        head_lines.append(line)
        character_count += len(line)
        if character_count > _MAX_HEAD_CHARACTERS:
            break
    separator, header_offset = _detect_layout(head_lines, columns or ())
    sample_lines = lines if isinstance(lines, list) else head_lines
    is_quoted = _detect_quoting(sample_lines[header_offset:], separator, header_offset)
    if columns is None:
        rows = _parse_rows(itertools.chain(head_lines, remaining_lines), separator, 0, is_quoted)
        yield from map_rows_to_positions(_drop_code_fences(rows, is_fenced=False))
    else:
        table_lines = itertools.chain(head_lines[header_offset:], remaining_lines)
        rows = _parse_rows(table_lines, separator, header_offset, is_quoted)
        is_fenced = any(map(record.CODE_FENCE.fullmatch, head_lines[:header_offset]))
        yield from map_rows_to_header(_drop_code_fences(rows, is_fenced), columns, separator)


def map_rows_to_positions(rows: Iterable[Row]) -> Iterator[tuple[int, Record]]:
    """Yield records whose field names are the column indexes."""
    for line_number, cells in rows:
        yield line_number, {str(index): cell for index, cell in enumerate(cells)}


def map_rows_to_header(rows: Iterator[Row], columns: Collection[str], separator: str) -> Iterator[NumberedRecord]:
    """Yield records whose field names are the cells of the first row."""
    header_line_number, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    used_names = find_matching_columns(header, columns)
    if duplicates := [name for name in used_names if used_names.count(name) > 1]:
        raise UserError(f"line {header_line_number}: two columns are named {duplicates[0]}. Rename one.")
    for line_number, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            yield line_number, InvalidRecord("extra_cells", separator.join(cells))
        elif cells != header:  # Files joined by `cat` repeat the header.
            yield line_number, dict(zip(names, cells, strict=False))


def find_matching_columns(cells: list[str], columns: Collection[str]) -> list[str]:
    """Return the cells that are in `columns`, in any letter case. A name in `columns` may start with `*`, as a glob."""
    expected = {column.casefold() for column in columns}
    patterns = [column for column in expected if column.startswith("*")]
    names = (cell.strip().casefold() for cell in cells)
    return [name for name in names if name in expected or any(fnmatch.fnmatchcase(name, glob) for glob in patterns)]


def count_filled_cells(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header_index(rows: list[Row], columns: Collection[str]) -> int:
    """Return the index of the header. It names one of `columns` and, unlike a title, fills as many cells as a row."""
    matching_indexes = [index for index, (_, cells) in enumerate(rows) if find_matching_columns(cells, columns)]
    median_cell_count = sorted(count_filled_cells(cells) for _, cells in rows)[len(rows) // 2]
    full_indexes = [index for index, (_, cells) in enumerate(rows) if count_filled_cells(cells) >= median_cell_count]
    return ([index for index in matching_indexes if index in full_indexes] or matching_indexes or full_indexes)[0]


def _is_code_fence(row: Row) -> bool:
    _, cells = row
    return bool(record.CODE_FENCE.fullmatch(cells[0])) and count_filled_cells(cells) == 1


def _drop_code_fences(rows: Iterator[Row], is_fenced: bool) -> Iterator[Row]:
    """Drop a fence that is the first or the last row. `is_fenced` is whether an opening fence precedes `rows`."""
    fence_row = None
    for index, row in enumerate(rows):
        if fence_row and is_fenced:
            raise UserError(
                f"line {row[0]}: there is text after the Markdown code fence that closes the table on line "
                f"{fence_row[0]}. Remove the fences, and any text that is not a row."
            )
        if fence_row:  # It closes nothing, so it is data.
            yield fence_row
            fence_row = None
        if not _is_code_fence(row):
            yield row
        elif index == 0:
            is_fenced = True
        else:
            fence_row = row


def _detect_layout(head_lines: list[str], columns: Collection[str]) -> tuple[str, int]:
    """Return the separator and the number of lines above the header."""
    scores = {}
    header_offsets = {}
    for separator in _SEPARATORS:
        scores[separator], header_offsets[separator] = _score_separator(head_lines, columns, separator)
    best_separator = max(scores, key=scores.__getitem__)
    return best_separator, header_offsets[best_separator]


def _score_separator(head_lines: list[str], columns: Collection[str], separator: str) -> tuple[_SeparatorScore, int]:
    """Return the score of `separator`, and the number of lines above the header if it is used."""
    rows: list[Row] = []
    with suppress(UserError):  # The head may end inside a cell.
        rows.extend(itertools.filterfalse(_is_code_fence, _parse_rows(iter(head_lines), separator)))
    if not rows:
        return _SeparatorScore(), 0
    header_index = find_header_index(rows, columns)
    header_line_number, header = rows[header_index]
    matching_row_count = sum(len(cells) == len(header) for _, cells in rows[header_index:])
    score = _SeparatorScore(
        has_requested_column=any(find_matching_columns(cells, columns) for _, cells in rows),
        has_consistent_columns=count_filled_cells(header) > 1 and 2 * matching_row_count > len(rows) - header_index,
        is_single_column=count_filled_cells(header) == 1,
        matching_row_count=matching_row_count,
    )
    return score, header_line_number - 1


def _detect_quoting(lines: list[str], separator: str, line_offset: int) -> bool:
    """Return False for a TSV whose quotes are text. In any other table, reject a stray quote that joins rows."""
    separator_counts = (
        line.count(separator) for line in lines if line.strip() and not record.CODE_FENCE.fullmatch(line)
    )
    header_count = next(separator_counts, 0)
    if not header_count or any(count != header_count for count in separator_counts):
        return True
    # Every line is a complete row if quotes are ignored.
    multiline_rows: list[Row] = []
    try:
        multiline_rows.extend(
            row for row in _parse_rows(iter(lines), separator, line_offset) if "\n" in "".join(row[1])
        )
    except UserError:
        if separator == "\t":
            return False
    for line_number, cells in multiline_rows:
        # In prose, a space follows a comma or a semicolon.
        if any(re.search(rf"\n.*\S{re.escape(separator)}\w", cell) for cell in cells):
            raise _build_quote_error(line_number, "a quoted cell spans other rows")
    return True


def _parse_rows(lines: Iterator[str], separator: str, line_offset: int = 0, is_quoted: bool = True) -> Iterator[Row]:
    """Yield the rows that are not blank. Parsing is strict, or a stray quote would merge the rows after it."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    line_number = line_offset + 1
    try:
        for cells in reader:
            if _has_joined_rows(cells, separator):
                raise csv.Error("a quoted cell spans other rows")
            if any(cell.strip() for cell in cells):
                yield line_number, cells
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise _build_quote_error(line_number, error) from None


def _has_joined_rows(cells: list[str], separator: str) -> bool:
    """Return whether a quoted cell contains other rows of the table."""
    if separator == "\t":  # Many programs write tabs and quote nothing.
        return any("\t" in cell and "\n" in cell for cell in cells)
    lines = separator.join(cells).split("\n")
    if len(lines) < 3 or any(line.count(separator) != len(cells) - 1 for line in lines):
        return False
    # In prose a space follows the separator, except in a decimal number.
    pattern = rf"[^\s\d]{re.escape(separator)}\w|\d{re.escape(separator)}[^\W\d]"
    return all(re.search(pattern, line) for line in lines[1:])


def _build_quote_error(line_number: int, cause: object) -> UserError:
    return UserError(
        f"line {line_number}: the row is truncated or wrongly quoted ({cause}). "
        'A cell that starts with " must end with one, and those inside it must be doubled.'
    )
