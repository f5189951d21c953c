"""The endpoint backend and its client, against local servers."""

import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests import support
from tests.evaluate.support import (
    ARTICLES,
    build_small_arguments,
    evaluate_arguments,
    get_column,
    make_chat_response,
    read_run_predictions,
    serve_endpoint,
)
from tests.finetune.support import save_model

API_KEY = "sk-not-a-real-key"


@pytest.fixture
def retry_delays(monkeypatch):
    """The seconds that the client would have slept before each retry."""
    delays = []
    monkeypatch.setattr("norglm.inference.endpoint_client.time", SimpleNamespace(sleep=delays.append))
    return delays


def build_endpoint_arguments(url, directory, *overrides):
    return build_small_arguments("gpt", directory, f"endpoint.url={url}", "endpoint.parallel=1", *overrides)


def test_transient_errors_are_retried_and_the_key_is_never_stored(tmp_path, run_cli, monkeypatch, retry_delays):
    monkeypatch.setenv("NORGLM_API_KEY", API_KEY)
    failures = iter(
        [
            (429, {"Retry-After": "7"}, {}),
            (413, {"Retry-After": "0.5"}, {}),
            (500, {"Retry-After": "soon"}, {}),
            (200, {"Content-Length": "99"}, {}),  # The body is interrupted.
            (503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, {}),
        ]
    )
    success = make_chat_response(" Et\n\nsvar ", "length")
    with serve_endpoint(lambda prompt: next(failures, success)) as (url, requests):
        output = run_cli("evaluate", *build_endpoint_arguments(url, tmp_path, "only=contain")).out
    assert retry_delays == [7, 0.5, 4, 8, 240]
    assert {(request["path"], request["key"], request["model"], request["temperature"]) for request in requests} == {
        ("/v1/chat/completions", f"Bearer {API_KEY}", "gpt", 0)
    }
    assert requests[-1]["messages"][0]["content"].count("Sammendrag: Et\n\nsvar\n") == 1
    assert "9 outputs reached the token limit" in output
    assert not any(API_KEY.encode() in content for content in support.read_directory_files(tmp_path / "run").values())


def test_a_failed_run_keeps_its_completed_chunks(tmp_path, run_cli, monkeypatch, retry_delays):
    def build_response(prompt):
        return (500, {}, "nede") if 35 < len(requests) < 39 else make_chat_response("a")

    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    with serve_endpoint(build_response) as (url, requests):
        arguments = build_endpoint_arguments(url, tmp_path, "only=summarization", "endpoint.retries=2")
        assert "returned status 500" in run_cli("evaluate", *arguments, expected_status=2).err
        previous_request_count = len(requests)
        assert evaluate_arguments(arguments).tasks["summarization"].n == 40
    assert len(requests) == previous_request_count + 8
    assert retry_delays == [0, 2]
    assert set(get_column(requests, "key")) == {None}  # OPENAI_API_KEY is sent only to OpenAI.


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {}, {"error": f"{API_KEY} is wrong"}), "status 401 for the API key in MY_KEY"),
        ((307, {"Location": "/elsewhere"}, {}), "returned status 307"),
        ((200, {}, {"hello": API_KEY}), "is not in OpenAI's format"),
    ],
)
def test_permanent_errors_are_not_retried(tmp_path, run_cli, monkeypatch, response, message):
    monkeypatch.setenv("MY_KEY", API_KEY)
    with serve_endpoint(lambda prompt: response) as (url, requests):
        arguments = build_endpoint_arguments(url, tmp_path, "endpoint.key_variable=MY_KEY", "only=boolq", "limit=1")
        error_output = run_cli("evaluate", *arguments, expected_status=2).err
    assert message in error_output
    assert API_KEY not in error_output
    assert len(requests) == 1


def test_a_request_times_out(tmp_path, run_cli, retry_delays):
    release_event = threading.Event()
    overrides = ["endpoint.timeout_seconds=0.1", "endpoint.retries=1", "only=boolq", "limit=1"]
    with serve_endpoint(lambda prompt: release_event.wait(30) and make_chat_response("a")) as (url, _):
        error_output = run_cli("evaluate", *build_endpoint_arguments(url, tmp_path, *overrides), expected_status=2).err
        release_event.set()
    assert "did not respond in 2 attempts" in error_output


@pytest.mark.parametrize(
    "setting", ["url=http://a:{key}@{address}", "url=http://{address}?key={key}", "key_variable={key}"]
)
def test_a_key_in_the_recipe_is_rejected_and_not_printed(tmp_path, run_cli, setting):
    with serve_endpoint(make_chat_response) as (url, requests):
        override = "endpoint." + setting.format(key=API_KEY, address=url.removeprefix("http://"))
        error_output = run_cli("evaluate", *build_endpoint_arguments(url, tmp_path, override), expected_status=2).err
    assert API_KEY not in error_output
    assert not requests
    assert not (tmp_path / "run").exists()


