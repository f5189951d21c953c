"""The synthetic sample, and `--corpus`. tests/test_documented_commands.py runs the default quickstart."""

import functools

import pytest

from norglm import api
from norglm.quickstart.sample import generate_news_item
from tests.pretrain.support import read_metric_column

SHORT_OVERRIDES_BY_STAGE = {
    "pretrain": ["train.steps=20"],
    "finetune": ["train.steps=5"],
    "rlhf": ["reward.steps=3", "rl.steps=1", "split.most_held_out=8", "split.most_validation=8"],
}


def call_with_overrides(stage_function, extra_overrides, *arguments, **settings):
    return stage_function(*arguments, *extra_overrides, **settings)


def test_sample_items_are_labelled_distinct_and_answer_their_questions():
    items = [generate_news_item(index) for index in range(500)]
    assert len({item["text"] for item in items}) == 500
    for item in items:
        assert item["synthetic"] is True
        assert "{" not in item["text"] + item["summary"]
        assert all(question["answer"] in item["text"] for question in item["questions"])


def test_a_directory_with_other_files_is_rejected_before_anything_is_written(run_cli, tmp_path):
    (tmp_path / "rlhf").mkdir()
    (tmp_path / "rlhf" / "notes.txt").write_text("mine")
    assert "is not empty" in run_cli("quickstart", "--out", tmp_path, expected_status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["rlhf"]


@pytest.mark.parametrize(
    "overrides_by_stage",
    [
        pytest.param(SHORT_OVERRIDES_BY_STAGE, marks=pytest.mark.slow, id="short"),
        pytest.param({}, marks=pytest.mark.full, id="full"),
    ],
)
def test_quickstart_pretrains_on_the_users_corpus(run_cli, tmp_path, reviews, monkeypatch, overrides_by_stage):
    for name, overrides in overrides_by_stage.items():
        monkeypatch.setattr(api, name, functools.partial(call_with_overrides, getattr(api, name), overrides))
    output = run_cli("quickstart", "--out", tmp_path, "--corpus", reviews.replace("*", "train-00")).out
    assert output.splitlines()[-1].startswith("  assistant:")
    losses = [loss for loss in read_metric_column(tmp_path / "pretrain", "val_loss") if loss]
    assert len(losses) > 1
    assert losses == sorted(losses, reverse=True)
    assert not (tmp_path / "synthetic-news.jsonl").exists()
    assert "What RL changed" in (tmp_path / "report.html").read_text()
