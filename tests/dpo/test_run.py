"""The complete stage: parity with TRL's trainer, resuming, two ranks and the run's outputs."""

import json
import math
import statistics
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM

from norglm import api
from norglm.config.stage import Stage
from norglm.dpo import reference
from norglm.dpo.encoding import split_pair
from norglm.errors import Stopped, UserError
from norglm.metrics.intervals import compute_wilson_interval
from norglm.registry import STAGES
from norglm.run.comparison import group_by_validation_data
from norglm.slurm.sites import load_site
from tests.dpo.support import TEXT_ROWS, build_cpu_job, check_against_trl, convert_to_messages, load_dpo_recipe
from tests.pretrain.support import read_metric_column, rewind_run
from tests.support import run_on_two_ranks


@pytest.fixture(autouse=True)
def reset_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)  # TRL's own trainer leaves its settings in it.


def test_a_run_matches_trl_and_its_model_can_be_used(build_overrides, run_cli, tmp_path):
    overrides = build_overrides("train.micro_batch=3", "data_licence=CC0")
    recipe = load_dpo_recipe(overrides)
    result = json.loads(run_cli("dpo", *overrides, "--json").out)
    check_against_trl(recipe)

    length_signs = [
        (len(chosen) > len(rejected)) - (len(chosen) < len(rejected))
        for _, chosen, rejected in map(split_pair, build_cpu_job(recipe).dataset.validation)
    ]
    assert result["held_out_prompts"] == len(length_signs) == 5
    assert result["longer_accuracy"] == pytest.approx(50 + 10 * sum(length_signs))
    assert result["preference_accuracy_interval"] == list(compute_wilson_interval(result["preference_accuracy"], 5))
    assert result["kwh"] > 0
    accuracy = f"Preference accuracy is {result['preference_accuracy']:.1f}%"
    assert accuracy in run_cli("dpo", *overrides).out

    batch = api.inspect(recipe.out, step=1)
    assert len(batch.sequences) == 2 * recipe.train.batch_size
    for sequence in batch.sequences:
        location, _, column = sequence.source.rpartition(", ")
        row = TEXT_ROWS[int(location.rpartition(" ")[2]) - 1]
        prompt, completion = sequence.segments
        assert row["prompt"] in prompt.text
        assert row[column] in completion.text
        assert (prompt.has_loss, completion.has_loss) == (False, True)

    card = Path(recipe.out, "model", "README.md").read_text()
    assert all(text in card for text in ("Tuned by DPO", accuracy, "CC0"))
    assert accuracy in api.report(recipe.out, out=tmp_path / "report.html").read_text()
    run_cli("export", recipe.out, "--out", tmp_path / "published")
    assert (tmp_path / "published" / "chat_template.jinja").is_file()
    assert run_cli("chat", recipe.out, "--prompt", "Hei", "--max-tokens", 3).out.endswith("\n")


def test_a_base_model_gets_a_chat_template_and_weighted_pairs_share_their_reference(build_overrides, get_base_model):
    overrides = build_overrides(model=get_base_model("llama"), rows=list(map(convert_to_messages, TEXT_ROWS)))
    recipe = load_dpo_recipe(overrides)
    result = api.dpo("dpo", *overrides, data=[{"path": recipe.data, "weight": 2}], train={"steps": 6})
    assert read_metric_column(recipe.out, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert result.skipped_steps == 0
    (reference_path,) = Path(recipe.out, "reference").glob("*/*")
    assert len(reference_path.read_text().splitlines()) == len(TEXT_ROWS)
    assert "<|im_start|>" in Path(recipe.out, "model", "chat_template.jinja").read_text()


def test_each_reference_is_computed_once_across_stops_epochs_and_extensions(
    build_overrides, get_base_model, monkeypatch
):
    """With `method=full`, the checkpoint that an extended run resumes from is no longer the reference model."""
    overrides = build_overrides("method=full", model=get_base_model("gpt2"))
    recipe = load_dpo_recipe(overrides)
    compute_values = reference._compute_values
    computed_pairs = []

    def record_pairs(job, engine, pairs):
        if not computed_pairs:
            Path(recipe.out, "STOP").touch()
        computed_pairs.extend(pair.fingerprint for pair in pairs)
        return compute_values(job, engine, pairs)

    monkeypatch.setattr(reference, "_compute_values", record_pairs)
    monkeypatch.setattr(reference, "_PAIRS_PER_WRITE", 4)
    with pytest.raises(Stopped, match="reference pair 4"):
        api.dpo("dpo", *overrides, "train.steps=1")
    api.dpo("dpo", *overrides, "train.steps=1")
    assert len(computed_pairs) == 5 + 7
    api.dpo("dpo", *overrides)
    assert len(computed_pairs) == len(set(computed_pairs)) == len(TEXT_ROWS)
    check_against_trl(recipe)

    with pytest.raises(UserError, match=r"Cannot resume.*loss\.beta"):
        api.dpo("dpo", *overrides, "loss.beta=0.2")
    swapped_rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in TEXT_ROWS]
    with pytest.raises(UserError, match=r"Cannot resume.*other data"):
        api.dpo("dpo", *build_overrides("method=full", model=recipe.model, rows=swapped_rows))


