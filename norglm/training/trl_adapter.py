"""TRL's losses for our `Trainer`. All use of TRL's and accelerate's private interfaces is in this module.

TRL's trainers are constructed only for their `compute_loss`. Their training loop, data loading and generation never
run. tests/training/test_trl_contract.py checks what this module assumes.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerBase, TrainingArguments
from trl.trainer import utils as trl_utils
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.rloo_config import RLOOConfig
from trl.trainer.rloo_trainer import RLOOTrainer

from norglm.models.factory import unwrap_model

PolicyAlgorithm = Literal["rloo", "grpo", "dpo"]

# transformers renamed the argument in 5.23.
_CHECKPOINTING_ARGUMENT = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)


def add_fused_lm_head(model: Any) -> None:
    """Give `model` the output head of TRL's `SFTTrainer`, which knows how each architecture scales and caps logits.

    `model(..., labels=labels, fused_lm_head=True).log_probs` then has the log-probability of each label, computed in
    chunks without materialising all logits.
    """
    trl_utils.add_fused_lm_head(unwrap_model(model))


class _LossOnlyMixin:
    def _send_telemetry(self) -> None:
        """Do nothing. TRL would report each run to Hugging Face."""

    def _prepare_dataset(self, dataset: Any, *unused_args: Any) -> Any:
        """Skip tokenization. TRL requires a dataset, but ours is a placeholder."""
        return dataset


class _PrecomputedLogProbsMixin(_LossOnlyMixin):
    def _get_per_token_logps_and_entropies(self, model: Any, *unused_args: Any, **unused_kwargs: Any) -> Any:
        """Return the log-probabilities that were passed as `model`. Entropies feed only TRL's discarded metrics."""
        return model, torch.zeros_like(model), None


class _RlooTrainer(_PrecomputedLogProbsMixin, RLOOTrainer):
    pass


class _GrpoTrainer(_PrecomputedLogProbsMixin, GRPOTrainer):
    pass


class _DpoTrainer(_LossOnlyMixin, DPOTrainer):
    def _precompute_ref_logps(self, dataset: Any, *unused_args: Any) -> Any:
        """Skip the reference model's forward passes. The loss then reads their results from its inputs."""
        return dataset


class _FusedHeadOutput(NamedTuple):
    """The output of TRL's fused head. All fields but `log_probs` feed only TRL's discarded metrics."""

    log_probs: torch.Tensor
    entropy: torch.Tensor
    mean_logits: torch.Tensor
    is_top1: torch.Tensor


