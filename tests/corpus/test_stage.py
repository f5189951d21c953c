"""Input validation, and which steps a second launch repeats."""

import gzip
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from norglm.run.directory import lock_for_reading
from tests import support
from tests.corpus.support import (
    find_rewritten_files,
    get_modification_times,
    make_article,
    make_articles,
    read_corpus_files,
    read_manifest,
    write_jsonl,
)


def test_compressed_text_files_give_the_same_tokens_as_jsonl(run_prepare):
    run_prepare()
    for index in range(2):
        Path(f"text/{index}").mkdir(parents=True)
        content = " \r\n\r\n".join(map(make_article, range(100 * index, 100 * index + 100))).encode("utf-8-sig")
        Path(f"text/{index}/same-name.txt.gz").write_bytes(gzip.compress(content))
    Path("text/README.md").write_text("Not a document")
    assert "README.md" in run_prepare("input=text", "out=text/data").err
    assert read_manifest("text/data").fingerprint == read_manifest().fingerprint


def test_each_script_runs_one_more_step(run_prepare, monkeypatch):
    run_prepare()
    script_outputs = {"filter_corpus": "documents", "train_tokenizer": "tokenizer", "build_shards": "shards"}
    output_names = list(script_outputs.values())
    for step_count, script_name in enumerate(script_outputs, start=1):
        script_path = str(support.ROOT / "data_prep" / f"{script_name}.py")
        overrides = ["input=raw/news-*.jsonl", "out=steps", "workers=1"]
        if step_count > 1:
            overrides.append("tokenizer.vocab_size=400")
        monkeypatch.setattr(sys, "argv", [script_path, "corpus", *overrides])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(script_path, run_name="__main__")
        assert exit_info.value.code == 0
        assert [name for name in output_names if Path("steps", name).exists()] == output_names[:step_count]
    assert read_corpus_files("steps") == read_corpus_files("data")


def test_a_second_launch_changes_no_file(run_prepare):
    first_output = run_prepare("--json").out
    previous_files = support.read_directory_files("data")
    os.utime("raw/news-0.jsonl", (0, 0))
    assert run_prepare("--json", "workers=2").out == first_output
    assert support.read_directory_files("data") == previous_files


def edit_input_file():
    path = Path("raw/news-1.jsonl")
    path.write_text(path.read_text().replace("skolen", "stolen"))


def get_output_paths(file_suffix, *steps):
    path_templates = {
        "filter": "steps/filter/news/{}.parquet",
        "select": "documents/news/{}.parquet",
        "encode": "shards/train/news/nb/{}.tokens",
    }
    return {path_templates[step].format(f"news-{file_suffix}") for step in steps or path_templates}


