"""Inter-rater agreement."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any


def compute_fleiss_kappa(ratings_by_item: Sequence[Sequence[Hashable]]) -> float | None:
    """Compute Fleiss' kappa, ignoring items with a single rating.

    Returns None if kappa is undefined: no item has two ratings, or all ratings are equal.
    """
    counts: Counter[Any] = Counter()
    for ratings in ratings_by_item:
        counts.update(count_agreement(ratings))
    return compute_kappa_from_counts(counts)


def count_agreement(ratings: Sequence[Hashable]) -> Counter[Any]:
    """Return one item's sufficient statistics for Fleiss' kappa. They are integers, and are summed over items."""
    if len(ratings) < 2:
        return Counter()
    counts: Counter[Any] = Counter(("category", rating) for rating in ratings)
    counts["agreeing_pairs", len(ratings)] = sum(count * (count - 1) for count in counts.values())
    counts["items", None] = 1
    return counts


def compute_kappa_from_counts(counts: Counter[Any]) -> float | None:
    """Compute Fleiss' kappa from the sum of `count_agreement` over items."""
    category_counts = [count for (name, _), count in counts.items() if name == "category" and count]
    if len(category_counts) < 2:
        return None
    agreement_sum = sum(
        pair_count / (rater_count * (rater_count - 1))
        for (name, rater_count), pair_count in counts.items()
        if name == "agreeing_pairs"
    )
    chance_agreement = sum((count / sum(category_counts)) ** 2 for count in category_counts)
    return float((agreement_sum / counts["items", None] - chance_agreement) / (1 - chance_agreement))
