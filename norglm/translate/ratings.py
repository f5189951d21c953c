"""Summarizes a sheet of human ratings of translations, as in Table 6 of the NorGLM paper."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from norglm.errors import UserError
from norglm.io.readers import Record, find_single_file, get_field
from norglm.metrics.agreement import compute_fleiss_kappa
from norglm.tasks import reading

ASPECTS = ("adequacy", "fluency")
_SET_COLUMNS = ("dataset", "system")
_ITEM_COLUMNS = ("item", "id", "sample")
_RATER_COLUMNS = ("rater", "annotator")
_STATISTIC_WORDS = frozenset(
    "mean average avg median mode majority consensus final sum total count sd std stdev stddev var variance range diff "
    "difference kappa alpha agreement minimum maximum snitt gjennomsnitt gjennomsnittet middel totalt flertall "
    "standardavvik avvik".split()
)
_AMBIGUOUS_RATERS = frozenset("min max sum alpha kappa sd var".split())
"""Names of statistics that are also personal names, initials or pseudonyms."""
_RATING_PATTERN = re.compile(r"[1-5]([.,]0+)?")
_COMMENT_WORDS = frozenset("comment comments note notes kommentar kommentarer merknad merknader".split())

_LocatedRecord = tuple[str, Record]
"""A record's file and line, for error messages, and the record."""
_RatingTable = dict[tuple[str, str], dict[str, dict[str, int]]]
"""Ratings by (set name, aspect), then by item, then by rater."""


class _Rating(NamedTuple):
    aspect: str
    item: str
    rater: str
    value: int


def summarize_ratings(location: str) -> dict[str, Any]:
    """Return each aspect's metrics over the whole sheet, and under `by_set` for each dataset and system."""
    file = find_single_file(location)
    headers = [*(f"*{aspect}*" for aspect in ASPECTS), *_ITEM_COLUMNS, *_RATER_COLUMNS, *_SET_COLUMNS]
    all_records = reading.collect_rows(reading.read_valid_records(file, headers), file, allow_empty=True)
    records = [(source_location, record) for source_location, record in all_records if not _is_statistics_row(record)]
    aspects_by_column, ignored_columns = _classify_columns([record for _, record in records])
    _check_single_criterion(aspects_by_column, str(file))
    records = [
        (source_location, record)
        for source_location, record in records
        if _get_first_text(record, aspects_by_column, source_location)
    ]
    statistic_raters = _find_statistic_raters(records, aspects_by_column, all_records)
    records = [(location, record) for location, record in records if _get_rater(record) not in statistic_raters]
    _check_consistently_filled(records, _ITEM_COLUMNS)
    for column in _SET_COLUMNS:
        _check_consistently_filled(records, [column])

    ratings = _collect_ratings(records, aspects_by_column)
    if not ratings:
        raise UserError(
            f"{file} has no ratings. Expected the columns item, rater, adequacy and fluency, "
            "or one row per item with the columns adequacy_1, adequacy_2 and so on."
        )
    set_names = sorted({set_name for set_name, _ in ratings})
    return _compute_metrics(ratings, set_names) | {
        "by_set": {set_name: _compute_metrics(ratings, [set_name]) for set_name in set_names if set_name},
        "rating_columns": list(aspects_by_column),
        "ignored_columns": ignored_columns,
        "ignored_rows": len(all_records) - len(records),
    }


def _collect_ratings(records: list[_LocatedRecord], aspects_by_column: dict[str, str]) -> _RatingTable:
    ratings: _RatingTable = defaultdict(lambda: defaultdict(dict))
    for source_location, record in records:
        set_values = (_get_first_text(record, [column], source_location) for column in _SET_COLUMNS)
        set_name = " / ".join(filter(None, set_values))
        for rating in _read_ratings(record, aspects_by_column, source_location):
            item_ratings = ratings[set_name, rating.aspect][rating.item]
            if rating.rater in item_ratings:
                raise UserError(
                    f"{source_location}: {rating.rater} has already rated this item. Give each item a unique id."
                )
            item_ratings[rating.rater] = rating.value
    return ratings


