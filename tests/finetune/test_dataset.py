"""Reading, tokenizing, splitting and sampling the fine-tuning data."""

import csv
import hashlib
import io
import json
import operator
import os
import sys
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import build_dataset, find_dataset_files
from norglm.finetune.sampler import EpochSampler, shard_batch
from tests import support as commands
from tests.finetune import support
from tests.finetune.support import NEWS_ITEMS, write_rows
from tests.support import serve_http

TOKENIZER = support.build_tokenizer()
ANSWERS = ["NA", "null", "1814", 'Ja; "to", sa hun', "007", "=1+1", "None", "N/A"]
ROWS = [{"article": item["text"], "summary": answer} for item, answer in zip(NEWS_ITEMS, ANSWERS, strict=False)]


def load_dataset(data, *overrides, recipe_name="lora-summarization"):
    recipe = load_config(FinetuneRecipe, recipe_name, [f"data={data}", "task.max_tokens=400", *overrides])
    return build_dataset(recipe, recipe.task, find_dataset_files(recipe), TOKENIZER)


def decode_answers(examples):
    return [TOKENIZER.decode(example.token_ids[-example.answer_length : -1]).strip() for example in examples]


def format_table(separator=",", title_rows=(), header=("article", "summary"), **options):
    text = io.StringIO()
    rows = [list(row.values()) for row in ROWS]
    all_rows = [*title_rows, header, *rows[:3], [], ["", ""], *rows[3:]]
    csv.writer(text, delimiter=separator, **options).writerows(all_rows)
    return text.getvalue()


def write_workbook(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Les meg", "først"])
    sheet = workbook.create_sheet("Data")
    for row in (["Sammendrag 2026"], [], [None, "Article", "Summary"], *([None, *row.values()] for row in ROWS)):
        sheet.append(row)
    sheet["C6"] = 1814
    sheet["C9"].data_type = "s"
    workbook.save(path)


FILE_WRITERS = {
    "a.csv": lambda path: path.write_text(format_table()),
    "a.tsv": lambda path: path.write_text(format_table("\t", lineterminator="\n")),
    "norsk.CSV": lambda path: path.write_text(
        format_table(";", [["Sammendrag, 2026"], []], (" Article", "POSITIVE_SAMPLE")), "utf-8-sig", newline="\r\n"
    ),
    "list.json": lambda path: path.write_text(json.dumps(ROWS), "utf-8-sig"),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS}, indent=2)),
    "one-line.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "lines.json": lambda path: write_rows(path, ROWS),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
    "a.xlsx": write_workbook,
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_every_file_format_gives_the_same_examples(tmp_path, name):
    expected = load_dataset(write_rows(tmp_path / "clean.jsonl", ROWS))
    assert sorted(decode_answers(expected.train + expected.validation)) == sorted(ANSWERS)
    FILE_WRITERS[name](tmp_path / name)
    assert load_dataset(tmp_path / name).compute_fingerprint() == expected.compute_fingerprint()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "tekst,summary\na,b\n", "has no column article. It has: tekst, summary. Rename one"),
        ("a.csv", "article,summary\n", "has no rows"),
        ("a.csv", "article,summary\na,b\nc,d,e\nf,g\n", "line 3: it has more cells"),
        ("a.csv", "article,summary\na,b\n", "too few distinct rows"),
        ("a.txt", "article,summary\na,b\n", "rename it to end in .csv"),
        ("a.jsonl", '{"article": "a", "summary": "b"}\nnei\n', "line 2: it is not a JSON object"),
        ("a.jsonl", '{"article": "a", "summary": {"text": "b"}}\n', r"summary is an object with the keys text"),
        ("a.jsonl", '{"article": "a\\ud800", "summary": "b"}\n', "article is not text"),
        ("a.json", '[{"article": "a",\n', "line 2: it is not valid JSON"),
        ("a.xlsx", "not a workbook", "is corrupt"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path / name)


def test_every_row_is_accounted_for(tmp_path):
    unusable_rows = [{"article": "a", "summary": " "}, {"summary": "b"}, {"article": "c", "summary": "ord " * 400}]
    dataset = load_dataset(
        write_rows(tmp_path / "a.jsonl", [*ROWS, *unusable_rows, {"article": "ord " * 400, "summary": "d"}])
    )
    skipped = {"empty_summary": 1, "empty_article": 1, "too_long": 1}
    assert dataset.counts.model_dump() == {"read": 12, "train": 8, "held_out": 1, "cut": 1, "left_out": skipped}
    assert "Skipped 1, where summary is empty. The first is " + str(tmp_path / "a.jsonl, line 9.") in dataset.notes


def test_too_many_rows_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("norglm.finetune.dataset.MAX_ROWS", 7)
    with pytest.raises(UserError, match="has over 7 rows"):
        load_dataset(write_rows(tmp_path / "a.jsonl", ROWS))


def test_an_articles_questions_are_held_out_together(tmp_path):
    rows = [
        {"context": item["text"], "question": pair["question"], "answers": [{"text": pair["answer"]}]}
        for item in NEWS_ITEMS
        for pair in item["questions"]
    ]
    dataset = load_dataset(write_rows(tmp_path / "a.jsonl", rows), "validation.share=0.25", recipe_name="norquad")

    def decode_articles(examples):
        return {TOKENIZER.decode(example.token_ids).partition("Spørsmål")[0] for example in examples}

    train = decode_articles(dataset.train)
    validation = decode_articles(dataset.validation)
    assert (len(train), len(validation), train & validation) == (30, 10, set())


