"""The time that norglm needs to reach a GPT-2's loss after 10 tokens per parameter, against three tuned baselines."""

import functools
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import inputs
from benchmarks.interleaving import run_interleaved
from benchmarks.time_to_loss_cases import CASES
from benchmarks.time_to_loss_worker import run_training
from norglm.io.files import read_json_lines
from norglm.io.schemas import Manifest
from tests import support

RATIO_KEYS = {"gpt2": "ratio", "same_architecture": "ratio_same_architecture", "same_optimizer": "ratio_same_optimizer"}
_CACHE_PATH = Path(__file__).with_name("time_to_loss_cache.jsonl")
_MAX_RUNS = 4
_LOSS_EXPONENT = 0.08  # The loss falls as about tokens^-0.08 here. This only chooses the next budget.
_TIMED_INTERVALS = 30


def add_options(parser):
    parser.add_argument("--case", action="append", choices=CASES, help="by default all")
    parser.add_argument("--seeds", type=int, help="the number of seeds; by default the case's")
    parser.add_argument("--tokens", type=float, help="GPT-2's token budget; by default 10 per parameter")
    parser.add_argument("--cache", type=Path, default=_CACHE_PATH, help="the file of the baselines' finished runs")
    inputs.add_override_option(parser)


def run_benchmark(arguments):
    if torch.cuda.is_available():  # The Trainer would split its batch over all visible GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with tempfile.TemporaryDirectory() as directory:
        corpus = arguments.input or support.REVIEWS_GLOB
        if not inputs.is_prepared_corpus(corpus):
            corpus = inputs.prepare_corpus_with_gpt2_tokenizer(corpus, directory, 2048)
        cases = {name: _run_case(CASES[name], corpus, arguments) for name in arguments.case or CASES}
    ratios = {key: [case[key] for case in cases.values()] for key in RATIO_KEYS.values()}
    minimums = {key: None if None in values else min(values) for key, values in ratios.items()}
    return minimums | {"data": arguments.input or "NoReC", "cases": cases}


def _run_case(case, corpus, arguments):
    implementations = case.implementations
    fingerprint = Manifest.read(Path(corpus, "manifest.json")).fingerprint
    token_scale = (arguments.tokens or implementations["gpt2"].tokens) / implementations["gpt2"].tokens

    def train_model(name, seed, tokens):
        """Only the baselines' runs are cached. Their loss depends on their settings and data, and not on norglm."""
        overrides = [*implementations[name].overrides, *arguments.set, f"seed={seed}", f"train.tokens={tokens:.0f}"]
        key = {"corpus": fingerprint, "settings": dict(override.split("=", 1) for override in overrides)}
        cached_runs = read_json_lines(arguments.cache) if name != "norglm" and arguments.cache.exists() else []
        if run := next((entry["run"] for entry in cached_runs if entry["key"] == key), None):
            return run
        overrides += [f"data={corpus}", f"compile={torch.cuda.is_available()}"]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            run = pool.submit(run_training, name == "norglm", implementations[name].recipe, overrides).result()
        print(name, f"seed {seed}", run, file=sys.stderr, flush=True)
        if name != "norglm":
            with arguments.cache.open("a") as cache:
                print(json.dumps({"key": key, "run": run}), file=cache)
        return run

    seeds = []
    for seed in range(arguments.seeds or case.seed_count):
        target = train_model("gpt2", seed, token_scale * implementations["gpt2"].tokens)
        runs = {"gpt2": [target]}
        tokens = {"gpt2": target["tokens"]}
        for name in ("norglm", "same_architecture", "same_optimizer"):
            train_with_budget = functools.partial(train_model, name, seed)
            initial_tokens = token_scale * implementations[name].tokens
            runs[name] = search_token_budget(train_with_budget, initial_tokens, target["val_bpb"], name == "norglm")
            find_tokens = find_shortest_run if name == "norglm" else interpolate_tokens
            tokens[name] = find_tokens(runs[name], target["val_bpb"])
        seeds.append({"target_bpb": target["val_bpb"], "tokens": tokens, "runs": runs})
    seconds_per_token = measure_throughput(implementations, [f"data={corpus}", *arguments.set])
    return compute_ratios(seeds, seconds_per_token) | {"seconds_per_token": seconds_per_token, "seeds": seeds}