def _compute_metrics(ratings: _RatingTable, set_names: list[str]) -> dict[str, Any]:
    metrics = {}
    for aspect in ASPECTS:
        ratings_by_item = [
            list(item_ratings.values())
            for set_name in set_names
            for item_ratings in ratings.get((set_name, aspect), {}).values()
        ]
        if values := [value for item_values in ratings_by_item for value in item_values]:
            metrics[aspect] = {
                "mean": statistics.fmean(values),
                "kappa": compute_fleiss_kappa(ratings_by_item),
                "items": len(ratings_by_item),
                "ratings": len(values),
            }
    return metrics


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _get_aspect(column: str) -> str | None:
    return next((aspect for aspect in ASPECTS if aspect in column.casefold()), None)


def _is_statistics_row(record: Record) -> bool:
    """Return whether the first non-empty cell, the item or the rater labels the row as a mean or a total."""
    first_cell = next((value for value in record.values() if value not in ("", None)), "")
    items = [get_field(record, column) for column in _ITEM_COLUMNS]
    labels = [first_cell, *(get_field(record, column) for column in _RATER_COLUMNS)]
    rater = _get_rater(record)
    if rater in _AMBIGUOUS_RATERS and any(item not in ("", None) for item in items):
        labels = [label for label in labels if str(label).strip().casefold() != rater]  # See `_find_statistic_raters`.
    return any(map(_is_statistic_label, [*items, *labels]))


def _is_statistic_label(label: Any) -> bool:
    words = set(_split_words(str(label))) - {"overall", "grand", "all", "score", "rating", "per", "rater"}
    return bool(words) and words <= _STATISTIC_WORDS | {"min"} and not re.search(r"\d", str(label))


def _get_rater(record: Record) -> str:
    values = (get_field(record, column) for column in _RATER_COLUMNS)
    return next((str(value).strip().casefold() for value in values if value not in ("", None)), "")


def _find_statistic_raters(
    records: list[_LocatedRecord], rating_columns: Iterable[str], all_records: list[_LocatedRecord]
) -> set[str]:
    """Return the `_AMBIGUOUS_RATERS` whose values are not ratings, or are computed from the other raters' values."""
    if not any(_get_rater(record) in _AMBIGUOUS_RATERS for _, record in records):
        return set()
    peer_values: dict[tuple[str, ...], list[int]] = defaultdict(list)
    texts_by_rater: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for location, record in records:
        rater = _get_rater(record)
        item_key = [_get_first_text(record, [column], location) for column in (*_SET_COLUMNS, *_ITEM_COLUMNS)]
        for column in rating_columns:
            text = _get_first_text(record, [column], location)
            if text and rater in _AMBIGUOUS_RATERS:
                texts_by_rater[rater][*item_key, column] = text
            elif _RATING_PATTERN.fullmatch(text):
                peer_values[*item_key, column].append(int(text[0]))

    statistic_raters = {
        rater
        for rater, texts in texts_by_rater.items()
        if statistics.fmean(bool(_RATING_PATTERN.fullmatch(text)) for text in texts.values()) < 0.5
    }
    for rater, reduce_values in (("min", min), ("max", max), ("sum", sum)):
        texts = texts_by_rater[rater]
        if any(len(peer_values[key]) > 1 for key in texts) and all(
            re.fullmatch(rf"{reduce_values(peer_values[key] or [0])}([.,]0+)?", text) for key, text in texts.items()
        ):
            statistic_raters.add(rater)
    # A rater may give the lowest or the highest rating of every item, so a match counts only beside another statistic.
    raters = {_get_rater(record) for _, record in all_records}
    statistic_count = len(statistic_raters) + sum(map(_is_statistic_label, raters - _AMBIGUOUS_RATERS))
    return statistic_raters if statistic_count > 1 else statistic_raters - {"min", "max"}


