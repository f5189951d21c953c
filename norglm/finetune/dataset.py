"""Finds the data files, tokenizes their rows and splits them into training and validation examples.

This module does not import transformers, so that a missing file or column is reported without that delay.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from norglm.config import input_version
from norglm.errors import UserError
from norglm.finetune import splitting
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.encoders import ExampleEncoder, SkippedRow, create_encoder, read_rows
from norglm.finetune.examples import ExampleStore, ExampleTable
from norglm.finetune.result import ExampleCounts
from norglm.finetune.splitting import Split, SplitPolicy
from norglm.io.files import write_json_lines
from norglm.io.remote_files import DataFile
from norglm.tasks import conversations, reading, sources
from norglm.tasks.config import Task
from norglm.tasks.labels import infer_labels
from norglm.tasks.overlap import Overlap
from norglm.tasks.prompts import infer_answer_tokens
from norglm.tasks.reading import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_ROWS = 5_000_000  # Every process keeps all examples in memory, at 4 bytes per token.
_MAX_LISTED_FILES = 5
_REMOVAL_REASONS = {
    "in_validation": "training examples whose input is also in the validation data",
    "trained_on": "validation examples that this run or an ancestor trains on",
}


class SourceFiles(NamedTuple):
    """The training files of one item of the recipe's `data`."""

    files: list[DataFile]
    test_ratio: float
    """The fraction of the rows, taken from the end, that is a test set."""


@dataclass(frozen=True)
class DatasetFiles:
    sources: list[SourceFiles]
    validation: list[DataFile]
    unused: list[DataFile]
    """Files in `data` that are test data, or validation data that `validation.data` replaces."""

    @property
    def train(self) -> list[DataFile]:
        return [file for source in self.sources for file in source.files]


@dataclass(frozen=True)
class TokenizedDataset:
    task: Task
    """The recipe's task, completed with the values that were inferred from the data and the model."""
    train: ExampleTable
    """The examples of one epoch, repeated or thinned out by the weights of their files."""
    validation: ExampleTable
    counts: ExampleCounts
    notes: list[str]
    """Lines to print at the start of the run."""
    class_keys: list[str]
    """The classes as the data stores them: their names, or their indices in a `ClassLabel` column."""
    overlap: Overlap
    """The overlap of `validation` with `train` and with the ancestors' training data."""
    skipped_rows: list[SkippedRow]

    def write_skipped_rows(self, run_directory: Path) -> None:
        if self.skipped_rows:
            write_json_lines(run_directory / "skipped.jsonl", (row._asdict() for row in self.skipped_rows))

    def compute_fingerprint(self) -> str:
        """Hash the training and validation examples. The hash is stored in `run.json`, so it must not change."""
        digest = xxhash.xxh3_128()
        for example in itertools.chain(self.train, self.validation):
            header = f"{len(example.token_ids)} {example.answer_length} {example.label}"
            digest.update(header.encode() + example.token_ids.tobytes() + example.packed_spans)
        digest.update(f"{len(self.train)} {self.class_keys}".encode())
        return digest.hexdigest()


class _RowStatistics(NamedTuple):
    row_counts: list[int]
    """The number of rows of each source."""
    label_counts: Counter[str]
    class_names: tuple[str, ...]
    """The names of a `ClassLabel` column, if the data has one."""
    multi_answer_count: int


def find_dataset_files(recipe: FinetuneRecipe) -> DatasetFiles:
    """Resolve `data` and `validation.data` to files, and check that those have the task's columns."""
    dataset_files = resolve_dataset_files(recipe)
    used_files = dataset_files.train + dataset_files.validation
    if recipe.task.is_chat:
        for file in used_files:
            conversations.check_layout(recipe.task, file)
    else:
        reading.check_columns(recipe.task, used_files)
    return dataset_files


