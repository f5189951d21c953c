"""The decoded batch that `norglm inspect` prints."""

import re
from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

from norglm.io.schemas import VersionedModel

# A terminal would interpret control characters, and these would also reorder the text around them.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LOSS_START = "⟦"
_LOSS_END = "⟧"


class DocumentPart(BaseModel):
    """The tokens of one document that are in a sequence."""

    id: str | None
    """The id in the corpus's `documents/`, or None if that file is unavailable."""
    shard: str
    index: int
    """The index of the document in its shard."""
    start: int
    """The position in the document of the first of these tokens."""
    token_count: int
    text: str


class PretrainSequence(BaseModel):
    source: str
    language: str
    documents: list[DocumentPart]
    token_ids: list[int]
    """One more than `architecture.context`. All but the first are targets."""

    def format_text(self) -> str:
        lines = [f"{self.source}, {self.language}"]
        for document in self.documents:
            name = document.id or f"{document.index} of shard {document.shard}"
            last_position = document.start + document.token_count - 1
            lines += [f"--- Document {name}, tokens {document.start:,} to {last_position:,}", document.text]
        return "\n".join(lines)


class TextSegment(BaseModel):
    text: str
    has_loss: bool


class FinetuneSequence(BaseModel):
    source: str
    """The file and the line or row of the example, followed in DPO by `chosen` or `rejected`."""
    segments: list[TextSegment]
    label: str | None
    """The class in a classification task, whose loss is on no token."""
    is_truncated: bool
    token_ids: list[int]
    loss_mask: list[bool]
    """Whether each of `token_ids` is a target of the loss."""

    def format_text(self) -> str:
        details = [self.source, f"{len(self.token_ids):,} tokens"]
        details.append(f"{sum(self.loss_mask):,} with loss" if self.label is None else f"class {self.label}")
        if self.is_truncated:
            details.append("truncated")
        texts = (f"{_LOSS_START}{part.text}{_LOSS_END}" if part.has_loss else part.text for part in self.segments)
        return f"{', '.join(details)}\n{''.join(texts)}"


class Batch(VersionedModel):
    step: int
    total_steps: int
    skipped: bool = False
    """Whether the step is in `train.skip_steps`."""
    loss: float | None = None
    """The logged loss, if the run has taken the step."""
    loss_spike: bool = False
    sequences: Sequence[PretrainSequence | FinetuneSequence]
    notes: list[str] = []

    def format_text(self) -> str:
        summary = f"Step {self.step:,} of {self.total_steps:,}: {len(self.sequences):,} sequences"
        if self.loss is not None:
            summary += f", loss {self.loss:.3f}"
        if self.loss_spike:
            summary += ", a loss spike"
        if self.skipped:
            summary += ", skipped by train.skip_steps"
        sources = Counter(sequence.source for sequence in self.sequences if isinstance(sequence, PretrainSequence))
        legend = f"The tokens between {_LOSS_START} and {_LOSS_END} carry loss."
        if sources:
            legend = "Sources: " + ", ".join(f"{source} {count:,}" for source, count in sources.most_common())
        elif any(isinstance(sequence, FinetuneSequence) and sequence.label for sequence in self.sequences):
            legend = "The loss is on each sequence's class."
        paragraphs = ["\n".join([summary, legend, *self.notes])]
        paragraphs += [f"=== Sequence {index}: {item.format_text()}" for index, item in enumerate(self.sequences, 1)]
        return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], "\n\n".join(paragraphs))
