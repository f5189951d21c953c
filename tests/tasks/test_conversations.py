import json

import pytest

from norglm.io.remote_files import DataFile
from norglm.tasks.conversations import Conversation, parse_conversation, read_conversations

SYSTEM = {"role": "system", "content": "Svar kort."}
USER = {"role": "user", "content": "Oversett\n\ncat"}
ASSISTANT = {"role": "assistant", "content": "katt"}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, USER, ASSISTANT]},
        {"Messages": json.dumps([SYSTEM, USER, ASSISTANT])},
        {
            "messages": [
                SYSTEM,
                USER | {"tool_calls": None},
                ASSISTANT | {"content": [{"type": "text", "text": "katt"}]},
            ]
        },
        {
            "system": "Svar kort.",
            "conversations": [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "katt"}],
        },
        {"system": "Svar kort.", "instruction": "Oversett", "input": "cat", "output": "katt"},
        {"system_prompt": "Svar kort.", "instruction": "Oversett", "context": "cat", "response": "katt"},
        {"prompt": [SYSTEM, USER], "completion": [ASSISTANT]},
        {"prompt": json.dumps([SYSTEM, USER], indent=1), "completion": json.dumps([ASSISTANT])},
    ],
)
def test_layouts_give_the_same_conversation(record):
    assert parse_conversation(record) == Conversation([SYSTEM, USER, ASSISTANT])


def test_openai_and_sharegpt_tool_calls_give_the_same_conversation():
    function = {"name": "slå_opp", "arguments": {"ord": "cat"}}
    tool = {"type": "function", "function": {"name": "slå_opp"}}
    call = {"type": "function", "function": function}
    result = {"role": "tool", "content": "katt"}
    expected = Conversation([USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result], [tool])
    openai_turn = {"role": "assistant", "tool_calls": [{"function": function | {"arguments": '{"ord": "cat"}'}}]}
    sharegpt_turns = [
        {"from": "function_call", "value": json.dumps(function)},
        {"from": "observation", "value": "katt"},
    ]
    assert parse_conversation({"messages": [USER, openai_turn, result], "tools": [tool]}) == expected
    assert parse_conversation({"conversations": [USER, *sharegpt_turns], "tools": '[{"name": "slå_opp"}]'}) == expected


def test_malformed_conversations_are_reported_by_line(tmp_path):
    turns_by_reason = {
        "no_assistant_turn": [USER],
        "no_user_turn": [SYSTEM, ASSISTANT],
        "turn_order": [USER, ASSISTANT, ASSISTANT],
        "empty_turn": [USER, ASSISTANT | {"content": " "}],
        "unknown_role": [USER | {"role": "bruker"}],
        "not_text": [USER | {"content": [{"type": "image_url"}]}, ASSISTANT],
        "invalid_turn": ["hei"],
        "invalid_tool_call": [USER, ASSISTANT | {"tool_calls": [{}]}],
        "not_a_list": USER,
    }
    lines = [json.dumps({"messages": turns}) for turns in [[USER, ASSISTANT], *turns_by_reason.values()]]
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join([*lines, '{"messages": [', '{"tekst": "hei"}']))
    (_, conversation), *errors = read_conversations(DataFile(str(path), path.stat().st_size, ""))
    assert conversation == Conversation([USER, ASSISTANT])
    expected_reasons = [*turns_by_reason, "invalid_record", "no_messages"]
    expected = [(f"{path}, line {number}", reason) for number, reason in enumerate(expected_reasons, start=2)]
    assert [(location, error.reason) for location, error in errors] == expected
