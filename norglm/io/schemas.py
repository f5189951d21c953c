"""Schemas of the JSON files through which stages communicate. docs/formats.md describes them."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from norglm.errors import UserError
from norglm.io import files

Split = Literal["train", "validation"]
PowerBasis = Literal["TDP", "power limit", "assumed", "set by the user"]
UNDETERMINED_LANGUAGE = "und"
"""The language of a document that has none, or that was dropped before it was identified."""


class VersionedModel(BaseModel):
    """A JSON file with a format version. Increment the version for a change that older files do not satisfy."""

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format_version"]
            latest_version = cls.model_fields["format_version"].default
            if version > latest_version:
                raise UserError(f"{path} has format {version}, and this norglm reads {latest_version}. Upgrade it.")
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(f"{path} is corrupt, or was not written by norglm.") from error

    @classmethod
    def read_if_exists(cls, path: Path) -> Self | None:
        return cls.read(path) if path.is_file() else None

    def write(self, path: Path) -> None:
        files.write_text(path, self.model_dump_json(indent=2) + "\n")


class CorruptFileError(UserError):
    """A file that norglm wrote no longer has its original content."""


class _UntypedModel(VersionedModel, extra="allow"):
    pass


def read_stored_fields(path: Path) -> dict[str, Any]:
    """Read a file without its schema, for a layer that cannot import it. Return {} if the file does not exist."""
    model = _UntypedModel.read_if_exists(path)
    return model.model_dump() if model else {}


class DocumentCounts(BaseModel):
    """Document counts after filtering. `read` equals `kept` plus the sum of `dropped`, which is keyed by reason."""

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = {}

    def __add__(self, other: "DocumentCounts") -> "DocumentCounts":
        reasons = sorted(self.dropped | other.dropped)
        dropped = {reason: self.dropped.get(reason, 0) + other.dropped.get(reason, 0) for reason in reasons}
        return DocumentCounts(read=self.read + other.read, kept=self.kept + other.kept, dropped=dropped)


class DomainCounts(BaseModel):
    """The web domains of a set of documents."""

    documents: int = 0
    """The number of documents whose domain is known."""
    most_frequent: dict[str, int] = {}
    """The number of documents by domain, in descending order."""

    @classmethod
    def merge_counts(cls, parts: Iterable["DomainCounts"], max_domains: int) -> Self:
        """Sum `parts`, and keep the `max_domains` most frequent domains."""
        document_count = 0
        counts = Counter[str]()
        for part in parts:
            document_count += part.documents
            counts.update(part.most_frequent)
        return cls(documents=document_count, most_frequent=dict(counts.most_common(max_domains)))


class InputFile(BaseModel):
    path: str
    source: str
    format: str
    bytes: int
    fingerprint: str


class Shard(BaseModel):
    name: str
    split: Split
    source: str
    lang: str
    documents: int = 0
    words: int = 0
    tokens: int = 0
    unknown_tokens: int = 0
    fingerprint: str = ""


class TokenizerInfo(BaseModel):
    vocab_size: int
    eos_id: int
    fingerprint: str


class Manifest(VersionedModel):
    """`manifest.json` of a prepared corpus. It is written last, so its presence means that it is complete."""

    fingerprint: str
    """Fingerprint of the tokenizer and the shards, which are all that training depends on."""
    made_from: str
    """Fingerprint of the input files and the settings."""
    tokens: int
    documents: DocumentCounts
    by_source: dict[str, DocumentCounts]
    by_language: dict[str, DocumentCounts]
    licences: dict[str, str | None]
    domains: dict[str, DomainCounts] = {}
    """Keyed by source. A source without URLs is omitted."""
    excluded_domains: int = 0
    """The number of domains in `exclude_domains`."""
    decontaminated_against: dict[str, str]
    """Fingerprint of each benchmark file."""
    decontaminated_tasks: list[str] = []
    """The tasks whose test sets `decontaminate.against=noreval` removed."""
    tokenizer: TokenizerInfo
    tokens_per_word: dict[str, float]
    dtype: Literal["<u2", "<u4"]
    inputs: list[InputFile]
    shards: list[Shard]

    def count_tokens(self, split: Split) -> int:
        return sum(shard.tokens for shard in self.shards if shard.split == split)


class ParentRun(BaseModel):
    """A run whose output is the input of another run."""

    id: str
    path: str
    relative: str
    """The parent's path relative to the child's run directory."""
    last_step: int | None = None
    """The last step in the weights, if the input is in the parent's `exports/`."""


class RunInfo(VersionedModel):
    """`run.json`: the provenance of a run directory. `versions` and `hardware` are those of the latest launch."""

    stage: str
    """The value of a `Stage`. It is not validated, since a later release may add stages."""
    id: str
    created: str
    attempts: int
    """Number of launches."""
    versions: dict[str, str]
    hardware: dict[str, Any]
    inputs: dict[str, str]
    parents: dict[str, ParentRun] = {}
    """ParentRun runs, by the recipe key that names them."""
    outside: list[str] = []
    """Inputs that no known run produced."""
    hub_model: str | None = None
    """Hub id of the initial model, if that is not a local directory."""


class RunResult(VersionedModel):
    """The fields that every `result.json` has."""

    kwh: float = 0.0


BENCHMARK_PREFIX = "val_benchmark/"
"""The prefix of the keys `TASK/METRIC` in `metrics.jsonl`, which have the scores of `validation.benchmarks`."""


class TrainingResult(RunResult):
    """The fields that the `result.json` of every training run has."""

    parameters: int
    steps: int
    skipped_steps: int
    tokens: int
    val_loss: float
    tokens_per_s: float
    save_share: float
    """Ratio of the time spent waiting for checkpoints to the time spent in training steps."""


class Divergence(VersionedModel):
    """`diverged.json`, which a run has if its latest launch ended by diverging."""

    step: int
    symptom: str

    @staticmethod
    def get_path(run_directory: Path) -> Path:
        return run_directory / "diverged.json"


def get_predictions_path(run_directory: Path, task: str) -> Path:
    return run_directory / "predictions" / f"{task}.jsonl"


def find_prediction_files(run_directory: Path) -> dict[str, Path]:
    """Return the complete prediction files of an evaluation, by task."""
    return {path.stem: path for path in sorted(run_directory.glob("predictions/[!.]*.jsonl"))}
