"""`norglm prepare` with an existing tokenizer, against datatrove doing the same steps with as many workers."""

import glob
import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent import futures
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from benchmarks import inputs
from tests import support

_PROFILES = {"reviews": "web", "tweets": "social", "books": "library"}
_DECONTAMINATION_FILES = str(support.TEST_DATA / "tasks" / "norquad-*.jsonl.gz")
# datatrove 0.10 needs an older xxhash than norglm, so the baseline has its own package directory.
_BASELINE_PACKAGES = ("xxhash==3.6.0", "pycld2==0.42", "fasteners==0.20", "regex")
_FILE_COUNT = 6


def add_options(parser):
    parser.add_argument("--case", action="append", choices=[*_PROFILES, "scaling"], help="by default all")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))


def build_reviews(texts):
    return [{"text": text} for text in texts]


def build_tweets(texts):
    """Return posts of two real sentences, with the fields of Twitter's API. Every third post is a reply."""
    lines = [line.strip() for text in texts for line in text.split("\n") if line.strip()]
    posts = (" ".join(lines[start : start + 2])[:260] for start in range(0, len(lines) - 1, 2))
    return [
        {"text": f"@bruker{index % 997} {post}" if index % 3 == 0 else post, "edit_history_tweet_ids": [str(index)]}
        for index, post in enumerate(posts)
    ]


def build_books(texts):
    """Return books of 200 real texts, wrapped and hyphenated at about 70 characters, with the library's fields."""

    def wrap_lines(text):
        pattern = r"(.{60,70}[a-zæøå]{3})(?=[a-zæøå]{3})|(.{60,70}) "
        return re.sub(pattern, lambda match: f"{match[1]}-\n" if match[1] else f"{match[2]}\n", text)

    return [
        {"text": wrap_lines("\n\n".join(texts[start : start + 200])), "doc_type": "books", "publish_year": 1990}
        for start in range(0, len(texts), 200)
    ]


def resample_texts(texts, scale):
    """Yield `scale` documents for each text, with as many lines sampled from all texts, so none is a duplicate."""
    generator = random.Random(0)
    lines = [line for text in texts for line in text.split("\n")]
    for _ in range(scale):
        for text in texts:
            yield {"text": "\n".join(generator.choices(lines, k=text.count("\n") + 1))}


def write_input_files(directory, records):
    """Return the number of documents, and the megabytes of their text."""
    directory.mkdir()
    document_count = 0
    byte_count = 0
    with ExitStack() as stack:
        paths = [directory / f"{index:02}.jsonl.gz" for index in range(_FILE_COUNT)]
        files = [stack.enter_context(gzip.open(path, "wt", 1)) for path in paths]
        for document_count, record in enumerate(records, start=1):
            line = json.dumps({"id": str(document_count)} | record, ensure_ascii=False)
            files[document_count % _FILE_COUNT].write(line + "\n")
            byte_count += len(record["text"].encode())
    return document_count, byte_count / 1e6


def time_process_tree(command, **options):
    """Return the seconds that `command` takes, and the peak resident memory of its largest process."""
    with tempfile.TemporaryFile("w+") as log, futures.ThreadPoolExecutor(1) as executor:
        peak_kib = 0
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=support.ROOT, **options)
        exit_future = executor.submit(process.wait)
        while not futures.wait([exit_future], 0.5).done:
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
                    if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text()):
                        peak_kib = max(peak_kib, int(match[1]))
        seconds = time.perf_counter() - start_time
        log.seek(0)
        assert process.wait() == 0, log.read()[-4000:]
    return {"seconds": seconds, "peak_gb": peak_kib * 1024 / 1e9}


def read_document_ids(output_directory):
    return set(pq.read_table(output_directory / "documents", columns=["id"])["id"].to_pylist())


def run_norglm(input_directory, profile, tokenizer, workers):
    output_directory = input_directory.with_name("norglm")
    shutil.rmtree(output_directory, ignore_errors=True)
    overrides = [f"input={input_directory}", f"out={output_directory}", f"profile={profile}", f"workers={workers}"]
    overrides += [f"tokenizer.path={tokenizer}", f"decontaminate.against={_DECONTAMINATION_FILES}"]
    timing = time_process_tree(support.build_command("prepare", "corpus", *overrides))
    return timing, read_document_ids(output_directory)


