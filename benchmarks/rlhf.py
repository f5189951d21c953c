"""RLOO in episodes per second, against TRL's RLOOTrainer, with articles of 900 tokens and summaries of 60."""

import statistics
import sys
import tempfile

import torch

from benchmarks import inputs
from benchmarks.finetune import Case
from benchmarks.interleaving import compute_speedup, format_speedup, run_implementations

_WORKER = "benchmarks.rlhf_worker"
_WARMUP_STEPS = 1
CPU_CASE = Case(2, ["tuned-1", "tuned-4"])
GPU_CASE = Case(8, ["defaults", "tuned-1", "tuned-4"])
_COMMON_OVERRIDES = ["task.max_tokens=960", "task.answer_tokens=60", "sft.skip=true", "rl.samples=4"]
_COMMON_OVERRIDES += ["split.most_validation=1", "split.reward=0.01", "rl.validate_every=1000000", "rl.collapse=0"]


def add_options(parser):
    parser.add_argument("--peer", action="append", help="a baseline: defaults, or tuned-N with N micro-batches a step")
    parser.add_argument("--steps", type=int, default=3, help=f"timed steps, after {_WARMUP_STEPS} warm-up step")
    inputs.add_model_option(parser)
    inputs.add_override_option(parser)


def build_overrides(model, data, batch_size, steps):
    locations = [f"model={model}", f"reward.encoder={model}", f"data={data}"]
    return [*_COMMON_OVERRIDES, *locations, f"rl.batch_size={batch_size}", f"rl.steps={steps}"]


def run_benchmark(arguments):
    on_gpu = torch.cuda.is_available()
    case = GPU_CASE if on_gpu else CPU_CASE
    data = arguments.input or inputs.ARTICLES
    cases = {}
    with tempfile.TemporaryDirectory() as directory:
        for model_name, model in inputs.iterate_models(arguments.model, directory):
            overrides = build_overrides(model, data, case.batch_size, _WARMUP_STEPS + arguments.steps)
            print(model_name, file=sys.stderr, flush=True)
            cases[model_name] = _run_case(arguments.peer or case.baselines, [*overrides, *arguments.set], on_gpu)
    ratios = [result["ratio"] for results in cases.values() for result in results.values() if "ratio" in result]
    return {"ratio": min(ratios, default=None), "cases": cases}


def _run_case(baselines, overrides, on_gpu):
    results = run_implementations(_WORKER, baselines, overrides, on_gpu)
    for name, result in results.items():
        if "error" in result:
            continue
        result["episodes_per_s"] = result["episodes_a_step"] / statistics.mean(result["step_seconds"][_WARMUP_STEPS:])
        if name != "norglm":
            result |= compute_speedup(results["norglm"], result, _WARMUP_STEPS)
    return results


def _format_result(result):
    if "error" in result:
        return result["error"]
    line = "{episodes_per_s:.2f} episodes/s of {length:.0f} tokens, {peak_gib:.1f} GiB".format_map(result)
    return line + format_speedup(result)


def format_results(results):
    lines = [
        f"{model_name}: {name} {_format_result(result)}"
        for model_name, case in results["cases"].items()
        for name, result in case.items()
    ]
    return "\n".join([*lines, f"ratio {results['ratio'] or 0:.2f}"])
