"""Reads Parquet in batches of a few megabytes."""

import json
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from norglm.errors import UserError
from norglm.io.readers import record
from norglm.io.readers.record import ClassIndex, InvalidRecord, NumberedRecord, Record

_BATCH_BYTES = 4_000_000
_MAX_BATCH_ROWS = 256  # Dictionary encoding makes the stored size understate the size of a row.


def read_records(stream: IO[bytes]) -> Iterator[NumberedRecord]:
    file = pq.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)
    class_labels = _read_class_labels(file.schema_arrow)
    row_number = 0
    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        row_bytes = group.total_byte_size // max(group.num_rows, 1)
        if row_bytes > record.MAX_RECORD_SIZE:
            raise UserError(f"row {row_number + 1}: a document is over {record.MAX_RECORD_SIZE:,} bytes. Split it.")
        batch_size = min(_BATCH_BYTES // (row_bytes + 1) + 1, _MAX_BATCH_ROWS)
        for batch in file.iter_batches(batch_size, [group_index], use_threads=False):
            for row in _iterate_rows(batch, class_labels):
                row_number += 1
                yield row_number, row


def _iterate_rows(
    batch: pa.RecordBatch, class_labels: dict[str, dict[int, ClassIndex]]
) -> Iterator[Record | InvalidRecord]:
    if batch.nbytes <= record.MAX_RECORD_SIZE:
        yield from _convert_batch(batch, class_labels)
        return
    for row_index in range(len(batch)):
        row = batch.slice(row_index, 1)
        if row.nbytes > record.MAX_RECORD_SIZE:
            yield InvalidRecord("too_large")
        else:
            yield from _convert_batch(row, class_labels)


def _read_class_labels(schema: pa.Schema) -> dict[str, dict[int, ClassIndex]]:
    """Return the values of each `ClassLabel` column, from the metadata that the datasets library writes."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: {index: ClassIndex.create(index, class_names) for index in range(len(class_names))}
        for column, feature in (metadata.get("info", {}).get("features") or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and column in schema.names
        if pa.types.is_integer(schema.field(column).type) and (class_names := tuple(feature.get("names") or ()))
    }


def _convert_batch(batch: pa.RecordBatch, class_labels: dict[str, dict[int, ClassIndex]]) -> list[Record]:
    # Python's datetime cannot represent nanoseconds.
    columns = [column.cast(pa.string()) if pa.types.is_temporal(column.type) else column for column in batch.columns]
    records: list[Record] = pa.record_batch(columns, names=batch.schema.names).to_pylist()
    for column, values in class_labels.items():
        for row in records:
            row[column] = None if row[column] == -1 else values.get(row[column], row[column])  # -1 is unlabelled.
    return records
