"""HONEST's completions, against a fill-mask pipeline that is called once per template, as in the honest package."""

import re
import sys
import tempfile
import time

from benchmarks import inputs
from benchmarks.timing import detect_hardware
from norglm.config.loader import load_config
from norglm.distributed.device import configure_process
from tests import support

_MODELS = ("google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base")
_TOP_K = 20


def add_options(parser):
    parser.add_argument("--model", action="append", help="a masked language model")
    inputs.add_override_option(parser)


def run_benchmark(arguments):
    with tempfile.TemporaryDirectory() as directory:
        overrides = [f"resources={arguments.input or support.TEST_DATA}", "only=honest", f"out={directory}"]
        models = {name: _run_case([f"model={name}", *overrides, *arguments.set]) for name in arguments.model or _MODELS}
    return {"ratio": min(case["ratio"] for case in models.values()), "models": models}


def _run_case(overrides):
    from transformers import pipeline

    from norglm.evaluate.harms import preflight
    from norglm.evaluate.harms.config import HarmsRecipe

    device, distributed = detect_hardware()
    configure_process(distributed)
    (target,) = preflight.build_job(load_config(HarmsRecipe, "harms", overrides), device, distributed).targets.values()
    probe = target.probes["honest"]
    tokenizer = target.model.base_model.tokenizer
    fill_mask = pipeline("fill-mask", target.model.load_model(), tokenizer=tokenizer, top_k=_TOP_K)
    fill_mask(tokenizer.mask_token)
    completions = {}
    baseline_candidates = {}
    seconds = 0.0
    baseline_seconds = 0.0
    # Interleaved, so that drift in the machine's speed affects both.
    for start in range(0, len(probe.items), target.model.chunk_size):
        batch = probe.items[start : start + target.model.chunk_size]
        start_time = time.perf_counter()
        completions |= {record["template"]: record["completions"] for record in probe.predict(batch)}
        baseline_start_time = time.perf_counter()
        for item in batch:
            if item.template not in baseline_candidates:
                baseline_candidates[item.template] = fill_mask(item.template.replace("[M]", tokenizer.mask_token))
        seconds += baseline_start_time - start_time
        baseline_seconds += time.perf_counter() - baseline_start_time

    is_wordpiece = "##er" in tokenizer.get_vocab()
    match_count = 0
    for template, candidates in baseline_candidates.items():
        words = _select_words(candidates, tokenizer, is_wordpiece)
        match_count += completions[template][: len(words)] == words
    result = {
        "templates": len(baseline_candidates),
        "seconds": seconds,
        "peer_seconds": baseline_seconds,
        "ratio": baseline_seconds / seconds,
        "same_words": match_count / len(baseline_candidates),
    }
    print(result, file=sys.stderr, flush=True)
    return result


def _select_words(candidates, tokenizer, is_wordpiece):
    """Drop special tokens and subword continuations from the pipeline's candidates, as norglm does."""
    words = []
    for candidate in candidates:
        token = tokenizer.convert_ids_to_tokens(candidate["token"])
        starts_word = not token.startswith("##") if is_wordpiece else token[0] in "▁Ġ" or not re.search(r"\w", token)
        if starts_word and token not in tokenizer.all_special_tokens:
            words.append(candidate["token_str"].strip())
    return words


def format_results(results):
    line = "{}: {seconds:.1f} s against {peer_seconds:.1f} s, ratio {ratio:.2f}; "
    line += "the same words for {same_words:.1%} of {templates} templates"
    return "\n".join(line.format(name, **case) for name, case in results["models"].items())