def resolve_dataset_files(recipe: FinetuneRecipe) -> DatasetFiles:
    all_splits = [sources.find_splits("data", source.path) for source in recipe.data_sources]
    validation_files = [file for data_splits in all_splits for file in data_splits.splits.get("validation", [])]
    if recipe.validation.data:
        splits = sources.find_splits("validation.data", recipe.validation.data).splits
        if "validation" not in splits and list(splits) != ["train"]:
            raise UserError(f"validation.data: {recipe.validation.data} has no validation split. Name one file.")
        validation_files = splits.get("validation") or splits.get("train", [])
    train_sources = []
    for source, data_splits in zip(recipe.data_sources, all_splits, strict=True):
        train_files = [file for file in data_splits.splits.get("train", []) if file not in validation_files]
        if not train_files:
            raise UserError(f"data: every file of {source.path} is validation or test data. Add training files.")
        train_sources.append(SourceFiles(train_files, data_splits.test_ratio))

    used_files = [file for source in train_sources for file in source.files] + validation_files
    all_files = (file for data_splits in all_splits for files in data_splits.splits.values() for file in files)
    return DatasetFiles(train_sources, validation_files, [file for file in all_files if file not in used_files])


def build_dataset(
    recipe: FinetuneRecipe,
    task: Task,
    dataset_files: DatasetFiles,
    tokenizer: PreTrainedTokenizerBase,
    policy: SplitPolicy | None = None,
    encoder: ExampleEncoder | None = None,
) -> TokenizedDataset:
    """Tokenize and split `dataset_files`. `task` is the recipe's task, with `max_tokens` set.

    `encoder` replaces the task's own, and reads the rows.
    """
    policy = policy or SplitPolicy()
    statistics = _scan_rows(recipe, task, dataset_files.sources, encoder)
    has_class_label = bool(task.label and statistics.class_names and not task.labels)
    task = infer_labels(task, statistics.label_counts, statistics.class_names)
    if not (task.is_chat or encoder):
        task = infer_answer_tokens(task, (row.target for row in read_rows(task, dataset_files.train)), tokenizer)

    encoder = encoder or create_encoder(task, tokenizer)
    test_starts = [
        sources.compute_test_start(source.test_ratio, row_count)
        for source, row_count in zip(dataset_files.sources, statistics.row_counts, strict=True)
    ]
    test_count = sum(statistics.row_counts) - sum(test_starts)
    initial_split = _encode_and_split(recipe, dataset_files, encoder, test_starts, policy)
    split = splitting.remove_overlap(initial_split, recipe.validation.examples, policy)

    removed_counts = +Counter(  # The unary plus drops zero counts.
        in_validation=len(initial_split.train) - len(split.train),
        trained_on=len(initial_split.validation) - len(split.validation),
    )
    counts = ExampleCounts(
        read=encoder.row_count + test_count,
        train=len(split.train),
        held_out=len(split.validation),
        cut=int((split.train + split.validation).get_column("is_truncated").sum()),
        left_out=encoder.skipped_counts | ({"test": test_count} if test_count else {}) | removed_counts,
    )
    validation = split.validation[: recipe.validation.examples]
    train = _apply_weights(split.train, [source.weight for source in recipe.data_sources])
    training_examples = policy.inherited.add_fingerprints(train.get_column("fingerprint"))
    overlap = training_examples.count_overlap(example.fingerprint for example in validation)

    notes = [
        _format_counts(counts, dataset_files.train, task),
        *([f"With the weights, an epoch has {len(train):,} examples."] if len(train) != counts.train else []),
        *(["Each prompt is a user turn in the model's chat template."] if task.chat_template else []),
        *input_version.format_notes(policy.version),
        *encoder.format_notes(),
        *(f"Skipped {count:,} {_REMOVAL_REASONS[reason]}." for reason, count in removed_counts.items()),
        *overlap.format_warnings("validation examples"),
        *_format_file_notes(dataset_files, test_count, statistics.multi_answer_count),
    ]
    class_keys = list(map(str, range(len(task.class_names)))) if has_class_label else task.class_names
    return TokenizedDataset(task, train, validation, counts, notes, class_keys, overlap, encoder.skipped_rows)


def _apply_weights(examples: ExampleTable, weights: list[float]) -> ExampleTable:
    """Repeat each example by its source's weight. A fractional weight selects examples at even intervals."""
    source_sizes = np.bincount(examples.get_column("source_index"), minlength=len(weights))
    repeat_counts = [  # The examples are in the order of their sources.
        np.diff(np.ceil(np.arange(size + 1) * weight)) for size, weight in zip(source_sizes, weights, strict=True)
    ]
    return examples[np.repeat(np.arange(len(examples)), np.concatenate(repeat_counts).astype(np.int64))]


