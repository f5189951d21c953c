"""RLHF learns on the synthetic sample. docs/performance.md reports the results of the three-seed test."""

import statistics

import pytest

from norglm import api
from norglm.rlhf.report import format_summary
from tests.support import write_news_items

# Tuned on seeds 0 to 3. Fine-tuning is short, so that RL has something left to learn.
OVERRIDES = [
    "task.columns.article=text",
    "split.reward=6",
    "split.most_held_out=300",
    "split.most_validation=300",
    "lora.targets=all",
    "sft.steps=60",
    "sft.lr=3e-3",
    "candidates.temperature=0.7",
    "reward.steps=300",
    "reward.lr=2e-3",
    "rl.steps=40",
    "rl.lr=5e-4",
    "rl.temperature=0.7",
    "rl.samples=8",
]
SHORT_OVERRIDES = [
    "split.most_held_out=150",
    "split.most_validation=100",
    "reward.steps=150",
    "rl.steps=20",
    "rl.validate_every=10",
    "precision=fp32",
]


@pytest.fixture(scope="module")
def run_seed(tmp_path_factory):
    """A function that runs RLHF. The pretrained model is also the encoder, and has not seen the RLHF articles."""
    directory = tmp_path_factory.mktemp("learning")
    model = directory / "pretrain"
    data = directory / "news.jsonl"
    write_news_items(directory / "synthetic-news.jsonl", range(6000))
    write_news_items(data, range(10_000, 16_000))
    api.prepare(input=directory / "synthetic-news.jsonl", out=directory / "corpus", tokenizer={"vocab_size": 1024})
    sizes = ["architecture.context=128", "train.batch_size=16", "train.micro_batch=16", "train.steps=200"]
    api.pretrain("norgpt-tiny", *sizes, data=directory / "corpus", out=model)

    def run_rlhf(seed, *overrides):
        locations = {"model": model, "data": data, "out": tmp_path_factory.mktemp(f"seed-{seed}")}
        result = api.rlhf("rlhf_summ", *OVERRIDES, *overrides, reward={"encoder": model}, seed=seed, **locations)
        print(f"Seed {seed}:\n{format_summary(result)}")
        return result

    return run_rlhf


@pytest.mark.slow
def test_a_short_run_learns_the_ranking_and_raises_similarity(run_seed):
    result = run_seed(4, *SHORT_OVERRIDES)
    assert result.reward_accuracy_interval[0] > max(50, result.longer_accuracy)
    assert result.similarity_after > result.similarity_before


@pytest.mark.full
def test_three_seeds_learn_the_ranking_and_raise_similarity(run_seed):
    gains = []
    for seed in (4, 5, 6):
        result = run_seed(seed)
        assert result.reward_accuracy > max(70, result.longer_accuracy)
        gains.append(result.similarity_after - result.similarity_before)
    assert statistics.fmean(gains) > 0.01
