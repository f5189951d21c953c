"""Wall time of each subcommand, start-up included, on a typical and on a very large input. There is no baseline."""

import gzip
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import inspection
from norglm.energy.hook import track
from norglm.io.files import write_json_lines
from norglm.io.schemas import Manifest
from norglm.quickstart.sample import generate_news_item
from norglm.run import metrics_log
from tests import support

_HOOK_SECONDS = 11  # Long enough for the energy hook to write its record once.


def add_options(parser):
    parser.add_argument("--group", action="append", choices=GROUPS, help="by default all")


def time_command(*arguments, until=None, expected_status=0):
    """Time a subcommand to its exit, or to its first line that contains `until`. The peak is of its largest process."""
    start_time = time.perf_counter()
    command = support.build_command(*arguments)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = ""
    for line in process.stdout:
        output += line
        if until and until in line:
            process.kill()
    _, wait_status, usage = os.wait4(process.pid, 0)
    assert until in output if until else os.waitstatus_to_exitcode(wait_status) == expected_status, output[-3000:]
    return {"seconds": time.perf_counter() - start_time, "peak_gib": usage.ru_maxrss / 2**20}


def time_best_of_five(*arguments, **options):
    return min((time_command(*arguments, **options) for _ in range(5)), key=lambda timing: timing["seconds"])


def _time_short_commands(directory, run_directory, input_path):
    yield "--help", time_best_of_five("--help")
    yield "energy", time_best_of_five("energy", run_directory, "--lineage")
    yield "plan", time_best_of_five("plan", "norgpt-23b-fast")
    for stage, recipe in {"prepare": "corpus", "finetune": "lora", "rlhf": "rlhf_summ", "evaluate": "nlebench"}.items():
        yield f"a recipe error in {stage}", time_best_of_five(stage, recipe, "mistyped=1", expected_status=2)
    yield "doctor", time_command("doctor")
    yield "export", time_command("export", run_directory)
    yield "generate", time_command("generate", run_directory, "--prompt", "Det var")
    with track(directory / "hook") as tracker:
        deadline = time.perf_counter() + _HOOK_SECONDS
        step = 0
        while time.perf_counter() < deadline:
            step += 1
            tracker.reached(step, 1, 1)
    yield "the energy hook, per step", {"seconds": _HOOK_SECONDS / step}


def _time_pretraining_start(directory, run_directory, input_path):
    command = ["pretrain", "norgpt-tiny", f"data={directory}/corpus"]
    yield "pretrain, to the first step", time_command(*command, f"out={directory}/new", until="step 1/")
    resumed_run = shutil.copytree(run_directory, directory / "resumed")
    yield "pretrain, to the first step after resuming", time_command(*command, f"out={resumed_run}", until="step 21/")
    # The added shards are sparse files, since start-up reads almost no tokens.
    large_corpus = shutil.copytree(directory / "corpus", directory / "large-corpus")
    manifest = Manifest.read(large_corpus / "manifest.json")
    template = next(shard for shard in manifest.shards if shard.split == "train")
    offsets_path = large_corpus / "shared.offsets"
    np.arange(0, 5_000_001, 500, dtype="<u8").tofile(offsets_path)
    for index in range(5000):
        fields = {"name": f"sparse-{index}", "tokens": 5_000_000, "documents": 10_000}
        manifest.shards.append(template.model_copy(update=fields))
        shard_path = large_corpus / "shards/train" / template.source / template.lang / f"sparse-{index}.tokens"
        with shard_path.open("wb") as file:
            file.truncate(10_000_000)
        shard_path.with_suffix(".offsets").hardlink_to(offsets_path)
    manifest.write(large_corpus / "manifest.json")
    overrides = [f"data={large_corpus}", f"out={directory}/long", "train.tokens=25e9"]
    yield "the same on 25 billion tokens in 5,000 shards", time_command(*command, *overrides, until="step 1/")
    overrides = [f"data={large_corpus}", f"out={directory}/shuffled", "train.tokens=25e9", "shuffle=documents"]
    yield "the same, shuffling 50 million documents", time_command(*command, *overrides, until="step 1/")