def test_a_long_input_is_truncated_and_counted(tmp_path):
    def build_response(prompt):
        if len(prompt) > 200:
            return 400, {}, {"error": {"message": "This model's maximum context length is 4097 tokens."}}
        return make_chat_response(None if "Bodø" in prompt else "a")

    with serve_endpoint(build_response) as (url, requests):
        arguments = build_endpoint_arguments(url, tmp_path, "only=summarization", "endpoint.parallel=4")
        result = evaluate_arguments(arguments).tasks["summarization"]
    assert result.n == 40
    assert result.empty > 0
    assert result.cut == sum(len(row["article"].strip()) > 177 for row in ARTICLES) > 0
    assert all(request["messages"][0]["content"].endswith("Sammendrag:") for request in requests)


def test_the_class_is_parsed_from_the_reply(tmp_path):
    expected = {"Ja.": "true", "**Nei**, ikke ja": "false", "Svaret er ja": "true", "Januar": "", "Både ja og nei": ""}
    replies = iter(expected)
    with serve_endpoint(lambda prompt: make_chat_response(next(replies))) as (url, _):
        evaluate_arguments(build_endpoint_arguments(url, tmp_path, "only=boolq", "limit=5"))
    records = read_run_predictions(tmp_path / "run", "boolq")
    assert {record["reply"]: record["prediction"] for record in records} == expected


@pytest.mark.parametrize("reasoning_tokens", [5000, 10**6])
def test_reasoning_model_gets_its_parameters_and_a_reasoning_budget(tmp_path, run_cli, reasoning_tokens):
    def build_response(prompt):
        body = requests[-1]
        if "max_tokens" in body:
            return 400, {}, {"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."}}
        if "temperature" in body:
            return 400, {}, {"error": {"message": "Unsupported value: 'temperature' does not support 0."}}
        if (limit := body["max_completion_tokens"]) > reasoning_tokens:
            return make_chat_response("Ja.")
        usage = {"completion_tokens": limit, "completion_tokens_details": {"reasoning_tokens": limit}}
        return 200, {}, make_chat_response("", "length")[2] | {"usage": usage}

    with serve_endpoint(build_response) as (url, requests):
        arguments = build_endpoint_arguments(url, tmp_path, "only=boolq", "limit=3")
        if reasoning_tokens == 5000:
            evaluate_arguments(arguments)
            assert get_column(read_run_predictions(tmp_path / "run", "boolq")) == ["true"] * 3
            assert sum("temperature" in body for body in requests) == 2
        else:
            assert "no answer within 32,768 reasoning tokens" in run_cli("evaluate", *arguments, expected_status=2).err


def test_reasoning_in_the_content_is_not_scored(tmp_path):
    responses = [make_chat_response("<think>Ja, eller", "length"), make_chat_response("<think>Ja, eller?</think>\nNei")]
    with serve_endpoint(lambda prompt: responses.pop(0)) as (url, _):
        evaluate_arguments(build_endpoint_arguments(url, tmp_path, "only=boolq", "limit=1"))
    assert get_column(read_run_predictions(tmp_path / "run", "boolq")) == ["false"]


def test_evaluating_an_endpoint_imports_neither_deepspeed_nor_training_code(tmp_path):
    with serve_endpoint(make_chat_response) as (url, requests):
        arguments = build_endpoint_arguments(url, tmp_path, "only=boolq", "limit=2")
        process = support.run_command([sys.executable, "-X", "importtime", "-m", "norglm", "evaluate", *arguments])
    assert len(requests) == 2
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "norglm.evaluate.backends.endpoint" in modules
    assert not {module for module in modules if module.partition(".")[0] in ("deepspeed", "trl")}
    # The recipe classes import these, which have no heavy dependencies.
    light_modules = {f"norglm.training.{name}" for name in ("config", "step_ranges", "checkpoint", "checkpoint.paths")}
    assert {module for module in modules if module.startswith("norglm.training.")} <= light_modules


@pytest.mark.slow
def test_transformers_serve_gives_the_predictions_of_the_local_backend(tmp_path):
    model = save_model(tmp_path / "model", "gpt2")
    identity_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    AutoTokenizer.from_pretrained(model, chat_template=identity_template).save_pretrained(model)
    port = support.find_free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(model)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def predict_summaries(run_name, *overrides):
        overrides += ("only=summarization", "limit=3", "tasks.summarization.stop=[]")
        evaluate_arguments(build_small_arguments(model, tmp_path, *overrides, run_name=run_name))
        return get_column(read_run_predictions(tmp_path / run_name, "summarization"))

    with subprocess.Popen(command) as server:
        try:
            expected = predict_summaries("local")
            assert all(expected)
            support.wait_until(is_listening, poll_interval=0.2)
            url_override = f"endpoint.url=http://127.0.0.1:{port}/v1"
            assert predict_summaries("chat", url_override, "endpoint.chat=true") == expected
            assert predict_summaries("completions", url_override, "endpoint.chat=false") == expected
        finally:
            server.kill()
