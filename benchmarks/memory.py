"""The memory estimate of `norglm plan`, against the peak resident memory of a run on this machine's CPU."""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests import support


class Case(NamedTuple):
    world_size: int
    vocab_size: int
    arguments: str


_MEDIUM = "norgpt-369m architecture.layers=8 architecture.width=768 architecture.heads=12 architecture.context=512"
CASES = {
    "norgpt-tiny": Case(1, 8192, "norgpt-tiny"),
    "norgpt-369m": Case(1, 64_000, "norgpt-369m train.batch_size=1"),
    "gpt2-768": Case(1, 32_000, f"{_MEDIUM} train.batch_size=4"),
    "gpt2-768-checkpointing": Case(1, 32_000, f"{_MEDIUM} train.batch_size=4 activation_checkpointing=true"),
    "llama-768-muon": Case(1, 32_000, f"{_MEDIUM} train.batch_size=2 architecture.family=llama optimizer.name=muon"),
    "llama-1024-zero3-checkpointing": Case(
        2,
        8192,
        "norllama-tiny architecture.layers=6 architecture.width=1024 architecture.heads=16 architecture.context=256 "
        "train.batch_size=4 zero.stage=3 activation_checkpointing=true optimizer.name=adamw",
    ),
    **{
        f"gpt2-768-zero{stage}": Case(2, 32_000, f"{_MEDIUM} train.batch_size=4 train.micro_batch=1 zero.stage={stage}")
        for stage in (1, 2, 3)
    },
}
# Each rank prints its peak resident memory, in KiB, when it exits.
_LAUNCH_SCRIPT = """
import atexit, re, sys
from pathlib import Path
from norglm.cli import main
def read_peak_kib():
    return re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
atexit.register(lambda: sys.stdout.write(f"peak {read_peak_kib()}\\n"))
main(["pretrain", *sys.argv[1:]])
"""


def add_options(parser):
    parser.add_argument("--case", action="append", choices=CASES, help="by default all")


def measure_case(case):
    with tempfile.TemporaryDirectory() as directory:
        data = support.write_random_corpus(Path(directory, "data"), case.vocab_size, 50_000)
        arguments = [*case.arguments.split(), f"data={data}", f"out={directory}/run", "precision=fp32"]
        arguments += ["train.steps=3", "validation.batches=1", "validation.every=3"]
        plan_command = support.build_command("plan", *arguments, "--gpu", "cpu", "--gpus", case.world_size, "--json")
        planned_gib = json.loads(support.run_command(plan_command).stdout)["memory_gib"]
        script = Path(directory, "script.py")
        script.write_text(_LAUNCH_SCRIPT)
        output = support.run_command(support.build_deepspeed_command(case.world_size, script, *arguments)).stdout
    measured_gib = sum(int(line.split()[1]) for line in output.splitlines() if line.startswith("peak")) / 2**20
    return {"measured_gib": measured_gib, "planned_gib": planned_gib, "error": planned_gib / measured_gib - 1}


def run_benchmark(arguments):
    cases = {}
    for name in arguments.case or CASES:
        cases[name] = measure_case(CASES[name])
        print(name, cases[name], file=sys.stderr)
    return {"worst_error": max(abs(case["error"]) for case in cases.values()), "cases": cases}


def format_results(results):
    return "\n".join(
        f"{name}: planned {case['planned_gib']:.2f} GiB, measured {case['measured_gib']:.2f} ({case['error']:+.0%})"
        for name, case in results["cases"].items()
    )
