"""DPO in pairs per second over one epoch, including the reference log-probabilities, against TRL's DPOTrainer."""

import statistics
import sys
import tempfile

import torch

from benchmarks import inputs
from benchmarks.finetune import Case
from benchmarks.interleaving import compute_speedup, format_cases, run_implementations
from tests import support

_WORKER = "benchmarks.dpo_worker"
_WARMUP_STEPS = 1
_DATA = support.TEST_DATA / "tasks" / "preferences-translation.jsonl.gz"
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_CASE = Case(2, ["tuned-2", "compact-2"])
GPU_CASE = Case(16, ["tuned-1", "tuned-2", "tuned-4"])
# The learning rate is constant, and each step's loss reaches the host before the clock is read.
_COMMON_OVERRIDES = ["optimizer.lr=2e-5", "schedule.final_lr=2e-5", "schedule.warmup_share=0", "log_every=1"]
_COMMON_OVERRIDES += ["validation.examples=1", "validation.every=1000000"]


def add_options(parser):
    parser.add_argument("--peer", action="append", help="a baseline: defaults, tuned-N or compact-N")
    parser.add_argument("--steps", type=int, default=3, help=f"timed steps, after {_WARMUP_STEPS} warm-up step")
    parser.add_argument("--model", action="append", help=f"a model with a chat template, by default {_MODEL}")
    inputs.add_override_option(parser)


def run_benchmark(arguments):
    on_gpu = torch.cuda.is_available()
    case = GPU_CASE if on_gpu else CPU_CASE
    sizes = [f"train.batch_size={case.batch_size}", f"train.steps={_WARMUP_STEPS + arguments.steps}"]
    cases = {}
    with tempfile.TemporaryDirectory() as directory:
        for model_name, model in inputs.iterate_models(arguments.model or [_MODEL], directory):
            overrides = [*_COMMON_OVERRIDES, *sizes, f"model={model}", f"data={arguments.input or _DATA}"]
            print(model_name, file=sys.stderr, flush=True)
            cases[model_name] = _run_case(arguments.peer or case.baselines, [*overrides, *arguments.set], on_gpu)
    ratios = [(name, result["ratio"]) for case in cases.values() for name, result in case.items() if "ratio" in result]
    return {
        "ratio": min((ratio for _, ratio in ratios), default=None),
        "ratio_unmodified": min((ratio for name, ratio in ratios if not name.startswith("compact")), default=None),
        "cases": cases,
    }


def _run_case(baselines, overrides, on_gpu):
    results = run_implementations(_WORKER, baselines, overrides, on_gpu)
    for name, result in results.items():
        if "error" in result:
            continue
        # Each step gets a share of the reference pass in proportion to its own duration.
        reference_factor = 1 + result["reference_seconds"] / sum(result["step_seconds"])
        result["step_seconds"] = [reference_factor * seconds for seconds in result["step_seconds"]]
        result["pairs_per_s"] = result["pairs_per_step"] / statistics.mean(result["step_seconds"][_WARMUP_STEPS:])
        if name != "norglm":
            result |= compute_speedup(results["norglm"], result, _WARMUP_STEPS)
            loss_pairs = zip(result["losses"], results["norglm"]["losses"], strict=True)
            result["loss_gap"] = max(abs(baseline_loss / loss - 1) for baseline_loss, loss in loss_pairs)
    return results


def format_results(results):
    return format_cases(results, "pairs", "ratio_unmodified")
