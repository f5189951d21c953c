"""Reads and writes the Parquet files in which the steps pass documents to each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from norglm.io import files
from norglm.io.schemas import CorruptFileError


@contextmanager
def open_parquet_writer(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    """Write `path` atomically. The uint64 columns are hashes, so they are not compressed."""
    compression = {column.name: "zstd" if column.type != pa.uint64() else "none" for column in schema}
    with (
        files.write_atomically(path) as temporary_path,
        temporary_path.open("wb") as sink,  # pyarrow would parse a path that contains a colon as a URI.
        pq.ParquetWriter(
            sink,
            schema,
            compression=compression,
            use_dictionary=["source", "lang", "file"],
            write_statistics=["source", "lang"],
            write_page_checksum=True,
        ) as writer,
    ):
        yield writer


@contextmanager
def open_parquet_reader(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with (
            path.open("rb") as source,
            pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            yield file
    except pa.ArrowInvalid as error:
        raise CorruptFileError(f"{path} is corrupt ({error}). Delete it, and run the command again.") from None


def read_row_groups(path: Path, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Yield one batch for each row group, which is a few megabytes."""
    with open_parquet_reader(path) as file:
        for index in range(file.num_row_groups):
            yield from file.read_row_group(index, columns, use_threads=False).combine_chunks().to_batches()


def iterate_language_masks(batch: pa.RecordBatch) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield each language in `batch`, with a mask of its rows."""
    for language in batch["lang"].unique().to_pylist():
        yield language, pc.equal(batch["lang"], language).to_numpy(zero_copy_only=False)
