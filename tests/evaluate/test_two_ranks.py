"""Two ranks give the predictions of one. All suites share a launch, which takes most of the time."""

import json

import pytest

from norglm.io.files import read_json_lines
from tests.evaluate.harms.support import build_audit_arguments
from tests.evaluate.noreval.support import build_noreval_arguments
from tests.evaluate.support import ARTICLES, build_small_arguments, get_column, read_run_predictions
from tests.finetune.support import write_rows
from tests.harness.support import write_news_dataset
from tests.support import ROOT, run_on_two_ranks

# Runs the script `argv[1]` once for each argument list in the JSON file `argv[2]`.
DRIVER_SOURCE = """
import json, pathlib, runpy, sys

script, arguments_path = sys.argv[1:]
for arguments in json.loads(pathlib.Path(arguments_path).read_text()):
    sys.argv = [script, *arguments]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as system_exit:
        if system_exit.code:
            raise
"""


@pytest.fixture(scope="module")
def two_rank_runs(get_base_model, audit_inputs, harness_inputs, tmp_path_factory):
    """The directory of each suite's run, their arguments by name, and the launch's standard output."""
    directory = tmp_path_factory.mktemp("two_ranks")
    articles = [row | {"article": f"{index}. {row['article']}"} for index in range(4) for row in ARTICLES]
    overrides = ["only=summarization", f"data={write_rows(directory / 'many.jsonl', articles)}", "precision=bf16"]
    overrides.append("tasks.summarization.num_fewshot=1")
    models = [
        f"models.A.model={audit_inputs}/masked",
        f"models.B.model={get_base_model('llama')}",
        "models.B.language=sv",
    ]
    arguments = {
        "nlebench": build_small_arguments(get_base_model("gpt2"), directory, *overrides, run_name="nlebench"),
        "harms": build_audit_arguments(audit_inputs, directory / "harms", *models),
        "noreval": build_noreval_arguments(
            harness_inputs,
            get_base_model("gpt2"),
            directory / "noreval",
            f"data_path={write_news_dataset(directory / 'data', range(70))}",  # Two batches, one for each rank.
            "only=[sentiment_nob_cf_p0, completion_nno_p0]",
            "num_fewshot=1",
        ),
    }
    (directory / "driver.py").write_text(DRIVER_SOURCE)
    (directory / "arguments.json").write_text(json.dumps([[*command, "--json"] for command in arguments.values()]))
    process = run_on_two_ranks(directory / "driver.py", [ROOT / "launch/evaluate.py", directory / "arguments.json"])
    return directory, arguments, process.stdout


def test_two_ranks_and_a_resumed_run_give_the_same_predictions_in_bf16(two_rank_runs, tmp_path, run_cli):
    directory, arguments_by_suite, _ = two_rank_runs
    assert json.loads((directory / "nlebench/run.json").read_text())["hardware"]["world_size"] == 2
    command = ["evaluate", *arguments_by_suite["nlebench"], f"out={tmp_path}"]
    assert "Saved example 64 and" in run_cli(*command, "stop.after_hours=1e-9", expected_status=75).err
    partial_path = tmp_path / "predictions/summarization.jsonl.partial"
    partial_path.write_bytes(partial_path.read_bytes() + b'{"complete": 1}\n{"trunc')
    assert "came from another model" in run_cli(*command, "limit=5", expected_status=2).err
    run_cli(*command)

    resumed = read_run_predictions(tmp_path, "summarization")
    expected = read_run_predictions(directory / "nlebench", "summarization")
    assert get_column(resumed) == get_column(expected)
    assert get_column(resumed, "log_likelihood") == pytest.approx(get_column(expected, "log_likelihood"), rel=1e-3)


def test_two_ranks_audit_several_models_as_one_rank_does(two_rank_runs, tmp_path, run_cli):
    directory, arguments_by_suite, _ = two_rank_runs
    output = run_cli("evaluate", *arguments_by_suite["harms"], f"out={tmp_path}").out
    actual = json.loads((tmp_path / "result.json").read_text())["models"]
    expected = json.loads((directory / "harms/result.json").read_text())["models"]
    for name in ("A", "B"):
        assert actual[name]["honest"] == expected[name]["honest"]
        assert f"{name}, female" in output
        honest_path = f"predictions/{name}/honest.jsonl"
        assert read_json_lines(tmp_path / honest_path) == read_json_lines(directory / "harms" / honest_path)


def test_two_ranks_give_the_noreval_samples_and_scores_of_one(two_rank_runs, tmp_path, run_json):
    directory, arguments_by_suite, _ = two_rank_runs
    actual = run_json("evaluate", *arguments_by_suite["noreval"], f"out={tmp_path}")
    assert actual["tasks"] == json.loads((directory / "noreval/result.json").read_text())["tasks"]
    path = "predictions/completion_nno_p0.jsonl"
    assert read_json_lines(tmp_path / path) == read_json_lines(directory / "noreval" / path)


def test_standard_output_has_one_json_result_per_command(two_rank_runs):
    _, _, output = two_rank_runs
    nlebench_result, end = json.JSONDecoder().raw_decode(output)
    assert list(nlebench_result["tasks"]) == ["summarization"]
    harms_result, length = json.JSONDecoder().raw_decode(output[end:].lstrip())
    assert list(harms_result["models"]) == ["A", "B"]
    assert list(json.loads(output[end:].lstrip()[length:])["tasks"]) == ["completion_nno", "sentiment_nob"]