def test_the_test_files_of_a_directory_are_never_read(tmp_path):
    directory = tmp_path / "test-data"
    directory.mkdir()
    write_rows(directory / "train_set.json", ROWS[:5])
    write_rows(directory / "val.jsonl", ROWS[5:])
    (directory / "test.jsonl").write_text("not even JSON")
    dataset = load_dataset(directory)
    assert (decode_answers(dataset.train), sorted(decode_answers(dataset.validation))) == (
        ANSWERS[:5],
        sorted(ANSWERS[5:]),
    )


def test_ambiguous_training_files_are_rejected(tmp_path):
    for name, rows in {"treningsdata": ROWS[:5], "testdata": ROWS[5:]}.items():
        write_rows(tmp_path / f"{name}.jsonl", rows)
    assert load_dataset(tmp_path).counts.read == 5
    with pytest.raises(UserError, match="has no validation split"):
        load_dataset(tmp_path, f"validation.data={tmp_path}")
    with pytest.raises(UserError, match="is validation or test data"):
        load_dataset(tmp_path, f"validation.data={tmp_path}/treningsdata.jsonl")
    write_rows(tmp_path / "protester.jsonl", ROWS)
    with pytest.raises(UserError, match=r"protester\.jsonl is named for no split"):
        load_dataset(tmp_path)


def test_labels_are_matched_by_any_alias(tmp_path):
    labels = [True, "FALSE", 1, 0.0, "Ja", "1.0"]
    rows = [{"passage": f"p{index}", "question": "q", "label": label} for index, label in enumerate(labels)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    dataset = load_dataset(data, f"validation.data={write_rows(tmp_path / 'b.jsonl', rows)}", recipe_name="lora-boolq")
    assert [example.label for example in dataset.train] == [1, 0, 1, 0, 1, 1]
    rows = [
        {"text": f"t{index}", "label": label}
        for index, label in enumerate(["Positiv", "negativ", "POSITIV", "Positiv"])
    ]
    assert load_dataset(write_rows(data, rows), recipe_name="sentiment").task.class_names == ["negativ", "Positiv"]


def test_numeric_entailment_labels_need_explicit_aliases(tmp_path):
    data = write_rows(
        tmp_path / "a.jsonl", [{"premise": f"p{index}", "hypothesis": "h", "label": 0} for index in range(3)]
    )
    with pytest.raises(UserError, match="line 1: the label '0' is none of not_entailment, entailment"):
        load_dataset(data, recipe_name="lora-qnli")
    assert load_dataset(data, "task.labels=[nei|1, ja|0]", recipe_name="lora-qnli").train[0].label == 1


def test_each_epoch_uses_each_example_once_on_any_number_of_ranks(tmp_path):
    train = load_dataset(support.write_summarization_data(tmp_path)).train
    sampler = EpochSampler(train, 8, seed=0)
    samples = [example for step in range(1, 11) for example in sampler.get_batch(step)]
    get_location = operator.attrgetter("source_location")
    first_epoch = list(map(get_location, samples[: len(train)]))
    second_epoch = list(map(get_location, samples[len(train) : 2 * len(train)]))
    assert first_epoch != second_epoch
    assert sorted(first_epoch) == sorted(second_epoch) == sorted(map(get_location, train))
    assert sampler.count_tokens_through(10) == sum(len(example.token_ids) for example in samples)

    shards = [shard_batch(samples[:7], rank, world_size=3, micro_batch_size=2) for rank in range(3)]
    assert [list(map(len, shard)) for shard in shards] == [[2, 1], [2, 0], [2, 0]]
    sharded_examples = [example for shard in shards for micro_batch in shard for example in micro_batch]
    assert sorted(map(get_location, sharded_examples)) == sorted(first_epoch[:7])


def test_finding_the_data_files_does_not_import_transformers():
    script = "import sys, norglm.finetune.dataset; print({'torch', 'transformers'} & sys.modules.keys())"
    assert commands.run_command([sys.executable, "-c", script]).stdout == "set()\n"


def test_a_hub_dataset_keeps_its_test_rows_and_is_found_again_offline(get_base_model, tmp_path, run_cli, monkeypatch):
    rows = [
        {"instruction": item["summary"], "input": "", "output": str(index)}
        for index, item in enumerate(NEWS_ITEMS[:20])
    ]
    hub_files = {"norwegian_alpaca.json": json.dumps(rows).encode(), "README.md": b"# Alpaca"}
    commit = "a" * 40
    file_listing = [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in hub_files.items()
    ]
    siblings = [{"rfilename": name} for name in hub_files]
    repository_info = {"id": "NbAiLab/norwegian-alpaca", "sha": commit, "siblings": siblings}

    class MockHub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            if "/resolve/" in path:
                body = hub_files[path.rpartition("/")[2]]
            else:
                body = json.dumps(file_listing if "/tree/" in path else repository_info).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *unused):
            pass

    # huggingface_hub reads its endpoint at import, so the download needs a new process.
    script = (
        "from norglm.tasks.sources import find_splits; dataset = find_splits('data', 'NbAiLab/norwegian-alpaca'); "
        "print(dataset.test_ratio, *(file.name for file in dataset.splits['train']))"
    )
    with serve_http(MockHub) as server:
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        output = commands.run_command([sys.executable, "-c", script], env=environment).stdout
    assert output == "0.2 norwegian_alpaca.json\n"

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    arguments = ["lora-instruction", f"model={get_base_model('gpt2')}", f"out={tmp_path}/run", "--json"]
    counts = json.loads(run_cli("finetune", *arguments).out)["examples"]
    assert (counts["read"], counts["left_out"], counts["train"] + counts["held_out"]) == (20, {"test": 4}, 16)
