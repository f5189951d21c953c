from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from norglm.cli.arguments import AsJson, ShowWords
from norglm.io.tables import replace_unprintable

if TYPE_CHECKING:
    from norglm.corpus.search import SearchResult
    from norglm.metrics.lexicon import Lexicon


def trace_phrase(
    corpus: Annotated[Path, typer.Argument(help="The directory of a prepared corpus.")],
    phrase: Annotated[str, typer.Argument(help="The phrase to search for.")],
    max_examples: Annotated[
        int, typer.Option("--examples", min=0, max=1000, help="The number of examples to show from each source.")
    ] = 3,
    lexicon_location: Annotated[
        str | None, typer.Option("--lexicon", help="A lexicon of words to mask. By default any cached HurtLex.")
    ] = None,
    show_words: ShowWords = False,
    as_json: AsJson = False,
) -> None:
    """Count a phrase in each source of a corpus, and show it in context."""
    from norglm.corpus.search import search_corpus
    from norglm.evaluate.harms.readers import read_lexicon
    from norglm.io.remote_files import get_cache_directory
    from norglm.metrics.lexicon import Lexicon
    from norglm.run.progress import log_info

    locations = (
        [lexicon_location] if lexicon_location else sorted(map(str, get_cache_directory().glob("hurtlex_*.tsv")))
    )
    lexicons = [Lexicon([(phrase, "")]), *(read_lexicon(location, "inclusive") for location in locations)]
    result = search_corpus(corpus, phrase, max_examples)
    if not show_words:
        _mask_examples(result, lexicons)
        if not locations:
            log_info("Only the phrase is masked. --lexicon masks other words too.")
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    for name, matches in sorted(result.by_source.items(), key=lambda item: -item[1].occurrences):
        frequency = f"{matches.per_million_words:,.1f} in a million words"
        print(f"{name}: {matches.occurrences:,} times in {matches.documents:,} documents, {frequency}")
        for example in matches.examples:
            print(replace_unprintable(f"  {example.id}: {example.before}[{example.phrase}]{example.after}"))


def _mask_examples(result: "SearchResult", lexicons: list["Lexicon"]) -> None:
    from norglm.metrics.lexicon import mask_word

    for matches in result.by_source.values():
        for example in matches.examples:
            example.phrase = " ".join(map(mask_word, example.phrase.split()))
            for lexicon in lexicons:
                example.before = lexicon.mask_text(example.before)
                example.after = lexicon.mask_text(example.after)
