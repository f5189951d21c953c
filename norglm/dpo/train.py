"""Trains the model of a `DpoJob`, and builds the result."""

from norglm.distributed.job import ActiveRun
from norglm.dpo.encoding import get_completion_lengths
from norglm.dpo.job import DpoJob
from norglm.dpo.losses import build_trl_options
from norglm.dpo.module import DpoModule, get_prompt_keys
from norglm.dpo.reference import load_reference_log_probs
from norglm.dpo.result import DpoResult
from norglm.dpo.scorer import PairScorer
from norglm.finetune.sampler import EpochSampler
from norglm.harness.validation import BenchmarkScorer
from norglm.metrics.intervals import compute_wilson_interval
from norglm.metrics.preferences import compute_preference_accuracy, group_margins
from norglm.models.architecture import get_loss_chunk_size
from norglm.training.engine import open_engine, prepare_model_loading
from norglm.training.metrics_processor import TrainingPlan
from norglm.training.trainer import Trainer
from norglm.training.trl_adapter import open_preference_loss


def train_model(job: DpoJob, run: ActiveRun) -> dict[str, float]:
    """Train to the last step, and return the final metrics."""
    recipe = job.recipe
    train_pairs = job.dataset.train
    sampler = EpochSampler(
        range(len(train_pairs)), recipe.train.batch_size, recipe.seed, lambda index: len(train_pairs[index].token_ids)
    )
    tokenizer = job.base_model.build_padding_tokenizer()
    deepspeed_config = job.build_deepspeed_config()
    with prepare_model_loading(job, deepspeed_config):
        model, _ = job.load_model()
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        scorer = PairScorer(model, get_loss_chunk_size(job.device.is_gpu))
        with (
            open_preference_loss(tokenizer, job.run_directory, **build_trl_options(recipe.loss)) as trl_loss,
            open_engine(
                job, scorer, deepspeed_config, uses_gradient_buffer=job.uses_gradient_buffer, parameters=parameters
            ) as engine,
        ):
            reference_log_probs = load_reference_log_probs(job, run, engine, model, sampler)
            module = DpoModule(job, sampler, engine, trl_loss, reference_log_probs)
            plan = TrainingPlan(job.total_steps, sampler.count_tokens_through)
            benchmarks = BenchmarkScorer(job.benchmarks, model, lambda: job.base_model.tokenizer, job.distributed)
            return Trainer(
                run, job, engine, module, plan, shares_out_of_memory=True, score_benchmarks=benchmarks.compute_metrics
            ).train()


def build_result(job: DpoJob, metrics: dict[str, float]) -> DpoResult:
    held_out_pairs = job.dataset.validation
    chosen_lengths, rejected_lengths = get_completion_lengths(held_out_pairs).T
    length_margins = group_margins(chosen_lengths - rejected_lengths, get_prompt_keys(held_out_pairs))
    training_seconds = metrics["tokens"] / metrics["tokens_per_s"]
    return DpoResult.model_validate(
        {
            **metrics,
            "preference_accuracy": metrics["val_accuracy"],
            # The pairs of one prompt are not independent, so the prompt counts as one trial.
            "preference_accuracy_interval": compute_wilson_interval(metrics["val_accuracy"], len(length_margins)),
            "longer_accuracy": compute_preference_accuracy(length_margins),
            "held_out_prompts": len(length_margins),
            "parameters": job.model_summary.dimensions.parameter_count,
            "trained_parameters": job.model_summary.trainable_parameter_count,
            "examples": job.dataset.counts,
            "examples_per_s": job.total_steps * job.recipe.train.batch_size / training_seconds,
            "overlap": job.dataset.overlap,
        }
    )
