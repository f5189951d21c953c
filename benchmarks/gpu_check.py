"""`make gpu-check`: the GPU tests, the two main commands and the timings, within one time limit.

Each result is written as it arrives. With --rehearse it runs on a CPU, at tiny sizes.
"""

import argparse
import fnmatch
import functools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import finetune, inputs, rlhf
from benchmarks.scheduler import JobFailedError, Scheduler
from norglm.config.loader import load_config
from norglm.energy import devices
from norglm.pretrain import memory
from norglm.pretrain.config import PretrainRecipe
from tests import support

PYTHON = [sys.executable, "-m"]
TINY_MODEL = [
    f"architecture.{size}" for size in ("layers=2", "width=48", "heads=4", "feed_forward=64", "kv_heads=null")
]


class Part(NamedTuple):
    """`run` takes the part's name, log file and priority, and returns its metrics."""

    run: Callable
    dependencies: tuple[str, ...] = ()


class GpuCheck:
    def __init__(self, arguments, scratch):
        self.arguments = arguments
        self.scratch = scratch
        self.is_rehearsal = arguments.rehearse
        self.device = None if self.is_rehearsal else devices.get_gpu_device(0)
        self.memory_gib = 0.97 * self.device.memory / 2**30 if self.device else 1e9
        # A worker's kernels for one step are the most that can be queued when it is suspended.
        drain_seconds = 0 if self.is_rehearsal else 1
        self.scheduler = Scheduler(self.memory_gib, len(os.sched_getaffinity(0)), drain_seconds)
        self.synthetic_corpus = support.write_random_corpus(scratch / "corpus", inputs.VOCAB_SIZE, 500_000)
        self.articles = arguments.articles or inputs.ARTICLES
        self.results = {}
        self._results_lock = threading.Lock()
        self._started = time.monotonic()

    def list_parts(self):
        """Return the parts in order of priority. A timing is named CASE/IMPLEMENTATION."""
        large_micro_batch = f"train.micro_batch={8 if self.memory_gib > 120 else 2}"
        pretraining = {
            "norgpt-369m": (["norgpt-369m", "train.micro_batch=12"], ["tuned"]),
            "norgpt-3b": (["norgpt-3b", large_micro_batch], ["deepspeed"]),
            "norqwen-3b": (["norqwen-3b", large_micro_batch, "train.batch_size=16"], []),
            "norllama-3b": (["norllama-3b", large_micro_batch], []),
            "norgpt-3b-fp8": (["norgpt-3b", large_micro_batch, "fp8=true"], []),
        }
        parts = {
            "tests": Part(self.run_tests),
            "pretrain": Part(self.run_pretraining),
            "rlhf": Part(self.run_rlhf, ("pretrain",)),
        }
        for size in ("369m", "3b"):
            parts[f"model-{size}"] = Part(functools.partial(self.save_model, size))
        for case, (settings, _) in pretraining.items():
            dependencies = ()
            if "3b" in case:  # Only one fits at a time, so a model of one layer fills the compiler's cache meanwhile.
                parts[f"compile-{case}"] = Part(functools.partial(self.compile_block, settings))
                dependencies = (f"compile-{case}",)
            parts[f"{case}/norglm"] = Part(functools.partial(self.time_pretraining, settings), dependencies)
        for size in ("369m", "3b"):
            model = (f"model-{size}",)
            for implementation in ("norglm", *rlhf.GPU_CASE.baselines):
                parts[f"rloo-{size}/{implementation}"] = Part(functools.partial(self.time_rlhf, size), model)
            for length, (_, baselines) in finetune.GPU_CASES.items():
                for implementation in ("norglm", *baselines):
                    run = functools.partial(self.time_finetuning, size, length)
                    parts[f"lora-{size}-{length}/{implementation}"] = Part(run, model)
            if size == "369m":
                parts["decode"] = Part(self.time_decoding)
        for case, (settings, baselines) in pretraining.items():
            for implementation in baselines:
                parts[f"{case}/{implementation}"] = Part(functools.partial(self.time_pretraining, settings))
        parts["pretrain-fp8"] = Part(functools.partial(self.run_pretraining, overrides=["fp8=true"]))
        # A CPU has no FP8 kernels.
        return {name: part for name, part in parts.items() if not (self.is_rehearsal and "fp8" in name)}

    def run_tests(self, name, log_path, priority):
        options = ["--collect-only"] if self.is_rehearsal else ["--require-gpu", "-n", 4, "--durations", 5]
        self.scheduler.run_command([*PYTHON, "pytest", "-q", "tests/gpu", *options], log_path, 30, priority)
        return {"summary": log_path.read_text().splitlines()[-1]}

    def run_pretraining(self, name, log_path, priority, overrides=()):
        settings = [f"data={self.arguments.corpus or self.synthetic_corpus}", f"out={self.scratch / name}", *overrides]
        settings += ["train.batch_size=24", "train.steps=120", "validation.batches=2", "schedule.warmup_share=0.1"]
        settings += [*TINY_MODEL, "train.batch_size=1", "train.steps=2"] if self.is_rehearsal else []
        command = support.build_deepspeed_command(1, "launch/pretrain.py", "recipes/norgpt-369m-fast.yaml", *settings)
        self.scheduler.run_command(command, log_path, 20, priority)
        result = json.loads((self.scratch / name / "result.json").read_text())
        return {key: result[key] for key in ("steps", "val_loss", "val_bpb")}

    def run_rlhf(self, name, log_path, priority):
        # Synthetic ids come with a tokenizer that cannot read text.
        model = self.scratch / ("pretrain" if self.arguments.corpus else "rlhf-base")
        if not self.arguments.corpus:
            self.save_model("369m", name, log_path, priority, model)
        settings = [f"model={model}", f"reward.encoder={model}", f"data={self.articles}", f"out={self.scratch / name}"]
        settings += ["sft.steps=4", "reward.steps=2", "rl.steps=3", "reward.min_gap=0", "task.answer_tokens=60"]
        settings += ["task.max_tokens=1024", "rl.validate_every=3"]
        command = [*PYTHON, "accelerate.commands.launch", "--num_processes", 1, "recipes/rlhf_summ.py", *settings]
        self.scheduler.run_command(command, log_path, 20, priority)
        result = json.loads((self.scratch / name / "result.json").read_text())
        return {key: result[key] for key in ("reward_accuracy", "similarity_before", "similarity_after")}

    def save_model(self, size, name, log_path, priority, directory=None):
        code = "import sys; from benchmarks import inputs; inputs.save_random_model(*sys.argv[1:3], sys.argv[3:])"
        command = [sys.executable, "-c", code, f"norgpt-{size}", directory or self.scratch / name]
        self.scheduler.run_command(command + TINY_MODEL * self.is_rehearsal, log_path, 8, priority)
        return {}

    def compile_block(self, settings, name, log_path, priority):
        arguments = [0, *self._build_pretraining_arguments(settings), "architecture.layers=1"]
        self._time_worker("pretrain_worker", f"{name}/norglm", arguments, log_path, 16, priority, 1, 0)
        return {}

    def time_pretraining(self, settings, name, log_path, priority):
        recipe_name, *overrides = self._build_pretraining_arguments(settings)
        recipe = load_config(PretrainRecipe, recipe_name, overrides)
        dimensions = recipe.architecture.compute_dimensions(inputs.VOCAB_SIZE)
        planned_gib = 0
        if self.device:
            planned_gib = sum(memory.estimate_device_memory(recipe, dimensions, self.device, 1).values()) / 2**30
        is_norglm = name.endswith("/norglm")
        timed_steps = 4 if "3b" in name else 12
        arguments = [0, recipe_name, *overrides]
        reserved_gib = planned_gib * (1 if is_norglm else 1.5)
        metrics = self._time_worker(
            "pretrain_worker", name, arguments, log_path, reserved_gib, priority, 2, timed_steps
        )
        metrics["tokens_per_s"] = recipe.tokens_per_step / metrics["seconds"]
        metrics["micro_batch"] = recipe.get_micro_batch_size(1)
        if self.device and self.device.peak_flops:
            metrics["mfu"] = metrics["tokens_per_s"] * dimensions.flops_per_token / self.device.peak_flops
        return metrics | ({"planned_gib": planned_gib} if is_norglm else {})

    def time_finetuning(self, size, length, name, log_path, priority):
        data = (
            self.articles if length == "long" else finetune.prepare_data(length, self._get_scratch_path(name, ".jsonl"))
        )
        settings = finetune.build_overrides(
            self.scratch / f"model-{size}", data, finetune.GPU_CASES[length].batch_size, steps=20
        )
        settings += [] if self.is_rehearsal else ["compile=true"]
        memory_gib = {"369m": 14, "3b": 45}[size]
        return self._time_worker("finetune_worker", name, settings, log_path, memory_gib, priority, 4, 12)

    def time_rlhf(self, size, name, log_path, priority):
        batch_size = 2 if self.is_rehearsal else rlhf.GPU_CASE.batch_size
        settings = rlhf.build_overrides(self.scratch / f"model-{size}", self.articles, batch_size, steps=8)
        settings += ["task.answer_tokens=4"] * self.is_rehearsal
        memory_gib = {"369m": 20, "3b": 70}[size] * (2 if name.endswith("tuned-1") else 1)
        return self._time_worker("rlhf_worker", name, settings, log_path, memory_gib, priority, 2, 3)

    def time_decoding(self, name, log_path, priority):
        result_path = self._get_scratch_path(name, ".json")
        options = ["--out", result_path, "--profile", "--peer", "no-cudnn", "--steps", 8 if self.is_rehearsal else 32]
        self.scheduler.run_timed_module(["benchmarks", "decode", *options], log_path, 40, priority)
        cases = json.loads(result_path.read_text())["cases"]
        return {
            case: {implementation: timing["step_ms"] for implementation, timing in timings.items()}
            for case, timings in cases.items()
        }

    def _build_pretraining_arguments(self, settings):
        rehearsal = [*TINY_MODEL, "architecture.context=16", "train.batch_size=2"] * self.is_rehearsal
        return [*settings, f"data={self.synthetic_corpus}", "train.steps=20", *rehearsal]

    def _get_scratch_path(self, name, suffix=""):
        return self.scratch / (name.replace("/", "-") + suffix)

    def _time_worker(self, module, name, arguments, log_path, memory_gib, priority, warmup_steps, timed_steps):
        result_path = self._get_scratch_path(name, ".json")
        command = [*PYTHON, f"benchmarks.{module}", result_path, name.partition("/")[2], *arguments]
        command.append(f"out={self._get_scratch_path(name)}")
        if self.is_rehearsal:
            warmup_steps = 0
            timed_steps = min(timed_steps, 1)
        step_seconds = self.scheduler.time_steps(command, log_path, memory_gib, priority, warmup_steps, timed_steps)
        if not step_seconds:
            return {}
        timing = {"seconds": statistics.median(step_seconds), "seconds_range": [min(step_seconds), max(step_seconds)]}
        return timing | json.loads(result_path.read_text())

    def record_result(self, name, result):
        with self._results_lock:
            self.results[name] = result
            rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
            print(f"{time.monotonic() - self._started:4.0f} s  {name}: {rounded}", flush=True)
            hardware = {"device": self.device.name if self.device else "CPU", "torch": torch.__version__}
            summary = hardware | {"ratios": compute_ratios(self.results), "parts": self.results}
            (self.arguments.out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

    def run_parts(self, parts):
        """Return the names of the parts that failed, or did not finish within the time limit."""
        futures = {name: Future() for name in parts}
        log_directory = self.scratch / "logs"
        log_directory.mkdir()

        def run_part(name, priority):
            log_path = log_directory / (name.replace("/", "-") + ".log")
            log_path.touch()
            try:
                if not all(futures[dependency].result() for dependency in parts[name].dependencies):
                    raise JobFailedError("a part that it depends on failed")
                result = parts[name].run(name, log_path, priority)
            except Exception as error:
                result = {"error": repr(error), "last_line": log_path.read_text().strip().rpartition("\n")[2][-200:]}
            self._append_log(name, log_path)
            self.record_result(name, result)
            futures[name].set_result("error" not in result)

        for priority, name in enumerate(parts):
            threading.Thread(target=run_part, args=(name, priority), daemon=True).start()
            time.sleep(0.05)  # So that requests for memory arrive in order.
        try:
            wait(futures.values(), self.arguments.time_limit - (time.monotonic() - self._started))
            for log_path in log_directory.iterdir():
                self._append_log(f"{log_path.stem} (unfinished)", log_path)
            return [name for name, future in futures.items() if not (future.done() and future.result())]
        finally:
            self._results_lock.acquire()  # Or the parts that are now killed would be recorded as failures.
            self.scheduler.stop()

    def _append_log(self, title, log_path):
        with self._results_lock, (self.arguments.out / "logs.txt").open("a") as logs:
            if log_path.exists():
                logs.write(f"\n===== {title}\n{log_path.read_text(errors='replace')}")
                log_path.unlink()


def compute_ratios(results):
    """Return the fastest baseline's step time divided by norglm's, for each case."""
    seconds = {name: result["seconds"] for name, result in results.items() if "/" in name and "seconds" in result}
    ratios = {}
    for name, baseline_seconds in seconds.items():
        case, _, implementation = name.partition("/")
        if implementation != "norglm" and f"{case}/norglm" in seconds:
            ratios[case] = min(baseline_seconds / seconds[f"{case}/norglm"], ratios.get(case, float("inf")))
    return ratios


def select_parts(parts, patterns):
    """Return the parts that match `patterns`, with those that they depend on."""
    selected = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(parts, pattern)):
            raise SystemExit(f"{pattern} matches none of: {' '.join(parts)}")
        selected.update(matches, *(parts[name].dependencies for name in matches))
    return {name: part for name, part in parts.items() if name in selected}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["*"], help="names or glob patterns; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="gets summary.json and logs.txt")
    parser.add_argument("--corpus", type=Path, help="a prepared corpus of real text; by default synthetic ids")
    parser.add_argument("--articles", type=Path, help="articles with summaries; by default the test data's")
    parser.add_argument("--time-limit", type=float, default=560, help="in seconds")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at tiny sizes")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. `make gpu-rehearsal` runs the check on a CPU.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "logs.txt").write_text("")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = GpuCheck(arguments, Path(scratch))
        incomplete = check.run_parts(select_parts(check.list_parts(), arguments.parts))
    print("Ratios:", {case: round(ratio, 2) for case, ratio in compute_ratios(check.results).items()})
    if incomplete:
        raise SystemExit(f"Failed or unfinished: {' '.join(incomplete)}")


if __name__ == "__main__":
    main()
