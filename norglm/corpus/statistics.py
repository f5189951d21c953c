"""Counts kept and dropped documents, and samples the dropped ones, for one partition and for the whole corpus."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from norglm.corpus.inputs import get_source_name
from norglm.corpus.reading import INVALID_RECORD_HINTS
from norglm.corpus.workspace import FilterRecord, SelectRecord, StepName, Workspace
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import DocumentCounts, DomainCounts, Shard

SAMPLES_PER_PARTITION = 10
MAX_SAMPLE_CHARACTERS = 1000
_SAMPLES_PER_SOURCE = 20
_DOMAINS_PER_SOURCE = 100
_NO_DROP_REASON = ""  # Kept documents are counted under this reason.
_EMPTY_CORPUS_HINTS = {
    "language": "Add the `lang` of the samples to languages=, or for source code set profile=code.",
    "too_short": "profile=social suits short texts, and profile=none disables the quality rules.",
    "contaminated": "Check that decontaminate.against does not name the input itself.",
    "excluded_domain": "Check exclude_domains.",
    "empty": "Check text_field.",
}

DroppedSample = dict[str, Any]


class FilterStatistics:
    """Counts one partition's documents by language and drop reason, and samples the first few for each reason."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._counts = Counter[tuple[str, str]]()
        self._samples: dict[str, list[DroppedSample]] = defaultdict(list)
        self.selected_categories: set[str] = set()
        self.url_count = 0

    def count_dropped(self, language: str, reason: str) -> None:
        self._counts[language, reason] += 1

    def count_retained(self, batch: pa.RecordBatch) -> None:
        self._count_languages(batch["lang"], _NO_DROP_REASON)

    def _count_languages(self, languages: pa.Array, reason: str) -> None:
        for entry in pc.value_counts(languages).to_pylist():
            self._counts[entry["values"], reason] += entry["counts"]

    def needs_sample(self, reason: str) -> bool:
        return len(self._samples[reason]) < SAMPLES_PER_PARTITION

    def add_sample(self, reason: str, note: str, document: Mapping[str, Any]) -> None:
        sample = {"reason": reason, "note": note, "source": self._source}
        sample |= {key: document[key] for key in ("file", "line", "id", "lang")}
        sample["text"] = document["text"][:MAX_SAMPLE_CHARACTERS]
        self._samples[reason].append(sample)

    def drop_documents(
        self,
        batch: pa.RecordBatch,
        keep_mask: NDArray[np.bool_],
        drop_mask: NDArray[np.bool_],
        reason: str,
        format_note: Callable[[int], str] = lambda _: "",
    ) -> None:
        """Clear `keep_mask` in place where `drop_mask` is set, and count those documents under `reason`.

        A document that was already dropped keeps its first reason. `format_note` maps a row index to a sample's note.
        """
        row_indices = np.flatnonzero(keep_mask & drop_mask)
        if len(row_indices):
            keep_mask[row_indices] = False
            self._count_languages(batch["lang"].take(row_indices), reason)
            for row_index in row_indices[: SAMPLES_PER_PARTITION - len(self._samples[reason])].tolist():
                self.add_sample(reason, format_note(row_index), batch.slice(row_index, 1).to_pylist()[0])

    def get_counts_by_language(self) -> dict[str, DocumentCounts]:
        by_language: dict[str, DocumentCounts] = defaultdict(DocumentCounts)
        for (language, reason), count in sorted(self._counts.items()):
            if reason == _NO_DROP_REASON:
                by_language[language] += DocumentCounts(read=count, kept=count)
            else:
                by_language[language] += DocumentCounts(read=count, dropped={reason: count})
        return dict(by_language)

    def write_samples(self, path: Path) -> None:
        files.write_json_lines(path, (sample for samples in self._samples.values() for sample in samples))


