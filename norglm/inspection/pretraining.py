"""Decodes a pretraining batch from the corpus. It imports neither torch nor transformers, which take seconds."""

from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from norglm.errors import UserError
from norglm.inspection.document_ids import DocumentKey, find_document_ids
from norglm.inspection.result import Batch, DocumentPart, PretrainSequence
from norglm.io.schemas import Manifest, RunInfo
from norglm.pretrain import branch, preflight
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.run_options import ASSETS_DIRECTORY, read_run_options
from norglm.run.branch_point import read_branch_point
from norglm.run.lineage import find_parent_directory
from norglm.shards.mixture import DataMixture
from norglm.shards.store import TokenSpan, TokenStream, find_corruption


def decode_batch(recipe: PretrainRecipe, run_info: RunInfo | None, step: int) -> Batch:
    """Return the batch of `step`. `run_info` is that of the run in `recipe.out`, or None for a recipe alone."""
    corpus_directory, manifest, mixture = _open_mixture(recipe, run_info)
    batch_size = recipe.train.batch_size
    samples = [mixture.locate_sample(index) for index in range((step - 1) * batch_size, step * batch_size)]
    # Only these are checked, since a large corpus has thousands of shards.
    used_shards = [stream.shards[span.shard_index] for stream, spans in samples for span in spans]
    used_manifest = manifest.model_copy(update={"shards": list({id(shard): shard for shard in used_shards}.values())})
    if corruption := find_corruption(corpus_directory, used_manifest):
        raise UserError(f"{corruption} Copy the corpus again, or repeat the `norglm prepare` that made it.")

    tokenizer = Tokenizer.from_file(str(corpus_directory / "tokenizer" / "tokenizer.json"))
    sequences = []
    keyed_parts = []
    for stream, spans in samples:
        parts = [item for span in spans for item in _decode_documents(stream, span, tokenizer)]
        keyed_parts += parts
        shard = stream.shards[0]
        documents = [part for _, part in parts]
        token_ids = stream.read_spans(spans).tolist()
        sequences.append(
            PretrainSequence(source=shard.source, language=shard.lang, documents=documents, token_ids=token_ids)
        )
    ids = find_document_ids(corpus_directory, manifest, {key for key, _ in keyed_parts})
    for key, part in keyed_parts:
        part.id = ids.get(key)
    notes = []
    if any(part.id is None for _, part in keyed_parts):
        notes.append(f"Some ids are unknown: {corpus_directory / 'documents'} lacks the files of these shards.")
    return Batch(step=step, total_steps=recipe.total_steps, sequences=sequences, notes=notes)


def _open_mixture(recipe: PretrainRecipe, run_info: RunInfo | None) -> tuple[Path, Manifest, DataMixture]:
    run_directory = Path(recipe.out)
    if recipe.model and not (run_info and (run_directory / ASSETS_DIRECTORY).is_dir()):
        raise UserError("With model=, the sample order is fixed when the run starts. Start it, and pass its directory.")
    if run_info is None:
        return Path(recipe.data), *preflight.open_corpus(recipe)
    corpus_directory, manifest = _find_corpus(recipe, run_info)
    branch_point = read_branch_point(run_directory) or branch.check_branch(recipe, manifest)
    mixture = branch.build_mixture(recipe, corpus_directory, manifest, branch_point)
    data_seed = read_run_options(run_directory).data_seed
    return corpus_directory, manifest, mixture if data_seed is None else mixture.with_seed(data_seed)


def _find_corpus(recipe: PretrainRecipe, run_info: RunInfo) -> tuple[Path, Manifest]:
    """Find the corpus that the run trained on. `recipe.data` may be relative to another working directory."""
    parent = run_info.parents.get("data")
    parent_directory = find_parent_directory(parent, Path(recipe.out)) if parent else None
    for directory in filter(None, (Path(recipe.data), parent_directory)):
        manifest = Manifest.read_if_exists(directory / "manifest.json")
        if manifest and manifest.fingerprint == run_info.inputs["data"]:
            return directory, manifest
    raise UserError(f"{recipe.data} does not have the tokens that {recipe.out} trained on. Pass that corpus as data=.")


def _decode_documents(
    stream: TokenStream, span: TokenSpan, tokenizer: Tokenizer
) -> Iterator[tuple[DocumentKey, DocumentPart]]:
    """Split `span` at document boundaries, and yield each part without its id."""
    shard = stream.shards[span.shard_index]
    offsets = stream.map_document_offsets(span.shard_index)
    first_index = int(offsets.searchsorted(span.start, "right")) - 1
    for index in range(first_index, int(offsets.searchsorted(span.stop))):
        start = max(span.start, int(offsets[index]))
        token_ids = stream.map_tokens(span.shard_index)[start : min(span.stop, int(offsets[index + 1]))].tolist()
        part = DocumentPart(
            id=None,
            shard=shard.name,
            index=index,
            start=start - int(offsets[index]),
            token_count=len(token_ids),
            text=tokenizer.decode(token_ids, skip_special_tokens=False),
        )
        yield DocumentKey(shard.source, shard.name, shard.lang, index), part
