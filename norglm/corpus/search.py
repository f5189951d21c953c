"""Searches a prepared corpus for a phrase, as in section 5.6 of the NorGLM paper."""

import heapq
import re
import unicodedata
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from norglm import hardware
from norglm.errors import UserError
from norglm.io.schemas import Manifest
from norglm.run.directory import lock_for_reading

_CONTEXT_CHARACTERS = 80
_MAX_PHRASE_CHARACTERS = 1000
_BATCH_SIZE = 1024


class MatchExample(BaseModel):
    """The first match in one document, with its context."""

    id: str
    before: str
    phrase: str
    after: str


class SourceMatches(BaseModel):
    occurrences: int
    documents: int
    per_million_words: float
    examples: list[MatchExample]


class SearchResult(BaseModel):
    occurrences: int
    by_source: dict[str, SourceMatches]


_ExampleWithDraw = tuple[float, MatchExample]


@dataclass
class _FileMatches:
    word_count: int = 0
    occurrence_count: int = 0
    document_count: int = 0
    examples: list[_ExampleWithDraw] = field(default_factory=list)


def search_corpus(corpus_directory: Path, phrase: str, max_examples: int) -> SearchResult:
    """Count `phrase` in each source. Matches are whole words, in any letter case and separated by any whitespace."""
    manifest_path = corpus_directory / "manifest.json"
    if not manifest_path.is_file():
        raise UserError(f"{corpus_directory} is not a prepared corpus. Pass the out= directory of `norglm prepare`.")
    words = unicodedata.normalize("NFC", phrase).split()
    if not words or len(phrase) > _MAX_PHRASE_CHARACTERS:
        raise UserError(f"The phrase should have 1 to {_MAX_PHRASE_CHARACTERS:,} characters.")

    search_file = partial(_search_file, words=words, max_examples=max_examples)
    by_source = {}
    with lock_for_reading(corpus_directory), ThreadPoolExecutor(hardware.count_cpu_cores()) as pool:
        for source in Manifest.read(manifest_path).by_source:
            paths = sorted((corpus_directory / "documents" / source).rglob("[!.]*.parquet"))
            by_source[source] = _merge_matches(list(pool.map(search_file, paths)), max_examples)
    return SearchResult(occurrences=sum(matches.occurrences for matches in by_source.values()), by_source=by_source)


def _search_file(path: Path, words: list[str], max_examples: int) -> _FileMatches:
    pattern = re.compile(r"(?<!\w)" + r"\s+".join(map(re.escape, words)) + r"(?!\w)", re.IGNORECASE)
    result = _FileMatches()
    for batch in pq.ParquetFile(path).iter_batches(_BATCH_SIZE, columns=["id", "text", "words", "draw"]):
        result.word_count += pc.sum(batch["words"]).as_py() or 0
        # Arrow is fast, but its word boundaries are ASCII-only, so it only prefilters the documents.
        for word in sorted(words, key=len, reverse=True):
            batch = batch.filter(pc.match_substring(batch["text"], word, ignore_case=True))
        for document in batch.to_pylist():
            if matches := list(pattern.finditer(document["text"])):
                result.occurrence_count += len(matches)
                result.document_count += 1
                result.examples.append((document["draw"], _build_example(document["id"], matches[0])))
        result.examples = _sample_examples(result.examples, max_examples)
    return result


def _build_example(document_id: str, match: re.Match[str]) -> MatchExample:
    start, end = match.span()
    return MatchExample(
        id=document_id,
        before=match.string[max(start - _CONTEXT_CHARACTERS, 0) : start],
        phrase=match[0],
        after=match.string[end : end + _CONTEXT_CHARACTERS],
    )


def _sample_examples(examples: Iterable[_ExampleWithDraw], max_examples: int) -> list[_ExampleWithDraw]:
    """Keep the examples whose documents have the lowest `draw`, which is a uniform and repeatable sample."""
    return heapq.nsmallest(max_examples, examples, key=itemgetter(0))


def _merge_matches(file_matches: Sequence[_FileMatches], max_examples: int) -> SourceMatches:
    occurrence_count = sum(matches.occurrence_count for matches in file_matches)
    word_count = sum(matches.word_count for matches in file_matches)
    examples = [example for matches in file_matches for example in matches.examples]
    return SourceMatches(
        occurrences=occurrence_count,
        documents=sum(matches.document_count for matches in file_matches),
        per_million_words=1e6 * occurrence_count / max(word_count, 1),
        examples=[example for _, example in _sample_examples(examples, max_examples)],
    )
