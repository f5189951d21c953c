import json
import shutil
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from norglm import api
from norglm.errors import UserError
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel
from norglm.evaluate.noreval.decontamination import check_decontamination
from norglm.harness import definitions
from norglm.io.files import read_json_lines
from norglm.pretrain.stage import run_pretraining
from norglm.run.metrics_log import read_metrics
from tests.evaluate.noreval.support import build_noreval_arguments
from tests.export.test_averaging import KEEP_CHECKPOINTS
from tests.finetune import support as finetune_support
from tests.harness.support import NEWS_TEMPLATE, write_news_dataset
from tests.support import ROOT, load_small_recipe, run_command, write_news_items


@pytest.fixture(scope="module")
def finished_run(harness_inputs, get_base_model, tmp_path_factory):
    """The arguments and the result of a 0-shot evaluation."""
    arguments = build_noreval_arguments(harness_inputs, get_base_model("gpt2"), tmp_path_factory.mktemp("noreval"))
    return arguments, api.evaluate_noreval(*arguments)


def get_run_directory(arguments):
    return next(Path(argument.removeprefix("out=")) for argument in arguments if argument.startswith("out="))


def test_scores_are_aggregated_over_prompts_categories_and_languages(finished_run):
    arguments, result = finished_run
    completion, pairs, sentiment = result.tasks.values()
    assert list(result.tasks) == ["completion_nno", "pairs_sme", "sentiment_nob"]
    assert list(sentiment.variants["sentiment_nob_cf_p0"]) == ["acc", "recall"]
    best_recall = max(metrics["recall"] for metrics in sentiment.variants.values())
    assert sentiment.normalized.value == pytest.approx(200 * best_recall - 100)
    assert sentiment.by_formulation["mcf"].value == 100 * sentiment.variants["sentiment_nob_mcf_p0"]["recall"]
    assert completion.score.value == pytest.approx(max(metrics["chrf"] for metrics in completion.variants.values()))
    pooled_accuracy = 0.4 * pairs.variants["pairs_sme_short"]["acc"] + 0.6 * pairs.variants["pairs_sme_long"]["acc"]
    assert (pairs.example_count, pairs.score.value) == (10, pytest.approx(100 * pooled_accuracy))

    knowledge = (completion.normalized.value + pairs.normalized.value) / 2
    averages = result.partial_averages
    assert averages["overall"].value == pytest.approx((knowledge + sentiment.normalized.value) / 2)
    assert averages["overall"].interval[0] < averages["overall"].value < averages["overall"].interval[1]
    for code, task in {"nob": sentiment, "nno": completion, "sme": pairs}.items():
        assert averages[code].value == task.normalized.value
    *_, last_record = read_metrics(get_run_directory(arguments))
    assert last_record["noreval_partial/overall"] == pytest.approx(averages["overall"].value)
    assert "noreval/overall" not in last_record
    assert (result.release, result.is_complete, result.decontamination.status) == (None, False, "unknown")
    assert (result.overall, result.by_category, result.by_language) == (None, {}, {})
    samples = read_json_lines(get_run_directory(arguments) / "predictions/completion_nno_p0.jsonl")[0]["responses"][0]
    assert len(set(samples)) == 3


def test_a_stopped_run_resumes_with_the_same_scores(finished_run, harness_inputs, tmp_path, run_cli, monkeypatch):
    arguments, expected = finished_run
    command = ["evaluate", *arguments, f"out={tmp_path / 'run'}"]
    run_cli(*command, "stop.after_hours=1e-9", expected_status=75)
    assert "another model, step, precision, num_fewshot" in run_cli(*command, "num_fewshot=1", expected_status=2).err
    assert "limit, seed or" in run_cli(*command, "seed=1", expected_status=2).err
    other_data = write_news_dataset(tmp_path / "data", range(20, 30))
    assert "has changed since" in run_cli(*command, f"data_path={other_data}", expected_status=2).err
    assert "not comparable with published" in run_cli(*command).out

    monkeypatch.delattr(HuggingFaceModel, "load_model")  # A finished run needs no weights.
    assert api.evaluate_noreval(*command[1:], only="pairs_sme").tasks == expected.tasks
    sentiment = api.evaluate_noreval(*command[1:], prompt_aggregation="mean").tasks["sentiment_nob"]
    assert sentiment.score.value == pytest.approx(
        sum(scores["recall"] for scores in sentiment.variants.values()) / 0.03
    )


