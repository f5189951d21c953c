"""The entry point of chat RL: check the recipe, train any reward model, optimise the policy and compare."""

import dataclasses
import functools

from norglm.config import input_version
from norglm.distributed.job import set_up_process
from norglm.finetune.job import FinetuneJob
from norglm.io import files
from norglm.rlhf.chat import preflight
from norglm.rlhf.chat.comparison import compare_policy
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.rlhf.chat.context import ChatContext
from norglm.rlhf.chat.dataset import hash_prompts
from norglm.rlhf.chat.environment import ChatEnvironment
from norglm.rlhf.policy import optimise_policy
from norglm.rlhf.result import ChatRlhfResult, RewardMetrics
from norglm.rlhf.reward import train_reward_model
from norglm.rlhf.stage import run_steps
from norglm.tasks.config import SavedTask
from norglm.tasks.overlap import TrainingExamples


@input_version.use_run_version
def run_chat_rlhf(recipe: ChatRlhfRecipe) -> ChatRlhfResult:
    """Start or resume the run in `recipe.out`. Every rank calls this.

    Raises `Stopped` if the run was asked to save and stop.
    """
    return run_steps(preflight.build_context(recipe, *set_up_process(recipe)), _run_chain)


def _run_chain(context: ChatContext) -> ChatRlhfResult:
    model_location = context.base_model.source.location
    reward_metrics = None
    if context.preferences:
        reward_model = train_reward_model(context, model_location, context.preferences.dataset)
        reward_metrics = RewardMetrics.model_validate(reward_model.result.model_dump())
        context = dataclasses.replace(context, reward_model=context.inspect_model(reward_model.location))

    reward_fingerprints = {"rewards": _compute_reward_fingerprint(context)}
    policy = optimise_policy(
        context,
        model_location,
        reward_fingerprints | {"prompts": hash_prompts(context.splits.rl + context.splits.validation)},
        prompt_count=len(context.splits.rl),
        create_environment=functools.partial(ChatEnvironment, context),
        saved_task=SavedTask.from_model(model_location),
        list_training_examples=functools.partial(_list_training_examples, context),
    )
    return compare_policy(context, policy, reward_fingerprints, reward_metrics)


def _compute_reward_fingerprint(context: ChatContext) -> str:
    """Hash all that a reply's reward depends on, so that `comparison` is repeated after `rl` is rerun with others."""
    recipe = context.recipe
    inputs = context.compute_reward_fingerprints()
    judge_settings = recipe.reward.judge.model_dump(exclude={"model", "endpoint"})
    reward_settings = [recipe.reward.enabled_weights, recipe.reward.language, recipe.rl.unfinished_penalty]
    sampling_settings = [recipe.seed, recipe.reply_tokens, recipe.rl.temperature]
    return files.hash_values(inputs, judge_settings, reward_settings, sampling_settings)


def _list_training_examples(context: ChatContext, job: FinetuneJob, best_step: int) -> TrainingExamples:
    examples = context.dataset.split_policy.inherited
    if not best_step:
        return examples
    if context.preferences:  # The policy learns from the reward model's scores.
        examples = examples.add_fingerprints(context.preferences.train_fingerprints)
    return examples.add_fingerprints(prompt.example_fingerprint for prompt in context.splits.rl)
