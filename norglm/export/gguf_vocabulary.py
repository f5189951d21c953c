"""Writes a tokenizer, its chat template and its special token ids to the metadata of a GGUF file."""

import json
from contextlib import suppress
from typing import Any

from gguf import GGUFWriter, TokenType
from jinja2 import TemplateError

from norglm.run.progress import log_info
from norglm.tokenizer.llama_cpp import UnsupportedTokenizerError, find_pre_tokenizer_name, list_normalizers


def add_vocabulary(writer: GGUFWriter, tokenizer: Any, vocab_size: int, eos_token_ids: list[int]) -> None:
    """Add `tokenizer` for a model with `vocab_size` embeddings, or raise `UnsupportedTokenizerError`."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedTokenizerError(f"it is a {type(tokenizer).__name__}, and not byte-level BPE")
    # The loaded tokenizer is what the model was trained with. Its class may have overridden tokenizer.json.
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(find_pre_tokenizer_name(definition))
    _add_tokens(writer, definition, vocab_size)
    _add_special_token_ids(writer, tokenizer, eos_token_ids)
    if isinstance(tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in tokenizer.chat_template.items()])
    elif tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    if list_normalizers(definition):
        log_info("This tokenizer normalizes text to NFC, and llama.cpp does not. Pass it text that is in NFC.")


def _add_tokens(writer: GGUFWriter, definition: dict[str, Any], vocab_size: int) -> None:
    entries = {token_id: (token, TokenType.NORMAL) for token, token_id in definition["model"]["vocab"].items()}
    for token in definition["added_tokens"]:
        entries[token["id"]] = (token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED)
    if max(entries) >= vocab_size:
        raise UnsupportedTokenizerError(
            f"it has the token id {max(entries):,}, but the model has only {vocab_size:,} embeddings"
        )
    if not definition["model"]["merges"]:
        raise UnsupportedTokenizerError("it has no merges, and llama.cpp requires at least one")
    # llama.cpp needs a distinct token for each embedding, including those that pad the matrix.
    rows = [entries.get(token_id, (f"[PAD {token_id}]", TokenType.UNUSED)) for token_id in range(vocab_size)]
    writer.add_token_list([token for token, _ in rows])
    writer.add_token_types([token_type for _, token_type in rows])
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])


def _add_special_token_ids(writer: GGUFWriter, tokenizer: Any, eos_token_ids: list[int]) -> None:
    # llama.cpp stops at each of these. The first is also the chat template's `eos_token`.
    setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if not 0 < len(eos_token_ids) <= len(setters):
        raise UnsupportedTokenizerError(f"it has {len(eos_token_ids)} EOS tokens, and GGUF stores 1 to {len(setters)}")
    for add_token_id, token_id in zip(setters, eos_token_ids, strict=False):
        add_token_id(token_id)

    token_ids = tokenizer.encode("a")
    text_ids = tokenizer.encode("a", add_special_tokens=False)
    prefix_ids = token_ids[: token_ids.index(text_ids[0])]
    suffix_ids = token_ids[len(prefix_ids) + len(text_ids) :]
    if len(prefix_ids) > 1 or suffix_ids not in ([], eos_token_ids[:1]):
        raise UnsupportedTokenizerError(
            f"it puts the ids {prefix_ids} before a text and {suffix_ids} after it, "
            "and llama.cpp adds at most one BOS and one EOS token"
        )
    bos_candidates = (*prefix_ids, tokenizer.bos_token_id, eos_token_ids[0])
    writer.add_bos_token_id(next(token_id for token_id in bos_candidates if token_id is not None))
    if tokenizer.pad_token_id is not None:
        writer.add_pad_token_id(tokenizer.pad_token_id)
    # llama.cpp adds these to a rendered conversation too, which transformers does not.
    writer.add_add_bos_token(bool(prefix_ids) and not _template_omits_token(tokenizer, prefix_ids[0]))
    writer.add_add_eos_token(bool(suffix_ids) and not tokenizer.chat_template)


def _template_omits_token(tokenizer: Any, bos_token_id: int) -> bool:
    """Return whether there is a chat template, and its prompt does not start with `bos_token_id`."""
    if tokenizer.chat_template:
        with suppress(TemplateError):  # A template may require other messages.
            prompt = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
            return not prompt.startswith(tokenizer.convert_ids_to_tokens(bos_token_id))
    return False
