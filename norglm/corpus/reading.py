"""Detects the format of an input file from its first records, and reads its documents."""

import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from norglm.corpus import source_code
from norglm.corpus.config import FormatName, SourceConfig
from norglm.corpus.source_formats import SOURCE_FORMATS, ColumnNames, RawDocument, Rejection
from norglm.corpus.text.quality import Profile
from norglm.corpus.urls import sanitize_url
from norglm.errors import UserError
from norglm.io import readers
from norglm.io.readers import InvalidRecord, Record, json_lines
from norglm.io.readers.record import MAX_RECORD_SIZE
from norglm.io.remote_files import DataFile
from norglm.redaction import redact_text

INVALID_RECORD_HINTS = {
    "invalid_json": "Each line should be a JSON object. `jq -c '.[]'` converts a JSON array. Exclude metadata files.",
    "not_utf8": "The file is not UTF-8. Convert it with `iconv`, or if it is compressed, add the matching suffix.",
    "too_large": f"A record may have at most {MAX_RECORD_SIZE:,} bytes. Put each document on its own line.",
    "extra_cells": "A cell that contains the separator must be in double quotes.",
    "no_text": "If the text is in another field, name it with text_field=.",
}
"""The drop reasons that indicate a malformed file and not low-quality text, each with how to fix it."""

URL_FIELDS = ("url", "u", "uri", "source_url", "link")
"""The names of the field with a document's URL, in order of preference."""

_MAX_HEAD_RECORDS = 100
_MAX_HEAD_CHARACTERS = 200_000
_MIN_HEAD_RECORDS = 5
_MAX_LISTED_FIELDS = 20
_FORMAT_SPECIFIC_KEYS: dict[str, FormatName] = {
    "doc_types": "ncc",
    "first_year": "ncc",
    "last_year": "ncc",
    "subreddits": "reddit",
}

NumberedRecord = tuple[int, Record | InvalidRecord]
"""A line number and the record that starts there."""


@dataclass(frozen=True)
class DocumentReader:
    file: DataFile
    config: SourceConfig
    format: FormatName
    columns: ColumnNames
    has_urls: bool = False
    """Whether any of the first documents has a URL."""

    @property
    def profile(self) -> Profile:
        return self.config.profile or SOURCE_FORMATS[self.format].default_profile

    def read_documents(self) -> Iterator[tuple[int, RawDocument]]:
        return self.extract_documents(_read_records(self.file, self.config))

    def extract_documents(self, records: Iterable[NumberedRecord]) -> Iterator[tuple[int, RawDocument]]:
        """Yield each document with its line number. An invalid record yields a document that has a `rejection`."""
        parse_record = SOURCE_FORMATS[self.format].parse_record
        for line_number, record in records:
            if isinstance(record, InvalidRecord):
                excerpt = re.sub(r"\\[nrt]", " ", record.excerpt)  # An escape would hide a number from PII masking.
                yield line_number, RawDocument(redact_text(excerpt), rejection=Rejection(record.reason))
                continue
            try:
                documents = parse_record(record, self.columns, self.config)
            except (AttributeError, KeyError, TypeError):  # A field does not have the type that the format specifies.
                documents = (RawDocument(None),)
            for document in documents:
                if not isinstance(document.text, str):
                    note = "has " + ", ".join(list(record)[:_MAX_LISTED_FIELDS])
                    document = RawDocument("", document.id, rejection=Rejection("no_text", note))
                yield line_number, document


def create_reader(file: DataFile, config: SourceConfig) -> DocumentReader:
    """Detect the format of `file`. Reject the file if most of its first records are invalid, so as to fail early."""
    is_code = config.profile == "code"
    if _is_source_file(file, config):
        return DocumentReader(file, config, "plain", _resolve_column_names([], "text"))
    if source_code.has_source_suffix(file):
        raise UserError(
            f"{file}: the name should end in one of {readers.SUPPORTED_SUFFIXES}. For source code, set profile=code."
        )
    head = _read_head(file, config)
    valid_records = [record for _, record in head if not isinstance(record, InvalidRecord)]
    text_field = config.text_field or (_find_code_column(valid_records) if is_code else "text")
    if readers.detect_format(file) == "text":
        _check_text_file(file, head, config)
        text_field = "text"
    required_field = text_field if config.text_field is not None else None
    format_name = config.format or ("plain" if is_code else _detect_source_format(valid_records, required_field))
    reader = DocumentReader(file, config, format_name, _resolve_column_names(valid_records, text_field))

    documents = [document for _, document in reader.extract_documents(head)]
    rejections = [document.rejection for document in documents]
    invalid_counts = Counter(
        rejection.reason for rejection in rejections if rejection and rejection.reason in INVALID_RECORD_HINTS
    )
    if 2 * invalid_counts.total() <= len(rejections):
        return replace(reader, has_urls=any(sanitize_url(document.url) for document in documents))
    reason = invalid_counts.most_common(1)[0][0]
    if reason != "no_text":
        raise UserError(f"{file}: most of its first records are invalid ({reason}). {INVALID_RECORD_HINTS[reason]}")
    string_fields = list(
        dict.fromkeys(key for record in valid_records for key, value in record.items() if isinstance(value, str))
    )
    hint = "The text must be a string in a top-level field."
    if string_fields:
        hint = f"Set text_field= to one of: {', '.join(string_fields[:_MAX_LISTED_FIELDS])}."
    if not is_code and not {"content", "code"}.isdisjoint(string_fields):
        hint += " For source code, set profile=code."
    raise UserError(f"{file}: most records have no text in the field that format {reader.format} uses. {hint}")


