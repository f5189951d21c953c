"""Computes all scores of a list of prediction records, including those that need a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from norglm.evaluate.result import MauveScore, TaskScores
from norglm.metrics.scores import build_metrics, is_classification, summarize_metrics

if TYPE_CHECKING:  # These import torch, which BLEU and ROUGE do not need.
    from norglm.evaluate.score_cache import ScoreCache
    from norglm.evaluate.scorers.entailment import EntailmentScorer
    from norglm.evaluate.scorers.mauve import MauveScorer


@dataclass(frozen=True)
class ScorerSet:
    """The model-based scorers to apply in addition to the metrics in `norglm.metrics.scores`."""

    mauve: Mapping[str, "MauveScorer"] = field(default_factory=dict)
    """Scorers by metric name."""
    entailment: "EntailmentScorer | None" = None

    def score_records(
        self, records: list[dict[str, Any]], source_key: str | None, cache: "ScoreCache | None" = None
    ) -> TaskScores:
        """Score `records`, and add each record's entailment scores to it in place.

        `source_key` is the record key of the text that should entail the prediction, or None to skip entailment.
        """
        for record in records:  # Stored entailment scores may come from another model.
            record.pop("entailment", None)
            record.pop("paper_entailment", None)

        entailment_model = None
        mauve_scores = {}
        notes = []
        if not is_classification(records):
            if self.entailment and source_key:
                _add_entailment_scores(self.entailment, records, source_key, cache)
                entailment_model = self.entailment.name
            for name, scorer in self.mauve.items():
                if score := _compute_mauve(name, scorer, records, cache):
                    mauve_scores[name] = score
                else:
                    notes.append(f"{name} is not computed: there are too few texts")

        if shortened_count := sum("dropped_examples" in record for record in records):
            notes.append(f"{shortened_count:,} prompts have fewer few-shot examples, to fit in max_tokens")

        summary = summarize_metrics(records, build_metrics(records))
        summary.scores |= {name: score.mean for name, score in mauve_scores.items()}
        return TaskScores(
            **dict(summary),
            unfinished=sum(record.get("ended") is False for record in records),
            mauve=mauve_scores,
            notes=notes,
            entailment_model=entailment_model,
        )


def _add_entailment_scores(
    scorer: "EntailmentScorer", records: list[dict[str, Any]], source_key: str, cache: "ScoreCache | None"
) -> None:
    pairs = [(record[source_key], record["prediction"]) for record in records]
    if cache:
        pair_scores = cache.map_items("entailment", scorer.fingerprint, pairs, scorer.score_pairs)
    else:
        pair_scores = scorer.score_pairs(pairs)
    for record, scores in zip(records, pair_scores, strict=True):
        record.update(scores)


def _compute_mauve(
    name: str, scorer: "MauveScorer", records: list[dict[str, Any]], cache: "ScoreCache | None"
) -> MauveScore | None:
    predictions = [record["prediction"] for record in records]
    references = [record["reference"] for record in records]
    if not cache:
        return scorer.score_corpus(predictions, references)

    def score_batch(corpora: Sequence[tuple[list[str], list[str]]]) -> list[Any]:
        scores = [scorer.score_corpus(*corpus) for corpus in corpora]
        return [score.model_dump() if score else None for score in scores]

    # MAUVE is a corpus-level metric, so the whole corpus is a single item.
    (stored_score,) = cache.map_items(name, scorer.fingerprint, [(predictions, references)], score_batch)
    return MauveScore.model_validate(stored_score) if stored_score else None
