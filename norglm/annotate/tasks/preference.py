"""Blind comparisons of two completions of one prompt."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from norglm.annotate.config import ProjectConfig
from norglm.annotate.database import Annotation, ItemFields
from norglm.annotate.tasks.base import AnnotationTask, Content, Statistics, compute_percent
from norglm.annotate.tasks.completion_pairs import read_pairs
from norglm.io.tables import Cell, Table
from norglm.metrics.agreement import compute_kappa_from_counts, count_agreement
from norglm.metrics.intervals import compute_wilson_interval

Choice = Literal["first", "second", "tie"]

_SWAPPED_CHOICES: dict[Choice | None, Choice] = {"first": "second", "second": "first"}
_WINNER_INDICES = {"first": 0, "second": 1}


class Vote(Content):
    choice: Choice | None = None

    def find_problem(self) -> str | None:
        return None if self.choice else "missing_choice"

    def swap_sides(self) -> Self:
        return self.model_copy(update={"choice": _SWAPPED_CHOICES.get(self.choice, self.choice)})


class PreferenceTask(AnnotationTask[Vote]):
    content_class = Vote
    preview_field = "inputs"
    export_names = ("preferences", "votes")

    def read_items(self, config: ProjectConfig, skipped_counts: Counter[str]) -> Iterator[ItemFields]:
        return read_pairs(config, skipped_counts)

    def compute_statistics(self, fields: ItemFields, annotations: list[Annotation]) -> Statistics:
        statistics: Statistics = defaultdict(Counter)
        choices = [self.parse_content(annotation.content).choice for annotation in annotations]
        winner_index = _find_winner_index(choices)
        # Kappa's chance agreement must not depend on which completion the data happens to list first.
        statistics["agreement",] = count_agreement(choices)
        statistics["agreement",].update(count_agreement([_SWAPPED_CHOICES.get(choice, choice) for choice in choices]))
        statistics["totals",].update(items=1, votes=len(choices), ties=int(winner_index is None))

        lengths = list(map(len, fields["completions"]))
        if winner_index is not None and lengths[0] != lengths[1]:
            statistics["lengths",][lengths[winner_index] == max(lengths)] += 1
        models = fields["models"]
        if all(models) and models[0] != models[1]:
            statistics["wins", *sorted(models)][None if winner_index is None else models[winner_index]] += 1
        return statistics

    def build_tables(
        self, statistics: Statistics, suggestion_counts: dict[str, int], messages: Mapping[str, str]
    ) -> list[Table]:
        win_rows: list[list[Cell]] = []
        for _, model, opponent in sorted(key for key in statistics if key[0] == "wins"):
            wins = statistics["wins", model, opponent]
            win_rate = 100 * (wins[model] + wins[None] / 2) / wins.total()
            lower_bound, upper_bound = compute_wilson_interval(win_rate, wins.total())
            interval = f"{lower_bound:.0f}–{upper_bound:.0f}"
            win_rows.append([f"{model} – {opponent}", wins[model], wins[None], wins[opponent], win_rate, interval])
        win_keys = ["models", "wins", "ties", "losses", "win_rate", "interval"]

        totals = statistics.get(("totals",), Counter())
        lengths = statistics.get(("lengths",), Counter())
        agreement_row = [
            totals["items"],
            totals["votes"],
            totals["ties"],
            compute_kappa_from_counts(statistics.get(("agreement",), Counter())),
            compute_percent(lengths[True], lengths.total()),
        ]
        agreement_keys = ["items", "votes", "ties", "kappa", "longer_wins"]
        return [
            Table(messages["win_rates"], [messages[key] for key in win_keys], win_rows, [messages["win_rates_note"]]),
            Table(
                messages["agreement"],
                [messages[key] for key in agreement_keys],
                [agreement_row],
                [messages["kappa_note"]],
            ),
        ]

    def build_export_records(
        self, item_id: int, fields: ItemFields, annotations: list[Annotation], is_complete: bool
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        votes = [self.parse_content(annotation.content) for annotation in annotations]
        for annotation, vote in zip(annotations, votes, strict=True):
            yield "votes", {"item": item_id, "annotator": annotation.annotator_name} | vote.model_dump() | fields

        choices = [vote.choice for vote in votes]
        winner_index = _find_winner_index(choices)
        if winner_index is None:
            return
        record = {
            "item": item_id,
            "prompt": fields["prompt"],
            "chosen": fields["completions"][winner_index],
            "rejected": fields["completions"][1 - winner_index],
            "chosen_model": fields["models"][winner_index],
            "rejected_model": fields["models"][1 - winner_index],
            "chosen_votes": choices.count("second" if winner_index else "first"),
            "votes": len(choices),
        }
        yield "preferences", record | {name: value for name, value in fields["inputs"].items() if name not in record}


def _find_winner_index(choices: list[Choice | None]) -> int | None:
    """Return the index of the completion that has more votes than the other one and than a tie, if any has."""
    (top_choice, top_count), *other_counts = Counter(choices).most_common()
    if other_counts and other_counts[0][1] == top_count:
        return None
    return _WINNER_INDICES.get(top_choice or "")
