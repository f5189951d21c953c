"""The metrics that can be computed from prediction records alone. docs/metrics.md defines them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from norglm.metrics import paper, text
from norglm.metrics.intervals import FloatArray, Interval, Metric, compute_intervals, compute_wilson_interval

PredictionRecords = Sequence[Mapping[str, Any]]
"""Each record has `prediction` and `reference`, and `references` if there are several alternatives."""

_PROPORTION_METRICS = ("accuracy", "accuracy_norm", "exact_match")
_NON_NEGATIVE = (0, math.inf)
_PER_RECORD_METRIC_BOUNDS = {"paper_perplexity": _NON_NEGATIVE, "entailment": (0, 100), "paper_entailment": (0, 100)}


class ScoreSummary(BaseModel):
    n: int
    empty: int
    """The number of empty predictions."""
    cut: int
    """The number of truncated inputs."""
    scores: dict[str, float]
    intervals: dict[str, Interval]


def summarize_metrics(records: PredictionRecords, metrics: Mapping[str, Metric]) -> ScoreSummary:
    scores = {name: metric.value for name, metric in metrics.items()}
    groups = get_group_keys(records)
    intervals = compute_intervals(metrics, groups)
    for name in _PROPORTION_METRICS:
        if scores.get(name) in (0, 100):  # The bootstrap variance is then zero.
            intervals[name] = compute_wilson_interval(scores[name], len(set(groups)))
    return ScoreSummary(
        n=len(records),
        empty=sum(not record["prediction"].strip() for record in records),
        cut=sum(bool(record.get("cut")) for record in records),
        scores=scores,
        intervals=intervals,
    )


def get_group_keys(records: PredictionRecords) -> list[Hashable]:
    """Return each record's bootstrap group. A record without `group` is a group of its own."""
    return [record.get("group") or (index,) for index, record in enumerate(records)]


def is_classification(records: PredictionRecords) -> bool:
    """Return whether the predictions are class labels, which the key `probabilities` indicates."""
    return "probabilities" in records[0]


def build_metrics(records: PredictionRecords) -> dict[str, Metric]:
    if is_classification(records):
        has_classes = "choices" not in records[0]
        return (build_label_metrics(records) if has_classes else {}) | _build_choice_metrics(records)
    return build_text_metrics(records) | _build_model_metrics(records)


def build_text_metrics(records: PredictionRecords) -> dict[str, Metric]:
    """Build the n-gram metrics. All but BLEU take the maximum over a record's references."""
    predictions = [record["prediction"] for record in records]
    references = [record.get("references") or [record["reference"]] for record in records]
    bleu_statistics = text.compute_bleu_statistics(predictions, references)
    prediction_words = list(map(text.tokenize_words, predictions))

    def score_references[T](score_function: Callable[[str, str], T]) -> list[list[T]]:
        return [
            [score_function(prediction, reference) for reference in alternatives]
            for prediction, alternatives in zip(predictions, references, strict=True)
        ]

    paper_rouge = [np.max(scores, axis=0) for scores in score_references(paper.compute_paper_rouge)]
    return {
        "bleu": Metric(bleu_statistics, text.compute_bleu),
        "rouge1": Metric.from_values(list(map(max, score_references(text.rouge1)))),
        "rougeL": Metric.from_values(list(map(max, score_references(text.rouge_l)))),
        "exact_match": Metric.from_values(list(map(max, score_references(text.compute_exact_match)))),
        "token_f1": Metric.from_values(list(map(max, score_references(text.compute_token_f1)))),
        "dist4": text.build_distinct_metric(prediction_words, 4),
        "words": Metric.from_values(list(map(len, prediction_words)), _NON_NEGATIVE),
        "paper_bleu": Metric.from_values(list(map(text.compute_bleu, bleu_statistics))),
        "paper_rouge1": Metric.from_values([rouge1 for rouge1, _ in paper_rouge]),
        "paper_rougeL": Metric.from_values([rouge_l for _, rouge_l in paper_rouge]),
    }


def build_label_metrics(records: PredictionRecords) -> dict[str, Metric]:
    """Build accuracy and macro F1. An empty prediction counts as wrong, and is not a class."""
    predictions = [record["prediction"] for record in records]
    references = [record["reference"] for record in records]
    class_names = np.array(sorted({*predictions, *references} - {""}))
    is_predicted = np.array(predictions)[:, None] == class_names
    is_reference = np.array(references)[:, None] == class_names
    class_counts = np.hstack([is_predicted & is_reference, is_predicted + 1.0 * is_reference])
    return {
        "accuracy": Metric.from_values(list(100 * class_counts[:, : len(class_names)].sum(1))),
        "macro_f1": Metric(class_counts, compute_macro_f1),
    }


def _build_choice_metrics(records: PredictionRecords) -> dict[str, Metric]:
    """Build accuracy, and for likelihoods of per-row choices its length-normalized variant and the probability."""
    values = {"accuracy": [record["prediction"] == record["reference"] for record in records]}
    if all("prediction_norm" in record for record in records):
        values["accuracy_norm"] = [record["prediction_norm"] == record["reference"] for record in records]
        values["correct_probability"] = [record["probabilities"][record["reference"]] for record in records]
    return {name: Metric.from_values([100.0 * value for value in fractions]) for name, fractions in values.items()}


def compute_macro_f1(class_counts: FloatArray) -> float:
    """Compute macro F1 (0 to 100) over the classes that occur as a prediction or a reference.

    The first half of `class_counts` has each class's true positives. The second half has each class's number of
    predictions plus its number of references.
    """
    true_positives, occurrences = np.split(class_counts, 2)
    is_present = occurrences > 0
    return float(200 * (true_positives[is_present] / occurrences[is_present]).mean())


def _build_model_metrics(records: PredictionRecords) -> dict[str, Metric]:
    """Build the metrics whose per-record values a model has already computed."""
    metrics = {}
    if "log_likelihood" in records[0]:
        nats_and_tokens = np.array([[-record["log_likelihood"], record["tokens"]] for record in records])
        nats_and_bytes = np.array([[-record["log_likelihood"], record["bytes"]] for record in records])
        metrics["perplexity"] = Metric(nats_and_tokens, lambda totals: math.exp(totals[0] / totals[1]), (1, math.inf))
        metrics["bits_per_byte"] = Metric(nats_and_bytes / [math.log(2), 1], bounds=_NON_NEGATIVE)
    for name, bounds in _PER_RECORD_METRIC_BOUNDS.items():
        if any(record.get(name) is not None for record in records):  # An empty prediction has no perplexity.
            statistics = np.array([[record[name] or 0, record[name] is not None] for record in records], float)
            metrics[name] = Metric(statistics, bounds=bounds)
    return metrics
