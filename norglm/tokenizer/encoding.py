"""Encodes documents in bulk, with fastokens if it reproduces the ids of tokenizers, which is many times slower."""

import itertools
import json
from pathlib import Path

import fastokens
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_IdsAndOffsets = tuple[NDArray[np.uint32], NDArray[np.int64]]
"""The concatenated token ids of n texts, and the n + 1 offsets of the texts in them."""

_PROBE_TEXTS = [
    "Blåbær, «Ærlig talt» – 12 345,67 kr!\n\n  Sámi: čđŋšŧž\tÜber... it's ÅÄÖ ﬁ ½ 😀 日本語 <email> x",
    " a  b\n",
]


class DocumentEncoder:
    """Encodes documents with the tokenizer in `directory`. Special tokens inside a text are encoded as plain text."""

    def __init__(self, directory: Path, eos_token_id: int) -> None:
        path = directory / "tokenizer.json"
        self._eos_token_id = eos_token_id
        self._hf_tokenizer = Tokenizer.from_file(str(path))
        self._hf_tokenizer.encode_special_tokens = True  # A document that contains the EOS string must not end there.
        self._prefix_ids = self._find_prefix_ids()

        model = json.loads(path.read_bytes())["model"]
        unk_token = model.get("unk_token") or ""
        self.unk_token_id: int | None = model.get("unk_id", self._hf_tokenizer.token_to_id(unk_token))
        added_tokens = self._hf_tokenizer.get_added_tokens_decoder()
        special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        self._special_ids = list(special_ids - {self.unk_token_id} | {eos_token_id})

        try:
            self._fastokens_tokenizer = fastokens.Tokenizer.from_file(str(path))
        except ValueError:  # fastokens supports only BPE.
            self._fastokens_tokenizer = None
        if self._fastokens_tokenizer:
            expected_ids, _ = self._encode_with_tokenizers(_PROBE_TEXTS)
            actual_ids, _ = self._encode_with_fastokens(_PROBE_TEXTS)
            if not np.array_equal(actual_ids, expected_ids):
                self._fastokens_tokenizer = None

    def encode_documents(self, texts: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Return the concatenated token ids of `texts`, and the length of each document in tokens.

        Each document starts with the tokenizer's own prefix, such as `<s>`, and ends with the EOS token.
        """
        encode = self._encode_with_fastokens if self._fastokens_tokenizer else self._encode_with_tokenizers
        token_ids, offsets = encode(texts)
        for special_id in np.unique(token_ids[np.isin(token_ids, self._special_ids)]).tolist():
            token_ids, offsets = self._split_special_token(special_id, token_ids, offsets)
        inserted_ids = [*self._prefix_ids, self._eos_token_id]
        positions = np.column_stack([*[offsets[:-1]] * len(self._prefix_ids), offsets[1:]])
        token_ids = np.insert(token_ids, positions.ravel(), np.tile(inserted_ids, len(texts)))
        return token_ids, np.diff(offsets) + len(inserted_ids)

    def _find_prefix_ids(self) -> list[int]:
        """Return the special tokens, other than EOS, that the tokenizer puts before a text."""
        encoding = self._hf_tokenizer.encode("a")
        prefix_length = encoding.special_tokens_mask.index(0) if 0 in encoding.special_tokens_mask else 0
        return [token_id for token_id in encoding.ids[:prefix_length] if token_id != self._eos_token_id]

    def _split_special_token(
        self, special_id: int, token_ids: NDArray[np.uint32], offsets: NDArray[np.int64]
    ) -> _IdsAndOffsets:
        """Replace `special_id` with the ids of its characters. A Unigram model emits it as an ordinary piece."""
        character_ids = [
            token.id
            for character in self._hf_tokenizer.id_to_token(special_id) or ""
            for token in self._hf_tokenizer.model.tokenize(character)
            if token.id != special_id
        ]
        positions = np.flatnonzero(token_ids == special_id)
        token_ids = np.insert(
            token_ids, np.repeat(positions, len(character_ids)), np.tile(character_ids, len(positions))
        )
        offsets = offsets + (len(character_ids) - 1) * np.searchsorted(positions, offsets)
        return token_ids[token_ids != special_id], offsets

    def _encode_with_fastokens(self, texts: list[str]) -> _IdsAndOffsets:
        assert self._fastokens_tokenizer
        token_ids, offsets = self._fastokens_tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        return np.frombuffer(token_ids, "<u4"), np.frombuffer(offsets, "<u8").astype(np.int64)

    def _encode_with_tokenizers(self, texts: list[str]) -> _IdsAndOffsets:
        sequences = [encoding.ids for encoding in self._hf_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(itertools.chain.from_iterable(sequences), np.uint32), np.cumsum([0, *map(len, sequences)])
