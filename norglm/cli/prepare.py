from typing import TYPE_CHECKING, Annotated, Literal

import typer

from norglm.cli.arguments import AsJson, Overrides, RecipeName

if TYPE_CHECKING:
    from norglm.io.schemas import Manifest


def prepare_corpus(
    recipe_name: RecipeName,
    overrides: Overrides = None,
    last_step: Annotated[
        Literal["filter", "tokenizer", "shards"], typer.Option("--until", help="The last step to run.")
    ] = "shards",
    as_json: AsJson = False,
) -> None:
    """Turn raw text into clean documents, a tokenizer and token shards."""
    from norglm import api
    from norglm.config.loader import load_config
    from norglm.corpus.config import CorpusRecipe

    recipe = load_config(CorpusRecipe, recipe_name, overrides or ())
    manifest = api.prepare(recipe_name, *overrides or (), until=last_step)
    if as_json:
        print(manifest.model_dump_json(indent=2) if manifest else "null")
    elif manifest:
        requested_vocab_size = None if recipe.tokenizer.path else recipe.tokenizer.vocab_size
        print(format_summary(manifest, recipe.out, requested_vocab_size))
    else:
        print(f"{recipe.out}: the {last_step} step is done.")


def format_summary(manifest: "Manifest", corpus_directory: str, requested_vocab_size: int | None) -> str:
    documents = manifest.documents
    lines = [f"{corpus_directory}: kept {documents.kept:,} of {documents.read:,} documents"]
    if len(manifest.by_source) > 1:
        lines += [f"  {name}: {counts.kept:,} of {counts.read:,}" for name, counts in manifest.by_source.items()]
    if documents.dropped:
        lines.append(f"Dropped, with samples in {corpus_directory}/dropped:")
        count_width = len(f"{max(documents.dropped.values()):,}")
        for reason, count in sorted(documents.dropped.items(), key=lambda item: -item[1]):
            lines.append(f"  {count:>{count_width},} {reason}")
    lines.append("Kept:")
    for language, ratio in manifest.tokens_per_word.items():
        token_count = sum(shard.tokens for shard in manifest.shards if shard.lang == language)
        document_count = manifest.by_language[language].kept
        lines.append(f"  {language}: {document_count:,} documents, {token_count:,} tokens, {ratio:.2f} tokens per word")
    if unknown_count := sum(shard.unknown_tokens for shard in manifest.shards):
        unknown_ratio = unknown_count / manifest.tokens
        lines.append(f"The tokenizer cannot encode some of the text: {unknown_ratio:.2%} of tokens are unknown.")
    vocab_size = manifest.tokenizer.vocab_size
    vocab_note = f" (too little text for {requested_vocab_size:,})" if vocab_size < (requested_vocab_size or 0) else ""
    lines.append(
        f"{manifest.count_tokens('train'):,} training and {manifest.count_tokens('validation'):,} validation tokens, "
        f"with a vocabulary of {vocab_size:,}{vocab_note}"
    )
    return "\n".join(lines)
