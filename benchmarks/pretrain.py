"""Pretraining throughput and peak memory, against transformers' Trainer with its defaults and tuned."""

import functools
import glob
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import inputs
from benchmarks.interleaving import compute_speedup, format_speedup, run_interleaved
from benchmarks.timing import detect_hardware
from norglm.config.loader import load_config
from norglm.io.schemas import Manifest
from norglm.pretrain.config import PretrainRecipe
from tests import support

_WORKER = "benchmarks.pretrain_worker"
BASELINES = ("shipped", "tuned", "deepspeed")


class Case(NamedTuple):
    recipe: str
    overrides: list[str]
    warmup_steps: int
    timed_steps: int
    model_options: dict | None = None
    """The transformers config of a random model to continue from."""


_CPU_OVERRIDES = ["architecture.layers=4", "train.batch_size=2", "train.micro_batch=2"]
_LLAMA_OVERRIDES = [*_CPU_OVERRIDES, "architecture.feed_forward=null"]
_CONTINUED_OVERRIDES = ["train.batch_size=1", "train.micro_batch=1"]  # Two take the Gemma baseline over 14 GB.
_SMALL_SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
_SMALL_LAYERS = {"layer_types": [*3 * ["sliding_attention"], "full_attention"], "sliding_window": 512}
_GEMMA = {"model_type": "gemma3_text", "vocab_size": 262_144, "num_key_value_heads": 1, "sliding_window": 512}
_OLMO = {"model_type": "olmo3", "vocab_size": 100_278}
_GEMMA_1B = _GEMMA | {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4}
_OLMO_1B = _OLMO | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 16}
CPU_CASES = {
    "width-256": Case("norgpt-369m", [*_CPU_OVERRIDES, "architecture.width=256", "architecture.heads=4"], 2, 6),
    "width-1024": Case("norgpt-369m", _CPU_OVERRIDES, 2, 4),
    "llama-256": Case("norllama-3b", [*_LLAMA_OVERRIDES, "architecture.width=256", "architecture.heads=4"], 2, 6),
    "llama-1024": Case("norllama-3b", [*_LLAMA_OVERRIDES, "architecture.width=1024", "architecture.heads=16"], 2, 4),
    "gemma-256": Case("continue", _CONTINUED_OVERRIDES, 2, 4, _GEMMA | _SMALL_SIZES | _SMALL_LAYERS | {"head_dim": 64}),
    "olmo-256": Case("continue", _CONTINUED_OVERRIDES, 2, 4, _OLMO | _SMALL_SIZES | _SMALL_LAYERS),
}
GPU_CASES = {
    "norllama-3b": Case("norllama-3b", ["train.micro_batch=2"], 2, 6),
    "norgpt-369m": Case("norgpt-369m", ["train.micro_batch=12"], 5, 15),
    "norgpt-3b": Case("norgpt-3b", ["train.micro_batch=2"], 2, 6),
    "gemma-1b": Case("continue", ["train.micro_batch=4"], 2, 6, _GEMMA_1B),
    "olmo-1b": Case(
        "continue", ["architecture.context=8192", "train.batch_size=16", "train.micro_batch=1"], 2, 6, _OLMO_1B
    ),
}
CASES = CPU_CASES | GPU_CASES


def add_options(parser):
    parser.add_argument("--case", action="append", choices=CASES, help="by default those that suit the machine")
    parser.add_argument("--litgpt", metavar="PYTHON", help="an interpreter with litgpt, a baseline for Llama")
    parser.add_argument("--peer", action="append", choices=BASELINES, help="a baseline; by default all")
    inputs.add_override_option(parser)


def run_benchmark(arguments):
    device, _ = detect_hardware()
    cases = {}
    with tempfile.TemporaryDirectory() as directory:
        names = arguments.case or (GPU_CASES if device.is_gpu else CPU_CASES)
        data_description = "synthetic ids"
        if not all(CASES[name].model_options for name in names):
            corpus, data_description = _prepare_data(arguments.input, Path(directory, "corpus"), device.is_gpu)
        for name in names:
            if model_options := CASES[name].model_options:
                overrides = [*arguments.set, *_prepare_base_model(model_options, Path(directory, name))]
            else:
                overrides = [*arguments.set, f"data={corpus}"]
            baselines = list(arguments.peer or BASELINES)
            if arguments.litgpt and "llama" in name:
                baselines.append("litgpt")
            cases[name] = {
                baseline: _compare_with_baseline(name, baseline, overrides, device.is_gpu, arguments.litgpt)
                for baseline in baselines
            }

    def find_minimum(key, baselines):
        comparisons = [case[baseline] for case in cases.values() for baseline in baselines if baseline in case]
        return min((comparison[key] for comparison in comparisons if key in comparison), default=None)

    return {
        "ratio": find_minimum("ratio", ["tuned", "deepspeed", "litgpt"]),
        "ratio_as_shipped": find_minimum("ratio", ["shipped"]),
        "memory_ratio": find_minimum("memory_ratio", BASELINES),
        "data": data_description,
        "hardware": {"device": device.name, "cores": device.cores, "bf16": device.bf16, "torch": torch.__version__},
        "cases": cases,
    }


