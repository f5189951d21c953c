import json
import re
import runpy

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from norglm.config.fields import iterate_keys
from norglm.config.loader import load_config
from norglm.config.serialization import dump_recipe, flatten_tree
from norglm.corpus.config import CorpusRecipe
from norglm.errors import UserError
from norglm.pretrain.config import PretrainRecipe
from norglm.registry import load_any_recipe
from norglm.slurm.config import ClusterConfig
from tests.support import ROOT


def load_recipe(name, *overrides):
    return load_config(PretrainRecipe, name, overrides)


def test_extends_merges_sections_and_overrides_have_precedence(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: norgpt-tiny\ntrain: {steps: 7}\nseed: 3\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\noptimizer:\n  lr: 1e-4\n")
    recipe = load_recipe(tmp_path / "mine.yaml", "seed=5")
    assert (recipe.total_steps, recipe.train.batch_size, recipe.seed) == (7, 8, 5)
    assert (recipe.optimizer.lr, recipe.optimizer.name) == (1e-4, "muon")


@pytest.mark.parametrize("text", ["no", "1.10", "2027-13-02", "12:00:00", "on", "blåbær"])
def test_ambiguous_yaml_scalars_round_trip_through_files_and_overrides(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(f"extends: norgpt-tiny\nwandb:\n  name: {text}\n")
    from_file = load_recipe(tmp_path / "mine.yaml")
    assert from_file.wandb.name == text
    assert load_recipe("norgpt-tiny", f"wandb.name={text}") == from_file
    (tmp_path / "dumped.yaml").write_text(dump_recipe(from_file))
    assert load_recipe(tmp_path / "dumped.yaml") == from_file
    assert yaml.safe_load(dump_recipe(from_file)) == from_file.model_dump(mode="json")


@pytest.mark.parametrize("text", ["007", "1e3", "a #1", "a: b", "*.txt", "x=y", "2027-01-02", "[ab]*.txt"])
def test_a_path_override_is_not_parsed(tmp_path, text):
    overridden = load_recipe("norgpt-tiny", f"out={text}")
    (tmp_path / "dumped.yaml").write_text(dump_recipe(overridden))
    assert overridden.out == load_recipe(tmp_path / "dumped.yaml").out == text


def test_overrides_are_typed_by_the_schema():
    recipe = load_recipe("norgpt-tiny", "train.tokens=1E6", "zero.stage=3", "zero.offload=true")
    assert (recipe.total_steps, recipe.zero.stage, recipe.zero.offload) == (245, 3, True)
    assert load_config(CorpusRecipe, "corpus", ["input=[a.txt, 'b/*.txt']"]).input == ["a.txt", "b/*.txt"]


def test_dotted_keys_empty_sections_and_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    text = "extends: norgpt-tiny\ntrain.steps: 5\noptimizer:\n  # lr: 1\nout: ${SCRATCH}/a\n"
    (tmp_path / "mine.yaml").write_text(text)
    assert load_recipe(tmp_path / "mine.yaml") == load_recipe("norgpt-tiny", "train.steps=5", "out=/scratch/a")


def test_an_inherited_alternative_is_replaced_but_one_in_the_same_file_is_not(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: norgpt-tiny\ntrain.steps: 5\ntrain.tokens: 9000\n")
    (tmp_path / "mine.yaml").write_text("extends: base\ntrain.tokens: 7000\n")
    base = load_recipe(tmp_path / "base.yaml").train
    child = load_recipe(tmp_path / "mine.yaml").train
    assert (base.steps, base.tokens, child.steps, child.tokens) == (5, 9000, None, 7000)


def test_a_template_override_in_braces_is_not_parsed_as_a_mapping():
    assert load_any_recipe("lora-summarization", ["task.prompt={article}"]).task.prompt == "{article}"
    assert load_any_recipe("nlebench", ["model=a/b", "multi_qa.summary={article}"]).multi_qa.summary == "{article}"


@pytest.mark.parametrize("options_key", ["slurm:\n  options:", "slurm.options:"])
def test_a_slurm_option_without_a_value_is_kept(tmp_path, options_key):
    (tmp_path / "mine.yaml").write_text(f"extends: corpus\ninput: a.txt\n{options_key}\n    exclusive:\n")
    assert load_config(CorpusRecipe, tmp_path / "mine.yaml").slurm.options == {"exclusive": None}


def test_a_repeated_input_override_is_rejected():
    with pytest.raises(UserError, match="given twice"):
        load_config(CorpusRecipe, "corpus", ["input=a.txt", "input=b.txt"])


def test_a_byte_order_mark_and_crlf_are_accepted(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("\ufeffextends: norgpt-tiny\r\n\r\nout: kjøring\r\n".encode())
    assert load_recipe(tmp_path / "mine.yaml") == load_recipe("norgpt-tiny", "out=kjøring")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "unknown key train.step. Did you mean train.steps?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("phases.late=null", "phases.late=null removes nothing"),
        ("train.steps=many", "train.steps should be a valid integer"),
        ("train.steps=0", "train.steps should be greater than 0"),
        ("train.steps=1.5", "train.steps should be a valid integer"),
        ("train.steps=null", "set steps or tokens"),
        ("optimizer.lr=nan", "optimizer.lr should be a finite number"),
        ("optimizer=muon", "optimizer is a section"),
        ("precision=fp16", "precision should be 'auto', 'bf16' or 'fp32'"),
        ("zero.stage=0", "zero.stage should be greater than or equal to 1"),
        ("architecture.heads=5", "width 128 should be a multiple of heads 5"),
        ("schedule.final_lr=1", "should not exceed optimizer.lr"),
        ("steps", "is not a key=value setting"),
    ],
)
def test_the_error_for_an_invalid_override_names_the_key(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe("norgpt-tiny", override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train: [1\n", "not valid YAML"),
        (b"seed: 1\nseed: 2\n", "duplicate key"),
        (b"out: kj\xf8ring\n", "UTF-8"),
        (b"", "should contain `key: value` lines"),
        (b"extends: mine.yaml\n", "extends itself"),
        (b"extends: nothing\n", "no recipe nothing"),
        (b"extends: corpus\n", "a recipe for `norglm prepare`"),
        (b"out: here\n", "data is missing"),
        (b"extends: norgpt-tiny\ntrain: {steps: true}\n", "should be a valid integer"),
        (b"extends: norgpt-tiny\noptimizer: {lr: true}\n", "should be a valid number"),
        (b"extends: norgpt-tiny\nout: ${NORGLM_UNSET}/a\n", "which is not set"),
        (b"input: *.txt\n", "Quote a value"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_cause(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe(tmp_path / "mine.yaml")


def test_the_reference_page_is_up_to_date():
    expected = runpy.run_path(str(ROOT / "docs" / "reference.py"))["render_page"]()
    assert expected == (ROOT / "docs" / "reference.md").read_text(), "Run python docs/reference.py"


def test_every_key_of_a_site_is_documented():
    page = (ROOT / "docs" / "clusters.md").read_text()
    assert [key for key, _, _ in iterate_keys(ClusterConfig) if f"`{key.removeprefix('prepare.')}`" not in page] == []


def test_extends_prefers_a_sibling_file_other_than_the_child(tmp_path):
    (tmp_path / "norgpt-tiny.yaml").write_text("extends: norgpt-tiny\nseed: 7\n")
    (tmp_path / "mine.yaml").write_text("extends: norgpt-tiny\n")
    assert load_recipe(tmp_path / "mine.yaml") == load_recipe("norgpt-tiny", "seed=7")


@pytest.mark.parametrize("name", ["norgpt-369m", "norgpt-3b", "norllama-3b", "norgpt-23b"])
def test_a_fast_recipe_has_the_papers_model_and_tokens_and_fits_its_gpus(run_cli, name):
    paper = load_recipe(name)
    fast = load_recipe(f"{name}-fast")
    assert fast.architecture.model_copy(update={"init": "stock"}) == paper.architecture
    assert (fast.train.tokens, fast.plan) == (paper.train.tokens, paper.plan)
    assert json.loads(run_cli("plan", f"{name}-fast", "--json").out)["fits"]


_TEXT = st.text(st.characters(codec="utf-8"), min_size=1).filter(
    lambda text: text not in ("null", "~") and text[0] + text[-1] not in ("[]", "{}")
)
_SETTINGS = {
    "wandb.name": _TEXT,
    "seed": st.integers(0, 2**32 - 1),
    "train.steps": st.integers(1, 10**12),
    "optimizer.lr": st.floats(1e-12, 10),
    "zero.offload": st.booleans(),
}


@hypothesis_settings(max_examples=30)
@given(st.fixed_dictionaries({}, optional=_SETTINGS))
def test_overrides_keyword_arguments_and_dumped_recipes_are_equivalent(tmp_path_factory, settings):
    from_overrides = load_recipe("norgpt-tiny", *(f"{key}={value}" for key, value in settings.items()))
    assert settings.items() <= dict(flatten_tree(from_overrides.model_dump())).items()
    assert load_config(PretrainRecipe, "norgpt-tiny", **settings) == from_overrides
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    path.write_text(dump_recipe(from_overrides), encoding="utf-8")
    assert load_recipe(path) == from_overrides


def test_numpy_values_are_accepted_and_other_objects_and_large_files_are_rejected(tmp_path):
    assert load_config(PretrainRecipe, "norgpt-tiny", train={"steps": np.int64(7)}).total_steps == 7
    with pytest.raises(UserError, match="out"):
        load_config(PretrainRecipe, "norgpt-tiny", out=object())
    (tmp_path / "corpus.jsonl").write_text("{}\n" * 400_000)
    with pytest.raises(UserError, match="is not a recipe"):
        load_recipe(tmp_path / "corpus.jsonl")


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("norgpt-tiny", "optimizer.learning_rate", "optimizer.lr"),
        ("norgpt-tiny", "architecture.hidden_size", "architecture.width"),
        ("norgpt-tiny", "n_layer", "architecture.layers"),
        ("norgpt-tiny", "train.max_grad_norm", "optimizer.clip"),
        ("lora-summarization", "lora.r", "lora.rank"),
        ("lora-summarization", "max_length", "task.max_tokens"),
        ("rlhf_summ", "rl.learning_rate", "rl.lr"),
        ("nlebench", "tasks.boolq.max_new_tokens", "tasks.NAME.new_tokens"),
    ],
)
def test_a_transformers_name_suggests_the_equivalent_key(name, key, expected):
    with pytest.raises(UserError, match=f"Did you mean {expected}\\?"):
        load_any_recipe(name, [f"{key}=1"])
