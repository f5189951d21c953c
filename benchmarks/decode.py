"""Milliseconds per decoding step after a long prompt, against transformers' `generate`, with random weights."""

import contextlib
import statistics
import sys
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import inputs

_WARMUP_STEPS = 8
_BASELINES = ("defaults", "no-cudnn", "compiled")


def add_options(parser):
    parser.add_argument("--model", action="append", help="a pretraining recipe; norgpt-3b on a GPU, else norgpt-tiny")
    parser.add_argument(
        "--peer",
        action="append",
        choices=[*_BASELINES, "none"],
        help="by default all on a GPU; `compiled` has a static cache and CUDA graphs, and takes minutes to compile",
    )
    parser.add_argument("--batch-size", action="append", type=int, help="sequences; by default 1 and 32")
    parser.add_argument("--samples", type=int, default=1, help="sequences that share each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=900, help="reduced to fit the model's context")
    parser.add_argument("--steps", type=int, default=64, help="timed steps; a multiple of 8, the GPU's poll interval")
    parser.add_argument("--repeats", type=int, default=2, help="timed calls, after one to warm up")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--lora-rank", type=int, default=0, help="adds an unmerged adapter, as in RLHF")
    parser.add_argument("--profile", action="store_true", help="also list norglm's kernels by time per step")


def run_benchmark(arguments):
    on_gpu = torch.cuda.is_available()
    baselines = [name for name in arguments.peer or (_BASELINES if on_gpu else _BASELINES[:1]) if name != "none"]
    cases = {}
    for model_name in arguments.model or ["norgpt-3b" if on_gpu else "norgpt-tiny"]:
        model = _build_model(model_name, arguments.lora_rank, on_gpu)
        max_prompt_length = model.config.max_position_embeddings - _WARMUP_STEPS - arguments.steps
        prompt_length = min(arguments.prompt_tokens, max_prompt_length)
        for implementation in ["norglm", *baselines]:
            for batch_size in arguments.batch_size or [1, 32]:
                shape = (max(batch_size // arguments.samples, 1), prompt_length)
                prompts = torch.randint(1, inputs.VOCAB_SIZE, shape, generator=torch.manual_seed(0))
                case = f"{model_name}, batch {len(prompts) * arguments.samples} after {prompt_length} tokens"
                results = cases.setdefault(case, {})
                results[implementation] = result = _measure_decoding(model, implementation, prompts, arguments)
                if implementation != "norglm":
                    result["ratio"] = result["step_ms"] / results["norglm"]["step_ms"]
                print(_format_result(case, implementation, result), file=sys.stderr, flush=True)
        del model
    ratios = [result["ratio"] for results in cases.values() for result in results.values() if "ratio" in result]
    return {"ratio": min(ratios, default=None), "cases": cases}


def format_results(metrics):
    cases = metrics["cases"].items()
    return "\n".join(_format_result(case, name, result) for case, results in cases for name, result in results.items())


def _format_result(case, implementation, result):
    line = "{step_ms:.2f} ms a step, {call_seconds:.3f} s a call, {first_call_seconds:.1f} s the first call"
    line += "; ratio {ratio:.2f}" * ("ratio" in result)
    kernels = ["  {ms:.3f} ms, {calls:.1f} calls: {name}".format_map(kernel) for kernel in result.get("kernels", [])]
    return "\n".join([f"{case}: {implementation} {line.format_map(result)}", *kernels])


def _build_model(name, lora_rank, on_gpu):
    model = inputs.build_random_model(name, torch.bfloat16 if on_gpu else torch.float32)
    if lora_rank:
        from peft import LoraConfig, get_peft_model

        lora_config = LoraConfig(r=lora_rank, fan_in_fan_out=model.config.model_type == "gpt2")
        get_peft_model(model, lora_config, autocast_adapter_dtype=False)
    return model.eval()


def _measure_decoding(model, implementation, prompts, arguments):
    """The step time excludes the prefill and the first steps. The call time includes them."""
    generate = _generate_with_norglm if implementation == "norglm" else _generate_with_transformers
    step_times = []
    call_times = []
    for _ in range(1 + arguments.repeats):
        timestamps = []
        start = time.perf_counter()
        generate(model, implementation, prompts, arguments, lambda marks=timestamps: marks.append(time.perf_counter()))
        call_times.append(time.perf_counter() - start)
        first, last = timestamps
        step_times.append(1000 * (last - first) / arguments.steps)
    result = {
        "step_ms": statistics.median(step_times[1:]),
        "call_seconds": statistics.median(call_times[1:]),
        "first_call_seconds": call_times[0],
    }
    if arguments.profile and implementation == "norglm":
        result["kernels"] = _profile_steps(model, prompts, arguments)
    return result


def _profile_steps(model, prompts, arguments):
    on_gpu = model.device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    profiler = torch.profiler.profile(activities=[activity])
    actions = iter([profiler.start, profiler.stop])
    _generate_with_norglm(model, "norglm", prompts, arguments, lambda: next(actions)())
    kernels = [
        {
            "name": event.key[:120],
            "ms": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000 / arguments.steps,
            "calls": event.count / arguments.steps,
        }
        for event in profiler.key_averages()
    ]
    return sorted(kernels, key=lambda kernel: -kernel["ms"])[:20]


def _generate_with_norglm(model, implementation, prompts, arguments, mark_boundary):
    """Calls `mark_boundary` before and after the timed steps."""
    from norglm.inference.sampler import GenerationRequest, Sampler
    from norglm.models import attention

    token_count = _WARMUP_STEPS + arguments.steps
    boundaries = {_WARMUP_STEPS, token_count}

    def is_complete(completion):
        if len(completion) in boundaries:
            boundaries.remove(len(completion))
            mark_boundary()
        return False

    model.config._attn_implementation = attention.IMPLEMENTATION_NAME
    sampler = Sampler(arguments.samples, arguments.temperature, (), sys.maxsize, is_complete=is_complete)
    sampler.generate_completions(
        model, [GenerationRequest(prompt, token_count, [index]) for index, prompt in enumerate(prompts.tolist())]
    )


def _generate_with_transformers(model, implementation, prompts, arguments, mark_boundary):
    from transformers import GenerationConfig

    token_count = _WARMUP_STEPS + arguments.steps

    def is_finished(input_ids, scores, **unused):
        if input_ids.shape[1] - prompts.shape[1] in (_WARMUP_STEPS, token_count):
            input_ids[0, -1].item()  # Waits for the device.
            mark_boundary()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    model.config._attn_implementation = "sdpa"
    model.generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
    options = {"cache_implementation": "static"} if implementation == "compiled" else {}
    if arguments.temperature:
        options |= {"do_sample": True, "temperature": arguments.temperature, "top_k": 0}
    input_ids = prompts.repeat_interleave(arguments.samples, 0).to(model.device)
    # cuDNN's attention builds a plan for each new cache length.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends) if implementation == "no-cudnn" else contextlib.nullcontext():
        model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=token_count,
            stopping_criteria=[is_finished],
            **options,
        )
