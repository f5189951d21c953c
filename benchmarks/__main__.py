"""python -m benchmarks NAME [--json]: compare norglm with its baselines, side by side in one run."""

import argparse
import json
import os
from pathlib import Path

from benchmarks import (
    annotate,
    chat,
    commands,
    context,
    corpus,
    decode,
    dpo,
    embeddings,
    evaluate,
    finetune,
    harms,
    memory,
    noreval,
    pre_tokenizers,
    pretrain,
    rlhf,
    time_to_loss,
)

# Each module has `add_options(parser)`, `run_benchmark(arguments)` and `format_results(results)`.
BENCHMARKS = {
    module.__name__.rpartition(".")[2].replace("_", "-"): module
    for module in (
        annotate,
        chat,
        commands,
        context,
        corpus,
        decode,
        dpo,
        embeddings,
        evaluate,
        finetune,
        harms,
        memory,
        noreval,
        pre_tokenizers,
        pretrain,
        rlhf,
        time_to_loss,
    )
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="name", required=True)
    for name, benchmark in BENCHMARKS.items():
        subparser = subparsers.add_parser(name, description=benchmark.__doc__)
        subparser.add_argument("--json", action="store_true", help="print only JSON")
        subparser.add_argument("--out", type=Path, help="also write the JSON to this file")
        subparser.add_argument(
            "--input", help="raw text or a prepared corpus; for finetune and rlhf, articles with summaries"
        )
        benchmark.add_options(subparser)
    return parser.parse_args()


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    arguments = parse_arguments()
    benchmark = BENCHMARKS[arguments.name]
    results = benchmark.run_benchmark(arguments)
    if arguments.out:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2) if arguments.json else benchmark.format_results(results))


if __name__ == "__main__":
    main()
