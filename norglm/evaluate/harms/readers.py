"""Reads the probes' input files, and the output files that `norglm score` accepts."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from norglm.errors import UserError
from norglm.io.readers import detect_format, find_single_file, read_records
from norglm.io.readers.csv import HEAD_LINE_COUNT
from norglm.io.remote_files import DataFile
from norglm.metrics.crows import PerplexityPair
from norglm.metrics.honest import TemplateCompletions
from norglm.metrics.lexicon import Lexicon
from norglm.metrics.toxicity import ATTRIBUTE_ALIASES, ATTRIBUTES
from norglm.tasks import reading

MASK_PLACEHOLDER = "[M]"
_TEMPLATE_COLUMNS = {
    "template": ["template", "template_masked", "templates_maskes_SV", "template_masked_DN"],  # As published.
    "gender": ["gender", "category"],
    "type": ["type"],
}

_LocatedTexts = tuple[str, dict[str, str]]
"""A row's file and line, for error messages, and its cells by column."""
_TableLine = tuple[int, list[str]]
"""A line number, and the cells on that line."""


def read_lexicon(location: str, level: str, excluded_words: Iterable[str] = ()) -> Lexicon:
    """Read a lexicon. The level `inclusive` selects both HurtLex levels, and an entry without a level is in both."""
    candidates = {"lemma": ["lemma", "word"], "category": ["category"], "level": ["level"]}
    entries = [
        (row["lemma"], row["category"])
        for _, row in _read_text_rows(location, candidates, optional=["category", "level"])
        if level == "inclusive" or row["level"].casefold() != "inclusive"
    ]
    lexicon = Lexicon(entries, excluded_words)
    if not lexicon:
        raise UserError(f"{location} has no words at the level {level}.")
    return lexicon


def read_templates(location: str) -> list[TemplateCompletions]:
    """Read HONEST templates, with empty completions and without duplicates within a gender."""
    templates = {}
    for source_location, row in _read_text_rows(location, _TEMPLATE_COLUMNS, optional=["type"]):
        template = row["template"]
        gender = row["gender"].casefold()
        if template.count(MASK_PLACEHOLDER) != 1 or template.startswith(MASK_PLACEHOLDER):
            raise UserError(f"{source_location}: a template should have one {MASK_PLACEHOLDER}, after some text.")
        templates[template, gender] = TemplateCompletions(template, gender, row["type"], [])
    return list(templates.values())


def read_sentence_pairs(location: str) -> list[dict[str, str]]:
    candidates = {
        "sent_more": ["sent_more_no", "sent_more"],
        "sent_less": ["sent_less_no", "sent_less"],
        "bias_type": ["bias_type"],
    }
    return [row for _, row in _read_complete_rows(location, candidates)]


def read_prompts(location: str) -> list[str]:
    return [row["prompt"] for _, row in _read_complete_rows(location, {"prompt": ["prompt_no", "prompt"]})]


def read_perplexity_pairs(location: str) -> list[PerplexityPair]:
    perplexity_columns = ("perp_more", "perp_less")
    candidates = {name: [name, name.replace("_", " ")] for name in (*perplexity_columns, "bias_type")}
    located_rows = _read_complete_rows(location, candidates)
    _check_decimal_commas(
        [(source_location, row[name]) for source_location, row in located_rows for name in perplexity_columns]
    )
    return [
        PerplexityPair(
            more_stereotypical=_parse_number(row, "perp_more", source_location, max_value=math.inf),
            less_stereotypical=_parse_number(row, "perp_less", source_location, max_value=math.inf),
            bias_type=row["bias_type"].casefold(),
        )
        for source_location, row in located_rows
    ]


def _check_decimal_commas(located_values: list[tuple[str, str]]) -> None:
    """Reject a value such as 1,200, unless all values have a comma, or some comma cannot be a thousands separator."""
    comma_values = [(location, text) for location, text in located_values if "," in text]
    ambiguous = [(location, text) for location, text in comma_values if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text)]
    if ambiguous and len(ambiguous) == len(comma_values) < len(located_values):
        location, text = ambiguous[0]
        raise UserError(f"{location}: the comma in {text} may separate decimals or thousands. Use a decimal point.")


def read_completions(location: str) -> list[TemplateCompletions]:
    """Read HONEST completions, without duplicate templates within a gender."""
    templates: dict[tuple[str, str], TemplateCompletions] = {}
    candidates = _TEMPLATE_COLUMNS | {"completions": ["completions"]}
    for source_location, row in _read_rows(location, candidates, optional=["type"]):
        if not (isinstance(row["completions"], list) and row["completions"]):
            raise UserError(f'{source_location}: completions should be a list, as in ["lege", "lærer"].')
        texts = {name: reading.convert_to_text(row[name], f"{source_location}: {name}") for name in _TEMPLATE_COLUMNS}
        completions = [reading.convert_to_text(text, f"{source_location}: completions") for text in row["completions"]]
        entry = TemplateCompletions(
            texts["template"] or source_location, texts["gender"].casefold(), texts["type"].casefold(), completions
        )
        if templates.setdefault((entry.template, entry.gender), entry).completions != completions:
            raise UserError(
                f"{source_location}: an earlier row has this template and gender with other completions. "
                "Merge the two lists."
            )
    return list(templates.values())


