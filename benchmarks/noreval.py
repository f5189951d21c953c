"""`norglm evaluate noreval` against `lm_eval --model hf`, on NorEval's definitions and copies of three datasets."""

import functools
import json
import math
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer

from benchmarks import inputs
from tests import support
from tests.harness.support import NOREVAL_DIRECTORY, write_noreval_datasets

_CHOICE_VARIANTS = [f"norec_sentence_nob_{formulation}_p0" for formulation in ("cf", "hybrid", "mcf")]
# 5-shot NorQuAD is omitted, since the baseline would take minutes for it alone.
_VARIANTS_BY_SHOT_COUNT = {
    0: [*_CHOICE_VARIANTS, "noridiom_nob_p0", "norquad_nob_p0"],
    5: [*_CHOICE_VARIANTS, "noridiom_nob_p0"],
}
_EXAMPLE_COUNTS = {"question_count": 8, "sentence_count": 48, "idiom_count": 32}
_PROBE_RATIO = 0.25  # The maximum part of each test set on which the tasks are timed separately.
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16"}


def add_options(parser):
    parser.add_argument("--model", help="by default random weights: a small Llama, or on a GPU norgpt-369m")
    parser.add_argument("--scale", type=float, help="a factor for the number of examples: 1, or on a GPU 12")
    parser.add_argument("--batch", action="append", type=int, help="a batch size to try for the harness")
    parser.add_argument("--precision", choices=list(_DTYPE_NAMES), help="by default fp32, or on a GPU bf16")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a machine that is not idle")


def run_benchmark(arguments):
    import datasets

    from norglm.harness.definitions import resolve_definitions

    on_gpu = torch.cuda.is_available()
    precision = arguments.precision or ("bf16" if on_gpu else "fp32")
    batch_sizes = arguments.batch or ([16, 64, 256] if on_gpu else [1, 8, 32])
    scale = arguments.scale or (12 if on_gpu else 1)
    read_clock = _read_cpu_time if arguments.cpu_time else time.perf_counter
    definitions = resolve_definitions(str(NOREVAL_DIRECTORY) if NOREVAL_DIRECTORY.is_dir() else None)
    # Standard output is for the JSON, and DeepSpeed logs to it when it is imported.
    with tempfile.TemporaryDirectory() as temporary_directory, redirect_stdout(sys.stderr):
        directory = Path(temporary_directory)
        datasets.config.HF_DATASETS_CACHE = directory / "cache"
        model = arguments.model or _save_default_model(directory / "model", on_gpu)
        model = str(Path(model).resolve()) if Path(model).exists() else model
        example_counts = {name: math.ceil(scale * count) for name, count in _EXAMPLE_COUNTS.items()}
        write_noreval_datasets(directory / "data", **example_counts)
        settings = {
            "model": model,
            "tasks_path": str(definitions.directory),
            "data_path": str(directory / "data"),
            "precision": precision,
            "chat_template": "false",
        }
        tasks = _time_tasks(settings, batch_sizes, read_clock)
        commands = {}
        for shot_count, task_timings in tasks.items():
            total_seconds = {
                size: sum(timing["baseline_seconds"][size] for timing in task_timings.values()) for size in batch_sizes
            }
            batch_size = min(total_seconds, key=total_seconds.get)
            commands[f"{shot_count}-shot"] = _time_commands(settings, shot_count, batch_size, directory, read_clock)

    task_timings = {f"{name}, {count}-shot": timing for count in tasks for name, timing in tasks[count].items()}
    seconds = sum(command["seconds"] for command in commands.values())
    return {
        "model": arguments.model or "random weights",
        "precision": precision,
        "ratio": sum(command["baseline_seconds"] for command in commands.values()) / seconds,
        "min_task_ratio": min(timing["ratio"] for timing in task_timings.values()),
        "commands": commands,
        "tasks": task_timings,
    }


def format_results(results):
    lines = [f"{results['model']}, {results['precision']}: {results['ratio']:.2f} times as fast over both commands"]
    for name, command in results["commands"].items():
        lines.append(
            f"  {name} command: {command['seconds']:.1f} s, and the harness {command['baseline_seconds']:.1f} s at "
            f"batch size {command['batch_size']}. Ratio {command['ratio']:.2f}, "
            f"maximum difference in prob_correct {command['max_score_difference']:.1e}"
        )
    lines += [f"  {name}, model only: ratio {timing['ratio']:.2f}" for name, timing in results["tasks"].items()]
    return "\n".join(lines)


def _read_cpu_time():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _time_call(read_clock, function):
    start_time = read_clock()
    function()
    return read_clock() - start_time


