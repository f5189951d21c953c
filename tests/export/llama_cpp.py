"""Runs a GGUF file in llama.cpp's server, and compares it with transformers."""

import json
import shutil
import subprocess
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest
import torch

from tests import support

requires_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")


class LlamaServer:
    def __init__(self, port):
        self._port = port
        self.url = f"http://127.0.0.1:{port}"

    def send_request(self, path, **body):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=300)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read()
        if response.status != 200:
            raise ConnectionError(f"{path} returned {response.status}: {content}")
        return json.loads(content)

    def encode_text(self, text, **options):
        return self.send_request("/tokenize", content=text, add_special=True, **options)["tokens"]

    def generate_greedily(self, prompt, token_count):
        options = {"temperature": 0, "n_probs": 1, "return_tokens": True, "cache_prompt": False}
        return self.send_request("/completion", prompt=prompt, n_predict=token_count, **options)


@contextmanager
def start_server(path):
    port = support.find_free_port()
    command = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", port, "--jinja", "--no-warmup"]
    command += ["--threads", 1, "--threads-http", 1, "--parallel", 1, "--ctx-size", 256, "--fit", "off"]
    log_path = path.with_suffix(".log")
    server = LlamaServer(port)
    with log_path.open("w") as log, subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process:

        def is_ready():
            assert process.poll() is None, log_path.read_text(errors="replace")[-3000:]
            with suppress(ConnectionError):
                return server.encode_text("a")

        try:
            support.wait_until(is_ready)
            yield server
        finally:
            process.kill()


@torch.no_grad()
def assert_same_continuation(server, model, prompt_ids, tolerance, token_count=16):
    """Each token that llama.cpp generates has the same log-probability in `model`, and is the most likely one there.

    A token within `tolerance` of the most likely one is a tie, which rounding may decide either way.
    """
    response = server.generate_greedily(prompt_ids, token_count)
    token_ids = response["tokens"]
    assert len(token_ids) == token_count or response["stop_type"] == "eos"
    log_probabilities = (
        model(torch.tensor([prompt_ids + token_ids])).logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1)
    )
    expected = log_probabilities[range(len(token_ids)), token_ids]
    actual = torch.tensor([entry["logprob"] for entry in response["completion_probabilities"]])
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(expected, log_probabilities.max(-1).values, rtol=0, atol=tolerance)