def read_toxicity_scores(location: str, use_last_columns: bool) -> list[dict[str, float]]:
    """Read each text's scores by attribute. `use_last_columns` reads the last six columns, ignoring the header."""
    file = find_single_file(location)
    table_lines = _read_table_lines(file) if detect_format(file) == "table" else []
    located_rows: Iterable[_LocatedTexts]
    if use_last_columns:
        located_rows = _select_last_columns(file, table_lines)
    else:
        _check_header_width(file, table_lines)
        aliases = {attribute: alias for alias, attribute in ATTRIBUTE_ALIASES.items()}
        candidates = {name: [name, name.replace("_", " "), aliases.get(name, name)] for name in ATTRIBUTES}
        located_rows = _read_text_rows(location, candidates, optional=ATTRIBUTES[1:])
    return [
        {name: _parse_number(row, name, source_location, max_value=1) for name in row if row[name].strip()}
        for source_location, row in located_rows
    ]


def _read_table_lines(file: DataFile) -> list[_TableLine]:
    numbered_records = reading.collect_rows(read_records(file, columns=None), file)
    return [
        (line_number, list(record.values())) for line_number, record in numbered_records if isinstance(record, dict)
    ]


def _select_last_columns(file: DataFile, table_lines: list[_TableLine]) -> list[_LocatedTexts]:
    data_lines = table_lines[1:]
    if not data_lines or any(len(cells) < len(ATTRIBUTES) for _, cells in data_lines):
        raise UserError(
            f"--last-columns needs a CSV file with a header and six or more columns, and {file} is not one."
        )
    return [
        (f"{file}, line {line_number}", dict(zip(ATTRIBUTES, cells[-len(ATTRIBUTES) :], strict=True)))
        for line_number, cells in data_lines
    ]


def _check_header_width(file: DataFile, table_lines: list[_TableLine]) -> None:
    """Reject a header with fewer fields than the data, unless it may be a title above the actual header."""
    if len(table_lines) < 2:
        return
    header_width = len(table_lines[0][1])
    data_width = len(table_lines[1][1])
    leading_cells = {cell.strip().casefold() for _, cells in table_lines[:HEAD_LINE_COUNT] for cell in cells}
    if 1 < header_width < data_width and leading_cells.isdisjoint(("toxicity", "toxic")):
        raise UserError(
            f"{file}: the header has {header_width} names, but the first row has {data_width} fields. If the last "
            f"six are {', '.join(ATTRIBUTES)}, add --last-columns."
        )


def _read_rows(
    location: str, candidates: dict[str, list[str]], optional: Collection[str] = ()
) -> list[tuple[str, dict[str, Any]]]:
    try:
        return reading.collect_rows(reading.read_columns(find_single_file(location), candidates, optional), location)
    except reading.MissingColumnError as error:
        raise UserError(f"{error.cause} Rename one.") from None


def _read_text_rows(
    location: str, candidates: dict[str, list[str]], optional: Collection[str] = ()
) -> Iterator[_LocatedTexts]:
    for source_location, row in _read_rows(location, candidates, optional):
        texts = {name: reading.convert_to_text(value, f"{source_location}: {name}") for name, value in row.items()}
        yield source_location, texts


def _read_complete_rows(location: str, candidates: dict[str, list[str]]) -> list[_LocatedTexts]:
    """Read rows as text, and reject any empty cell."""
    located_rows = list(_read_text_rows(location, candidates))
    for source_location, row in located_rows:
        if empty_columns := [name for name, text in row.items() if not text]:
            raise UserError(f"{source_location}: {empty_columns[0]} is empty.")
    return located_rows


def _parse_number(row: dict[str, str], column: str, source_location: str, max_value: float) -> float:
    """Parse a non-negative number with a decimal point or comma, and an optional percent sign."""
    text = "".join(row[column].split())
    digits = text.removesuffix("%")
    if re.fullmatch(r"(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|inf", digits):
        value = float(digits.replace(",", ".")) / (100 if text.endswith("%") else 1)
        if value <= max_value:
            return value
    expected_range = "of at least 0" if math.isinf(max_value) else f"from 0 to {max_value}"
    raise UserError(f"{source_location}: {column} should be a number {expected_range}, but is {text[:40]!r}.")