def search_token_budget(train_model, initial_tokens, target_bpb, must_reach):
    """Train complete runs, adjusting their length until one ends near `target_bpb`, and return them.

    With `must_reach`, that run must end at or below the target.
    """
    runs = [train_model(initial_tokens)]
    while len(runs) < _MAX_RUNS:
        factor = (runs[-1]["val_bpb"] / target_bpb) ** (1 / _LOSS_EXPONENT)
        is_close = 0.9 < factor <= (1 if must_reach else 1.1)
        is_bracketed = len({run["val_bpb"] <= target_bpb for run in runs}) == 2
        if is_close or (is_bracketed and factor <= 1):
            break
        runs.append(train_model(round(runs[-1]["tokens"] * min(max(1.02 * factor, 0.5), 2), -3)))
    return runs


def find_shortest_run(runs, target_bpb):
    """Return the tokens of the shortest run that reached `target_bpb`, or None."""
    return min((run["tokens"] for run in runs if run["val_bpb"] <= target_bpb), default=None)


def interpolate_tokens(runs, target_bpb):
    """Return the tokens at which a baseline reaches `target_bpb`, so that it is not charged for overshooting."""
    closest_run = min(runs, key=lambda run: abs(run["val_bpb"] - target_bpb))
    log_gap = math.log(closest_run["val_bpb"] / target_bpb)
    return closest_run["tokens"] * math.exp(log_gap / _LOSS_EXPONENT) if abs(log_gap) < 0.02 else None


def measure_throughput(implementations, extra_overrides):
    """Return the seconds per token of each implementation, with or without compilation, whichever is faster."""
    seconds_per_token = dict.fromkeys(implementations, math.inf)
    on_gpu = torch.cuda.is_available()

    def build_command(name, compiled, result_path, arguments):
        recipe, overrides, tokens = implementations[name]
        settings = [*overrides, f"train.tokens={tokens:.0f}", *extra_overrides, f"compile={compiled}"]
        worker = [sys.executable, "-m", "benchmarks.time_to_loss_worker", result_path, name, str(_TIMED_INTERVALS)]
        return [*worker, recipe, *settings]

    builders = {
        f"{name}.{compiled}": functools.partial(build_command, name, compiled)
        for name in implementations
        for compiled in ([True] if on_gpu else [False, True])
    }
    for group in [[label] for label in builders] if on_gpu else [list(builders)]:
        for label, result in zip(group, run_interleaved(None, group, [], builders), strict=True):
            name = label.partition(".")[0]
            seconds_per_token[name] = min(seconds_per_token[name], statistics.mean(result["seconds_per_token"]))
    return seconds_per_token


def compute_ratios(seeds, seconds_per_token):
    """Return each baseline's time to the target divided by norglm's: None if either did not get there."""
    ratios = {"factors": {}}
    for name, key in RATIO_KEYS.items():
        ratios[key] = None
        if all(seed["tokens"][name] and seed["tokens"]["norglm"] for seed in seeds):
            token_ratios = [seed["tokens"][name] / seed["tokens"]["norglm"] for seed in seeds]
            throughput_ratio = seconds_per_token[name] / seconds_per_token["norglm"]
            ratios[key] = throughput_ratio * statistics.geometric_mean(token_ratios)
            ratios["factors"][name] = {"tokens": token_ratios, "throughput": throughput_ratio}
    return ratios


def format_results(results):
    lines = []
    for case_name, case in results["cases"].items():
        for name, key in RATIO_KEYS.items():
            if case[key] is None:
                lines.append(f"{case_name}: no {key}, since a run did not reach the target loss")
                continue
            factors = case["factors"][name]
            token_ratios = ", ".join(f"{ratio:.2f}" for ratio in factors["tokens"])
            breakdown = f"{token_ratios} by tokens x {factors['throughput']:.2f} by throughput"
            lines.append(f"{case_name}: {key} {case[key]:.2f}: {breakdown}")
    return "\n".join(lines)