def run_datatrove(input_directory, profile, tokenizer, workers):
    output_directory = input_directory.with_name("datatrove")
    shutil.rmtree(output_directory, ignore_errors=True)
    package_directory = Path(sys.prefix) / "baselines" / "datatrove"
    if not package_directory.exists():
        support.run_command(
            [sys.executable, "-m", "pip", "install", "--target", package_directory, *_BASELINE_PACKAGES]
        )
    arguments = [input_directory, output_directory, profile, tokenizer / "tokenizer.json", workers]
    arguments += glob.glob(_DECONTAMINATION_FILES)  # noqa: PTH207
    command = [sys.executable, "-m", "benchmarks.corpus_baseline", *arguments]
    timing = time_process_tree(command, env=os.environ | {"PYTHONPATH": str(package_directory)})
    return timing, read_document_ids(output_directory)


def compare_with_datatrove(directory, case, texts, tokenizer, workers):
    records = {"reviews": build_reviews, "tweets": build_tweets, "books": build_books}[case](texts)
    document_count, megabytes = write_input_files(directory / case, records)
    arguments = (directory / case, _PROFILES[case], tokenizer, workers)
    # norglm runs before and after the baseline, since the speed of a shared machine drifts meanwhile.
    first_timing, norglm_ids = run_norglm(*arguments)
    baseline_timing, baseline_ids = run_datatrove(*arguments)
    second_timing, _ = run_norglm(*arguments)
    seconds = (first_timing["seconds"] + second_timing["seconds"]) / 2
    peak_gb = max(first_timing["peak_gb"], second_timing["peak_gb"])
    return {
        "documents": document_count,
        "megabytes": megabytes,
        "norglm": {"seconds": seconds, "peak_gb": peak_gb, "kept": len(norglm_ids)},
        "datatrove": baseline_timing | {"kept": len(baseline_ids)},
        "same_decision": 1 - len(norglm_ids ^ baseline_ids) / document_count,
        "ratio": baseline_timing["seconds"] / seconds,
    }


def measure_scaling(directory, texts, tokenizer, workers):
    results = {}
    for scale in (1, 10):
        input_directory = directory / f"{scale}x"
        document_count, megabytes = write_input_files(input_directory, resample_texts(texts, scale))
        timing, document_ids = run_norglm(input_directory, "web", tokenizer, workers)
        results[f"{scale}x"] = {"documents": document_count, "megabytes": megabytes, "kept": len(document_ids)} | timing
    return results


def run_benchmark(arguments):
    texts = inputs.read_texts(arguments.input or support.REVIEWS_GLOB)
    results = {"workers": arguments.workers, "cases": {}}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # Not timed: training the tokenizer that both use, and numba's compilation, which an installation does once.
        write_input_files(directory / "sample", build_reviews(texts[:: len(texts) // 4000 + 1]))
        decontamination = f"decontaminate.against={_DECONTAMINATION_FILES}"
        tokenizer = inputs.prepare_corpus(directory / "sample", directory / "warmup", decontamination) / "tokenizer"
        for case in arguments.case or [*_PROFILES, "scaling"]:
            print(f"Running {case}", file=sys.stderr)
            if case == "scaling":
                results["scaling"] = measure_scaling(directory, texts, tokenizer, arguments.workers)
            else:
                results["cases"][case] = compare_with_datatrove(directory, case, texts, tokenizer, arguments.workers)
    return {"ratio": min((case["ratio"] for case in results["cases"].values()), default=None)} | results


def format_results(results):
    lines = [
        f"{name}: {case['documents']:,} documents, {case['megabytes']:.0f} MB. "
        f"norglm {case['norglm']['seconds']:.1f} s and {case['norglm']['peak_gb']:.2f} GB, "
        f"datatrove {case['datatrove']['seconds']:.1f} s and {case['datatrove']['peak_gb']:.2f} GB: "
        f"{case['ratio']:.1f}x, with the same decision on {case['same_decision']:.1%}"
        for name, case in results["cases"].items()
    ]
    lines += [
        f"{name}: {case['megabytes']:.0f} MB in {case['seconds']:.1f} s and {case['peak_gb']:.2f} GB"
        for name, case in results.get("scaling", {}).items()
    ]
    return "\n".join(lines + ([f"ratio {results['ratio']:.2f}"] if results["ratio"] else []))
