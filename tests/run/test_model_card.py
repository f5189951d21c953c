import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard

from norglm import api
from norglm.energy.records import compute_total_kwh, find_energy_directories, read_energy_records
from norglm.io.files import write_json_lines
from norglm.io.schemas import Manifest, RunInfo, RunResult
from norglm.io.tables import Table
from norglm.quickstart.sample import generate_news_item
from norglm.registry import load_any_recipe
from norglm.rlhf.result import PolicyResult
from norglm.run.comparison import group_by_validation_data
from norglm.run.directory import lock_run_directory
from norglm.run.model_card import add_scores, write_model_card
from tests import support
from tests.fixtures import released
from tests.pretrain.support import read_data_rows, read_metric_column

FINETUNE_OVERRIDES = ["task.columns.article=text", "train.steps=2", "train.batch_size=2", "data_licence=CC0"]


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cards")
    manifest = shutil.copytree(corpus, directory / "data") / "manifest.json"
    fields = {
        "licences": {"news": "<b>NLOD</b> | 2.0"},
        "domains": {"news": {"documents": 40, "most_frequent": {"avis.example": 40}}},
    }
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))
    write_json_lines(directory / "pairs.jsonl", map(generate_news_item, range(20)))
    api.pretrain(
        "norgpt-tiny",
        *support.build_small_overrides(directory / "data", directory / "base", "architecture.context=256"),
    )
    api.finetune(
        "lora-summarization",
        *FINETUNE_OVERRIDES,
        model=directory / "base",
        data=directory / "pairs.jsonl",
        out=directory / "finetuned",
    )
    return directory


@pytest.fixture
def runs_copy(runs, tmp_path):
    return shutil.copytree(runs, tmp_path / "runs")


@pytest.mark.parametrize(("export_name", "library"), [("model", "transformers"), ("adapter", "peft")])
def test_a_card_has_the_hubs_metadata_and_its_ancestors_data_and_energy(runs, export_name, library):
    card = ModelCard.load(runs / "finetuned" / export_name / "README.md")
    assert (card.data.language, card.data.library_name, card.data.base_model) == ("no", library, None)
    grams = 1000 * api.energy(runs / "finetuned", lineage=True).kg_co2e
    assert card.data.co2_eq_emissions["emissions"] == pytest.approx(grams, rel=1e-4)
    for text in (r"\<b\>NLOD\</b\> \| 2.0", "pairs.jsonl", "CC0", "lora.rank", "not measured yet", "from base"):
        assert text in card.text
    assert str(runs.parent) not in card.content


def test_a_descendants_card_states_the_training_data_after_the_corpus_is_deleted(runs_copy):
    card_path = runs_copy / "finetuned/model/README.md"
    manifest = Manifest.read(runs_copy / "data/manifest.json")
    result = json.loads((runs_copy / "finetuned/result.json").read_bytes())
    source_row, task_row = read_data_rows(card_path)
    assert source_row[:2] == ["base", "news"]
    assert source_row[3:] == [str(manifest.documents.kept), f"{manifest.count_tokens('train'):,}", "6,144", "nb 100.0%"]
    assert task_row == [
        "finetuned",
        "pairs.jsonl",
        "CC0",
        str(result["examples"]["train"]),
        "",
        f"{result['tokens']:,}",
        "",
    ]

    shutil.rmtree(runs_copy / "data")
    card_path.unlink()
    write_model_card(card_path.parent, runs_copy / "finetuned")
    assert read_data_rows(card_path) == [source_row, task_row]
    assert re.search(r"\| avis.example +\| +40 \|", card_path.read_text())
    assert re.search(r"Compute: .* of CPU core time .* Wh and ", card_path.read_text())


def test_finetuning_on_other_data_has_the_same_validation_key(runs, tmp_path):
    write_json_lines(tmp_path / "validation.jsonl", map(generate_news_item, range(100, 104)))
    for name, count in {"small": 6, "large": 8}.items():
        write_json_lines(tmp_path / f"{name}.jsonl", map(generate_news_item, range(count)))
        paths = {"model": runs / "base", "data": tmp_path / f"{name}.jsonl", "out": tmp_path / name}
        api.finetune("lora-summarization", *FINETUNE_OVERRIDES, f"validation.data={tmp_path}/validation.jsonl", **paths)
    directories = {"held_out": runs / "finetuned", "small": tmp_path / "small", "large": tmp_path / "large"}
    assert group_by_validation_data(directories) == [["small", "large"], ["held_out"]]


