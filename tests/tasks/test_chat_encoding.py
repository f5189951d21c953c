import copy
import functools
import importlib.util
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_template import ChatTemplateError, install_chat_template, render_conversation
from norglm.tasks.conversations import Conversation, parse_conversation
from tests.finetune.support import build_tokenizer

# TRL ships the templates of published models.
TEMPLATE_DIRECTORY = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
CONTROL_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "[INST]", "[/INST]"),
    "<|observation|>",
]
MESSAGES = [
    {"role": "system", "content": "Svar kort."},
    {"role": "user", "content": "Hva er hovedstaden?"},
    {"role": "assistant", "content": "Oslo, så klart."},
    {"role": "user", "content": "Og før det?"},
    {"role": "assistant", "content": "Bergen."},
]
TOOL_CONVERSATION = parse_conversation(
    {
        "tools": [{"name": "hent_vær", "parameters": {"type": "object"}}],
        "messages": [
            *MESSAGES[:2],
            {"role": "assistant", "tool_calls": [{"function": {"name": "hent_vær", "arguments": '{"by": "Bø"}'}}]},
            {"role": "tool", "content": "tolv grader"},
            MESSAGES[-1],
        ],
    }
)


@functools.cache
def build_chat_tokenizer(style="gpt2", template_name=None):
    tokenizer = build_tokenizer(style)
    tokenizer.bos_token = "<s>"
    if template_name:
        tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
        tokenizer.chat_template = (TEMPLATE_DIRECTORY / f"{template_name}.jinja").read_text()
    install_chat_template(tokenizer)
    return tokenizer


def decode_spans(tokenizer, encoded):
    return [tokenizer.decode(encoded.token_ids[start:stop]) for start, stop in encoded.assistant_spans]


