"""Evaluation against lm-evaluation-harness: summaries, questions on a shared article, and sentence pairs."""

import functools
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import inputs
from benchmarks.timing import detect_hardware
from norglm.config.loader import load_config
from norglm.distributed.device import configure_process
from norglm.io.files import write_json_lines
from norglm.models.factory import DTYPES, optimize_config

_COMMON_OVERRIDES = ["perplexity=false", "mauve.featurizer=null", "only=[contain, mrpc]"]
_COMMON_OVERRIDES += ["tasks.contain.max_tokens=1024", "tasks.contain.new_tokens=64", "multi_qa.answer_tokens=32"]
_PAIRS_PER_ARTICLE = 24


def add_options(parser):
    parser.add_argument("--articles", type=int, help=f"each adds its questions and {_PAIRS_PER_ARTICLE} sentence pairs")
    parser.add_argument("--batch", action="append", type=int, help="a batch size to try for the harness")
    inputs.add_model_option(parser)
    inputs.add_override_option(parser)


def run_benchmark(arguments):
    on_gpu = torch.cuda.is_available()
    article_count = arguments.articles or (71 if on_gpu else 8)
    batch_sizes = arguments.batch or ([32, 64, 128] if on_gpu else [8, 32])
    models = {}
    with tempfile.TemporaryDirectory() as directory:
        pairs_path = _write_sentence_pairs(Path(directory, "pairs.jsonl"), _PAIRS_PER_ARTICLE * article_count)
        overrides = [*_COMMON_OVERRIDES, f"tasks.contain.data={arguments.input or inputs.ARTICLES}"]
        overrides += [f"tasks.mrpc.data={pairs_path}", f"out={directory}/out"]
        for name, model in inputs.iterate_models(arguments.model, directory):
            models[name] = _run_cases([*overrides, f"model={model}", *arguments.set], article_count, batch_sizes)
    return {
        "ratio": min(cases["mix"]["ratio"] for cases in models.values()),
        "lowest_ratio": min(case["ratio"] for cases in models.values() for case in cases.values()),
        "models": models,
    }


def _write_sentence_pairs(path, pair_count):
    sentences = inputs.read_sentences()[: 2 * pair_count]
    pairs = zip(sentences[::2], sentences[1::2], strict=True)
    write_json_lines(path, ({"text_a": first, "text_b": second, "label": 0} for first, second in pairs))
    return path


def _run_cases(overrides, article_count, batch_sizes):
    from lm_eval.models.huggingface import HFLM

    from norglm.evaluate.nlebench import preflight
    from norglm.evaluate.nlebench.config import NlebenchRecipe

    device, distributed = detect_hardware()
    configure_process(distributed)
    recipe = load_config(NlebenchRecipe, "nlebench", overrides)
    subtasks = {subtask.name: subtask for subtask in preflight.build_job(recipe, device, distributed).subtasks}
    backend = subtasks["mrpc"].backend
    config = optimize_config(backend.base_model.config)
    config.use_cache = True
    hf_model, _ = backend.base_model.load_model((), config=config, dtype=DTYPES[recipe.resolve_precision(device)])
    hf_model = hf_model.to(distributed.device)
    tokenizer = backend.base_model.build_padding_tokenizer()
    harnesses = {size: HFLM(hf_model, tokenizer=tokenizer, batch_size=size) for size in batch_sizes}
    summaries = subtasks["contain.summary"].examples[:article_count]
    article_groups = {example.group for example in summaries}
    questions = [example for example in subtasks["contain.answer"].examples if example.group in article_groups]
    # Answers stop at a full stop, since the harness and norglm differ on a line break at the start of a completion.
    workloads = {
        "summaries": (subtasks["contain.summary"].predictor.task.model_copy(update={"stop": []}), summaries),
        "questions": (subtasks["contain.answer"].predictor.task.model_copy(update={"stop": ["."]}), questions),
        "pairs": (subtasks["mrpc"].predictor.task, subtasks["mrpc"].examples),
    }
    cases = {name: _run_case(backend, task, examples, harnesses) for name, (task, examples) in workloads.items()}
    seconds = sum(case["seconds"] for case in cases.values())
    best_seconds = sum(case["best_seconds"] for case in cases.values())
    return cases | {"mix": {"seconds": seconds, "best_seconds": best_seconds, "ratio": best_seconds / seconds}}