def test_an_unavailable_metric_skips_its_task_and_makes_its_averages_partial(
    harness_inputs, get_base_model, tmp_path, run_cli, monkeypatch
):
    shutil.copytree(harness_inputs / "tasks", tmp_path / "tasks")
    with (tmp_path / "tasks/metrics.py").open("a") as file:
        file.write("import os\ndef score_samples(doc, results):\n    return {'chrf': float(os.environ['CHRF'])}\n")
    monkeypatch.setattr(definitions, "RELEASE_CHECKSUM", definitions.resolve_definitions(str(tmp_path)).checksum)
    overrides = [f"tasks_path={tmp_path / 'tasks'}", "only=[]", "exclude=[greedy, next_word, perplexity]"]
    arguments = build_noreval_arguments(harness_inputs, get_base_model("gpt2"), tmp_path / "run", *overrides)

    monkeypatch.setenv("CHRF", "nan")
    assert "chrf is NaN" in run_cli("evaluate", *arguments, "only=completion", expected_status=2).err
    partial = api.evaluate_noreval(*arguments)
    assert (partial.skipped_tasks, partial.overall, partial.is_complete) == (["completion_nno"], None, False)
    expected_names = ["Understanding", "Bokmål", "Northern Sámi", "Overall (partial)", "Knowledge (partial)"]
    assert list(partial.averages) == expected_names

    monkeypatch.setenv("CHRF", "50")
    complete = api.evaluate_noreval(*arguments)
    assert (complete.skipped_tasks, complete.partial_averages, complete.is_complete) == ([], {}, True)
    *_, last_record = read_metrics(tmp_path / "run")
    assert last_record["noreval/overall"] == pytest.approx(complete.overall.value)
    assert (complete.by_language["nno"].value, len(complete.by_category)) == (50, 2)


def test_a_group_reads_data_path_and_is_weighted_as_it_defines(harness_inputs, get_base_model, tmp_path):
    shutil.copytree(harness_inputs / "tasks", tmp_path / "tasks")
    template = f"{NEWS_TEMPLATE}output_type: loglikelihood\ndoc_to_text: sentence\ndoc_to_target: word\n"
    for size in ("short", "long"):
        (tmp_path / f"tasks/{size}.yaml").write_text(
            f"task: {size}\n{template}process_docs: !function metrics.select_{size}\n"
            "metric_list: [{metric: perplexity}]"
        )
    for name, members in {"macro": "[short, long]", "mixed": "[next_word, perplexity]"}.items():
        (tmp_path / f"tasks/{name}.yaml").write_text(
            f"group: {name}\ntask: {members}\naggregate_metric_list: [{{metric: perplexity, weight_by_size: false}}]"
        )
    overrides = [f"tasks_path={tmp_path / 'tasks'}", "only=[macro, mixed]"]
    arguments = build_noreval_arguments(harness_inputs, get_base_model("gpt2"), tmp_path / "run", *overrides)
    tasks = api.evaluate_noreval(*arguments).tasks
    assert set(tasks) == {"macro", "next_word", "perplexity"}  # Different metrics have no mean.
    perplexities = [metrics["perplexity"] for metrics in tasks["macro"].variants.values()]
    assert tasks["macro"].score.value == pytest.approx(sum(perplexities) / 2)
    assert perplexities[0] != pytest.approx(perplexities[1])


def test_invalid_tasks_are_reported_before_the_model_is_read(harness_inputs, tmp_path, run_cli):
    shutil.copytree(harness_inputs / "tasks", tmp_path / "tasks")
    metrics_path = tmp_path / "tasks/metrics.py"
    metrics_path.write_text(metrics_path.read_text().replace("assert hash", "import bert_scorer; assert hash"))
    command = ["evaluate", *build_noreval_arguments(harness_inputs, tmp_path / "missing", tmp_path / "run")]
    for override, message in {
        f"data_path={tmp_path}": "cannot load the dataset example/news",
        f"tasks_path={tmp_path}": "No module named 'bert_scorer'",
        "num_fewshot=9": "cannot build the prompts with num_fewshot=9",
    }.items():
        assert message in run_cli(*command, override, expected_status=2).err
    assert not (tmp_path / "run").exists()


