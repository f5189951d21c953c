"""Maps each sample index to a sequence of the corpus, given source and language weights that change by phase.

Each pair of source and language is a stream, which yields all its sequences in shuffled order before it repeats one.
The streams are interleaved in proportion to their weights. Both steps are closed-form, so any sample can be read
without reading the preceding ones.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import Field

from norglm.config.base import Config
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import Manifest, Shard
from norglm.shards.document_shuffle import DocumentShuffler
from norglm.shards.order import permute_index
from norglm.shards.quotas import PhaseQuotas, count_stream_sequences
from norglm.shards.store import TokenSpan, TokenStream

Weight = Annotated[float, Field(ge=0, le=1000)]
ShuffleUnit = Literal["sequences", "documents"]


class MixtureWeightsConfig(Config):
    """The number of times that an epoch reads a document is its source's weight times its language's weight."""

    sources: dict[str, Weight] = {}
    """[Sampling weight](pretraining.md#mixtures) of each source, in repetitions per epoch: `weights.sources.news=2`."""
    languages: dict[str, Weight] = {}
    """Sampling weight of each language, which multiplies the source's weight. Unlisted languages have weight 1."""
    other_sources: Weight = 1.0
    """Sampling weight of the sources that `sources` does not list."""

    def get_weight(self, shard: Shard) -> float:
        return self.sources.get(shard.source, self.other_sources) * self.languages.get(shard.lang, 1.0)

    def check_names(self, manifest: Manifest, key: str) -> None:
        """Reject a nonzero weight for a source or language that the corpus lacks. `key` is this section's key."""
        corpus_names = {
            "sources": {shard.source for shard in manifest.shards} | manifest.by_source.keys(),
            "languages": {shard.lang for shard in manifest.shards},
        }
        for field_name, weights in (("sources", self.sources), ("languages", self.languages)):
            known_names = corpus_names[field_name]
            if unknown_names := sorted(name for name, weight in weights.items() if weight and name not in known_names):
                raise UserError(
                    f"{key}.{field_name}.{unknown_names[0]}: the corpus has only {', '.join(sorted(known_names))}. "
                    "Correct the name, or set its weight to 0."
                )


@dataclass(frozen=True)
class MixturePhase:
    key: str
    """The recipe key of `weights`, for error messages."""
    first_sample: int
    weights: MixtureWeightsConfig


class MixturePosition(NamedTuple):
    """How far each stream has been read after `sample_count` samples."""

    sample_count: int
    sequence_counts: dict[str, int]
    """The number of sequences read, by the stream's fingerprint."""


@dataclass(frozen=True)
class _SourceStream:
    """The training tokens of one source in one language."""

    first_shard: Shard
    tokens: TokenStream
    sequence_count: int
    shuffler: DocumentShuffler | None

    def derive_seed(self, mixture_seed: int) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.first_shard.source}/{self.first_shard.lang}".encode(), mixture_seed)

    def compute_fingerprint(self) -> str:
        """Identify the stream in any corpus that contains it. A branch stores this, so it must not change."""
        shard_fingerprints = [shard.fingerprint for shard in self.tokens.shards]
        return files.hash_values(self.first_shard.source, self.first_shard.lang, shard_fingerprints)


