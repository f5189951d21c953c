"""Validation data and evaluations are checked against what a run and its ancestors trained on."""

import json
import shutil
from pathlib import Path

import pytest

from norglm import api
from norglm.config.loader import load_config
from norglm.finetune import ancestry
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import build_dataset, find_dataset_files
from norglm.finetune.splitting import SplitPolicy
from norglm.finetune.stage import run_finetuning
from norglm.run.publishing import copy_for_publishing
from norglm.tasks.overlap import Overlap, TrainingExamples, compute_fingerprint
from tests.evaluate.support import build_small_arguments as build_evaluation_arguments
from tests.evaluate.support import evaluate_arguments
from tests.finetune import support
from tests.finetune.support import NEWS_ITEMS, write_rows
from tests.fixtures import released

TOKENIZER = support.build_tokenizer()
ROWS = [{"article": f"Sak {index}: {item['text'][:40]}", "summary": "Kort."} for index, item in enumerate(NEWS_ITEMS)]
NO_OVERLAP = Overlap(count=0, is_complete=True)


def respace_rows(rows):
    return [{"article": row["article"].upper().replace(" ", "\xa0 "), "summary": "Annet"} for row in rows]


def get_fingerprints(rows):
    return [compute_fingerprint({"article": row["article"]}) for row in rows]


def build_split_dataset(directory, rows, *overrides, validation_rows=(), ancestor_rows=(), version=2):
    all_overrides = [f"data={write_rows(directory / 'a.jsonl', rows)}", "task.max_tokens=400", *overrides]
    if validation_rows:
        all_overrides.append(f"validation.data={write_rows(directory / 'b.jsonl', validation_rows)}")
    recipe = load_config(FinetuneRecipe, "lora-summarization", all_overrides)
    policy = SplitPolicy(version, TrainingExamples().add_fingerprints(get_fingerprints(ancestor_rows)))
    return build_dataset(recipe, recipe.task, find_dataset_files(recipe), TOKENIZER, policy)


def test_duplicates_stay_in_one_split_in_new_runs(tmp_path):
    rows = ROWS + respace_rows(ROWS)
    dataset = build_split_dataset(tmp_path, rows, "validation.share=0.1")
    assert (len(dataset.train), len(dataset.validation), dataset.overlap) == (72, 8, NO_OVERLAP)
    assert build_split_dataset(tmp_path, rows, "validation.share=0.1", version=1).overlap.count > 0


def test_data_without_duplicates_has_the_same_split_in_both_versions(tmp_path):
    assert (
        build_split_dataset(tmp_path, ROWS).compute_fingerprint()
        == build_split_dataset(tmp_path, ROWS, version=1).compute_fingerprint()
    )


def test_validation_inputs_are_removed_from_training_or_counted(tmp_path):
    dataset = build_split_dataset(tmp_path, ROWS, validation_rows=respace_rows(ROWS[:10]))
    assert (len(dataset.train), dataset.counts.left_out, dataset.overlap) == (30, {"in_validation": 10}, NO_OVERLAP)
    dataset = build_split_dataset(tmp_path, ROWS[:35], validation_rows=ROWS)
    assert (len(dataset.validation), dataset.counts.left_out, dataset.overlap) == (5, {"trained_on": 35}, NO_OVERLAP)
    dataset = build_split_dataset(tmp_path, ROWS, validation_rows=respace_rows(ROWS))
    assert (len(dataset.train), dataset.overlap.count) == (40, 40)


def test_validation_excludes_what_an_ancestor_trained_on(tmp_path):
    dataset = build_split_dataset(tmp_path, ROWS, "validation.share=0.25", ancestor_rows=respace_rows(ROWS[3:]))
    assert {example.fingerprint for example in dataset.validation} == set(get_fingerprints(ROWS[:3]))
    dataset = build_split_dataset(tmp_path, ROWS[10:], validation_rows=ROWS[:10], ancestor_rows=ROWS[:4])
    assert (len(dataset.validation), dataset.counts.left_out, dataset.overlap) == (6, {"trained_on": 4}, NO_OVERLAP)
    assert build_split_dataset(tmp_path, ROWS, "validation.share=0.25", ancestor_rows=ROWS).overlap.count == 10


def test_fingerprints_reach_descendants_and_evaluations_but_not_published_copies(get_base_model, tmp_path):
    def finetune_on_rows(name, model, rows):
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        arguments = support.build_small_arguments("lora-summarization", model, data, tmp_path / name, "train.steps=1")
        return run_finetuning(support.load_finetune_recipe(arguments))

    first = finetune_on_rows("first", get_base_model("gpt2"), ROWS[:20])
    shutil.copytree(tmp_path / "first/model", tmp_path / "copy")
    shutil.rmtree(tmp_path / "first")
    second = finetune_on_rows("second", tmp_path / "copy", ROWS[20:30])
    expected = Overlap(count=first.examples.train + second.examples.train, is_complete=True)
    data = write_rows(tmp_path / "test.jsonl", respace_rows(ROWS))
    result = evaluate_arguments(build_evaluation_arguments(tmp_path / "second/adapter", tmp_path, f"data={data}"))
    assert result.tasks["summarization"].overlap == expected
    report = api.report(tmp_path / "run", out=tmp_path / "report.html")
    for text in (result.format_summary(), (tmp_path / "second/adapter/README.md").read_text(), report.read_text()):
        assert f"{expected.count} of the examples are also trained on" in text
    copy_for_publishing(tmp_path / "second/model", tmp_path / "published")
    assert ancestry.load_training_examples(str(tmp_path / "published")) == TrainingExamples(is_complete=False)


@pytest.mark.parametrize("change", ["none", "edit", "delete"])
def test_a_released_runs_examples_are_derived_only_from_unchanged_data(tmp_path, change):
    released.extract_archive(tmp_path)
    path = Path(tmp_path, "articles.jsonl")
    rows = list(map(json.loads, path.read_bytes().splitlines()))
    if change == "edit":
        write_rows(path, rows[1:])
    elif change == "delete":
        path.unlink()
    train_count = json.loads((tmp_path / "complete/finetune/result.json").read_bytes())["examples"]["train"]
    training_examples = ancestry.load_training_examples(str(tmp_path / "complete/finetune/model"))
    expected = Overlap(count=train_count, is_complete=True) if change == "none" else Overlap()
    assert training_examples.count_overlap(get_fingerprints(rows)) == expected
