"""Nested records, lists of answers, class labels and the names of splits."""

import json

import datasets
import pytest

from norglm.errors import UserError
from norglm.io.remote_files import describe_local_file
from norglm.tasks import reading, sources
from norglm.tasks.config import Task
from tests.finetune.support import write_rows
from tests.finetune.test_dataset import ROWS, decode_answers, load_dataset


def read_qa_rows(path, answer="answers.0.text"):
    return list(reading.read_rows(Task(prompt="{context} {question}", answer=answer), describe_local_file(path)))


@pytest.mark.parametrize("indent", [None, 1])
def test_squad_files_give_a_row_per_question(tmp_path, indent):
    def build_paragraph(name):
        questions = [{"question": f"{name}{index}?", "answers": [{"text": f"{name}{index}"}]} for index in range(2)]
        return {"context": name, "qas": questions}

    articles = [{"title": "t", "paragraphs": list(map(build_paragraph, names))} for names in ("ab", "c")]
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"version": "1", "data": articles}, indent=indent))
    expected = [
        ({"context": name, "question": f"{name}{index}?"}, f"{name}{index}") for name in "abc" for index in "01"
    ]
    assert [(row.fields, row.target) for row in read_qa_rows(path)] == expected


@pytest.mark.parametrize("value", [[{"text": "en"}, {"text": "to"}], {"text": ["en", "to"], "answer_start": [0, 3]}])
@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("answers.0.text", ("en", ())),
        ("answers.-1.text", ("to", ())),
        ("answers.-3.text", ("", ())),
        ("answers.text", ("en", ("to",))),
        ("answers.text.lines", ("en\nto", ())),
    ],
)
def test_paths_into_lists(tmp_path, value, column, expected):
    (row,) = read_qa_rows(
        write_rows(tmp_path / "a.jsonl", [{"context": "c", "question": "q", "answers": value}]), column
    )
    assert (row.target, row.alternatives) == expected


def test_the_first_of_several_answers_is_trained_on(tmp_path):
    rows = [row | {"summary": [row["summary"], "et annet"]} for row in ROWS]
    dataset = load_dataset(write_rows(tmp_path / "a.jsonl", rows))
    assert sorted(decode_answers(dataset.train + dataset.validation)) == sorted(row["summary"] for row in ROWS)
    assert "8 rows have a list of answers. The first of each is trained on." in dataset.notes
    with pytest.raises(UserError, match="line 1: label has 2 labels"):
        load_dataset(write_rows(tmp_path / "b.jsonl", [{"text": "t", "label": ["a", "b"]}]), recipe_name="sentiment")


@pytest.mark.parametrize(
    ("names", "overrides", "classes", "expected"),
    [
        (["sport", "kultur"], [], ["sport", "kultur"], [0, 1, 1]),
        (["1", "2"], [], ["1", "2"], [0, 1, 1]),
        (["sport", "kultur"], ["task.labels=[kultur, sport]"], ["kultur", "sport"], [1, 0, 0]),
        (["sport", "kultur"], ["task.labels=[b|1, a|0]"], ["b", "a"], [1, 0, 0]),
    ],
)
def test_class_labels_have_names_and_minus_one_is_unlabelled(tmp_path, names, overrides, classes, expected):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
    for split in ("train", "validation"):
        split_dataset = datasets.Dataset.from_dict({"text": list("abcd"), "label": [0, 1, -1, 1]}, features)
        split_dataset.to_parquet(tmp_path / f"{split}.parquet")
    dataset = load_dataset(tmp_path, *overrides, recipe_name="sentiment")
    assert (dataset.task.class_names, [example.label for example in dataset.train]) == (classes, expected)
    assert dataset.counts.left_out == {"empty_label": 2}


def test_skipping_most_rows_is_an_error(tmp_path):
    rows = [*ROWS, *[{"article": "a", "summary": "ord " * 400}] * 9]
    with pytest.raises(UserError, match=r"9 of 17 rows would be skipped \(9 too_long\).* Raise task.max_tokens"):
        load_dataset(write_rows(tmp_path / "a.jsonl", rows))


def find_splits_of_empty_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return sources.find_splits("data", str(directory))


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "sport.csv test-av-sykler.csv trening-og-helse.csv val-2019.csv"},
        {"train": "nyheter.csv", "validation": "val.csv", "test": "nyheter_test.csv.gz"},
        {"train": "saker.csv", "test": "test_saker.csv"},
        {"train": "saker.csv", "test": "test/a.csv test-00000-of-00002.parquet test_1.csv testsett.csv"},
        {"train": "train_2020.csv", "validation": "dev_2021.csv", "test": "test_matched.csv"},
        {"validation": "dev-v1.1.json", "test": "test-v1.1.json"},
    ],
)
def test_only_split_names_count_as_splits(tmp_path, expected):
    splits = find_splits_of_empty_files(tmp_path, " ".join(expected.values()).split()).splits
    actual = {split: {file.location.removeprefix(f"{tmp_path}/") for file in files} for split, files in splits.items()}
    assert actual == {split: set(names.split()) for split, names in expected.items()}


def test_every_files_role_is_reported(tmp_path):
    for name, rows in {"a": ROWS[:3], "b": ROWS[3:5], "dev": ROWS[5:], "test": ROWS}.items():
        write_rows(tmp_path / f"{name}.jsonl", rows)
    assert {"Training: a.jsonl, b.jsonl", "Validation: dev.jsonl", "Not read: test.jsonl"} <= {
        *load_dataset(tmp_path).notes
    }


ALPACA_JSON = "alpaca_data_cleaned_norwegian-bokmaal.json"
ALPACA_SHARD = "data/train-00000-of-00001-0a1b.parquet"


@pytest.mark.parametrize(
    ("directory", "names", "test_ratio"),
    [
        ("copy", [ALPACA_JSON], 0.2),
        ("copy", [ALPACA_SHARD, ALPACA_JSON], 0.2),
        ("norwegian-alpaca", [ALPACA_SHARD], 0.2),
        ("datasets--NbAiLab--norwegian-alpaca/snapshots/abc", [ALPACA_SHARD], 0.2),
        ("NO-Alpaca-Plus", [ALPACA_SHARD], 0),
    ],
)
def test_a_copy_of_no_alpaca_keeps_its_test_ratio(tmp_path, directory, names, test_ratio):
    dataset_splits = find_splits_of_empty_files(tmp_path / directory, names)
    assert [file.location for file in dataset_splits.splits["train"]] == [str(tmp_path / directory / names[0])]
    assert dataset_splits.test_ratio == test_ratio


def test_errors_name_the_tasks_key_prefix(tmp_path):
    class NamedTask(Task):
        @property
        def key_prefix(self):
            return "tasks.mine."

    file = describe_local_file(write_rows(tmp_path / "a.jsonl", ROWS))
    with pytest.raises(UserError, match=r"set tasks\.mine\.columns\.text=COLUMN"):
        reading.check_columns(NamedTask(prompt="{text}", answer="summary"), [file])
