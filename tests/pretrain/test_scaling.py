"""Hyperparameters that are derived from the model size and the token budget."""

import json

import pytest

from norglm import api
from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.pretrain import scaling
from norglm.pretrain.config import PretrainRecipe


def get_hyperparameters(recipe_name, *overrides):
    recipe = load_config(PretrainRecipe, recipe_name, overrides)
    return recipe.train.batch_size, recipe.optimizer.lr, recipe.optimizer.weight_decay


@pytest.mark.parametrize(
    ("recipe_name", "expected"),
    [("norqwen-tiny", (8, 0.014, 0.1)), ("norqwen-400m", (256, 0.0027, 0.073)), ("norqwen-3b", (256, 0.0015, 0.043))],
)
def test_bundled_recipes_have_the_documented_values(recipe_name, expected):
    assert get_hyperparameters(recipe_name) == expected


def test_the_rules_have_their_exponents():
    batch_size, learning_rate, _ = get_hyperparameters("norqwen-400m")
    assert get_hyperparameters("norqwen-400m", f"train.tokens={25e9 * 4 ** (1 / 0.383):.0f}")[0] == 4 * batch_size
    assert get_hyperparameters("norqwen-400m", "architecture.context=4096")[:2] == (batch_size // 2, learning_rate)
    for override, factor in [(f"train.batch_size={4 * batch_size}", 2), ("architecture.width=4096", 0.5)]:
        assert get_hyperparameters("norqwen-400m", override)[1] == pytest.approx(factor * learning_rate, rel=0.05)


@pytest.mark.parametrize("total_tokens", [10**7, 10**9, 25 * 10**9, 10**12])
def test_a_length_in_steps_gives_the_batch_size_of_the_same_length_in_tokens(total_tokens):
    batch_size = scaling.derive_batch_size(512, total_tokens, None)
    total_steps = total_tokens // (512 * batch_size)
    assert scaling.derive_batch_size(512, None, total_steps) in (batch_size // 2, batch_size, 2 * batch_size)


def test_plan_marks_derived_values_and_uses_overrides_in_later_rules(run_cli):
    output = run_cli("plan", "norqwen-400m", "optimizer.lr=0.0054").out
    assert "train.batch_size=256 (derived), optimizer.lr=0.0054, optimizer.weight_decay=0.036 (derived)" in output
    estimates = json.loads(run_cli("plan", "norqwen-3b", "--json").out)
    assert estimates["derived_keys"] == list(estimates["hyperparameters"])
    assert estimates["fits"]


@pytest.mark.parametrize("override", ["optimizer.name=adamw", "model=org/name"])
def test_auto_is_rejected_where_its_rule_does_not_apply(override):
    with pytest.raises(UserError, match=r"optimizer\.lr is auto.*Set it to a number"):
        get_hyperparameters("norqwen-400m", override)
    assert get_hyperparameters("norqwen-400m", override, "optimizer.lr=1e-3", "optimizer.weight_decay=0")[1] == 1e-3


def test_an_extended_run_keeps_the_values_of_its_first_launch(corpus, tmp_path):
    overrides = ["architecture.width=32", "architecture.context=16", "validation.batches=1", f"data={corpus}"]
    api.pretrain("norqwen-tiny", *overrides, "train.steps=2", out=tmp_path)
    stored_values = get_hyperparameters(tmp_path / "recipe.yaml")
    assert get_hyperparameters("norqwen-tiny", *overrides, "train.steps=5000") != stored_values
    assert get_hyperparameters("norqwen-tiny", *overrides, "train.steps=5000", f"out={tmp_path}") == stored_values
    assert api.pretrain("norqwen-tiny", *overrides, "train.steps=3", out=tmp_path).steps == 3