def _classify_columns(records: list[Record]) -> tuple[dict[str, str], list[str]]:
    """Return the aspect of each rating column, and the columns that contain statistics or comments."""
    aspects = {column: aspect for record in records for column in record if (aspect := _get_aspect(column))}
    ignored_columns = [
        column
        for column, aspect in aspects.items()
        if (_STATISTIC_WORDS | _COMMENT_WORDS).intersection(_split_words(re.sub(f"(?i){aspect}", " ", column)))
    ]
    # Max and Min are also personal names, so such a column is a statistic only if its values match.
    for column, aspect in aspects.items():
        for word, reduce_values in (("min", min), ("max", max)):
            peer_columns = [
                peer for peer in aspects if aspects[peer] == aspect and peer not in (column, *ignored_columns)
            ]
            if word not in _split_words(column) or len(peer_columns) < 2:
                continue
            peer_values = [[str(record[peer]) for peer in peer_columns if record.get(peer)] for record in records]
            if all(
                str(record.get(column)) == reduce_values(values)
                for record, values in zip(records, peer_values, strict=True)
                if values
            ):
                ignored_columns.append(column)
    return {column: aspect for column, aspect in aspects.items() if column not in ignored_columns}, ignored_columns


def _check_single_criterion(aspects_by_column: dict[str, str], file_name: str) -> None:
    """Reject columns such as `title_fluency_1` and `summary_fluency_1`, which are two criteria and not two raters."""
    columns_by_rater: dict[tuple[str, str], str] = {}
    for column, aspect in aspects_by_column.items():
        rater = column.casefold().partition(aspect)[2].strip(" _-")
        if re.search(r"\d", rater) and columns_by_rater.setdefault((aspect, rater), column) != column:
            raise UserError(
                f"{file_name}: {columns_by_rater[aspect, rater]} and {column} both rate {aspect} for rater {rater}. "
                "Use a separate file for each criterion."
            )


def _check_consistently_filled(records: list[_LocatedRecord], columns: Iterable[str]) -> None:
    """Check that either all records or none have a value in one of `columns`."""
    empty_locations = [location for location, record in records if not _get_first_text(record, columns, location)]
    if 0 < len(empty_locations) < len(records):
        raise UserError(
            f"{empty_locations[0]}: {' or '.join(columns)} is empty, but other rows have a value. "
            "Add the value, or delete the row if it contains no ratings."
        )


def _get_first_text(record: Record, columns: Iterable[str], source_location: str) -> str:
    """Return the text of the first non-empty one of `columns`, or an empty string."""
    texts = (reading.convert_to_text(get_field(record, column), f"{source_location}: {column}") for column in columns)
    return next(filter(None, texts), "")


def _read_ratings(record: Record, aspects_by_column: dict[str, str], source_location: str) -> Iterator[_Rating]:
    """Yield the ratings in the non-empty cells of `record`."""
    item = _get_first_text(record, _ITEM_COLUMNS, source_location)
    rater = _get_first_text(record, _RATER_COLUMNS, source_location)
    for column, aspect in aspects_by_column.items():
        text = reading.convert_to_text(record.get(column), f"{source_location}: {column}")
        if not text:
            continue
        if not _RATING_PATTERN.fullmatch(text):
            raise UserError(f"{source_location}: {column} should be an integer from 1 to 5, but is {text[:40]!r}.")
        if column.strip().casefold() != aspect and not rater:  # Wide format: a row per item, and a column per rater.
            yield _Rating(aspect, item=source_location, rater=column, value=int(text[0]))
        elif item and rater:
            yield _Rating(aspect, item.casefold(), rater.casefold(), int(text[0]))
        else:
            raise UserError(f"{source_location}: a rating needs values in the columns item and rater.")