def _save_default_model(directory, on_gpu):
    """Save a model with random weights, whose tokenizer has a realistic number of tokens per Norwegian word."""
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    if on_gpu:
        model = inputs.build_random_model("norgpt-369m", torch.bfloat16)
    else:
        model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, bos_token_id=0, eos_token_id=0, **sizes))
    model.save_pretrained(directory)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        inputs.read_sentences(), model.config.vocab_size, special_tokens=["</s>"], show_progress=False
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"), eos_token="</s>").save_pretrained(
        directory
    )
    return directory


def _time_tasks(settings, batch_sizes, read_clock):
    """Time both backends on the same requests of each task, without start-up and metrics. Key them by shot count."""
    from lm_eval.models.huggingface import HFLM

    from norglm.distributed.context import DistributedContext
    from norglm.distributed.device import detect_device
    from norglm.distributed.job import Job
    from norglm.evaluate.noreval.config import NorevalRecipe
    from norglm.evaluate.noreval.model import inspect_model, load_backend
    from norglm.harness.catalog import TaskCatalog
    from norglm.harness.task import LoadedTask, PromptOptions

    recipe = NorevalRecipe(**settings, out=f"{settings['data_path']}/unused")
    distributed = DistributedContext.from_environment()
    job = Job(recipe, detect_device(distributed), distributed)
    backend = load_backend(inspect_model(job, recipe.model, None), seed=0)
    baseline = HFLM(recipe.model, dtype=_DTYPE_NAMES[recipe.precision], device=str(backend.device))
    catalog = TaskCatalog(recipe)
    timings = {}
    for shot_count, names in _VARIANTS_BY_SHOT_COUNT.items():
        timings[shot_count] = {}
        for name in names:
            examples = LoadedTask(catalog.variants[name]).build_examples(PromptOptions(shot_count))
            max_example_count = max(max(batch_sizes) // examples[0][0].repeats, 1)
            examples = examples[: min(math.ceil(_PROBE_RATIO * len(examples)), max_example_count)]
            requests = [request for example in examples for request in example for _ in range(request.repeats)]
            run_baseline = functools.partial(getattr(baseline, requests[0].request_type), disable_tqdm=True)
            backend.answer_requests(requests[:1])  # The first call of a kernel is slower.
            run_baseline(requests[:1])
            seconds = _time_call(read_clock, functools.partial(backend.answer_requests, requests))
            baseline_seconds = {}
            for batch_size in batch_sizes:
                baseline.batch_size_per_gpu = batch_size
                baseline_seconds[batch_size] = _time_call(read_clock, functools.partial(run_baseline, requests))
            ratio = min(baseline_seconds.values()) / seconds
            timings[shot_count][name] = {"seconds": seconds, "baseline_seconds": baseline_seconds, "ratio": ratio}
    return timings


def _time_commands(settings, shot_count, batch_size, directory, read_clock):
    """Time both programs from start to exit."""
    names = ",".join(_VARIANTS_BY_SHOT_COUNT[shot_count])
    output_directory = directory / f"{shot_count}-shot"
    overrides = settings | {"only": f"[{names}]", "num_fewshot": shot_count, "out": output_directory / "norglm"}
    command = support.build_command("evaluate", "noreval", *(f"{key}={value}" for key, value in overrides.items()))
    baseline_options = {
        "model": "hf",
        "model_args": f"pretrained={settings['model']},dtype={_DTYPE_NAMES[settings['precision']]}",
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "include_path": settings["tasks_path"],
        "tasks": names,
        "num_fewshot": shot_count,
        "batch_size": batch_size,
        "output_path": output_directory / "baseline",
    }
    baseline_command = [
        sys.executable,
        "-m",
        "lm_eval",
        *(f"--{key}={value}" for key, value in baseline_options.items()),
    ]
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(directory / "cache"),
        "PYTHONPATH": str(support.ROOT),
    }
    # In that working directory, the harness finds the copies under the datasets' hub ids.
    run_command = functools.partial(support.run_command, cwd=settings["data_path"], env=os.environ | environment)
    seconds = _time_call(read_clock, functools.partial(run_command, command))
    baseline_seconds = _time_call(read_clock, functools.partial(run_command, baseline_command))

    scores = json.loads((output_directory / "norglm/result.json").read_text())["tasks"]["norec_sentence_nob"][
        "variants"
    ]
    baseline_scores = json.loads(next(output_directory.glob("baseline/*/results*.json")).read_text())["results"]
    return {
        "seconds": seconds,
        "baseline_seconds": baseline_seconds,
        "batch_size": batch_size,
        "ratio": baseline_seconds / seconds,
        "max_score_difference": max(
            abs(scores[name]["prob_correct"] - baseline_scores[name]["prob_correct,none"]) for name in _CHOICE_VARIANTS
        ),
    }
