"""Reads `exclude_domains`, whose entries are domains and files that list domains."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from norglm.corpus.urls import extract_domain, sanitize_url
from norglm.errors import UserError
from norglm.io import files, readers
from norglm.io.encoding import decode_text
from norglm.io.readers.record import read_all_bytes
from norglm.io.remote_files import DataFile, find_files
from norglm.redaction import redact_url
from norglm.run.progress import log_info

_FILE_NAME = re.compile(
    r"(\.{0,2}/|hf://).*|.*\.(te?xt|[ct]sv|xlsx?|ods|jsonl?|ndjson|parquet|ya?ml|li?st|hosts|conf|dat|bz2|xz|zst|\w+\.gz)"
    r"(\?.*)?",
    re.IGNORECASE,
)
_COLUMN_NAME = re.compile(
    r"(exclude[d_ ]*)?((domain|host)(s|[ _]?names?)?|domene(r|navn)?|urls?|(web)?sites?|nettsted(er)?|nettsider?):?",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"(^|\s)(#|!|//\s).*")
_HOSTS_FILE_ADDRESS = re.compile(r"^\s*(0\.0\.0\.0|127\.0\.0\.1)\s+")
_SEPARATORS = re.compile(r"""[\s,;"'\[\]]+""")
_DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*")
_URL_WITH_PATH = re.compile(r"[^/]*//[^/]+/.")

_NumberedText = tuple[int, str]


@dataclass(frozen=True)
class ExcludedDomains:
    domains: frozenset[str] = frozenset()
    fingerprint: str | None = None
    """None if there are no domains."""

    def find_match(self, domain: str | None) -> str | None:
        """Return the excluded domain that is `domain` or one of its parents."""
        while domain and domain not in self.domains:
            domain = domain.partition(".")[2]
        return domain or None


def load_excluded_domains(entries: Sequence[str]) -> ExcludedDomains:
    domains: set[str] = set()
    for entry in map(str.strip, entries):
        if _FILE_NAME.fullmatch(entry) or Path(entry).is_file():
            domains |= _read_domain_files(entry)
        else:
            domains.update(_parse_domains(entry, "exclude_domains"))
    return ExcludedDomains(frozenset(domains), files.hash_values(sorted(domains)) if domains else None)


def _read_domain_files(location: str) -> set[str]:
    matched_files, _ = find_files(location, lambda file: True)
    if not matched_files:
        raise UserError(f"exclude_domains: {location} matches no file. Check the path.")
    domains = {
        domain
        for file in matched_files
        for line_number, text in _read_entries(file)
        for domain in _parse_domains(text, f"exclude_domains: {file}, line {line_number}")
    }
    if not domains:
        raise UserError(f"exclude_domains: {location} lists no domain.")
    return domains


def _read_entries(file: DataFile) -> list[_NumberedText]:
    """Return the lines of a text file, or the cells of a table's domain column."""
    if readers.detect_format(file) in ("table", "spreadsheet"):
        return _read_domain_column(file)
    with readers.open_decompressed(file) as stream:
        text = decode_text(read_all_bytes(stream, "list of domains", readers.MAX_DECODED_BYTES))
    lines = enumerate(text.replace("\ufeff", "").splitlines(), start=1)
    return [(line_number, line) for line_number, line in lines if not _COLUMN_NAME.fullmatch(line.strip())]


def _read_domain_column(file: DataFile) -> list[_NumberedText]:
    """Return the cells under the first header such as `domain`. If there is none, every cell is an entry."""
    rows = []
    for line_number, record in readers.read_records(file, columns=None):
        if isinstance(record, readers.InvalidRecord):
            raise UserError(f"exclude_domains: {file}, line {line_number} is invalid ({record.reason}).")
        rows.append((line_number, {key: str(cell).strip() for key, cell in record.items() if cell is not None}))
    column_keys: list[str] = []
    cells: list[_NumberedText] = []
    for line_number, row in rows:
        header_keys = [key for key, cell in row.items() if _COLUMN_NAME.fullmatch(cell)]
        # A cell such as "website" beside a domain is not a header.
        if header_keys and not any(re.search(r"\w\.\w\w", cell) for cell in row.values()):
            cells = cells if column_keys else []  # The rows above the first header are titles.
            column_keys = header_keys
        elif not next(iter(row.values()), "").startswith("#"):
            cells += [(line_number, row.get(key, "")) for key in column_keys or row]
    return cells


def _parse_domains(text: str, source_location: str) -> Iterator[str]:
    text = _HOSTS_FILE_ADDRESS.sub("", _COMMENT.sub("", text))
    for token in _SEPARATORS.split(text):
        if token.strip("-*"):  # Otherwise it is a bullet.
            yield _parse_domain(token, source_location)


def _parse_domain(token: str, source_location: str) -> str:
    pattern = token.removeprefix("||").removesuffix("^")  # The syntax of ad blockers.
    has_wildcard = pattern.startswith(("*.", "."))
    url = sanitize_url(pattern.replace("*.", ".", 1).removesuffix("*"))
    domain = extract_domain(url) or ""
    is_email_address = "@" in pattern.partition("/")[0]
    if is_email_address or not _DOMAIN.fullmatch(domain) or not ("." in domain or has_wildcard):
        raise UserError(
            f"{source_location}: {url or redact_url(token)[:80]!r} is not a domain such as example.no, a URL or an "
            "existing file. Start a comment with #, and in a table name the column `domain`."
        )
    if url and _URL_WITH_PATH.match(url):
        log_info(f"{source_location}: {url.removeprefix('//')} has a path, but all of {domain} is excluded.")
    return domain
