"""Trains the model of a `TaskJob`, exports its final checkpoint and builds the result."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext

import torch

from norglm.distributed.job import ActiveRun
from norglm.finetune import export, retry, validation
from norglm.finetune.collator import Collator, MicroBatch
from norglm.finetune.examples import Example
from norglm.finetune.job import TaskJob
from norglm.finetune.result import INITIAL_METRICS_FILE, FinetuneResult, InitialMetrics
from norglm.finetune.sampler import EpochSampler, shard_batch
from norglm.harness.validation import BenchmarkScorer
from norglm.models import packing
from norglm.models.architecture import get_loss_chunk_size
from norglm.models.factory import unwrap_model
from norglm.run.progress import log_info
from norglm.training.checkpoint.format import CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory
from norglm.training.deepspeed_adapter import count_trainable_parameters
from norglm.training.engine import Engine, open_engine, prepare_model_loading
from norglm.training.metrics_processor import TrainingPlan
from norglm.training.train_module import TrainModule
from norglm.training.trainer import Trainer


def train_with_retries(job: TaskJob, run: ActiveRun) -> dict[str, float]:
    """Train to the last step and return the final metrics. Halve the micro-batch while the first step does not fit."""
    return retry.train_with_retries(job, lambda job: _train_model(job, run))


def _train_model(job: TaskJob, run: ActiveRun) -> dict[str, float]:
    deepspeed_config = job.build_deepspeed_config()
    with prepare_model_loading(job, deepspeed_config):
        model, new_parameter_names = job.load_model()
        if job.uses_packing:
            packing.enable_packed_forward(unwrap_model(model), get_loss_chunk_size(job.device.is_gpu))
        elif job.dataset.task.answer:
            from norglm.training import trl_adapter  # Only this case needs TRL, which is slow to import.

            trl_adapter.add_fused_lm_head(model)
        trainable_parameter_count = count_trainable_parameters(model)
        if job.distributed.is_main_process:
            log_info(
                f"Training {trainable_parameter_count:,} of {job.model_summary.dimensions.parameter_count:,} "
                f"parameters in {job.recipe.resolve_precision(job.device)} "
                f"on {job.distributed.world_size} x {job.device.name}: "
                f"{job.total_steps:,} steps of {job.recipe.train.batch_size:,} examples"
            )
        with open_engine(job, model, deepspeed_config, uses_gradient_buffer=job.uses_gradient_buffer) as engine:
            module = SupervisedModule(job, engine, new_parameter_names)
            plan = TrainingPlan(job.total_steps, module.sampler.count_tokens_through)
            scorer = BenchmarkScorer(job.benchmarks, model, lambda: job.base_model.tokenizer, job.distributed)
            metrics = Trainer(
                run, job, engine, module, plan, shares_out_of_memory=True, score_benchmarks=scorer.compute_metrics
            ).train()
    return metrics | {"trained_parameters": trainable_parameter_count}


class SupervisedModule(TrainModule):
    """The data, loss and validation of supervised fine-tuning."""

    def __init__(self, job: TaskJob, engine: Engine, new_parameter_names: Collection[str]) -> None:
        self.sampler = EpochSampler(job.dataset.train, job.recipe.train.batch_size, job.recipe.seed)
        self._job = job
        self._engine = engine
        self._new_parameter_names = new_parameter_names
        self._collator = Collator(
            is_classification=bool(job.dataset.task.label),
            uses_packing=job.uses_packing,
            pad_token_id=job.base_model.pad_token_id,
            device=job.distributed.device,
            shares_prefixes=job.dataset.task.is_chat,
        )

    def initialize_weights(self) -> None:
        self._job.initialize_new_parameters(self._new_parameter_names, self._engine.optimizer)

    def on_train_start(self, completed_steps: int) -> None:
        if completed_steps == 0:
            initial_metrics = InitialMetrics(figures=self.validate(0))
            path = self._job.run_directory / INITIAL_METRICS_FILE
            self._job.distributed.run_on_main_process(initial_metrics.write, path)

    def iterate_micro_batches(self, step: int) -> Iterator[MicroBatch]:
        # Gradients are averaged over the ranks, so the scale turns that average back into a sum.
        return self._collate_local_shard(self.sampler.get_batch(step), loss_scale=self._job.distributed.world_size)

    def compute_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        loss, _ = micro_batch.compute_loss(self._engine)
        return loss

    def validate(self, step: int) -> dict[str, float]:
        dataset = self._job.dataset
        micro_batches = self._collate_local_shard(dataset.validation, loss_scale=1)
        # Validation has too few micro-batches to justify compiling graphs for it.
        with torch.compiler.set_stance("force_eager") if self._job.uses_compile else nullcontext():
            return validation.compute_validation_metrics(
                self._engine, micro_batches, len(dataset.task.class_names), self._job.distributed
            )

    def _collate_local_shard(self, examples: Sequence[Example], loss_scale: int) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches of `examples`. Every loss term has the same weight, whatever the sharding."""
        distributed = self._job.distributed
        micro_batch_size = self._job.micro_batch_plan.micro_batch_size
        loss_weight = loss_scale / self._collator.count_loss_terms(examples)
        for local_examples in shard_batch(examples, distributed.rank, distributed.world_size, micro_batch_size):
            if local_examples:
                yield self._collator(local_examples, loss_weight)
            else:  # A rank with no examples must still take part in ZeRO's collectives.
                yield self._collator([examples[0]], loss_weight=0.0)


def export_final_checkpoint(job: TaskJob) -> None:
    """Write `model/` and `adapter/`, with the task and the fingerprints of the training examples."""
    checkpoint = CheckpointReader(get_checkpoint_directory(job.run_directory, job.total_steps))
    export.export_model(job, checkpoint.read_weight, job.build_saved_task())
    training_examples = job.split_policy.inherited.add_fingerprints(job.dataset.train.get_column("fingerprint"))
    training_examples.write_to_exports(job.run_directory)


def build_result(job: TaskJob, metrics: dict[str, float]) -> FinetuneResult:
    """Combine the final `metrics` with the dataset's statistics and the stored metrics of step 0."""
    initial_metrics = InitialMetrics.read(job.run_directory / INITIAL_METRICS_FILE)
    training_seconds = metrics["tokens"] / metrics["tokens_per_s"]
    return FinetuneResult.model_validate(
        {
            **metrics,
            **validation.score_majority_baseline(job.dataset),
            "parameters": job.model_summary.dimensions.parameter_count,
            "examples": job.dataset.counts,
            "examples_per_s": job.total_steps * job.recipe.train.batch_size / training_seconds,
            "val_loss_before": initial_metrics.figures["val_loss"],
            "overlap": job.dataset.overlap,
        }
    )
