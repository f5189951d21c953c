"""Corpus input from URLs, archives, the hub and directories."""

import hashlib
import json
import os
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from norglm.corpus import inputs
from norglm.energy.records import read_energy_records
from norglm.io import files
from tests import support
from tests.corpus.support import (
    find_rewritten_files,
    get_modification_times,
    make_article,
    read_manifest,
    read_retained_documents,
    write_jsonl,
)


def test_urls_and_paths_give_the_same_corpus(run_prepare, tmp_path):
    run_prepare()
    with zipfile.ZipFile("raw.zip", "w") as archive:
        for path in Path("raw").iterdir():
            archive.write(path)
    for index, url in enumerate([f"file://{tmp_path}/raw", "zip://raw/*.jsonl::raw.zip"]):
        run_prepare(f"input={url}", f"out=remote-{index}")
        assert read_manifest(f"remote-{index}").fingerprint == read_manifest().fingerprint
    assert "matches no file" in run_prepare(f"input=file://{tmp_path}/none.jsonl", expected_status=2).err
    assert "Cannot list nosuch://a" in run_prepare("input=nosuch://a", expected_status=2).err


@pytest.fixture
def hub(run_prepare):
    """Mock the hub endpoints that list and serve the dataset lab/news, which consists of the files in raw/."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            status = 200
            body = b'{"id": "lab/news"}'
            contents = {file.name: file.read_bytes() for file in Path("raw").iterdir()}
            if "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in contents.items()
                ]
                body = json.dumps(entries).encode()
            elif "/resolve/" in path:
                downloads.append(Path(path).name)
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                status = 206
                body = contents[Path(path).name][first : last + 1]
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with support.serve_http(Handler) as server:
        yield os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}, downloads


def test_a_hub_dataset_is_streamed_and_only_a_changed_file_is_fetched_again(hub):
    environment, downloads = hub
    overrides = ["input=hf://datasets/lab/news/*.jsonl", "out=data", "tokenizer.vocab_size=300", "workers=1"]
    support.run_command(support.build_command("prepare", "corpus", *overrides), env=environment)
    assert [file.path for file in read_manifest().inputs] == [f"hf://datasets/lab/news/news-{n}.jsonl" for n in (0, 1)]
    Path("raw/news-1.jsonl").write_text(Path("raw/news-1.jsonl").read_text().replace('"a100"', '"b100"'))
    downloads.clear()
    support.run_command(support.build_command("prepare", "corpus", *overrides), env=environment)
    assert set(downloads) == {"news-1.jsonl"}
    assert len(read_retained_documents()) == 200 and "b100" in read_retained_documents()


def test_small_files_are_bundled_and_a_new_file_reprocesses_one_bundle(run_prepare, monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_UNBUNDLED_FILES", 10)
    monkeypatch.setattr(inputs, "_BUNDLE_COUNT", 4)
    Path("books").mkdir()
    for index in range(30):
        Path(f"books/{index}.txt").write_text(make_article(index))
    run_prepare("input=books", "--until", "filter")
    previous_times = get_modification_times()
    Path("books/new.txt").write_text(make_article(99))
    run_prepare("input=books", "--until", "filter")
    assert (len(previous_times), len(find_rewritten_files(previous_times))) == (8, 2)
    assert read_retained_documents() == {
        f"books/{name}:1": make_article(99 if name == "new" else name) for name in [*range(30), "new"]
    }


def test_files_with_the_same_name_stay_distinct_and_an_earlier_corpus_is_not_input(run_prepare):
    for index, newspaper in enumerate(("nrk", "vg")):
        write_jsonl(f"{newspaper}/train.jsonl", [{"text": make_article(index)}, {"text": make_article(index + 2)}])
    run_prepare("input=[nrk/train.jsonl, vg/train.jsonl, ./vg]", "out=nrk/13:05")
    assert list(read_manifest("nrk/13:05").by_source) == ["nrk-train", "vg-train"]
    run_prepare("input=nrk", "out=corpus:2")
    assert read_manifest("corpus:2").documents.read == 2


def test_two_archives_with_a_member_of_the_same_name_are_both_read(run_prepare):
    for index in range(2):
        with zipfile.ZipFile(f"{index}.zip", "w") as archive:
            archive.write(f"raw/news-{index}.jsonl", "train.jsonl")
    run_prepare("input=['zip://*.jsonl::0.zip', 'zip://*.jsonl::1.zip']")
    assert len(read_retained_documents()) == 200


def test_removing_a_file_does_not_reprocess_others_with_the_same_name(run_prepare):
    for year in range(3):
        write_jsonl(f"years/202{year}/part.jsonl", [{"text": make_article(year)}])
    run_prepare("input=years", "--until", "filter")
    previous_times = get_modification_times()
    Path("years/2020/part.jsonl").unlink()
    run_prepare("input=years", "--until", "filter")
    assert (list(read_retained_documents()), find_rewritten_files(previous_times)) == (
        ["years/2021-part:1", "years/2022-part:1"],
        set(),
    )


def test_preparing_again_keeps_the_users_files_and_applies_new_metadata(run_prepare):
    run_prepare()
    user_files = [Path("data", name) for name in ("logs/job.out", "dropped/notes.jsonl", "documents/raw/own.parquet")]
    user_files.append(Path("data/tokenizer/LICENSE"))
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    Path("data/dropped/obsolete.jsonl").write_bytes(files.encode_json_line({"reason": "obsolete"}))
    Path("raw/news-1.jsonl").unlink()
    run_prepare()
    assert [path.read_text() for path in user_files] == ["mine"] * 4
    assert not [*Path("data").glob("documents/*/news-1*"), *Path("data").glob("dropped/obsolete*")]
    run_prepare("energy.pue=1.01")
    assert [record.pue for record in read_energy_records(Path("data"))] == [1.01, 1.01]
