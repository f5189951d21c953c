"""The splits are disjoint, and the user's own candidates and preferences are read correctly."""

import csv
import json

import pytest

from norglm.errors import UserError
from norglm.io.files import read_json_lines
from norglm.io.schemas import RunResult
from norglm.quickstart.sample import generate_news_item
from norglm.rlhf import steps
from norglm.rlhf.dataset import compute_article_key
from norglm.rlhf.preference_dataset import SummaryGroup, split_preferences
from norglm.rlhf.stage import run_rlhf
from tests.finetune.support import write_rows
from tests.rlhf.reference import build_cpu_context, check_policy
from tests.rlhf.support import ROWS, load_rlhf_recipe, run_default_chain

NEWS_ROWS = [{"article": item["text"], "summary": item["summary"]} for item in map(generate_news_item, range(50))]


def collect_texts(*splits):
    return {article.row.fields["article"] for split in splits for article in split}


@pytest.mark.parametrize(
    ("article_count", "skip_sft", "expected_sizes"),
    [(50, False, [19, 10, 8, 5, 8]), (50, True, [0, 19, 18, 5, 8]), (10, False, [4, 2, 1, 1, 2])],
)
def test_splits_are_disjoint_and_deduplicated(build_overrides, tmp_path, article_count, skip_sft, expected_sizes):
    unique_rows = NEWS_ROWS[:article_count]
    duplicates = [row | {"article": row["article"].upper().replace(" ", "  ")} for row in unique_rows[:3]]
    data = write_rows(tmp_path / "a.jsonl", [*unique_rows, *duplicates, {"article": "a", "summary": ""}])
    context = build_cpu_context(load_rlhf_recipe(build_overrides(f"data={data}", f"sft.skip={skip_sft}")))
    assert list(map(len, context.splits)) == expected_sizes
    assert context.dataset.skipped_counts == {"copy": 3, "empty_summary": 1}
    assert collect_texts(*context.splits) == {row["article"] for row in unique_rows}

    reversed_data = write_rows(tmp_path / "b.jsonl", unique_rows[::-1])
    other_context = build_cpu_context(load_rlhf_recipe(build_overrides(f"data={reversed_data}", "seed=5")))
    assert collect_texts(other_context.splits.held_out) == collect_texts(context.splits.held_out)


def test_a_test_file_is_held_out_and_keeps_articles_that_are_also_in_training_data(build_overrides, tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    write_rows(directory / "train.jsonl", NEWS_ROWS[:45])
    write_rows(directory / "test.jsonl", NEWS_ROWS[40:])
    test_texts = {row["article"] for row in NEWS_ROWS[40:]}
    context = build_cpu_context(load_rlhf_recipe(build_overrides(f"data={directory}", "split.most_held_out=7")))
    assert collect_texts(context.splits.held_out) < test_texts
    assert collect_texts(*context.splits[:4]) == {row["article"] for row in NEWS_ROWS[:40]}
    assert context.dataset.skipped_counts == {"copy": 5, "unused": 3}

    groups = [SummaryGroup(compute_article_key({"article": row["article"]}), row) for row in NEWS_ROWS]
    train_groups, _ = split_preferences(groups, context.dataset, context.recipe.split)
    assert test_texts.isdisjoint(group.fields["article"] for group in train_groups)

    rl_groups = [SummaryGroup(article.key, {}) for article in context.splits.rl[:20]]
    assert list(map(len, split_preferences(rl_groups, context.dataset, context.recipe.split))) == [15, 3]


@pytest.mark.parametrize(
    ("summary", "reason"), [("ord " * 2000, "too_long"), ("", "empty_summary")], ids=["long", "empty"]
)
def test_skipping_most_articles_is_an_error_before_the_first_step(build_overrides, tmp_path, summary, reason):
    unusable_rows = [row | {"summary": summary} for row in NEWS_ROWS[10:]]
    data = write_rows(tmp_path / "a.jsonl", NEWS_ROWS[:10] + unusable_rows)
    with pytest.raises(UserError, match=rf"rows would be skipped \(\d+ {reason}\)"):
        build_cpu_context(load_rlhf_recipe(build_overrides(f"data={data}")))


def test_user_preferences_are_read_from_a_spreadsheet_csv(build_overrides, get_finetuned_model, tmp_path):
    header_rows = [["Våre valg"], [], ["Article", "Chosen", "Rejected"]]
    valid_rows = [[row["article"].upper(), row["summary"], "NA"] for row in ROWS]
    invalid_rows = [[ROWS[0]["article"], "likt", "likt"], ["", "a", "b"], ["Ny sak", "ord " * 200, "b"]]
    with (tmp_path / "valg.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(header_rows + valid_rows + invalid_rows)
    overrides = build_overrides(f"reward.preferences={tmp_path}/valg.csv", "rl.steps=2")
    result = run_default_chain(overrides)

    assert result.held_out_pairs == result.articles["held_out"] + result.articles["validation"]
    assert result.longer_accuracy == 100
    assert not (tmp_path / "run/candidates").exists()
    skipped_counts = json.loads((tmp_path / "run/reward/result.json").read_text())["left_out"]
    assert skipped_counts == {"identical": 1, "empty_article": 1, "too_long": 1}
    check_policy(load_rlhf_recipe(overrides), get_finetuned_model("gpt2"))


def test_user_candidates_give_the_same_pairs_as_lists_and_as_rows(build_overrides, tmp_path):
    def rank_candidates(context):
        steps.rank(context, context.recipe.candidates.data, context.encoder.similarities)
        return RunResult()

    list_rows = [row | {"candidates": ["", row["summary"], "Nei", "Nei"]} for row in ROWS]
    list_path = write_rows(tmp_path / "lists.jsonl", list_rows)
    run_default_chain(build_overrides(f"candidates.data={list_path}", "reward.steps=1", "rl.steps=1", run_name="lists"))
    single_rows = [row | {"Candidate": text} for row in ROWS for text in ("", row["summary"], "Nei")]
    single_path = write_rows(tmp_path / "rows.jsonl", single_rows)
    run_rlhf(load_rlhf_recipe(build_overrides(f"candidates.data={single_path}", run_name="rows")), rank_candidates)

    pairs = read_json_lines(tmp_path / "lists/preferences/preferences.jsonl")
    assert pairs == read_json_lines(tmp_path / "rows/preferences/preferences.jsonl")
    assert len(pairs) == 3 * len(ROWS)
    assert (pairs[0]["chosen"], pairs[0]["chosen_score"], pairs[1]["rejected"]) == (ROWS[0]["summary"], 1, "")
