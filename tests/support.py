"""Data, small recipes and launch commands that tests and benchmarks share."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
from tokenizers import Tokenizer, models

from norglm.config.loader import load_config
from norglm.io.files import write_json_lines
from norglm.io.schemas import DocumentCounts, Manifest, Shard
from norglm.pretrain.config import PretrainRecipe
from norglm.quickstart.sample import generate_news_item
from norglm.shards import store
from norglm.tokenizer import vocabulary

ROOT = Path(__file__).parent.parent
TEST_DATA = Path(os.environ.get("NORGLM_TEST_DATA", ROOT.parent / "shared" / "data"))
REVIEWS_GLOB = str(TEST_DATA / "corpus" / "norec-*.jsonl.gz")
ONLINE_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}

# Odd sizes make ZeRO pad its partitions, and attention its heads of size 10. Gradients are clipped at every step.
SMALL_OVERRIDES = [
    "architecture.width=30",
    "architecture.heads=3",
    "architecture.feed_forward=51",
    "architecture.context=16",
    "train.steps=6",
    "train.batch_size=4",
    "train.micro_batch=4",
    "optimizer.name=adamw",
    "optimizer.lr=0.01",
    "optimizer.clip=0.5",
    "optimizer.weight_decay=0.1",
    "validation.batches=2",
    "precision=fp32",
]


def build_small_overrides(data, output_directory, *overrides):
    return [*SMALL_OVERRIDES, f"data={data}", f"out={output_directory}", *overrides]


def load_small_recipe(data, output_directory, *overrides):
    return load_config(PretrainRecipe, "norgpt-tiny", build_small_overrides(data, output_directory, *overrides))


def build_command(*arguments):
    return [sys.executable, "-m", "norglm", *map(str, arguments)]


def run_command(arguments, expected_status=0, timeout=1200, **options):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=timeout, **options)
    assert process.returncode == expected_status, process.stdout[-3000:] + process.stderr[-6000:]
    return process


@contextmanager
def serve_http(handler_class):
    """Yield an HTTP server on a free loopback port, which runs in a thread."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def record_hub_requests(*arguments):
    """Return a subcommand's requests to a mock hub. It runs in a new process, since imports may send requests too."""
    requests = []

    class MockHub(BaseHTTPRequestHandler):
        def log_request(self, *unused):
            requests.append(self.requestline)

    with serve_http(MockHub) as server:
        environment = {name: value for name, value in os.environ.items() if name not in ("CI", "HF_HUB_OFFLINE")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_TELEMETRY": "0"}
        run_command(build_command(*arguments), env=environment)
    return requests


def require_hub_model(model_id):
    """Download the weights of `model_id`, or skip the test if the hub is unreachable."""
    code = f"import huggingface_hub; huggingface_hub.hf_hub_download({model_id!r}, 'model.safetensors')"
    if subprocess.run([sys.executable, "-c", code], env=ONLINE_ENVIRONMENT, capture_output=True).returncode:
        pytest.skip(f"the download of {model_id} from the hub failed")
    return model_id


def download_hub_model(model_id):
    """As `require_hub_model`, but return a directory with the weights, the configs and the tokenizer."""
    code = (
        "import huggingface_hub as hub, sys; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:], "
        "ignore_patterns='*/*'))"
    )
    command = [sys.executable, "-c", code, require_hub_model(model_id), "*.json", "*.txt", "*.safetensors"]
    return run_command(command, env=ONLINE_ENVIRONMENT).stdout.strip()


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=120, describe_failure=str, poll_interval=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout} s. {describe_failure()}"
        time.sleep(poll_interval)
    return result


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            member.kill()


def build_deepspeed_command(world_size, script, *arguments):
    options = ["--num_gpus", world_size, "--master_addr", "127.0.0.1", "--master_port", find_free_port()]
    return [sys.executable, "-m", "deepspeed.launcher.runner", *options, ROOT / script, *arguments]


def run_on_two_ranks(script, arguments, expected_status=0):
    """Run `script` under `accelerate launch`, which starts two CPU ranks only with --multi_gpu."""
    options = ["--multi_gpu", "--num_processes", 2]
    options += ["--main_process_ip", "127.0.0.1", "--main_process_port", find_free_port()]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, ROOT / script, *arguments]
    return run_command(command, expected_status, env=os.environ | {"ACCELERATE_USE_CPU": "1"})


def read_directory_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_random_corpus(directory, vocab_size, token_count):
    """Write a corpus of Zipf-distributed token ids, without importing the corpus stage's libraries."""
    token_ids = {vocabulary.END_OF_TEXT: 0} | {f"w{token_id}": token_id for token_id in range(1, vocab_size)}
    tokenizer_directory = directory / "tokenizer"
    tokenizer_directory.mkdir(parents=True)
    Tokenizer(models.WordLevel(token_ids, vocabulary.END_OF_TEXT)).save(str(tokenizer_directory / "tokenizer.json"))
    (tokenizer_directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": vocabulary.END_OF_TEXT}))
    generator = np.random.default_rng(0)
    shards = []
    for split in ("train", "validation"):
        shard = Shard(name="random", split=split, source="random", lang="und")
        with store.open_shard_writer(directory, shard, vocab_size) as append_tokens:
            append_tokens((vocab_size ** generator.random(token_count)).astype(np.uint32), np.array([token_count]))
        shards.append(shard)
    tokenizer = vocabulary.read_tokenizer_info(tokenizer_directory)
    Manifest(
        fingerprint=store.compute_corpus_fingerprint(tokenizer, shards),
        made_from="",
        licences={},
        decontaminated_against={},
        tokens_per_word={},
        tokens=2 * token_count,
        documents=DocumentCounts(read=2, kept=2),
        by_source={},
        by_language={},
        tokenizer=tokenizer,
        dtype=store.get_token_dtype(vocab_size),
        inputs=[],
        shards=shards,
    ).write(directory / "manifest.json")
    return directory


def write_news_items(path, indices):
    write_json_lines(path, map(generate_news_item, indices))
