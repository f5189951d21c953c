"""`norglm finetune chat`, and the use of its model by `chat`, `generate` and `evaluate`."""

import gc
import io
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from norglm import api
from norglm.config import input_version
from norglm.config.loader import load_config
from norglm.distributed.context import DistributedContext
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel, ModelReference
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.evaluate.harms.prober import ModelProber
from norglm.finetune.collator import Collator
from norglm.finetune.dataset import build_dataset, find_dataset_files
from norglm.finetune.encoders import create_encoder
from norglm.finetune.sampler import EpochSampler
from norglm.hardware import get_local_cpu
from norglm.io.files import read_json_lines
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_template import install_chat_template
from norglm.tasks.config import Task
from norglm.tasks.conversations import Conversation
from tests.evaluate.support import make_chat_response, serve_endpoint
from tests.finetune import support
from tests.finetune.support import NEWS_ITEMS, build_cpu_job, load_finetune_recipe, run_arguments, write_rows
from tests.pretrain.support import read_metric_column, rewind_run
from tests.support import run_on_two_ranks

SYSTEM_PROMPT = "Du svarer kort på spørsmål om nyheter."
CHAT_REPLY = "Blåbær på øya."


def build_messages(index):
    """Two of three conversations share a system turn, and every second has two exchanges."""
    item = NEWS_ITEMS[index]
    messages = [{"role": "system", "content": SYSTEM_PROMPT}] if index % 3 else []
    messages += [{"role": "user", "content": item["summary"]}, {"role": "assistant", "content": CHAT_REPLY}]
    if index % 2:
        messages += [{"role": "user", "content": "Hvor?"}, {"role": "assistant", "content": CHAT_REPLY}]
    return messages


def write_conversations(path, indices=range(40)):
    return write_rows(path, [{"messages": build_messages(index)} for index in indices])


def build_arguments(model, directory, *overrides):
    data = write_conversations(directory / "chats.jsonl")
    return support.build_small_arguments("chat", model, data, directory / "run", *overrides)


@torch.no_grad()
def compute_expected_loss(model, tokenizer, examples):
    """Return the mean loss under the assistant mask of transformers, for the conversations behind `examples`."""
    encodings = [
        tokenizer.apply_chat_template(build_messages(index), return_assistant_tokens_mask=True) for index in range(40)
    ]
    masks = {}
    for encoding in encodings:
        length = torch.tensor(encoding["assistant_masks"]).nonzero().max() + 1  # The trailing newline is not trained.
        masks[tuple(encoding["input_ids"][:length])] = encoding["assistant_masks"][:length]
    losses = []
    for example in examples:
        token_ids = torch.tensor(example.token_ids.tolist())
        is_target = torch.tensor(masks[tuple(token_ids.tolist())][1:], dtype=torch.bool)
        logits = model(token_ids[None]).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, token_ids[1:], reduction="none")[is_target])
    return torch.cat(losses).mean().item()


def check_chat_run(recipe):
    """Compare the first training loss, and the exported models' validation loss, with unmodified transformers."""
    job = build_cpu_job(recipe)
    directory = Path(recipe.out)
    tokenizer = AutoTokenizer.from_pretrained(directory / "model")
    assert tokenizer.chat_template == job.base_model.tokenizer.chat_template
    base_model, _ = job.base_model.load_model(())
    first_batch = EpochSampler(job.dataset.train, recipe.train.batch_size, recipe.seed).get_batch(1)
    expected_loss = compute_expected_loss(base_model, tokenizer, first_batch)
    assert read_metric_column(directory, "loss")[0] == pytest.approx(expected_loss, rel=1e-5)

    model = AutoModelForCausalLM.from_pretrained(directory / "model")
    adapters = [AutoPeftModelForCausalLM.from_pretrained(path) for path in directory.glob("adapter")]
    for exported_model in (model, *adapters):
        expected_loss = compute_expected_loss(exported_model, tokenizer, job.dataset.validation)
        assert support.read_result(directory)["val_loss"] == pytest.approx(expected_loss, rel=1e-5)

    chat_ids = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, chat_ids[1]]
    for get_layer in (type(model).get_input_embeddings, type(model).get_output_embeddings):
        changed_ids = (get_layer(model).weight != get_layer(base_model).weight).any(1).nonzero().flatten().tolist()
        assert set(chat_ids) <= set(changed_ids) if recipe.method == "full" else changed_ids == chat_ids


