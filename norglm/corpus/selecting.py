"""The select step, which drops a partition's duplicates and contaminated documents and writes the rest."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from norglm.corpus.decontamination import BenchmarkIndex
from norglm.corpus.deduplication import EXACT_HASH_COLUMN, DuplicateIndex
from norglm.corpus.inputs import get_source_name
from norglm.corpus.parquet import iterate_language_masks, open_parquet_writer, read_row_groups
from norglm.corpus.statistics import SAMPLES_PER_PARTITION, FilterStatistics
from norglm.corpus.urls import extract_domain
from norglm.corpus.workspace import LanguageStatistics, SelectRecord
from norglm.io import files
from norglm.io.schemas import DomainCounts

_CANDIDATE_COLUMNS = ["id", "text", "file", "lang", "line", "words", "url", EXACT_HASH_COLUMN]
_DOMAINS_PER_PARTITION = 1000
_DOCUMENT_SCHEMA = pa.schema(
    dict.fromkeys(["id", "text", "source", "lang"], pa.string())
    | {"words": pa.int32(), "draw": pa.float64(), "url": pa.string()}
)


def select_partition(
    partition_name: str, key: str, filter_key: str, duplicates: DuplicateIndex, benchmarks: BenchmarkIndex, seed: int
) -> None:
    """Write the documents of a partition and its `SelectRecord`. `filter_key` is the key of its `FilterRecord`."""
    workspace = duplicates.workspace
    record_path = workspace.get_record_path("select", partition_name)
    documents_path = workspace.get_documents_path(partition_name)

    originals, is_exact = duplicates.find_originals(partition_name)
    duplicate_masks = {"exact_duplicate": is_exact, "near_duplicate": (originals >= 0) & ~is_exact}
    sampled_originals = [
        int(original) for mask in duplicate_masks.values() for original in originals[mask][:SAMPLES_PER_PARTITION]
    ]
    # The notes are hashed, so rewording them makes every stored partition stale.
    notes = {original: f"of {duplicates.describe_document(original)}" for original in dict.fromkeys(sampled_originals)}
    mask_hashes = [xxhash.xxh3_128_hexdigest(mask.tobytes()) for mask in duplicate_masks.values()]
    sample_notes = [notes[original] for original in sampled_originals]
    decisions_fingerprint = files.hash_values(filter_key, benchmarks.key, seed, mask_hashes, sample_notes)

    record = SelectRecord.read_if_valid(record_path)
    if record and record.verdicts == decisions_fingerprint and documents_path.exists():
        record.model_copy(update={"key": key}).write(record_path)
        return
    record_path.unlink(missing_ok=True)

    source = get_source_name(partition_name)
    statistics = FilterStatistics(source)
    language_statistics: dict[str, LanguageStatistics] = defaultdict(LanguageStatistics)
    content_hasher = xxhash.xxh3_128()
    domain_counts = Counter[str]()
    row_offset = 0
    with open_parquet_writer(documents_path, _DOCUMENT_SCHEMA) as writer:
        for batch in read_row_groups(workspace.get_candidates_path(partition_name), _CANDIDATE_COLUMNS):
            row_slice = slice(row_offset, row_offset + len(batch))
            row_offset = row_slice.stop
            keep_mask = np.ones(len(batch), bool)
            get_duplicate_note = partial(_get_duplicate_note, notes, originals[row_slice])
            for reason, duplicate_mask in duplicate_masks.items():
                statistics.drop_documents(batch, keep_mask, duplicate_mask[row_slice], reason, get_duplicate_note)
            _drop_contaminated(batch, keep_mask, benchmarks, statistics)
            batch = batch.filter(keep_mask)
            if not len(batch):
                continue
            statistics.count_retained(batch)
            if "url" not in batch.schema.names:  # Version 0.1.0 filtered this partition.
                batch = batch.append_column("url", pa.nulls(len(batch), pa.string()))
            domain_counts.update(filter(None, map(extract_domain, batch["url"].drop_null().to_pylist())))
            text_hashes = batch[EXACT_HASH_COLUMN].to_numpy()
            content_hasher.update(text_hashes.tobytes())
            content_hasher.update(" ".join(batch["lang"].to_pylist()).encode())
            batch = batch.append_column("draw", pa.array(_compute_draws(text_hashes, seed)))
            batch = batch.append_column("source", pa.repeat(source, len(batch)))
            writer.write_batch(batch.select(_DOCUMENT_SCHEMA.names))
            _update_language_statistics(language_statistics, batch)
    statistics.write_samples(workspace.get_samples_path("select", partition_name))
    SelectRecord(
        key=key,
        verdicts=decisions_fingerprint,
        content=files.hash_values(content_hasher.hexdigest(), seed),
        by_language=statistics.get_counts_by_language(),
        extents=dict(sorted(language_statistics.items())),
        domains=DomainCounts(
            documents=domain_counts.total(), most_frequent=dict(domain_counts.most_common(_DOMAINS_PER_PARTITION))
        ),
    ).write(record_path)


def _get_duplicate_note(notes: Mapping[int, str], originals: NDArray[np.int64], row_index: int) -> str:
    return notes[originals[row_index]]


def _drop_contaminated(
    batch: pa.RecordBatch, keep_mask: NDArray[np.bool_], benchmarks: BenchmarkIndex, statistics: FilterStatistics
) -> None:
    file_indices = benchmarks.find_overlaps(batch["text"])

    def format_note(row_index: int) -> str:
        return f"by {benchmarks.files[file_indices[row_index]]}"

    statistics.drop_documents(batch, keep_mask, file_indices >= 0, "contaminated", format_note)


def _compute_draws(text_hashes: NDArray[np.uint64], seed: int) -> NDArray[np.float64]:
    """Return each document's `draw`, a uniform value in [0, 1) that decides its split.

    It depends only on the text and `seed`, so identical documents are never in different splits.
    """
    hashes = text_hashes ^ np.uint64(xxhash.xxh3_64_intdigest(b"", seed))
    for _ in range(2):
        hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (hashes >> np.uint64(11)) / 2**53


def _update_language_statistics(language_statistics: dict[str, LanguageStatistics], batch: pa.RecordBatch) -> None:
    lengths = pc.utf8_length(batch["text"]).to_numpy()
    draws = batch["draw"].to_numpy()
    for language, mask in iterate_language_masks(batch):
        language_statistics[language] += LanguageStatistics(
            characters=int(lengths[mask].sum()), lowest_draw=draws[mask].min(), highest_draw=draws[mask].max()
        )
