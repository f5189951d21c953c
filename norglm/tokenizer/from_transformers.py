"""A script that loads a tokenizer with transformers, and prints its definition and special tokens as JSON."""

import json
import sys

from norglm.tokenizer.loading import load_tokenizer


def print_tokenizer(location: str) -> None:
    try:
        tokenizer = load_tokenizer(location, trust_remote_code=False)
    except (OSError, ValueError) as error:
        sys.exit(str(error).splitlines()[0])
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers falls back to an empty vocabulary.
        sys.exit("it has no tokenizer files")
    if not hasattr(tokenizer, "backend_tokenizer"):
        sys.exit(f"{type(tokenizer).__name__} is written in Python, and cannot be saved as a tokenizer.json")
    print(json.dumps([tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]))


if __name__ == "__main__":
    print_tokenizer(sys.argv[1])