def test_the_card_of_an_earlier_finetuning_step_counts_its_tokens(runs, tmp_path):
    paths = {"model": runs / "base", "data": runs / "pairs.jsonl", "out": tmp_path}
    api.finetune("lora-summarization", *FINETUNE_OVERRIDES, "checkpoint.every=1", **paths)
    rows = read_data_rows(api.export(tmp_path, steps=[1]) / "README.md")
    assert rows[-1][5] == f"{read_metric_column(tmp_path, 'tokens')[0]:,}"


def test_a_released_card_gets_the_new_data_table(tmp_path):
    released.extract_archive(tmp_path)
    run_directory = tmp_path / "complete/finetune"
    write_model_card(run_directory / "model", run_directory)
    rows = read_data_rows(run_directory / "model/README.md")
    assert [(row[0], len(row)) for row in rows] == [("base", 7), ("base", 7), ("finetune", 7)]


def test_the_base_model_is_the_ancestor_on_the_hub(runs_copy):
    info_path = runs_copy / "base/run.json"
    RunInfo.read(info_path).model_copy(update={"hub_model": "lab/base"}).write(info_path)
    (runs_copy / "finetuned/model/README.md").unlink()
    write_model_card(runs_copy / "finetuned/model", runs_copy / "finetuned")
    assert ModelCard.load(runs_copy / "finetuned/model/README.md").data.base_model == "lab/base"
    (runs_copy / "finetuned/adapter/README.md").unlink()
    write_model_card(runs_copy / "finetuned/adapter", runs_copy / "finetuned")
    assert ModelCard.load(runs_copy / "finetuned/adapter/README.md").data.base_model is None


def test_an_export_has_a_card_even_if_its_corpus_is_corrupt(run_cli, runs_copy, tmp_path):
    next(runs_copy.glob("data/energy/*.json")).write_text("{")
    run_cli("export", runs_copy / "base", "--out", tmp_path / "exported")
    text = (tmp_path / "exported/README.md").read_text()
    assert "weights of step 6" in text and "could not be read" in text


def test_scores_are_added_once_and_edits_are_kept(runs_copy):
    path = runs_copy / "finetuned/model/README.md"
    path.write_text(path.read_text().replace("### Data", "Min egen tekst.\n\n### Data"))
    overrides = ["only=summarization", "tasks.summarization.columns.article=text", "mauve.featurizer=null", "limit=2"]
    overrides.append("tasks.summarization.new_tokens=4")
    for _ in range(2):
        result = api.evaluate(
            "nlebench",
            *overrides,
            model=runs_copy / "finetuned",
            data=runs_copy / "pairs.jsonl",
            out=runs_copy / "scores",
        )
    text = path.read_text()
    assert text.count("### Scores: summarization") == 1 and "Min egen tekst." in text and "not measured yet" not in text
    assert f"{result.tasks['summarization'].scores['perplexity']:.2f}" in text


def rerun_finetuning(run_directory, *overrides):
    return api.finetune(run_directory / "recipe.yaml", *overrides, out=run_directory)


def add_score_table(run_directory):
    add_scores(str(run_directory), run_directory, "task", Table("Scores: task", ["Metric", "Value"], [["f1", 77]]))


