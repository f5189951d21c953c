"""The model card inside a GGUF file. As metadata, it stays with the file when that is moved or requantized."""

import tempfile
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import ModelCard
from yaml import YAMLError  # type: ignore[import-untyped]

from norglm.errors import UserError
from norglm.export.checkpoints import CheckpointSelection
from norglm.run.model_card import FILE_NAME

CARD_KEY = "norglm.model_card"
_CONVERSION_NOTE = "The GGUF files are for llama.cpp. Any scores above were measured before the conversion."


def read_source_card(source: Path | CheckpointSelection, config: Any) -> str:
    """Return the card that `source` has as a model directory, or "" if it has none. `config` is the model's."""
    if isinstance(source, Path):
        path = source / FILE_NAME
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    with tempfile.TemporaryDirectory() as directory:
        config.save_pretrained(directory)
        source.write_card(Path(directory))
        return read_source_card(Path(directory), config)


def build_repository_card(path: Path) -> bytes | None:
    """Return the README.md for a repository with the GGUF file `path`, or None if the file has no card."""
    try:
        field = gguf.GGUFReader(path).get_field(CARD_KEY)
    except (ValueError, LookupError) as error:
        raise UserError(f"{path} is not a complete GGUF file ({error}). Export it again.") from None
    if field is None:
        return None
    try:
        card = ModelCard(f"{field.contents().rstrip()}\n\n{_CONVERSION_NOTE}\n")
    except (ValueError, YAMLError) as error:
        raise UserError(
            f"The card in {path} has invalid front matter ({' '.join(str(error).split())}). "
            f"Correct the model's {FILE_NAME}, and export it again."
        ) from None
    card.data["library_name"] = "gguf"
    return str(card.content).encode()
