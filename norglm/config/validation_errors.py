"""Turns pydantic's validation errors into messages that name the key and suggest a correction."""

import difflib

from pydantic_core import ErrorDetails

from norglm.config.base import Config, FieldMarker, Recipe
from norglm.config.fields import has_marker, iterate_keys
from norglm.redaction import redact_url

# Maps names from transformers, peft and TRL to suffixes of equivalent keys. Both sides are space-separated lists.
# A suffix is only suggested if the config class has such a key.
_EQUIVALENT_KEYS = {
    "learning_rate": "lr",
    "min_lr": "final_lr",
    "lr_scheduler_type": "schedule.name",
    "warmup_ratio warmup_steps": "warmup_share",
    "optim": "optimizer.name",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "adam_epsilon": "epsilon",
    "max_grad_norm": "clip",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size gradient_accumulation_steps": "micro_batch",
    "train_batch_size": "batch_size",
    "gradient_checkpointing": "activation_checkpointing",
    "bf16 fp16 dtype torch_dtype": "precision",
    "torch_compile": "compile",
    "output_dir": "out",
    "model_name_or_path": "model",
    "dataset_name train_file": "data",
    "logging_steps": "log_every",
    "eval_steps": "validation.every validate_every",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "run_name": "wandb.name",
    "report_to": "wandb.project",
    "trust_remote_code": "allow_remote_code",
    "model_type": "family",
    "hidden_size n_embd": "width",
    "intermediate_size n_inner": "feed_forward",
    "num_hidden_layers n_layer": "layers",
    "num_attention_heads n_head": "heads",
    "max_position_embeddings n_positions block_size max_length max_seq_length": "context max_tokens",
    "rope_theta": "rope.theta",
    "rope_scaling": "rope.scaling",
    "r lora_r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "targets",
    "max_new_tokens": "new_tokens",
    "no_repeat_ngram_size": "no_repeat",
    "num_beams": "beams",
    "num_generations": "samples",
}


def format_validation_error(config_class: type[Config], error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"])).removesuffix(".[key]")
    if error["type"] == "extra_forbidden":
        if suggestions := _suggest_keys(config_class, key):
            return f"unknown key {key}. Did you mean {' or '.join(suggestions)}?"
        return f"unknown key {key}. {config_class.reference_page} lists the keys."
    if error["type"] == "missing":
        advice = f" Add it to the recipe, or pass {key}=..." if issubclass(config_class, Recipe) else ""
        return f"{key} is missing.{advice}"
    if error["type"] == "model_type":
        return f"{key} is a section. Set a key inside it, as {key}.KEY=VALUE."
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(error["input"], dict):  # A model validator's message names the keys itself.
        return f"{key}: {message}." if key else f"{message}."
    if has_marker(config_class, key, FieldMarker.SECRET):
        return f"{key} {message}."
    value = redact_url(error["input"]) if isinstance(error["input"], str) else error["input"]
    return f"{key} {message}, but is {value!r}."


def _suggest_keys(config_class: type[Config], key: str) -> list[str]:
    """Return the keys with the same or an equivalent name, preferably in the same section, or else a similar key."""
    valid_keys = [valid_key for valid_key, _, _ in iterate_keys(config_class)]
    section, _, name = key.rpartition(".")
    equivalents = next((suffixes.split() for names, suffixes in _EQUIVALENT_KEYS.items() if name in names.split()), [])
    suffixes = tuple(f".{suffix}" for suffix in (name, *equivalents))
    matches = [valid_key for valid_key in valid_keys if f".{valid_key}".endswith(suffixes)]
    section_matches = [match for match in matches if section and match.startswith(f"{section}.")]
    sibling_keys = [valid_key for valid_key in valid_keys if section and valid_key.rpartition(".")[0] == section]
    # A near-identical key in the same section has precedence: `train.step` means `train.steps`, not `branch.step`.
    similar_keys = difflib.get_close_matches(key, sibling_keys, n=1, cutoff=0.95)
    return section_matches or similar_keys or matches or difflib.get_close_matches(key.lower(), valid_keys, n=1)
