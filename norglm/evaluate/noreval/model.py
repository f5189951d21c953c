"""Checks the model of an evaluation, which may be a checkpoint, and loads it as a backend of the harness."""

from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel, ModelReference
from norglm.harness.backend import HarnessBackend
from norglm.models.loading import is_encoder


def inspect_model(job: Job, location: str, step: int | None) -> HuggingFaceModel:
    """Check that the model is a causal language model, without loading its weights."""
    if step:
        from norglm.evaluate.noreval.checkpoint_models import inspect_checkpoint  # It imports the training code.

        model = inspect_checkpoint(job, location, step)
    else:
        model = HuggingFaceModel(job, ModelReference("model", location))
    config = model.base_model.config
    if model.has_classification_head or is_encoder(config) or config.is_encoder_decoder:
        raise UserError(f"model: {location} is an encoder or a classifier. Use a causal language model.")
    if model.adapter:
        model.adapter.check_base_model(model.base_model, ())
    else:
        model.base_model.check_token_id(max(model.eos_token_ids, default=0))
    return model


def load_backend(model: HuggingFaceModel, seed: int) -> HarnessBackend:
    return HarnessBackend(
        model.load_model(),
        model.base_model.tokenizer,
        eos_token_ids=model.eos_token_ids,
        max_cache_tokens=model.compute_max_cache_tokens(),
        seed=seed,
    )
