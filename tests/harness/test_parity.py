"""norglm's requests, responses and metrics equal those of the harness with its `hf` backend, in fp32."""

import functools
import json
import shutil

import pytest
from transformers import AutoTokenizer

from norglm.harness.backend import HarnessBackend, render_chat
from norglm.harness.catalog import TaskCatalog
from norglm.harness.config import TaskSelectionConfig
from norglm.harness.task import LoadedTask, PromptOptions
from tests.harness.support import NOREVAL_DIRECTORY, run_hf_backend, write_noreval_datasets
from tests.models.support import load_model_pair
from tests.support import require_hub_model

needs_noreval = pytest.mark.skipif(not NOREVAL_DIRECTORY.is_dir(), reason="no clone of NorEval; set NORGLM_NOREVAL")


def check_parity(model_directory, tasks_directory, names, num_fewshot, limit, uses_chat_template=False):
    """Compare every request, response and metric, with greedy decoding. Return norglm's records by variant."""
    catalog = TaskCatalog(TaskSelectionConfig(tasks_path=str(tasks_directory), only=names))
    variants = catalog.select_variants()
    expected = run_hf_backend(
        model_directory,
        catalog.definitions.directory,
        [variant.name for variant in variants],
        num_fewshot=num_fewshot,
        limit=limit,
        apply_chat_template=uses_chat_template,
        gen_kwargs={"do_sample": False, "temperature": 0.0},
    )
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    backend = HarnessBackend(load_model_pair(model_directory)[0].float().eval(), tokenizer)
    apply_chat_template = functools.partial(render_chat, tokenizer) if uses_chat_template else None
    records_by_variant = {}
    for variant in variants:
        task = LoadedTask(variant)
        examples = task.build_examples(PromptOptions(num_fewshot, limit, apply_chat_template=apply_chat_template))
        for example in examples:
            if example[0].request_type == "generate_until":
                example[0].args[1]["do_sample"] = False
        records = json.loads(json.dumps(task.score_examples(examples, backend.answer_requests)))
        for example, record, sample in zip(examples, records, expected["samples"][variant.name], strict=True):
            assert [request.args[0] for request in example] == [arguments[0] for arguments in sample["arguments"]]
            for responses, expected_responses in zip(record["responses"], sample["resps"], strict=True):
                assert responses == [
                    response if isinstance(response, str) else pytest.approx(response, abs=1e-3, rel=0)
                    for response in json.loads(json.dumps(expected_responses))
                ]
        expected_scores = {
            key.partition(",")[0]: value
            for key, value in expected["results"][variant.name].items()
            if "," in key and "_stderr" not in key
        }
        assert task.aggregate_records(records) == pytest.approx(expected_scores, rel=1e-3, abs=1e-4)
        records_by_variant[variant.name] = records
    return records_by_variant


@pytest.mark.parametrize(("model_type", "num_fewshot"), [("gpt2", 0), ("llama", 2)])
def test_every_request_type_matches(harness_inputs, get_base_model, monkeypatch, model_type, num_fewshot):
    monkeypatch.chdir(harness_inputs / "data")
    names = ["sentiment", "completion_nno_p0", "pairs_sme_long", "greedy", "next_word", "perplexity"]
    records = check_parity(get_base_model(model_type), harness_inputs / "tasks", names, num_fewshot, limit=4)
    assert any(record["responses"][0][0] for record in records["greedy"])
    if num_fewshot:  # Three news items exceed the model's context.
        assert all(record["truncated"] for record in records["greedy"] + records["next_word"])
    assert not any(record["truncated"] for record in records["sentiment_nob_cf_p0"])


def test_prompts_in_a_chat_template_match(harness_inputs, get_base_model, monkeypatch, tmp_path):
    monkeypatch.chdir(harness_inputs / "data")
    shutil.copytree(get_base_model("llama"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model", bos_token="<s>")
    tokenizer.chat_template = "<s>{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}svar:"
    tokenizer.save_pretrained(tmp_path / "model")
    names = ["sentiment_nob_cf_p0", "completion_nno_p0"]
    check_parity(tmp_path / "model", harness_inputs / "tasks", names, 1, limit=3, uses_chat_template=True)


@needs_noreval
@pytest.mark.slow
def test_norevals_definitions_match(harness_inputs, get_base_model, monkeypatch, tmp_path):
    monkeypatch.chdir(write_noreval_datasets(tmp_path, question_count=2, sentence_count=4, idiom_count=8))
    names = ["norec_sentence_nob_cf_p0", "norquad_nob_p1", "noridiom_nob_p0"]
    records = check_parity(get_base_model("llama"), NOREVAL_DIRECTORY, names, num_fewshot=5, limit=4)
    assert len(records["norquad_nob_p1"][0]["responses"][0]) == 22


@needs_noreval
@pytest.mark.full
def test_a_hub_model_matches_on_norevals_definitions(harness_inputs, monkeypatch, tmp_path):
    monkeypatch.chdir(write_noreval_datasets(tmp_path, question_count=1, sentence_count=3, idiom_count=6))
    from huggingface_hub import snapshot_download

    model_id = require_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model_directory = snapshot_download(model_id, local_files_only=True, allow_patterns=["model.safetensors"])
    names = ["norec_sentence_nob_cf_p0", "noridiom_nob_p0"]
    check_parity(model_directory, NOREVAL_DIRECTORY, names, num_fewshot=1, limit=2, uses_chat_template=True)
