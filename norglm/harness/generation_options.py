"""Reads a task's `generation_kwargs`, with the defaults that the harness's `hf` backend applies."""

from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs

from norglm.errors import UserError

_DEFAULT_TOP_K = 50  # transformers' default.
_NEUTRAL_VALUES = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}


class GenerationOptions(NamedTuple):
    stop_strings: tuple[str, ...]
    max_new_tokens: int
    temperature: float
    """0 means greedy decoding."""
    top_p: float
    top_k: int
    no_repeat_ngram_size: int


def parse_generation_options(generation_kwargs: dict[str, Any], task_name: str | None) -> GenerationOptions:
    """Raise `UserError` for a setting that the sampler lacks, since ignoring it would change the score."""
    settings = dict(normalize_gen_kwargs(generation_kwargs))
    temperature = settings.pop("temperature", 0.0)
    options = GenerationOptions(
        stop_strings=tuple(filter(None, settings.pop("until"))),
        max_new_tokens=settings.pop("max_gen_toks"),
        temperature=temperature if settings.pop("do_sample") else 0.0,
        top_p=settings.pop("top_p", None) or 1.0,
        top_k=settings.pop("top_k", _DEFAULT_TOP_K) or 0,
        no_repeat_ngram_size=settings.pop("no_repeat_ngram_size", None) or 0,
    )
    for key, value in settings.items():
        if value not in (None, _NEUTRAL_VALUES.get(key)):
            raise UserError(
                f"{task_name}: generation_kwargs has {key}={value}, which norglm does not support. "
                "Run this task with `lm_eval --model hf`."
            )
    return options
