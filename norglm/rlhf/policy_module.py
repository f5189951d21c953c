"""The rollouts, loss, metrics and validation of the policy.

The reference model is the policy with its adapter disabled. The adapter of fine-tuning is merged, so it stays active.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from norglm.finetune import lora
from norglm.finetune.job import FinetuneJob
from norglm.finetune.prompt_module import MicroBatch, PromptModule
from norglm.finetune.sampler import EpochSampler
from norglm.metrics.text import build_distinct_metric
from norglm.models.factory import unwrap_model
from norglm.models.shared_prefix import CompletionGroup, build_completion_batch, compute_log_probs
from norglm.rlhf import best_weights, early_stopping
from norglm.rlhf.context import StepContext
from norglm.rlhf.environment import Environment, Reward, check_unscored_count, count_unscored, summarize_rewards
from norglm.rlhf.losses import LogProbs, RolloutGroup, compute_policy_loss
from norglm.training.trl_adapter import PolicyLoss


class PolicyModule(PromptModule):
    def __init__(
        self,
        context: StepContext,
        job: FinetuneJob,
        model: Any,
        trainable_parameters: Mapping[str, torch.nn.Parameter],
        environment: Environment[Any],
        trl_loss: PolicyLoss,
    ) -> None:
        config = context.recipe.rl
        sampler = EpochSampler(
            environment.train_prompts, config.batch_size, job.recipe.seed, lambda prompt: len(prompt.prompt_ids)
        )
        super().__init__(job, sampler)
        self._context = context
        self._config = config
        self._policy = unwrap_model(model)
        self._adapter_layers = lora.find_layers(self._policy)
        self._trainable_parameters = trainable_parameters
        self._environment = environment
        self._trl_loss = trl_loss
        self._history: list[dict[str, float]] = []
        # This rank's rollouts in the current step, their rewards and their summed KL estimate.
        self._rollouts: list[RolloutGroup] = []
        self._rewards: list[Reward] = []
        self._kl_sum = torch.zeros((), device=job.distributed.device)

    @property
    def early_stop_reason(self) -> str | None:
        return early_stopping.get_early_stop_reason(self._history, self._config)

    @property
    def unscored_count(self) -> int:
        return _sum_unscored(self._history)

    def should_stop_early(self) -> bool:
        return self.early_stop_reason is not None

    def on_train_start(self, completed_steps: int) -> None:
        distributed = self.job.distributed
        run_directory = self.job.run_directory
        if completed_steps == 0:
            distributed.run_on_main_process(best_weights.roll_back_to_step, run_directory, last_step=-1)
            self.validate(0)
            return
        self._history = distributed.run_on_main_process(early_stopping.read_history, run_directory)
        distributed.run_on_main_process(best_weights.roll_back_to_step, run_directory, completed_steps)
        if not distributed.run_on_main_process(best_weights.read_best_step, run_directory):
            self._validate_initial_model()  # Release 0.1.0 kept no backups to roll back to.

    def prepare_examples(self, examples: Sequence[Any], step: int) -> list[RolloutGroup]:
        # An error on one rank must stop all of them.
        self.job.distributed.run_on_all_processes(self._sample_rollouts, examples, step)
        self._kl_sum.zero_()
        return self._rollouts

    def compute_mean_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        rollouts = micro_batch.examples
        temperature = self._config.temperature
        groups = [CompletionGroup(rollout.prompt, rollout.completions) for rollout in rollouts]
        batch = build_completion_batch(self._policy, groups)
        with torch.no_grad(), lora.disable_layers(self._adapter_layers):
            reference_log_probs = compute_log_probs(self._policy, batch, temperature)
        policy_log_probs = compute_log_probs(self._policy, batch, temperature)
        if micro_batch.weight:
            self._kl_sum += (policy_log_probs.detach() - reference_log_probs).sum()
        log_probs = LogProbs(policy_log_probs, reference_log_probs, batch.mask)
        return compute_policy_loss(self._trl_loss, self._config, rollouts, log_probs, self._environment.pairs_ties)

    def compute_step_metrics(self) -> dict[str, float]:
        local_completions = [token_ids for rollout in self._rollouts for token_ids in rollout.completions]
        gathered = self.job.distributed.all_gather_object((self._kl_sum.item(), local_completions, self._rewards))
        kl_sums, completions_by_rank, rewards_by_rank = zip(*gathered, strict=True)
        completions = list(itertools.chain.from_iterable(completions_by_rank))
        rewards = list(itertools.chain.from_iterable(rewards_by_rank))
        metrics = {
            **summarize_rewards(rewards),
            "unscored": count_unscored(rewards),
            "kl": sum(kl_sums) / sum(map(len, completions)),
            "length": statistics.fmean(map(len, completions)),
            "eos_rate": statistics.fmean(map(self._context.ends_with_eos, completions)),
            "diversity": build_distinct_metric(completions, 2).value / 100,
        }
        self._history.append(metrics)
        window = self._history[-early_stopping.compute_window_size(self._config) :]
        check_unscored_count(_sum_unscored(window), len(window) * len(rewards), rewards)
        return metrics

    def validate(self, step: int) -> dict[str, float]:
        """Evaluate the policy on the validation split, and save the weights if they are the best so far."""
        environment = self._environment
        rewards_by_rank = self.job.distributed.run_on_all_processes(
            environment.evaluate_policy,
            self._policy,
            self.get_local_shard(environment.validation_prompts),
            self.job.micro_batch_plan.micro_batch_size,
        )
        rewards = list(itertools.chain.from_iterable(rewards_by_rank))
        check_unscored_count(count_unscored(rewards), len(rewards), rewards)
        means = summarize_rewards(rewards)
        score = means[environment.selection_metric]
        # No later score would compare as greater than NaN.
        self.job.distributed.run_on_main_process(self._save_if_best, step, -math.inf if math.isnan(score) else score)
        return {f"val_{name}": mean for name, mean in means.items()}

    def _sample_rollouts(self, prompts: Sequence[Any], step: int) -> None:
        samples = self._environment.sample_completions(self._policy, prompts, step)
        micro_batch_size = self.job.micro_batch_plan.micro_batch_size
        rewards_by_prompt = self._environment.compute_rewards(prompts, samples, micro_batch_size)
        self._rewards = list(itertools.chain.from_iterable(rewards_by_prompt))
        self._rollouts = [
            RolloutGroup(prompt.prompt_ids.tolist(), completions, [reward.value for reward in rewards])
            for prompt, completions, rewards in zip(prompts, samples, rewards_by_prompt, strict=True)
        ]

    def _validate_initial_model(self) -> None:
        """Validate step 0 after resuming. With an adapter of zeros, the policy is the fine-tuned model."""
        parameters = self._trainable_parameters
        current_weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        for parameter in parameters.values():
            parameter.data.zero_()
        self.validate(0)
        for name, parameter in parameters.items():
            parameter.data.copy_(current_weights[name])

    def _save_if_best(self, step: int, score: float) -> None:
        best = best_weights.read_best_step(self.job.run_directory)
        if not best or (score > best.score and not self.should_stop_early()):
            weights = {
                name: parameter.detach().to("cpu", torch.float32, copy=True)
                for name, parameter in self._trainable_parameters.items()
            }
            best_weights.save_weights(self.job.run_directory, weights, best_weights.BestStep(step, score))


def _sum_unscored(history: Sequence[Mapping[str, float]]) -> int:
    return int(sum(record.get("unscored", 0) for record in history))  # Release 0.1.0 did not log it.