def check_format_specific_keys(config: SourceConfig, formats: set[FormatName], key_prefix: str) -> None:
    """Reject a key that applies to none of `formats`, since it would be silently ignored."""
    for key, required_format in _FORMAT_SPECIFIC_KEYS.items():
        if getattr(config, key) is not None and required_format not in formats:
            raise UserError(
                f"{key_prefix}{key} is for format {required_format}, and this input is {', '.join(sorted(formats))}."
            )


def _is_source_file(file: DataFile, config: SourceConfig) -> bool:
    return config.profile == "code" and not source_code.is_dataset(file)


def _find_code_column(records: list[Record]) -> str:
    names = {key.strip().casefold() for record in records for key, value in record.items() if isinstance(value, str)}
    return next((column for column in source_code.CODE_COLUMNS if column in names), "text")


def _resolve_column_names(records: list[Record], text_field: str) -> ColumnNames:
    """Find the file's names for the fields of a document, ignoring letter case and surrounding spaces."""
    keys = dict.fromkeys(key for record in records for key in record)
    keys_by_normalized_name = {key.strip().casefold(): key for key in keys}
    return ColumnNames(
        text=text_field if text_field in keys else keys_by_normalized_name.get(text_field.casefold(), text_field),
        id=keys_by_normalized_name.get("id", "id"),
        language=keys_by_normalized_name.get("lang", "lang"),
        url=next((keys_by_normalized_name[name] for name in URL_FIELDS if name in keys_by_normalized_name), "url"),
    )


def _detect_source_format(records: list[Record], text_field: str | None) -> FormatName:
    """Return the first format that matches the fields of `records` and, if it is given, uses `text_field`."""
    keys = {key for record in records for key in record}
    keys |= {f"meta.{key}" for record in records if isinstance(record.get("meta"), dict) for key in record["meta"]}
    for name, source_format in SOURCE_FORMATS.items():
        if source_format.matches_keys(keys) and (text_field is None or text_field in source_format.text_fields):
            return name
    return "plain"


def _read_records(
    file: DataFile, config: SourceConfig, text_unit: readers.TextUnit | None = None
) -> Generator[NumberedRecord, None, None]:
    if _is_source_file(file, config):
        return source_code.read_source_file(file)
    default_columns = source_code.CODE_COLUMNS if config.profile == "code" else ("text", "body", "selftext")
    columns = [config.text_field] if config.text_field else default_columns
    return readers.read_records(file, text_unit or config.text_unit or "paragraph", columns, stream_json=True)


def _is_head_full(record_count: int, character_count: int) -> bool:
    is_large = record_count >= _MIN_HEAD_RECORDS and character_count > _MAX_HEAD_CHARACTERS
    return record_count == _MAX_HEAD_RECORDS or is_large


def _read_head(file: DataFile, config: SourceConfig) -> list[NumberedRecord]:
    """Return the first records of `file`. For a text file, these are its first non-blank lines."""
    head = []
    character_count = 0
    with closing(_read_records(file, config, "line")) as records:
        for line_number, record in records:
            head.append((line_number, record))
            if not isinstance(record, InvalidRecord):
                character_count += sum(len(value) for value in record.values() if isinstance(value, str))
            if _is_head_full(len(head), character_count):
                break
    return head


def _check_text_file(file: DataFile, head: list[NumberedRecord], config: SourceConfig) -> None:
    lines = [record["text"] for _, record in head if not isinstance(record, InvalidRecord)]
    json_line_count = sum(line[0] == "{" and isinstance(json_lines.parse_line(line.encode()), dict) for line in lines)
    if 2 * json_line_count > len(lines):
        raise UserError(f"{file} has a text suffix, but contains JSON Lines. Rename it to end in .jsonl.")
    if config.text_unit is None and _is_head_full(len(head), sum(map(len, lines))):
        last_line_number, _ = head[-1]
        if last_line_number == len(head):
            raise UserError(
                f"{file} has no blank line in its first {len(head)} lines, so its document boundaries are ambiguous. "
                "Set text_unit= to line, paragraph or file."
            )
