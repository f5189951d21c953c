"""Takes the text model out of a multimodal checkpoint: its config, and the names of its weights."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from norglm.models.path_resolution import ADAPTER_CONFIG_NAME

TEXT_KEY_MAPPING = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}
"""Maps the name prefixes of multimodal checkpoints to those of a causal language model."""
_TEXT_ADAPTER_PREFIX = "base_model.model.model."
_MULTIMODAL_ADAPTER_PREFIX = "base_model.model.model.language_model."
# An image encoder has modules with the names of LoRA's targets too.
_NON_TEXT_MODULE_PATTERN = r"model\.(?!language_model\.|layers\.|decoder\.).*"
# The multimodal model takes these from its own config, whatever its text config says.
_INHERITED_KEYS = (
    *("tie_word_embeddings", "dtype", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("architectures", "id2label", "label2id", "name_or_path"),
)


def extract_text_config(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """Return the config of the text model, or None if that is not a causal language model on its own."""
    if config.is_encoder_decoder or type(config.text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    text_config: PreTrainedConfig = copy.deepcopy(config.text_config)
    for key in _INHERITED_KEYS:
        if (value := getattr(config, key, None)) is not None:
            setattr(text_config, key, value)
    return text_config


def get_text_name(name: str) -> str:
    """Return the name that a multimodal checkpoint's weight has in the text model."""
    for pattern, replacement in TEXT_KEY_MAPPING.items():
        name = re.sub(pattern, replacement, name)
    return name


def get_text_adapter_name(name: str) -> str:
    """Return the name that the weight of a multimodal model's adapter has in an adapter of the text model."""
    return name.replace(_MULTIMODAL_ADAPTER_PREFIX, _TEXT_ADAPTER_PREFIX)


def retarget_adapter(directory: Path, stored_config: PreTrainedConfig) -> None:
    """Rewrite the text model's adapter in `directory` for the model that transformers loads for `stored_config`.

    peft would otherwise find none of its weights in the multimodal model, and only warn.
    """
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(stored_config), None)
    if model_class and model_class.config_class is type(stored_config.text_config):
        return  # `AutoModelForCausalLM` loads only the text model, as it does for Qwen 3.5.
    weights_path = directory / "adapter_model.safetensors"
    weights = load(weights_path.read_bytes())
    weights = {name.replace(_TEXT_ADAPTER_PREFIX, _MULTIMODAL_ADAPTER_PREFIX): weights[name] for name in weights}
    save_file(weights, weights_path, metadata={"format": "pt"})
    config_path = directory / ADAPTER_CONFIG_NAME
    adapter_config = json.loads(config_path.read_text()) | {"exclude_modules": _NON_TEXT_MODULE_PATTERN}
    config_path.write_text(json.dumps(adapter_config, indent=2))
