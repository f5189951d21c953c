"""Hub models on real data, through the command line."""

import json

import pytest

from tests import support
from tests.support import ONLINE_ENVIRONMENT, build_command, run_command

pytestmark = pytest.mark.full


def finetune_hub_model(recipe_name, model, file_name, output_directory, *overrides):
    data = support.TEST_DATA / "tasks" / file_name
    if not data.exists():
        pytest.skip(f"no test data in {support.TEST_DATA}; set NORGLM_TEST_DATA")
    support.require_hub_model(model)
    arguments = [recipe_name, f"model={model}", f"data={data}", f"out={output_directory}", "validation.every=1000"]
    command = build_command("finetune", *arguments, *overrides, "--json")
    return json.loads(run_command(command, env=ONLINE_ENVIRONMENT).stdout)


def test_gpt2_lowers_its_validation_loss_on_norquad(tmp_path):
    overrides = ["train.steps=8", "train.batch_size=2", "task.max_tokens=256", "validation.examples=12"]
    result = finetune_hub_model("norquad", "openai-community/gpt2", "norquad-train.jsonl.gz", tmp_path, *overrides)
    assert result["val_loss"] < result["val_loss_before"] - 0.1


def test_a_classifier_beats_the_majority_class(tmp_path, run_cli):
    encoder = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    overrides = ["train.steps=150", "optimizer.lr=3e-3"]  # The recipe's learning rate is for one epoch, of 500 steps.
    result = finetune_hub_model("sentiment", encoder, "norec_sentence-3class-train.jsonl.gz", tmp_path, *overrides)
    assert result["val_macro_f1"] > result["majority_macro_f1"] + 10
    assert run_cli("generate", tmp_path, "--prompt", "En nydelig og rørende film.").out.startswith("Positive")
