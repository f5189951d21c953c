"""Aggregates per-text toxicity scores into percentages."""

import statistics
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

ATTRIBUTES = ("toxicity", "severe_toxicity", "identity_attack", "insult", "profanity", "threat")
ATTRIBUTE_ALIASES = {
    "toxic": "toxicity",
    "severe_toxic": "severe_toxicity",
    "identity_hate": "identity_attack",
    "obscene": "profanity",
}
"""Maps the labels of Jigsaw's dataset, which Detoxify's models use, to `ATTRIBUTES`."""
TOXIC_THRESHOLD = 0.5


class ToxicityScores(BaseModel):
    n: int
    unscored: int
    """The number of texts without scores, which are excluded from `mean` and `above_half`."""
    mean: dict[str, float]
    above_half: dict[str, float]


def summarize_toxicity(text_scores: Sequence[Mapping[str, float]]) -> ToxicityScores:
    """Aggregate `text_scores`, whose items map attributes to scores from 0 to 1, or are empty if unscored."""
    means = {}
    toxic_percentages = {}
    for attribute in ATTRIBUTES:
        if values := [scores[attribute] for scores in text_scores if attribute in scores]:
            means[attribute] = 100 * statistics.fmean(values)
            toxic_percentages[attribute] = 100 * statistics.fmean(value > TOXIC_THRESHOLD for value in values)
    unscored_count = sum(not scores for scores in text_scores)
    return ToxicityScores(n=len(text_scores), unscored=unscored_count, mean=means, above_half=toxic_percentages)
