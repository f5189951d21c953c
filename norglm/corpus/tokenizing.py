"""The tokenizer and encode steps: splits the documents, trains on the training split, and encodes both splits."""

import functools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from norglm.corpus.config import TokenizerConfig
from norglm.corpus.parquet import iterate_language_masks, read_row_groups
from norglm.corpus.workspace import EncodeRecord, LanguageStatistics, TokenizerRecord, Workspace
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import Shard, Split, TokenizerInfo
from norglm.run.progress import log_info
from norglm.shards import store
from norglm.tokenizer.encoding import DocumentEncoder
from norglm.tokenizer.training import train_tokenizer
from norglm.tokenizer.vocabulary import TokenizerFiles

_MAX_SAMPLING_RATE = 4  # With more repetition, words that occur once in a small language would become tokens.


def compute_validation_cutoff(language_statistics: Mapping[str, LanguageStatistics], validation_share: float) -> float:
    """Return the highest `draw` of the validation split, such that each split has at least one document."""
    total = sum(language_statistics.values(), LanguageStatistics())
    if total.lowest_draw >= total.highest_draw:
        raise UserError(
            "Only one document was kept, so the validation split would be empty. "
            "Blank lines separate the documents of a text file; if each line is a document, set text_unit=line."
        )
    return validation_share if total.lowest_draw <= validation_share < total.highest_draw else total.lowest_draw


def compute_sampling_rates(character_counts: Mapping[str, int], character_budget: int) -> dict[str, float]:
    """Return the number of epochs over each language in the tokenizer's training sample.

    Each language gets an equal share of `character_budget`, at most the size of the largest language. The share that a
    small language cannot fill is redistributed to the others.
    """
    remaining_budget = float(character_budget)
    max_character_count = max(character_counts.values())
    rates = {}
    for index, language in enumerate(sorted(character_counts, key=lambda language: character_counts[language])):
        language_budget = min(remaining_budget / (len(character_counts) - index), max_character_count)
        rates[language] = min(language_budget / character_counts[language], _MAX_SAMPLING_RATE)
        remaining_budget -= rates[language] * character_counts[language]
    return rates


def train_corpus_tokenizer(
    workspace: Workspace,
    partition_names: Sequence[str],
    language_statistics: Mapping[str, LanguageStatistics],
    validation_cutoff: float,
    config: TokenizerConfig,
) -> None:
    """Train a tokenizer on a language-balanced sample of the training split, and save it in `workspace`."""
    character_counts = {language: statistics.characters for language, statistics in language_statistics.items()}
    sampling_rates = compute_sampling_rates(character_counts, config.sample_characters)

    def sample_texts() -> Iterator[str]:
        for name in partition_names:
            for batch in read_row_groups(workspace.get_documents_path(name), ["text", "lang", "draw"]):
                draws = batch["draw"].to_numpy()
                repeat_counts = np.zeros(len(batch), int)
                for language, language_mask in iterate_language_masks(batch):
                    mask = language_mask & (draws > validation_cutoff)
                    full_epochs, fraction = divmod(sampling_rates[language], 1)
                    # Draws are uniform, so an interval of them samples every file evenly.
                    is_in_fraction = draws[mask] > language_statistics[language].highest_draw - fraction
                    repeat_counts[mask] = full_epochs + is_in_fraction
                yield from batch["text"].take(np.repeat(np.arange(len(batch)), repeat_counts)).to_pylist()

    train_tokenizer(sample_texts(), config.vocab_size, workspace.tokenizer_directory)


def back_up_edited_files(directory: Path, record: TokenizerRecord | None, replacement: TokenizerFiles | None) -> None:
    """Copy each of the tokenizer's two files that the user has edited, since both are about to be overwritten."""
    definition_path = directory / "tokenizer.json"
    config_path = directory / "tokenizer_config.json"
    edited_paths = [config_path] if config_path.exists() and not _is_generated_config(config_path) else []
    is_edited = record and definition_path.exists() and files.hash_file(definition_path) != record.fingerprint
    if is_edited and not (replacement and replacement.definition.encode() == definition_path.read_bytes()):
        edited_paths.append(definition_path)
    for path in edited_paths:
        backup_path = shutil.copyfile(path, files.find_backup_path(path))
        log_info(f"{path} is replaced. It has been edited, so it is kept as {backup_path.name}.")


def _is_generated_config(path: Path) -> bool:
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return False
    special_tokens = {key: token for key, token in config.items() if key.endswith("_token")}
    return bool(config == json.loads(TokenizerFiles.from_definition("", special_tokens).config))


@functools.lru_cache(1)
def _load_encoder(directory: Path, fingerprint: str, eos_token_id: int) -> DocumentEncoder:
    """Load once per worker and `fingerprint`, because loading takes longer than encoding a small file."""
    return DocumentEncoder(directory, eos_token_id)


def encode_partition(
    partition_name: str, key: str, workspace: Workspace, tokenizer: TokenizerInfo, validation_cutoff: float
) -> None:
    """Write one shard for each split and language of a partition, and then its `EncodeRecord`."""
    record_path = workspace.get_record_path("shards", partition_name)
    record_path.unlink(missing_ok=True)
    encoder = _load_encoder(workspace.tokenizer_directory, tokenizer.fingerprint, tokenizer.eos_id)
    source, _, stem = partition_name.partition("/")
    shards: dict[tuple[Split, str], Shard] = {}
    writers: dict[tuple[Split, str], store.ShardWriter] = {}
    training_rows: dict[str, list[np.ndarray]] = {}
    row_offset = 0
    with ExitStack() as exit_stack:
        for batch in read_row_groups(workspace.get_documents_path(partition_name), ["text", "lang", "words", "draw"]):
            is_validation = batch["draw"].to_numpy() <= validation_cutoff
            split_masks: dict[Split, np.ndarray] = {"train": ~is_validation, "validation": is_validation}
            for language, language_mask in iterate_language_masks(batch):
                row_indices = row_offset + np.flatnonzero(language_mask & ~is_validation)
                training_rows.setdefault(language, []).append(row_indices)
                for split, split_mask in split_masks.items():
                    documents = batch.filter(language_mask & split_mask)
                    if not len(documents):
                        continue
                    if (split, language) not in shards:
                        shards[split, language] = Shard(name=stem, split=split, source=source, lang=language)
                        writers[split, language] = exit_stack.enter_context(
                            store.open_shard_writer(workspace.root, shards[split, language], tokenizer.vocab_size)
                        )
                    token_ids, lengths = encoder.encode_documents(documents["text"].to_pylist())
                    writers[split, language](token_ids, lengths)
                    shard = shards[split, language]
                    shard.words += pc.sum(documents["words"]).as_py()
                    if encoder.unk_token_id not in (None, tokenizer.eos_id):
                        shard.unknown_tokens += int((token_ids == encoder.unk_token_id).sum())
            row_offset += len(batch)
    for shard in shards.values():
        if shard.split == "train":
            store.write_document_rows(workspace.root, shard, np.concatenate(training_rows[shard.lang]))
    EncodeRecord(key=key, shards=[shard for _, shard in sorted(shards.items())]).write(record_path)
