"""Checks every model, file and reward of a chat RL run before its first step."""

import math
from collections.abc import Sequence
from pathlib import Path

from norglm.config import input_version
from norglm.distributed.context import DistributedContext
from norglm.distributed.device import get_site_hardware
from norglm.errors import UserError
from norglm.finetune import ancestry
from norglm.hardware import Device
from norglm.models.base_model import BaseModelInfo, inspect_base_model
from norglm.models.loading import is_classifier
from norglm.models.path_resolution import resolve_model_path
from norglm.rlhf.chat import judge
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.rlhf.chat.context import ChatContext
from norglm.rlhf.chat.dataset import build_dataset
from norglm.rlhf.chat.function_reward import RewardFunction
from norglm.rlhf.chat.preference_dataset import load_preferences
from norglm.rlhf.memory import plan_memory
from norglm.rlhf.preflight import check_reward_head, pin_source
from norglm.rlhf.scoring import REWARD_CLASS_NAMES
from norglm.rlhf.step_directory import ResumeRules
from norglm.run.stop_controller import StopController
from norglm.slurm.config import ClusterConfig
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.config import Task

RESUME_RULES = ResumeRules(
    keys_by_step={
        "reward": "data model seed lora export_precision reward.preferences reward.batch_size reward.lr".split(),
        "rl": "reward.steps reward.epochs reward.model reward.language reward.function reward.weights "
        "reward.judge.model reward.judge.rubric reward.judge.min_score reward.judge.max_score reward.judge.new_tokens "
        "reward.judge.endpoint.identity reply_tokens rl.batch_size rl.lr rl.algorithm rl.samples rl.temperature rl.kl "
        "rl.unfinished_penalty".split(),
    },
    change_messages={
        "data": "its prompts came from other data, another split or another max_tokens",
        "model": "it started from another model",
        "reward.preferences": "it had other reward.preferences",
        "reward.model": "it used another reward.model",
        "reward.function": "reward.function, its source code or the rows that it reads have changed",
        "reward.judge.model": "it used another reward.judge.model",
        "reward.judge.endpoint.identity": "it used another reward.judge.endpoint",
    },
)


class _ChatTask(Task):
    """The chat task, whose `max_tokens` is a top-level key in this recipe."""

    @property
    def key_prefix(self) -> str:
        return ""


def build_context(recipe: ChatRlhfRecipe, device: Device, distributed: DistributedContext) -> ChatContext:
    """Read and split the data, check the models, and plan the memory. Nothing is written to the run directory."""
    config = recipe.reward
    model_location = resolve_model_path(recipe.model, "model")
    reward_function = RewardFunction.from_location(config.function) if config.function else None
    task = _ChatTask.model_validate({"name": "chat", "max_tokens": recipe.max_tokens})
    base_model = inspect_base_model(pin_source(recipe, "model", recipe.model), task)
    chat_encoder = _create_chat_encoder(base_model)
    if not base_model.is_chat_model:
        raise UserError(
            f"model: {recipe.model} does not stop at the end-of-turn token of its chat template, so it is not a chat "
            "model. Run `norglm finetune chat` on it first."
        )
    task = base_model.apply_max_length(task)
    max_tokens = task.max_tokens or 0
    if recipe.reply_tokens >= max_tokens:
        raise UserError(f"reply_tokens is {recipe.reply_tokens:,}, and should be below max_tokens={max_tokens:,}.")
    reward_model = _inspect_reward_model(recipe, config.model) if config.model else None
    local_judge = _inspect_judge(recipe, task)

    split_policy = ancestry.load_split_policy(recipe, model_location, base_model.fingerprint)
    dataset = build_dataset(recipe, chat_encoder, max_tokens - recipe.reply_tokens, split_policy)
    base_model.check_token_id(max(int(prompt.prompt_ids.max()) for prompt in dataset.examples))
    prompt_lengths = [len(prompt.prompt_ids) for prompt in dataset.examples]
    completion_tokens = recipe.rl.samples * recipe.reply_tokens
    preferences = None
    if config.preferences:
        check_reward_head(base_model)
        evaluation_prompts = dataset.splits.validation + dataset.splits.held_out
        preferences = load_preferences(config.preferences, chat_encoder, max_tokens, evaluation_prompts, recipe.split)
        examples = preferences.dataset.train + preferences.dataset.held_out
        prompt_lengths += [len(example.prompt_ids) for example in examples]
        completion_tokens = max(completion_tokens, *(sum(map(len, example.completions)) for example in examples))

    reward_parameter_count = _count_parameters(base_model if preferences else reward_model, REWARD_CLASS_NAMES)
    memory_plan = plan_memory(
        recipe.build_training_recipe("rl", recipe.model, task),
        base_model,
        device,
        distributed,
        max_prompt_length=max(prompt_lengths),
        max_completion_length=math.ceil(completion_tokens / recipe.rl.samples),
        completions_per_prompt=recipe.rl.samples,
        reward_parameter_count=reward_parameter_count + _count_parameters(local_judge, ()),
        length_key="reply_tokens, rl.samples, max_tokens",
    )
    for model_info in filter(None, (base_model, reward_model, local_judge)):
        model_info.source.download_weights()
    return ChatContext(
        recipe=recipe,
        device=device,
        distributed=distributed,
        stop_controller=StopController(Path(recipe.out), recipe.stop),
        base_model=base_model,
        task=task,
        memory_plan=memory_plan,
        resume_rules=RESUME_RULES,
        chat_encoder=chat_encoder,
        dataset=dataset,
        preferences=preferences,
        reward_model=reward_model,
        local_judge=local_judge,
        reward_function=reward_function,
    )


@input_version.use_run_version
def check_submission(recipe: ChatRlhfRecipe, site: ClusterConfig) -> None:
    """Check on the login node that the run could start or resume on the hardware of `site`."""
    build_context(recipe, *get_site_hardware(site)).check_resumable()


def _inspect_reward_model(recipe: ChatRlhfRecipe, location: str) -> BaseModelInfo:
    source = pin_source(recipe, "reward.model", location)
    config = source.load_config()
    if not is_classifier(config) or config.num_labels != 1:
        raise UserError(
            f"reward.model: {location} should be a sequence classifier with one output, such as the reward/ directory "
            "of a run. To train one, set reward.preferences."
        )
    model_info = BaseModelInfo(source, config, source.load_tokenizer(), source.compute_fingerprint())
    _create_chat_encoder(model_info)  # Rejects a model with no chat template.
    return model_info


def _inspect_judge(recipe: ChatRlhfRecipe, task: Task) -> BaseModelInfo | None:
    """Check the judge, and return its model if it is local."""
    config = recipe.reward.judge
    if not config.model:
        return None
    if config.endpoint.url:
        judge.create_endpoint_backend(config)  # Checks the API key, and sends no request.
        return None
    model_info = inspect_base_model(pin_source(recipe, "reward.judge.model", config.model), task)
    _create_chat_encoder(model_info)  # Rejects a model with no chat template.
    judge.get_max_prompt_tokens(config, model_info)
    return model_info


def _create_chat_encoder(model_info: BaseModelInfo) -> ChatEncoder:
    try:
        return ChatEncoder(model_info.tokenizer)
    except UserError as error:
        raise UserError(f"{model_info.source.key}: {error}") from None


def _count_parameters(model_info: BaseModelInfo | None, class_names: Sequence[str]) -> int:
    return model_info.build_meta_model(class_names).num_parameters() if model_info else 0
