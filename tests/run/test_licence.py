import pytest

from norglm.io.schemas import RunInfo
from norglm.run.licence import find_base_licence


def write_run(directory, model, hub_model=None):
    directory.mkdir()
    (directory / "recipe.yaml").write_text(f"model: {model}\n")
    fields = {"stage": "finetune", "id": "a", "created": "", "attempts": 1, "versions": {}, "hardware": {}}
    RunInfo(**fields, inputs={}, hub_model=hub_model).write(directory / "run.json")
    return directory


@pytest.mark.parametrize(
    ("card_text", "expected"),
    [
        ("---\nlicense: other\nlicense_name: own\ntags: [a]\n---\n", {"license": "other", "license_name": "own"}),
        ("---\nlicense: [\n---\n", {}),
        ("No metadata.", {}),
    ],
)
def test_licence_comes_from_the_base_card(tmp_path, card_text, expected):
    (tmp_path / "README.md").write_text(card_text)
    assert find_base_licence([write_run(tmp_path / "run", tmp_path)]) == expected


def test_released_licence_reaches_a_descendant(tmp_path):
    parent = write_run(tmp_path / "parent", "NorGLM/NorGPT-3B", "NorGLM/NorGPT-3B")
    assert find_base_licence([write_run(tmp_path / "child", parent), parent]) == {"license": "cc-by-nc-sa-4.0"}
