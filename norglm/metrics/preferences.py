"""The accuracy with which scores order preference pairs. A margin is the chosen score minus the rejected one."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def group_margins(margins: Iterable[float], prompt_keys: Iterable[Hashable]) -> list[list[float]]:
    """Return the margins of each distinct prompt. `prompt_keys` has a key for each of `margins`."""
    margins_by_key = defaultdict(list)
    for margin, key in zip(margins, prompt_keys, strict=True):
        margins_by_key[key].append(margin)
    return list(margins_by_key.values())


def compute_preference_accuracy(margins_by_prompt: Iterable[ArrayLike]) -> float:
    """Return the mean of the prompts' accuracies, in percent. A tie counts as half correct."""
    return 50 + 50 * statistics.fmean(np.sign(margins).mean() for margins in margins_by_prompt)


def describe_preference_accuracy(result: Mapping[str, Any]) -> str:
    """Return a sentence on the accuracies in a DPO run's `result.json`."""
    lower_bound, upper_bound = result["preference_accuracy_interval"]
    return (
        f"Preference accuracy is {result['preference_accuracy']:.1f}% (95% interval: {lower_bound:.1f} to "
        f"{upper_bound:.1f}) on {result['held_out_prompts']:,} held-out prompts, "
        f"against {result['longer_accuracy']:.1f}% for choosing the longer completion."
    )
