"""`finetune chat`, `dpo`, `chat` and `export` in sequence on real data, down to a reply from llama.cpp."""

import gzip
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from norglm import api
from norglm.inference.generation import load_optimized_model
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.conversations import Conversation
from tests import support
from tests.export.llama_cpp import assert_same_continuation, requires_llama_cpp, start_server
from tests.finetune.support import write_rows

pytestmark = [pytest.mark.full, requires_llama_cpp]

TEST_COUNT = 50
MAX_REPLY_TOKENS = 256
PROMPT = "Hva er hovedstaden i Norge?"


def read_test_rows(name):
    path = support.TEST_DATA / "tasks" / f"{name}.jsonl.gz"
    if not path.exists():
        pytest.skip(f"no test data in {support.TEST_DATA}; set NORGLM_TEST_DATA")
    with gzip.open(path) as lines:
        return list(map(json.loads, lines))


@pytest.fixture
def pairs():
    """A synthetic preference on real text: one translation system's version of a reply over another's."""
    return read_test_rows("preferences-translation")


def read_short_exchanges(max_characters, pairs):
    """Return each conversation's first exchange, if it is short enough and its prompt is not in `pairs`."""
    excluded_prompts = {pair["prompt"][0]["content"] for pair in pairs}
    conversations = [row["messages"] for row in read_test_rows("chat-no-robots")]
    exchanges = [[turn for turn in messages if turn["role"] != "system"][:2] for messages in conversations]
    return [
        turns
        for turns in exchanges
        if [turn["role"] for turn in turns] == ["user", "assistant"]
        and turns[0]["content"] not in excluded_prompts
        and sum(len(turn["content"]) for turn in turns) <= max_characters
    ]


def run_norglm(*arguments):
    command = support.build_command(*arguments)
    return support.run_command(command, timeout=4 * 3600, env=support.ONLINE_ENVIRONMENT).stdout


def run_stage(command, model, rows, output_directory, overrides):
    data = write_rows(output_directory.with_suffix(".jsonl"), rows)
    run_norglm(*command, f"model={model}", f"data={data}", f"out={output_directory}", *overrides)
    return json.loads((output_directory / "result.json").read_text())


def count_ended_replies(model_directory, exchanges):
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    encoder = ChatEncoder(tokenizer)
    requests = [
        GenerationRequest(encoder.encode_prompt(Conversation(turns[:1])).token_ids, MAX_REPLY_TOKENS, [index])
        for index, turns in enumerate(exchanges)
    ]
    # The sampling settings are the defaults of `norglm chat`.
    sampler = Sampler(1, 0.7, [tokenizer.eos_token_id, *encoder.end_of_turn_ids], max_cache_tokens=2**15, top_p=0.9)
    replies = sampler.generate_completions(load_optimized_model(str(model_directory)), requests)
    return sum(tokenizer.convert_ids_to_tokens(reply[-1]) == "<|im_end|>" for (reply,) in replies)


def check_replies(run_directory):
    reply = run_norglm("chat", run_directory, "--prompt", PROMPT, "--temperature", 0, "--max-tokens", 16)
    print("Reply:", reply)
    gguf_path = run_directory.with_suffix(".gguf")
    run_norglm("export", run_directory, "--format", "gguf", "--out", gguf_path)
    tokenizer = AutoTokenizer.from_pretrained(run_directory / "model")
    model = AutoModelForCausalLM.from_pretrained(run_directory / "model", dtype=torch.float32)
    messages = [{"role": "user", "content": PROMPT}]
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    # Few tokens, since `norglm chat` runs a bf16 model in bf16, where later ties are decided differently.
    expected_ids = model.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=4)[0, len(prompt_ids) :]
    assert reply.startswith(tokenizer.decode(expected_ids, skip_special_tokens=True).strip())
    with start_server(gguf_path) as server:
        assert server.encode_text(server.send_request("/apply-template", messages=messages)["prompt"]) == prompt_ids
        assert_same_continuation(server, model, prompt_ids, 0.05)  # The file's 16-bit weights may decide a tie.


def check_chain(model, exchanges, pairs, directory, chat_overrides, dpo_overrides):
    chats = [{"messages": turns} for turns in exchanges[TEST_COUNT:]]
    chat = run_stage(["finetune", "chat"], model, chats, directory / "chat", chat_overrides)
    ended_count = count_ended_replies(directory / "chat" / "model", exchanges[:TEST_COUNT])
    print(f"Loss {chat['val_loss_before']:.3f} to {chat['val_loss']:.3f}. {ended_count} of {TEST_COUNT} replies ended.")
    dpo = run_stage(["dpo"], directory / "chat", pairs, directory / "dpo", dpo_overrides)
    print({key: value for key, value in dpo.items() if "accuracy" in key or key == "held_out_prompts"})
    check_replies(directory / "dpo")

    assert chat["val_loss"] < chat["val_loss_before"] - 0.1
    assert ended_count >= 0.9 * TEST_COUNT
    assert dpo["preference_accuracy"] > 70
    assert dpo["preference_accuracy_interval"][0] > dpo["longer_accuracy"]


def test_own_pretrained_model(reviews, pairs, tmp_path):
    api.prepare(input=reviews.replace("*", "train-00"), out=tmp_path / "corpus", tokenizer={"vocab_size": 2048})
    overrides = ["train.steps=120", "train.batch_size=4"]
    api.pretrain("norqwen-tiny", *overrides, data=tmp_path / "corpus", out=tmp_path / "pretrain")
    chat_overrides = ["train.steps=80", "optimizer.lr=3e-3", "validation.share=0.1", "validation.every=1000"]
    dpo_overrides = ["method=full", "optimizer.lr=3e-4", "validation.every=1000"]
    exchanges = read_short_exchanges(400, pairs)
    check_chain(tmp_path / "pretrain", exchanges, pairs, tmp_path, chat_overrides, dpo_overrides)


def test_smollm2(pairs, tmp_path):
    model = support.require_hub_model("HuggingFaceTB/SmolLM2-135M")
    exchanges = read_short_exchanges(250, pairs)
    # Short pairs save time, and the preference does not depend on the prompt.
    short_pairs = [
        pair | {"prompt": [pair["prompt"][0] | {"content": pair["prompt"][0]["content"][:40]}]}
        for pair in pairs
        if all(len(pair[side][0]["content"]) <= 400 for side in ("chosen", "rejected"))
    ]
    chat_overrides = ["train.steps=50", "train.batch_size=4", "optimizer.lr=1e-3", "validation.examples=20"]
    chat_overrides += ["validation.share=0.1", "validation.every=1000"]
    dpo_overrides = ["train.batch_size=8", "optimizer.lr=3e-4", "validation.share=0.15", "validation.every=50"]
    check_chain(model, exchanges, short_pairs, tmp_path, chat_overrides, dpo_overrides)