def _time_reports(directory, run_directory, input_path):
    template = next(metrics_log.read_metrics(run_directory))
    for step_count in (100_000, 1_000_000):
        long_run = shutil.copytree(run_directory, directory / f"steps-{step_count}")
        metrics_log.rewind_metrics(long_run, 0)
        records = (
            template | {key: step * template[key] for key in ("step", "tokens", "kwh")}
            for step in range(1, step_count + 1)
        )
        metrics_log.append_metrics(long_run, records)
        yield f"report of {step_count:,} steps", time_command("report", long_run, "--out", directory / "report.html")


def _time_inspection(directory, run_directory, input_path):
    template = next(metrics_log.read_metrics(run_directory))
    for file_count in (5000, 50):
        corpus = inspection.write_large_corpus(directory / "corpus", directory / f"corpus-of-{file_count}", file_count)
        for shuffle in ("sequences", "documents"):
            long_run = directory / f"inspect-{file_count}-{shuffle}"
            last_step = inspection.write_long_run(corpus, long_run, shuffle, template)
            name = f"inspect of the last step, in {file_count:,} files with shuffle={shuffle}"
            yield name, time_command("inspect", long_run, "--step", last_step)


def _time_small_files(directory, run_directory, input_path):
    with gzip.open(input_path or support.REVIEWS_GLOB.replace("*", "train-00")) as file:
        sentences = [text for line in file for text in json.loads(line)["text"].splitlines() if text.endswith(".")]
    generator = random.Random(0)
    for file_count in (10_000, 100_000):
        input_directory = directory / f"files-{file_count}"
        for index in range(file_count):
            path = input_directory / str(index % 100) / f"{index}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(" ".join(generator.sample(sentences, 5)))
        overrides = [f"input={input_directory}", f"out={directory}/corpus-{file_count}", "tokenizer.vocab_size=8192"]
        yield f"prepare of {file_count:,} small files", time_command("prepare", "corpus", *overrides)


def _time_task_stages(directory, run_directory, input_path):
    for count in (10_000, 100_000):
        data = directory / f"pairs-{count}.jsonl"
        items = map(generate_news_item, range(count))
        write_json_lines(data, ({"article": item["text"], "summary": item["summary"]} for item in items))
        locations = [f"model={run_directory}", f"data={data}"]
        command = ["finetune", "lora-summarization", *locations, f"out={directory}/finetune-{count}"]
        yield f"finetune on {count:,} articles, to the first step", time_command(*command, until="step 1/")
        command = ["rlhf", *locations, f"reward.encoder={run_directory}", f"out={directory}/rlhf-{count}"]
        yield f"rlhf on {count:,} articles, to the first step", time_command(*command, until="step 1/")
        command = ["evaluate", "nlebench", *locations, "only=summarization", "mauve.featurizer=null"]
        command += [f"limit={count // 100}", f"out={directory}/evaluate-{count}"]
        yield f"evaluate on {count // 100:,} articles", time_command(*command)


GROUPS = {
    "short": _time_short_commands,
    "starts": _time_pretraining_start,
    "reports": _time_reports,
    "inspect": _time_inspection,
    "files": _time_small_files,
    "tasks": _time_task_stages,
}


def run_benchmark(arguments):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        corpus = directory / "corpus"
        run_directory = directory / "run"
        write_json_lines(directory / "news.jsonl", map(generate_news_item, range(2000)))
        time_command("prepare", "corpus", f"input={directory}/news.jsonl", f"out={corpus}", "tokenizer.vocab_size=1024")
        time_command("pretrain", "norgpt-tiny", f"data={corpus}", f"out={run_directory}", "train.steps=20")
        results = {}
        for name in arguments.group or GROUPS:
            results.update(GROUPS[name](directory, run_directory, arguments.input))
        return results


def format_results(results):
    return "\n".join(
        f"{name}: {timing['seconds']:.3g} s" + (f", {timing['peak_gib']:.2f} GiB" if "peak_gib" in timing else "")
        for name, timing in results.items()
    )
