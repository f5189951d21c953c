"""Maps between tokens and the bytes that they represent, for byte-level, WordPiece and SentencePiece tokenizers."""

import json
import re
from collections.abc import Callable

from tokenizers import Tokenizer

# A byte-level tokenizer represents a printable byte as itself, and the other bytes as the code points from 256 up.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
_BYTE_TO_CHARACTER = {byte: chr(byte) for byte in _PRINTABLE_BYTES}
_BYTE_TO_CHARACTER |= {byte: chr(256 + index) for index, byte in enumerate(_UNPRINTABLE_BYTES)}
_CHARACTER_TO_BYTE = {character: byte for byte, character in _BYTE_TO_CHARACTER.items()}


def _detect_token_format(tokenizer: Tokenizer) -> tuple[bool, str | None]:
    """Return whether `tokenizer` is byte-level, and its WordPiece subword prefix, such as `##`, if it has one."""
    definition = json.loads(tokenizer.to_str())
    return "ByteLevel" in json.dumps(definition["decoder"]), definition["model"].get("continuing_subword_prefix")


def get_token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Return the bytes that each token represents, indexed by token id. A special token represents none."""
    is_byte_level, subword_prefix = _detect_token_format(tokenizer)

    def decode_token(token: str) -> bytes:
        if is_byte_level:
            return bytes(_CHARACTER_TO_BYTE.get(character, 0) for character in token)
        if subword_prefix:
            return (token.removeprefix(subword_prefix) if token.startswith(subword_prefix) else f" {token}").encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    vocabulary = tokenizer.get_vocab()
    token_bytes = [b""] * (max(vocabulary.values()) + 1)
    for token, token_id in vocabulary.items():
        token_bytes[token_id] = decode_token(token)
    for token_id, added_token in tokenizer.get_added_tokens_decoder().items():
        token_bytes[token_id] = b"" if added_token.special else added_token.content.encode()
    return token_bytes


def create_fragment_encoder(tokenizer: Tokenizer) -> Callable[[bytes], list[int]]:
    """Return a function that encodes a text fragment without the prefix space that the start of a text would get."""
    is_byte_level, subword_prefix = _detect_token_format(tokenizer)

    def encode_fragment(fragment: bytes) -> list[int]:
        if is_byte_level:
            characters = "".join(_BYTE_TO_CHARACTER[byte] for byte in fragment)
            return [token.id for token in tokenizer.model.tokenize(characters)]
        text = fragment.decode(errors="ignore")
        if subword_prefix:
            return list(tokenizer.encode(text, add_special_tokens=False).ids)
        return [token.id for token in tokenizer.model.tokenize(text.replace(" ", "▁"))]

    return encode_fragment
