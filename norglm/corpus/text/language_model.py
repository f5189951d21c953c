"""Loads py3langid's language identification model as arrays for the numba kernels."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from py3langid.langid import MODEL_DIR, MODEL_FILE
from py3langid.modelio import load_model

WEIGHT_SCALE = 128  # int16 weights halve the memory traffic, and sum to the same scores on every machine.
PADDED_LANGUAGE_COUNT = 144  # A multiple of the SIMD register width.


class LanguageIdModel(NamedTuple):
    """An automaton that finds byte n-gram features, and their naive Bayes weights."""

    transitions: NDArray[np.uint32]
    """A flattened table of next states, with 256 columns."""
    state_to_row: NDArray[np.uint32]
    state_to_feature: NDArray[np.int32]
    weights: NDArray[np.int16]
    """Has shape (features, PADDED_LANGUAGE_COUNT)."""


@functools.cache
def load_language_id_model() -> tuple[LanguageIdModel, NDArray[np.float32], NDArray[np.str_]]:
    """Return the model, and the log prior and the code of each language."""
    weights, priors, classes, transitions, state_to_row, state_to_feature = load_model(MODEL_DIR / MODEL_FILE)
    language_codes = np.array([{"no": "nb", "zxx": "und"}.get(name, name) for name in classes])
    # numpy is slow at fp16, so the weights are quantized through a table of all fp16 bit patterns.
    fp16_values = np.nan_to_num(np.arange(2**16, dtype=np.uint16).view(np.float16))
    quantization_table = (fp16_values.clip(-200, 200) * WEIGHT_SCALE).round().astype(np.int16)
    weight_bits = np.pad(weights.view(np.uint16), ((0, 0), (0, PADDED_LANGUAGE_COUNT - len(language_codes))))
    model = LanguageIdModel(
        transitions=np.asarray(transitions, np.uint32),
        state_to_row=np.array(state_to_row, np.uint32),
        state_to_feature=np.array(state_to_feature, np.int32),
        weights=quantization_table[weight_bits],
    )
    return model, priors, language_codes
