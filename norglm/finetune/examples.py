"""Tokenized examples, stored in flat buffers. As Python objects, each would take 500 bytes beyond its token ids."""

import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray

_RECORD_DTYPE = np.dtype(
    [
        ("group_hashes", np.uint64, 2),
        ("fingerprint", np.uint64),
        ("byte_offset", np.int64),
        ("token_count", np.int32),
        ("span_byte_count", np.int32),
        ("answer_length", np.int32),
        ("second_segment_start", np.int32),
        ("label", np.int32),
        ("source_index", np.int32),
        ("location_prefix_index", np.int32),
        ("location_number", np.int32),
        ("is_truncated", np.bool_),
    ]
)
_TOKEN_BYTES = np.dtype(np.int32).itemsize


class GroupHashes(NamedTuple):
    """The hashes of the text that identifies an example's group, as it is and after `normalize_text`."""

    exact: int
    normalized: int


class Example(NamedTuple):
    token_ids: NDArray[np.int32]
    """The prompt, followed in a generation task by the answer and the EOS token."""
    answer_length: int
    """The number of target tokens: those after the prompt, or in assistant turns. It is 0 in a classification task."""
    second_segment_start: int
    label: int
    """The class index. It is 0 in a generation task."""
    group_hashes: GroupHashes
    is_truncated: bool
    fingerprint: int
    packed_spans: bytes = b""
    """The start and stop of each assistant turn of a conversation, as int32."""
    source_index: int = 0
    """The position in the recipe's `data` of the files that the example is from."""
    source_location: str = ""
    """The file and the line or row, for `norglm inspect`."""

    @property
    def answer_spans(self) -> NDArray[np.int32]:
        """The start and stop in `token_ids` of each run of target tokens, with shape (count, 2)."""
        if self.packed_spans:
            return np.frombuffer(self.packed_spans, np.int32).reshape(-1, 2)
        return np.array([[len(self.token_ids) - self.answer_length, len(self.token_ids)]], np.int32)

    @property
    def target_positions(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(start, stop, dtype=np.int64) for start, stop in self.answer_spans])


class ExampleStore:
    """Keeps each example as a fixed-size record, and its token ids and spans in a second buffer."""

    def __init__(self) -> None:
        self._records = bytearray()
        self._payloads = bytearray()
        self._location_prefixes: list[str] = []

    def add_examples(self, examples: Iterable[Example]) -> "ExampleTable":
        """Store `examples`, and return them as a table."""
        start = len(self.get_records())
        for example in examples:
            # Consecutive locations differ only in their last number.
            prefix = example.source_location.rstrip(string.digits)
            if self._location_prefixes[-1:] != [prefix]:
                self._location_prefixes.append(prefix)
            record = (
                example.group_hashes,
                example.fingerprint,
                len(self._payloads),
                len(example.token_ids),
                len(example.packed_spans),
                example.answer_length,
                example.second_segment_start,
                example.label,
                example.source_index,
                len(self._location_prefixes) - 1,
                int(example.source_location[len(prefix) :] or -1),
                example.is_truncated,
            )
            self._records += np.array([record], _RECORD_DTYPE).tobytes()
            self._payloads += example.token_ids.tobytes() + example.packed_spans
        return ExampleTable(self, np.arange(start, len(self.get_records()), dtype=np.int32))

    def get_records(self) -> NDArray[np.void]:
        """Return a view of the records. No example can be added while it is referenced."""
        return np.frombuffer(self._records, _RECORD_DTYPE)

    def get_example(self, index: int) -> Example:
        record = dict(zip(_RECORD_DTYPE.names or (), self.get_records()[index].item(), strict=True))
        span_start = record["byte_offset"] + _TOKEN_BYTES * record["token_count"]
        location_suffix = str(record["location_number"]) if record["location_number"] >= 0 else ""
        return Example(
            token_ids=np.frombuffer(self._payloads[record["byte_offset"] : span_start], np.int32),
            answer_length=record["answer_length"],
            second_segment_start=record["second_segment_start"],
            label=record["label"],
            group_hashes=GroupHashes(*record["group_hashes"].tolist()),
            is_truncated=record["is_truncated"],
            fingerprint=record["fingerprint"],
            packed_spans=bytes(self._payloads[span_start : span_start + record["span_byte_count"]]),
            source_index=record["source_index"],
            source_location=self._location_prefixes[record["location_prefix_index"]] + location_suffix,
        )


@dataclass(frozen=True, eq=False)
class ExampleTable(Sequence[Example]):
    """The examples of `store` at `indices`, which may repeat. A slice, a mask or an index array selects a table."""

    store: ExampleStore
    indices: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Example]:
        return map(self.store.get_example, self.indices)

    @overload
    def __getitem__(self, key: int) -> Example: ...
    @overload
    def __getitem__(self, key: slice | NDArray[Any]) -> Self: ...
    def __getitem__(self, key: int | slice | NDArray[Any]) -> Example | Self:
        if isinstance(key, slice | np.ndarray):
            return type(self)(self.store, self.indices[key])
        return self.store.get_example(self.indices[key])

    def __add__(self, other: Self) -> Self:
        assert other.store is self.store
        return type(self)(self.store, np.concatenate([self.indices, other.indices]))

    def get_column(self, name: str) -> NDArray[Any]:
        """Return `token_count` or a numeric field of `Example`, for every example."""
        return self.store.get_records()[name][self.indices]