def test_runs_with_different_loss_settings_are_ranked_only_by_accuracy(build_overrides, run_cli, tmp_path):
    output = run_cli("sweep", "dpo", "--grid", "loss.beta=0.1,0.5", *build_overrides("train.steps=1"), "--json").out
    result = json.loads(output)
    assert result["metric"] == "preference_accuracy"
    assert [entry["rank"] for entry in result["ranking"]] == [1, 2]
    runs = {path.name: path for path in (tmp_path / "run").glob("loss.beta-*")}
    assert list(map(len, group_by_validation_data(runs))) == [1, 1]


def test_submit_checks_the_pairs_for_the_site(build_overrides):
    site = load_site("olivia", ["account=project", "container=image.sif"])
    check_submission = STAGES[Stage.DPO].check_submission
    check_submission(load_dpo_recipe(build_overrides()), site)
    with pytest.raises(UserError, match="identical"):
        check_submission(load_dpo_recipe(build_overrides(rows=[{"prompt": "a", "chosen": "b", "rejected": "b"}])), site)


@pytest.mark.parametrize("has_template", [True, False])
def test_qlora_uses_the_quantized_model_as_its_reference(build_overrides, chat_model, get_base_model, has_template):
    rows = list(map(convert_to_messages, TEXT_ROWS))
    overrides = build_overrides(
        "method=qlora", rows=rows, model=chat_model if has_template else get_base_model("llama")
    )
    recipe = load_dpo_recipe(overrides)
    api.dpo("dpo", *overrides)
    assert read_metric_column(recipe.out, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)

    job = build_cpu_job(recipe)
    reference_model, _ = job.base_model.load_model((), torch.device("cpu"), dtype=torch.float32)
    exported_model = AutoModelForCausalLM.from_pretrained(Path(recipe.out, "model"))
    log_ratios = []
    for prompt, chosen, _ in map(split_pair, job.dataset.validation):
        token_ids = torch.tensor([[*prompt, *chosen]]).long()
        labels = token_ids.index_fill(1, torch.arange(len(prompt)), -100)
        losses = [model.train()(token_ids, labels=labels).loss.item() for model in (reference_model, exported_model)]
        log_ratios.append(len(chosen) * (losses[0] - losses[1]))
    expected_reward = recipe.loss.beta * statistics.fmean(log_ratios)
    assert abs(expected_reward) > 0.01
    assert read_metric_column(recipe.out, "val_chosen_reward")[-1] == pytest.approx(expected_reward, abs=1e-3)


@pytest.mark.full
def test_a_compiled_run_matches_trl(build_overrides):
    overrides = build_overrides("compile=true", "train.micro_batch=3")
    torch._dynamo.utils.counters.clear()
    api.dpo("dpo", *overrides)
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 4
    check_against_trl(load_dpo_recipe(overrides))


@pytest.mark.slow
def test_two_ranks_match_trl_and_resume_on_one_rank(build_overrides):
    """One rank has fewer pairs in each step, in validation and in the reference pass, and ZeRO 3 needs it in all."""
    losses = ["loss.type=[sigmoid, aot, sft]", "loss.weights=[1, 0.5, 0.1]"]
    overrides = build_overrides(*losses, "zero.stage=3", "train.micro_batch=1", "checkpoint.every=2")
    recipe = load_dpo_recipe(overrides)
    assert json.loads(run_on_two_ranks("launch/dpo.py", [*overrides, "--json"]).stdout)["steps"] == 4
    check_against_trl(recipe)
    rewind_run(Path(recipe.out), 2)
    api.dpo("dpo", *overrides, "zero.stage=2")
    check_against_trl(recipe)