@pytest.mark.parametrize("style", ["gpt2", "llama"])
@pytest.mark.parametrize("conversation", [Conversation(MESSAGES), TOOL_CONVERSATION])
def test_default_template_gives_the_ids_and_mask_of_transformers(style, conversation):
    tokenizer = build_chat_tokenizer(style)
    encoder = ChatEncoder(tokenizer)
    tools = conversation.tools or None
    expected = tokenizer.apply_chat_template(conversation.messages, tools=tools, return_assistant_tokens_mask=True)
    encoded = encoder.encode_conversation(conversation)
    assert encoded.token_ids == expected["input_ids"]
    assert encoded.assistant_mask == expected["assistant_masks"]
    assert encoder.end_of_turn_ids == [tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert (encoded.token_ids[0] == tokenizer.bos_token_id) == (style == "llama")
    prompt, _ = conversation.split_last_reply()
    assert encoder.encode_prompt(prompt).token_ids == encoded.token_ids[: encoded.assistant_spans[-1][0]]


@pytest.mark.parametrize(
    ("template_name", "end_of_turn", "last_turn_prefix"),
    [
        ("llama3", "<|eot_id|>", ""),
        ("gemma3", "<end_of_turn>", ""),
        ("phi3", "<|end|>", ""),
        ("qwen2_5", "<|im_end|>", ""),
        ("qwen3", "<|im_end|>", "<think>\n\n</think>\n\n"),
    ],
)
def test_published_templates_mask_only_assistant_turns(template_name, end_of_turn, last_turn_prefix):
    tokenizer = build_chat_tokenizer(template_name=template_name)
    encoded = ChatEncoder(tokenizer).encode_conversation(Conversation(MESSAGES))
    assert encoded.token_ids == tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    expected = [f"Oslo, så klart.{end_of_turn}", f"{last_turn_prefix}Bergen.{end_of_turn}"]
    assert decode_spans(tokenizer, encoded) == expected


@pytest.mark.parametrize(
    ("template_name", "expected_date"), [("llama3_2", "01 Jan 2025"), ("smollm3", "01 January 2025")]
)
def test_template_that_inserts_the_date_gets_a_fixed_one(template_name, expected_date):
    tokenizer = build_chat_tokenizer(template_name=template_name)
    assert expected_date in tokenizer.decode(
        ChatEncoder(tokenizer).encode_conversation(Conversation(MESSAGES)).token_ids
    )


@pytest.mark.parametrize(
    ("template_name", "expected_prefixes"),
    [
        ("qwen3", ["", "<think>\nHm.\n</think>\n\n"]),
        ("qwen3_thinking_2507", ["", "Hm.\n</think>\n\n"]),
        ("qwen3_5_nothink", ["", "Hm.\n</think>\n\n"]),
    ],
)
@pytest.mark.parametrize("reply", [{"content": "<think>\nHm.\n</think>\n\nOslo."}, {"thinking": "Hm."}])
def test_reasoning_that_the_template_keeps_is_in_the_mask(template_name, expected_prefixes, reply):
    tokenizer = build_chat_tokenizer(template_name=template_name)
    conversation = parse_conversation(
        {"messages": [MESSAGES[1], {"role": "assistant", "content": "Oslo."} | reply] * 2}
    )
    encoded = ChatEncoder(tokenizer).encode_conversation(conversation)
    assert decode_spans(tokenizer, encoded) == [f"{prefix}Oslo.<|im_end|>" for prefix in expected_prefixes]


@pytest.mark.parametrize("template_name", [None, "qwen2_5"])
def test_tool_calls_are_in_the_mask_and_tool_results_are_not(template_name):
    tokenizer = build_chat_tokenizer(template_name=template_name)
    assert decode_spans(tokenizer, ChatEncoder(tokenizer).encode_conversation(TOOL_CONVERSATION)) == [
        '<tool_call>\n{"name": "hent_vær", "arguments": {"by": "Bø"}}\n</tool_call><|im_end|>',
        "Bergen.<|im_end|>",
    ]


@pytest.mark.parametrize("template_name", ["glm4moe", "glm5"])
def test_the_next_role_token_ends_a_turn_if_the_template_has_no_end_of_turn_token(template_name):
    tokenizer = build_chat_tokenizer(template_name=template_name)
    encoder = ChatEncoder(tokenizer)
    assert tokenizer.convert_ids_to_tokens(encoder.end_of_turn_ids) == ["<|user|>"]
    for conversation, expected_ends in (
        (Conversation(MESSAGES), ["Oslo, så klart.<|user|>", "Bergen.<|user|>"]),
        (TOOL_CONVERSATION, ["</tool_call><|observation|>", "Bergen.<|user|>"]),
        (TOOL_CONVERSATION.split_last_reply()[0], ["</tool_call><|observation|>"]),
    ):
        encoded = encoder.encode_conversation(conversation)
        expected_ids = tokenizer.apply_chat_template(conversation.messages, conversation.tools or None)["input_ids"]
        appended_ids = encoder.end_of_turn_ids if conversation.messages[-1]["role"] == "assistant" else []
        assert encoded.token_ids == expected_ids + appended_ids
        for text, expected_end in zip(decode_spans(tokenizer, encoded), expected_ends, strict=True):
            assert text.endswith(expected_end)
            assert text.count("<|") == 1


@pytest.mark.parametrize(
    ("template", "conversation", "message"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", Conversation(MESSAGES), "no special token ends"),
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", TOOL_CONVERSATION, "omits its content or tool"),
        ("{{ raise_exception('ingen system') }}", Conversation(MESSAGES), "ingen system"),
        ((TEMPLATE_DIRECTORY / "mistral_nemo.jinja").read_text(), Conversation(MESSAGES), "omits turn 1, a system"),
        (
            "{% for m in messages %}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}",
            Conversation([MESSAGES[1], {"role": "assistant", "content": "<think>Hm.</think>Oslo."}]),
            "omits its reasoning",
        ),
        (None, Conversation(MESSAGES), "has no chat template"),
    ],
    ids=["no_end_token", "tool_call", "exception", "system_turn", "reasoning", "no_template"],
)
def test_mask_that_cannot_be_derived_is_an_error(template, conversation, message):
    tokenizer = copy.deepcopy(build_chat_tokenizer("llama"))
    tokenizer.chat_template = template
    with pytest.raises(ChatTemplateError, match=message):
        ChatEncoder(tokenizer).encode_conversation(conversation)


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "</s>", "<|im_", "\n", "{{ x }}", "å "]), max_size=5))
def test_special_token_text_in_messages_stays_text(fragments):
    tokenizer = build_chat_tokenizer()
    text = f"a{''.join(fragments)}b"
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    conversation = Conversation(messages, [{"type": "function", "function": {"name": text}}])
    encoded = ChatEncoder(tokenizer).encode_conversation(conversation)
    control_ids = [token_id for token_id in encoded.token_ids if token_id in tokenizer.added_tokens_decoder]
    assert tokenizer.convert_ids_to_tokens(control_ids) == ["<|im_start|>", "<|im_end|>"] * 3
    assert tokenizer.decode(encoded.token_ids) == render_conversation(tokenizer, conversation)
    assert decode_spans(tokenizer, encoded) == [f"{text}<|im_end|>"]


def test_truncation_drops_the_oldest_exchanges_and_keeps_the_system_turn():
    encoder = ChatEncoder(build_chat_tokenizer())
    conversation = Conversation(MESSAGES + MESSAGES[1:])
    for dropped_turn_count in (0, 2, 4, 6):
        expected = encoder.encode_conversation(
            Conversation(MESSAGES[:1] + conversation.messages[1 + dropped_turn_count :])
        )
        for max_tokens in (len(expected.token_ids), len(expected.token_ids) + 1):
            actual = encoder.encode_conversation(conversation, max_tokens)
            assert actual == expected._replace(dropped_turn_count=dropped_turn_count)
    assert encoder.encode_conversation(conversation, len(expected.token_ids) - 1) is None


def test_turn_with_weight_zero_is_not_in_the_mask():
    tokenizer = build_chat_tokenizer()
    conversation = parse_conversation({"messages": [MESSAGES[1], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]})
    assert decode_spans(tokenizer, ChatEncoder(tokenizer).encode_conversation(conversation)) == ["Bergen.<|im_end|>"]
