"""Decodes text files as Excel and PowerShell write them."""

import math

import charset_normalizer

from norglm.errors import UserError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # In order of preference.
# Almost any bytes are valid Windows-1252. Norwegian prose in UTF-8 that is decoded as Windows-1252 scores above this.
_MAX_CP1252_CHAOS = 0.1


def decode_text(content: bytes) -> str:
    # With a finite threshold or `matches.best()`, valid UTF-8 that has unusual characters is read as Windows-1252.
    matches = charset_normalizer.from_bytes(
        content, steps=64, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or (match.encoding == "cp1252" and match.chaos > _MAX_CP1252_CHAOS):
        raise UserError("the encoding is not UTF-8, UTF-16 or Windows-1252, or is a mix. Save the file as UTF-8.")
    return str(match)
