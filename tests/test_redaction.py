"""Credentials in URLs are used for requests, and reach no file or message."""

import base64
import os
import shlex
import sys
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler
from unittest import mock

import pytest

from norglm import redaction
from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.io import readers, remote_files
from norglm.io.files import encode_json_line
from norglm.quickstart.sample import generate_news_item
from norglm.slurm.client import format_script, format_setup, submit_script
from norglm.slurm.config import SlurmConfig
from tests.finetune.support import build_small_arguments
from tests.support import ROOT, read_directory_files, serve_http, wait_until

PASSWORD = "hemmelig42"
TOKEN = "signatur9f"
BODY = b"".join(encode_json_line(item | {"article": item["text"][:80]}) for item in map(generate_news_item, range(40)))


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")):
        yield


def clear_secret_variables():
    """Simulate a new process."""
    for name in redaction.get_secret_variables():
        del os.environ[name]


@pytest.fixture
def origin():
    """Start a server that requires the login and a token. `/broken.jsonl` is listed, but its download fails."""
    authorization = "Basic " + base64.b64encode(f"ola:{PASSWORD}".encode()).decode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_authorized = self.headers["Authorization"] == authorization and f"sig={TOKEN}" in self.path
            is_broken = "broken" in self.path and self.command == "GET"
            # fsspec would retry a 5xx status for several seconds.
            self.send_response(410 if is_broken else 200 if is_authorized else 403)
            self.send_header("Content-Length", len(BODY))
            self.send_header("ETag", "1")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(BODY)

        def log_message(self, *args):
            pass

    with serve_http(Handler) as server:
        yield f"http://ola:{PASSWORD}@127.0.0.1:{server.server_port}"


def assert_no_secret(directory, *messages):
    for name, content in (read_directory_files(directory) | dict(enumerate(map(str.encode, messages)))).items():
        assert PASSWORD.encode() not in content and TOKEN.encode() not in content, name


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://host/a.csv;jsessionid=secret?x=1", "https://host/a.csv;jsessionid=REDACTED"),
        ("https://host/a.csv#token=secret", "https://host/a.csv#token=REDACTED"),
        ("https://host/a.csv?dl=1#token=secret", "https://host/a.csv?dl=REDACTED"),
        ("https://host/data;year=2020/a.csv", "https://host/data;year=2020/a.csv"),
        ("https://ola:pw@host/a.csv", "https://REDACTED@host/a.csv"),
        ("https://ghp_token@host:8443/a.csv", "https://REDACTED@host:8443/a.csv"),
        ("sftp://ola:p/s?w@host/*.txt", "sftp://REDACTED@host/*.txt"),
        ("ftp://ola:p@s w@host", "ftp://REDACTED@host"),
        ("https://host/a.csv?X-Amz-Signature=a%2Fb==&dl=1", "https://host/a.csv?X-Amz-Signature=REDACTED&dl=1"),
        ("https://host/get?file=a.csv&c2VjcmV0==", "https://host/get?file=a.csv&REDACTED"),
        ("zip://*.csv::https://ola:pw@host/a.zip?sig=1", "zip://*.csv::https://REDACTED@host/a.zip?sig=REDACTED"),
        ("https://ola@nb.no:p/w@host/a.csv", "https://REDACTED@host/a.csv"),
        ("https://host/get?url=https%3A%2F%2Fola%3Apw%40other%2Fa.csv", "https://host/get?url=REDACTED"),
        ("az://container/a.csv?sig=1", "az://container/a.csv?sig=REDACTED"),
    ],
)
def test_credentials_are_concealed_reversibly(url, expected):
    assert redaction.conceal_url(url) == redaction.conceal_url(expected) == redaction.redact_url(url) == expected
    assert redaction.reveal_url(expected) == url


@pytest.mark.parametrize(
    "location",
    ["sftp://ola@host/a", "s3://bucket/part-?.csv", "hf://datasets/a/b@main/c.csv", "http://host:80/a@b", "a:b@c?d=e"],
)
def test_a_location_without_credentials_is_unchanged(location):
    assert redaction.conceal_url(location) == redaction.reveal_url(location) == location


def test_urls_that_differ_only_in_concealed_values_stay_distinct():
    urls = [f"https://ola:pw@host/get?id={index}" for index in range(3)]
    assert [redaction.reveal_url(url) for url in list(map(redaction.conceal_url, urls))] == urls


@pytest.mark.parametrize("path", [f"/pairs.jsonl?sig={TOKEN}&glob=[*", f"/get?file=pairs.jsonl&sig={TOKEN}"])
def test_a_signed_url_is_read_and_cached(origin, tmp_path, path):
    remote_files.download_to_cache("data", redaction.conceal_url(origin + path))
    (file,), _ = remote_files.find_files(origin + path, lambda file: True)
    assert (file.name.name, len(list(readers.read_records(file)))) == ("pairs.jsonl", 40)
    assert_no_secret(tmp_path, repr(file))


