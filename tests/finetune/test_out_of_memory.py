"""A first step that runs out of memory restarts with half the micro-batch, and equals a run at that size."""

import weakref
from pathlib import Path

import pytest
import torch

from norglm.errors import UserError
from norglm.finetune.stage import run_finetuning
from norglm.models.base_model import BaseModelInfo
from tests.finetune.support import (
    check_against_reference_loop,
    load_trained_weights,
    read_micro_batch_size,
    run_arguments,
)
from tests.memory_limit import guard_collectives, limit_micro_batch
from tests.pretrain.support import read_metric_column, rewind_run


@pytest.mark.parametrize(("overrides", "phase"), [("lora.dropout=0.3", "backward"), ("zero.stage=3", "forward")])
def test_the_result_equals_a_run_at_the_smaller_size(build_summarization_arguments, monkeypatch, overrides, phase):
    expected = run_arguments(build_summarization_arguments(overrides, "train.micro_batch=2", run_name="expected"))
    load_model = BaseModelInfo.load_optimized_model
    weight_references = []

    def load_after_release(*arguments, **options):
        assert all(reference() is None for reference in weight_references)
        model, new_parameters = load_model(*arguments, **options)
        weight_references.extend(map(weakref.ref, model.parameters()))
        return model, new_parameters

    monkeypatch.setattr(BaseModelInfo, "load_optimized_model", load_after_release)
    guard_collectives(monkeypatch)
    with limit_micro_batch(3, phase):
        recipe = run_arguments(build_summarization_arguments(overrides))
    assert read_micro_batch_size(recipe.out) == 2
    assert read_metric_column(recipe.out, "loss") == read_metric_column(expected.out, "loss")
    torch.testing.assert_close(load_trained_weights(recipe.out), load_trained_weights(expected.out), rtol=0, atol=0)


def test_a_resumed_run_restarts_from_its_checkpoint(build_summarization_arguments):
    recipe = run_arguments(build_summarization_arguments("checkpoint.every=2"))
    rewind_run(Path(recipe.out), 2)
    with limit_micro_batch(4, "backward"):
        run_finetuning(recipe)
    assert read_micro_batch_size(recipe.out) == 4
    check_against_reference_loop(recipe)


def test_one_example_that_does_not_fit_is_a_user_error(build_summarization_arguments):
    with limit_micro_batch(0), pytest.raises(UserError, match=r"micro-batch of 1\. Try activation_checkpointing=true"):
        run_arguments(build_summarization_arguments("train.micro_batch=2"))
