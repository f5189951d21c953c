import itertools
import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import VersionedModel


def test_a_failed_write_keeps_the_old_file_and_removes_the_temporary_one(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(RuntimeError), files.write_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("half")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_directory_is_replaced_and_its_permissions_follow_the_umask(tmp_path):
    for name in ("old", "new"):
        with files.write_atomically(tmp_path / "a", lambda directory: directory.glob("old")) as temporary_path:
            temporary_path.mkdir()
            (temporary_path / name).touch(mode=0o600)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "new"]
    (tmp_path / "reference").touch()
    assert (tmp_path / "a" / "new").stat().st_mode == (tmp_path / "reference").stat().st_mode


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 2}', "Upgrade"), ("{", "corrupt"), ("[]", "corrupt")]
)
def test_a_newer_or_corrupt_file_is_rejected(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=message):
        VersionedModel.read(tmp_path / "a.json")


def write_directory(path, **texts):
    with files.write_atomically(path, lambda directory: directory.glob("shard*")) as temporary_path:
        temporary_path.mkdir()
        for name, text in texts.items():
            (temporary_path / name).write_text(text)


def read_directory(path):
    return {str(file.relative_to(path)): file.read_text() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("failing_call", range(5))
def test_replacing_a_directory_keeps_the_users_files_even_after_a_crash(tmp_path, monkeypatch, failing_call):
    path = tmp_path / "model"
    write_directory(path, config="old", shard1="old")
    (path / ".git").mkdir()
    (path / ".git/HEAD").write_text("main")
    (path / "LICENSE").write_text("MIT")
    call_indexes = itertools.count()

    def rename_or_fail(source, target):
        if next(call_indexes) == failing_call:
            raise KeyboardInterrupt
        os.rename(source, target)  # noqa: PTH104

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) if failing_call < 4 else nullcontext():
        patch.setattr(Path, "rename", rename_or_fail)
        patch.setattr(Path, "replace", rename_or_fail)
        write_directory(path, config="new", shard2="new")
    write_directory(path, config="new", shard2="new")
    expected = {"config": "new", "shard2": "new", ".git/HEAD": "main", "LICENSE": "MIT"}
    assert read_directory(tmp_path) == {f"model/{name}": text for name, text in expected.items()}


def test_a_linked_directory_is_replaced_at_its_target(tmp_path):
    write_directory(tmp_path / "disk/model", config="old", notes="mine")
    (tmp_path / "model").symlink_to(tmp_path / "disk/model")
    write_directory(tmp_path / "model", config="new")
    assert (tmp_path / "model").is_symlink()
    assert read_directory(tmp_path / "disk/model") == {"config": "new", "notes": "mine"}


def test_a_full_disk_names_the_file(tmp_path):
    with (
        pytest.raises(OSError, match=f"No space left on device: '{tmp_path}/a'"),
        files.write_atomically(tmp_path / "a") as temporary_path,
    ):
        temporary_path.symlink_to("/dev/full")
        temporary_path.write_text("text")
