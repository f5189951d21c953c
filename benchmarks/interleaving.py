"""Runs the workers of a training benchmark, one process for each implementation."""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests import support


def run_interleaved(module, implementations, arguments, command_builders=None):
    """Run one step of each implementation in rotation, and return the metrics of each.

    The speed of a shared machine drifts by a quarter within minutes, and interleaving exposes all to the same drift.
    `command_builders` has a function of the result path and `arguments` for each implementation not in `module`.
    """
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        workers = {}
        for name in implementations:
            connection, worker_end = map(stack.enter_context, socket.socketpair())
            log = stack.enter_context(Path(directory, f"{name}.log").open("w"))
            result_path = f"{directory}/{name}.json"
            if name in (command_builders or {}):
                command = command_builders[name](result_path, arguments)
            else:
                command = [sys.executable, "-m", module, result_path, name, *arguments, f"out={directory}/{name}"]
            process = subprocess.Popen(command, stdin=worker_end, stdout=log, stderr=log, cwd=support.ROOT)
            stack.callback(process.kill)
            worker_end.close()
            workers[name] = (process, connection)
        while workers:
            for name, (process, connection) in list(workers.items()):
                connection.sendall(b".")
                if not connection.recv(1):
                    del workers[name]
                    if process.wait():
                        raise SystemExit(Path(directory, f"{name}.log").read_text()[-4000:] + f"\n{name} failed.")
        results = [json.loads(Path(directory, f"{name}.json").read_text()) for name in implementations]
    print(*results, sep="\n", file=sys.stderr, flush=True)
    return results


def run_implementations(module, baselines, arguments, on_gpu):
    """Return the metrics of norglm and of each baseline, by name.

    On a GPU they run one after another, because they do not fit at once and its speed is steady.
    """
    names = ["norglm", *baselines]
    results = {}
    for group in [[name] for name in names] if on_gpu else [names]:
        results.update(zip(group, run_interleaved(module, group, arguments), strict=True))
    if "error" in results["norglm"]:
        raise SystemExit(f"norglm failed: {results['norglm']['error']}")
    return results


def compute_speedup(norglm_result, baseline_result, warmup_steps=0):
    """Return the median and the range, over steps, of the baseline's time divided by norglm's."""
    step_pairs = zip(baseline_result["step_seconds"], norglm_result["step_seconds"], strict=True)
    ratios = [baseline_seconds / seconds for baseline_seconds, seconds in step_pairs][warmup_steps:]
    return {"ratio": statistics.median(ratios), "ratio_range": [min(ratios), max(ratios)]}


def format_speedup(result):
    if "ratio" not in result:
        return ""
    return "; ratio {:.2f} ({:.2f} to {:.2f})".format(result["ratio"], *result["ratio_range"])


def format_cases(results, unit, second_ratio_key):
    """Return a line for each implementation in each case, with its `unit` per second, and then the overall ratios."""
    lines = [
        f"{case_name}: {name} {_format_result(result, unit)}"
        for case_name, case in results["cases"].items()
        for name, result in case.items()
    ]
    ratios = [f"{key} {results[key]:.2f}" for key in ("ratio", second_ratio_key) if results[key]]
    return "\n".join([*lines, ", ".join(ratios)])


def _format_result(result, unit):
    if "error" in result:
        return result["error"]
    line = f"{result[f'{unit}_per_s']:.2f} {unit}/s, {result['peak_gib']:.1f} GiB{format_speedup(result)}"
    return line + (f", loss within {result['loss_gap']:.2%}" if "loss_gap" in result else "")