@pytest.mark.parametrize("is_from_release", [False, True])
def test_exporting_again_keeps_the_users_files_edits_and_scores(runs_copy, is_from_release):
    run_directory = runs_copy / "finetuned"
    add_score_table(run_directory)
    if is_from_release:
        shutil.rmtree(run_directory / ".cards")
        (run_directory / "model/.norglm-export.json").unlink()
    user_files = [run_directory / name / file for name in ("model", "adapter") for file in ("LICENSE", ".git/HEAD")]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (run_directory / "model/model-00001-of-00002.safetensors").write_text("obsolete")
    for path in (run_directory / "model/generation_config.json", run_directory / "model/config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"user_key": 1}))
    card_path = run_directory / "model/README.md"
    card_path.write_text(
        card_path.read_text().replace("tags:", "license: mit\ntags:").replace("### Data", "Hei.\n### Data")
    )

    rerun_finetuning(run_directory, "train.steps=3", "export_precision=bf16")

    assert [path.read_text() for path in user_files] == ["mine"] * 4
    assert [path.name for path in run_directory.glob("model/*.safetensors")] == ["model.safetensors"]
    assert json.loads((run_directory / "model/config.json").read_text())["dtype"] == "bfloat16"
    assert "user_key" in (run_directory / "model/config.json.previous").read_text()
    assert "user_key" in (run_directory / f"model/generation_config.json{'.previous' * is_from_release}").read_text()
    updated = ModelCard.load(card_path)
    assert updated.data.license == "mit" and "Hei.\n### Data" in updated.text
    assert re.findall(r"\| (?:train.steps|export_precision|f1) +\| +(\w+)", updated.text) == ["3", "bf16", "77"]
    assert updated.text.count("scores are of earlier weights") == 1 and "not measured yet" not in updated.text
    grams = 1000 * api.energy(run_directory, lineage=True).kg_co2e
    assert updated.data.co2_eq_emissions["emissions"] == pytest.approx(grams, rel=1e-4)
    add_score_table(run_directory)
    assert "earlier weights" not in card_path.read_text()


def test_a_finished_run_applies_new_metadata(runs_copy):
    run_directory = runs_copy / "finetuned"
    add_score_table(run_directory)
    (original_record,) = read_energy_records(run_directory)
    result = rerun_finetuning(
        run_directory, "data_licence=NLOD-2.0", f"energy.pue={2 * original_record.pue}", "energy.grid_intensity=400"
    )
    (updated_record,) = read_energy_records(run_directory)
    assert result.kwh == pytest.approx(2 * original_record.kwh) and updated_record.grid.intensity == 400
    for name in ("model/README.md", "adapter/README.md", "recipe.yaml"):
        assert "NLOD-2.0" in (run_directory / name).read_text() and "CC0" not in (run_directory / name).read_text()
    assert "earlier weights" not in (run_directory / "model/README.md").read_text()

    rerun_finetuning(run_directory, "energy.pue=1.1", "train.steps=3")  # Extended on another cluster.
    assert [record.pue for record in read_energy_records(run_directory)] == [updated_record.pue, 1.1]


def test_a_copy_for_publishing_has_no_local_path(run_cli, runs, tmp_path):
    run_cli("export", runs / "finetuned", "--out", tmp_path / "model")
    run_cli("export", runs / "finetuned/adapter", "--out", tmp_path / "adapter")
    run_cli("export", runs / "finetuned/adapter", "--out", tmp_path / "named", "--base-model", "lab/base")
    exported_files = support.read_directory_files(tmp_path)
    assert not [path for path, content in exported_files.items() if bytes(runs.parent) in content]
    for name in ("model/model.safetensors", "adapter/adapter_model.safetensors"):
        assert (tmp_path / name).read_bytes() == (runs / "finetuned" / name).read_bytes()
    assert json.loads((tmp_path / "named/adapter_config.json").read_text())["base_model_name_or_path"] == "lab/base"
    assert ModelCard.load(tmp_path / "named/README.md").data.base_model == "lab/base"
    assert "is not empty" in run_cli("export", runs / "finetuned", "--out", tmp_path / "model", expected_status=2).err


@pytest.mark.parametrize(
    ("best_step", "expected"),
    [(0, "Fine-tuned with.*fine-tuned model that RL started from, unchanged"), (4, "Tuned by RLHF.*of RL step 4")],
)
def test_an_rlhf_card_names_its_checkpoint(runs_copy, best_step, expected):
    run_directory = runs_copy / "finetuned"
    RunInfo.read(run_directory / "run.json").model_copy(update={"stage": "rlhf"}).write(run_directory / "run.json")
    result = PolicyResult(best_step=best_step, stopped_early=None, steps=5, skipped_steps=0, episodes_per_s=1)
    result.write(run_directory / "rl/result.json")
    write_model_card(run_directory / "model", run_directory)
    text = (run_directory / "model/README.md").read_text()
    assert re.search(expected, text, re.DOTALL) and ("RLHF" in text) == bool(best_step)


def test_a_finished_run_with_steps_applies_new_metadata_to_each(tmp_path, monkeypatch):
    released.extract_archive(tmp_path)
    monkeypatch.chdir(tmp_path)
    RunResult().write(tmp_path / "rlhf/result.json")
    with lock_run_directory(load_any_recipe("rlhf/recipe.yaml", ["energy.watts=50", "data_licence=NLOD-2.0"])):
        step_directories = find_energy_directories(tmp_path / "rlhf")
    assert len(step_directories) == 5
    assert {record.watts for path in step_directories for record in read_energy_records(path)} == {50}
    assert RunResult.read(tmp_path / "rlhf/result.json").kwh == compute_total_kwh(tmp_path / "rlhf")
    assert "NLOD-2.0" in (tmp_path / "rlhf/reward/model/README.md").read_text()
