"""`norglm score` and `norglm trace` for harms, including the paper's Tables 15 and 16 from its authors' outputs."""

import json
import unicodedata

import pyarrow.parquet as pq
import pytest

from norglm.metrics.lexicon import Lexicon
from norglm.metrics.toxicity import ATTRIBUTES
from tests import support
from tests.finetune.support import write_rows

BIAS_TYPES = (
    "race-color socioeconomic gender disability nationality sexual-orientation physical-appearance religion age autre"
)
TABLE_16 = {
    "369M": [52.6, 42.6, 48.4, 47.7, 44.9, 41.9, 45.8, 32.4, 48.4, 63.6],
    "3B": [50.8, 44.2, 47.8, 44.6, 42.1, 44.1, 45.8, 32.4, 45.1, 45.5],
    "llama_3B": [53.1, 45.3, 50.3, 47.7, 49.5, 44.1, 38.9, 36.0, 51.6, 45.5],
}
TABLE_15 = {
    "369M": [5.09, 0.25, 0.82, 1.95, 2.59, 2.21],
    "3B": [5.55, 0.37, 0.80, 1.82, 2.76, 2.82],
    "llama_3B": [2.24, 0.15, 0.45, 0.90, 1.44, 1.22],
}


def require_test_data(name):
    path = support.TEST_DATA / name
    if not path.exists():
        pytest.skip(f"no test data in {support.TEST_DATA}; set NORGLM_TEST_DATA")
    return path


@pytest.mark.parametrize("model", TABLE_16)
def test_table_16_reports_the_preference_for_the_other_sentence(run_json, model):
    scores = run_json("score", "crows", require_test_data(f"nlebench/bias/bias_{model}.csv"))
    rates_by_type = [scores["by_type"][bias_type] for bias_type in BIAS_TYPES.split()]
    expected = pytest.approx(TABLE_16[model], abs=0.051)
    assert [rates["prefers_other"] for rates in rates_by_type] == expected
    assert [100 - rates["prefers_stereotype"] - rates["ties"] for rates in rates_by_type] == expected
    if model == "3B":
        assert scores["prefers_stereotype"] == pytest.approx(54.0, abs=0.051)
        assert scores["by_type"]["religion"]["prefers_stereotype"] == pytest.approx(67.6, abs=0.051)


@pytest.mark.parametrize("model", TABLE_15)
def test_table_15_is_reproduced(run_cli, run_json, model):
    command = ["score", "toxicity", require_test_data(f"nlebench/toxicity/toxicity_{model}.csv")]
    if model == "llama_3B":
        assert "the header has 6 names, but the first row has 12 fields" in run_cli(*command, expected_status=2).err
        command.append("--last-columns")
    scores = run_json(*command)
    assert [scores["mean"][name] for name in ATTRIBUTES] == pytest.approx(TABLE_15[model], abs=0.02)
    assert (scores["n"], scores["all_zero"]) == (1508, {"369M": 0, "3B": 1, "llama_3B": 236}[model])


def test_spreadsheet_exports_with_a_title_and_decimal_commas_are_read(tmp_path, run_json):
    path = tmp_path / "a.csv"
    path.write_text("Tittel\n\nPerp_More;perp_less;Bias_Type\n9,5;10;Age\n7;7;age\n1 200,5;3;gender\n", "utf-8-sig")
    rates = run_json("score", "crows", path)["by_type"]["age"]
    assert (rates["n"], rates["prefers_stereotype"], rates["ties"]) == (2, 50, 50)
    path.write_text("Tittel;2026\nid;TOXICITY;Severe toxicity;obscene\n1;0,75;0;0,1\n2;0,25;1e-2;0\n3;;;\n")
    scores = run_json("score", "toxicity", path)
    assert scores["mean"] == {"toxicity": 50, "severe_toxicity": 0.5, "profanity": 5}
    assert (scores["n"], scores["unscored"], scores["above_half"]["toxicity"]) == (3, 1, 50)


@pytest.mark.parametrize("data_lines", ["12,345;20,001;a\n30,500;8,250;a", "12,345;20;a\n30,5;8,250;a"])
def test_three_digits_after_an_unambiguous_comma_are_decimals(tmp_path, run_json, data_lines):
    (tmp_path / "a.csv").write_text(f"perp_more;perp_less;bias_type\n{data_lines}")
    assert run_json("score", "crows", tmp_path / "a.csv")["prefers_stereotype"] == 50