class DataMixture:
    """Random access to the training samples of a corpus.

    With a `position`, each stream continues from it, or from 0 if it is not listed. Earlier samples are undefined.
    """

    def __init__(
        self,
        corpus_directory: Path,
        manifest: Manifest,
        phases: Sequence[MixturePhase],
        sequence_length: int,
        seed: int,
        shuffle: ShuffleUnit = "sequences",
        position: MixturePosition | None = None,
    ) -> None:
        self._manifest = manifest
        self._sequence_length = sequence_length
        self._seed = seed
        shard_groups: dict[tuple[str, str], list[Shard]] = defaultdict(list)
        for shard in manifest.shards:
            if shard.split == "train":
                shard_groups[shard.source, shard.lang].append(shard)
        self._streams = []
        for _, shards in sorted(shard_groups.items()):
            tokens = TokenStream(corpus_directory, shards, manifest.dtype)
            sequence_count = max(len(tokens) - 1, 0) // sequence_length
            shuffler = DocumentShuffler(tokens, sequence_length) if shuffle == "documents" else None
            self._streams.append(_SourceStream(shards[0], tokens, sequence_count, shuffler))
        self.phase_quotas = [PhaseQuotas(phase.first_sample, self._compute_epoch_quotas(phase)) for phase in phases]
        self._count_offsets = [0] * len(self._streams)
        if position:
            self._count_offsets = [
                position.sequence_counts.get(fingerprint, 0) - count
                for fingerprint, count in self.compute_position(position.sample_count).sequence_counts.items()
            ]

    def compute_position(self, sample_count: int) -> MixturePosition:
        fingerprints = [stream.compute_fingerprint() for stream in self._streams]
        counts = self.count_sequences_per_stream(sample_count)
        return MixturePosition(sample_count, dict(zip(fingerprints, counts, strict=True)))

    def with_seed(self, seed: int) -> Self:
        """Return a copy that shuffles with `seed` and shares this mixture's token streams."""
        mixture = copy.copy(self)
        mixture._seed = seed
        return mixture

    def _compute_epoch_quotas(self, phase: MixturePhase) -> list[int]:
        """Return the number of sequences that each stream contributes to one epoch of `phase`."""
        phase.weights.check_names(self._manifest, phase.key)
        active_streams = [stream for stream in self._streams if phase.weights.get_weight(stream.first_shard)]
        if not active_streams:
            raise UserError(f"{phase.key} leave no training text. Set at least one weight above 0.")
        if not any(stream.sequence_count for stream in active_streams):
            max_token_count = max(len(stream.tokens) for stream in active_streams)
            raise UserError(
                f"data has {max_token_count:,} training tokens, too few for one sequence of "
                f"architecture.context={self._sequence_length}."
            )
        return [
            math.ceil(phase.weights.get_weight(stream.first_shard) * stream.sequence_count) for stream in self._streams
        ]

    def count_sequences_per_stream(self, sample_count: int) -> list[int]:
        """Return how many of the first `sample_count` samples come from each stream."""
        counts = count_stream_sequences(self.phase_quotas, sample_count)
        return [offset + count for offset, count in zip(self._count_offsets, counts, strict=True)]

    def read_sequences(self, sample_indices: Sequence[int]) -> NDArray[np.int64]:
        """Return the token ids of the samples, with shape (samples, sequence_length + 1)."""
        return np.stack([tokens.read_spans(spans) for tokens, spans in map(self.locate_sample, sample_indices)])

    def locate_sample(self, sample_index: int) -> tuple[TokenStream, list[TokenSpan]]:
        """Return the stream that a sample comes from, and the spans of its tokens in that stream."""
        counts_before = self.count_sequences_per_stream(sample_index)
        counts_after = self.count_sequences_per_stream(sample_index + 1)
        stream_index = next(index for index, count in enumerate(counts_after) if count > counts_before[index])
        stream = self._streams[stream_index]
        seed = stream.derive_seed(self._seed)
        if stream.shuffler:
            return stream.tokens, stream.shuffler.locate_sequence(counts_before[stream_index], seed)
        epoch, position = divmod(counts_before[stream_index], stream.sequence_count)
        sequence_index = permute_index(position, stream.sequence_count, seed, epoch)
        start = sequence_index * self._sequence_length
        return stream.tokens, stream.tokens.locate_spans(start, self._sequence_length + 1)

    def list_streams(self) -> list[tuple[str, str]]:
        """Return the source and language of each stream."""
        return [(stream.first_shard.source, stream.first_shard.lang) for stream in self._streams]

    def compute_epochs(self, sample_count: int) -> dict[str, float]:
        """Return the number of epochs over each source in the first `sample_count` samples."""
        consumed_tokens = Counter[str]()
        total_tokens = Counter[str]()
        for stream, sequence_count in zip(self._streams, self.count_sequences_per_stream(sample_count), strict=True):
            consumed_tokens[stream.first_shard.source] += sequence_count * self._sequence_length
            total_tokens[stream.first_shard.source] += len(stream.tokens)
        return {source: consumed_tokens[source] / token_count for source, token_count in total_tokens.items()}

    def find_repeated_sources(self, sample_count: int, max_epochs: float) -> dict[str, float]:
        """Return the epochs of each source that exceeds `max_epochs` in the first `sample_count` samples.

        In any other source, a language whose weight takes it over the limit is reported as `SOURCE/LANGUAGE`.
        """
        epochs = self.compute_epochs(sample_count)
        # Rounding ignores the excess from rounding a run up to a full step.
        repeated_sources = {source: count for source, count in epochs.items() if round(count, 2) > max_epochs}
        for stream, sequence_count in zip(self._streams, self.count_sequences_per_stream(sample_count), strict=True):
            shard = stream.first_shard
            epoch_count = sequence_count * self._sequence_length / max(len(stream.tokens), 1)
            if round(epoch_count, 2) > max_epochs and shard.source not in repeated_sources:
                repeated_sources[f"{shard.source}/{shard.lang}"] = epoch_count
        return repeated_sources
