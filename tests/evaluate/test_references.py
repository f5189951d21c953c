"""Lists of references, label aliases, and label words that differ between rows."""

import json

import numpy as np
import pandas as pd
import pytest
import sacrebleu

from tests.evaluate.support import (
    build_small_arguments,
    evaluate_arguments,
    get_column,
    make_chat_response,
    read_run_predictions,
    serve_endpoint,
)
from tests.finetune.support import write_rows

RECORDS = [
    {"prediction": "Ferja går hver time i sommer", "reference": ["Flere avganger", "Ferja går hver time i sommer"]},
    {"prediction": "Laget vant cupen i går", "reference": ["Laget vant cupen i fjor", "Seier i går"]},
]
REFERENCE_STREAMS = list(zip(*get_column(RECORDS, "reference"), strict=True))
EXPECTED_BLEU = sacrebleu.corpus_bleu(get_column(RECORDS), REFERENCE_STREAMS).score
CHOICES = [["hest", "sau"], ["bil", "tog"], ["sau", "hest"]]


@pytest.mark.parametrize("list_type", [None, list, np.array])
def test_references_are_alternatives(tmp_path, run_json, list_type):
    path = write_rows(tmp_path / "a.jsonl", RECORDS)
    if list_type:
        path = tmp_path / "a.csv"
        pd.DataFrame([record | {"reference": list_type(record["reference"])} for record in RECORDS]).to_csv(path)
    scores = run_json("score", "text", path)
    assert (scores["bleu"], scores["rouge1"], scores["paper_rougeL"]) == pytest.approx((EXPECTED_BLEU, 90, 90))


def test_an_evaluation_and_its_predictions_file_score_every_reference(tmp_path, run_json):
    articles = [{"article": record["prediction"], "summary": record["reference"]} for record in RECORDS]
    overrides = ["only=summarization", f"data={write_rows(tmp_path / 'a.jsonl', articles)}"]
    with serve_endpoint(lambda prompt: make_chat_response(prompt.splitlines()[1])) as (url, _):
        result = evaluate_arguments(build_small_arguments("gpt", tmp_path, f"endpoint.url={url}", *overrides))
    assert result.tasks["summarization"].scores["bleu"] == pytest.approx(EXPECTED_BLEU)
    rescored = run_json("score", "text", tmp_path / "run/predictions/summarization.jsonl")
    assert rescored["bleu"] == pytest.approx(EXPECTED_BLEU)


def test_an_evaluation_that_would_skip_most_rows_is_rejected(tmp_path, run_cli):
    data = write_rows(tmp_path / "a.jsonl", [{"article": "a", "summary": summary} for summary in ("b", "", "")])
    with serve_endpoint(make_chat_response) as (url, _):
        arguments = build_small_arguments("gpt", tmp_path, f"endpoint.url={url}", "only=summarization", f"data={data}")
        error_output = run_cli("evaluate", *arguments, expected_status=2).err
    assert "2 of 3 rows would be skipped (2 empty_summary)" in error_output


def test_a_list_of_predictions_is_rejected(tmp_path, run_cli, run_json):
    path = write_rows(tmp_path / "a.jsonl", [{"prediction": ["a", "b"], "reference": "a"}])
    assert "line 1: prediction is a list" in run_cli("score", "text", path, expected_status=2).err
    assert run_json("score", "text", path, "--prediction", "prediction.0")["rouge1"] == 100


def test_labels_are_normalized_and_disjoint_labels_are_rejected(tmp_path, run_cli, run_json):
    path = tmp_path / "a.csv"
    path.write_text("prediction;reference\nTRUE;1,0\nFALSE;0\nTRUE;0\nFALSE;0.0\n")
    assert run_json("score", "labels", path)["accuracy"] == 75
    path.write_text("prediction;reference\nja;1\nnei;0\n")
    assert "No class is in both columns" in run_cli("score", "labels", path, expected_status=2).err


def predict_multiple_choice(model, directory, *overrides, run_name="run"):
    """Evaluate a task whose label words come from each row, and return its prediction records."""
    questions = [
        {"text": f"Hva er nummer {index}?", "choices": {"text": words}, "key": "AB"[index % 2]}
        for index, words in enumerate(CHOICES)
    ]
    task = {
        "prompt": "{text}",
        "label": "key",
        "label_words": ["{choices.text.0}", "{choices.text.1}"],
        "data": str(write_rows(directory / "choices.jsonl", questions)),
    }
    recipe_path = directory / "choices.yaml"
    recipe_path.write_text(json.dumps({"extends": "nlebench", "tasks": {"quiz": task}}))
    _, *all_overrides = build_small_arguments(model, directory, "only=quiz", *overrides, run_name=run_name)
    evaluate_arguments([str(recipe_path), *all_overrides])
    return read_run_predictions(directory / run_name, "quiz")


def test_an_endpoint_chooses_among_each_rows_label_words(tmp_path):
    with serve_endpoint(lambda prompt: make_chat_response("tog" if "bil, tog" in prompt else "sau")) as (url, _):
        assert get_column(predict_multiple_choice("gpt", tmp_path, f"endpoint.url={url}")) == ["B", "B", "A"]


def test_a_local_model_scores_each_rows_label_words(get_base_model, tmp_path):
    model = get_base_model("gpt2")
    per_row = predict_multiple_choice(model, tmp_path)
    fixed = predict_multiple_choice(model, tmp_path, "tasks.quiz.label_words=[bil, tog]", run_name="fixed")
    assert per_row[1]["probabilities"] == pytest.approx(fixed[1]["probabilities"], rel=1e-4)
    assert per_row[0]["probabilities"] != pytest.approx(fixed[0]["probabilities"], rel=1e-4)
