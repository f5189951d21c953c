"""Fingerprints of the examples that a model was trained on, and their overlap with other examples."""

import base64
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from norglm.io.schemas import VersionedModel

FILE_NAME = ".norglm-examples.json"


def normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def compute_fingerprint(fields: Mapping[str, str]) -> int:
    """Hash an example's input. Its target, the prompt template, and the fields' names and order have no effect."""
    return hash_text("\n".join(sorted(filter(None, map(normalize_text, fields.values())))))


class Overlap(BaseModel):
    """The overlap of evaluation and training data. The default means unknown, as in results of release 0.1.0."""

    count: int = 0
    """The number of evaluated examples that are in the training data."""
    is_complete: bool = False
    """False if some training data is unknown, so that `count` is a lower bound."""

    def format_note(self, noun: str = "examples") -> str:
        if self.count:
            count = f"{self.count:,}" if self.is_complete else f"At least {self.count:,}"
            return f"{count} of the {noun} are also trained on, which inflates their scores."
        if self.is_complete:
            return f"None of the {noun} is in the fine-tuning data."
        return f"The overlap of the {noun} with the training data is unknown."

    def format_warnings(self, noun: str) -> list[str]:
        return [self.format_note(noun)] if self.count or not self.is_complete else []


class TrainingExamples(VersionedModel):
    """The training examples of a model and its ancestors. Changing `compute_fingerprint` needs a new version."""

    is_complete: bool = True
    """False if the data of any fine-tuning or RLHF run in the lineage is unknown."""
    fingerprints: str = Field("", repr=False)
    """Sorted little-endian uint64 values, in base64."""

    @cached_property
    def _array(self) -> NDArray[np.uint64]:
        return np.frombuffer(base64.b64decode(self.fingerprints), "<u8")

    def contains(self, fingerprint: int) -> bool:
        index = self._array.searchsorted(np.uint64(fingerprint))
        return bool(index < len(self._array) and int(self._array[index]) == fingerprint)

    def add_fingerprints(self, fingerprints: Iterable[int]) -> Self:
        """Return a copy that also contains `fingerprints`."""
        union = np.union1d(self._array, np.fromiter(fingerprints, np.uint64)).astype("<u8")
        return type(self)(is_complete=self.is_complete, fingerprints=base64.b64encode(union.tobytes()).decode())

    def merge(self, other: Self) -> Self:
        merged = self.add_fingerprints(other._array)
        merged.is_complete &= other.is_complete
        return merged

    def count_overlap(self, fingerprints: Iterable[int]) -> Overlap:
        return Overlap(count=sum(map(self.contains, fingerprints)), is_complete=self.is_complete)

    def write_to_exports(self, run_directory: Path) -> None:
        for directory in filter(Path.is_dir, (run_directory / "model", run_directory / "adapter")):
            self.write(directory / FILE_NAME)
