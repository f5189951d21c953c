"""Parses and validates conversations in the OpenAI, ShareGPT and Alpaca layouts."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from norglm.errors import UserError
from norglm.io.readers import Record
from norglm.io.remote_files import DataFile
from norglm.tasks import field_paths, reading
from norglm.tasks.config import Task

Message = dict[str, Any]
"""A turn as chat templates expect it: `role`, `content` as text, and any `tool_calls` with parsed arguments."""

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("instruction", "prompt")
_REPLY_COLUMNS = ("output", "response", "completion")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
_NEXT_ROLES = {
    None: ("system", "user"),
    "system": ("system", "user", "assistant"),
    "user": ("system", "user", "assistant"),
    "assistant": ("system", "user", "tool"),
    "tool": ("system", "user", "assistant", "tool"),
}
_SERIALIZED_TURNS = re.compile(r"""(?=.*["'](?:role|from)["']\s*:)\s*\[\s*\{.*\}\s*\]\s*""", re.DOTALL)
_LAYOUT_SAMPLE_SIZE = 100
_LAYOUT_REASONS = ("no_messages", "no_assistant_turn")
_OPTIONAL_TEXT_KEYS = ("name", "tool_call_id")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class InvalidConversationError(UserError):
    """A conversation is malformed. `reason` is the short name that it is counted under."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(reason, cause)
        self.reason = reason
        self.cause = cause

    def __str__(self) -> str:
        return self.cause


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The JSON schemas of the functions that the assistant may call."""

    def find_exchange_starts(self) -> list[int]:
        """Return the index of the first turn after the system turns, and of each user turn that follows a reply."""
        roles = [message["role"] for message in self.messages]
        first_index = next((index for index, role in enumerate(roles) if role != "system"), 0)
        later_indices = range(first_index + 1, len(roles))
        return [first_index, *(index for index in later_indices if roles[index] == "user" != roles[index - 1])]

    def split_last_reply(self) -> tuple[Self, Message]:
        """Return the conversation before its last assistant turn, and that turn."""
        indices = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        if not indices:
            raise InvalidConversationError("no_assistant_turn", "it has no assistant turn")
        return replace(self, messages=self.messages[: indices[-1]]), self.messages[indices[-1]]


def read_conversations(
    file: DataFile, requires_reply: bool = True, columns: Sequence[str] = ()
) -> Iterator[tuple[str, Conversation | InvalidConversationError]]:
    """Yield the source location of each row of `file`, with its conversation or the reason why it is malformed.

    `columns` are the candidate paths of the turns, if they are not in a column with a standard name.
    """
    headers = [*(column.partition(".")[0] for column in columns), *_MESSAGE_COLUMNS, *_PROMPT_COLUMNS, *_REPLY_COLUMNS]
    for location, record in reading.read_located_records(file, headers):
        conversation: Conversation | InvalidConversationError
        if isinstance(record, str):
            conversation = InvalidConversationError("invalid_record", record)
        else:
            try:
                turns = _get_first_value(record, columns)
                conversation = parse_conversation(record | {"messages": turns} if turns else record, requires_reply)
            except InvalidConversationError as error:
                conversation = error.with_traceback(None)
        yield location, conversation


def read_task_conversations(
    task: Task, file: DataFile
) -> Iterator[tuple[str, Conversation | InvalidConversationError]]:
    return read_conversations(file, columns=task.columns.get("messages", ()))


def check_layout(task: Task, file: DataFile) -> None:
    """Raise `MissingColumnError` if the first rows of `file` have no conversation, before any slow work."""
    rows = list(itertools.islice(read_task_conversations(task, file), _LAYOUT_SAMPLE_SIZE))
    if not rows:
        raise UserError(f"{file} has no rows below its header.")
    if all(isinstance(row, InvalidConversationError) and row.reason in _LAYOUT_REASONS for _, row in rows):
        raise reading.MissingColumnError(f"{rows[0][0]}: {rows[0][1]}.", "messages", task.key_prefix)


def parse_conversation(record: Record, requires_reply: bool = True) -> Conversation:
    """Return the conversation of a row in any layout. With `requires_reply`, it must have an assistant turn."""
    if (turns := _get_first_value(record, _MESSAGE_COLUMNS)) is not None:
        messages = parse_messages(_parse_json_list(turns, "messages"))
    elif (prompt := _get_first_value(record, _PROMPT_COLUMNS)) is not None:
        messages = _parse_alpaca_row(record, prompt)
    else:
        expected = ", ".join((*_MESSAGE_COLUMNS, *_PROMPT_COLUMNS))
        actual = ", ".join(key[:40] for key in list(record)[:30])
        raise InvalidConversationError("no_messages", f"it has no value for any of {expected}. It has: {actual}")
    system_prompt = _get_first_value(record, ("system", "system_prompt"))
    if system_prompt is not None and not (messages and messages[0]["role"] == "system"):
        messages = parse_messages([{"role": "system", "content": system_prompt}]) + messages
    check_turn_order(messages)
    conversation = Conversation(messages, parse_tools(_get_first_value(record, ("tools",))))
    if requires_reply:
        conversation.split_last_reply()
    return conversation


def parse_messages(value: Any, default_role: str = "user") -> list[Message]:
    """Return a list of OpenAI or ShareGPT turns as messages. Text becomes one message of `default_role`.

    The text is not normalized or trimmed. The order of the roles is checked by `check_turn_order`.
    """
    turns = value if isinstance(value, list) else [{"role": default_role, "content": value}]
    messages = [_parse_turn(turn, f"turn {number}") for number, turn in enumerate(turns, start=1)]
    return [message for message in messages if message["role"] != "system" or message["content"].strip()]


def is_turn_list(value: Any) -> bool:
    """Return whether `value` is a list, or text that serializes a list of turns, as a table's cell does."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_SERIALIZED_TURNS.fullmatch(value)))


def decode_turns(value: Any, description: str) -> Any:
    """Return serialized turns as a list, and any other value unchanged.

    pandas writes a list as Python's repr. That is rejected as invalid JSON, since a model would learn it as text.
    """
    return _parse_json(value, description) if is_turn_list(value) else value


def parse_tools(value: Any) -> list[dict[str, Any]]:
    """Return tool definitions, given as a list or as JSON text, in OpenAI's layout."""
    tools = []
    for tool in _parse_json_list(value or [], "tools"):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise InvalidConversationError("invalid_tools", "each item of tools should be an object with a name")
        tools.append({"type": "function", "function": function})
    _check_serializable(tools, "tools")
    return tools


def check_turn_order(messages: list[Message]) -> None:
    """Raise `InvalidConversationError` unless `messages` has a user turn, and its roles are in a valid order."""
    previous_role = None
    for number, message in enumerate(messages, start=1):
        role = message["role"]
        if role not in _NEXT_ROLES[previous_role]:
            expected = " or ".join(_NEXT_ROLES[previous_role])
            raise InvalidConversationError("turn_order", f"turn {number} has the role {role}, expected {expected}")
        previous_role = role
    if not any(message["role"] == "user" for message in messages):
        raise InvalidConversationError("no_user_turn", "it has no user turn")


def format_message(message: Message) -> str:
    """Return the text of `message`, followed by one line of JSON for each tool call."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [message["content"], *calls]))


def format_openai_request(conversation: Conversation) -> dict[str, Any]:
    """Return the `messages` and any `tools` of a chat completion request, in which each tool call needs an id."""
    messages = []
    pending_ids: list[str] = []
    for index, message in enumerate(conversation.messages):
        turn: Message = {key: message[key] for key in ("role", "content", "name") if key in message}
        for call_index, call in enumerate(message.get("tool_calls", ())):
            pending_ids.append(call.get("id") or f"call_{index}_{call_index}")
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            turn.setdefault("tool_calls", []).append({"id": pending_ids[-1], "type": "function", "function": function})
        if message["role"] == "tool" and pending_ids:
            oldest_id = pending_ids.pop(0)
            turn["tool_call_id"] = message.get("tool_call_id", oldest_id)
        messages.append(turn)
    return {"messages": messages} | ({"tools": conversation.tools} if conversation.tools else {})


def _get_first_value(record: Record, columns: Sequence[str]) -> Any:
    values = (field_paths.get_value(record, column) for column in columns)
    return next((value for value in values if value is not None and value != "" and value == value), None)


def _parse_alpaca_row(record: Record, prompt: Any) -> list[Message]:
    messages = []
    for exchange in _parse_json_list(_get_first_value(record, ("history",)) or [], "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise InvalidConversationError("invalid_turn", "each item of history should be a prompt and a reply")
        messages += parse_messages(exchange[0]) + parse_messages(exchange[1], "assistant")
    if not is_turn_list(prompt):
        input_text = _parse_content(_get_first_value(record, ("input", "context")), "input")
        prompt = _parse_content(prompt, "instruction") + (f"\n\n{input_text}" if input_text.strip() else "")
    messages += parse_messages(decode_turns(prompt, "the list of turns in prompt"))
    if (reply := _get_first_value(record, _REPLY_COLUMNS)) is not None:
        messages += parse_messages(decode_turns(reply, "the list of turns in the reply"), "assistant")
    return messages


def _parse_turn(turn: Any, description: str) -> Message:
    if not isinstance(turn, dict):
        raise InvalidConversationError("invalid_turn", f"{description} is not an object with a role and content")
    role_name = str(turn.get("role") or turn.get("from")).strip().casefold()
    if role_name not in _ROLES:
        cause = f"{description} has the role {role_name[:40]!r}, expected system, user, assistant or tool"
        raise InvalidConversationError("unknown_role", cause)
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role_name == "function_call":  # ShareGPT has the call in the place of the text.
        calls = content
        content = None
    if _ROLES[role_name] == "tool" and isinstance(content, dict):
        _check_serializable(content, description)
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": _ROLES[role_name], "content": _parse_content(content, description)}
    message |= {key: _parse_content(turn[key], description) for key in _OPTIONAL_TEXT_KEYS if turn.get(key)}
    if message["role"] == "assistant":
        if reasoning := next((turn[key] for key in _REASONING_KEYS if isinstance(turn.get(key), str)), None):
            message["reasoning_content"] = _parse_content(reasoning, description)
        if calls:
            message["tool_calls"] = _parse_tool_calls(calls, description)
        if turn.get("weight") == 0:
            message["weight"] = 0
    if message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message):
        raise InvalidConversationError("empty_turn", f"{description} is empty")
    return message


def _parse_content(content: Any, description: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(_parse_content(part.get("text"), description) for part in content)
    if not isinstance(content, str | int | float | None):
        raise InvalidConversationError("not_text", f"{description} has content that is not text")
    if not isinstance(content, str):
        return reading.convert_to_text(content, description)
    _check_serializable(content, description)
    return content


def _parse_tool_calls(value: Any, description: str) -> list[dict[str, Any]]:
    value = _parse_json(value, f"the tool call of {description}")
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise InvalidConversationError("invalid_tool_call", f"a tool call of {description} has no name")
        arguments = _parse_json(function.get("arguments") or {}, f"the arguments of {description}")
        if not isinstance(arguments, dict):
            raise InvalidConversationError("invalid_tool_call", f"the arguments of {description} are not an object")
        identifier = {"id": call["id"]} if call.get("id") else {}
        function = {"name": str(function["name"]), "arguments": arguments}
        calls.append(identifier | {"type": "function", "function": function})
    _check_serializable(calls, description)
    return calls


def _parse_json(value: Any, description: str) -> Any:
    """Parse `value` if it is text: a table stores nested values as JSON, and OpenAI does so with arguments."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise InvalidConversationError("invalid_json", f"{description} should be valid JSON") from None


def _parse_json_list(value: Any, description: str) -> list[Any]:
    items = _parse_json(value, description)
    if not isinstance(items, list):
        raise InvalidConversationError("not_a_list", f"{description} should be a list")
    return items


def _check_serializable(value: Any, description: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, UnicodeEncodeError):
        raise InvalidConversationError("not_text", f"{description} is not text in UTF-8") from None
