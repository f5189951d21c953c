"""Copies a model's generation config and chat templates to a model that is trained from it."""

import json
import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.hub import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

from norglm.models.loading import ModelSource

ASSET_NAMES = (GENERATION_CONFIG_NAME, CHAT_TEMPLATE_FILE, CHAT_TEMPLATE_DIR)
_TOKEN_ID_KEY_PATTERN = re.compile("token_id|_ids$|suppress_tokens|sequence_bias")


def read_generation_settings(source: ModelSource) -> dict[str, Any]:
    """Return the generation config as a dict, since `GenerationConfig` cannot save some published configs."""
    path = source.find_file(GENERATION_CONFIG_NAME)
    with source.translate_errors():
        return dict(json.loads(path.read_bytes())) if path else {}


def write_generation_settings(directory: Path, settings: dict[str, Any]) -> None:
    (directory / GENERATION_CONFIG_NAME).write_text(json.dumps(settings, indent=2))


def find_eos_token_ids(source: ModelSource, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokenizer's EOS id, and then the other ids at which transformers' `generate` stops."""
    configured_eos = read_generation_settings(source).get("eos_token_id", getattr(config, "eos_token_id", None))
    configured_ids = configured_eos if isinstance(configured_eos, list) else [configured_eos]
    if tokenizer.eos_token_id not in configured_ids:
        # A config may keep an id of another vocabulary, such as GPT-2's 50256, which is then an ordinary token.
        configured_ids = [token_id for token_id in configured_ids if token_id in tokenizer.added_tokens_decoder]
    return [token_id for token_id in dict.fromkeys([tokenizer.eos_token_id, *configured_ids]) if token_id is not None]


def write_assets(location: str, directory: Path, config: PreTrainedConfig, is_new_vocabulary: bool) -> None:
    """Write the chat templates and generation config of the model at `location` to `directory`.

    `directory` has the new model's tokenizer, and `config` its special token ids.
    """
    old_tokenizer = ModelSource(location).load_tokenizer()
    new_vocabulary = AutoTokenizer.from_pretrained(directory).get_vocab()
    # Without its control tokens, a template would be tokenized into sequences that the model has never seen.
    missing_tokens = old_tokenizer.get_added_vocab().keys() - new_vocabulary.keys()
    if not any(token in str(old_tokenizer.chat_template) for token in missing_tokens):
        old_tokenizer.save_chat_templates(directory, {}, None, save_jinja_files=True)
    if not (settings := read_generation_settings(ModelSource(location))):
        return
    if is_new_vocabulary:
        old_eos = settings.get("eos_token_id")
        old_eos_ids = old_eos if isinstance(old_eos, list) else [old_eos]
        eos_tokens = [token for token, token_id in old_tokenizer.get_added_vocab().items() if token_id in old_eos_ids]
        eos_ids = [config.eos_token_id, *(new_vocabulary[token] for token in eos_tokens if token in new_vocabulary)]
        settings = {key: value for key, value in settings.items() if not _TOKEN_ID_KEY_PATTERN.search(key)}
        settings["eos_token_id"] = list(dict.fromkeys(eos_ids))
        settings |= {"bos_token_id": config.bos_token_id, "pad_token_id": config.eos_token_id}
    write_generation_settings(directory, settings)
