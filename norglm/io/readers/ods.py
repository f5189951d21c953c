"""Reads what python-calamine does not report about an .ods workbook: loaded size, merged cells and displayed text."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree import ElementTree

from norglm.errors import UserError
from norglm.io.readers import xlsx
from norglm.io.readers.record import InvalidCell

MAX_CELL_COUNT = 20_000_000
"""Maximum number of non-empty cells. A repeated cell is stored once, but counts for each repetition."""

_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"

CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The zero-based row and column index of the first cell and of the last."""


@dataclass
class SheetDetails:
    texts: dict[tuple[int, int], str] = field(default_factory=dict)
    """Displayed text by row and column index, for the cells where it differs from the value."""
    merged_ranges: list[CellRange] = field(default_factory=list)


def scan_workbook(archive: zipfile.ZipFile) -> dict[str, SheetDetails]:
    """Return the details by sheet name. Reject a workbook that is over a size limit."""
    sheets: dict[str, SheetDetails] = {}
    cell_count = 0
    text_bytes = 0
    for sheet_name, rows, columns, cell in _iterate_cells(archive):
        text = "".join(fragment for paragraph in cell.iterfind("{*}p") for fragment in paragraph.itertext())
        if not text:
            continue
        cell_count += len(rows) * len(columns)
        text_bytes += len(rows) * len(columns) * len(text.encode())
        if cell_count > MAX_CELL_COUNT or text_bytes > xlsx.MAX_TEXT_BYTES:
            raise UserError(
                f"the workbook has over {MAX_CELL_COUNT:,} cells or {xlsx.MAX_TEXT_BYTES:,} bytes of text. "
                "Save it as CSV."
            )
        details = sheets.setdefault(sheet_name, SheetDetails())
        if (displayed_text := _get_displayed_text(cell, text)) is not None:
            details.texts.update(((row, column), displayed_text) for row in rows for column in columns)
        first_cell = (rows[0], columns[0])
        last_cell = (
            rows[0] + _get_count(cell, "rows-spanned") - 1,
            columns[0] + _get_count(cell, "columns-spanned") - 1,
        )
        if last_cell != first_cell:
            details.merged_ranges.append((first_cell, last_cell))
    return sheets


def _get_displayed_text(cell: ElementTree.Element, text: str) -> str | None:
    """Return `text` for a percentage or leading zeros, and an `InvalidCell` for an error, a unit or a currency."""
    if cell.get(f"{_CALC}value-type") == "error":
        return InvalidCell.create(text, f"contains the spreadsheet error {text}. Correct the cell.")
    value_type = cell.get(f"{_OFFICE}value-type")
    if value_type == "percentage" or (value_type == "float" and re.fullmatch(r"0\d+", text)):
        return text
    if value_type in ("float", "currency") and not re.fullmatch(r"[-+\u2212\d\s.,()eE]*", text):
        value = cell.get(f"{_OFFICE}value", text)
        return InvalidCell.create(value, f"is the number {value}, displayed as {text}. Save the sheet as CSV.")
    return None


def _iterate_cells(archive: zipfile.ZipFile) -> Iterator[tuple[str, range, range, ElementTree.Element]]:
    """Yield each cell element with its sheet's name and the row and column indexes that it is repeated over."""
    sheet_name = ""
    rows = range(0)
    with archive.open("content.xml") as stream:
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start" and element.tag == f"{_TABLE}table":
                sheet_name = element.get(f"{_TABLE}name", "")
                rows = range(0)
            elif event == "end" and element.tag == f"{_TABLE}table-row":
                rows = range(rows.stop, rows.stop + _get_count(element, "rows-repeated"))
                columns = range(0)
                for cell in element:
                    columns = range(columns.stop, columns.stop + _get_count(cell, "columns-repeated"))
                    yield sheet_name, rows, columns, cell
                element.clear()


def _get_count(element: ElementTree.Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))
