import pytest

from norglm.io.hub import find_model_file, is_hub_id, matches_hub_id


@pytest.mark.parametrize(
    ("name", "expected", "expected_with_namespace"),
    [
        ("NorGLM/NorGPT-369M", True, True),
        ("gpt2", True, False),
        ("runs/tiny/model", False, False),
        ("/model", False, False),
        ("./model", False, False),
        ("hf://datasets/a", False, False),
        ("", False, False),
    ],
)
def test_hub_id_pattern(name, expected, expected_with_namespace):
    assert matches_hub_id(name) == expected
    assert matches_hub_id(name, require_namespace=True) == expected_with_namespace


def test_a_missing_path_in_a_local_directory_is_not_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert is_hub_id("runs/missing")
    (tmp_path / "runs").mkdir()
    assert not is_hub_id("runs/missing")


def test_find_model_file_in_a_directory(tmp_path):
    (tmp_path / "task.json").touch()
    assert find_model_file(str(tmp_path), "task.json") == tmp_path / "task.json"
    assert find_model_file(str(tmp_path), "README.md") is None
