"""Keeps the credentials in URLs out of every file and message.

A URL is concealed where it enters the program: its login and query values become `REDACTED`, and the originals go into
environment variables, which worker processes and Slurm jobs inherit. Only the code that opens the URL reveals them.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Callable
from urllib.parse import unquote

PLACEHOLDER = "REDACTED"
VARIABLE_PREFIX = "NORGLM_SECRET_"
DATA_FILE_NAME = re.compile(r".*\.(csv|tsv|jsonl?|ndjson|parquet|xlsx?|ods|te?xt|gz|bz2|xz|zst)", re.IGNORECASE)

_CHAIN_SEPARATOR = re.compile(r"(::(?=[\w+.-]+://))")  # fsspec chains URLs: zip://a.csv::https://host/a.zip
_URL = re.compile(
    r"(?P<scheme>[^/]*?[\w+.-]+://)"
    r"(?:(?P<login>[^/?:\[]*:(?!\d+[/?])[^/?@]*[/?][^@]*|[^/?]*)@)?"  # First, a password with an unescaped / or ?.
    r"(?P<host>[^/?]*)(?P<path>.*)",
    re.DOTALL,
)
_QUERY_START = re.compile(r"\?(?=.*=)", re.DOTALL)
_HTTP_QUERY_START = re.compile(r"\?|[;#](?=\w+=[^/]*(?:\?|$))|#(?=\w+=)")  # Also ;jsessionid=... and #token=...
_URL_IN_TEXT = re.compile(r"""\b[a-zA-Z][\w+.-]{0,30}://\S*[^\s.,:;'")\]]""")
_SECRET_VARIABLE_NAME = re.compile(
    r"((^|_)(KEY(_ID)?|PASS|PAT|AUTH)|TOKEN|APIKEY|SECRET|PASSW(OR)?D|PASSPHRASE|CONNECTION_STRING)(_?\d+)?$",
    re.IGNORECASE,
)
_PUBLIC_PARAMETERS = ("dl", "download", "format", "raw")

# Takes a function from a placeholder to the public text, and the secret text. Returns the placeholder to use.
_Concealer = Callable[[Callable[[str], str], str], str]


class MissingSecretError(LookupError):
    """A URL has a placeholder whose original is not in this process's environment."""


def conceal_url(location: str) -> str:
    """Replace the credentials by placeholders that `reveal_url` resolves. Paths and hub ids are returned unchanged."""
    return _replace_secrets(location, _store_secret)


def redact_url(location: str) -> str:
    """Replace the credentials irreversibly."""
    return _replace_secrets(location, lambda build_key, secret: PLACEHOLDER)


def redact_text(text: str) -> str:
    """Redact every URL in a message, such as a library's error."""
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)


def reveal_url(location: str) -> str:
    """Undo `conceal_url`, also for another path on the same host."""

    def reveal_link(link: str) -> str:
        if not (url := _URL.fullmatch(link)):
            return link
        login = url["login"]
        if login and _is_placeholder(login):
            login = _load_secret(f"{login}@{url['host']}")
        path, query = _split_path(url)
        if query and any(_is_placeholder(parameter.rpartition("=")[2]) for parameter in query.split("&")):
            query = _load_secret(f"{url['host']}{path}{query}")
        return _join_url(url, login, path, query)

    return "".join(map(reveal_link, _CHAIN_SEPARATOR.split(location)))


def get_query(location: str) -> str | None:
    """Return the query string of a URL that is not chained."""
    url = _URL.fullmatch(location)
    return _split_path(url)[1] if url else None


def conceal_environment(environment: dict[str, str]) -> dict[str, str]:
    """Replace each value that is a credential, by its name or as a URL with one, by a placeholder."""

    def conceal_value(name: str, value: str) -> str:
        is_secret = _SECRET_VARIABLE_NAME.search(name) or redact_url(value) != value
        if not is_secret or _is_placeholder(value):
            return value
        return _store_secret(lambda placeholder: f"{name}={placeholder}", value)

    return {name: conceal_value(name, value) for name, value in environment.items()}


