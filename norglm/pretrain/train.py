"""Builds the model, and trains it on next-token prediction with the shared `Trainer`."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from norglm.distributed.device import measure_peak_flops
from norglm.distributed.job import ActiveRun
from norglm.harness.validation import BenchmarkScorer
from norglm.io import files
from norglm.models import factory, projections
from norglm.models.architecture import ArchitectureConfig, get_loss_chunk_size
from norglm.models.loading import ModelSource
from norglm.models.optimizations import NextTokenLoss
from norglm.pretrain import model_assets
from norglm.pretrain.dataloader import TrainingBatchLoader, ValidationSet
from norglm.pretrain.document_masking import pack_documents
from norglm.pretrain.job import PretrainJob
from norglm.pretrain.plan import find_repeated_sources, format_epochs, format_repetition_warning
from norglm.pretrain.run_options import ASSETS_DIRECTORY, read_run_options
from norglm.pretrain.training_data import build_training_data
from norglm.run.progress import log_info
from norglm.training.checkpoint.format import load_master_weights
from norglm.training.deepspeed_adapter import ParameterShard, get_unsharded_shape
from norglm.training.deepspeed_config import build_deepspeed_config
from norglm.training.engine import Engine, open_engine, prepare_model_construction
from norglm.training.metrics_processor import TrainingPlan
from norglm.training.optimizer import ParameterRoles
from norglm.training.train_module import TrainModule
from norglm.training.trainer import Trainer


def train_model(job: PretrainJob, run: ActiveRun) -> dict[str, float]:
    """Train to the last step, and return the final metrics. The weights are left in the last checkpoint."""
    recipe = job.recipe
    hf_config, buffers = model_assets.read_assets(job.run_directory)
    hf_config = factory.optimize_config(hf_config)
    if hasattr(hf_config, "output_router_logits"):
        hf_config.output_router_logits = read_run_options(job.run_directory).balances_experts
    deepspeed_config = _build_deepspeed_config(job, hf_config)
    model = _build_model(job, hf_config, buffers, deepspeed_config)
    # Checkpoints use the parameter names of the unmodified model, so they are read before any module is wrapped.
    parameters = dict(model.named_parameters())
    roles = _find_parameter_roles(model, recipe.optimizer.embedding_lr_scale)
    projections.optimize_projections(model, recipe.fp8)
    chunk_size = get_loss_chunk_size(job.device.is_gpu)
    model_with_loss = NextTokenLoss(model, chunk_size, job.uses_compile, recipe.activation_checkpointing)

    with (
        open_engine(
            job,
            model_with_loss,
            deepspeed_config,
            uses_gradient_buffer=recipe.uses_gradient_buffer(job.distributed.world_size),
            loss_reduction="mean",
            parameters=parameters,
            roles=roles,
            compiles_accumulation=job.uses_compile,
        ) as engine,
        closing(TrainingBatchLoader(job)) as batch_loader,
    ):
        module = PretrainModule(job, engine, batch_loader, deepspeed_config)
        load_tokenizer = ModelSource(str(job.run_directory / ASSETS_DIRECTORY)).load_tokenizer
        scorer = BenchmarkScorer(job.benchmarks, model, load_tokenizer, job.distributed)
        plan = _build_training_plan(job)
        return Trainer(run, job, engine, module, plan, score_benchmarks=scorer.compute_metrics).train()


class MicroBatch(NamedTuple):
    token_ids: torch.Tensor
    """The shape is (sequences, sequence length + 1)."""
    packed_inputs: dict[str, Any]
    """The model's inputs with document masking, and otherwise empty."""


