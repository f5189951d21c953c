"""The installed package, used as the manual describes."""

import gzip
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from norglm.config.loader import load_config
from norglm.config.stage import Stage
from norglm.io import files
from norglm.quickstart.sample import generate_news_item
from norglm.registry import STAGES, load_any_recipe
from tests.support import ROOT, read_directory_files, run_command

VENV_ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def install_package(venv, requirement):
    """Install into a new virtual environment that shares this one's libraries, and return the installed files."""
    run_command([sys.executable, "-m", "venv", "--without-pip", venv])
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run_command([venv / "bin/python", "-m", "pip", "install", *options, requirement], cwd=venv)
    installed_files = read_directory_files(site_packages / "norglm")
    return {path.relative_to(site_packages): content for path, content in installed_files.items()}


def extract_facts(summary):
    """Return the number, and the capitalised words, which include the town."""
    return re.findall(r"\d+|[A-ZÅ]\w+", summary)


@pytest.mark.slow
def test_quickstart_works_when_installed_from_a_wheel_and_from_git(tmp_path):
    source = tmp_path / "source"
    for name in ("norglm", "recipes", "launch", "data_prep", "site_hooks"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
        run_command(["git", *arguments.split()], cwd=source)
    run_command([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source])
    wheel_files = install_package(tmp_path / "wheel", next(tmp_path.glob("norglm-*.whl")))
    assert wheel_files == install_package(tmp_path / "git", f"git+{source.as_uri()}")
    home = tmp_path / "home"
    home.mkdir()
    options = {"cwd": home, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    print_location = [tmp_path / "wheel/bin/python", "-c", "import norglm; print(norglm.__file__)"]
    assert run_command(print_location, **options).stdout.startswith(str(tmp_path / "wheel"))

    quickstart = run_command([tmp_path / "wheel/bin/norglm", "quickstart"], **options)
    output_directory = home / "runs/quickstart"
    assert re.findall(r"^\[(\d)/7\]", quickstart.stderr, re.MULTILINE) == list("1234567")
    assert "kWh" in quickstart.stdout
    assert json.loads((output_directory / "pretrain/result.json").read_text())["val_loss"] < 1
    evaluation = json.loads((output_directory / "evaluate/result.json").read_text())
    assert evaluation["tasks"]["summarization"]["scores"]["rougeL"] > 30
    predictions = files.read_json_lines(output_directory / "evaluate/predictions/summarization.jsonl")
    assert sum(extract_facts(row["prediction"]) == extract_facts(row["reference"]) for row in predictions) >= 70
    for heading in ("KL from the fine-tuned model", "Scores on summarization", "Energy by stage"):
        assert heading in (output_directory / "report.html").read_text()
    assert re.search(r"\n  assistant: Det skjedde i \w+\.\n\Z", quickstart.stdout)
    next_command = re.search("\nNext: (.*)", quickstart.stdout)[1]
    assert run_command(["bash", "-c", next_command], **options).stdout.strip()

    rerun_output = run_command([tmp_path / "git/bin/norglm", "quickstart"], **options).stdout
    example = rerun_output.partition("A synthetic article")[2].partition("Next")[0]
    assert example
    assert example in quickstart.stdout
    run_command([tmp_path / "git/bin/norglm", "init", "project"], **options)
    run_command([tmp_path / "git/bin/python", "project/launch/pretrain.py", "--help"], **options)
    run_command([tmp_path / "git/bin/norglm", "plan", "norgpt-3b-fast"], **options)


def read_code_blocks(page, language):
    """Return the code blocks of `page`, except those after an HTML comment, which need a network or a cluster."""
    return re.findall(rf"(?<!-->\n)```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def write_fixture_files(directory):
    """Write synthetic versions of the files that the pages ask their reader to download or provide."""
    web_pages = [{"text": generate_news_item(index)["text"], "timestamp": "", "url": ""} for index in range(1500)]
    for name in ("news/a.jsonl.gz", "downloads/mc4/multilingual/c4-no.tfrecord-00000-of-01024.json.gz"):
        (directory / name).parent.mkdir(parents=True)
        (directory / name).write_bytes(gzip.compress(b"".join(map(files.encode_json_line, web_pages))))
    for names, start in [
        (("pairs.csv", "downloads/cnn/train.csv"), 2000),
        (("test.csv", "downloads/cnn/test.csv"), 3000),
    ]:
        rows = ['"{text}","{summary}"\n'.format_map(generate_news_item(index)) for index in range(start, start + 60)]
        for name in names:
            files.write_text(directory / name, "".join(["article,positive_sample\n", *rows]))


@pytest.mark.parametrize(
    "page",
    [pytest.param("README.md", marks=pytest.mark.slow), pytest.param("docs/tutorial.md", marks=pytest.mark.full)],
)
def test_the_commands_of_a_page_run(tmp_path, page):
    write_fixture_files(tmp_path)
    lines = [line for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    commands = [line for line in lines if not line.startswith(("make ", "source ", "pip "))]
    run_command([Path(sys.executable).with_name("norglm"), "init", tmp_path])
    run_command(["bash", "-exc", "\n".join(commands)], cwd=tmp_path, env=VENV_ENVIRONMENT)
    assert "Scores on summarization" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_commands_of_the_experiments_page_run(corpus, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "data/corpus")
    (recipe_text,) = read_code_blocks("docs/experiments.md", "yaml")
    Path("experiment.yaml").write_text(recipe_text.replace("width: 64, context: 128", "width: 16, context: 16"))
    commands = "".join(read_code_blocks("docs/experiments.md", "sh")).splitlines()
    output = "".join(run_cli(*shlex.split(command)[1:]).out for command in commands)
    assert "Best: optimizer.lr=" in output
    assert "Step 120 of 200: 8 sequences" in output
    assert "cooldown-a at step 190; cooldown-b at step 190" in Path("models/average/README.md").read_text()
    learning_rates = [record["lr"] for record in files.read_json_lines(Path("runs/cooldown-b/metrics.jsonl"))]
    assert learning_rates == pytest.approx([0.015 * remaining / 40 for remaining in range(40, 0, -1)])
    assert json.loads(Path("runs/skipped/result.json").read_text())["skipped_steps"] == 8


def test_the_tutorials_stage_commands_are_valid_recipes():
    script = "".join(read_code_blocks("docs/tutorial.md", "sh")).replace("\\\n", " ")
    stages = []
    for _, subcommand, *arguments in map(shlex.split, script.splitlines()):
        if subcommand == Stage.RLHF:
            stages.append(load_config(STAGES[Stage.RLHF].recipe_class, "rlhf_summ", arguments).stage)
        elif subcommand in STAGES:
            stages.append(load_any_recipe(arguments[0], arguments[1:]).stage)
    assert stages == ["prepare", "pretrain", "finetune", "rlhf", "evaluate"]


@pytest.mark.parametrize(
    ("cell_count", "expected_file"),
    [
        pytest.param(1, "runs/tiny/model/config.json", marks=pytest.mark.slow),
        pytest.param(3, "report.html", marks=pytest.mark.full),
    ],
)
def test_the_python_page_runs_in_a_notebook(tmp_path, cell_count, expected_file):
    import nbformat
    from nbclient import NotebookClient

    write_fixture_files(tmp_path)
    cells = list(map(nbformat.v4.new_code_cell, read_code_blocks("docs/python.md", "python")[:cell_count]))
    NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=900).execute(cwd=tmp_path, env=VENV_ENVIRONMENT)
    assert (tmp_path / expected_file).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
