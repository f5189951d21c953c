"""Continued pretraining with a Norwegian tokenizer: transferred against random embeddings, at the same budget."""

import json
import sys
import tempfile

from benchmarks import inputs
from tests import support

_OVERRIDES = ["architecture.context=128", "train.batch_size=4", "validation.batches=8", "schedule.warmup_share=0.1"]


def add_options(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, action="append", help="a learning rate to try; by default 3e-4 and 1e-3")


def run_benchmark(arguments):
    bits_per_byte = {"pieces": {}, "random": {}}
    with tempfile.TemporaryDirectory() as directory:
        text = arguments.input or support.REVIEWS_GLOB
        data = inputs.prepare_corpus(text, f"{directory}/data", "tokenizer.vocab_size=16384")
        for lr in arguments.lr or (3e-4, 1e-3):
            for init in bits_per_byte:
                overrides = [f"model={arguments.model}", f"data={data}", f"out={directory}/{init}-{lr}", *_OVERRIDES]
                overrides += [f"embeddings.init={init}", f"optimizer.lr={lr}"]
                overrides += [f"train.steps={arguments.steps}", f"validation.every={arguments.steps}"]
                command = support.build_command("pretrain", "continue", *overrides, "--json")
                result = json.loads(support.run_command(command).stdout)
                bits_per_byte[init][lr] = result["val_bpb"]
                print(init, lr, result["val_bpb"], file=sys.stderr)
    return {"tokens": result["tokens"], "bits_per_byte": bits_per_byte}


def format_results(results):
    lines = [
        f"{init}: " + ", ".join(f"{value:.3f} at learning rate {lr:g}" for lr, value in values_by_lr.items())
        for init, values_by_lr in results["bits_per_byte"].items()
    ]
    return "\n".join([f"Bits per byte after {results['tokens']:,} tokens", *lines])
