"""LoRA fine-tuning in examples per second, against TRL's SFTTrainer with its defaults and tuned."""

import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import inputs
from benchmarks.interleaving import compute_speedup, format_cases, run_implementations
from norglm.io.files import write_json_lines

_WORKER = "benchmarks.finetune_worker"
_WARMUP_STEPS = 3


class Case(NamedTuple):
    batch_size: int
    baselines: list[str]
    """Names that the benchmark's worker accepts."""


CPU_CASES = {
    "long": Case(2, ["padded-1", "padded-2", "padded-2-compiled"]),
    "short": Case(8, ["padded-2", "padded-4", "packed-1", "packed-1-compiled"]),
}
GPU_CASES = {
    "long": Case(8, ["padded-2", "padded-2-compiled"]),
    "short": Case(32, ["padded-1", "packed-1", "packed-1-compiled"]),
}
# The learning rate is constant, and each step's loss reaches the host before the clock is read.
_COMMON_OVERRIDES = ["optimizer.lr=2e-4", "schedule.final_lr=2e-4", "schedule.warmup_share=0", "log_every=1"]
_COMMON_OVERRIDES += ["task.max_tokens=1024", "validation.examples=1", "validation.every=1000000"]


def add_options(parser):
    parser.add_argument("--case", action="append", choices=CPU_CASES, help="by default both")
    parser.add_argument("--peer", action="append", help="a baseline: defaults, or as in padded-2 and packed-1-compiled")
    parser.add_argument("--steps", type=int, default=4, help=f"timed steps, after {_WARMUP_STEPS} warm-up steps")
    inputs.add_model_option(parser)
    inputs.add_override_option(parser)


def build_overrides(model, data, batch_size, steps):
    sizes = [f"train.batch_size={batch_size}", f"train.steps={steps}"]
    return [*_COMMON_OVERRIDES, f"model={model}", f"data={data}", *sizes]


def run_benchmark(arguments):
    on_gpu = torch.cuda.is_available()
    cases = {}
    with tempfile.TemporaryDirectory() as directory:
        for model_name, model in inputs.iterate_models(arguments.model, directory):
            for case_name in arguments.case or CPU_CASES:
                case = (GPU_CASES if on_gpu else CPU_CASES)[case_name]
                data = arguments.input or prepare_data(case_name, Path(directory, f"{case_name}.jsonl"))
                overrides = build_overrides(model, data, case.batch_size, _WARMUP_STEPS + arguments.steps)
                overrides += ["compile=true"] if on_gpu else []
                baselines = arguments.peer or ["defaults", *case.baselines]
                print(f"{model_name}, {case_name}", file=sys.stderr, flush=True)
                cases[f"{model_name}, {case_name}"] = run_case(baselines, [*overrides, *arguments.set], on_gpu)
    return summarize_cases(cases)


def summarize_cases(cases):
    ratios = [(name, result["ratio"]) for case in cases.values() for name, result in case.items() if "ratio" in result]
    return {
        "ratio": min((ratio for name, ratio in ratios if name != "defaults"), default=None),
        "ratio_with_defaults": min((ratio for name, ratio in ratios if name == "defaults"), default=None),
        "cases": cases,
    }


def run_case(baselines, overrides, on_gpu, warmup_steps=_WARMUP_STEPS):
    results = run_implementations(_WORKER, baselines, overrides, on_gpu)
    for name, result in results.items():
        if "error" in result:
            continue
        result["examples_per_s"] = result["examples_a_step"] / statistics.mean(result["step_seconds"][warmup_steps:])
        if name != "norglm":
            result |= compute_speedup(results["norglm"], result, warmup_steps)
            loss_pairs = zip(result["losses"], results["norglm"]["losses"], strict=True)
            result["loss_gap"] = max(abs(baseline_loss / loss - 1) for baseline_loss, loss in loss_pairs)
    return results


def prepare_data(case_name, output_path):
    """Return a data file: news articles with summaries, or 1 to 3 sentences of a review with the next 1 or 2."""
    if case_name == "long":
        return inputs.ARTICLES
    sentences = inputs.read_sentences()
    generator = random.Random(0)
    examples = []
    for start in range(0, len(sentences) - 5, 5):
        article_end = start + generator.randint(1, 3)
        summary_end = article_end + generator.randint(1, 2)
        article = " ".join(sentences[start:article_end])
        examples.append({"article": article, "summary": " ".join(sentences[article_end:summary_end])})
    write_json_lines(output_path, examples)
    return output_path


def format_results(results):
    return format_cases(results, "examples", "ratio_with_defaults")
