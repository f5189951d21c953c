import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from norglm import __version__, api
from norglm.cli.arguments import split_recipe_arguments
from norglm.config.loader import list_bundled_recipes
from norglm.registry import load_any_recipe
from tests import support


@pytest.fixture(scope="module")
def run_directory(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    api.pretrain("norgpt-tiny", *support.build_small_overrides(corpus, directory, "checkpoint.every=3"))
    return directory


@pytest.mark.parametrize("arguments", [["--help"], ["finetune", "--help"], ["plan", "norgpt-3b"]])
def test_help_and_plan_do_not_import_torch(arguments):
    imports = support.run_command([sys.executable, "-X", "importtime", "-m", "norglm", *arguments]).stderr
    assert " typer" in imports
    assert " torch" not in imports


def test_generate_is_deterministic_for_a_seed_and_respects_the_context_length(run_cli, run_directory):
    def generate_text(*options):
        return run_cli("generate", run_directory / "model", "--prompt", "Filmen er", *options).out

    assert generate_text().startswith("Filmen er")
    assert generate_text() == generate_text() != generate_text("--seed", 1)
    assert generate_text("--temperature", 0) == generate_text("--temperature", 0, "--seed", 1)
    assert run_cli("generate", run_directory).out.strip()


def test_generate_explains_a_bad_model_or_prompt(run_cli, run_directory, corpus, tmp_path):
    model_without_tokenizer = shutil.copytree(
        run_directory / "model", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*")
    )
    assert (
        str(model_without_tokenizer)
        in run_cli("generate", model_without_tokenizer, "--prompt", "Filmen", expected_status=2).err
    )
    assert (
        "maximum sequence length is 16"
        in run_cli("generate", run_directory, "--prompt", "ord " * 20, expected_status=2).err
    )
    assert (
        "has no config.json" in run_cli("generate", run_directory.parent / "mistyped" / "model", expected_status=2).err
    )
    assert "has no exported model" in run_cli("generate", corpus, expected_status=2).err


def test_a_python_call_leaves_no_rank_in_the_environment(corpus, tmp_path):
    assert api.pretrain("norgpt-tiny", *support.build_small_overrides(corpus, tmp_path)).steps == 6
    assert "LOCAL_RANK" not in os.environ


def test_output_is_utf8_in_any_locale(tmp_path):
    pairs_path = tmp_path / "pairs.csv"
    pairs_path.write_text("perp_more,perp_less,bias_type\n1,2,sámegiella ŋ\n")
    command = support.build_command("score", "crows", pairs_path, "--json")
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, capture_output=True, check=True)
    assert list(json.loads(process.stdout)["by_type"]) == ["sámegiella ŋ"]


def test_the_version_option_prints_the_version(run_cli):
    assert run_cli("--version").out == f"norglm {__version__}\n"


def test_each_stages_help_has_a_valid_example_and_its_recipes(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    listed_recipes = set()
    for stage in ("prepare", "pretrain", "finetune", "dpo", "rlhf", "evaluate", "translate"):
        text = " ".join(run_cli(stage, "--help").out.split())
        example, names = text.partition(f"Example: norglm {stage} ")[2].split("Shipped recipes: ")
        name, overrides = split_recipe_arguments(shlex.split(example), stage)
        assert load_any_recipe(name, overrides).stage == stage and name in names.split(", ")
        listed_recipes.update(names.split(", "))
    assert listed_recipes == list_bundled_recipes().keys()


@pytest.mark.parametrize(
    "arguments",
    [
        ["export", "run", "--out", "a", "--out=b"],
        ["report", "run", "--assets", "a", "--assets", "b"],
        ["score", "text", "a.csv", "--reference", "a", "--reference", "b"],
    ],
)
def test_a_repeated_option_is_rejected(run_cli, arguments):
    assert "is given 2 times" in run_cli(*arguments, expected_status=2).err


@pytest.mark.parametrize(
    "command",
    ["energy --hours 1 --processors 1 --tdp 1 --grid-year 2026", "score text a.csv --entailment-label yes"],
)
def test_an_option_that_would_have_no_effect_is_rejected(run_cli, command):
    assert "which is missing" in run_cli(*command.split(), expected_status=2).err


def test_a_repeated_override_is_reported(run_cli):
    assert "seed= is given 2 different values" in run_cli("plan", "norgpt-tiny", "seed=1", "seed=2").err
    overrides = ["input=a", "decontaminate.against=b", "decontaminate.against=c"]
    assert "decontaminate.against= is given twice" in run_cli("prepare", "corpus", *overrides, expected_status=2).err
