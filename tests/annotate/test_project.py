"""The project file, the data that it names, and the output directory."""

import os
import re
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from norglm.annotate.config import ProjectConfig
from norglm.annotate.pages import MESSAGES
from norglm.annotate.workspace import open_project
from norglm.config.fields import iterate_keys
from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.io import files
from tests import support
from tests.annotate.support import build_dialogue, open_application, read_export, write_project

ARTICLES = [{"article": f"Artikkel {index}."} for index in range(4)]


def load_items(project_path, *overrides):
    with open_project(load_config(ProjectConfig, project_path, overrides)) as project:
        return [project.database.get_item(item_id + 1) for item_id in range(project.database.get_max_item_id())]


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("task=ranking", "task should be 'qa_summary', 'rating' or 'preference'"),
        ("annotators=[a, b]", "qa_summary needs at least 3"),
        ("annotators=[a, b, A]", "a name twice"),
        ("annotators=[a, b, coordinator]", "should not list coordinator"),
        ("annotations_per_item=2", "applies to task rating or preference"),
        ("columns.artikel=x", "columns.artikel should be one of article"),
        ("columns.article=tekst", "has no column tekst"),
        ("task=rating", "has no column original or source"),
        ("data=missing.csv", "missing.csv"),
        ("suggestions.model=./missing", "is not a model directory"),
        ("--export", "has no annotations.sqlite"),
        ("--reset-link=Nobody", "should be coordinator, or a name"),
    ],
)
def test_an_invalid_project_is_rejected_before_anything_is_written(tmp_path, run_cli, override, expected_message):
    project_path = write_project(tmp_path, "qa_summary", ARTICLES)
    assert expected_message in run_cli("annotate", project_path, override, expected_status=2).err
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_or_an_occupied_port_is_explained(tmp_path, run_cli, monkeypatch):
    project_path = write_project(tmp_path, "qa_summary", ARTICLES)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "Change --port" in run_cli("annotate", project_path, "--port", port, expected_status=2).err
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "pip install '.[annotate]'" in run_cli("annotate", project_path, expected_status=2).err


def test_an_unusable_output_directory_is_rejected_and_left_unchanged(tmp_path, run_cli):
    project_path = write_project(tmp_path, "qa_summary", ARTICLES)
    files.write_text(tmp_path / "other/contain.jsonl", "user data")
    with pytest.raises(UserError, match=r"has contain\.jsonl and no annotations\.sqlite"):
        load_items(project_path, f"out={tmp_path}/other")
    files.write_text(tmp_path / "deleted/annotations.sqlite-wal", "transactions")
    with pytest.raises(UserError, match=r"has annotations\.sqlite-wal and no annotations\.sqlite"):
        load_items(project_path, f"out={tmp_path}/deleted")
    host_path = tmp_path / "out/.host"
    with open_project(load_config(ProjectConfig, project_path)):
        with pytest.raises(UserError, match="Another server is using"):
            load_items(project_path)
        host_path.write_text("other-machine")
        os.utime(host_path, (0, 0))
        assert "A server on other-machine" in run_cli("annotate", project_path, "--export", expected_status=2).err
    assert not host_path.exists()
    host_path.write_text("other-machine")  # The heartbeat is current, and that machine's lock is not visible here.
    with pytest.raises(UserError, match="A server on other-machine"):
        load_items(project_path)
    os.utime(host_path, (0, 0))
    assert load_items(project_path) == ARTICLES
    with pytest.raises(UserError, match=r"task is rating, but .* has qa_summary"):
        load_items(project_path, "task=rating")

    database_path = tmp_path / "out/annotations.sqlite"
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="has format 2, and this norglm reads 1"):
        load_items(project_path)
    database_path.write_text("not a database")
    with pytest.raises(UserError, match="cannot be opened as an annotation database"):
        load_items(project_path)
    assert database_path.read_text() == "not a database"


def test_changed_data_keeps_the_annotated_items_and_their_ids(tmp_path):
    project_path = write_project(tmp_path, "qa_summary", ARTICLES)
    with open_application(project_path) as app:
        for login in app.annotators:
            login.send_content(2, build_dialogue())
        app.annotators[0].send_content(3, build_dialogue(), "draft")
    write_project(tmp_path, "qa_summary", [{"article": "Ny."}, ARTICLES[3], ARTICLES[3], {"article": " "}])
    with open_application(project_path) as app:
        previews = re.findall(r'(\d)</span><span class="preview">(.*?)<', app.coordinator.get_page("/items"))
    assert previews == [("2", "Artikkel 1."), ("3", "Artikkel 2."), ("4", "Artikkel 3."), ("5", "Ny.")]
    assert read_export(project_path, "contain")[0]["article"] == "Artikkel 1."


def test_candidates_are_paired_by_prompt(tmp_path, capsys):
    rows = [
        {"article": "A", "summary": "S", "candidates": ["y", "x", "", "x", "z"]},
        {"article": "B", "candidates": []},
    ]
    items = load_items(write_project(tmp_path, "preference", rows))
    assert [item["completions"] for item in items] == [["x", "y"], ["y", "z"], ["x", "z"]]
    assert items[0]["prompt"] == "Artikkel:\nA\n\nSammendrag:"
    assert "3 empty_completion" in capsys.readouterr().err

    messages = [{"role": "user", "content": "Hei"}]
    rows = [{"messages": messages, "candidate": text, "model": model} for text, model in ("xa", "yb")]
    (item,) = load_items(write_project(tmp_path, "preference", rows), f"out={tmp_path}/chat")
    assert item == {"prompt": messages, "inputs": {"prompt": messages}, "completions": ["x", "y"], "models": ["a", "b"]}


def test_both_languages_have_the_same_placeholders_and_the_manual_has_every_key():
    assert all(text.count("{}") == MESSAGES["en"][key].count("{}") for key, text in MESSAGES["nb"].items())
    manual = Path(support.ROOT, "docs/annotate.md").read_text()
    keys = [key for key, _, _ in iterate_keys(ProjectConfig) if "endpoint." not in key and key != "suggestions"]
    assert [key for key in keys if f"`{key}`" not in manual] == []
