"""Renders chat templates, and installs norglm's ChatML template in a tokenizer that has none."""

from __future__ import annotations

import datetime
import functools
import itertools
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError
from tokenizers import AddedToken

from norglm.errors import UserError
from norglm.tasks.config import Task, escape_braces
from norglm.tasks.conversations import Conversation, InvalidConversationError
from norglm.tokenizer.vocabulary import CHAT_TOKENS

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedTokenizerBase

_FIELD_DELIMITER = "\ue000"  # A private-use character, which templates pass through.
# Some templates insert the current date, which would change the scores and a run's token ids daily.
_FIXED_DATE = datetime.date(2025, 1, 1)
_DATE_CALL_PATTERN = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")


class ChatTemplateError(UserError):
    """The chat template is missing, fails, or does not delimit its assistant turns."""


class RejectedConversationError(InvalidConversationError, ChatTemplateError):
    """The template calls `raise_exception` for a conversation, as Gemma's does for two user turns in a row."""


def install_chat_template(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Give `tokenizer` the ChatML template and its tokens in place, unless it has a template.

    Return the ids of the template's tokens, whose embeddings are untrained or missing, or [] if nothing changed.
    """
    if tokenizer.chat_template:
        return []
    template = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
    bos_token = tokenizer.added_tokens_decoder.get(tokenizer.encode("a")[0])  # Only if every text starts with one.
    tokenizer.chat_template = (f"{{{{- {bos_token.content!r} }}}}\n" if bos_token else "") + template
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in CHAT_TOKENS], True)
    vocabulary = tokenizer.get_added_vocab()
    return [vocabulary[token] for token in CHAT_TOKENS]


def wrap_prompt(prompt: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the format string `prompt` as a user's turn, followed by the start of the assistant's."""
    return wrap_turns([prompt], tokenizer)


def wrap_turns(turns: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> str:
    """As `wrap_prompt`, for format strings that alternate between the user and the assistant."""
    messages = []
    for role, turn in zip(itertools.cycle(["user", "assistant"]), turns):
        content = "".join(
            text + (f"{_FIELD_DELIMITER}{name}{_FIELD_DELIMITER}" if name else "")
            for text, name, _, _ in string.Formatter().parse(turn)
        )
        messages.append({"role": role, "content": content})
    escaped = escape_braces(render_conversation(tokenizer, Conversation(messages), True))
    return re.sub(f"{_FIELD_DELIMITER}(.*?){_FIELD_DELIMITER}", r"{\1}", escaped)


def can_wrap_prompt(task: Task, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether `task` gets a chat model's template by default. A prompt with special tokens has its own."""
    special_tokens = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    prompt = task.prompt.replace("[SEP]", "")  # It separates the texts of a pair.
    return not (task.released_prompt or any(token in prompt for token in special_tokens))


def render_conversation(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation, add_generation_prompt: bool = False
) -> str:
    """Return the text of `conversation` in the chat template of `tokenizer`."""
    if not tokenizer.chat_template:
        raise ChatTemplateError(
            f"{tokenizer.name_or_path} has no chat template. `norglm finetune chat` trains a model that has one."
        )
    tools: list[Any] | None = conversation.tools or None
    try:
        text = tokenizer.apply_chat_template(
            conversation.messages,
            tools=tools,
            chat_template=_pin_date(tokenizer.get_chat_template(tools=tools)),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
        )
    except (TemplateError, ValueError, TypeError) as error:
        if type(error) is TemplateError:  # Its subclasses are faults in the template.
            cause = f"the chat template of {tokenizer.name_or_path} rejects the conversation ({error})"
            raise RejectedConversationError("rejected_by_template", cause) from None
        raise ChatTemplateError(f"The chat template of {tokenizer.name_or_path} failed ({error}).") from None
    return str(text)


@functools.cache
def _pin_date(template: str) -> str:
    """Replace each call of `strftime_now` by a string literal. transformers passes no callable to a template."""
    return _DATE_CALL_PATTERN.sub(lambda match: _FIXED_DATE.strftime(match[1]), template)