# Each case is a change to the files, the overrides of the second launch, and the outputs that it should rewrite.
CHANGES = {
    "an edited file": (edit_input_file, [], get_output_paths(1)),
    "a new file": (lambda: write_jsonl("raw/news-2.jsonl", make_articles(200, 220)), [], get_output_paths(2)),
    "a removed file": (Path("raw/news-1.jsonl").unlink, [], set()),
    "a preferred duplicate": (
        lambda: write_jsonl("raw/news-00.jsonl", make_articles(150, 160)),
        [],
        get_output_paths("00") | get_output_paths(1, "select", "encode"),
    ),
    "a benchmark": (
        lambda: write_jsonl("task.jsonl", make_articles(0, 9)),
        ["decontaminate.against=task.jsonl"],
        get_output_paths(0, "select", "encode") | get_output_paths(1, "select"),
    ),
    "a threshold that drops nothing": (
        lambda: None,
        ["thresholds.all.too_short=30"],
        get_output_paths(0, "filter", "select") | get_output_paths(1, "filter", "select"),
    ),
    "the split": (
        lambda: None,
        ["validation_share=0.3"],
        get_output_paths(0, "encode") | get_output_paths(1, "encode"),
    ),
    "a deleted shard": (Path("data/shards/train/news/nb/news-0.tokens").unlink, [], get_output_paths(0, "encode")),
    "deleted documents": (Path("data/documents/news/news-0.parquet").unlink, [], get_output_paths(0, "select")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_rewrites_only_affected_outputs_and_matches_a_fresh_run(run_prepare, corpus, name):
    apply_change, overrides, expected_outputs = CHANGES[name]
    base_overrides = [f"tokenizer.path={corpus}/tokenizer", "validation_share=0.1"]
    run_prepare(*base_overrides)
    previous_times = get_modification_times()
    apply_change()
    run_prepare(*base_overrides, *overrides)
    assert find_rewritten_files(previous_times) == expected_outputs
    run_prepare(*base_overrides, *overrides, "out=fresh")
    assert read_corpus_files("data") == read_corpus_files("fresh")


def test_the_tokenizer_is_retrained_when_its_inputs_change_and_a_replaced_one_is_detected(run_prepare, corpus):
    run_prepare()
    edit_input_file()
    for overrides in ([], ["tokenizer.vocab_size=300"]):
        previous_tokenizer = read_manifest().tokenizer
        run_prepare(*overrides)
        run_prepare(*overrides, f"out=fresh{len(overrides)}")
        assert read_manifest().tokenizer != previous_tokenizer
        assert read_corpus_files("data") == read_corpus_files(f"fresh{len(overrides)}")
    shutil.copy(corpus / "tokenizer" / "tokenizer.json", "data/tokenizer")
    assert "tokenizer has been changed" in run_prepare(expected_status=2).err
    run_prepare("tokenizer.path=data/tokenizer")
    assert read_manifest().tokenizer == read_manifest(corpus).tokenizer


def test_edited_tokenizer_files_are_backed_up_when_they_are_replaced(run_prepare, corpus):
    run_prepare()
    run_prepare("tokenizer.vocab_size=300")
    directory = Path("data/tokenizer")
    assert len(list(directory.iterdir())) == 2
    edited_files = {path.name: path.read_text().replace("{", '{"note": 1,', 1) for path in directory.iterdir()}
    for name, text in edited_files.items():
        (directory / name).write_text(text)
    run_prepare(f"tokenizer.path={corpus}/tokenizer")
    assert {path.stem: path.read_text() for path in directory.glob("*.previous")} == edited_files


def test_a_corpus_is_not_overwritten_by_another_or_while_it_is_read(run_prepare):
    run_prepare()
    previous_files = support.read_directory_files("data")
    write_jsonl("other.jsonl", make_articles(300, 310))
    assert "contains a corpus of other files" in run_prepare("input=other.jsonl", expected_status=2).err
    with lock_for_reading(Path("data")):
        run_prepare()
        assert "A job is training on data" in run_prepare("seed=1", expected_status=2).err
    assert support.read_directory_files("data") == previous_files


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"body": "hei", "url": 1}\n', "Set text_field= to one of: body."),
        ("a.jsonl", b'[\n {"text": "hei"},\n {"text": "hallo"},\n {}\n]\n', "converts a JSON array"),
        ("a.txt", "blåbær".encode("cp1252"), "is not UTF-8"),
        ("a.jsonl", '{"text": "blå"}\n'.encode("cp1252"), "is not UTF-8"),
        ("a.txt", b'{"text": "hei"}\n', "Rename it to end in .jsonl"),
        ("a.txt", b"en linje\n" * 100, "Set text_unit= to line"),
        ("a.jsonl", b'{"text": "hei"}\n' + b'{"body": "hei"}\n' * 2, "most records have no text"),
        ("a.jsonl.gz", b"", "is corrupt"),
        ("raw/news-0.jsonl.gz", gzip.compress(b"", mtime=0), "both compressed and uncompressed"),
        ("a.pdf", b"%PDF", "should end in one of .jsonl"),
    ],
)
def test_an_invalid_file_is_rejected_before_anything_is_written(run_prepare, name, content, message):
    Path(name).write_bytes(content)
    assert message in run_prepare(f"input=[raw, {name}]", expected_status=2).err
    assert not Path("data").exists()


def test_a_missing_input_and_an_unrelated_output_directory_are_rejected(run_prepare):
    previous_files = support.read_directory_files("raw")
    assert "nothing/*.txt matches no file" in run_prepare("input=nothing/*.txt", expected_status=2).err
    assert "raw is not empty" in run_prepare("out=raw", expected_status=2).err
    assert support.read_directory_files("raw") == previous_files
