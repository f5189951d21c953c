"""`norglm score`, including the paper's Tables 4 and 5 from its authors' outputs."""

import csv
import json
import sys

import pytest

from tests import support
from tests.finetune.support import write_rows

PAPER_METRICS = ("paper_bleu", "paper_rouge1", "paper_rougeL")
DEFAULT_METRICS = ("bleu", "rouge1", "rougeL", "dist4")


@pytest.mark.parametrize(
    ("file_stem", "example_count", "published_zero_shot", "published_cot", "default_cot"),
    [
        ("CoT_3B_s1_contain", 56, (0.43, 10.71, 9.46), (0.38, 7.91, 7.51), (0.06, 7.62, 5.35, 90.52)),
        ("doc_grounded_qa_s1_GPT3.5", 71, (10.31, 34.77, 32.21), (13.19, 40.95, 37.19), (13.82, 44.86, 30.37, 99.27)),
        ("CoT_3B_s2_contain", 406, (1.88, 7.55, 7.04), (1.84, 9.15, 8.51), (0.15, 9.20, 7.92, 90.20)),
        (
            "doc_grounded_qa_s2_GPT3.5_contain",
            406,
            (25.62, 52.25, 48.99),
            (25.36, 52.09, 48.72),
            (20.03, 54.04, 48.49, 97.69),
        ),
    ],
)
def test_tables_4_and_5_are_reproduced(
    run_json, file_stem, example_count, published_zero_shot, published_cot, default_cot
):
    path = support.TEST_DATA / "nlebench" / "cot" / f"{file_stem}.csv"
    if not path.exists():
        pytest.skip(f"no test data in {support.TEST_DATA}; set NORGLM_TEST_DATA")
    command = ["score", "text", path, "--reference", "positive_sample", "--as-paper", "--prediction"]
    zero_shot_scores = run_json(*command, "generated_text")
    cot_scores = run_json(*command, "generated_text_s1" if "s1" in file_stem else "generated_text_s2")
    assert zero_shot_scores["n"] == cot_scores["n"] == example_count
    assert [zero_shot_scores[name] for name in PAPER_METRICS] == pytest.approx(published_zero_shot, abs=0.02)
    assert [cot_scores[name] for name in PAPER_METRICS] == pytest.approx(published_cot, abs=0.02)
    assert [cot_scores[name] for name in DEFAULT_METRICS] == pytest.approx(default_cot, abs=0.02)


def test_an_empty_output_scores_0_and_torch_is_not_imported(tmp_path):
    (tmp_path / "a.csv").write_text("Mine svar\n\nSvar;Fasit;tokens\nNA;NA;mange\n;null;3\n", "utf-8-sig")
    command = [sys.executable, "-X", "importtime", "-m", "norglm", "score", "text", tmp_path / "a.csv"]
    process = support.run_command([*command, "--prediction", "svar", "--reference", "fasit", "--json"])
    scores = json.loads(process.stdout)
    assert (scores["n"], scores["empty"], scores["rouge1"], scores["paper_rougeL"]) == (2, 1, 50, 50)
    assert " torch" not in process.stderr


@pytest.mark.parametrize(
    ("subcommand", "records", "message"),
    [
        ("text", [{"output": "a", "reference": "b"}], "It has: output, reference. Select the column with --prediction"),
        ("text", [{"prediction": "a", "reference": ""}], "line 1: reference is empty"),
        ("text", [], "should have 1 to"),
        ("labels", [{"prediction": "ja", "reference": 1}] * 10, "Use the same label names"),
        ("agreement", [{"item": 1, "rater": "a", "adequacy": 6}], "line 1: adequacy should be an integer from 1 to 5"),
        ("agreement", [{"item": 1, "rater": "a", "adequacy": 5}] * 2, "line 2: a has already rated this item"),
        ("agreement", [{"item": 1, "adequacy": 5}], "needs values in the columns item and rater"),
        ("agreement", [{"a": 1}], "has no ratings"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, run_cli, subcommand, records, message):
    assert message in run_cli("score", subcommand, write_rows(tmp_path / "a.jsonl", records), expected_status=2).err


def test_agreement_is_the_same_in_long_and_wide_format(tmp_path, run_cli, run_json):
    """The ratings are synthetic. The observed agreement is 2/3, and the chance agreement is 46/144."""
    ratings_by_item = [[5, 5, 5], [4, 4, 5], [3, 3, 3], [2, 3, 3]]
    with (tmp_path / "long.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([["Vurdering"], [], ["ID", "Rater", "Adequacy", "Fluency", "Dataset"]])
        for item, ratings in enumerate(ratings_by_item):
            writer.writerows([item, rater, rating, 4, "nyheter"] for rater, rating in zip("abc", ratings, strict=True))
    wide_records = [
        {f"Adequacy {rater}": f"{rating},0" for rater, rating in enumerate(ratings)} | {"fluency_1": ""}
        for ratings in ratings_by_item
    ]
    long_result = run_json("score", "agreement", tmp_path / "long.csv")
    wide_result = run_json("score", "agreement", write_rows(tmp_path / "wide.jsonl", wide_records))
    expected = {"mean": 3.75, "kappa": (2 / 3 - 46 / 144) / (1 - 46 / 144), "items": 4, "ratings": 12}
    assert long_result["adequacy"] == pytest.approx(expected)
    assert long_result["by_set"]["nyheter"]["adequacy"] == long_result["adequacy"] == wide_result["adequacy"]
    assert "All: fluency 4.00, kappa undefined" in run_cli("score", "agreement", tmp_path / "long.csv").out
