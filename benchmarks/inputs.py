"""The data, models and recipe overrides that several benchmarks use."""

import gzip
import json
from pathlib import Path

import torch

from norglm.config.loader import load_config
from norglm.pretrain.config import PretrainRecipe
from norglm.tokenizer.vocabulary import END_OF_TEXT
from tests import support

ARTICLES = support.TEST_DATA / "nlebench" / "multi_qa_sum_contain.csv"
HUB_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
RANDOM_MODELS = ("norgpt-369m", "norgpt-3b", "norllama-3b")
VOCAB_SIZE = 64_000


def add_override_option(parser):
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a recipe override for every implementation"
    )


def add_model_option(parser):
    parser.add_argument("--model", action="append", help=f"a model, or for random weights {', '.join(RANDOM_MODELS)}")


def iterate_models(names, temporary_directory):
    """Yield the name and the location of each model in `names`, by default those that suit this machine."""
    for name in names or (RANDOM_MODELS[:1] if torch.cuda.is_available() else HUB_MODELS):
        yield name, save_random_model(name, Path(temporary_directory, name)) if name in RANDOM_MODELS else name


def build_random_model(recipe_name, dtype, overrides=()):
    """Build a pretraining recipe's model, for a machine with no network. Speed does not depend on the weights."""
    from transformers import AutoModelForCausalLM

    from norglm.models.factory import build_hf_config

    architecture = load_config(PretrainRecipe, recipe_name, overrides).architecture
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(build_hf_config(architecture, VOCAB_SIZE, 0), dtype=dtype)


def save_random_model(recipe_name, directory, overrides=()):
    from tests.finetune.support import build_tokenizer

    build_random_model(recipe_name, torch.bfloat16, overrides).save_pretrained(directory)
    torch.cuda.empty_cache()
    build_tokenizer().save_pretrained(directory)
    return directory


def read_texts(pattern):
    from norglm.io import readers, remote_files

    data_files, _ = remote_files.find_files(pattern, lambda file: readers.detect_format(file) is not None)
    if not data_files:
        raise SystemExit(f"{pattern} matches no file. Set NORGLM_TEST_DATA, or pass --input.")
    return [readers.get_field(record, "text") for file in data_files for _, record in readers.read_records(file)]


def read_sentences():
    """Return the sentences of NoReC's reviews, in order."""
    if not support.TEST_DATA.is_dir():
        raise SystemExit(f"There is no test data in {support.TEST_DATA}. Set NORGLM_TEST_DATA, or pass --input.")
    with gzip.open(support.TEST_DATA / "tasks" / "norec_sentence-3class-train.jsonl.gz") as lines:
        return [json.loads(line)["text"] for line in lines]


def is_prepared_corpus(path):
    return Path(path, "manifest.json").exists()


def prepare_corpus(input_pattern, output_directory, *overrides):
    paths = [f"input={input_pattern}", f"out={output_directory}"]
    support.run_command(support.build_command("prepare", "corpus", *paths, *overrides))
    return output_directory


def prepare_corpus_with_gpt2_tokenizer(input_pattern, output_directory, vocab_size):
    """Prepare a corpus with a BPE tokenizer in GPT-2's style, so that its tokens do not depend on norglm's trainer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(read_texts(input_pattern), trainer)
    tokenizer_directory = Path(output_directory, "gpt2-tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_OF_TEXT).save_pretrained(tokenizer_directory)
    return prepare_corpus(input_pattern, Path(output_directory, "corpus"), f"tokenizer.path={tokenizer_directory}")
