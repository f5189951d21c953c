"""A model and its optimizer on DeepSpeed, with two implementations of the backward pass and the update.

DeepSpeed always partitions the fp32 master weights and all-gathers the updated ones. The gradients are accumulated and
reduced either by DeepSpeed (`DeepSpeedGradientEngine`) or by our `FlatGradientBuffer` (`FlatBufferEngine`).
"""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any, Literal

import deepspeed
import torch
import transformers
from torch import nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from norglm.distributed.out_of_memory import SharedOutOfMemoryError
from norglm.errors import Stopped, UserError
from norglm.models.attention import disable_cudnn_attention
from norglm.models.factory import DTYPES
from norglm.run.progress import log_info
from norglm.training.deepspeed_adapter import ZeroPartition, destroy_engine, init_deepspeed
from norglm.training.gradient_buffer import FlatGradientBuffer
from norglm.training.job import TrainingJob
from norglm.training.optimizer import ParameterRoles, ShardedOptimizer

LossReduction = Literal["sum", "mean"]
"""How the losses of a step's micro-batches are combined. The result is then averaged over the ranks."""


class Engine(ABC):
    """A step is one call and one `backward` for each micro-batch, followed by one `step`."""

    def __init__(
        self,
        deepspeed_engine: Any,
        optimizer: ShardedOptimizer,
        partition: ZeroPartition,
        loss_reduction: LossReduction,
    ) -> None:
        self.optimizer = optimizer
        self.parameters = partition.parameters
        """The trainable parameters, by their names in checkpoints."""
        self._deepspeed_engine = deepspeed_engine
        self._partition = partition
        self._loss_reduction = loss_reduction

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward pass."""

    @abstractmethod
    def backward(self, loss: torch.Tensor, is_last_micro_batch: bool) -> None:
        """Accumulate the gradients of one micro-batch. After the last one they are reduced across the ranks."""

    @abstractmethod
    def step(self) -> None:
        """Update the master weights, and the model's weights from them."""

    def reduce_losses(self, losses: Sequence[torch.Tensor]) -> torch.Tensor:
        """Combine this rank's micro-batch losses in the same way as their gradients."""
        if self._loss_reduction == "mean":
            return torch.stack(list(losses)).mean()
        return sum(losses, torch.zeros((), device=losses[0].device))

    def train(self) -> None:
        if not self._deepspeed_engine.module.training:  # Switching visits every module, which takes milliseconds.
            self._deepspeed_engine.train()

    def eval(self) -> None:
        self._deepspeed_engine.eval()

    def copy_master_weights_to_model(self) -> None:
        self._partition.copy_to_model()

    def close(self) -> None:
        """Remove ZeRO's hooks, which keep the model in memory and are invisible to the garbage collector."""
        destroy_engine(self._deepspeed_engine)


