"""Reads users' files as a stream of records: JSON, Parquet, CSV, workbooks and text, plain or compressed."""

import io
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Literal, cast

from norglm.errors import UserError
from norglm.io.compression import DECOMPRESSORS
from norglm.io.encoding import decode_text
from norglm.io.readers import csv, json_document, json_lines, parquet, spreadsheet, text
from norglm.io.readers.record import InvalidRecord, NumberedRecord, Record, TextUnit, get_field, read_all_bytes
from norglm.io.remote_files import DataFile, find_files

__all__ = [
    "SUPPORTED_SUFFIXES",
    "InvalidRecord",
    "Record",
    "TextUnit",
    "detect_format",
    "find_single_file",
    "get_field",
    "open_decompressed",
    "read_records",
    "strip_compression_suffix",
]

FileFormat = Literal["json", "parquet", "table", "spreadsheet", "text"]
_BUFFER_BYTES = 1 << 18
MAX_DECODED_BYTES = 100_000_000
"""Maximum size of a file whose encoding is detected. A larger or compressed file is streamed as UTF-8."""

_FORMATS_BY_SUFFIX: dict[str, FileFormat] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "table",
    ".tsv": "table",
    ".xlsx": "spreadsheet",
    ".xls": "spreadsheet",
    ".ods": "spreadsheet",
    ".txt": "text",
    ".text": "text",
}
SUPPORTED_SUFFIXES = f"{', '.join(_FORMATS_BY_SUFFIX)}, plain or as {', '.join(DECOMPRESSORS)}"


def strip_compression_suffix(name: PurePosixPath) -> PurePosixPath:
    return name.with_suffix("") if name.suffix.lower() in DECOMPRESSORS else name


def detect_format(file: DataFile) -> FileFormat | None:
    """Return the format that the name of `file` indicates, or None if it is not supported."""
    uncompressed_name = strip_compression_suffix(file.name)
    if uncompressed_name != file.name and not uncompressed_name.suffix:
        return "json"  # Reddit's dumps have names such as RC_2022-12.zst.
    return _FORMATS_BY_SUFFIX.get(uncompressed_name.suffix.lower())


def find_single_file(location: str) -> DataFile:
    """Return the file at `location`. Reject a directory, and a pattern that does not match exactly one file."""
    matched_files, _ = find_files(location, lambda file: True)
    if len(matched_files) != 1 or Path(location).is_dir():
        raise UserError(f"{location} should be one file: {SUPPORTED_SUFFIXES}.")
    return matched_files[0]


def read_records(
    file: DataFile, text_unit: TextUnit = "paragraph", columns: Collection[str] | None = (), stream_json: bool = False
) -> Generator[NumberedRecord, None, None]:
    """Yield each record of `file` with its number. Blank lines are skipped.

    Args:
        file: The file to read.
        text_unit: What one record of a text file is. Such a record has the single field `text`.
        columns: A table's header is the first row that has one of these names. With None, the table has no header,
            and the cells are named by their index.
        stream_json: Stream a JSON file of any size. It must be UTF-8, and a line that is not is an `InvalidRecord`.
    """
    if (file_format := detect_format(file)) is None:
        raise UserError(f"{file}: the name does not indicate the format. It should end in one of {SUPPORTED_SUFFIXES}.")
    is_compressed = strip_compression_suffix(file.name) != file.name
    fits_in_memory = not is_compressed and 0 < file.size <= MAX_DECODED_BYTES
    with open_decompressed(file) as stream:
        if file_format == "parquet":
            # Parquet needs a seekable stream.
            seekable = io.BytesIO(read_all_bytes(stream, "compressed Parquet file")) if is_compressed else stream
            yield from parquet.read_records(seekable)
        elif file_format == "json":
            yield from _read_json(file, stream, in_memory=fits_in_memory and not stream_json)
        elif file_format == "spreadsheet":
            yield from spreadsheet.read_records(read_all_bytes(stream, "workbook", spreadsheet.MAX_BYTES), columns)
        elif file_format == "table":
            yield from _read_table(stream, columns, in_memory=fits_in_memory)
        else:
            with io.TextIOWrapper(stream, "utf-8-sig") as text_stream:
                yield from text.read_records(text.iterate_bounded_lines(text_stream), text_unit)


@contextmanager
def open_decompressed(file: DataFile) -> Iterator[IO[bytes]]:
    """Open `file`. Any error while it is open becomes a `UserError` that names it."""
    decompress = DECOMPRESSORS.get(file.name.suffix.lower())
    try:
        with file.open() as raw_stream, decompress(raw_stream) if decompress else raw_stream as stream:
            if decompress and not file.size and not file.remote:
                raise EOFError("it is empty")
            yield stream
    except UserError as error:
        raise UserError(f"{file}, {error}") from None
    except UnicodeDecodeError:
        raise UserError(
            f"{file} is not UTF-8. Save it as UTF-8, or convert it with `iconv -f ITS-ENCODING -t UTF-8`."
        ) from None
    except Exception as error:  # Each decompressor and file system raises its own exception types.
        raise UserError(f"{file} is corrupt or unreadable ({error}). Replace it, or exclude it.") from error


def _convert_to_utf8(stream: IO[bytes]) -> IO[bytes]:
    return io.BytesIO(decode_text(read_all_bytes(stream, "table", MAX_DECODED_BYTES)).encode())


def _read_table(stream: IO[bytes], columns: Collection[str] | None, in_memory: bool) -> Iterator[NumberedRecord]:
    with io.TextIOWrapper(_convert_to_utf8(stream) if in_memory else stream, "utf-8-sig") as text_stream:
        lines = text.iterate_bounded_lines(text_stream)
        yield from csv.read_records(list(lines) if in_memory else lines, columns)


def _read_json(file: DataFile, stream: IO[bytes], in_memory: bool) -> Iterator[NumberedRecord]:
    utf8_stream = _convert_to_utf8(stream) if in_memory else stream
    # The decompressors and remote files implement readline in Python, which is slow.
    buffered_stream = io.BufferedReader(cast(io.RawIOBase, utf8_stream), _BUFFER_BYTES)
    may_be_document = in_memory or strip_compression_suffix(file.name).suffix.lower() == ".json"
    if may_be_document and json_document.is_document_start(buffered_stream.peek()):
        return json_document.read_records(buffered_stream)
    return json_document.expand_single_record(json_lines.read_records(buffered_stream))
