"""The two files of a saved tokenizer, and the properties that are read from them."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from norglm.io import files
from norglm.io.schemas import CorruptFileError, TokenizerInfo
from norglm.tokenizer.token_bytes import get_token_bytes

END_OF_TEXT = "<|endoftext|>"
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")
"""The tokens that start and end a turn in ChatML. New tokenizers reserve them."""
# These classes load tokenizer.json unchanged. The GPT-2 and Llama classes rebuild its pre-tokenizer.
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


class TokenizerFiles(NamedTuple):
    """The contents of `tokenizer.json` and `tokenizer_config.json`."""

    definition: str
    config: str

    @classmethod
    def from_definition(cls, definition: str, special_tokens: dict[str, str]) -> Self:
        config = {
            "tokenizer_class": GENERIC_CLASSES[0],
            **dict(sorted(special_tokens.items())),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        return cls(definition, json.dumps(config, indent=2))

    def write(self, directory: Path) -> None:
        with files.write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            (temporary_directory / "tokenizer.json").write_text(self.definition, encoding="utf-8")
            (temporary_directory / "tokenizer_config.json").write_text(self.config)


def read_tokenizer_info(directory: Path) -> TokenizerInfo:
    try:
        vocabulary = Tokenizer.from_file(str(directory / "tokenizer.json")).get_vocab()
        eos_token_id = vocabulary[json.loads((directory / "tokenizer_config.json").read_text())["eos_token"]]
    except Exception as error:  # tokenizers raises no more specific type.
        raise CorruptFileError(f"{directory} is corrupt ({error}). Delete it, and run the command again.") from None
    return TokenizerInfo(
        vocab_size=max(vocabulary.values()) + 1,  # Some vocabularies have gaps, so this can exceed the token count.
        eos_id=eos_token_id,
        fingerprint=files.hash_file(directory / "tokenizer.json"),
    )


def read_token_byte_lengths(directory: Path) -> NDArray[np.int64]:
    """Return the number of bytes that each token represents, indexed by token id. It is 0 for a special token."""
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    return np.array([len(token_bytes) for token_bytes in get_token_bytes(tokenizer)])
