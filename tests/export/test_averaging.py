import shutil
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from norglm import api
from norglm.errors import UserError
from norglm.export.gguf_card import build_repository_card
from tests import support
from tests.dpo import support as dpo_support
from tests.export.llama_cpp import requires_llama_cpp, start_server
from tests.finetune import support as finetune_support
from tests.rlhf import support as rlhf_support

KEEP_CHECKPOINTS = ("checkpoint.every=1", "checkpoint.keep=9")


def load_weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def assert_is_mean(directory, *checkpoint_directories):
    checkpoints = list(map(load_weights, checkpoint_directories))
    assert any(not torch.equal(weight, checkpoints[1][name]) for name, weight in checkpoints[0].items())
    expected = {name: torch.stack([weights[name] for weights in checkpoints]).mean(0) for name in checkpoints[0]}
    torch.testing.assert_close(load_weights(directory), expected, rtol=0, atol=1e-6)


def assert_same_gguf_tensors(path, expected_path):
    actual, expected = (
        {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(file_path).tensors}
        for file_path in (path, expected_path)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_the_mean_of_pretraining_checkpoints(run_cli, corpus, tmp_path):
    run = tmp_path / "run"
    api.pretrain("norgpt-tiny", *support.build_small_overrides(corpus, run, "checkpoint.every=2", "checkpoint.keep=3"))
    directory = Path(run_cli("export", run, "--step", 6, "--step", 2, "--step", 4, "--step", 6).out.strip())
    assert directory.parent == run / "exports"
    assert_is_mean(directory, api.export(run, steps=[2]), api.export(run, steps=[4]), run / "model")
    assert "the mean of the weights of steps 2; 4; 6" in (directory / "README.md").read_text()
    path = api.export(run, tmp_path / "direct.gguf", steps=[2, 4, 6])
    converted_path = api.export(directory, tmp_path / "converted.gguf")
    assert_same_gguf_tensors(path, converted_path)
    assert b"the mean of the weights of steps 2; 4; 6" in build_repository_card(path)
    assert build_repository_card(path) == build_repository_card(converted_path)
    assert "no checkpoint of step 3" in run_cli("export", run, "--step", 2, "--step", 3, expected_status=2).err


def check_checkpoint_exports(run, output_directory, last_step, final_directory):
    """The last checkpoint exports as `final_directory`, and the mean of two as the mean of their merged weights."""
    first, last, mean = (
        api.export(run, output_directory / name, steps=steps)
        for name, steps in {"first": [1], "last": [last_step], "mean": [1, last_step]}.items()
    )
    assert_is_mean(mean, first, last)
    if final_directory:
        torch.testing.assert_close(load_weights(last), load_weights(final_directory), rtol=0, atol=0)
        for path in [*final_directory.glob("[!.]*.json"), *final_directory.glob("*.jinja")]:
            assert (last / path.name).read_text() == path.read_text(), path.name
    return mean


@pytest.mark.parametrize(("model_type", "method"), [("gpt2", "full"), ("llama", "qlora"), ("qwen3_moe", "lora")])
def test_the_mean_of_finetuning_checkpoints(get_base_model, tmp_path, model_type, method):
    base = tmp_path / "runs/base"
    shutil.copytree(get_base_model("qwen3" if model_type == "qwen3_moe" else model_type), base)
    if model_type == "qwen3_moe":
        sizes = {"vocab_size": 500, "num_key_value_heads": 2, "moe_intermediate_size": 16, "num_experts": 3}
        config = AutoConfig.for_model(model_type, num_experts_per_tok=2, **sizes, **finetune_support.MODEL_SIZES)
        AutoModelForCausalLM.from_config(config).save_pretrained(base)
    data = finetune_support.write_summarization_data(tmp_path)
    overrides = [f"method={method}", "lora.targets=all", "train.steps=3", "export_precision=fp32", *KEEP_CHECKPOINTS]
    api.finetune(
        *finetune_support.build_small_arguments("lora-summarization", base, data, tmp_path / "runs/run", *overrides)
    )
    # The run has not finished, its data is gone, and it was moved with its base.
    data.unlink()
    runs = (tmp_path / "runs").rename(tmp_path / "moved")
    final_directory = (runs / "run/model").rename(tmp_path / "final")
    check_checkpoint_exports(runs / "run", tmp_path, 3, final_directory)
    assert api.export(runs / "run") == runs / "run/exports/step-00000003"
    (runs / "base/model.safetensors").unlink()
    with pytest.raises(UserError, match="was changed, moved or deleted"):
        api.export(runs / "run")


@requires_llama_cpp
def test_a_chat_run_its_adapter_and_its_checkpoints_give_the_same_gguf(get_base_model, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": item["text"][:60]}, {"role": "assistant", "content": "Ja"}]}
        for item in finetune_support.NEWS_ITEMS
    ]
    data = finetune_support.write_rows(tmp_path / "chats.jsonl", rows)
    run = tmp_path / "run"
    overrides = ["method=lora", *KEEP_CHECKPOINTS]
    api.finetune(*finetune_support.build_small_arguments("chat", get_base_model("qwen3"), data, run, *overrides))
    check_checkpoint_exports(run, tmp_path, 4, run / "model")

    path = api.export(run, tmp_path / "model.gguf", precision="fp32")
    for other_path in (
        api.export(run / "adapter", tmp_path / "adapter.gguf", precision="fp32"),
        api.export(run, tmp_path / "step.gguf", steps=[4], precision="fp32"),
    ):
        assert_same_gguf_tensors(other_path, path)
        assert read_tokenizer_fields(other_path) == read_tokenizer_fields(path)
        assert b"tuned with norglm" in build_repository_card(other_path)
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    messages = rows[0]["messages"][:1]
    assert read_tokenizer_fields(path)["tokenizer.ggml.eot_token_id"] == tokenizer.convert_tokens_to_ids("<|im_end|>")
    with start_server(path) as server:
        prompt = server.send_request("/apply-template", messages=messages)["prompt"]
        assert (
            server.encode_text(prompt) == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        )


def read_tokenizer_fields(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if key.startswith("tokenizer")}


def test_the_mean_of_rl_and_reward_checkpoints(get_base_model, get_finetuned_model, tmp_path):
    run = tmp_path / "run"
    models = (get_finetuned_model("gpt2"), get_base_model("bert"))
    rlhf_support.run_default_chain(rlhf_support.build_small_overrides(*models, tmp_path, run, *KEEP_CHECKPOINTS))
    saved_task = (run / "rl/model").rename(tmp_path / "best").joinpath("task.json").read_text()  # As if unfinished.
    card = (check_checkpoint_exports(run, tmp_path / "policy", 3, None) / "README.md").read_text()
    assert (tmp_path / "policy/mean/task.json").read_text() == saved_task
    assert "Tuned by RLHF" in card and "steps 1; 3" in card and "in validation" not in card
    (run / "reward/export.json").unlink()  # As in release 0.1.0.
    check_checkpoint_exports(run / "reward", tmp_path / "reward", 3, run / "reward/model")


def test_the_mean_of_dpo_checkpoints(get_base_model, tmp_path):
    data = finetune_support.write_rows(tmp_path / "pairs.jsonl", dpo_support.TEXT_ROWS)
    overrides = [*dpo_support.SMALL_OVERRIDES, *KEEP_CHECKPOINTS, "task.format=chat"]
    api.dpo("dpo", *overrides, model=get_base_model("gpt2"), data=data, out=tmp_path / "run")
    check_checkpoint_exports(tmp_path / "run", tmp_path, 4, tmp_path / "run/model")
