"""Compares the numba kernels with reference implementations in plain Python."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from norglm.corpus.text import arrays, minhash, ngram_index, quality, quality_signals
from norglm.corpus.text.word_tokenizer import select_words, tokenize_texts

TOKEN_PATTERN = re.compile(r"\w+(?:[-'’.]\w+)*|\.+|[^\w\s]")
PIECES = ["og", "Og", "i", "blå-bær", "12", "f.eks", ".", "...", "!", "#", "-", "😀", "\n", "\n"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=60).map(lambda pieces: " ".join(pieces).strip())


def extract_words(texts):
    return select_words(tokenize_texts(arrays.to_string_array(texts)))


@given(st.lists(st.text("aÅ1_-.'’ \n,😀日"), max_size=4))
def test_tokens_match_the_documented_pattern(texts):
    tokens = tokenize_texts(arrays.to_string_array(["skipped", *texts]).slice(1))
    matches = [match for text in texts for match in TOKEN_PATTERN.finditer(text)]
    assert list(zip(tokens.starts, tokens.stops, strict=True)) == [match.span() for match in matches]
    normalized_tokens = [match[0].lower().replace("’", "'") for match in matches]
    assert (
        len(set(normalized_tokens))
        == len(set(tokens.hashes))
        == len(set(zip(normalized_tokens, tokens.hashes, strict=True)))
    )


def compute_reference_signals(text):
    tokens = TOKEN_PATTERN.findall(text.lower())
    words = [token for token in tokens if re.search(r"\w", token)]
    lines = [line.strip() for line in text.lower().split("\n") if line.strip()]
    repeated_lines = [line for index, line in enumerate(lines) if line in lines[:index]]
    signals = {
        "words": len(words),
        "word_length": np.mean(list(map(len, words))),
        "alphabetic": np.mean([any(map(str.isalpha, token)) for token in tokens]),
        "hashes": tokens.count("#") / len(tokens),
        "ellipses": tokens.count("...") / len(tokens),
        "newlines": text.count("\n") / len(tokens),
        "stop_words": len({"og", "i"} & set(tokens)),
        "punctuated_lines": np.mean([line.endswith((".", "!")) for line in lines]),
        "bullet_lines": sum(line.startswith("-") for line in lines) / (text.count("\n") + 1),
        "ellipsis_lines": sum(line.endswith("...") for line in lines) / (text.count("\n") + 1),
        "repeated_lines": len(repeated_lines) / len(lines),
        "repeated_line_characters": sum(map(len, repeated_lines)) / len(text.replace("\n", "")),
    }
    for n in range(2, 11):
        ngrams = [tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1)]
        if n < 5:
            top_ngram, count = (Counter(ngrams).most_common(1) or [((), 0)])[0]
            signals[f"top_{n}gram"] = (count > 1) * count * len(" ".join(top_ngram)) / len(text)
        else:
            signals[f"repeated_{n}grams"] = count_repeated_characters(ngrams, n) / len(text)
    return signals


def count_repeated_characters(ngrams, n):
    seen_ngrams = set()
    character_count = 0
    index = 0
    while index < len(ngrams):
        if ngrams[index] in seen_ngrams:
            character_count += len("".join(ngrams[index]))
            index += n
        else:
            seen_ngrams.add(ngrams[index])
            index += 1
    return character_count


@given(TEXTS, TEXTS, st.integers(1, 3))
def test_quality_signals_match_the_reference(other_text, text, repeat_count):
    text = " ".join(["ord", *[text] * repeat_count]).strip()
    signals = quality_signals.compute_signals(
        tokenize_texts(arrays.to_string_array([other_text, text])), np.array(["nb", "nb"])
    )
    assert {name: values[1] for name, values in signals.items()} == pytest.approx(compute_reference_signals(text))
    assert signals.keys() == {rule.signal for rule in quality.PROSE_RULES.values()}


@pytest.mark.parametrize("similarity", [0.3, 0.5, 0.7, 0.8, 0.95])
def test_minhash_match_rate_follows_the_theoretical_curve(similarity):
    pair_count = 600
    shingle_count = 200
    distinct_word_count = round(shingle_count * (1 - similarity) / (1 + similarity))
    texts = [
        " ".join(f"{pair}{side if word < distinct_word_count else 'x'}{word}" for word in range(shingle_count + 4))
        for pair in range(pair_count)
        for side in "ab"
    ]
    bands = minhash.compute_band_hashes(extract_words(texts), np.zeros(len(texts), np.uint64))
    expected = 1 - (1 - ((shingle_count - distinct_word_count) / (shingle_count + distinct_word_count)) ** 8) ** 14
    assert (bands[:, ::2] == bands[:, 1::2]).any(axis=0).mean() == pytest.approx(expected, abs=0.05)
    assert len(set(bands[0, ::2])) == pair_count


SENTENCES = st.lists(st.lists(st.sampled_from("ab"), max_size=16).map(" ".join), max_size=6)


@given(SENTENCES, SENTENCES, st.sampled_from([4, 8, 11]))
def test_ngram_overlaps_match_substring_search(benchmark, documents, n):
    items = [text.split() for text in benchmark if len(text.split()) >= min(n, ngram_index.MIN_WORDS)]
    benchmark_ngrams = {
        " ".join(item[start : start + n]) for item in items for start in range(max(len(item) - n, 0) + 1)
    }
    ngrams, prefix_hashes = ngram_index.hash_ngrams(extract_words(benchmark), n)
    index = ngram_index.build_index(ngrams, prefix_hashes, np.full(len(ngrams), 7, np.uint16))
    expected = [7 if any(ngram in text for ngram in benchmark_ngrams) else -1 for text in documents]
    assert ngram_index.find_overlaps(extract_words(documents), index, n).tolist() == expected
