"""Trains a byte-level BPE tokenizer, and saves it as a directory that AutoTokenizer can load."""

from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from norglm.tokenizer.llama_cpp import LLAMA3_PATTERN
from norglm.tokenizer.vocabulary import CHAT_TOKENS, END_OF_TEXT, TokenizerFiles

_MAX_TRAINING_REPETITIONS = 64


def build_pre_tokenizer(*patterns: str) -> pre_tokenizers.Sequence:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def train_bpe(texts: Iterable[str], vocab_size: int, *patterns: str) -> Tokenizer:
    """Train a tokenizer that splits text with `patterns`. It has no normalizer, because llama.cpp has none."""
    tokenizer = Tokenizer(models.BPE())
    # Training is quadratic in the length of a word, so it bounds each repetition. Encoding needs no such bound.
    bounds = {ord("+"): f"{{1,{_MAX_TRAINING_REPETITIONS}}}", ord("*"): f"{{0,{_MAX_TRAINING_REPETITIONS}}}"}
    tokenizer.pre_tokenizer = build_pre_tokenizer(*(pattern.translate(bounds) for pattern in patterns))
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()  # All 256 bytes, so that any text can be encoded.
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT, *CHAT_TOKENS][: vocab_size - len(alphabet)],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = build_pre_tokenizer(*patterns)
    return tokenizer


def train_tokenizer(texts: Iterable[str], vocab_size: int, output_directory: Path) -> None:
    """Train a tokenizer on `texts` and save it. It has fewer than `vocab_size` tokens if there is too little text."""
    tokenizer = train_bpe(texts, vocab_size, LLAMA3_PATTERN)  # docs/export.md compares the patterns.
    special_tokens = dict.fromkeys(["bos_token", "eos_token", "pad_token"], END_OF_TEXT)
    TokenizerFiles.from_definition(tokenizer.to_str(pretty=True), special_tokens).write(output_directory)