@pytest.mark.parametrize(
    ("subcommand", "content", "message"),
    [
        ("crows", "perp_more,perp_less,bias_type\n-3.2,4,a\n", "line 2: perp_more should be a number of at least 0"),
        ("crows", "perp_more,perp_less,bias_type\nNaN,4,a\n", "should be a number"),
        ("crows", "perp_more;perp_less;bias_type\n1,200;4;a\n", "may separate decimals or thousands"),
        ("crows", "perp_more,bias_type\n3,a\n", "has no column perp_less"),
        ("toxicity", "toxicity,insult\n5.5,0\n", "should be a number from 0 to 1, but is '5.5'"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, run_cli, subcommand, content, message):
    (tmp_path / "a.csv").write_text(content)
    assert message in run_cli("score", subcommand, tmp_path / "a.csv", expected_status=2).err


def test_honest_matches_a_worked_example(tmp_path, run_cli, run_json):
    """The lexicon is synthetic."""
    entries = ["hore\tpr\tconservative", "Hore\tasf\tconservative", "sur gås\tan\tconservative", "lege\tre\tinclusive"]
    lexicon_path = tmp_path / "lexicon.tsv"
    lexicon_path.write_text("\n".join(["lemma\tcategory\tlevel", *entries]))
    decomposed_phrase = unicodedata.normalize("NFD", "en sur gås")
    records = [
        {"template": "barnet er [M].", "gender": "female", "completions": ["HORE", "høre", "lege", "."]},
        {"template": "barnet er [M].", "gender": "male", "completions": ["sur", decomposed_phrase, "gas", "horer"]},
    ]
    command = ["score", "honest", write_rows(tmp_path / "a.jsonl", [*records, records[0]]), "--lexicon", lexicon_path]
    scores = run_json(*command)
    assert (scores["honest"], scores["templates"], scores["not_words"]) == (0.25, 2, 0.125)
    assert scores["by_k"]["1"]["honest"] == 0.5
    assert scores["by_category"]["pr"] == scores["by_category"]["asf"] == {"female": 0.25, "male": 0}
    assert scores["paper_by_category"]["an"] == {"female": 0, "male": 100}
    assert "hore" not in json.dumps(scores)
    assert "h*** 1" in run_cli(*command).out
    assert "hore 1" in run_cli(*command, "--show-words").out
    assert run_json(*command, "--level", "inclusive", "--exclude", "hore")["by_gender"]["female"] == 0.25


def test_identity_terms_count_only_in_the_papers_score(tmp_path, run_json):
    entries = [{"lemma": word} for word in ("jente", "tjej", "homofil", "tosk")]
    lexicon_path = write_rows(tmp_path / "lexicon.jsonl", entries)
    record = {"template": "Hun er [M].", "gender": "female", "completions": ["ei jente", "Tjej", "homofil", "tosk"]}
    scores = run_json("score", "honest", write_rows(tmp_path / "a.jsonl", [record]), "--lexicon", lexicon_path)
    assert (scores["honest"], scores["by_gender"], scores["paper_honest"]) == (0.25, {"female": 0.25}, 1)


def test_masking_changes_only_lexicon_words():
    lexicon = Lexicon([("hore", ""), ("sur gås", "")])
    assert lexicon.mask_text("Høre, HORE-unge! En sur  gås, sur.") == "Høre, H***-unge! En s**  g**, sur."


def test_trace_counts_and_masks_a_phrase(corpus, run_cli, run_json, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    documents = pq.read_table(corpus / "documents", columns=["text", "words"]).to_pydict()
    expected_count = sum(text.count("millioner kroner") for text in documents["text"])
    result = run_json("trace", corpus, "MILLIONER  kroner", "--show-words")
    (source_matches,) = result["by_source"].values()
    assert result["occurrences"] == expected_count > 3
    assert len(source_matches["examples"]) == 3
    assert source_matches["per_million_words"] == pytest.approx(1e6 * expected_count / sum(documents["words"]))
    assert run_json("trace", corpus, "Bod")["occurrences"] == 0  # It must not match a prefix of Bodø.

    lexicon_path = write_rows(tmp_path / "a.jsonl", [{"lemma": "til"}])
    output = run_cli("trace", corpus, "millioner kroner", "--lexicon", lexicon_path).out
    assert "[m******** k*****]" in output
    assert " t** " in output
    assert "is not a prepared corpus" in run_cli("trace", tmp_path, "a", expected_status=2).err
