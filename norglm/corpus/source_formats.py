"""The record format of each publisher: where the text is, and which metadata excludes a document."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from norglm.corpus.config import FormatName, SourceConfig
from norglm.corpus.text.quality import Profile
from norglm.io.readers import Record, get_field

_REDDIT_DELETION_MARKERS = ("[deleted]", "[removed]", "[ Removed by Reddit ]")
_TWITTER_SHORT_LINK = re.compile(r"https?://t\.co/\w+")
_TWEET_ONLY_KEYS = {"referenced_tweets", "note_tweet", "edit_history_tweet_ids", "public_metrics"}
_TWITTER_RESPONSE_KEYS = {"data", "includes", "meta", "errors", "matching_rules", "__twarc"}


class Rejection(NamedTuple):
    """Why a document is dropped before its text is filtered."""

    reason: str
    note: str = ""
    """Shown with the document's sample in dropped/."""


class RawDocument(NamedTuple):
    """A document as it is in the record. The values are not validated yet."""

    text: Any
    id: Any = None
    declared_language: Any = None
    rejection: Rejection | None = None
    category: str | None = None
    """The document type or subreddit, if a pattern in the recipe matches it."""
    url: Any = None


class ColumnNames(NamedTuple):
    """The names that one file uses for its fields."""

    text: str
    id: str
    language: str
    url: str


def matches_category(category: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(category.lower(), pattern.lower().removeprefix("r/"))


def _parse_plain(record: Record, columns: ColumnNames, config: SourceConfig) -> Sequence[RawDocument]:
    url = record.get(columns.url)
    if not url and isinstance(metadata := record.get("metadata") or record.get("meta"), dict):
        url = metadata.get("url")  # The layout of datatrove and Dolma.
    return (
        RawDocument(get_field(record, columns.text), record.get(columns.id), record.get(columns.language), url=url),
    )


def _parse_oscar(record: Record, columns: ColumnNames, config: SourceConfig) -> Sequence[RawDocument]:
    metadata = record.get("metadata") or record.get("meta") or {}  # The hub's loader uses `meta` and `text`.
    warnings = set(metadata.get("quality_warnings") or metadata.get("annotation") or metadata.get("annotations") or ())
    warnings |= {"adult"}.intersection(metadata.get("categories") or ())  # OSCAR 23.01 moved it to `categories`.
    note = ", ".join(sorted(warnings.difference(config.keep_warnings)))
    rejection = Rejection("quality_warning", note) if note else None
    headers = record.get("warc_headers") or metadata.get("warc_headers") or {}
    text = record.get("content", record.get("text"))
    return (RawDocument(text, headers.get("warc-record-id"), None, rejection, url=headers.get("warc-target-uri")),)


def _parse_ncc(record: Record, columns: ColumnNames, config: SourceConfig) -> Sequence[RawDocument]:
    doc_type = str(record.get("doc_type"))
    year = str(record.get("publish_year"))
    is_selected = any(matches_category(doc_type, pattern) for pattern in config.doc_types or ())
    rejection = None
    if config.doc_types is not None and not is_selected:
        rejection = Rejection("doc_type", doc_type)
    elif config.first_year or config.last_year:
        is_in_range = year[:4].isdecimal() and (config.first_year or 0) <= int(year[:4]) <= (config.last_year or 9999)
        rejection = None if is_in_range else Rejection("year", year)
    category = doc_type if is_selected else None
    return (RawDocument(record.get("text"), record.get("id"), None, rejection, category, record.get(columns.url)),)


def _parse_reddit(record: Record, columns: ColumnNames, config: SourceConfig) -> Sequence[RawDocument]:
    body = record.get("body") or record.get("selftext") or ""
    text = body if "body" in record else None
    if record.get("title"):
        text = f"{record['title']}\n\n{body}"
    subreddit = str(record.get("subreddit"))
    is_selected = any(matches_category(subreddit, name) for name in config.subreddits or ())
    rejection = None
    if config.subreddits is not None and not is_selected:
        rejection = Rejection("subreddit", subreddit)
    elif body.strip() in _REDDIT_DELETION_MARKERS:
        rejection = Rejection("deleted", body)
    # A submission's `url` is the page that it links to. Older comments have no permalink.
    url = "https://www.reddit.com" + str(record.get("permalink") or "/").removeprefix("https://www.reddit.com")
    return (RawDocument(text, record.get("id"), None, rejection, subreddit if is_selected else None, url),)


def _parse_twitter(record: Record, columns: ColumnNames, config: SourceConfig) -> Sequence[RawDocument]:
    if "text" in record or record.keys().isdisjoint(("data", "meta", "errors")):
        return (_parse_tweet(record),)
    data = record.get("data") or ()  # A page of search results, or one event of a stream.
    return [_parse_tweet(tweet) for tweet in ([data] if isinstance(data, dict) else data)]


def _parse_tweet(tweet: Record) -> RawDocument:
    text = (tweet.get("note_tweet") or tweet)["text"]  # The top-level `text` is truncated to 280 characters.
    reference_types = [reference["type"] for reference in tweet.get("referenced_tweets") or ()]
    is_retweet = "retweeted" in reference_types or text.startswith("RT @")
    if "//t.co/" in text:
        text = _TWITTER_SHORT_LINK.sub("", text)
    return RawDocument(text, tweet.get("id"), tweet.get("lang"), Rejection("retweet") if is_retweet else None)


def _is_oscar(keys: set[str]) -> bool:
    return {"content", "warc_headers"} <= keys or "meta.warc_headers" in keys


def _is_reddit(keys: set[str]) -> bool:
    return "selftext" in keys or ("body" in keys and bool(keys & {"subreddit", "link_id"}))


def _is_twitter(keys: set[str]) -> bool:
    if "text" in keys:
        return bool(keys & _TWEET_ONLY_KEYS) or {"id", "author_id", "lang"} <= keys
    return "data" in keys and {key.partition(".")[0] for key in keys} <= _TWITTER_RESPONSE_KEYS


@dataclass(frozen=True)
class SourceFormat:
    matches_keys: Callable[[set[str]], bool]
    """Detects the format from the field names in a file's first records."""
    parse_record: Callable[[Record, ColumnNames, SourceConfig], Sequence[RawDocument]]
    default_profile: Profile
    text_fields: tuple[str, ...] = ("text",)
    """The format is not detected if the recipe sets another `text_field`."""


# Detection selects the first format that matches.
SOURCE_FORMATS: dict[FormatName, SourceFormat] = {
    "oscar": SourceFormat(_is_oscar, _parse_oscar, "web", ("content", "text")),
    "ncc": SourceFormat({"text", "doc_type", "publish_year"}.issubset, _parse_ncc, "library"),
    "hplt": SourceFormat({"text", "u", "lang"}.issubset, _parse_plain, "web"),
    "fineweb2": SourceFormat({"text", "url", "language_score"}.issubset, _parse_plain, "web"),
    "mc4": SourceFormat(lambda keys: keys == {"text", "timestamp", "url"}, _parse_plain, "web"),
    "reddit": SourceFormat(_is_reddit, _parse_reddit, "social", ("body", "selftext")),
    "twitter": SourceFormat(_is_twitter, _parse_twitter, "social"),
    "plain": SourceFormat(lambda keys: True, _parse_plain, "news"),
}
