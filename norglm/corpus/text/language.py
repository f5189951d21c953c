"""Language identification with py3langid's 140-language model, run by numba kernels.

The model is naive Bayes over byte n-grams, which an automaton extracts. docs/cleaning.md gives its accuracy.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc
from numba import njit
from numpy.typing import NDArray

from norglm.corpus.text.arrays import Texts, get_utf8_buffers, substitute_matching
from norglm.corpus.text.language_codes import DEFAULT_LANGUAGES
from norglm.corpus.text.language_model import (
    PADDED_LANGUAGE_COUNT,
    WEIGHT_SCALE,
    LanguageIdModel,
    load_language_id_model,
)
from norglm.io.schemas import UNDETERMINED_LANGUAGE

# A long text is classified from evenly spaced windows, so that an abstract or a menu does not decide its language.
_WINDOW_BYTES = 128
_MIN_WINDOWS = 8
_MAX_WINDOWS = 64
_TEXT_BYTES_PER_WINDOW = 2000

# These are added to the log priors. They decide short texts, and a sentence or two of evidence outweighs them.
_COMMON_LANGUAGE_LOG_ODDS = 6
_DECLARED_LANGUAGE_LOG_ODDS = 16
# Icelandic and Faroese need the same prior as the default languages, or they are classified as Nynorsk.
_COMMON_LANGUAGES = [*DEFAULT_LANGUAGES, "is", "fo"]
_LANGUAGE_ALIASES = {
    "nb": "nb nob no nor",
    "nn": "nn nno no nor",
    "da": "da dan",
    "sv": "sv swe",
    "de": "de deu",
    "en": "en eng",
    "se": "sme",  # `se` is also misused for Swedish, and Northern Sami is identified reliably without a hint.
}

_URL_OR_PLACEHOLDER = r"https?://\S+|<[a-z_]+>"
_COUNT_SCALE = 64
_MAX_SAMPLE_BYTES = _MAX_WINDOWS * (_WINDOW_BYTES + 1)
_LOG_COUNTS = np.round(_COUNT_SCALE * np.log1p(np.arange(_MAX_SAMPLE_BYTES))).astype(np.int16)
_LANE_COUNT = 16
_MAX_FEATURE_BYTES = 16


def identify_languages(
    texts: Texts, declared_languages: Sequence[str] | None = None, listed_languages: Collection[str] = ()
) -> NDArray[np.str_]:
    """Return the language code of each text.

    Each entry of `declared_languages` raises that language's prior for one text, and `listed_languages` for all texts.
    """
    model, priors, language_codes = load_language_id_model()
    priors = priors + _COMMON_LANGUAGE_LOG_ODDS * np.isin(language_codes, [*_COMMON_LANGUAGES, *listed_languages])
    labels, label_indices = np.unique(declared_languages or [""] * len(texts), return_inverse=True)
    is_declared = np.array(
        [np.isin(language_codes, _resolve_language_label(label, listed_languages)) for label in labels]
    )
    label_priors = priors + _DECLARED_LANGUAGE_LOG_ODDS * is_declared.reshape(-1, len(language_codes))
    quantized_priors = (label_priors * WEIGHT_SCALE * _COUNT_SCALE).astype(np.int32)

    texts = substitute_matching(texts, _URL_OR_PLACEHOLDER, [(_URL_OR_PLACEHOLDER, "")])
    is_uppercase = pc.utf8_is_upper(texts)
    if is_uppercase.true_count:
        texts = pc.replace_with_mask(texts, is_uppercase, pc.utf8_lower(texts.filter(is_uppercase)))
    sample, offsets = _sample_windows(*get_utf8_buffers(texts))
    features = _extract_features(sample, model)
    language_indices = _classify_texts(features, offsets, model.weights, quantized_priors, label_indices)
    return np.append(language_codes, UNDETERMINED_LANGUAGE)[language_indices]


def _resolve_language_label(label: str, listed_languages: Collection[str]) -> list[str]:
    """Return the languages that a record's `label` may mean: `nb` and `nn` for `no-NO`."""
    code = label.strip().lower().replace("_", "-").partition("-")[0]
    aliases_by_language = {language: language for language in listed_languages} | _LANGUAGE_ALIASES
    return [language for language, aliases in aliases_by_language.items() if code in aliases.split()]


