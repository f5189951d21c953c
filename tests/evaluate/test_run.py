"""NLEBench with every type of local model, compared with unmodified transformers."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from norglm.finetune.stage import run_finetuning
from tests import support
from tests.evaluate.support import (
    ARTICLES,
    ROWS,
    build_small_arguments,
    evaluate_arguments,
    get_column,
    read_run_predictions,
)
from tests.finetune import support as finetune_support
from tests.finetune.support import NEWS_ITEMS, write_rows

MULTI_QA_SUBTASKS = ["summary", "answer", "cot_summary", "cot_answer"]


def generate_reference_answer(model_directory, prompt, **options):
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    inputs = tokenizer(prompt, return_tensors="pt")
    token_ids = model.generate(**inputs, max_new_tokens=12, **options)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(token_ids, skip_special_tokens=True).replace("\r", "\n").strip()


def finetune_small_model(recipe_name, model, data, output_directory, *overrides):
    """Run a small fine-tuning, and return its recipe."""
    arguments = finetune_support.build_small_arguments(recipe_name, model, data, output_directory, *overrides)
    recipe = finetune_support.load_finetune_recipe(arguments)
    run_finetuning(recipe)
    return recipe


@pytest.fixture
def evaluate_model(tmp_path):
    """A function that evaluates a model into `tmp_path / run_name`, and returns the results by task."""

    def evaluate_into_run(model, *overrides, run_name="run"):
        return evaluate_arguments(build_small_arguments(model, tmp_path, *overrides, run_name=run_name)).tasks

    return evaluate_into_run


@pytest.fixture
def get_evaluation_error(tmp_path, run_cli):
    """A function that returns the error message of an evaluation, which must not have created its run directory."""

    def get_error(model, *overrides):
        arguments = build_small_arguments(model, tmp_path, *overrides, run_name="rejected")
        error_output = run_cli("evaluate", *arguments, expected_status=2).err
        assert not (tmp_path / "rejected").exists()
        return error_output

    return get_error


def test_all_tasks_are_predicted_and_scored(get_base_model, tmp_path, run_cli, run_json):
    featurizer = get_base_model("bert")
    arguments = build_small_arguments(get_base_model("gpt2"), tmp_path, f"mauve.featurizer={featurizer}")
    output = run_cli("evaluate", *arguments).out
    run_directory = tmp_path / "run"
    tasks = json.loads((run_directory / "result.json").read_text())["tasks"]
    multi_qa_names = [f"{name}.{suffix}" for name in ("contain", "not_contain") for suffix in MULTI_QA_SUBTASKS]
    assert list(tasks) == [*ROWS, *multi_qa_names]
    assert [tasks[name]["n"] for name in ("summarization", "contain.answer", "not_contain.cot_summary")] == [40, 9, 2]
    truncation_flags = get_column(read_run_predictions(run_directory, "summarization"), "cut")
    assert tasks["summarization"]["cut"] == sum(truncation_flags) > 0
    assert f"mauve uses {featurizer} on 40 texts" in output

    summaries, answers, cot_summaries, cot_answers = (
        read_run_predictions(run_directory, f"contain.{suffix}") for suffix in MULTI_QA_SUBTASKS
    )
    assert cot_summaries[1]["input.dialogue"] == "\n".join(
        f"Spørsmål: {record['input.question']}\nSvar: {record['prediction']}" for record in answers[3:6]
    )
    assert get_column(cot_answers, "input.summary") == [summary for summary in get_column(summaries) for _ in range(3)]

    rescored = run_json("score", "text", run_directory / "predictions/contain.answer.jsonl")
    assert {name: rescored[name] for name in tasks["contain.answer"]["scores"]} == tasks["contain.answer"]["scores"]
    assert rescored["intervals"] == tasks["contain.answer"]["intervals"]
    rescored = run_json("score", "labels", run_directory / "predictions/boolq.jsonl")
    assert rescored["macro_f1"] == tasks["boolq"]["scores"]["macro_f1"]
    assert run_json("energy", run_directory)["kwh"] > 0


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gptj"])
def test_greedy_decoding_matches_transformers(get_base_model, evaluate_model, tmp_path, model_type):
    model = get_base_model(model_type)
    evaluate_model(model, "only=[summarization, culture, boolq]", "limit=3")
    for record in read_run_predictions(tmp_path / "run", "summarization"):
        expected = generate_reference_answer(model, f"Artikkel:\n{record['input.article']}\n\nSammendrag:")
        assert record["prediction"] == expected.partition("\n\n")[0].strip()
    record = read_run_predictions(tmp_path / "run", "culture")[0]
    prompt = f"Oppgave:\n{record['input.instruction']}\n\n\nSvar:"
    assert record["prediction"] == generate_reference_answer(model, prompt, no_repeat_ngram_size=2)


def test_the_perplexity_of_a_uniform_model_is_its_vocabulary_size(get_base_model, evaluate_model, tmp_path):
    model_directory = shutil.copytree(get_base_model("llama"), tmp_path / "uniform")
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    model.lm_head.weight.data.zero_()
    model.save_pretrained(model_directory)
    result = evaluate_model(model_directory, "only=summarization")["summarization"]
    records = read_run_predictions(tmp_path / "run", "summarization")
    token_count = sum(get_column(records, "tokens"))
    byte_count = sum(get_column(records, "bytes"))
    vocab_size = model.config.vocab_size
    assert result.scores["perplexity"] == pytest.approx(vocab_size)
    assert result.scores["bits_per_byte"] == pytest.approx(math.log2(vocab_size) * token_count / byte_count)
    assert byte_count == sum(len(row["summary"].encode()) for row in ARTICLES)
    # Greedy decoding selects token 0, which is EOS.
    assert (result.n, result.empty, result.scores["bleu"], result.scores["paper_rougeL"]) == (40, 40, 0, 0)


def test_tasks_accumulate_in_a_run_and_runs_are_compared(get_base_model, evaluate_model, tmp_path, run_cli, run_json):
    evaluate_model(get_base_model("gpt2"), "only=boolq", "limit=8")
    assert list(evaluate_model(get_base_model("gpt2"), "only=summarization", "limit=8")) == ["summarization", "boolq"]
    second = evaluate_model(get_base_model("llama"), "only=[boolq, summarization, qnli]", "limit=8", run_name="second")
    command = ["score", "compare", tmp_path / "run"]
    changes = run_json(*command, tmp_path / "second")
    assert list(changes) == ["boolq", "summarization"]
    assert changes["summarization"]["perplexity"]["after"] == second["summarization"].scores["perplexity"]
    assert "p = 1.000" in run_cli(*command, tmp_path / "run").out
    evaluate_model(get_base_model("llama"), "only=boolq", "limit=5", run_name="fewer")
    assert "cannot be paired" in run_cli(*command, tmp_path / "fewer", expected_status=2).err


def test_a_run_and_its_adapter_give_the_predictions_of_generate(
    get_base_model, evaluate_model, get_evaluation_error, tmp_path, run_cli
):
    base_model = get_base_model("gpt2")
    data = finetune_support.write_summarization_data(tmp_path)
    finetuned = tmp_path / "finetuned"
    finetune_small_model(
        "lora-summarization", base_model, data, finetuned, "task.prompt={article} TL;DR:", "train.steps=8"
    )
    task_adapter = ["only=summarization", f"tasks.summarization.adapter={finetuned}"]
    assert list(evaluate_model(finetuned, f"data={data}")) == ["summarization"]
    assert list(evaluate_model(finetuned / "adapter", f"data={data}", run_name="adapter")) == ["summarization"]
    assert list(evaluate_model(base_model, f"data={data}", *task_adapter, run_name="task")) == ["summarization"]
    assert list(json.loads((tmp_path / "task/run.json").read_text())["parents"]) == ["tasks.summarization.adapter"]

    expected = read_run_predictions(tmp_path / "run", "summarization")
    for run_name in ("adapter", "task"):
        actual = read_run_predictions(tmp_path / run_name, "summarization")
        assert get_column(actual) == get_column(expected)
        assert get_column(actual, "log_likelihood") == pytest.approx(get_column(expected, "log_likelihood"), rel=1e-4)
    for record in (expected[0], expected[-1]):  # The last input is truncated.
        output = run_cli("generate", finetuned, "--prompt", record["input.article"], "--max-tokens", 12).out
        assert output == record["prediction"] + "\n"

    assert f"was trained on {base_model}" in get_evaluation_error(get_base_model("llama"), *task_adapter)
    config_path = finetuned / "adapter/adapter_config.json"
    missing_base = {"base_model_name_or_path": str(tmp_path / "deleted")}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | missing_base))
    assert "is incompatible with" in get_evaluation_error(get_base_model("llama"), *task_adapter)
    assert "Set model= to the base model" in get_evaluation_error(finetuned / "adapter")


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_classifier_uses_its_head_on_its_own_task(get_base_model, evaluate_model, tmp_path, model_type):
    data = write_rows(tmp_path / "train.jsonl", ROWS["boolq"])
    recipe = finetune_small_model("lora-boolq", get_base_model(model_type), data, tmp_path / "finetuned")
    dataset = finetune_support.build_cpu_job(recipe).dataset
    model, _ = finetune_support.load_exported_models(recipe)
    expected = sorted(
        finetune_support.compute_reference_logits(model, example).softmax(0)[1].item()
        for example in (*dataset.train, *dataset.validation)
    )
    for export_name in ("model", "adapter"):
        results = evaluate_model(tmp_path / "finetuned" / export_name, run_name=export_name)
        assert [(name, result.method) for name, result in results.items()] == [("boolq", "head")]
        records = read_run_predictions(tmp_path / export_name, "boolq")
        assert sorted(record["probabilities"]["true"] for record in records) == pytest.approx(expected, abs=1e-5)


def test_a_model_without_a_head_is_scored_by_label_likelihoods(get_base_model, evaluate_model, tmp_path):
    evaluate_model(get_base_model("gpt2"), "only=mrpc")
    model = AutoModelForCausalLM.from_pretrained(get_base_model("gpt2"))
    tokenizer = AutoTokenizer.from_pretrained(get_base_model("gpt2"))
    record = read_run_predictions(tmp_path / "run", "mrpc")[0]
    prompt = (
        f"Setning 1: {record['input.text_a']}\nSetning 2: Nei.\n\nSpørsmål: Betyr de det samme?\nSvar ja eller nei:"
    )
    sequences = [tokenizer(prompt + word, return_tensors="pt").input_ids for word in (" nei", " ja")]
    log_likelihoods = [-model(token_ids, labels=token_ids).loss * (token_ids.shape[1] - 1) for token_ids in sequences]
    expected = torch.stack(log_likelihoods).softmax(0)
    assert list(record["probabilities"].values()) == pytest.approx(expected.tolist(), abs=1e-3)
    assert record["reference"] == "not_equivalent"


def test_a_finetuned_model_keeps_its_columns_and_uses_stop_strings_on_other_tasks(
    get_base_model, evaluate_model, tmp_path
):
    renamed_rows = [{"tekst": row["article"], "ingress": row["summary"], "summary": "nei"} for row in ARTICLES]
    data = write_rows(tmp_path / "a.jsonl", renamed_rows)
    columns = ["task.columns.article=tekst", "task.columns.summary=ingress"]
    finetune_small_model("lora-summarization", get_base_model("gpt2"), data, tmp_path / "finetuned", *columns)
    evaluate_model(tmp_path / "finetuned", f"data={data}", "limit=1")
    assert read_run_predictions(tmp_path / "run", "summarization")[0]["reference"] == ARTICLES[0]["summary"]
    evaluate_model(tmp_path / "finetuned/adapter", "only=conversation")
    assert json.loads((tmp_path / "run/predictions/conversation.json").read_text())["task"]["stop"] == ["\n"]


def test_a_custom_task_is_evaluated(get_base_model, evaluate_model, tmp_path):
    labelled_rows = [{"Tekst": row["summary"], "label": "ab"[index % 2]} for index, row in enumerate(ARTICLES)]
    data = write_rows(tmp_path / "custom.jsonl", [*labelled_rows, {"label": "a"}])
    overrides = [f"tasks.custom.data={data}", "tasks.custom.prompt={tekst}", "tasks.custom.label=label", "only=custom"]
    result = evaluate_model(get_base_model("gpt2"), *overrides)["custom"]
    assert (result.n, result.left_out, result.method) == (40, {"empty_tekst": 1}, "label likelihoods")
    finetune_small_model("sentiment", get_base_model("gpt2"), data, tmp_path / "finetuned", "task.columns.text=tekst")
    assert evaluate_model(tmp_path / "finetuned", f"data={data}", run_name="head")["own"].method == "head"


def test_entailment_covers_all_of_a_long_article(
    get_base_model, evaluate_model, tmp_path, run_cli, run_json, monkeypatch
):
    nli_run = tmp_path / "nli"
    finetune_small_model(
        "entailment", get_base_model("bert"), finetune_support.write_entailment_data(tmp_path), nli_run
    )
    result = evaluate_model(get_base_model("gpt2"), "only=summarization", f"entailment.model={nli_run}")[
        "summarization"
    ]
    classify_text = pipeline("text-classification", nli_run / "model")
    for record in read_run_predictions(tmp_path / "run", "summarization"):
        (expected,) = classify_text(f"{record['input.article']} [SEP] {record['prediction']}", truncation=True)
        assert record["paper_entailment"] == 100 * (expected["label"] == "entailment")
    assert result.entailment_model == str(nli_run)

    tokenizer = AutoTokenizer.from_pretrained(nli_run / "model")

    def classify_by_substring(model, prompts):
        probabilities = []
        for prompt in prompts:
            segments = [segment.strip() for segment in tokenizer.decode(prompt.token_ids).split("[SEP]")]
            probabilities.append([0.5, float(len(segments) > 2 and segments[1] in segments[0])])
        return torch.tensor(probabilities)

    monkeypatch.setattr("norglm.inference.classifier.compute_probabilities", classify_by_substring)
    article = " ".join(item["summary"] for item in NEWS_ITEMS) + " Til slutt kom Kari."
    outputs = [f"{ARTICLES[17]['summary']} Til slutt kom Kari.", "Til slutt kom Kari. Ola kom ikke.", ""]
    path = write_rows(
        tmp_path / "a.jsonl", [{"article": article, "prediction": text, "reference": "a"} for text in outputs]
    )
    scores = run_json("score", "text", path, "--entailment", nli_run)
    assert (scores["entailment"], scores["paper_entailment"]) == (50, 0)
    error_output = run_cli("score", "text", path, "--entailment", get_base_model("bert"), expected_status=2).err
    assert "is not a classifier" in error_output


def test_mauve_separates_similar_from_dissimilar_texts(get_base_model, tmp_path, run_json):
    records = [
        {
            "reference": NEWS_ITEMS[index % 40]["summary"],
            "similar": NEWS_ITEMS[index % 39]["summary"],
            "dissimilar": "ja " * (index % 7),
        }
        for index in range(120)
    ]
    command = ["score", "text", write_rows(tmp_path / "a.jsonl", records), "--mauve", get_base_model("bert")]
    assert run_json(*command, "--prediction", "similar")["mauve"] > 95
    dissimilar_scores = run_json(*command, "--prediction", "dissimilar")
    assert dissimilar_scores["mauve"] < 5
    assert dissimilar_scores["mauve_details"]["seeds"] == 3


@pytest.mark.slow
def test_a_local_evaluation_sends_no_request_to_the_hub(get_base_model, tmp_path):
    overrides = ["only=summarization", "limit=20", f"mauve.featurizer={get_base_model('bert')}"]
    arguments = build_small_arguments(get_base_model("gpt2"), tmp_path, *overrides)
    assert support.record_hub_requests("evaluate", *arguments) == []


@pytest.mark.parametrize(
    ("model_type", "override", "message"),
    [
        ("bert", "only=boolq", "with no classification head. Use a causal model"),
        ("gpt2", "tasks.mrpc.data=NorGLM/NO-MRPC", "Set tasks.mrpc.data= to"),
        ("gpt2", "mauve.featurizer=nobody/nothing", "set mauve.featurizer=null"),
        ("gpt2", "entailment.model=/nowhere", "Set entailment.model= to"),
        ("gpt2", "tasks.qnli.adapter=/nowhere", "Set tasks.qnli.adapter= to"),
        ("gpt2", "tasks.qnli.columns.premise=a", "set tasks.qnli.columns.premise=COLUMN"),
        ("gpt2", "tasks.qnli.labels=[a, b]", "as in tasks.qnli.labels="),
        ("gpt2", "tasks.contain.max_tokens=9999", "tasks.contain.max_tokens is 9,999"),
        ("gpt2", "tasks.mrpc.label_words=[a]", "tasks.mrpc.label_words should have a word for each"),
        ("gpt2", "tasks.mrpc.label_words=['{}', b]", "tasks.mrpc.label_words: braces must"),
        ("gpt2", "tasks.contain.columns.question_answer=summary", "line 2: question_answer should be a list of pairs"),
        ("gpt2", "only=summary", "should be one of conversation, summarization"),
        ("gpt2", "multi_qa.answer=Svar:", "answer should have {article} and {question}"),
    ],
)
def test_an_invalid_setting_is_rejected_in_preflight(
    get_base_model, get_evaluation_error, model_type, override, message
):
    assert message in get_evaluation_error(get_base_model(model_type), override)


def test_data_alone_selects_the_task_and_its_test_split(get_base_model, evaluate_model, get_evaluation_error, tmp_path):
    model = get_base_model("gpt2")
    directory = tmp_path / "data"
    directory.mkdir()
    write_rows(directory / "train.jsonl", ARTICLES[:30])
    write_rows(directory / "test.jsonl", ARTICLES[30:])
    assert evaluate_model(model, f"data={directory}")["summarization"].n == 10
    assert len(evaluate_model(model, f"data={tmp_path}/contain.csv", run_name="qa")) == 4
    (directory / "test.jsonl").unlink()
    assert "has only training data" in get_evaluation_error(model, f"data={directory}")

    alpaca_path = write_rows(directory / "norwegian_alpaca.json", ROWS["instruction"])
    result = evaluate_model(model, f"data={alpaca_path}", run_name="alpaca")["instruction"]
    assert (result.n, result.data) == (1, "the last 20% of norwegian_alpaca.json")
    unrelated_path = write_rows(tmp_path / "unrelated.jsonl", [{"a": "b"}])
    assert "no task has these columns" in get_evaluation_error(model, f"data={unrelated_path}")