def test_the_chat_template_is_used_unless_disabled_and_runs_are_compared(
    finished_run, get_base_model, tmp_path, run_cli, run_json
):
    arguments, plain = finished_run
    shutil.copytree(get_base_model("gpt2"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}svar:"
    tokenizer.save_pretrained(tmp_path / "model")
    settings = {"model": str(tmp_path / "model"), "only": "completion"}
    chat = api.evaluate_noreval(*arguments, **settings, out=str(tmp_path / "chat"))
    disabled = api.evaluate_noreval(*arguments, **settings, out=str(tmp_path / "plain"), chat_template=False, limit=4)
    assert (chat.chat_template, disabled.chat_template) == (True, False)
    plain_directory = get_run_directory(arguments)
    plain_records, chat_records, disabled_records = (
        read_json_lines(directory / "predictions/completion_nno_p0.jsonl")[:4]
        for directory in (plain_directory, tmp_path / "chat", tmp_path / "plain")
    )
    assert disabled_records == plain_records != chat_records

    changes = run_json("score", "compare", plain_directory, tmp_path / "chat")
    assert list(changes) == ["overall (partial)", "knowledge (partial)", "nno (partial)", "completion_nno"]
    change = changes["completion_nno"]["chrf"]
    expected_values = [result.tasks["completion_nno"].score.value for result in (plain, chat)]
    assert [change["before"], change["after"]] == pytest.approx(expected_values)
    assert 0 < change["p_value"] < 1
    unchanged = run_json("score", "compare", plain_directory, plain_directory)["overall (partial)"]["normalized"]
    assert (unchanged["before"], unchanged["p_value"]) == (pytest.approx(plain.partial_averages["overall"].value), 1)
    error = run_cli("score", "compare", plain_directory, tmp_path / "plain", expected_status=2).err
    assert "do not contain the same examples" in error


@pytest.mark.slow
def test_a_decontaminated_run_is_evaluated_at_a_step_and_reported(
    harness_inputs, corpus, tmp_path, run_cli, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_news_items(tmp_path / "news.jsonl", range(120))
    selection = {"tasks_path": str(harness_inputs / "tasks"), "data_path": str(harness_inputs / "data")}
    corpus_settings = {
        "input": str(tmp_path / "news.jsonl"),
        "out": str(tmp_path / "corpus"),
        "tokenizer": {"path": str(corpus / "tokenizer")},
        "validation_share": 0.1,
    }
    decontaminate = {"against": "noreval", "ngram": 40, "noreval": selection | {"exclude": "completion"}}
    manifest = api.prepare(**corpus_settings, decontaminate=decontaminate)
    assert manifest.documents.dropped["contaminated"] == 10
    trained = tmp_path / "trained"
    run_pretraining(load_small_recipe(tmp_path / "corpus", trained, "architecture.context=64"))

    arguments = build_noreval_arguments(harness_inputs, trained, tmp_path / "final", "only=[sentiment, perplexity]")
    assert "It has 6" in run_cli("evaluate", *arguments, "step=5", expected_status=2).err
    final = api.evaluate_noreval(*arguments)
    card = (trained / "model/README.md").read_text()
    assert "sentiment_nob" in card
    assert "corpus was decontaminated against NorEval" in card
    (trained / "model").rename(tmp_path / "exported")
    checkpoint = api.evaluate_noreval(*arguments, step=6, out=str(tmp_path / "step"))
    assert checkpoint.tasks["perplexity"].variants["perplexity"] == pytest.approx(
        final.tasks["perplexity"].variants["perplexity"], rel=1e-5
    )
    assert (checkpoint.tasks["perplexity"].normalized, checkpoint.decontamination.status) == (None, "yes")
    page = api.report(tmp_path / "step", out=tmp_path / "report.html").read_text()
    assert checkpoint.partial_averages["overall"].format_cell() in page
    assert "at step 6" in page

    assert check_decontamination(str(trained), ["completion_nno"]).status == "partial"
    api.prepare(**corpus_settings)
    assert check_decontamination(str(trained), ["sentiment_nob"]).status == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "method"), [("qwen3", "lora"), ("gpt2", "full")])
def test_a_finetuning_checkpoint_has_the_scores_of_its_export(
    harness_inputs, get_base_model, tmp_path, model_type, method
):
    rows = [
        {"messages": [{"role": "user", "content": item["text"][:60]}, {"role": "assistant", "content": "Ja"}]}
        for item in finetune_support.NEWS_ITEMS
    ]
    data = finetune_support.write_rows(tmp_path / "chats.jsonl", rows)
    run = tmp_path / "run"
    overrides = [f"method={method}", *KEEP_CHECKPOINTS]
    api.finetune(*finetune_support.build_small_arguments("chat", get_base_model(model_type), data, run, *overrides))
    shutil.rmtree(run / "model")  # As if it were still training.
    arguments = build_noreval_arguments(harness_inputs, run, tmp_path / "step", "only=[perplexity, completion_nno_p0]")
    actual = api.evaluate_noreval(*arguments, step=2)
    export_directory = api.export(run, tmp_path / "export", steps=[2])
    expected = api.evaluate_noreval(*arguments, model=str(export_directory), out=str(tmp_path / "expected"))
    assert actual.chat_template and expected.chat_template
    assert actual.tasks["completion_nno"] == expected.tasks["completion_nno"]
    assert actual.tasks["perplexity"].variants["perplexity"] == pytest.approx(
        expected.tasks["perplexity"].variants["perplexity"], rel=1e-5
    )
    with pytest.raises(UserError, match="step"):
        api.evaluate_noreval(*arguments, step=3)


@pytest.mark.slow
def test_lm_eval_finds_the_registered_model(finished_run, harness_inputs, get_base_model, tmp_path):
    # `addsitedir` processes the .pth file, as Python does at startup once the wheel has installed it.
    code = f"import site; site.addsitedir({str(ROOT / 'site_hooks')!r})\n"
    code += "import runpy, sys; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    options = ["--model", "norglm", "--model_args", f"pretrained={get_base_model('gpt2')},dtype=float32"]
    options += ["--tasks", harness_inputs / "tasks/completion_nno_p0.yaml", "--output_path", tmp_path]
    run_command([sys.executable, "-c", code, "lm_eval", *options], cwd=harness_inputs / "data")
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"]
    expected = finished_run[1].tasks["completion_nno"].variants["completion_nno_p0"]["chrf"]
    assert results["completion_nno_p0"]["chrf,sampling"] == pytest.approx(expected)