@njit(cache=True)
def _sample_windows(
    data: NDArray[np.uint8], byte_offsets: NDArray[np.int32]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the concatenated windows and each text's offset. A zero byte, which no feature has, ends each window."""
    capacity = 2 * (byte_offsets[-1] - byte_offsets[0]) + len(byte_offsets)
    sample = np.empty(capacity, np.uint8)
    offsets = np.zeros(len(byte_offsets), np.int64)
    sample_size = 0
    for text_index in range(len(byte_offsets) - 1):
        length = byte_offsets[text_index + 1] - byte_offsets[text_index]
        window_count = min(max(length // _TEXT_BYTES_PER_WINDOW, _MIN_WINDOWS), _MAX_WINDOWS)
        window_size = _WINDOW_BYTES
        if length <= window_count * _WINDOW_BYTES:
            window_count = 1
            window_size = length
        for window_index in range(window_count):
            start = byte_offsets[text_index] + (length - window_size) * (2 * window_index + 1) // (2 * window_count)
            for position in range(window_size):
                sample[sample_size + position] = data[start + position]
            sample[sample_size + window_size] = 0
            sample_size += window_size + 1
        offsets[text_index + 1] = sample_size
    return sample[:sample_size], offsets


@njit(cache=True)
def _extract_features(sample: NDArray[np.uint8], model: LanguageIdModel) -> NDArray[np.int32]:
    """Return the feature that ends at each byte, or -1. Several lanes are interleaved to hide memory latency."""
    features = np.empty(len(sample), np.int32)
    states = np.zeros(_LANE_COUNT, np.uint32)
    stride = -(-len(sample) // _LANE_COUNT)
    for step in range(-_MAX_FEATURE_BYTES, stride):  # The negative steps bring each lane to its initial state.
        for lane in range(_LANE_COUNT):
            position = lane * stride + step
            if 0 <= position < len(sample):
                states[lane] = model.transitions[np.uint32((model.state_to_row[states[lane]] << 8) + sample[position])]
                if step >= 0:
                    features[position] = model.state_to_feature[states[lane]]
    return features


@njit(cache=True)
def _classify_texts(
    features: NDArray[np.int32],
    offsets: NDArray[np.int64],
    weights: NDArray[np.int16],
    label_priors: NDArray[np.int32],
    label_indices: NDArray[np.int64],
) -> NDArray[np.int64]:
    """Return the index of each text's most likely language, or -1 if the text has no feature."""
    language_indices = np.full(len(offsets) - 1, -1)
    scores = np.zeros(PADDED_LANGUAGE_COUNT, np.int32)
    feature_counts = np.zeros(len(weights), np.uint16)
    distinct_features = np.empty(_MAX_SAMPLE_BYTES, np.uint32)
    language_count = label_priors.shape[1]
    for text_index in range(len(language_indices)):
        distinct_count = 0
        for position in range(offsets[text_index], offsets[text_index + 1]):
            if features[position] >= 0:
                distinct_features[distinct_count] = features[position]
                distinct_count += feature_counts[features[position]] == 0
                feature_counts[features[position]] += 1
        for language in range(language_count):
            scores[language] = label_priors[label_indices[text_index], language]
        for index in range(distinct_count):
            feature = distinct_features[index]
            log_count = _LOG_COUNTS[feature_counts[feature]]
            feature_counts[feature] = 0
            for language in range(PADDED_LANGUAGE_COUNT):
                scores[language] += np.int32(log_count) * np.int32(weights[feature, language])
        if distinct_count:
            language_indices[text_index] = scores[:language_count].argmax()
    return language_indices