class DeepSpeedGradientEngine(Engine):
    """Leaves gradient accumulation and reduction to DeepSpeed. It supports every ZeRO stage, and offloading."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._deepspeed_engine(*args, **kwargs)

    def backward(self, loss: torch.Tensor, is_last_micro_batch: bool) -> None:
        self._deepspeed_engine.set_gradient_accumulation_boundary(is_last_micro_batch)
        self._deepspeed_engine.backward(loss, scale_wrt_gas=self._loss_reduction == "mean")

    def step(self) -> None:
        self._deepspeed_engine.step()


class FlatBufferEngine(Engine):
    """Bypasses DeepSpeed's `forward`, `backward` and `step`. It supports ZeRO stages 1 and 2 without offloading.

    Every rank holds the unsharded gradients, and they are reduced once per step.
    """

    def __init__(
        self,
        deepspeed_engine: Any,
        optimizer: ShardedOptimizer,
        partition: ZeroPartition,
        loss_reduction: LossReduction,
        gradient_buffer: FlatGradientBuffer,
    ) -> None:
        super().__init__(deepspeed_engine, optimizer, partition, loss_reduction)
        self._gradient_buffer = gradient_buffer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._deepspeed_engine.module(*args, **kwargs)

    def backward(self, loss: torch.Tensor, is_last_micro_batch: bool) -> None:
        # The buffer sums over micro-batches and ranks, so the loss carries the factors of the means.
        engine = self._deepspeed_engine
        if self._loss_reduction == "mean":
            scaled_loss = loss * engine.train_micro_batch_size_per_gpu() / engine.train_batch_size()
        else:
            scaled_loss = loss / torch.distributed.get_world_size()
        with self._gradient_buffer.reduce_gradients() if is_last_micro_batch else nullcontext():
            scaled_loss.backward()

    def step(self) -> None:
        self.optimizer.step()
        self.copy_master_weights_to_model()

    def close(self) -> None:
        self._gradient_buffer.close()
        super().close()


@contextmanager
def open_engine(
    job: TrainingJob,
    model: nn.Module,
    config: dict[str, Any],
    *,
    uses_gradient_buffer: bool,
    loss_reduction: LossReduction = "sum",
    parameters: dict[str, nn.Parameter] | None = None,
    roles: ParameterRoles | None = None,
    compiles_accumulation: bool = False,
) -> Iterator[Engine]:
    """Put `model` on DeepSpeed, allocate its optimizer state, and release both on exit.

    Args:
        config: The result of `build_deepspeed_config`, for the same `uses_gradient_buffer`.
        parameters: The parameters to train, by their names in checkpoints. By default all that require a gradient.
        roles: The parameters that the optimizer treats specially. By default none.
        compiles_accumulation: Whether the gradient buffer adds large gradients with a compiled kernel.
    """
    recipe = job.recipe
    init_deepspeed(recipe.stop.timeout)
    if parameters is None:
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = ShardedOptimizer(parameters.values(), recipe.optimizer, job.distributed)
    with redirect_stdout(io.StringIO()):  # ZeRO prints its memory usage, whatever the log level.
        deepspeed_engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    deepspeed_engine.train()  # A PEFT wrapper and its model may be in different modes.
    partition = ZeroPartition(deepspeed_engine, parameters)
    engine: Engine
    if uses_gradient_buffer:
        gradient_buffer = partition.create_gradient_buffer(DTYPES[recipe.zero.reduce_dtype], compiles_accumulation)
        engine = FlatBufferEngine(deepspeed_engine, optimizer, partition, loss_reduction, gradient_buffer)
    else:
        engine = DeepSpeedGradientEngine(deepspeed_engine, optimizer, partition, loss_reduction)
    optimizer.allocate_state(partition, roles or ParameterRoles(), DTYPES[recipe.resolve_precision(job.device)])
    try:
        yield engine
    except BaseException as error:
        # Closing synchronises the GPU, which would block on a pending collective if only this rank has failed.
        if job.distributed.world_size == 1 or isinstance(error, Stopped | UserError | SharedOutOfMemoryError):
            engine.close()
        raise
    engine.close()


def prepare_model_construction(job: TrainingJob, config: dict[str, Any]) -> AbstractContextManager[Any]:
    """Return a context in which new parameters are allocated on this rank's device.

    ZeRO 3 also shards each layer as it is constructed, so that no rank ever holds the unsharded model.
    """
    init_deepspeed(job.recipe.stop.timeout)
    if job.recipe.zero.stage == 3:
        sharding_context: AbstractContextManager[Any] = deepspeed.zero.Init(config_dict_or_path=config)
        return sharding_context
    return job.distributed.device


@contextmanager
def prepare_model_loading(job: TrainingJob, config: dict[str, Any]) -> Iterator[None]:
    """Make `from_pretrained` follow the DeepSpeed `config`: under ZeRO 3 it shards the weights as it loads them.

    Keep the context open during training, since transformers and TRL also check for ZeRO 3 in the forward pass.
    It also disables cuDNN attention, since each padded micro-batch has another shape.
    """
    init_deepspeed(job.recipe.stop.timeout)
    # `accelerate launch` only starts the processes. Its variables would change how transformers loads a model.
    hidden_variables = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
    requests_sharding = "true" in (hidden_variables.get(f"ACCELERATE_USE_{name}") for name in ("DEEPSPEED", "FSDP"))
    if requests_sharding and job.distributed.is_main_process:
        stage = job.recipe.zero.stage
        log_info(f"accelerate's DeepSpeed and FSDP settings are not used. The recipe has zero.stage={stage}.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its warnings concern arguments that a recipe cannot change.
    hf_deepspeed_config = HfDeepSpeedConfig(config)  # transformers holds only a weak reference to it.
    try:
        with disable_cudnn_attention():
            yield
    finally:
        unset_hf_deepspeed_config()
        del hf_deepspeed_config
        transformers.logging.set_verbosity(verbosity)
        os.environ.update(hidden_variables)
