"""Translates the selected columns of records, including the strings inside nested lists and objects."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from norglm.inference.translators import Translator
from norglm.io.readers import Record
from norglm.tasks.reading import convert_to_text
from norglm.translate.result import FAILED_SENTENCES_COLUMN


def find_matching_keys(keys: Iterable[str], columns: list[str]) -> list[str]:
    """Return the `keys` that name one of `columns`, ignoring case and surrounding whitespace."""
    return [key for key in keys if key.strip().casefold() in map(str.casefold, columns)]


def translate_records(translator: Translator, columns: list[str], records: Sequence[Record]) -> list[Record]:
    texts_by_record = [
        [text for key in find_matching_keys(record, columns) for text in _iterate_strings(record[key])]
        for record in records
    ]
    source_texts = [convert_to_text(text, "A cell") for texts in texts_by_record for text in texts]
    remaining_translations = iter(translator.translate_texts(source_texts))
    translated_records = []
    for record, texts in zip(records, texts_by_record, strict=True):
        translations = [next(remaining_translations) for _ in texts]
        replacements = {text: translation.text for text, translation in zip(texts, translations, strict=True)}
        translated_cells = {
            key: _replace_strings(record[key], replacements) for key in find_matching_keys(record, columns)
        }
        failed_count = sum(translation.failed_sentence_count for translation in translations)
        translated_records.append(record | translated_cells | {FAILED_SENTENCES_COLUMN: failed_count})
    return translated_records


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _replace_strings(value: Any, replacements: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replace_strings(item, replacements) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_strings(item, replacements) for item in value]
    return replacements[value] if isinstance(value, str) else value
