"""Checks every model and file of an RLHF run before its first step."""

from pathlib import Path

from norglm.config import input_version
from norglm.distributed.context import DistributedContext
from norglm.distributed.device import get_site_hardware
from norglm.errors import UserError
from norglm.finetune import ancestry
from norglm.hardware import Device
from norglm.inference.text_encoder import TextEncoder
from norglm.models.base_model import BaseModelInfo, inspect_base_model, supports_reward_model
from norglm.models.loading import ModelSource, RemoteCodeError
from norglm.models.path_resolution import resolve_model_path
from norglm.rlhf.config import BaseRlhfRecipe, RlhfRecipe
from norglm.rlhf.context import RlhfContext
from norglm.rlhf.dataset import ArticleDataset, build_dataset, compute_max_new_tokens, read_file_rows
from norglm.rlhf.memory import plan_memory
from norglm.rlhf.preference_dataset import read_user_data, split_preferences
from norglm.rlhf.splitting import read_split_rows
from norglm.rlhf.step_directory import ResumeRules
from norglm.run.resume import get_pinned_commit
from norglm.run.stop_controller import StopController
from norglm.slurm.config import ClusterConfig
from norglm.tasks.config import SavedTask, Task
from norglm.tasks.prompts import PromptEncoder, infer_answer_tokens

RESUME_RULES = ResumeRules(
    keys_by_step={
        "sft": "data model seed lora export_precision sft.skip sft.batch_size sft.lr".split(),
        "candidates": "sft.steps sft.epochs candidates.count candidates.temperature task.answer_tokens "
        "task.max_tokens".split(),
        "preferences": "reward.encoder reward.min_gap".split(),
        "reward": "reward.batch_size reward.lr".split(),
        "rl": "reward.steps reward.epochs rl.batch_size rl.lr rl.algorithm rl.samples rl.temperature rl.kl "
        "rl.unfinished_penalty".split(),
    },
    change_messages={
        "data": "its articles came from other data, another task or another split",
        "model": "it started from another model",
        "reward.encoder": "it used another reward.encoder",
    },
)


def build_context(recipe: RlhfRecipe, device: Device, distributed: DistributedContext) -> RlhfContext:
    """Read and split the data, check the models, and plan the memory. Nothing is written to the run directory."""
    stop_controller = StopController(Path(recipe.out), recipe.stop)
    model_location = resolve_model_path(recipe.model, "model")
    rows_by_split = read_split_rows(recipe.data, lambda data_files: read_file_rows("data", recipe.task, data_files))
    base_model = inspect_base_model(pin_source(recipe, "model", recipe.model), recipe.task)
    check_reward_head(base_model)
    encoder = _load_encoder(recipe, distributed)

    task, is_finetuned = _resolve_task(recipe, model_location)
    summaries = (row.target for row in rows_by_split["train"])
    task = infer_answer_tokens(base_model.apply_max_length(task), summaries, base_model.tokenizer)
    prompt_encoder = PromptEncoder(task, base_model.tokenizer)

    split_policy = ancestry.load_split_policy(recipe, model_location, base_model.fingerprint)
    dataset = build_dataset(rows_by_split, task, prompt_encoder, recipe.split, split_policy, has_sft=not is_finetuned)
    prompts = [article.prompt_ids for article in dataset.examples]
    base_model.check_token_id(max(base_model.tokenizer.eos_token_id, *(int(prompt.max()) for prompt in prompts)))

    memory_plan = plan_memory(
        recipe.build_training_recipe("rl", recipe.model, task),
        base_model,
        device,
        distributed,
        encoder_bytes=encoder.parameter_bytes,
        max_prompt_length=max(map(len, prompts)),
        max_completion_length=compute_max_new_tokens(task, 0),
        completions_per_prompt=max(recipe.rl.samples, _count_max_candidates(recipe, task, dataset)),
    )
    base_model.source.download_weights()
    return RlhfContext(
        recipe=recipe,
        device=device,
        distributed=distributed,
        stop_controller=stop_controller,
        base_model=base_model,
        is_finetuned=is_finetuned,
        task=task,
        prompt_encoder=prompt_encoder,
        dataset=dataset,
        encoder=encoder,
        memory_plan=memory_plan,
        resume_rules=RESUME_RULES,
    )


@input_version.use_run_version
def check_submission(recipe: RlhfRecipe, site: ClusterConfig) -> None:
    """Check on the login node that the run could start or resume on the hardware of `site`."""
    build_context(recipe, *get_site_hardware(site)).check_resumable()


def pin_source(recipe: BaseRlhfRecipe, key: str, location: str, allows_remote_code: bool = False) -> ModelSource:
    """Return the model of the recipe key `key`, at the commit that the run started with."""
    source = ModelSource(resolve_model_path(location, key), key, allows_remote_code=allows_remote_code)
    return source.pin_revision(get_pinned_commit(recipe, key))


def check_reward_head(base_model: BaseModelInfo) -> None:
    """Raise `UserError` unless a reward model can be trained from `base_model`."""
    if not supports_reward_model(base_model.config):
        raise UserError(
            f"model: transformers has no sequence classification head for {base_model.config.model_type}, "
            "which the reward model needs. Choose a model of another architecture."
        )


def _load_encoder(recipe: RlhfRecipe, distributed: DistributedContext) -> TextEncoder:
    key = "reward.encoder"
    try:
        source = pin_source(recipe, key, recipe.reward.encoder, recipe.reward.allow_remote_code)
        return TextEncoder(source, distributed.device)
    except RemoteCodeError:
        raise UserError(
            f"{key}: {recipe.reward.encoder} needs custom code. If you trust it, set reward.allow_remote_code=true."
        ) from None


def _resolve_task(recipe: RlhfRecipe, model_location: str) -> tuple[Task, bool]:
    """Return the task, and whether the model is fine-tuned on it. If so, the task keeps the model's prompt."""
    saved_task = SavedTask.from_model(model_location)
    if saved_task and saved_task.task.label:
        raise UserError(f"model: {recipe.model} is a classifier. RLHF needs a generative model.")
    if recipe.sft.skip is False or not (saved_task and saved_task.matches_task(recipe.task)):
        return recipe.task, bool(recipe.sft.skip)
    task = saved_task.apply_to_task(recipe.task)
    if task.prompt != saved_task.task.prompt:
        raise UserError(
            f"model: {recipe.model} was fine-tuned with another task.prompt. Use that prompt, or set sft.skip=false."
        )
    return task, True


def _count_max_candidates(recipe: RlhfRecipe, task: Task, dataset: ArticleDataset) -> int:
    """Return the maximum number of candidates per article. This reads and checks the user's own data, if any."""
    user_data = read_user_data(recipe, task)
    if user_data is None:
        return recipe.candidates.count
    rankable_groups = [group for group in user_data.groups if len(group.summaries) > 1]
    train_groups, held_out_groups = split_preferences(rankable_groups, dataset, recipe.split)
    if not (train_groups and held_out_groups):
        skipped_counts = user_data.skipped_counts
        causes = "".join(f" {count:,} rows were skipped as {reason}." for reason, count in skipped_counts.items())
        raise UserError(
            f"{user_data.recipe_key}: {user_data.location} has two or more summaries for {len(train_groups)} training "
            f"articles and {len(held_out_groups)} held-out articles, and needs at least one of each. "
            f"Add more articles.{causes}"
        )
    return max(len(group.summaries) for group in user_data.groups)
