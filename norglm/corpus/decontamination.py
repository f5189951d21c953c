"""Builds and queries the n-gram index of the benchmark files in `decontaminate.against`."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from norglm.corpus.config import NOREVAL_NAME, DecontaminationConfig
from norglm.corpus.text import ngram_index
from norglm.corpus.text.arrays import Texts, to_string_array
from norglm.corpus.text.cleaning import clean_texts
from norglm.corpus.text.pii import PiiType, mask_pii
from norglm.corpus.text.word_tokenizer import select_words, tokenize_texts
from norglm.corpus.workspace import Workspace
from norglm.errors import UserError
from norglm.io import files, readers
from norglm.io.remote_files import DataFile, describe_local_file

MAX_NGRAMS = 40_000_000  # Building takes about 40 bytes per n-gram. The CNN/DailyMail test set has 9 million.
_BATCH_SIZE = 2000
_INDEX_FILE_NAMES = ("ngrams.npy", "origins.npy", "openings.npy")  # One for each field of NgramIndex, in order.


@dataclass(frozen=True)
class BenchmarkIndex:
    workspace: Workspace
    key: str
    files: list[DataFile]
    ngram_size: int

    @classmethod
    def from_files(cls, workspace: Workspace, fingerprints: Mapping[DataFile, str], ngram_size: int) -> Self:
        key = files.hash_values([(str(file), fingerprint) for file, fingerprint in fingerprints.items()], ngram_size)
        return cls(workspace, key, list(fingerprints), ngram_size)

    @property
    def directory(self) -> Path:
        return self.workspace.steps_directory / "benchmarks" / self.key

    def write_index(self) -> None:
        chunks: list[tuple[NDArray[Any], ...]] = []
        ngram_count = 0
        for file_index, file in enumerate(self.files):
            previous_count = ngram_count
            for ngram_hashes, prefix_hashes in self._hash_file_ngrams(file):
                unique_hashes, first_indices = np.unique(ngram_hashes, return_index=True)
                file_indices = np.full(len(unique_hashes), file_index, np.uint16)
                chunks.append((unique_hashes, prefix_hashes[first_indices], file_indices))
                ngram_count += len(unique_hashes)
                if ngram_count > MAX_NGRAMS:
                    raise UserError(
                        f"decontaminate.against exceeds {MAX_NGRAMS:,} n-grams at {file}. List only the test sets."
                    )
            if ngram_count == previous_count:
                raise UserError(
                    f"decontaminate.against: {file} has no text of {ngram_index.MIN_WORDS} words or more. "
                    "Remove it from the list."
                )
        index = ngram_index.build_index(*(np.concatenate(arrays) for arrays in zip(*chunks, strict=True)))
        with files.write_atomically(self.directory) as temporary_directory:
            temporary_directory.mkdir()
            for file_name, array in zip(_INDEX_FILE_NAMES, index, strict=True):
                np.save(temporary_directory / file_name, np.asarray(array))

    def _hash_file_ngrams(self, file: DataFile) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.uint64]]]:
        strings = _read_strings(file)
        while batch := list(dict.fromkeys(itertools.islice(strings, _BATCH_SIZE))):
            # Documents are cleaned and may be masked, so the benchmark is indexed both with and without masking.
            texts = clean_texts(to_string_array(batch), strip_markup=True)
            masked_texts = mask_pii(texts, get_args(PiiType))
            for variant in (texts, masked_texts.filter(pc.not_equal(masked_texts, texts))):
                yield ngram_index.hash_ngrams(select_words(tokenize_texts(variant)), self.ngram_size)

    @cached_property
    def _mapped_index(self) -> ngram_index.NgramIndex:
        arrays = [np.asarray(np.load(self.directory / file_name, mmap_mode="r")) for file_name in _INDEX_FILE_NAMES]
        return ngram_index.NgramIndex(*arrays)

    def find_overlaps(self, texts: Texts) -> NDArray[np.int64]:
        """Return, for each text, the index in `files` of a benchmark that it overlaps with, or -1."""
        if not self.files:
            return np.full(len(texts), -1)
        return ngram_index.find_overlaps(select_words(tokenize_texts(texts)), self._mapped_index, self.ngram_size)


def find_noreval_test_sets(config: DecontaminationConfig) -> tuple[list[DataFile], list[str]]:
    """Return a file of NorEval's test sets and the names of their tasks, or empty lists if `config` lacks `noreval`."""
    if NOREVAL_NAME not in config.against:
        return [], []
    from norglm.harness.dataset_export import export_test_sets  # The harness takes seconds to import.

    path, task_names = export_test_sets(config.noreval, "decontaminate.noreval.")
    return [describe_local_file(path)], task_names


def _read_strings(file: DataFile) -> Iterator[str]:
    """Yield every string in `file`. A line of a text file may be one test item, so its lines are yielded too."""
    is_text_file = readers.detect_format(file) == "text"
    for line_number, record in readers.read_records(file, columns=None):
        if isinstance(record, readers.InvalidRecord):
            raise UserError(
                f"decontaminate.against: {file}, line {line_number} is an invalid record ({record.reason}), "
                "so its text cannot be indexed. Fix it, or save the file as JSON Lines."
            )
        yield from _iterate_nested_strings(record)
        if is_text_file:
            yield from record["text"].splitlines()


def _iterate_nested_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_nested_strings(item)
