"""`training_data.json`: what a pretraining run samples from its corpus, which may be updated or deleted later."""

from collections import Counter
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from norglm.io import files
from norglm.io.schemas import DomainCounts, Manifest, VersionedModel
from norglm.shards.quotas import PhaseQuotas, count_stream_sequences

FILE_NAME = "training_data.json"


class SourceSummary(BaseModel):
    fingerprint: str = ""
    """Identifies the source's training shards in any corpus that contains them."""
    licence: str | None
    documents: int
    """The number of documents in both splits."""
    tokens: dict[str, int]
    """The number of tokens in the training split, by language."""
    domains: DomainCounts


class SamplingPlan(BaseModel):
    """Gives the tokens that a run has sampled at any step, without its corpus."""

    streams: list[tuple[str, str]]
    """The source and language of each quota in `phases`."""
    phases: list[PhaseQuotas]
    batch_size: int
    sequence_length: int
    step_ranges: list[tuple[int, int]]
    """The inclusive ranges of the steps that the run trains, which excludes inherited and skipped steps."""

    def count_tokens(self, last_step: int | None) -> dict[str, Counter[str]]:
        """Return the tokens by source and language, up to and including `last_step`. None includes all steps."""
        token_counts = {source: Counter[str]() for source, _ in self.streams}
        for first_step, range_end in self.step_ranges:
            end_step = range_end if last_step is None else min(range_end, last_step)
            if end_step < first_step:
                break
            start_counts = count_stream_sequences(self.phases, (first_step - 1) * self.batch_size)
            end_counts = count_stream_sequences(self.phases, end_step * self.batch_size)
            for (source, language), start, end in zip(self.streams, start_counts, end_counts, strict=True):
                token_counts[source][language] += (end - start) * self.sequence_length
        return {source: +counts for source, counts in token_counts.items() if counts.total()}


class InheritedData(BaseModel):
    """The training data of a branch's parent, which may be deleted later."""

    run_id: str
    run_name: str
    last_step: int
    data: "TrainingData"


class TrainingData(VersionedModel):
    sources: dict[str, SourceSummary]
    excluded_domains: int
    sampling: SamplingPlan | None = None
    """None if it is unknown."""
    flops_per_token: float | None = None
    """The floating-point operations, as MFU counts them."""
    parent: InheritedData | None = None

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Summarize the sources that have training tokens."""
        sources = {}
        for source, counts in manifest.by_source.items():
            shards = [shard for shard in manifest.shards if (shard.source, shard.split) == (source, "train")]
            token_counts = Counter[str]()
            for shard in shards:
                token_counts[shard.lang] += shard.tokens
            if token_counts:
                sources[source] = SourceSummary(
                    fingerprint=files.hash_values([shard.fingerprint for shard in shards]),
                    licence=manifest.licences.get(source),
                    documents=counts.kept,
                    tokens=token_counts,
                    domains=manifest.domains.get(source, DomainCounts()),
                )
        return cls(sources=sources, excluded_domains=manifest.excluded_domains)

    @classmethod
    def read_from_run(cls, run_directory: Path) -> Self | None:
        return cls.read_if_exists(run_directory / FILE_NAME)

    def write_to_run(self, run_directory: Path) -> None:
        self.write(run_directory / FILE_NAME)
