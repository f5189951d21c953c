"""The validation loss by position."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from norglm import api
from norglm.io.schemas import Manifest
from norglm.pretrain.position_loss import compute_position_metrics
from norglm.pretrain.stage import run_pretraining
from norglm.shards.store import TokenStream
from tests.pretrain.support import launch_recipes, read_metric_column
from tests.support import build_small_overrides, load_small_recipe

BUCKETS = {"0-15": slice(0, 16), "16-31": slice(16, 32), "32-47": slice(32, 48)}
OVERRIDES = ["architecture.context=48", "validation.batches=1000", "train.steps=3"]


@torch.no_grad()
def assert_position_losses_match_export(corpus, run_directory):
    """Compare the result with unmodified transformers on the whole validation text, one sequence at a time."""
    model = AutoModelForCausalLM.from_pretrained(run_directory / "model")
    manifest = Manifest.read(corpus / "manifest.json")
    stream = TokenStream(corpus, [shard for shard in manifest.shards if shard.split == "validation"], manifest.dtype)
    token_ids = torch.from_numpy(stream.read(0, len(stream)))
    sequence_losses = []
    for start in range(0, len(token_ids) - 1, 48):
        sequence = token_ids[start : start + 49]
        logits = model(sequence[None, :-1]).logits[0]
        sequence_losses.append(torch.nn.functional.cross_entropy(logits, sequence[1:], reduction="none"))
    assert len(sequence_losses[-1]) < 48  # The last sequence is padded.
    expected = {
        name: torch.cat([losses[positions] for losses in sequence_losses]).mean().item()
        for name, positions in BUCKETS.items()
    }
    actual = json.loads((run_directory / "result.json").read_text())["val_loss_by_position"]
    assert actual == pytest.approx(expected, rel=1e-5)


def test_buckets_end_at_powers_of_two_and_omit_positions_without_tokens():
    token_counts = np.array([2.0] * 20 + [1.0] * 20 + [0.0] * 60)
    metrics = compute_position_metrics(np.arange(100) * token_counts, token_counts)
    expected = {"0-15": 7.5, "16-31": (2 * 70 + 306) / 20, "32-63": 35.5}
    assert metrics == {f"val_loss_position/{name}": loss for name, loss in expected.items()}


def test_the_loss_by_position_is_logged_printed_and_plotted(run_cli, corpus, tmp_path):
    run_directory = tmp_path / "run"
    output = run_cli("pretrain", "norgpt-tiny", *build_small_overrides(corpus, run_directory, *OVERRIDES)).out
    assert_position_losses_match_export(corpus, run_directory)
    assert f"32-47: {read_metric_column(run_directory, 'val_loss_position/32-47')[-1]:.3f}" in output
    assert "Pretraining: loss by position" in api.report(run_directory, out=tmp_path / "report.html").read_text()


def test_the_loss_by_position_without_the_chunked_loss(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("norglm.models.families.supports_chunked_loss", lambda config: False)
    run_pretraining(load_small_recipe(corpus, tmp_path, *OVERRIDES, "zero.stage=3"))
    assert_position_losses_match_export(corpus, tmp_path)


@pytest.mark.slow
def test_the_loss_by_position_on_two_ranks(corpus, tmp_path):
    runs = {tmp_path / f"stage-{stage}": [*OVERRIDES, f"zero.stage={stage}"] for stage in (1, 3)}
    launch_recipes(2, tmp_path, [build_small_overrides(corpus, path, *overrides) for path, overrides in runs.items()])
    for run_directory in runs:
        assert_position_losses_match_export(corpus, run_directory)
