"""Converts any Hugging Face tokenizer to the two files in which a corpus stores its tokenizer."""

import json
import subprocess
import sys
from pathlib import Path

from tokenizers import Tokenizer

from norglm.errors import UserError, build_load_error
from norglm.tokenizer.vocabulary import GENERIC_CLASSES, TokenizerFiles

_COMMON_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_SPECIAL_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def convert_tokenizer(location: str) -> TokenizerFiles:
    """Convert the tokenizer at `location`, which is a directory, a `tokenizer.json` or a hub id."""
    try:
        return _build_tokenizer_files(location)
    except UserError:
        raise
    except Exception as error:  # tokenizers raises no more specific type.
        raise UserError(f"tokenizer.path: {location} is not a Hugging Face tokenizer ({error}).") from None


def _build_tokenizer_files(location: str) -> TokenizerFiles:
    path = Path(location)
    if location.startswith((".", "/")) and not path.exists():
        raise UserError(
            f"tokenizer.path: {location} does not exist. Expected a directory, a tokenizer.json or a hub id."
        )
    definition_path = path if path.is_file() else path / "tokenizer.json"
    config_path = definition_path.with_name("tokenizer_config.json")
    config = json.loads(config_path.read_text()) if config_path.is_file() else {}
    is_standalone = path.is_file() or not (config or path.joinpath("config.json").exists())
    if definition_path.is_file() and (is_standalone or config.get("tokenizer_class") in GENERIC_CLASSES):
        definition = definition_path.read_text(encoding="utf-8")
    else:
        definition, config = _load_with_transformers(location)

    definition = _disable_truncation_and_dropout(definition)
    tokenizer = Tokenizer.from_str(definition)
    special_tokens = {
        key: token["content"] if isinstance(token, dict) else token
        for key in _SPECIAL_TOKEN_KEYS
        if (token := config.get(key))
    }
    candidates = (special_tokens.get("eos_token"), special_tokens.get("sep_token"), *_COMMON_EOS_TOKENS)
    eos_token = next((token for token in candidates if token and tokenizer.token_to_id(token) is not None), None)
    if not eos_token:
        raise UserError(f"tokenizer.path: {location} has no EOS token to end a document with. Set its eos_token.")
    defaults = {"bos_token": eos_token, "pad_token": eos_token}
    return TokenizerFiles.from_definition(definition, defaults | special_tokens | {"eos_token": eos_token})


def _disable_truncation_and_dropout(definition: str) -> str:
    """Truncation and padding would silently change documents, and BPE dropout would make their ids random."""
    settings = json.loads(definition)
    if not (settings.get("truncation") or settings.get("padding") or settings["model"].get("dropout")):
        return definition
    settings |= {"truncation": None, "padding": None}
    settings["model"].pop("dropout", None)
    return json.dumps(settings, ensure_ascii=False)


def _load_with_transformers(location: str) -> tuple[str, dict[str, str]]:
    """Return the definition and the special tokens, which a model's tokenizer class may supply.

    This runs in a subprocess, because transformers imports torch.
    """
    command = [sys.executable, "-P", str(Path(__file__).with_name("from_transformers.py")), location]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise build_load_error("tokenizer.path", location, process.stderr.strip().rpartition("\n")[2])
    definition, special_tokens = json.loads(process.stdout.splitlines()[-1])
    return definition, special_tokens