def _prepare_data(input_path, directory, on_gpu):
    """Return the directory of a prepared corpus, and its description."""
    if input_path and inputs.is_prepared_corpus(input_path):
        return Path(input_path).resolve(), input_path
    # A GPU container may lack the corpus stage's libraries, and speed does not depend on the token ids.
    if not input_path and (on_gpu or not glob.glob(support.REVIEWS_GLOB)):  # noqa: PTH207
        return support.write_random_corpus(directory, inputs.VOCAB_SIZE, 2_000_000), "synthetic ids"
    return inputs.prepare_corpus(input_path or support.REVIEWS_GLOB, directory), input_path or "NoReC"


def _prepare_base_model(model_options, directory):
    """Write a model with random weights and a corpus of synthetic ids in its vocabulary. Return their overrides."""
    corpus = support.write_random_corpus(directory / "corpus", model_options["vocab_size"], 2_000_000)
    config = AutoConfig.for_model(**model_options, max_position_embeddings=32_768, eos_token_id=0, pad_token_id=None)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory / "model")
    AutoTokenizer.from_pretrained(corpus / "tokenizer").save_pretrained(directory / "model")
    return [f"data={corpus}", f"model={directory}/model"]


def _build_litgpt_command(python, result_path, arguments):
    warmup_steps, recipe_name, *overrides = arguments
    recipe = load_config(PretrainRecipe, recipe_name, overrides)
    device, _ = detect_hardware()
    settings = recipe.architecture.model_dump() | {
        "intermediate_size": recipe.architecture.intermediate_size,
        "vocab_size": Manifest.read(Path(recipe.data) / "manifest.json").tokenizer.vocab_size,
        "batch_size": recipe.train.batch_size,
        "micro_batch": recipe.get_micro_batch_size(1),
        "steps": recipe.total_steps,
        "warmup_steps": int(warmup_steps),
        "bf16": recipe.resolve_precision(device) == "bf16",
    }
    allocator_settings = ["MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}"]  # As in the other workers.
    script = Path(__file__).with_name("litgpt_worker.py")
    return ["env", *allocator_settings, python, "-P", script, result_path, json.dumps(settings)]


def _compare_with_baseline(case_name, baseline, overrides, on_gpu, litgpt_python):
    case = CASES[case_name]
    step_count = case.warmup_steps + case.timed_steps
    arguments = [str(case.warmup_steps), case.recipe, *case.overrides, f"train.steps={step_count}", *overrides]
    print(f"{case_name}: norglm and {baseline}", file=sys.stderr, flush=True)
    command_builders = {"litgpt": functools.partial(_build_litgpt_command, litgpt_python)}
    if on_gpu:  # Two workers do not fit at once, and a GPU's speed is steady.
        norglm_result = _run_largest_micro_batch("norglm", arguments, command_builders)
        baseline_result = _run_largest_micro_batch(baseline, arguments, command_builders)
    else:
        norglm_result, baseline_result = run_interleaved(_WORKER, ["norglm", baseline], arguments, command_builders)
    if "error" in norglm_result:
        raise SystemExit(f"norglm failed on {case_name}: {norglm_result['error']}")
    comparison = {"norglm": norglm_result, "peer": baseline_result}
    if "error" not in baseline_result:
        comparison |= compute_speedup(norglm_result, baseline_result)
        comparison["memory_ratio"] = baseline_result["peak_gib"] / norglm_result["peak_gib"]
    return comparison


def _run_largest_micro_batch(implementation, arguments, command_builders):
    """Run one worker alone, halving its micro-batch until it fits in memory."""
    while True:
        (result,) = run_interleaved(_WORKER, [implementation], arguments, command_builders)
        if "error" not in result or result["micro_batch"] == 1:
            return result
        arguments = [*arguments, f"train.micro_batch={result['micro_batch'] // 2}"]


def _format_throughput(result):
    if "error" in result:
        return result["error"]
    mfu = f", MFU {result['mfu']:.0%}" if "mfu" in result else ""
    return f"{result['tokens_per_s']:,.0f} tokens/s{mfu}, {result['peak_gib']:.1f} GiB"


def format_results(results):
    lines = [
        f"{name}: norglm {_format_throughput(comparison['norglm'])}; "
        f"{baseline} {_format_throughput(comparison['peer'])}{format_speedup(comparison)}"
        for name, case in results["cases"].items()
        for baseline, comparison in case.items()
    ]
    ratios = [f"{key} {results[key]:.2f}" for key in ("ratio", "ratio_as_shipped", "memory_ratio") if results[key]]
    return "\n".join([*lines, ", ".join(ratios)])