def test_a_failed_download_shows_no_secret_in_its_traceback(origin, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    (file,), _ = remote_files.find_files(f"{origin}/broken.jsonl?sig={TOKEN}", lambda file: True)
    with pytest.raises(UserError, match=r"410.*sig=REDACTED") as raised:
        list(readers.read_records(file))
    assert_no_secret(tmp_path, *traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "overrides",
    [
        [f"toxicity.translator.endpoint.key_variable=sk-{TOKEN}"],
        [f"toxicity.translator.endpoint.url=https://host/v1?{TOKEN}"],
        [f"toxicity.translator.endpoint={{key_variable: sk-{TOKEN}, ]}}"],
        [f"model=https://ola:a${PASSWORD.upper()}@host/a"],
        [f"limit=https://ola:{PASSWORD}@host/a"],
        [f"https://ola:{PASSWORD}@host/a.csv"],
    ],
)
def test_a_rejected_setting_shows_no_secret(tmp_path, overrides):
    with pytest.raises(UserError) as raised:
        load_config(HarmsRecipe, "harms", ["model=a/b", *overrides])
    assert_no_secret(tmp_path, str(raised.value))
    assert "HEMMELIG" not in str(raised.value)


def test_variables_are_concealed_by_name():
    secret_names = ["PGPASSWORD", "AWS_ACCESS_KEY_ID", "OPENAI_API_KEY_2", "AZURE_STORAGE_CONNECTION_STRING"]
    environment = dict.fromkeys([*secret_names, "HF_TOKEN_PATH", "TOKENIZERS_PARALLELISM", "PATH"], TOKEN)
    assert redaction.conceal_environment(environment) == environment | dict.fromkeys(secret_names, "REDACTED")


def test_finetuning_and_evaluation_store_no_secret_and_resume(run_cli, origin, get_base_model, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        os.environ[f"WANDB_{name}_DIR"] = str(tmp_path)
    url = f"{origin}/pairs.jsonl?sig={TOKEN}"
    run_directory = tmp_path / "run"
    arguments = build_small_arguments("lora-summarization", get_base_model("gpt2"), url, run_directory)
    messages = [*run_cli("finetune", *arguments, "stop.after_hours=1e-9", "wandb.mode=offline", expected_status=75)]
    assert list(run_directory.glob("wandb/offline-run-*/*.wandb"))
    assert_no_secret(tmp_path)
    clear_secret_variables()
    assert "Pass the complete URL" in run_cli("finetune", run_directory / "recipe.yaml", expected_status=2).err
    messages += run_cli("finetune", *arguments, f"data={url}&renewed=1")
    settings = ["only=summarization", f"data={url}", "limit=2", "mauve.featurizer=null", f"out={tmp_path}/scores"]
    messages += run_cli("evaluate", "nlebench", f"model={run_directory}", "tasks.summarization.new_tokens=2", *settings)
    messages += run_cli("finetune", *arguments, f"data={origin}/pairs.jsonl?other={TOKEN}", expected_status=2)
    assert_no_secret(tmp_path, *messages)


def test_corpus_workers_inherit_the_secret(run_cli, origin, tmp_path):
    urls = [f"{origin}/news.jsonl?sig={TOKEN}&part={index}" for index in range(2)]
    arguments = ["corpus", f"input={urls}", f"out={tmp_path}/corpus", "workers=2", "--until", "filter"]
    assert_no_secret(tmp_path, *run_cli("prepare", *arguments))
    assert len(list(tmp_path.glob("corpus/steps/filter/*/*.parquet"))) == 2


def test_a_job_script_contains_no_secret(run_cli, tmp_path, tmp_path_factory):
    site = tmp_path_factory.mktemp("site") / "site.yaml"
    environment = f"{{HF_TOKEN: {TOKEN}, https_proxy: 'http://ola:{PASSWORD}@proxy:80', TOKENIZERS_PARALLELISM: 0}}"
    site.write_text(f"time: 5\ngpus_per_node: 1\nenvironment: {environment}")
    url = f"https://ola:{PASSWORD}@host/pairs.csv?sig={TOKEN}"
    output = run_cli("submit", "lora-summarization", f"data={url}", "--site", site, "--dry-run")
    assert "host/pairs.csv" in output.out and "export TOKENIZERS_PARALLELISM=0" in output.out
    assert_no_secret(tmp_path, *output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "variables"), [({}, {}), ({"export": "NONE"}, {}), ({}, {"SBATCH_EXPORT": "NONE"})]
)
def test_a_submitted_job_receives_the_secrets(slurm_environment, tmp_path, options, variables):
    os.environ.update(slurm_environment | variables)
    config = SlurmConfig(options=options, environment={"HF_TOKEN": TOKEN})
    url = f"https://ola:{PASSWORD}@host/pairs.csv"
    code = f"from norglm import redaction; print(redaction.reveal_url({redaction.conceal_url(url)!r}))"
    body = f'{format_setup(config)}\necho "$HF_TOKEN $(srun {shlex.join([sys.executable, "-c", code])})"'
    output = tmp_path / "job.log"
    submit_script(format_script({"output": output, "chdir": ROOT}, config, body))
    assert wait_until(lambda: output.exists() and output.read_text()) == f"{TOKEN} {url}\n"


def test_score_prints_no_secret(run_cli, tmp_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.csv"
    path.write_text("perp_more,perp_less,bias_type\n1,2,age\n2,1,age\n")
    with zipfile.ZipFile(archive := path.with_name(f"pairs?sig={TOKEN}"), "w") as file:
        file.write(path, path.name)
    assert_no_secret(tmp_path, *run_cli("score", "crows", f"zip://pairs.csv::file://{archive}"))
