"""Tokens per word on held-out Norwegian text, for a tokenizer trained with each pattern that GGUF export supports."""

from benchmarks import inputs
from norglm.tokenizer.llama_cpp import SPLIT_PATTERNS
from norglm.tokenizer.training import train_bpe
from tests import support

_RELEASED_PATTERN = r" ?[\p{L}\p{M}]{1,64}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}\n{0,2}|\s{1,32}"


def add_options(parser):
    parser.add_argument("--vocab-size", type=int, default=32_000)


def run_benchmark(arguments):
    documents = inputs.read_texts(arguments.input or support.REVIEWS_GLOB)
    test_sets = {"held_out": documents[1::40]}
    if not arguments.input:
        test_sets["wikipedia_and_news"] = inputs.read_texts(str(support.TEST_DATA / "corpus/norquad-*.jsonl.gz"))
    candidates = {"release 0.1.0": [_RELEASED_PATTERN]} | SPLIT_PATTERNS
    del candidates["llama-bpe"]  # It has the pattern of smaug-bpe.
    results = {}
    for name, patterns in candidates.items():
        tokenizer = train_bpe(documents[::8], arguments.vocab_size, *patterns)
        results[name] = {set_name: compute_tokens_per_word(tokenizer, texts) for set_name, texts in test_sets.items()}
    return {"tokens_per_word": results}


def compute_tokens_per_word(tokenizer, texts):
    return sum(map(len, tokenizer.encode_batch_fast(texts))) / sum(len(text.split()) for text in texts)


def format_results(results):
    return "\n".join(
        f"{name}: " + ", ".join(f"{value:.3f} on {set_name}" for set_name, value in values.items())
        for name, values in results["tokens_per_word"].items()
    )
