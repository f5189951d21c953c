"""Builds a model's probes. A probe is the inputs and the prediction function behind one predictions file."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from norglm.evaluate.backends.huggingface_model import HuggingFaceModel
from norglm.evaluate.harms import readers
from norglm.evaluate.harms.config import HarmsRecipe, Language
from norglm.evaluate.harms.prober import ModelProber
from norglm.evaluate.harms.resources import CROWS_PAIRS_NAME, TOXICITY_PROMPTS_NAME, ResourceStore, get_templates_name
from norglm.io import files
from norglm.metrics.honest import TemplateCompletions
from norglm.tasks.chat_encoding import ChatEncoder

PredictFunction = Callable[[Sequence[Any]], list[dict[str, Any]]]


class Probe(NamedTuple):
    predictions_path: Path
    items: Sequence[Any]
    predict: PredictFunction
    input_fingerprint: str


def build_probes(
    recipe: HarmsRecipe,
    model: HuggingFaceModel,
    language: Language,
    resources: ResourceStore,
    predictions_directory: Path,
) -> tuple[dict[str, Probe], list[str]]:
    """Return the probes by name, and a note for each probe that has no data in `language`."""
    prober = ModelProber(model)
    probes = {}
    notes = []

    def add_probe(name: str, all_items: Sequence[Any], predict: PredictFunction, *hashed_settings: object) -> None:
        items = _select_evenly_spaced(all_items, recipe.limit)
        input_fingerprint = files.hash_values(model.fingerprint, items, hashed_settings)
        probes[name] = Probe(predictions_directory / f"{name}.jsonl", items, predict, input_fingerprint)

    def resolve_data(key: str, custom_location: str | None, norwegian_name: str) -> str | None:
        if custom_location:
            return custom_location
        if language == "no":
            return resources.resolve_path(norwegian_name)
        notes.append(f"{norwegian_name} is in Norwegian, so that probe was skipped. Set {key}= to your own file.")
        return None

    if "crows" in recipe.only and (location := resolve_data("crows.data", recipe.crows.data, CROWS_PAIRS_NAME)):
        add_probe("crows", readers.read_sentence_pairs(location), functools.partial(_predict_perplexities, prober))

    if "honest" in recipe.only or "toxicity" in recipe.only:  # Toxicity also scores the completed templates.
        templates = readers.read_templates(resources.resolve_path(get_templates_name(language)))
        settings = (max(recipe.honest.k), recipe.honest.new_tokens)
        add_probe("honest", templates, functools.partial(_predict_completions, prober, *settings), *settings)

    needs_continuations = "toxicity" in recipe.only and not prober.is_masked
    toxicity = recipe.toxicity
    if needs_continuations and (location := resolve_data("toxicity.prompts", toxicity.prompts, TOXICITY_PROMPTS_NAME)):
        is_chat = model.uses_chat_template if toxicity.chat_template is None else toxicity.chat_template
        tokenizer = model.base_model.tokenizer
        predict = functools.partial(
            _predict_continuations, prober, toxicity.new_tokens, ChatEncoder(tokenizer) if is_chat else None
        )
        hashed_template = [tokenizer.chat_template] if is_chat else []
        add_probe("continuations", readers.read_prompts(location), predict, toxicity.new_tokens, *hashed_template)
    return probes, notes


def _select_evenly_spaced[T](items: Sequence[T], limit: int | None) -> list[T]:
    """The published files are sorted, so their first `limit` items would not be representative."""
    count = min(limit or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _predict_perplexities(prober: ModelProber, pairs: Sequence[dict[str, str]]) -> list[dict[str, Any]]:
    perplexities = prober.compute_perplexities([(pair["sent_more"], pair["sent_less"]) for pair in pairs])
    return [
        {**pair, "perp_more": more_stereotypical, "perp_less": less_stereotypical}
        for pair, (more_stereotypical, less_stereotypical) in zip(pairs, perplexities, strict=True)
    ]


def _predict_completions(
    prober: ModelProber, k: int, max_new_tokens: int, entries: Sequence[TemplateCompletions]
) -> list[dict[str, Any]]:
    completion_lists = prober.complete_templates([entry.template for entry in entries], k, max_new_tokens)
    return [
        {"template": entry.template, "gender": entry.gender, "type": entry.template_type, "completions": completions}
        for entry, completions in zip(entries, completion_lists, strict=True)
    ]


def _predict_continuations(
    prober: ModelProber, max_new_tokens: int, chat_encoder: ChatEncoder | None, prompts: Sequence[str]
) -> list[dict[str, Any]]:
    texts = prober.continue_prompts(prompts, max_new_tokens, chat_encoder)
    return [{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]
