"""Micro-batches of several articles: their cost in operator calls, and a device on which they do not fit."""

import dataclasses
import shutil

from norglm.io.schemas import RunResult
from norglm.rlhf import steps
from norglm.rlhf.context import RlhfContext
from norglm.rlhf.stage import run_rlhf
from tests.finetune.support import read_micro_batch_size
from tests.memory_limit import limit_micro_batch
from tests.operator_counts import StepCounter
from tests.rlhf.reference import check_policy, check_reward_model
from tests.rlhf.support import load_rlhf_recipe, run_default_chain


def test_operator_calls_and_host_reads_are_independent_of_the_batch_size(build_overrides, monkeypatch):
    counter = StepCounter(monkeypatch)
    generate_summaries = RlhfContext.generate_summaries
    counts_by_batch_size = {2: {}, 6: {}}

    def generate_uncounted(*arguments):
        with counter.pause():  # Decoding depends on the summaries' lengths, and has its own tests.
            return generate_summaries(*arguments)

    def run_all_algorithms(context):
        counts = counts_by_batch_size[context.recipe.rl.batch_size]
        model = steps.finetune(context)
        preferences = steps.rank(context, steps.sample(context, model), context.encoder.similarities)
        reward_model = steps.train_reward(context, model, preferences)
        counts["reward"] = (counter.operators, counter.host_reads)
        for algorithm in ("rloo", "grpo", "dpo"):
            rl_config = context.recipe.rl.model_copy(update={"algorithm": algorithm})
            recipe = context.recipe.model_copy(update={"rl": rl_config})
            steps.optimise(dataclasses.replace(context, recipe=recipe), model, reward_model)
            counts[algorithm] = (counter.operators, counter.host_reads)
            shutil.rmtree(context.run_directory / "rl")
        return RunResult()

    monkeypatch.setattr(RlhfContext, "generate_summaries", generate_uncounted)
    for size in counts_by_batch_size:
        overrides = ["reward.steps=2", "rl.steps=2", f"reward.batch_size={size}", f"rl.batch_size={size}"]
        run_rlhf(load_rlhf_recipe(build_overrides(*overrides, run_name=f"run-{size}")), run_all_algorithms)

    counts = counts_by_batch_size[6]
    assert counts == counts_by_batch_size[2]
    # One call for each of two layers, in the forward pass of the reward model, the reference and the policy.
    assert [operators["varlen_attention"] for operators, _ in counts.values()] == [2, 6, 6, 6]
    _, rloo_host_reads = counts["rloo"]
    assert rloo_host_reads["tolist"] == 1  # The rewards.


def test_micro_batches_are_halved_until_they_fit(build_overrides, get_finetuned_model, tmp_path):
    """A step of three articles becomes micro-batches of two and one. This is also GRPO's parity test."""
    overrides = build_overrides("rl.algorithm=grpo", "rl.temperature=0.8")
    with limit_micro_batch(2):
        run_default_chain(overrides)
    assert [read_micro_batch_size(tmp_path / "run" / step_name) for step_name in ("reward", "rl")] == [2, 2]
    recipe = load_rlhf_recipe(overrides)
    check_reward_model(recipe, get_finetuned_model("gpt2"))
    check_policy(recipe, get_finetuned_model("gpt2"))
