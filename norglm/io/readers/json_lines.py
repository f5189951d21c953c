"""Reads JSON Lines: one JSON object per line."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import IO

import orjson

from norglm.io.readers import record
from norglm.io.readers.record import InvalidRecord, NumberedRecord, Record

_EXCERPT_BYTES = 2000


def read_records(stream: IO[bytes]) -> Iterator[NumberedRecord]:
    # Latin-1 maps each byte to itself, so the wrapper only translates the line endings.
    text_stream = io.TextIOWrapper(stream, "latin-1")

    def read_line() -> bytes:
        return text_stream.readline(record.MAX_RECORD_SIZE + 1).encode("latin-1")

    for line_number, line in enumerate(iter(read_line, b""), start=1):
        if len(line) > record.MAX_RECORD_SIZE:
            yield line_number, InvalidRecord("too_large", _decode_excerpt(line))
            while line and not line.endswith(b"\n"):
                line = read_line()
        elif line := line.removeprefix(codecs.BOM_UTF8):  # Files joined by `cat` each have one.
            if line.isspace():
                continue
            parsed = parse_line(line)
            if isinstance(parsed, InvalidRecord):
                if record.CODE_FENCE.fullmatch(parsed.excerpt):
                    continue
                if line.startswith(b"{") and not line.endswith((b"\n", b"}")):
                    raise EOFError(f"it ends in the middle of line {line_number}")
            yield line_number, parsed


def parse_line(line: bytes) -> Record | InvalidRecord:
    try:
        parsed = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            # Python's own writer emits NaN and lone surrogates, which orjson rejects.
            parsed = json.loads(line.decode(), strict=False)
        except UnicodeDecodeError:
            return InvalidRecord("not_utf8", _decode_excerpt(line))
        except (ValueError, RecursionError):
            parsed = None
    return parsed if isinstance(parsed, dict) else InvalidRecord("invalid_json", _decode_excerpt(line))


def _decode_excerpt(line: bytes) -> str:
    return line[:_EXCERPT_BYTES].decode(errors="replace")
