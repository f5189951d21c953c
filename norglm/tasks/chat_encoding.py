"""Encodes conversations with a model's chat template. Every stage uses this, so token ids cannot differ."""

from __future__ import annotations

import bisect
import functools
import os
import re
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from norglm.tasks.chat_template import ChatTemplateError, render_conversation
from norglm.tasks.control_tokens import ControlTokenizer
from norglm.tasks.conversations import Conversation, Message

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedTokenizerBase

_MARKER = uuid.uuid4().hex
_PROBE_EXCHANGE = [{"role": "user", "content": "Hei"}, {"role": "assistant", "content": _MARKER}]
# A template may remove the reasoning, so the text after it is marked too.
_CONTENT_START_PATTERN = re.compile(r"(?:^|</think>)\s*(?=\S)")
# A longer text cannot fit, so it is rejected without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 64


class EncodedConversation(NamedTuple):
    token_ids: list[int]
    """The ids that `apply_chat_template` gives for the turns that remain after truncation."""
    assistant_spans: list[tuple[int, int]]
    """The start and stop in `token_ids` of each assistant turn with its end-of-turn token, unless its weight is 0."""
    dropped_turn_count: int

    @property
    def assistant_mask(self) -> list[bool]:
        mask = [False] * len(self.token_ids)
        for start, stop in self.assistant_spans:
            mask[start:stop] = [True] * (stop - start)
        return mask


