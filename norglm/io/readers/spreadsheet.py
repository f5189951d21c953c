"""Reads Excel and LibreOffice workbooks, converting each cell to text."""

import io
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from norglm.errors import UserError
from norglm.io.readers import csv, ods, xlsx
from norglm.io.readers.record import InvalidCell, NumberedRecord

MAX_BYTES = 200_000_000  # A workbook is compressed, and takes about twenty times its size in memory.


def read_records(content: bytes, columns: Collection[str] | None) -> Iterator[NumberedRecord]:
    formats: dict[str, xlsx.NumberFormats] = {}
    ods_sheets: dict[str, ods.SheetDetails] | None = None
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            formats = xlsx.scan_workbook(archive)
            ods_sheets = ods.scan_workbook(archive) if "content.xml" in archive.namelist() else None
    with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
        visible_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = {
            name: rows
            for name in visible_names
            if (rows := _read_rows(workbook, name, formats.get(name, {}), ods_sheets))
        }
    if columns is None:
        for rows in sheets.values():
            yield from csv.map_rows_to_positions(rows)
    elif sheets:
        yield from csv.map_rows_to_header(iter(_select_sheet(sheets, columns)), columns, "\t")


def _select_sheet(sheets: dict[str, list[csv.Row]], columns: Collection[str]) -> list[csv.Row]:
    """Return the rows, from the header on, of the only sheet that has `columns`."""
    tables = {
        name: rows[csv.find_header_index(rows[: csv.HEAD_LINE_COUNT], columns) :] for name, rows in sheets.items()
    }
    match_counts = {name: len(csv.find_matching_columns(rows[0][1], columns)) for name, rows in tables.items()}
    max_count = max(match_counts.values())
    candidates = [name for name, count in match_counts.items() if count >= min(max_count, 2)]
    if len(candidates) > 1 and max_count:
        raise UserError(
            f"sheets {' and '.join(candidates)} have the same columns. Save the one to read in a separate file."
        )
    return tables[candidates[0]]


def _read_rows(
    workbook: CalamineWorkbook, name: str, formats: xlsx.NumberFormats, ods_sheets: dict[str, ods.SheetDetails] | None
) -> list[csv.Row]:
    """Return the rows that are not blank."""
    # calamine has no merged ranges for ODS.
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=ods_sheets is None)
    values: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [
        [_format_cell(value, formats.get((row_index, column_index))) for column_index, value in enumerate(row)]
        for row_index, row in enumerate(values)
    ]
    if ods_sheets is None:
        _fill_merged_cells(rows, sheet.merged_cell_ranges)
    elif details := ods_sheets.get(name):
        for (row_index, column_index), text in details.texts.items():
            if row_index < len(rows) and column_index < len(rows[row_index]):
                rows[row_index][column_index] = text
        _fill_merged_cells(rows, details.merged_ranges)
    return [(row_number, cells) for row_number, cells in enumerate(rows, start=1) if csv.count_filled_cells(cells)]


def _fill_merged_cells(rows: list[list[str]], ranges: list[ods.CellRange]) -> None:
    """Copy the value of each merged range from its first cell to the rest. A title, alone in its row, is not copied."""
    for (top, left), (bottom, right) in ranges:
        if top < len(rows) and left < len(rows[top]) and csv.count_filled_cells(rows[top]) > 1:
            for row in rows[top : bottom + 1]:
                row[left : right + 1] = [rows[top][left]] * len(row[left : right + 1])


def _format_cell(value: object, number_format: str | None) -> str:
    if isinstance(value, CellError):
        return InvalidCell.create(value.value, f"contains the spreadsheet error {value.value}. Correct the cell.")
    if isinstance(value, float):
        text = f"{value:.15g}"  # Excel keeps 15 digits, and stores every number as a float.
        if number_format is None:
            return text
        cause = f"is the number {text}, displayed in the format {number_format}. Save the sheet as CSV."
        return xlsx.format_number(value, number_format) or InvalidCell.create(text, cause)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