@dataclass
class CorpusStatistics:
    """Aggregates the step records of all partitions, which are keyed by partition name."""

    workspace: Workspace
    filter_records: Mapping[str, FilterRecord]
    select_records: Mapping[str, SelectRecord] = field(default_factory=dict)

    def compute_totals(self) -> tuple[dict[str, DocumentCounts], dict[str, DocumentCounts]]:
        """Return the document counts by source and by language."""
        by_source = {get_source_name(name): DocumentCounts() for name in self.filter_records}
        by_language: dict[str, DocumentCounts] = defaultdict(DocumentCounts)
        for name in self.filter_records:
            for language, counts in self._combine_step_counts(name).items():
                by_source[get_source_name(name)] += counts
                by_language[language] += counts
        return by_source, dict(sorted(by_language.items()))

    def count_domains(self) -> dict[str, DomainCounts]:
        """Return the most frequent domains of each source that has URLs."""
        counts_by_source: dict[str, list[DomainCounts]] = defaultdict(list)
        for name, record in self.select_records.items():
            if record.domains.documents:
                counts_by_source[get_source_name(name)].append(record.domains)
        return {
            source: DomainCounts.merge_counts(counts, _DOMAINS_PER_SOURCE)
            for source, counts in counts_by_source.items()
        }

    def _combine_step_counts(self, partition_name: str) -> dict[str, DocumentCounts]:
        """Return a partition's counts by language, over the filter step and, if it has run, the select step."""
        by_language = dict(self.filter_records[partition_name].by_language)
        if partition_name in self.select_records:
            for language, select_counts in self.select_records[partition_name].by_language.items():
                filter_counts = by_language[language]
                by_language[language] = DocumentCounts(
                    read=filter_counts.read, kept=select_counts.kept, dropped=(filter_counts + select_counts).dropped
                )
        return by_language

    def write_samples(self) -> dict[str, list[DroppedSample]]:
        """Write the first samples of each source to `dropped/REASON.jsonl`, and return them by reason."""
        samples_by_reason = self._collect_samples()
        with files.write_atomically(self.workspace.dropped_directory, _find_sample_files) as temporary_directory:
            temporary_directory.mkdir()
            for reason, samples in samples_by_reason.items():
                (temporary_directory / f"{reason}.jsonl").write_bytes(b"".join(map(files.encode_json_line, samples)))
        return samples_by_reason

    def _collect_samples(self) -> dict[str, list[DroppedSample]]:
        samples_by_reason: dict[str, list[DroppedSample]] = defaultdict(list)
        sample_counts = Counter[tuple[str, str]]()
        records_by_step: dict[StepName, Mapping[str, FilterRecord | SelectRecord]] = {
            "filter": self.filter_records,
            "select": self.select_records,
        }
        for step, records in records_by_step.items():
            for name, record in records.items():
                source = get_source_name(name)
                reasons = {reason for counts in record.by_language.values() for reason in counts.dropped}
                if all(sample_counts[source, reason] >= _SAMPLES_PER_SOURCE for reason in reasons):
                    continue
                for sample in map(orjson.loads, self.workspace.get_samples_path(step, name).read_bytes().splitlines()):
                    sample_counts[source, sample["reason"]] += 1
                    if sample_counts[source, sample["reason"]] <= _SAMPLES_PER_SOURCE:
                        samples_by_reason[sample["reason"]].append(sample)
        return samples_by_reason

    def check_counts(self, max_bad_share: float) -> None:
        """Reject a source whose fraction of invalid records exceeds `max_bad_share`, and an empty corpus."""
        by_source, _ = self.compute_totals()
        dropped_directory = self.workspace.dropped_directory
        for source, counts in by_source.items():
            invalid_counts = Counter(
                {reason: count for reason, count in counts.dropped.items() if reason in INVALID_RECORD_HINTS}
            )
            if invalid_counts.total() and invalid_counts.total() / counts.read > max_bad_share:
                reason = invalid_counts.most_common(1)[0][0]
                first_sample = next(sample for sample in self.write_samples()[reason] if sample["source"] == source)
                raise UserError(
                    f"{invalid_counts.total():,} of the {counts.read:,} records of {source} are invalid "
                    f"({_format_reasons(invalid_counts)}), the first in {first_sample['file']}, line "
                    f"{first_sample['line']}. {INVALID_RECORD_HINTS[reason]} {dropped_directory} has samples. "
                    f"To skip these records, raise max_bad_share from {max_bad_share:g}."
                )
        total_counts = sum(by_source.values(), DocumentCounts())
        if not total_counts.read:
            raise UserError("input contains no text: its files are empty.")
        if not total_counts.kept:
            self.write_samples()
            reason_counts = Counter(total_counts.dropped)
            hint = _EMPTY_CORPUS_HINTS.get(reason_counts.most_common(1)[0][0], "docs/cleaning.md explains each reason.")
            raise UserError(
                f"None of the {total_counts.read:,} documents was kept ({_format_reasons(reason_counts)}). "
                f"{dropped_directory} has samples. {hint}"
            )


def compute_tokens_per_word(shards: Sequence[Shard]) -> dict[str, float]:
    """Return the tokenizer's fertility for each language. EOS tokens are not counted."""
    token_counts = Counter[str]()
    word_counts = Counter[str]()
    for shard in shards:
        token_counts[shard.lang] += shard.tokens - shard.documents
        word_counts[shard.lang] += shard.words
    return {
        language: round(token_counts[language] / word_count, 3)
        for language, word_count in word_counts.most_common()
        if word_count
    }


def _find_sample_files(directory: Path) -> Iterator[Path]:
    """Yield the generated files. Unlike a user's file, each contains samples of the reason that it is named after."""
    for path in directory.glob("*.jsonl"):
        if b'"reason": %b' % orjson.dumps(path.stem) in path.read_bytes():
            yield path


def _format_reasons(reason_counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.most_common(4))
