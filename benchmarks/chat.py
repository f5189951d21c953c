"""Chat fine-tuning with LoRA in conversations per second, against TRL's SFTTrainer at its best settings."""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import finetune, inputs
from norglm.io.files import write_json_lines
from tests import support

_CONVERSATIONS = support.TEST_DATA / "tasks" / "chat-no-robots.jsonl.gz"
_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHAT_OVERRIDES = ["task.name=chat", "lora.targets=all", "lora.dropout=0"]
_CPU_MAX_CHARACTERS = 250  # Longer conversations would take a CPU too long.
SYSTEM_PROMPTS = {
    "own-system-turns": "",
    "shared-system-turn": (
        "Du er en hjelpsom assistent for innbyggerne i en norsk kommune. Svar alltid på samme målform som brukeren "
        "skriver, og bruk klart språk uten faguttrykk. Hold svarene korte, og still et oppfølgingsspørsmål hvis noe "
        "er uklart. Si fra når du er usikker, og ikke finn på lover, frister eller telefonnumre. Be aldri om "
        "fødselsnummer, passord eller helseopplysninger. Henvis til servicetorget i saker som krever et vedtak."
    ),
}
"""The system turn that each case gives every conversation. With none, the data's own remain."""


def add_options(parser):
    parser.add_argument("--case", action="append", choices=SYSTEM_PROMPTS, help="by default both")
    parser.add_argument("--peer", action="append", help="a baseline: defaults, or as in padded-2 and packed-1-compiled")
    parser.add_argument("--steps", type=int, help="timed steps. By default 2 on a CPU and 8 on a GPU")
    parser.add_argument("--model", default=_DEFAULT_MODEL, help="a model that has a chat template")
    inputs.add_override_option(parser)


def run_benchmark(arguments):
    on_gpu = torch.cuda.is_available()
    batch_size = 32 if on_gpu else 4
    warmup_steps = 3 if on_gpu else 1
    total_steps = warmup_steps + (arguments.steps or (8 if on_gpu else 2))
    baselines = arguments.peer or ["packed-1", "padded-4", *(["packed-1-compiled"] if on_gpu else [])]
    conversations = read_conversations(Path(arguments.input or _CONVERSATIONS))
    if not (on_gpu or arguments.input):
        conversations = [turns for turns in conversations if count_characters(turns) <= _CPU_MAX_CHARACTERS]

    cases = {}
    with tempfile.TemporaryDirectory() as directory:
        for case_name in arguments.case or SYSTEM_PROMPTS:
            data = Path(directory, f"{case_name}.jsonl")
            write_json_lines(data, (build_row(turns, SYSTEM_PROMPTS[case_name]) for turns in conversations))
            overrides = [*finetune.build_overrides(arguments.model, data, batch_size, total_steps), *_CHAT_OVERRIDES]
            overrides += ["compile=true"] if on_gpu else []
            print(case_name, file=sys.stderr, flush=True)
            cases[case_name] = finetune.run_case(baselines, [*overrides, *arguments.set], on_gpu, warmup_steps)
    return finetune.summarize_cases(cases)


def read_conversations(path):
    if not path.exists():
        raise SystemExit(f"{path} does not exist. Set NORGLM_TEST_DATA, or pass --input.")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        return [json.loads(line)["messages"] for line in lines]


def count_characters(turns):
    return sum(len(turn["content"]) for turn in turns)


def build_row(turns, system_prompt):
    if system_prompt:
        turns = [{"role": "system", "content": system_prompt}, *(turn for turn in turns if turn["role"] != "system")]
    return {"messages": turns}


format_results = finetune.format_results
