"""Reads data as release 0.1.0 did, for the runs that it started. Any change here would alter their samples."""

import io
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from norglm.io import readers
from norglm.io.readers import InvalidRecord, Record, csv
from norglm.io.remote_files import DataFile


def classify_path(relative_path: str, patterns: Mapping[str, str]) -> str:
    """Return the first split whose pattern occurs anywhere in `relative_path`, or ""."""
    return next((split for split, pattern in patterns.items() if re.search(pattern, relative_path.casefold())), "")


def is_alpaca_copy(files: list[DataFile]) -> bool:
    return {file.name.stem.casefold().replace("_", "-") for file in files} == {"norwegian-alpaca"}


def read_records(file: DataFile, columns: Collection[str]) -> Iterator[tuple[int, Record | InvalidRecord]]:
    """Read like `readers.read_records`, but return the stored values of workbook cells and `ClassLabel` columns."""
    records = readers.read_records(file, columns=columns)
    first_record = next(records, None)  # Rejects a file that is corrupt or over a size limit.
    if first_record is None:
        return
    is_compressed = readers.strip_compression_suffix(file.name) != file.name
    if readers.detect_format(file) == "spreadsheet" and not is_compressed:
        records.close()
        yield from _read_workbook(file, columns)
        return
    is_parquet = readers.detect_format(file) == "parquet" and not is_compressed
    integer_columns = _read_integer_columns(file) if is_parquet else {}
    for row_number, record in itertools.chain([first_record], records):
        stored_values = {name: values[row_number - 1] for name, values in integer_columns.items()}
        yield row_number, record if isinstance(record, InvalidRecord) else record | stored_values


def _read_integer_columns(file: DataFile) -> dict[str, list[Any]]:
    with file.open() as stream:
        parquet_file = pq.ParquetFile(stream)
        names = [field.name for field in parquet_file.schema_arrow if pa.types.is_integer(field.type)]
        return dict(parquet_file.read(names).to_pydict())


def _read_workbook(file: DataFile, columns: Collection[str]) -> Iterator[tuple[int, Record | InvalidRecord]]:
    """Read the visible sheet whose header matches the largest number of `columns`."""
    tables = []
    with file.open() as stream, CalamineWorkbook.from_filelike(io.BytesIO(stream.read())) as workbook:
        for name in (sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible):
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            values: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            numbered_rows = enumerate((list(map(_format_stored_value, row)) for row in values), start=1)
            filled_rows = [(row_number, cells) for row_number, cells in numbered_rows if csv.count_filled_cells(cells)]
            if filled_rows:
                tables.append(filled_rows[csv.find_header_index(filled_rows[: csv.HEAD_LINE_COUNT], columns) :])
    best_table = max(tables, key=lambda table: len(csv.find_matching_columns(table[0][1], columns)))
    return csv.map_rows_to_header(iter(best_table), columns, "\t")


def _format_stored_value(value: object) -> str:
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.15g}" if isinstance(value, float) else str(value)