class PretrainModule(TrainModule):
    def __init__(
        self, job: PretrainJob, engine: Engine, batch_loader: TrainingBatchLoader, deepspeed_config: dict[str, Any]
    ) -> None:
        self._job = job
        self._engine = engine
        self._batch_loader = batch_loader
        self._deepspeed_config = deepspeed_config
        self._micro_batch_size = job.micro_batch_size
        self._validation_set = ValidationSet(job)

    def initialize_weights(self) -> None:
        job = self._job
        if job.recipe.model:
            directory = model_assets.get_initial_weights_directory(job.run_directory)
            job.distributed.run_on_all_processes(load_master_weights, directory, self._engine.optimizer)
            return
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            list(executor.map(self._initialize_shard, self._engine.optimizer.shard_states))

    def on_train_start(self, completed_steps: int) -> None:
        job = self._job
        recipe = job.recipe
        if not job.distributed.is_main_process:
            return
        files.remove_path(model_assets.get_initial_weights_directory(job.run_directory))
        files.write_text(job.run_directory / "deepspeed.json", json.dumps(self._deepspeed_config, indent=2) + "\n")
        training_data = build_training_data(job.run_directory, recipe, job.manifest, job.mixture)
        training_data.flops_per_token = job.dimensions.flops_per_token
        training_data.write_to_run(job.run_directory)
        log_info(
            f"Training {job.dimensions.parameter_count:,} parameters in {recipe.resolve_precision(job.device)} "
            f"on {job.distributed.world_size} x {job.device.name}: "
            f"{recipe.total_steps:,} steps of {recipe.tokens_per_step:,} tokens\n"
            f"Epochs: {format_epochs(job.mixture.compute_epochs(recipe.total_samples))}"
        )
        if repeated_sources := find_repeated_sources(recipe, job.mixture):
            log_info(format_repetition_warning(repeated_sources))

    def iterate_micro_batches(self, step: int) -> Iterator[MicroBatch]:
        return self._split_batch(self._batch_loader.load_batch(step), self._job.recipe.document_masking)

    def compute_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        loss_sum: torch.Tensor = self._engine(micro_batch.token_ids, **micro_batch.packed_inputs)
        return loss_sum / micro_batch.token_ids[:, 1:].numel()

    def validate(self, step: int) -> dict[str, float]:
        self._engine.eval()
        # `val_loss` is never masked, so that it has the same definition in every run.
        metrics = self._validation_set.compute_metrics(self._compute_loss_sums)
        if self._job.recipe.document_masking:
            compute_masked_loss_sums = partial(self._compute_loss_sums, document_masking=True)
            metrics |= self._validation_set.compute_overall_metrics(compute_masked_loss_sums, "_masked")
        return metrics

    def _split_batch(self, sequences: torch.Tensor, document_masking: bool) -> Iterator[MicroBatch]:
        """Copy `sequences` from host memory to the device, and yield them as micro-batches."""
        device = self._job.distributed.device
        eos_token_id = self._job.manifest.tokenizer.eos_id
        device_sequences = sequences.to(device, non_blocking=True)
        for start in range(0, len(sequences), self._micro_batch_size):
            rows = slice(start, start + self._micro_batch_size)
            packed_inputs = pack_documents(sequences[rows], eos_token_id, device) if document_masking else {}
            yield MicroBatch(device_sequences[rows], packed_inputs)

    @torch.no_grad()
    def _compute_loss_sums(self, sequences: torch.Tensor, document_masking: bool = False) -> torch.Tensor:
        """Return the loss at each position, summed over all ranks' `sequences`.

        Each rank needs equally many, since ZeRO 3 gathers in every forward pass.
        """
        micro_batches = list(self._split_batch(sequences, document_masking))
        token_losses = torch.empty_like(micro_batches[0].token_ids[:, 1:], dtype=torch.float32)
        loss_sums = torch.zeros_like(token_losses[0], dtype=torch.float64)
        for micro_batch in micro_batches:
            self._engine(micro_batch.token_ids, token_losses=token_losses, **micro_batch.packed_inputs)
            loss_sums += token_losses.sum(0)
        self._job.distributed.all_reduce_sum(loss_sums)
        return loss_sums

    def _initialize_shard(self, shard: ParameterShard) -> None:
        recipe = self._job.recipe
        architecture = recipe.architecture
        assert isinstance(architecture, ArchitectureConfig)
        weight = self._engine.optimizer.shard_states[shard]["weight"]
        is_matrix = len(shard.shape) == 2
        identity_init = architecture.init == "identity"
        factory.initialize_shard(
            weight, shard.name, shard.start, is_matrix, architecture.layers, recipe.seed, identity_init
        )


def _build_deepspeed_config(job: PretrainJob, hf_config: PreTrainedConfig) -> dict[str, Any]:
    recipe = job.recipe
    world_size = job.distributed.world_size
    # This also imports the model's class, which would lose its decorators if first defined inside `zero.Init`.
    with torch.device("meta"):
        meta_model = factory.build_empty_model(hf_config, _get_dtype(job))
    return build_deepspeed_config(
        recipe,
        job.dimensions,
        job.device,
        world_size,
        block_class_names=sorted({type(block).__name__ for block in factory.get_blocks(meta_model)}),
        trainable_parameter_count=job.dimensions.parameter_count,
        compiled=job.uses_compile,
        uses_gradient_buffer=recipe.uses_gradient_buffer(world_size),
        gradient_accumulation_steps=recipe.train.batch_size // (world_size * job.micro_batch_size),
        micro_batch_size=job.micro_batch_size,
    )


def _build_model(
    job: PretrainJob, hf_config: PreTrainedConfig, buffers: dict[str, torch.Tensor], deepspeed_config: dict[str, Any]
) -> PreTrainedModel:
    """Return the model with its `buffers` restored and its weights uninitialised."""
    attention_implementation = factory.select_attention_implementation(hf_config)
    with prepare_model_construction(job, deepspeed_config):
        model = factory.build_empty_model(hf_config, _get_dtype(job), attention_implementation)
    for name, values in buffers.items():
        buffer = model.get_buffer(name)
        buffer.data = values.to(buffer.device)
    return model


def _find_parameter_roles(model: PreTrainedModel, embedding_lr_scale: float) -> ParameterRoles:
    block_parameters = set(factory.get_blocks(model).parameters())
    lookup_tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    hidden_matrices = set()
    lr_scales = {}
    for name, parameter in model.named_parameters():
        if parameter in block_parameters and len(get_unsharded_shape(parameter)) == 2:
            hidden_matrices.add(name)
        if parameter in lookup_tables:
            lr_scales[name] = embedding_lr_scale
    return ParameterRoles(hidden_matrices, factory.get_vocab_parameter_names(model), lr_scales)


def _build_training_plan(job: PretrainJob) -> TrainingPlan:
    recipe = job.recipe
    peak_flops = job.device.peak_flops or measure_peak_flops(job.distributed.device, _get_dtype(job))
    return TrainingPlan(
        total_steps=recipe.total_steps,
        count_tokens_through=lambda step: step * recipe.tokens_per_step,
        peak_tokens_per_s=peak_flops * job.distributed.world_size / job.dimensions.flops_per_token,
        embedding_only_steps=recipe.embeddings.alone_steps,
        inherited_steps=recipe.inherited_steps,
    )


def _get_dtype(job: PretrainJob) -> torch.dtype:
    return factory.DTYPES[job.recipe.resolve_precision(job.device)]