class PolicyLoss:
    """The loss of a TRL trainer, for log-probabilities that are already computed.

    TRL's own batches are left-padded without position ids, which is wrong for GPT-2, and repeat the prompt for each
    completion. Log-probabilities and masks have shape (completions, tokens), and are 0 after a completion's end.
    """

    def __init__(self, trl_trainer: Any) -> None:
        self._trl_trainer = trl_trainer

    def compute_online_loss(
        self,
        policy_log_probs: torch.Tensor,
        reference_log_probs: torch.Tensor,
        mask: torch.Tensor,
        advantages: torch.Tensor,
    ) -> torch.Tensor:
        """Return the mean RLOO or GRPO loss. `advantages` has one value for each completion.

        Every step is on-policy, so `policy_log_probs` also serve as those of the sampling policy.
        """
        # TRL passes the token ids only to the model, so their values do not matter.
        inputs = {
            "prompt_ids": mask[:, :0],
            "prompt_mask": mask[:, :0],
            "completion_ids": mask,
            "completion_mask": mask,
            "old_logps": policy_log_probs.detach().sum(1),
            "ref_per_token_logps": reference_log_probs,
            "advantages": advantages,
        }
        return self._compute_loss(policy_log_probs, inputs)

    def compute_preference_loss(
        self,
        policy_log_probs: torch.Tensor,
        reference_log_probs: torch.Tensor,
        mask: torch.Tensor,
        loss_weights: list[float] | None = None,
    ) -> torch.Tensor:
        """Return the mean DPO loss. The first half of the completions are chosen, and the second half rejected.

        Only the row sums of `reference_log_probs` are used. `loss_weights` has a weight for each loss type.
        """
        self._trl_trainer.loss_weights = loss_weights or [1.0] * len(self._trl_trainer.loss_types)
        reference_chosen, reference_rejected = reference_log_probs.sum(1).chunk(2)
        mask = torch.nn.functional.pad(mask.long(), (1, 0))  # TRL expects a prompt token before the completion.
        inputs = {
            "input_ids": mask,
            "attention_mask": mask,
            "completion_mask": mask,
            "ref_chosen_logps": reference_chosen,
            "ref_rejected_logps": reference_rejected,
        }
        zeros = torch.zeros_like(policy_log_probs)
        output = _FusedHeadOutput(policy_log_probs, zeros, zeros, zeros.bool())
        return self._compute_loss(lambda **unused_kwargs: output, inputs)

    def _compute_loss(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self._trl_trainer.compute_loss(model, inputs)
        for metrics in self._trl_trainer._metrics.values():
            metrics.clear()  # TRL accumulates them until it logs, which it never does here.
        return loss


def open_policy_loss(
    algorithm: PolicyAlgorithm,
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    *,
    beta: float,
    num_generations: int,
    output_directory: Path,
) -> AbstractContextManager[PolicyLoss]:
    """Construct TRL's trainer for `algorithm`, and return a context that yields its loss.

    Args:
        model: The policy, a PEFT model. TRL would load a second copy of any other model as the reference.
        tokenizer: TRL copies its padding token into the model's config.
        beta: The KL coefficient, or DPO's beta.
        num_generations: The number of completions for each prompt.
        output_directory: An existing directory. TRL requires one, and writes nothing to it.
    """
    if algorithm == "dpo":
        return open_preference_loss(tokenizer, output_directory, beta=beta)
    options: dict[str, Any] = _build_common_options(output_directory) | {
        "beta": beta,
        "per_device_train_batch_size": num_generations,
        "num_generations": num_generations,
        "steps_per_generation": 1,
    }
    inputs = _build_placeholder_inputs(tokenizer)
    if algorithm == "rloo":
        return _open_loss(lambda: _RlooTrainer(model, _reject_reward_call, RLOOConfig(**options), **inputs))
    # The original paper's loss. TRL's default divides by a token count of all ranks, so the world size would matter.
    options["loss_type"] = "grpo"
    return _open_loss(lambda: _GrpoTrainer(model, _reject_reward_call, GRPOConfig(**options), **inputs))


def open_preference_loss(
    tokenizer: PreTrainedTokenizerBase, output_directory: Path, **loss_options: Any
) -> AbstractContextManager[PolicyLoss]:
    """Return a context that yields the loss of TRL's `DPOTrainer`. `loss_options` are arguments of `DPOConfig`."""

    def create_trainer() -> _DpoTrainer:
        # The loss never calls it. Given the policy, TRL would hash its weights and replace its forward method.
        placeholder_config = GPT2Config(
            vocab_size=1, n_positions=1, n_embd=1, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
        )
        options = _build_common_options(output_directory) | loss_options
        arguments = DPOConfig(**options, max_length=None, precompute_ref_log_probs=True)
        return _DpoTrainer(GPT2LMHeadModel(placeholder_config), args=arguments, **_build_placeholder_inputs(tokenizer))

    return _open_loss(create_trainer)


@contextmanager
def _open_loss(create_trainer: Callable[[], Any]) -> Iterator[PolicyLoss]:
    logging.getLogger("accelerate").setLevel(logging.ERROR)  # It warns about settings that transformers gave it.
    try:
        with _set_accelerate_environment():
            trl_trainer = create_trainer()
        # TRL's losses gather metrics that are never logged, in tensors whose sizes differ between our ranks.
        trl_trainer.accelerator.gather = _return_local_tensor
        trl_trainer.accelerator.reduce = _return_local_tensor
        trl_trainer.current_gradient_accumulation_steps = 1  # GRPO divides its loss by this.
        yield PolicyLoss(trl_trainer)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)  # A process-wide singleton.


def _build_common_options(output_directory: Path) -> dict[str, Any]:
    return {
        "output_dir": str(output_directory),
        "router_aux_loss_coef": 0.0,  # The precomputed log-probabilities come without router logits.
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,  # The engine decides the precision.
        _CHECKPOINTING_ARGUMENT: False,
        "report_to": "none",
        "log_level": "error",
        "log_level_replica": "error",
    }


def _build_placeholder_inputs(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return {"train_dataset": Dataset.from_dict({"prompt": [""]}), "processing_class": tokenizer}


@contextmanager
def _set_accelerate_environment() -> Iterator[None]:
    """Provide the variables that accelerate reads, and undo those that it sets."""
    original_environment = dict(os.environ)
    os.environ.setdefault("RANK", "0")
    os.environ.setdefault("WORLD_SIZE", "1")
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # Or accelerate changes the thread count.
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


def _return_local_tensor(tensor: torch.Tensor, **unused_kwargs: Any) -> torch.Tensor:
    return tensor


def _reject_reward_call(**unused_kwargs: Any) -> list[float | None]:
    raise AssertionError("TRL requires a reward function, but the advantages are computed before its loss is called.")
