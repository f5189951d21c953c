"""The `rl` step: train a new adapter on the fine-tuned model to maximize the reward, under a KL penalty."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file

from norglm.distributed.job import ActiveRun
from norglm.finetune import ancestry, export, export_settings, retry
from norglm.finetune.job import FinetuneJob
from norglm.rlhf import best_weights, early_stopping
from norglm.rlhf.config import RlConfig
from norglm.rlhf.context import RlhfContext, StepContext
from norglm.rlhf.dataset import compute_max_new_tokens, hash_articles
from norglm.rlhf.environment import Environment
from norglm.rlhf.policy_module import PolicyModule
from norglm.rlhf.preference_dataset import read_user_data, split_preferences
from norglm.rlhf.result import PolicyResult
from norglm.rlhf.reward import RewardModel
from norglm.rlhf.step_directory import load_step_result, open_step
from norglm.rlhf.summary_environment import SummaryEnvironment
from norglm.run import metrics_log
from norglm.run.progress import log_info
from norglm.tasks.config import SavedTask
from norglm.tasks.overlap import TrainingExamples, compute_fingerprint
from norglm.training.engine import open_engine, prepare_model_loading
from norglm.training.metrics_processor import TrainingPlan
from norglm.training.resume import check_total_steps
from norglm.training.trainer import Trainer
from norglm.training.trl_adapter import open_policy_loss


class Policy(NamedTuple):
    location: str
    result: PolicyResult


def optimise(context: RlhfContext, model_location: str, reward: RewardModel) -> Policy:
    """Train the summariser at `model_location` against `reward`, and export the weights that validate best."""
    reward_model_info = context.inspect_model(reward.location)
    input_fingerprints = {
        "rewards": reward_model_info.fingerprint,
        "articles": hash_articles(context.splits.rl + context.splits.validation),
    }
    return optimise_policy(
        context,
        model_location,
        input_fingerprints,
        prompt_count=len(context.splits.rl),
        create_environment=functools.partial(SummaryEnvironment, context, reward_model_info),
        saved_task=SavedTask(task=context.task, longest_answer=compute_max_new_tokens(context.task, 0)),
        list_training_examples=functools.partial(_list_training_examples, context),
    )


def optimise_policy(
    context: StepContext,
    model_location: str,
    input_fingerprints: Mapping[str, str],
    *,
    prompt_count: int,
    create_environment: Callable[[], Environment[Any]],
    saved_task: SavedTask | None,
    list_training_examples: Callable[[FinetuneJob, int], TrainingExamples],
) -> Policy:
    """Run the step for any task.

    Args:
        input_fingerprints: The fingerprints of the prompts and the rewards.
        prompt_count: The number of training prompts.
        create_environment: Loads the reward models. A finished step does not call it.
        saved_task: The `task.json` of the exported model.
        list_training_examples: Returns all that the exported model was trained on, given the job and the best step.
    """
    distributed = context.distributed
    job = context.build_training_job("rl", model_location)
    total_steps = job.recipe.train.compute_total_steps(prompt_count)
    input_fingerprints = {"weights": job.base_model.fingerprint, **input_fingerprints}

    with open_step(job, context.stop_controller) as run:
        result = load_step_result(job, input_fingerprints, PolicyResult)
        if result is None or not distributed.run_on_main_process(_is_finished, context, job, result, total_steps):
            parent_locations = {"model": job.base_model.source.location}
            run.record_launch(parent_locations, input_fingerprints, micro_batch=job.micro_batch_plan.micro_batch_size)
            distributed.run_on_main_process(export_settings.save_export_settings, job, saved_task)
            run.start()
            check_total_steps(job.recipe, total_steps)
            result = retry.train_with_retries(
                job, lambda job: _train_policy(context, run, job, create_environment, total_steps)
            )
            if result.stopped_early and distributed.is_main_process:
                log_info(
                    f"Stopped at step {result.steps:,}: {result.stopped_early}. "
                    "A lower rl.lr or a higher rl.kl may prevent it."
                )
            distributed.run_on_main_process(_export_best_weights, job, saved_task, list_training_examples)
            result = run.finish(result)
    distributed.run_on_main_process(_link_outputs, context.run_directory)
    return Policy(str(job.run_directory / "model"), result)


def _is_finished(context: StepContext, job: FinetuneJob, result: PolicyResult, total_steps: int) -> bool:
    if result.steps == total_steps:
        return True
    history = early_stopping.read_history(job.run_directory)
    return early_stopping.get_early_stop_reason(history, context.recipe.rl) is not None


def _train_policy(
    context: StepContext,
    run: ActiveRun,
    job: FinetuneJob,
    create_environment: Callable[[], Environment[Any]],
    total_steps: int,
) -> PolicyResult:
    config = context.recipe.rl
    deepspeed_config = job.build_deepspeed_config()
    with prepare_model_loading(job, deepspeed_config):
        environment = create_environment()
        model, _ = job.load_model()
        with (
            open_policy_loss(
                config.algorithm,
                model,
                job.base_model.build_padding_tokenizer(),
                beta=config.kl,
                num_generations=config.samples,
                output_directory=job.run_directory,
            ) as trl_loss,
            # The module calls the model directly, which only the flat gradient buffer supports.
            open_engine(job, model, deepspeed_config, uses_gradient_buffer=True) as engine,
        ):
            module = PolicyModule(context, job, model, engine.parameters, environment, trl_loss)
            plan = TrainingPlan(
                total_steps, module.sampler.count_tokens_through, progress_metrics=("kl", "length", "reward")
            )
            metrics = Trainer(run, job, engine, module, plan, shares_out_of_memory=True).train()
    return PolicyResult(
        **metrics,
        best_step=context.distributed.run_on_main_process(best_weights.get_best_step, job.run_directory),
        stopped_early=module.early_stop_reason,
        unscored=module.unscored_count,
        episodes_per_s=_compute_episode_rate(metrics, config),
    )


def _compute_episode_rate(metrics: dict[str, float], config: RlConfig) -> float:
    episode_count = metrics["steps"] * config.batch_size * config.samples
    return episode_count * metrics["tokens_per_s"] / metrics["tokens"]


def _export_best_weights(
    job: FinetuneJob,
    saved_task: SavedTask | None,
    list_training_examples: Callable[[FinetuneJob, int], TrainingExamples],
) -> None:
    weights = load_file(job.run_directory / best_weights.FILE_NAME)
    export.export_model(job, weights.__getitem__, saved_task)
    list_training_examples(job, best_weights.get_best_step(job.run_directory)).write_to_exports(job.run_directory)


def _list_training_examples(context: RlhfContext, job: FinetuneJob, best_step: int) -> TrainingExamples:
    """Return the fingerprints of all articles that the exported model was trained on."""
    examples = context.dataset.split_policy.inherited
    if job.base_model.source.location != context.base_model.source.location:
        examples = examples.merge(ancestry.load_training_examples(job.base_model.source.location))
    if best_step:
        # The reward model's articles count too, since the policy learns from its scores.
        inputs = _list_reward_inputs(context) + [article.row.fields for article in context.splits.rl]
        examples = examples.add_fingerprints(map(compute_fingerprint, inputs))
    if context.has_unknown_training_data:
        examples = examples.model_copy(update={"is_complete": False})
    return examples


def _list_reward_inputs(context: RlhfContext) -> list[dict[str, str]]:
    """Return the fields of each article that the reward model may have been trained on."""
    if user_data := read_user_data(context.recipe, context.task):
        train_groups, _ = split_preferences(user_data.groups, context.dataset, context.recipe.split)
        return [group.fields for group in train_groups]
    return [article.row.fields for article in context.splits.reward]


def _link_outputs(run_directory: Path) -> None:
    """Link this step's outputs into `run_directory`, so that it can be used as a model like any other run."""
    for name in ("model", "adapter", metrics_log.FILE_NAME):
        link_path = run_directory / name
        if not link_path.exists(follow_symlinks=False):
            link_path.symlink_to(Path("rl", name))
