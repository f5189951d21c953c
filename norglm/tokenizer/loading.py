"""Loads a model's tokenizer with transformers."""

from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from norglm.config import input_version
from norglm.io import files

_PROBE_TEXT = "Det er  år 1814,\nog hun sa:\n\n«ﬁnt»\t½"


def load_tokenizer(location: str, **options: Any) -> PreTrainedTokenizerBase:
    """Load the tokenizer at `location`. If its only definition is a `tokenizer.model`, match SentencePiece's ids.

    transformers' Llama class ignores that file's normalizer, and without byte fallback it then drops newlines.
    """
    tokenizer = AutoTokenizer.from_pretrained(location, **options)
    if input_version.get_rules().ignores_sentencepiece_normalizer:
        return tokenizer
    path = Path(tokenizer.init_kwargs.get("vocab_file") or "")
    if path.name != "tokenizer.model" or path.with_name("tokenizer.json").exists():
        return tokenizer
    try:
        expected_ids = SentencePieceProcessor(model_file=str(path)).encode(_PROBE_TEXT)
    except RuntimeError:  # tiktoken's files have the same name.
        return tokenizer
    if tokenizer.encode(_PROBE_TEXT, add_special_tokens=False) == expected_ids:
        return tokenizer
    options.pop("config", None)
    generic_tokenizer: PreTrainedTokenizerBase = TokenizersBackend.from_pretrained(location, **options)
    if generic_tokenizer.encode(_PROBE_TEXT, add_special_tokens=False) == expected_ids:
        return generic_tokenizer
    return tokenizer


def compute_tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash the vocabulary and the ids of a sample text. A serialized tokenizer would vary with the library version."""
    return files.hash_values(tokenizer.get_vocab(), tokenizer.encode(_PROBE_TEXT, verbose=False))
