"""The default command on all of NorEval's definitions. The datasets are synthetic, with the columns that they read."""

import importlib.util
import json

import datasets
import pytest

from norglm import api
from norglm.harness import backend
from norglm.harness.generation_options import parse_generation_options
from tests.harness.support import NOREVAL_DIRECTORY
from tests.harness.test_parity import needs_noreval

TEXT_COLUMNS = """
article best_answer context correct correct_text correction fact flores_passage id idiom_start incorrect_text mc_answer1
mc_answer2 mc_answer3 mc_answer4 prompt question question_stem response review sen source sourceString targetString text
text_nno text_nob text_sme wrong wrong_sen
""".split()
LIST_COLUMNS = ["accepted_completions", "correct_answers", "incorrect_answers", "summaries"]
FEATURE_VALUES = [
    f"{first} -> {second}"
    for values in ("123", ("SG", "DU", "PL"))
    for first in values
    for second in values
    if first != second
]


def build_row(index, choice_count):
    choices = [f"svar {letter}" for letter in "abcde"[:choice_count]]
    return (
        {name: f"{name[-3:]} er {index}" for name in TEXT_COLUMNS}
        | {name: ["Det er et svar", f"Nei {index}"] for name in LIST_COLUMNS}
        | {
            "answer": "B",
            "answers": {"text": ["svar"]},
            "choices": {"label": list("ABCDE"[:choice_count]), "text": choices},
            "correct_answer_num": "2",
            "correct_indices": [0, 1],
            "feature_vals": FEATURE_VALUES[index // 2],
            "language": ("nob", "nno")[index % 2],
            "mc1_targets": {"choices": choices, "labels": [1] + [0] * (choice_count - 1)},
            "sentiment": index % 2,
        }
    )


def build_dataset(path, **options):
    rows = [build_row(index, 5 if "commonsense" in path else 4) for index in range(2 * len(FEATURE_VALUES))]
    return datasets.DatasetDict(dict.fromkeys(["train", "validation", "test"], datasets.Dataset.from_list(rows)))


@pytest.mark.full
@needs_noreval
def test_every_task_is_scored_in_its_category_against_its_baseline(get_base_model, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", build_dataset)
    monkeypatch.setattr(
        backend,
        "parse_generation_options",
        lambda *arguments: parse_generation_options(*arguments)._replace(max_new_tokens=2),
    )
    settings = {"model": get_base_model("gpt2"), "tasks_path": NOREVAL_DIRECTORY, "limit": 2, "out": tmp_path}
    result = api.evaluate_noreval("noreval", *(f"{key}={value}" for key, value in settings.items()))

    metadata = json.loads((NOREVAL_DIRECTORY / "noreval_metadata.json").read_text())
    assert result.skipped_tasks == ([] if importlib.util.find_spec("errant") else ["ask_gec_nob"])
    assert {*result.tasks, *result.skipped_tasks} == set(metadata)
    for name, task in result.tasks.items():
        expected = metadata[name]
        assert (task.category, task.metric) == (expected["category"], expected["primary_metric"])
        assert sorted(task.variants) == sorted(expected["variants"])
        values = [metrics[task.metric] for metrics in task.variants.values()]
        value = sum(values) / len(values) if name.startswith("multiblimp") else max(values)
        baseline = expected["random_baseline"]
        assert task.normalized.value == pytest.approx(100 * (value - baseline) / (expected["max_score"] - baseline))
    assert list(result.tasks["norsumm_nob"].variants["norsumm_nob_p0"]) == [
        "rougeL_max",
        "rougeL_avg",
        "bleu_max",
        "bleu_avg",
    ]
    assert (result.release, result.overall, len(result.partial_averages)) == ("v1.3", None, 9)
