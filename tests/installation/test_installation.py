"""`norglm init`, `norglm doctor` and `norglm download`."""

import functools
import json
import os
import shutil
import sys
from http.server import SimpleHTTPRequestHandler
from importlib import metadata

import pytest

from norglm.errors import UserError
from norglm.installation import checks
from norglm.installation.downloads import list_remote_resources
from norglm.io import remote_files
from norglm.registry import load_any_recipe
from tests.support import (
    ONLINE_ENVIRONMENT,
    build_command,
    require_hub_model,
    run_command,
    serve_http,
    write_news_items,
)


def test_init_writes_editable_recipes_and_keeps_existing_files(run_cli, tmp_path):
    run_cli("init", tmp_path)
    assert (tmp_path / "launch" / "pretrain.py").is_file()
    edited_path = tmp_path / "recipes" / "norgpt-369m.yaml"
    edited_path.write_text(edited_path.read_text().replace("tokens: 25e9", "tokens: 1e9"))
    assert f"Kept your {edited_path}" in run_cli("init", tmp_path).out
    assert load_any_recipe(tmp_path / "recipes" / "norllama-3b-fast.yaml").train.tokens == 10**9

    (tmp_path / "recipes" / "rlhf_summ.yaml").write_text("extends: rlhf_summ\nmistyped: 1\n")
    process = run_command([sys.executable, tmp_path / "recipes" / "rlhf_summ.py"], expected_status=2)
    assert "unknown key mistyped" in process.stderr


def test_doctor_reports_a_wrong_version_and_a_missing_compiler_with_their_fixes(run_cli, monkeypatch):
    findings = {finding["subject"]: finding for finding in json.loads(run_cli("doctor", "--json").out)["findings"]}
    assert findings["torch"]["detail"] == metadata.version("torch")
    assert all(finding["fix"] for finding in findings.values() if finding["state"] != "ok")

    get_version = checks._get_installed_version
    monkeypatch.setattr(checks, "_get_installed_version", lambda name: "0.9" if name == "trl" else get_version(name))
    monkeypatch.setenv("CXX", "no-such-compiler")
    stdout = run_cli("doctor", expected_status=1).out
    assert "pip install 'trl<1.22,>=1.21'" in stdout
    assert "torch.compile cannot work" in stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("norgpt-3b-continue", []),
        ("corpus input=[a.txt,hf://datasets/a/b] tokenizer.path=lab/t", ["hf://datasets/a/b", "lab/t"]),
        ("rlhf_summ", ["NorGLM/NorGPT-3B", "NorGLM/NO-CNN-DailyMail", "ltg/norbert"]),
        (
            "nlebench model=lab/m only=boolq tasks.boolq.adapter=lab/a mauve.featurizer=null",
            ["lab/m", "NorGLM/NO-BoolQ", "lab/a"],
        ),
        (
            "nlebench model=served endpoint.url=http://127.0.0.1/v1 only=mrpc data=a.csv mauve.featurizer=lab/f",
            ["lab/f"],
        ),
        ("harms model=lab/m language=sv only=honest", ["lab/m", "hurtlex_SV.tsv", "sv_template.tsv"]),
    ],
)
def test_download_lists_exactly_the_resources_that_a_recipe_uses(arguments, expected):
    recipe_name, *overrides = arguments.split()
    resources = list_remote_resources(load_any_recipe(recipe_name, overrides))
    assert [resource.location for resource in resources] == expected


def test_a_downloaded_url_is_readable_after_its_server_stops(run_cli, tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    write_news_items(tmp_path / "news.jsonl", range(5))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with serve_http(handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/news.jsonl"
        (online_file,), _ = remote_files.find_files(url, bool)
        run_cli("download", "corpus", f"input={url}")
        with pytest.raises(UserError, match="matches no file"):
            remote_files.download_to_cache("input", f"{url}.missing")

    (offline_file,), _ = remote_files.find_files(url, bool)
    assert offline_file == online_file
    with offline_file.open() as stream:
        assert stream.read() == (tmp_path / "news.jsonl").read_bytes()


@pytest.mark.slow
def test_a_downloaded_hub_model_can_be_finetuned_offline(tmp_path):
    model_id = require_hub_model("HuggingFaceTB/SmolLM2-135M")
    empty_cache = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    data = tmp_path / "pairs.jsonl"
    write_news_items(data, range(6))
    arguments = ["lora-summarization", f"model={model_id}", f"data={data}", f"out={tmp_path}/run"]
    arguments += ["task.columns.article=text", "train.steps=1", "train.batch_size=1"]

    run_command(build_command("finetune", *arguments), expected_status=2, env=os.environ | empty_cache)
    run_command(build_command("download", *arguments), env=ONLINE_ENVIRONMENT | empty_cache)
    run_command(build_command("finetune", *arguments), env=os.environ | empty_cache)
    assert f"base_model: {model_id}\n" in (tmp_path / "run/adapter/README.md").read_text()
    shutil.rmtree(tmp_path)  # The cache and the export are large.