def get_source_variable(name: str, value: str) -> str | None:
    """Return the variable with the original of a value from `conceal_environment`, or None if it is not concealed."""
    return _get_variable_name(f"{name}={value}") if _is_placeholder(value) else None


def get_secret_variables() -> dict[str, str]:
    """Return the environment variables that another process needs to open the concealed URLs."""
    return {name: value for name, value in os.environ.items() if name.startswith(VARIABLE_PREFIX)}


def _replace_secrets(location: str, conceal: _Concealer) -> str:
    def replace_in_link(link: str) -> str:
        if not (url := _URL.fullmatch(link)):
            return link
        login = url["login"]
        # Without a password it is a user name, as in sftp://kari@host. HTTP takes a token there.
        if login and not _is_placeholder(login) and (":" in login or _is_http(url)):
            login = conceal(lambda placeholder: f"{placeholder}@{url['host']}", login)
        path, query = _split_path(url)
        if query and _redact_query(query, PLACEHOLDER) != query:
            secret_query = query
            placeholder = conceal(lambda text: f"{url['host']}{path}{_redact_query(secret_query, text)}", query)
            query = _redact_query(query, placeholder)
        return _join_url(url, login, path, query)

    return "".join(map(replace_in_link, _CHAIN_SEPARATOR.split(location)))


def _redact_query(query: str, placeholder: str) -> str:
    """Replace all values but file names and those of `_PUBLIC_PARAMETERS`, since any parameter may be a signature."""

    def redact_parameter(parameter: str) -> str:
        name, _, value = parameter.partition("=")
        if not value.strip("="):  # A token with no name, perhaps with Base64 padding.
            return parameter if not name or name in _PUBLIC_PARAMETERS or _is_placeholder(name) else placeholder
        # A nested URL also ends in a file name, and may have credentials of its own.
        is_file_name = DATA_FILE_NAME.fullmatch(value) and not re.search("[@?]", unquote(value))
        is_public = name in _PUBLIC_PARAMETERS or _is_placeholder(value) or is_file_name
        is_public = is_public and not re.search(r"[?;#]\w+=", value)  # Another parameter follows a different separator.
        return parameter if is_public else f"{name}={placeholder}"

    return "&".join(map(redact_parameter, query.split("&")))


def _split_path(url: re.Match[str]) -> tuple[str, str | None]:
    """Return the path with its terminator, and the query string. Outside HTTP, `?` may be a wildcard."""
    if separator := (_HTTP_QUERY_START if _is_http(url) else _QUERY_START).search(url["path"]):
        return url["path"][: separator.end()], url["path"][separator.end() :]
    return url["path"], None


def _join_url(url: re.Match[str], login: str | None, path: str, query: str | None) -> str:
    authority = url["host"] if login is None else f"{login}@{url['host']}"
    return f"{url['scheme']}{authority}{path}{query or ''}"


def _is_http(url: re.Match[str]) -> bool:
    return url["scheme"].lower().endswith(("http://", "https://"))


def _is_placeholder(text: str) -> bool:
    return re.fullmatch(rf"{PLACEHOLDER}\d*", text) is not None


def _store_secret(build_key: Callable[[str], str], secret: str) -> str:
    """Store `secret` and return its placeholder, which is numbered if URLs differ only in their secrets."""
    placeholders = itertools.chain([PLACEHOLDER], (f"{PLACEHOLDER}{number}" for number in itertools.count(2)))
    while True:
        placeholder = next(placeholders)
        if os.environ.setdefault(_get_variable_name(build_key(placeholder)), secret) == secret:
            return placeholder


def _load_secret(key: str) -> str:
    if (secret := os.environ.get(_get_variable_name(key))) is None:
        raise MissingSecretError(key)
    return secret


def _get_variable_name(key: str) -> str:
    return VARIABLE_PREFIX + hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16].upper()
