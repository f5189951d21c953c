"""The filter step, which reads and cleans a partition, applies the per-document filters, and computes the hashes."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from norglm.corpus.config import FormatName, SourceConfig
from norglm.corpus.deduplication import HASH_COLUMNS
from norglm.corpus.inputs import InputPartition
from norglm.corpus.parquet import open_parquet_writer
from norglm.corpus.reading import DocumentReader, create_reader
from norglm.corpus.source_formats import Rejection
from norglm.corpus.statistics import MAX_SAMPLE_CHARACTERS, FilterStatistics
from norglm.corpus.text.arrays import to_string_array
from norglm.corpus.text.cleaning import clean_texts
from norglm.corpus.text.code_signals import compute_code_signals
from norglm.corpus.text.language import identify_languages
from norglm.corpus.text.language_codes import SOURCE_CODE_LANGUAGE
from norglm.corpus.text.minhash import compute_band_hashes
from norglm.corpus.text.pii import mask_pii
from norglm.corpus.text.quality import RULES, Profile, resolve_thresholds
from norglm.corpus.text.quality_signals import compute_signals
from norglm.corpus.text.word_tokenizer import select_words, tokenize_texts
from norglm.corpus.urls import extract_domain, sanitize_url
from norglm.corpus.workspace import FilterRecord, InputFileRecord, Workspace
from norglm.io.schemas import UNDETERMINED_LANGUAGE
from norglm.redaction import redact_text

# Each batch becomes a Parquet row group, and later steps hold only one row group in memory.
_MAX_BATCH_CHARACTERS = 2_000_000
_MAX_BATCH_DOCUMENTS = 20_000
_CANDIDATE_SCHEMA = pa.schema(
    dict.fromkeys(["id", "text", "file", "lang", "url"], pa.string())
    | {"line": pa.int64(), "words": pa.int32()}
    | dict.fromkeys(HASH_COLUMNS, pa.uint64())
)


@dataclass
class _RawBatch:
    """Uncleaned documents that have the same profile and format."""

    profile: Profile
    format: FormatName = "plain"
    ids: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    declared_languages: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    urls: list[str | None] = field(default_factory=list)
    character_count: int = 0


def filter_partition(partition: InputPartition, workspace: Workspace) -> None:
    """Write the documents of `partition` that pass the filters, and then its `FilterRecord`."""
    record_path = workspace.get_record_path("filter", partition.name)
    record_path.unlink(missing_ok=True)
    readers = {name: create_reader(file, partition.config) for name, file in partition.files.items()}
    file_records = {
        name: InputFileRecord(
            path=file.location,
            bytes=file.size,
            stamp=file.version,
            fingerprint=file.compute_fingerprint(),
            format=readers[name].format,
        )
        for name, file in partition.files.items()
    }
    statistics = FilterStatistics(partition.source)
    with open_parquet_writer(workspace.get_candidates_path(partition.name), _CANDIDATE_SCHEMA) as writer:
        for raw_batch in _read_batches(partition, readers, statistics):
            candidates = _filter_batch(raw_batch, partition.config, statistics)
            if len(candidates):
                writer.write_batch(candidates)
    statistics.write_samples(workspace.get_samples_path("filter", partition.name))
    FilterRecord(
        key=FilterRecord.compute_key(partition, [file_record.fingerprint for file_record in file_records.values()]),
        files=file_records,
        profile=max((reader.profile for reader in readers.values()), key=get_args(Profile).index),
        by_language=statistics.get_counts_by_language(),
        selected_categories=sorted(statistics.selected_categories),
        url_count=statistics.url_count,
    ).write(record_path)


def warm_up_kernels() -> None:
    """Load the numba kernels and the language identifier, so that forked workers share them."""
    raw_batch = _RawBatch("web", "plain", ["id"], ["Dette er norsk."], [""], ["file"], [1], [None])
    _filter_batch(raw_batch, SourceConfig(), FilterStatistics("source"))


def _read_batches(
    partition: InputPartition, readers: Mapping[str, DocumentReader], statistics: FilterStatistics
) -> Iterator[_RawBatch]:
    """Yield the documents in batches. Those that a reader rejects are only counted in `statistics`."""
    batch = _RawBatch("none")
    excluded_domains = partition.excluded_domains
    for name, reader in readers.items():
        path = reader.file.location
        profile = reader.profile
        for line_number, document in reader.read_documents():
            text, record_id, declared_language, rejection, category, raw_url = document
            if category is not None:
                statistics.selected_categories.add(category)
            document_id = "" if record_id is None else str(record_id)
            if not document_id or ("://" in document_id and redact_text(document_id) != document_id):
                document_id = f"{partition.source}/{name}:{line_number}"  # A redacted URL would not be unique.
            url = sanitize_url(raw_url) if raw_url else None
            statistics.url_count += url is not None
            if excluded_domains.domains and (excluded_domain := excluded_domains.find_match(extract_domain(url))):
                rejection = Rejection("excluded_domain", excluded_domain)
                text = ""  # Not even a sample of the site's text is stored.
            if rejection:
                _count_rejection(rejection, text, document_id, path, line_number, partition.config, statistics)
                continue
            is_full = batch.character_count > _MAX_BATCH_CHARACTERS or len(batch.ids) == _MAX_BATCH_DOCUMENTS
            if is_full or batch.profile != profile or batch.format != reader.format:
                if batch.ids:
                    yield batch
                batch = _RawBatch(profile, reader.format)
            batch.ids.append(document_id)
            batch.texts.append(text)
            batch.declared_languages.append(declared_language[:8] if isinstance(declared_language, str) else "")
            batch.paths.append(path)
            batch.line_numbers.append(line_number)
            batch.urls.append(url)
            batch.character_count += len(text)
    if batch.ids:
        yield batch


def _count_rejection(
    rejection: Rejection,
    text: str,
    document_id: str,
    path: str,
    line_number: int,
    config: SourceConfig,
    statistics: FilterStatistics,
) -> None:
    statistics.count_dropped(UNDETERMINED_LANGUAGE, rejection.reason)
    if statistics.needs_sample(rejection.reason):
        # The conversion to Arrow removes lone surrogates, which cannot be written as UTF-8.
        document_id, note = to_string_array([document_id, rejection.note]).to_pylist()
        excerpts = clean_texts(to_string_array([text[: 2 * MAX_SAMPLE_CHARACTERS]]))
        excerpt = mask_pii(excerpts, config.mask, is_reddit=True)[0].as_py()
        sample = {"id": document_id, "file": path, "line": line_number, "lang": UNDETERMINED_LANGUAGE, "text": excerpt}
        statistics.add_sample(rejection.reason, note, sample)


def _filter_batch(raw_batch: _RawBatch, config: SourceConfig, statistics: FilterStatistics) -> pa.RecordBatch:
    """Return the cleaned documents that pass the language and quality filters, with their hashes."""
    profile = raw_batch.profile
    texts = to_string_array(raw_batch.texts)
    is_code = profile == "code"
    listed_languages = config.languages or ()
    if not is_code:
        texts = clean_texts(texts, strip_markup=profile != "social", dehyphenate=profile == "library")
    texts = mask_pii(texts, config.mask, is_reddit=raw_batch.format == "reddit")
    tokens = tokenize_texts(texts)
    words = select_words(tokens)
    if is_code:
        languages = np.full(len(texts), SOURCE_CODE_LANGUAGE)
        signals = compute_code_signals(texts) | {"words": np.diff(words.offsets).astype(np.float64)}
    else:
        languages = identify_languages(texts, raw_batch.declared_languages, listed_languages)
        signals = compute_signals(tokens, languages, listed_languages)
    exact_hashes = np.fromiter(
        map(xxhash.xxh3_64_intdigest, texts.cast(pa.binary()).to_pylist()), np.uint64, len(texts)
    )
    columns = [
        to_string_array(raw_batch.ids),
        texts,
        raw_batch.paths,
        languages,
        to_string_array(raw_batch.urls),
        raw_batch.line_numbers,
        signals["words"].astype(np.int32),
        exact_hashes,
        *compute_band_hashes(words, exact_hashes),
    ]
    batch = pa.record_batch(columns, _CANDIDATE_SCHEMA)

    keep_mask = np.ones(len(batch), bool)
    statistics.drop_documents(batch, keep_mask, pc.binary_length(texts).to_numpy() == 0, "empty")
    if config.languages and not is_code:
        statistics.drop_documents(batch, keep_mask, ~np.isin(languages, config.languages), "language")
    for language in np.unique(languages[keep_mask]):
        language_mask = languages == language
        thresholds = resolve_thresholds(profile, language, config.thresholds, is_listed=language in listed_languages)
        for reason, threshold in thresholds.items():
            rule = RULES[reason]
            values = signals[rule.signal]
            drop_mask = language_mask & (values < threshold if rule.is_minimum else values > threshold)
            format_note = functools.partial(_format_threshold_note, values, threshold)
            statistics.drop_documents(batch, keep_mask, drop_mask, reason, format_note)
    batch = batch.filter(keep_mask)
    statistics.count_retained(batch)
    return batch


def _format_threshold_note(values: NDArray[np.float64], threshold: float, row_index: int) -> str:
    return f"{round(values[row_index], 3):g}, and the limit is {threshold:g}"
