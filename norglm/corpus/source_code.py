"""Finds and reads source files, for the `code` profile."""

from collections.abc import Generator

from norglm.errors import UserError
from norglm.io import readers
from norglm.io.compression import DECOMPRESSORS
from norglm.io.readers.record import MAX_RECORD_SIZE, InvalidRecord, NumberedRecord
from norglm.io.remote_files import DataFile

CODE_COLUMNS = ("content", "code", "text")
"""The columns in which datasets store source code, in order of preference."""

# Prose, data and configuration formats are excluded, since a dataset's directory has those too.
_SUFFIX_NAMES = """
asm bash bat c cc cjs clj cmake cpp cs css cu cuh cxx dart el elm erl ex exs f f90 f95 fs go groovy h hh hpp hs htm html
hxx java jl js jsx kt kts lean lisp lua m mjs ml mli mm nim php pl pm proto ps1 py pyi pyx r rb rkt rs s scala scm scss
sh sql sv svelte swift tcl tex ts tsx v vb vhd vue zig zsh
"""
SOURCE_SUFFIXES = frozenset(f".{name}" for name in _SUFFIX_NAMES.split())


def has_source_suffix(file: DataFile) -> bool:
    return readers.strip_compression_suffix(file.name).suffix.lower() in SOURCE_SUFFIXES


def is_dataset(file: DataFile) -> bool:
    """Return whether `file` has records. The `code` profile reads any other file as one document."""
    return readers.detect_format(file) not in (None, "text")


def check_unambiguous(source_files: list[DataFile], skipped_files: list[DataFile], key: str, pattern: str) -> None:
    """Reject a dataset that comes with a script, which would otherwise be read in place of the dataset."""
    datasets = [
        file
        for file in skipped_files
        if is_dataset(file) and file.name.suffix.lower() in (".parquet", ".jsonl", *DECOMPRESSORS)
    ]
    if sum(file.size for file in datasets) > sum(file.size for file in source_files):
        raise UserError(
            f"{key}: {pattern} has both source files, such as {source_files[0]}, and larger datasets, such as "
            f"{datasets[0]}. Select one kind with a glob, such as **/*{datasets[0].name.suffix}."
        )


def read_source_file(file: DataFile) -> Generator[NumberedRecord, None, None]:
    """Yield `file` as one record, with its line endings and any byte order mark."""
    with readers.open_decompressed(file) as stream:
        content = stream.read(MAX_RECORD_SIZE + 1)
    if len(content) > MAX_RECORD_SIZE:
        yield 1, InvalidRecord("too_large")
        return
    try:
        yield 1, {"text": content.decode()}
    except UnicodeDecodeError:
        yield 1, InvalidRecord("not_utf8", content[:1000].decode(errors="replace"))