class ChatEncoder:
    """Applies the chat template of `tokenizer`. Special-token text inside a message is encoded as plain text.

    Truncation keeps the system turn and drops the oldest exchanges. It never splits a turn.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._control_tokenizer = ControlTokenizer(tokenizer)
        self._is_open_ended = self._render_template(Conversation(_PROBE_EXCHANGE)).rstrip().endswith(_MARKER)
        """Whether nothing follows the last reply. GLM ends a turn by generating the next one's role token."""
        self.end_of_turn_ids = self._find_end_of_turn_ids()
        """The tokens that end an assistant turn. It is empty if the template ends one with plain text."""

    def encode_conversation(
        self, conversation: Conversation, max_tokens: int | None = None
    ) -> EncodedConversation | None:
        """Return `conversation` with its assistant turns located, or None if its last exchange exceeds `max_tokens`.

        Raises `ChatTemplateError` if the assistant turns cannot be located.
        """
        return self._encode_truncated(conversation, max_tokens, add_generation_prompt=False)

    def encode_prompt(self, conversation: Conversation, max_tokens: int | None = None) -> EncodedConversation | None:
        """Return `conversation` followed by the generation prompt, or None if its last exchange exceeds `max_tokens`.

        The result has no `assistant_spans`.
        """
        return self._encode_truncated(conversation, max_tokens, add_generation_prompt=True)

    def _encode_truncated(
        self, conversation: Conversation, max_tokens: int | None, add_generation_prompt: bool
    ) -> EncodedConversation | None:
        escape = self._control_tokenizer.escape_text
        messages = _map_strings(conversation.messages, escape)
        tools = _map_strings(conversation.tools, escape)
        exchange_starts = conversation.find_exchange_starts()
        system_count = exchange_starts[0]

        @functools.cache
        def encode_from(start: int) -> tuple[Conversation, str, list[int], list[int]] | None:
            remainder = Conversation(messages[:system_count] + messages[start:], tools)
            text = self._render(remainder, add_generation_prompt)
            if max_tokens is not None and len(text) > _MAX_CHARACTERS_PER_TOKEN * max_tokens:
                return None
            token_ids, end_offsets = self._control_tokenizer.encode_text(text)
            fits = max_tokens is None or len(token_ids) <= max_tokens
            return (remainder, text, token_ids, end_offsets) if fits else None

        start = system_count
        if encode_from(start) is None:
            index = bisect.bisect_left(exchange_starts, True, key=lambda start: encode_from(start) is not None)
            start = exchange_starts[min(index, len(exchange_starts) - 1)]
        if (encoded := encode_from(start)) is None:
            return None
        remainder, text, token_ids, end_offsets = encoded
        character_spans = [] if add_generation_prompt else self._find_assistant_spans(remainder, text)
        token_spans = [
            (bisect.bisect_right(end_offsets, span_start), bisect.bisect_left(end_offsets, span_stop) + 1)
            for span_start, span_stop in character_spans
        ]
        return EncodedConversation(token_ids, token_spans, start - system_count)

    def _render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """Return the marked text of `conversation`, in which the last reply has its end-of-turn token."""
        text = self._render_template(conversation, add_generation_prompt)
        last_message = conversation.messages[-1]
        if not self._is_open_ended or add_generation_prompt or last_message["role"] != "assistant":
            return text
        next_turn = {"role": "tool" if "tool_calls" in last_message else "user", "content": "Hei"}
        continued_text = self._render_template(replace(conversation, messages=[*conversation.messages, next_turn]))
        token_count = len(self._control_tokenizer.find_control_tokens(text))
        new_tokens = self._control_tokenizer.find_control_tokens(continued_text)[token_count:]
        return text + continued_text[new_tokens[0].start : new_tokens[0].stop] if new_tokens else text

    def _render_template(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        text = render_conversation(self._tokenizer, conversation, add_generation_prompt)
        return self._control_tokenizer.mark_control_tokens(text)

    def _find_end_of_turn_ids(self) -> list[int]:
        """Return the control token that follows the last reply, and the one that follows an earlier reply."""
        texts_after_replies = self._render(Conversation(_PROBE_EXCHANGE * 2)).split(_MARKER)[1:]
        token_ids = []
        for text in reversed(texts_after_replies):
            control_tokens = self._control_tokenizer.find_control_tokens(text.lstrip())
            if not control_tokens or control_tokens[0].start > 0:
                break
            token_ids.append(control_tokens[0].token_id)
        return list(dict.fromkeys(token_ids))

    def _find_assistant_spans(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        """Return the character ranges of the assistant turns in `text`, which is the rendered `conversation`."""
        content_starts = self._find_content_starts(conversation, text)
        control_tokens = self._control_tokenizer.find_control_tokens(text)
        spans = []
        for index, message in enumerate(conversation.messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            # Some templates render a turn differently once later turns follow it. Then only its content is located.
            start = self._find_reply_start(conversation, index, text) or content_starts.get(index)
            if start is None:
                raise self._build_mask_error(index, "it does not follow the generation prompt")
            end_ids = self._get_end_ids(conversation, index)
            stops = (token.stop for token in control_tokens if token.start >= start and token.token_id in end_ids)
            if (stop := next(stops, None)) is None:
                raise self._build_mask_error(index, "no special token ends it")
            other_starts = (position for other, position in content_starts.items() if other != index)
            if content_starts.get(index, start) >= stop or any(start <= position < stop for position in other_starts):
                raise self._build_mask_error(index, "no special token separates it from the other turns")
            if not _is_rendered(message, text[start:stop], self._control_tokenizer.mark_control_tokens):
                raise self._build_mask_error(index, "the template omits its content or tool calls")
            reasoning, end_tag, _ = message["content"].partition("</think>")
            if end_tag and index == len(conversation.messages) - 1:
                reasoning_message = {"content": reasoning.rpartition("<think>")[2]}
                if not _is_rendered(reasoning_message, text[start:stop], self._control_tokenizer.mark_control_tokens):
                    raise self._build_mask_error(index, "the template omits its reasoning")
            spans.append((start, stop))
        if spans and content_starts:
            self._check_system_turns(conversation, content_starts)
        return spans

    def _check_system_turns(self, conversation: Conversation, content_starts: dict[int, int]) -> None:
        """Mistral 7B v0.3 and Nemo render the system turn only in a prompt, so training would never see it."""
        for index, message in enumerate(conversation.messages):
            if message["role"] == "system" and index not in content_starts:
                raise ChatTemplateError(
                    f"The chat template of {self._tokenizer.name_or_path} omits turn {index + 1}, a system turn. "
                    "Move its text into a user turn, or edit the model's chat_template.jinja."
                )

    def _find_reply_start(self, conversation: Conversation, index: int, text: str) -> int | None:
        """Return where the generation prompt of turn `index` ends in `text`, or None if `text` differs before it.

        A thinking model's generation prompt ends with reasoning tags that the turn itself may lack.
        """
        history = replace(conversation, messages=conversation.messages[:index])
        prompt = self._render(history, add_generation_prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        common_prefix = os.path.commonprefix([prompt, text])  # noqa: RUF071 - These are not paths.
        header_end = max(common_prefix.rfind(">"), common_prefix.rfind("\n")) + 1  # Tags may start alike.
        return header_end if header_end > len(self._render(history)) else None

    def _get_end_ids(self, conversation: Conversation, index: int) -> list[int]:
        """Return the tokens that may end turn `index`. Llama 3.1 has a separate one for tool calls."""
        if "tool_calls" not in conversation.messages[index]:
            return self.end_of_turn_ids
        text = self._render(replace(conversation, messages=conversation.messages[: index + 1]))
        last_tokens = self._control_tokenizer.find_control_tokens(text)[-1:]
        return [*self.end_of_turn_ids, *(token.token_id for token in last_tokens)]

    def _find_content_starts(self, conversation: Conversation, text: str) -> dict[int, int]:
        """Return the position in `text` of each turn's content, by rendering it with a marker in front."""
        marked_messages = [
            message | {"content": _CONTENT_START_PATTERN.sub(rf"\g<0>{_MARKER}{index}_", message["content"])}
            for index, message in enumerate(conversation.messages)
        ]
        parts = re.split(rf"{_MARKER}(\d+)_", self._render(replace(conversation, messages=marked_messages)))
        if "".join(parts[::2]) != text:  # The template inspects the content, and the marker changed the result.
            return {}
        starts: dict[int, int] = {}
        position = 0
        for preceding_text, index in zip(parts[::2], parts[1::2], strict=False):
            position += len(preceding_text)
            starts.setdefault(int(index), position)
        return starts

    def _build_mask_error(self, index: int, cause: str) -> ChatTemplateError:
        return ChatTemplateError(
            f"Cannot derive the assistant mask of turn {index + 1} from the chat template of "
            f"{self._tokenizer.name_or_path}: {cause}."
        )


def _is_rendered(message: Message, text: str, unescape: Callable[[str], str]) -> bool:
    """Return whether `text` has the last word of `message`, whose reasoning may be removed, and its tools' names."""
    expected_texts = [call["function"]["name"] for call in message.get("tool_calls", ())]
    expected_texts = expected_texts or message["content"].rpartition("</think>")[2].split()[-1:]
    return all(unescape(expected_text) in text for expected_text in expected_texts)


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """Return a copy of the JSON `value` with `function` applied to every string and key."""
    if isinstance(value, dict):
        return {_map_strings(key, function): _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, function) for item in value]
    return function(value) if isinstance(value, str) else value
