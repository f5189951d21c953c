"""Ranks the runs of a sweep, and states what the ranking supports."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from norglm.pretrain.config import PretrainRecipe
from norglm.run.comparison import group_by_validation_data
from norglm.sweep.grid import Trial, format_settings, get_setting
from norglm.sweep.result import Configuration, SweepResult, SweepRun


def rank_runs(trials: Sequence[Trial], runs: Sequence[SweepRun], metric: str) -> SweepResult:
    """Rank by the mean of `metric` over the seeds. `runs` has the state of each of `trials`."""
    ranking = _group_by_seed(runs)
    comparable_runs, validation_notes = _select_comparable_runs(runs, metric)
    ranked = [entry for entry in ranking if all(run.out in comparable_runs for run in entry.runs)]
    ranked.sort(key=lambda entry: entry.mean or 0, reverse=_is_higher_better(metric))
    for rank, entry in enumerate(ranked, 1):
        entry.rank = rank
        if rank > 1 and entry.standard_deviation is not None:
            entry.exceeds_spread = _compute_gap(ranked[0], entry) > _compute_spread(ranked[0], entry)

    edge_notes = {}
    notes = [f"{run.out} {run.state}: {run.error}" for run in runs if run.error]
    if ranked:
        best_trial = next(trial for trial in trials if trial.recipe.out == ranked[0].runs[0].out)
        edge_notes = dict(_find_edges(trials, best_trial))
        notes += [*_describe_best(ranked), *edge_notes.values(), *_describe_derived_keys(trials)]
    notes += validation_notes
    if open_count := sum(run.state not in ("finished", "diverged") for run in runs):
        notes.append(f"{open_count} of {len(runs)} runs have not finished. The same command resumes the sweep.")
    unranked = [entry for entry in ranking if entry.rank is None]
    return SweepResult(metric=metric, ranking=ranked + unranked, edge_keys=list(edge_notes), notes=notes)


def _is_higher_better(metric: str) -> bool:
    return metric.endswith(("accuracy", "_f1", "chosen_reward", "_per_s", "mfu"))


def _group_by_seed(runs: Sequence[SweepRun]) -> list[Configuration]:
    configurations: dict[str, Configuration] = {}
    for run in runs:
        settings = {key: value for key, value in run.settings.items() if key != "seed"}
        configurations.setdefault(format_settings(settings), Configuration(settings=settings, runs=[])).runs.append(run)
    for configuration in configurations.values():
        values = [run.value for run in configuration.runs if run.value is not None]
        configuration.mean = statistics.fmean(values) if values else None
        configuration.standard_deviation = statistics.stdev(values) if len(values) > 1 else None
    return list(configurations.values())


def _select_comparable_runs(runs: Sequence[SweepRun], metric: str) -> tuple[set[str], list[str]]:
    """Return the `out` of the largest group of finished runs with the same validation data, and a note on any other."""
    groups = group_by_validation_data({run.out: Path(run.out) for run in runs if run.value is not None}, metric)
    if len(groups) < 2:
        return set(*groups), []
    if len(groups[0]) == 1:
        groups.insert(0, [])  # No two runs are comparable.
    other_count = sum(map(len, groups[1:]))
    note = f"{other_count} finished runs are not ranked, because they were validated on other tokens than the rest."
    return set(groups[0]), [note]


def _compute_gap(best: Configuration, other: Configuration) -> float:
    return abs((other.mean or 0) - (best.mean or 0))


def _compute_spread(best: Configuration, other: Configuration) -> float:
    return (best.standard_deviation or 0) + (other.standard_deviation or 0)


def _describe_best(ranked: Sequence[Configuration]) -> Iterator[str]:
    best = ranked[0]
    if not best.settings:
        return
    yield f"Best: {format_settings(best.settings)}, in {', '.join(run.out for run in best.runs)}"
    if len(ranked) == 1:
        return
    gap = _compute_gap(best, ranked[1])
    if ranked[1].exceeds_spread is None:
        yield f"It leads by {gap:.2g}, with one seed. `--grid seed=0,1,2` shows whether that exceeds the noise."
    else:
        relation = "exceeds" if ranked[1].exceeds_spread else "is within"
        spread = _compute_spread(best, ranked[1])
        yield f"Its lead of {gap:.2g} {relation} the spread between seeds, {spread:.2g} (both standard deviations)."


def _find_edges(trials: Sequence[Trial], best_trial: Trial) -> Iterator[tuple[str, str]]:
    """Yield each numeric key whose best value is extreme, with a note. A value of 0 cannot be lowered."""
    for key in (key for key in best_trial.settings if key != "seed"):
        values = [get_setting(trial.recipe, key) for trial in trials]
        numbers = {value for value in values if type(value) in (int, float)}
        best_value = get_setting(best_trial.recipe, key)
        if len(numbers) > 1 and best_value and best_value in (min(numbers), max(numbers)):
            direction = "lower" if best_value == min(numbers) else "higher"
            yield key, f"The best {key}, {best_value}, is at the edge of the grid. Add a {direction} value."


def _describe_derived_keys(trials: Sequence[Trial]) -> Iterator[str]:
    values_by_key = defaultdict(set)
    for trial in trials:
        for key in trial.recipe.derived_keys if isinstance(trial.recipe, PretrainRecipe) else ():
            if key not in trial.settings:
                values_by_key[key].add(get_setting(trial.recipe, key))
    for key, values in values_by_key.items():
        if len(values) > 1:
            yield f"{key} is auto, so it also varies, from {min(values)} to {max(values)}."
