"""Tokenizes a rendered chat template, in which only the template's own special tokens may become control tokens."""

from __future__ import annotations

import re
import uuid
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import AddedToken, Tokenizer

from norglm.errors import UserError

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedTokenizerBase

# No user's text contains these.
_ESCAPE_PREFIX = uuid.uuid4().hex
_SENTINEL_PREFIX = uuid.uuid4().hex[:16]


class ControlToken(NamedTuple):
    token_id: int
    start: int
    stop: int


class ControlTokenizer:
    """Call `escape_text` on the messages, `mark_control_tokens` on the rendered template, and then `encode_text`.

    A control token is replaced by a sentinel with the same flags, so the text beside it is tokenized as usual.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast:
            raise UserError(f"model: {tokenizer.name_or_path} needs a tokenizer.json.")
        self._text_tokenizer = copy_text_tokenizer(tokenizer)
        added_tokens = self._text_tokenizer.get_added_tokens_decoder()
        self._tokens = {token_id: token for token_id, token in added_tokens.items() if token.special}
        self._ids_by_text = {token.content: token_id for token_id, token in self._tokens.items()}
        longest_first = sorted(self._ids_by_text, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        sentinels = {
            token_id: AddedToken(
                _format_sentinel(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for token_id, token in self._tokens.items()
        }
        self._text_tokenizer.add_tokens(list(sentinels.values()))
        self._replacements = {
            self._text_tokenizer.token_to_id(sentinel.content): [token_id] for token_id, sentinel in sentinels.items()
        }
        if type(self._text_tokenizer.model).__name__ == "Unigram":  # It emits a special token as an ordinary piece.
            for token_id, token in self._tokens.items():
                if token_id != tokenizer.unk_token_id:
                    pieces = (piece for text in token.content for piece in self._text_tokenizer.model.tokenize(text))
                    self._replacements[token_id] = [piece.id for piece in pieces]

    def escape_text(self, text: str) -> str:
        """Replace the special-token text in a message with placeholders."""
        return self._pattern.sub(lambda match: f"{_ESCAPE_PREFIX}{self._ids_by_text[match[0]]}_", text)

    def mark_control_tokens(self, text: str) -> str:
        """Replace the special tokens in `text` with sentinels, and restore the text that `escape_text` replaced."""
        text = self._pattern.sub(lambda match: _format_sentinel(self._ids_by_text[match[0]]), text)
        return re.sub(rf"{_ESCAPE_PREFIX}(\d+)_", lambda match: self._tokens[int(match[1])].content, text)

    def find_control_tokens(self, marked_text: str) -> list[ControlToken]:
        matches = re.finditer(rf"<{_SENTINEL_PREFIX}(\d+)>", marked_text)
        return [ControlToken(int(match[1]), *match.span()) for match in matches]

    def encode_text(self, marked_text: str) -> tuple[list[int], list[int]]:
        """Return the token ids of `marked_text`, and the position in it at which each token ends."""
        encoding = self._text_tokenizer.encode(marked_text, add_special_tokens=False)
        token_ids: list[int] = []
        end_offsets: list[int] = []
        for encoded_id, (_, end_offset) in zip(encoding.ids, encoding.offsets, strict=True):
            for token_id in self._replacements.get(encoded_id, (encoded_id,)):
                token_ids.append(token_id)
                end_offsets.append(end_offset)
        return token_ids, end_offsets


def copy_text_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """Return a copy of the backend that encodes special tokens as plain text, and neither truncates nor pads."""
    text_tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    text_tokenizer.no_truncation()
    text_tokenizer.no_padding()
    text_tokenizer.encode_special_tokens = True
    return text_tokenizer


def _format_sentinel(token_id: int) -> str:
    return f"<{_SENTINEL_PREFIX}{token_id}>"
