"""Removes the credentials from a document's URL, and normalizes its domain."""

import functools
import re
from contextlib import suppress
from urllib.parse import unquote

import idna

from norglm.redaction import redact_url

_MAX_URL_CHARACTERS = 8192
_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
_CREDENTIAL_DELIMITER = re.compile("[@?;#]")
_HOST = re.compile(r"[^/]*//(?:[^/?#]*@)?(\[[^\]]*\]|[^/\\?#:;]*)")


def sanitize_url(value: object) -> str | None:
    """Return `value` with its login and query values redacted, or None if it is not a URL."""
    url = value.strip() if isinstance(value, str) else ""
    if not _SCHEME.match(url):
        if "." not in url.removeprefix("//").partition("/")[0].rpartition("@")[2]:
            return None
        url = f"//{url.removeprefix('//')}"
    if _CREDENTIAL_DELIMITER.search(url):
        # Only in an HTTP URL are a login without a password and a query without a name redacted.
        scheme, _, remainder = url.partition("//")
        url = scheme + redact_url(f"http://{remainder}").removeprefix("http:")
    return url[:_MAX_URL_CHARACTERS]


def extract_domain(url: str | None) -> str | None:
    """Return the normalized host of a URL from `sanitize_url`, or None if it has none."""
    match = _HOST.match(url) if url else None
    return (normalize_domain(match[1]) or None) if match else None


@functools.lru_cache(100_000)
def normalize_domain(host: str) -> str:
    """Return `host` in lower-case Unicode, without a final dot or the prefix `www.`."""
    host = unquote(host).lower()
    if not host.isascii():
        with suppress(idna.IDNAError):  # Crawls contain invalid hosts, whose parent domains must still match.
            host = idna.uts46_remap(host, std3_rules=False)
    labels = [_decode_label(label) for label in host.strip(". ").split(".")]
    return ".".join(labels[1:] if labels[0] == "www" and len(labels) > 2 else labels)


def _decode_label(label: str) -> str:
    with suppress(UnicodeError):
        if label.startswith("xn--"):
            return label.removeprefix("xn--").encode("ascii").decode("punycode")
    return label