def _run_case(backend, task, examples, harnesses):
    """Compare the mean of norglm's runs before and after the harness with the harness at its best batch size."""
    predictor = backend.create_predictor(task, [])

    def predict_with_norglm(batch):
        chunks = (batch[start : start + backend.chunk_size] for start in range(0, len(batch), backend.chunk_size))
        return [record["prediction"] for chunk in chunks for record in predictor.predict(chunk)]

    first_seconds, predictions = _time_predictions(predict_with_norglm, examples)
    prompts = _build_prompts(backend.base_model.tokenizer, task, examples)
    predict_with_harness = _classify_with_harness if task.label else _generate_with_harness
    harness_runs = {
        size: _time_predictions(functools.partial(predict_with_harness, harness, task), prompts)
        for size, harness in harnesses.items()
    }
    second_seconds, _ = _time_predictions(predict_with_norglm, examples)
    seconds = (first_seconds + second_seconds) / 2
    best_seconds, harness_predictions = min(harness_runs.values(), key=lambda run: run[0])
    match_count = sum(actual == expected for actual, expected in zip(predictions, harness_predictions, strict=True))
    result = {
        "examples": len(examples),
        "seconds": seconds,
        "peer_seconds": {size: run[0] for size, run in harness_runs.items()},
        "best_seconds": best_seconds,
        "ratio": best_seconds / seconds,
        "same_outputs": match_count / len(examples),
    }
    print(result, file=sys.stderr, flush=True)
    return result


def _build_prompts(tokenizer, task, examples):
    """Return the prompts as text, truncated as norglm truncates them."""
    from norglm.tasks.prompts import PromptEncoder

    if task.label:
        return [task.question.format_map(example.fields) for example in examples]
    prompts = PromptEncoder(task, tokenizer).encode_prompts([example.fields for example in examples])
    return [tokenizer.decode(prompt.token_ids, skip_special_tokens=True) for prompt in prompts]


def _generate_with_harness(harness, task, prompts):
    from lm_eval.api.instance import Instance

    from norglm.tasks.reading import convert_to_text

    options = {"until": task.stop, "max_gen_toks": task.new_tokens, "do_sample": False}
    requests = [Instance("generate_until", {}, (prompt, options), 0) for prompt in prompts]
    return [convert_to_text(text, "") for text in harness.generate_until(requests, disable_tqdm=True)]


def _classify_with_harness(harness, task, prompts):
    from lm_eval.api.instance import Instance

    pairs = [(prompt, f" {word}") for prompt in prompts for word in task.label_words]
    results = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
    log_likelihoods = torch.tensor([log_likelihood for log_likelihood, _ in results])
    return [task.class_names[index] for index in log_likelihoods.view(len(prompts), -1).argmax(1)]


def _time_predictions(predict_batch, batch):
    predict_batch(batch[:1])
    start_time = time.perf_counter()
    predictions = predict_batch(batch)
    return time.perf_counter() - start_time, predictions


def format_results(results):
    lines = [
        f"{model}, {name}: {case['seconds']:.1f} s against {case['best_seconds']:.1f} s, ratio {case['ratio']:.2f}"
        + (f"; {case['same_outputs']:.0%} of {case['examples']} outputs are the same" if name != "mix" else "")
        for model, cases in results["models"].items()
        for name, case in cases.items()
    ]
    return "\n".join([*lines, f"ratio {results['ratio']:.2f}, lowest {results['lowest_ratio']:.2f}"])
