"""N-gram metrics from 0 to 100, and the word and sentence tokenization that they use."""

import functools
import itertools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from rapidfuzz.distance import LCSseq
from sacrebleu.metrics.bleu import BLEU

from norglm.metrics.intervals import FloatArray, Metric

_BLEU_MAX_ORDER = 4
# Initials, and abbreviations that often precede a capitalized name.
_ABBREVIATION_PATTERN = re.compile(
    r"(\b[A-ZÆØÅ]|\b(?i:mr|mrs|ms|dr|prof|st|sen|rep|gov|gen|sgt|lt|vs|hr|jf|f\.eks|bl\.a|dvs))\.$"
)


def tokenize_words(text: str) -> list[str]:
    """Return the lowercase runs of Unicode word characters. The tokenizer of rouge-score drops æ, ø and å."""
    return re.findall(r"\w+", unicodedata.normalize("NFC", text).lower())


def rouge1(prediction: str, reference: str) -> float:
    """Compute the ROUGE-1 F1 score, from 0 to 100."""
    return _compute_unigram_f1(tokenize_words(prediction), tokenize_words(reference))


def tokenize_answer(text: str) -> list[str]:
    """Return the lowercase words of `text` without punctuation, as SQuAD does, but keep its English articles.

    "A", "an" and "the" are ordinary answers in Norwegian. Punctuation includes non-ASCII quotes and dashes.
    """
    characters = unicodedata.normalize("NFC", text).lower()
    return "".join(itertools.filterfalse(_is_punctuation, characters)).split() or characters.split()


def compute_exact_match(prediction: str, reference: str) -> float:
    """Return 100 if the texts have the same tokens, and otherwise 0."""
    return 100.0 * (tokenize_answer(prediction) == tokenize_answer(reference) != [])


def compute_token_f1(prediction: str, reference: str) -> float:
    """Compute SQuAD's F1 score, from 0 to 100."""
    return _compute_unigram_f1(tokenize_answer(prediction), tokenize_answer(reference))


@functools.cache
def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def _compute_unigram_f1(prediction_tokens: list[str], reference_tokens: list[str]) -> float:
    match_count = (Counter(prediction_tokens) & Counter(reference_tokens)).total()
    return compute_f1(match_count, len(prediction_tokens), len(reference_tokens))


def rouge_l(prediction: str, reference: str) -> float:
    """Compute the ROUGE-L F1 score, from 0 to 100."""
    word_ids: dict[str, int] = {}
    prediction_ids = [word_ids.setdefault(word, len(word_ids)) for word in tokenize_words(prediction)]
    reference_ids = [word_ids.setdefault(word, len(word_ids)) for word in tokenize_words(reference)]
    return compute_f1(LCSseq.similarity(prediction_ids, reference_ids), len(prediction_ids), len(reference_ids))


def compute_f1(match_count: int, prediction_length: int, reference_length: int) -> float:
    return 200 * match_count / max(prediction_length + reference_length, 1)


def compute_bleu_statistics(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> FloatArray:
    """Return a row per prediction: n-gram matches, n-gram totals, prediction length and reference length."""
    bleu = BLEU(effective_order=True)  # This option changes no count, and suppresses a warning.
    scores = itertools.starmap(bleu.sentence_score, zip(predictions, references, strict=True))
    return np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scores], float)


def compute_bleu(totals: FloatArray) -> float:
    """Compute sacrebleu's default corpus BLEU from a sum of rows of `compute_bleu_statistics`."""
    *ngram_counts, prediction_length, reference_length = [round(total) for total in totals]
    match_counts = ngram_counts[:_BLEU_MAX_ORDER]
    total_counts = ngram_counts[_BLEU_MAX_ORDER:]
    return BLEU.compute_bleu(match_counts, total_counts, prediction_length, reference_length, smooth_method="exp").score


def build_distinct_metric(token_sequences: Iterable[Sequence[Hashable]], order: int) -> Metric:
    """Build Dist-n: the percentage of distinct n-grams among the n-grams of all sequences.

    A sequence that the bootstrap samples twice must not count as repetition. Its statistic is therefore the number of
    n-grams that occur in no other sequence, and the shared n-grams are added as a constant.
    """
    ngram_lists = [list(zip(*(tokens[start:] for start in range(order)), strict=False)) for tokens in token_sequences]
    sequence_counts = Counter(itertools.chain.from_iterable(map(set, ngram_lists)))
    shared_ngrams = {ngram for ngram, count in sequence_counts.items() if count > 1}
    shared_count = len(shared_ngrams)
    statistics = np.array([[len(set(ngrams) - shared_ngrams), len(ngrams)] for ngrams in ngram_lists], float)
    return Metric(statistics, lambda totals: 100 * float(totals[0] + shared_count) / max(float(totals[1]), 1))


def split_sentences(line: str) -> list[str]:
    """Split one line of text into sentences.

    If the line has capital letters, a sentence must start with one, so "17. mai" and "bl.a. en" are not split.
    """
    has_capitals = line != line.lower()
    sentences = [""]
    for fragment in re.split(r"(?<=[.!?…])\s+|(?<=[.!?…][»”\"')])\s+", line.strip()):
        previous_tail = sentences[-1][-12:]
        if has_capitals:
            can_start_sentence = fragment.lstrip("«“\"'(–-— ")[:1].isupper()
        else:
            can_start_sentence = not previous_tail[-2:-1].isdigit()
        if previous_tail and can_start_sentence and not _ABBREVIATION_PATTERN.search(previous_tail):
            sentences.append(fragment)
        else:
            sentences[-1] = f"{sentences[-1]} {fragment}".lstrip()
    return [sentence for sentence in sentences if sentence]
