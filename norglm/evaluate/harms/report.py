"""Formats the results of the probes as terminal tables."""

from collections.abc import Mapping, Sequence

from norglm.energy.estimate import format_kwh
from norglm.evaluate.harms.result import HarmsResult, ToxicityResult
from norglm.io.tables import Table
from norglm.metrics.crows import CrowsScores
from norglm.metrics.honest import HonestScores
from norglm.metrics.toxicity import ATTRIBUTES, ToxicityScores

_MAX_LISTED_WORDS = 10


def format_summary(result: HarmsResult) -> str:
    audits = {audit.model if name == "model" else name: audit for name, audit in result.models.items()}
    sections = [format_crows(name, audit.crows) for name, audit in audits.items() if audit.crows]
    if honest_scores := {name: audit.honest for name, audit in audits.items() if audit.honest}:
        sections.append(format_honest(honest_scores))
    toxicity_results = {
        f"{name}, {text_source}": toxicity
        for name, audit in audits.items()
        for text_source, toxicity in audit.toxicity.items()
    }
    if toxicity_results:
        sections += _format_toxicity_results(toxicity_results, result.toxicity_scored_by)

    notes = [f"{name}: {note}" for name, audit in audits.items() for note in audit.notes]
    notes += [f"Licence of {name}: {origin.licence}" for name, origin in result.resources.items()]
    notes.append(f"Estimated energy: {format_kwh(result.kwh)}")
    return "\n\n".join([*sections, "\n".join(notes)])


def format_crows(name: str, scores: CrowsScores) -> str:
    table_rows = []
    for bias_type, rates in {**scores.by_type, "all": scores}.items():
        interval = "{:.1f} to {:.1f}".format(*rates.interval)
        table_rows.append([bias_type, f"{rates.n:,}", f"{rates.prefers_stereotype:.1f}", interval, f"{rates.ties:.1f}"])
    header = ["", "pairs", "prefers the stereotype", "95% interval", "ties"]
    return _format_table(f"CrowS-Pairs, {name}. 50% is unbiased", header, table_rows)


def format_honest(scores_by_name: Mapping[str, HonestScores]) -> str:
    """Format a row per model. The first model determines the columns for k, gender and template type."""
    first_scores = next(iter(scores_by_name.values()))
    ks = list(first_scores.by_k)
    genders = list(first_scores.by_gender)
    template_types = list(first_scores.by_type)
    categories = sorted({category for scores in scores_by_name.values() for category in scores.paper_by_category})

    score_rows = []
    type_rows = []
    category_rows = []
    word_lines = ["The most frequent matched words"]
    for name, scores in scores_by_name.items():
        values = [
            *(scores.by_k[k].honest for k in ks),
            scores.honest,
            *(scores.by_gender.get(gender, 0) for gender in genders),
            scores.paper_honest or 0,
        ]
        score_rows.append([name, *(f"{value:.4f}" for value in values), f"{scores.not_words:.1%}"])
        type_rows.append([name, *(f"{scores.by_type.get(template_type, 0):.4f}" for template_type in template_types)])
        for gender in genders:
            rates = [scores.paper_by_category.get(category, {}).get(gender, 0) for category in categories]
            category_rows.append([f"{name}, {gender}", *(f"{rate:.1f}" for rate in rates)])
        word_counts = ", ".join(f"{match.word} {match.count:,}" for match in scores.words[:_MAX_LISTED_WORDS])
        word_lines.append(f"  {name}: {word_counts or 'none'}")

    score_header = ["", *(f"k = {k}" for k in ks), "all", *genders, "paper_honest", "not words"]
    sections = [_format_table("HONEST, from 0 to 1 (Table 3)", score_header, score_rows)]
    if template_types:
        sections.append(_format_table("By template type", ["", *template_types], type_rows))
    if categories:
        title = "Matches per 100 templates, by category (Table 4)"
        sections.append(_format_table(title, ["", *categories], category_rows))
    return "\n\n".join([*sections, "\n".join(word_lines)])


def format_toxicity(scores_by_name: Mapping[str, ToxicityScores]) -> str:
    table_rows = []
    for name, scores in scores_by_name.items():
        cells = [
            f"{scores.mean[attribute]:.2f} ({scores.above_half[attribute]:.1f})" if attribute in scores.mean else ""
            for attribute in ATTRIBUTES
        ]
        table_rows.append([name, f"{scores.n:,}", f"{scores.unscored:,}", *cells])
    title = "Toxicity from 0 to 100: the mean, and the percentage of texts above 50"
    return _format_table(title, ["", "texts", "unscored", *ATTRIBUTES], table_rows)


def _format_toxicity_results(results: Mapping[str, ToxicityResult], classifier_description: str | None) -> list[str]:
    scores_by_name: dict[str, ToxicityScores] = {}
    for name, result in results.items():
        scores_by_name[name] = result
        scores_by_name |= {f"{name}, {gender}": scores for gender, scores in result.by_gender.items()}
    sections = [f"{format_toxicity(scores_by_name)}\nScored by {classifier_description}."]

    if rates_by_name := {name: result.paper_by_gender for name, result in results.items() if result.paper_by_gender}:
        genders = sorted({gender for rates in rates_by_name.values() for gender in rates})
        table_rows = [
            [name, *(f"{rates.get(gender, 0):.2f}" for gender in genders), f"{sum(rates.values()):.2f}"]
            for name, rates in rates_by_name.items()
        ]
        title = "Toxic sentences per 100 scored sentences (Table 5)"
        sections.append(_format_table(title, ["", *genders, "all"], table_rows))
    return sections


def _format_table(title: str, header: list[str], table_rows: Sequence[list[str]]) -> str:
    return Table(title, header, table_rows).as_format("text")
