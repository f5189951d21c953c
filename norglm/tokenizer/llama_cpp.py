"""The tokenizers that llama.cpp reproduces. It reads a vocabulary and merges, but its pre-tokenizers are built in."""

import json
from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM_PATTERN = r" ?[^(\s|.,!?…。，、।۔،)]+"
LLAMA3_PATTERN = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
_QWEN2_PATTERN = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE

SPLIT_PATTERNS = {
    "gpt-2": [_GPT2_PATTERN],
    "smollm": [_DIGIT, _GPT2_PATTERN],
    "smaug-bpe": [LLAMA3_PATTERN],
    "llama-bpe": [LLAMA3_PATTERN],
    "qwen2": [_QWEN2_PATTERN],
    "bloom": [_BLOOM_PATTERN],
    "viking": [_BLOOM_PATTERN, _DIGIT],
}
"""The patterns that split a text, in order, by the name in `tokenizer.ggml.pre`. See llama.cpp's llama-vocab.cpp."""
_NAMES_THAT_IGNORE_MERGES = ("llama-bpe",)


class UnsupportedTokenizerError(ValueError):
    """llama.cpp would produce other token ids. The message is a clause that gives the reason."""


def find_pre_tokenizer_name(definition: dict[str, Any]) -> str:
    """Return the name with which llama.cpp tokenizes NFC text as `definition`, the contents of a tokenizer.json."""
    model = definition["model"]
    steps = _flatten_sequence(definition["pre_tokenizer"], "pretokenizers")
    if model["type"] != "BPE" or not steps or steps[-1]["type"] != "ByteLevel":
        raise UnsupportedTokenizerError(f"it is a {model['type']} tokenizer that is not byte-level BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise UnsupportedTokenizerError(f"it sets {key}={model[key]!r}, which llama.cpp lacks")
    for normalizer in list_normalizers(definition):
        if normalizer != "NFC":
            raise UnsupportedTokenizerError(f"it has the normalizer {normalizer}, which llama.cpp lacks")
    for token in definition["added_tokens"]:
        for key in ("lstrip", "rstrip", "single_word"):
            if token[key]:
                raise UnsupportedTokenizerError(f"its token {token['content']} sets {key}, which llama.cpp lacks")

    patterns = [pattern for step in steps for pattern in _get_split_patterns(step)]
    names = [name for name, known_patterns in SPLIT_PATTERNS.items() if known_patterns == patterns]
    if not names:
        raise UnsupportedTokenizerError(
            f"it splits text with {' and then '.join(patterns) or 'no pattern'}, which is none of the supported "
            f"pre-tokenizers of llama.cpp ({', '.join(SPLIT_PATTERNS)})"
        )
    ignores_merges = bool(model.get("ignore_merges"))
    for name in names:
        if (name in _NAMES_THAT_IGNORE_MERGES) == ignores_merges:
            return name
    raise UnsupportedTokenizerError(f"it sets ignore_merges, which llama.cpp's {names[0]} pre-tokenizer lacks")


def list_normalizers(definition: dict[str, Any]) -> list[str]:
    return [step["type"] for step in _flatten_sequence(definition["normalizer"], "normalizers")]


def _flatten_sequence(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        return [step for member in component[key] for step in _flatten_sequence(member, key)]
    return [component] if component else []


def _get_split_patterns(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2_PATTERN] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
            return [pattern]
    raise UnsupportedTokenizerError(f"it has the pre-tokenizer {json.dumps(step)}, which llama.cpp lacks")