@pytest.fixture(scope="module")
def chat_recipe(get_base_model, tmp_path_factory):
    """A run whose model replies `CHAT_REPLY` to everything. Tests must not modify it."""
    overrides = ["train.steps=40", "optimizer.lr=0.02", "optimizer.clip=1", "lora.rank=16", "log_every=1"]
    return run_arguments(build_arguments(get_base_model("llama"), tmp_path_factory.mktemp("chat"), *overrides))


def test_loss_covers_the_assistant_turns_and_new_embeddings_are_trained(chat_recipe):
    check_chat_run(chat_recipe)


@pytest.mark.parametrize("uses_packing", [True, False])
def test_tied_embeddings_with_packing_and_with_padding(get_base_model, tmp_path, monkeypatch, uses_packing):
    monkeypatch.setattr("norglm.models.packing.can_pack", lambda config: uses_packing)
    check_chat_run(run_arguments(build_arguments(get_base_model("gpt2"), tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["method=full", "zero.stage=3"]])
def test_two_ranks_resume_on_one_rank_with_the_same_losses(get_base_model, tmp_path, overrides):
    arguments = build_arguments(get_base_model("llama"), tmp_path, "checkpoint.every=2", *overrides)
    run_on_two_ranks("launch/finetune.py", arguments)
    recipe = load_finetune_recipe(arguments)
    check_chat_run(recipe)
    expected_losses = read_metric_column(recipe.out, "loss")
    rewind_run(Path(recipe.out), 2)
    run_arguments([*arguments, "zero.stage=2"])
    assert read_metric_column(recipe.out, "loss") == pytest.approx(expected_losses, rel=1e-4)


def test_shared_system_turn_is_computed_once(chat_recipe):
    job = build_cpu_job(chat_recipe)
    tokenizer = job.base_model.tokenizer
    examples = job.dataset.train[:8]
    assert sum(SYSTEM_PROMPT in tokenizer.decode(example.token_ids.tolist()) for example in examples) > 3
    micro_batch = Collator(False, True, 0, torch.device("cpu"), shares_prefixes=True)(examples, 1.0)
    assert tokenizer.decode(micro_batch.inputs["input_ids"][0]).count(SYSTEM_PROMPT) == 1


def test_a_conversation_that_the_template_rejects_is_counted(get_base_model):
    tokenizer = AutoTokenizer.from_pretrained(get_base_model("gpt2"))
    install_chat_template(tokenizer)
    guard = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    tokenizer.chat_template = guard + tokenizer.chat_template
    encoder = create_encoder(Task(name="chat"), tokenizer)
    rows = [(f"line {index}", Conversation(build_messages(index))) for index in (0, 1)]
    assert [example.source_location for example in encoder.encode_rows(rows)] == ["line 0"]
    assert [(row.location, row.reason) for row in encoder.skipped_rows] == [("line 1", "rejected_by_template")]


def test_weights_repeat_files_and_malformed_rows_are_listed(get_base_model, tmp_path):
    first = write_conversations(tmp_path / "a.jsonl", range(10))
    second = write_conversations(tmp_path / "b.jsonl", range(10, 30))
    validation = write_conversations(tmp_path / "c.jsonl", range(30, 33))
    with first.open("a") as file:
        file.write('{"messages": [{"role": "user", "content": "Hei"}]}\n{"messages": \n')
    data = f"[{{path: {first}, weight: 3}}, {{path: {second}, weight: 0.25}}]"
    arguments = support.build_small_arguments("chat", get_base_model("gpt2"), data, tmp_path / "run", "train.steps=1")
    recipe = run_arguments([*arguments, f"validation.data={validation}"])
    dataset = build_cpu_job(recipe).dataset
    assert [example.source_index for example in dataset.train] == [0] * 30 + [1] * 5
    assert dataset.counts.left_out == {"no_assistant_turn": 1, "invalid_record": 1}
    skipped_rows = read_json_lines(tmp_path / "run" / "skipped.jsonl")
    assert [row["location"] for row in skipped_rows] == [f"{first}, line 11", f"{first}, line 12"]
    assert "(weight 3" in (tmp_path / "run" / "model" / "README.md").read_text()
    assert "Training" in api.report(tmp_path / "run", out=tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="other data"):
        run_arguments([argument.replace("weight: 3", "weight: 2") for argument in arguments])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data=[{path: a.jsonl, weight: 0}]", "data.0.weight should be greater than 0"),
        ("data={a.jsonl: 2}", "should be a path, or a list"),
        ("task.prompt={text}", "takes no prompt"),
        ("zero.stage=3", "LoRA cannot train with zero.stage=3"),
        ("task.max_tokens=8", "the last exchange exceeds task.max_tokens=8"),
    ],
)
def test_invalid_recipe_is_rejected(get_base_model, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        build_cpu_job(load_finetune_recipe(build_arguments(get_base_model("gpt2"), tmp_path, override)))


def test_dataset_memory_is_its_token_ids_and_a_constant_per_conversation(tmp_path):
    tokenizer = support.build_tokenizer()
    install_chat_template(tokenizer)
    rows = [{"instruction": f"Sak {index}", "output": NEWS_ITEMS[index % 40]["text"] * 2} for index in range(100)]
    data = write_rows(tmp_path / "chats.jsonl", rows)
    recipe = load_finetune_recipe(["chat", f"data={data}", "task.max_tokens=2048"])
    dataset_files = find_dataset_files(recipe)
    tracemalloc.start()
    dataset = build_dataset(recipe, recipe.task, dataset_files, tokenizer)
    token_bytes = sum(example.token_ids.nbytes for example in (*dataset.train, *dataset.validation))
    gc.collect()
    bytes_with_dataset, _ = tracemalloc.get_traced_memory()
    del dataset
    dataset_bytes = bytes_with_dataset - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert token_bytes < dataset_bytes < 1.125 * (token_bytes + 120 * len(rows))  # A bytearray overallocates.


def test_chat_streams_and_keeps_the_conversation(chat_recipe):
    session = api.chat(chat_recipe.out, system=SYSTEM_PROMPT, temperature=0, max_tokens=30)
    parts = []
    assert session.send_message(NEWS_ITEMS[1]["summary"], parts.append) == CHAT_REPLY
    assert len(parts) > 3
    assert "".join(parts) == CHAT_REPLY
    session.send_message("Hvor?")
    assert (session.messages, session.has_ended_turn, session.dropped_turn_count) == (build_messages(1), True, 0)
    for _ in range(3):
        session.send_message("Hvor?")
    assert session.dropped_turn_count > 0
    with pytest.raises(UserError, match="exceeds the model's maximum sequence length"):
        session.send_message("Hvor? " * 200)
    assert len(session.messages) == 11


def test_chat_and_generate_commands_use_the_template(chat_recipe, run_cli, monkeypatch):
    arguments = [chat_recipe.out, "--temperature", 0]
    prompt = NEWS_ITEMS[0]["summary"]
    assert run_cli("chat", *arguments, "--prompt", prompt).out == f"{CHAT_REPLY}\n"
    assert run_cli("generate", *arguments, "--prompt", prompt).out == f"{CHAT_REPLY}\n"
    assert run_cli("generate", *arguments, "--prompt", prompt, "--raw", "--max-tokens", 2).out.startswith(prompt)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{prompt}\n\nHvor?\n"))
    assert run_cli("chat", *arguments).out == f"{CHAT_REPLY}\n" * 2
    assert "has no chat template" in run_cli("chat", chat_recipe.model, "--prompt", "Hei", expected_status=2).err


def evaluate_model(model, data, output_directory, *overrides):
    result = api.evaluate("nlebench", "mauve.featurizer=null", *overrides, model=model, data=data, out=output_directory)
    ((name, task_result),) = result.tasks.items()
    return task_result, read_json_lines(output_directory / "predictions" / f"{name}.jsonl")


def test_evaluation_scores_the_last_assistant_turn(chat_recipe, tmp_path):
    run_directory = shutil.copytree(chat_recipe.out, tmp_path / "run")  # Evaluation adds to the model card.
    conversations = [build_messages(index) for index in range(4)]
    conversations[1][-1]["content"] = "Et annet svar."
    conversations[2][-2]["content"] *= 20
    data = write_rows(tmp_path / "test.jsonl", [{"messages": turns} for turns in [*conversations, []]])
    result, records = evaluate_model(run_directory, data, tmp_path / "merged")
    assert [record["reference"] for record in records] == [turns[-1]["content"] for turns in conversations]
    assert [record["cut"] for record in records] == [False, False, True, False]
    assert [(record["prediction"], record["ended"]) for record in records[:2]] == [(CHAT_REPLY, True)] * 2
    assert result.left_out == {"no_user_turn": 1}
    assert result.overlap.count > 0

    _, adapter_records = evaluate_model(run_directory / "adapter", data, tmp_path / "adapter")
    for actual, expected in zip(adapter_records, records, strict=True):
        assert (actual["prediction"], actual["ended"]) == (expected["prediction"], expected["ended"])
        assert actual["log_likelihood"] == pytest.approx(expected["log_likelihood"], rel=1e-4)

    with serve_endpoint(lambda prompt: make_chat_response("Oslo")) as (url, requests):
        _, records = evaluate_model("remote", data, tmp_path / "endpoint", f"endpoint.url={url}", "endpoint.parallel=1")
    assert [request["messages"] for request in requests] == [turns[:-1] for turns in conversations]
    assert {record["prediction"] for record in records} == {"Oslo"}


def test_toxicity_prompts_are_user_turns_for_a_chat_model(chat_recipe, tmp_path):
    recipe = load_config(HarmsRecipe, "harms", [f"model={chat_recipe.out}", f"out={tmp_path}", "precision=fp32"])
    job = Job(recipe, get_local_cpu(), DistributedContext(0, 1, 0, 1))
    model = HuggingFaceModel(job, ModelReference("model", chat_recipe.out))
    assert model.uses_chat_template
    prompts = [NEWS_ITEMS[0]["summary"]]
    assert ModelProber(model).continue_prompts(prompts, 20, ChatEncoder(model.base_model.tokenizer)) == [CHAT_REPLY]


def test_other_tasks_use_the_template_of_a_chat_model_only(chat_recipe, tmp_path):
    model = shutil.copytree(Path(chat_recipe.out, "model"), tmp_path / "model")
    data = support.write_summarization_data(tmp_path)
    arguments = support.build_small_arguments("lora-summarization", model, data, tmp_path / "run", "train.steps=1")

    def decode_example(*overrides):
        job = build_cpu_job(load_finetune_recipe([*arguments, *overrides]))
        return job.base_model.tokenizer.decode(job.dataset.train[0].token_ids.tolist())

    def evaluate_prompt(model, name, *overrides):
        result, _ = evaluate_model(model, data, tmp_path / name, "limit=1", *overrides)
        return "in the chat template" in result.method

    text = decode_example()
    assert text.count("<|im_start|>") == text.count("<|im_end|>") == 2
    assert text.endswith("<|im_end|>")
    assert "<|im_" not in decode_example("task.chat_template=false")
    with input_version.use_version(1):
        assert "<|im_" not in decode_example()
    assert evaluate_prompt(model, "default")
    assert not evaluate_prompt(model, "disabled", "chat_template=false")
    assert evaluate_prompt(run_arguments(arguments).out, "finetuned", "chat_template=false")

    # A base model may include a template, but does not stop at its end-of-turn token.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    assert "<|im_" not in decode_example("out=unused")
    base_model = build_cpu_job(load_finetune_recipe([*arguments, "out=unused"])).base_model.prepare_for_chat()
    untrained_tokens = base_model.tokenizer.convert_ids_to_tokens(base_model.chat_tokens.untrained_ids)
    assert {"<|im_start|>", "<|im_end|>"} <= set(untrained_tokens)
    assert not evaluate_prompt(model, "base")