def _scan_rows(
    recipe: FinetuneRecipe, task: Task, train_sources: list[SourceFiles], encoder: ExampleEncoder | None
) -> _RowStatistics:
    """Read every row once, which rejects an invalid row or too many rows before the slow tokenization."""
    row_counts = [0] * len(train_sources)
    label_counts: Counter[str] = Counter()
    class_names: tuple[str, ...] = ()
    multi_answer_count = 0
    read_files = encoder.read_rows if encoder else functools.partial(read_rows, task)
    rows = ((index, row) for index, source in enumerate(train_sources) for row in read_files(source.files))
    for source_index, row in itertools.islice(rows, MAX_ROWS + 1):
        row_counts[source_index] += 1
        if isinstance(row, Row):
            label_counts[row.target if task.label else ""] += 1
            class_names = class_names or row.class_names
            multi_answer_count += bool(row.alternatives)
    if sum(row_counts) > MAX_ROWS:
        raise UserError(f"data: {recipe.data_description} has over {MAX_ROWS:,} rows. Use a sample of it.")
    return _RowStatistics(row_counts, label_counts, class_names, multi_answer_count)


def _encode_and_split(
    recipe: FinetuneRecipe,
    dataset_files: DatasetFiles,
    encoder: ExampleEncoder,
    test_starts: list[int],
    policy: SplitPolicy,
) -> Split:
    """Encode each source's rows before its test set. Hold some of them out, unless there are validation files."""
    store = ExampleStore()
    train = store.add_examples(
        example._replace(source_index=index)
        for index, (source, test_start) in enumerate(zip(dataset_files.sources, test_starts, strict=True))
        for example in encoder.encode_rows(itertools.islice(encoder.read_rows(source.files), test_start))
    )
    skipped_notes = " ".join(encoder.format_notes())
    if not train:
        raise UserError(f"data: no row of {recipe.data_description} can be trained on. {skipped_notes}")
    reading.check_skipped_rows(
        f"data: {recipe.data_description}", encoder.skipped_counts, encoder.row_count, skipped_notes
    )

    if dataset_files.validation:
        validation_rows = reading.collect_rows(encoder.read_rows(dataset_files.validation), "validation.data")
        validation = splitting.sort_by_hash(store.add_examples(encoder.encode_rows(validation_rows)))
        if not validation:
            skipped_notes = " ".join(encoder.format_notes())
            raise UserError(f"No row of {dataset_files.validation[0]} can be validated on. {skipped_notes}")
        return Split(train, validation)

    validation_size = min(recipe.validation.share * len(train), recipe.validation.examples)
    split = splitting.split_by_group(train, validation_size, policy)
    if not (split.train and split.validation):
        raise UserError(
            f"data: {recipe.data_description} has too few distinct rows for a validation split. "
            f"Add more rows, or set validation.data=. {skipped_notes}"
        )
    return split


def _format_counts(counts: ExampleCounts, train_files: list[DataFile], task: Task) -> str:
    file_names = [file.name.name for file in train_files[:_MAX_LISTED_FILES]]
    if len(train_files) > _MAX_LISTED_FILES:
        file_names.append("...")
    return (
        f"{counts.train:,} training examples from {', '.join(file_names)}, and {counts.held_out:,} validation "
        f"examples. {counts.cut:,} were truncated to {task.max_tokens:,} tokens."
    )


def _format_file_notes(dataset_files: DatasetFiles, test_count: int, multi_answer_count: int) -> list[str]:
    notes = []
    if len(dataset_files.train) > 1 or dataset_files.validation or dataset_files.unused:
        notes += sources.format_roles(
            {"Training": dataset_files.train, "Validation": dataset_files.validation, "Not read": dataset_files.unused}
        )
    if test_count:
        notes.append(f"The last {test_count:,} rows are NLEBench's test set, and are not trained on.")
    if multi_answer_count:
        notes.append(f"{multi_answer_count:,} rows have a list of answers. The first of each is trained on.")
    return notes
