"""The layout of a corpus directory, and the records that make each step resumable.

Each completed unit of work writes a record, whose `key` is a fingerprint of all its inputs. The work is repeated if
and only if that key changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from norglm.corpus.config import FormatName
from norglm.corpus.inputs import InputPartition
from norglm.corpus.text.quality import Profile
from norglm.io import files
from norglm.io.schemas import CorruptFileError, DocumentCounts, DomainCounts, Shard, VersionedModel

StepName = Literal["filter", "select", "shards"]

# Incrementing this makes `prepare` rebuild every stored corpus, after which the runs that train on one cannot resume.
_FILTERS_VERSION = 1


class StepRecord(VersionedModel):
    key: str

    @classmethod
    def read_if_valid(cls, path: Path) -> Self | None:
        """Return None if the file is missing or corrupt, so that the work is repeated."""
        try:
            return cls.read(path)
        except (FileNotFoundError, CorruptFileError):
            return None


class InputFileRecord(BaseModel):
    path: str
    bytes: int
    stamp: str
    """The `DataFile.version` at the time of reading."""
    fingerprint: str
    format: FormatName


class FilterRecord(StepRecord):
    """The result of filtering one partition. Its `kept` counts are the candidates for deduplication."""

    files: dict[str, InputFileRecord]
    profile: Profile
    by_language: dict[str, DocumentCounts]
    selected_categories: list[str] | None = None
    """The document types and subreddits that the recipe's patterns matched. None in records of version 0.1.0."""
    url_count: int = 0
    """The number of documents that were read with a URL."""

    @property
    def candidate_count(self) -> int:
        return sum(counts.kept for counts in self.by_language.values())

    @staticmethod
    def compute_key(partition: InputPartition, fingerprints: Sequence[str]) -> str:
        values = [_FILTERS_VERSION, partition.config.model_dump(), list(partition.files), fingerprints]
        if partition.excluded_domains.fingerprint:  # Without it, the key is that of version 0.1.0.
            values.append(partition.excluded_domains.fingerprint)
        return files.hash_values(*values)

    def refresh_file_versions(self, partition: InputPartition) -> Self:
        """Return a copy with the current paths and versions, so that touched or moved files are not hashed again."""
        file_records = {}
        for name, file_record in self.files.items():
            file = partition.files[name]
            file_records[name] = file_record.model_copy(update={"path": file.location, "stamp": file.version})
        return self.model_copy(update={"files": file_records})

    def matches_partition(self, partition: InputPartition) -> bool:
        """Return whether the settings and the file contents of `partition` are those that this record was made from."""
        fingerprints = []
        for name, file in partition.files.items():
            file_record = self.files.get(name)
            if file_record is None or file_record.bytes != file.size:
                return False
            is_unmodified = (file_record.path, file_record.stamp) == (file.location, file.version)
            fingerprints.append(file_record.fingerprint if is_unmodified else file.compute_fingerprint())
        return self.key == self.compute_key(partition, fingerprints)


class LanguageStatistics(BaseModel):
    """The size of the kept documents in one language, and the range of their `draw` values."""

    characters: int = 0
    lowest_draw: float = 1.0
    highest_draw: float = 0.0

    def __add__(self, other: "LanguageStatistics") -> "LanguageStatistics":
        return LanguageStatistics(
            characters=self.characters + other.characters,
            lowest_draw=min(self.lowest_draw, other.lowest_draw),
            highest_draw=max(self.highest_draw, other.highest_draw),
        )


class SelectRecord(StepRecord):
    """The result of deduplicating and decontaminating one partition."""

    verdicts: str
    """A fingerprint of the inputs that affect this partition's output. If it is unchanged, only `key` is updated."""
    content: str
    """A fingerprint of the kept documents."""
    by_language: dict[str, DocumentCounts]
    extents: dict[str, LanguageStatistics]
    """Keyed by language."""
    domains: DomainCounts = DomainCounts()


class TokenizerRecord(StepRecord):
    fingerprint: str


class EncodeRecord(StepRecord):
    shards: list[Shard]


@dataclass(frozen=True)
class Workspace:
    """The paths in a corpus directory."""

    root: Path

    @property
    def manifest_path(self) -> Path:
        return self.root / "manifest.json"

    @property
    def tokenizer_directory(self) -> Path:
        return self.root / "tokenizer"

    @property
    def dropped_directory(self) -> Path:
        return self.root / "dropped"

    @property
    def steps_directory(self) -> Path:
        return self.root / "steps"

    def get_record_path(self, step: StepName, partition_name: str) -> Path:
        return self.steps_directory / step / f"{partition_name}.json"

    def get_samples_path(self, step: StepName, partition_name: str) -> Path:
        return self.steps_directory / step / f"{partition_name}.jsonl"

    def get_candidates_path(self, partition_name: str) -> Path:
        """Return the path of the documents that passed the filters, before deduplication."""
        return self.steps_directory / "filter" / f"{partition_name}.parquet"

    def get_documents_path(self, partition_name: str) -> Path:
        return self.root / "documents" / f"{partition_name}.parquet"
