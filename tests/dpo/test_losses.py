"""Each loss variant in uneven micro-batches, against TRL's own trainer on the complete batch."""

import copy
from dataclasses import replace
from datetime import timedelta
from typing import get_args

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from norglm.distributed.context import init_distributed
from norglm.dpo.config import LossConfig, LossType
from norglm.dpo.losses import build_trl_options, sum_log_probs
from norglm.dpo.module import DpoModule
from norglm.dpo.scorer import PairScorer
from norglm.errors import UserError
from norglm.finetune.sampler import EpochSampler
from norglm.training.trl_adapter import open_preference_loss
from tests.dpo import support

SMOOTHED_TYPES = ("exo_pair", "robust", "udpo", "aot", "aot_unpaired")
LOSSES = [LossConfig(type=name, label_smoothing=0.1 * (name in SMOOTHED_TYPES)) for name in get_args(LossType)]
LOSSES += [
    LossConfig(type=["sigmoid", "sft"], weights=[0.7, 0.2], beta=0.5, ld_alpha=0.3),
    LossConfig(type="discopop", discopop_tau=0.2, f_divergence_type="alpha_divergence", f_alpha_divergence_coef=0.8),
]


@pytest.mark.parametrize(
    "losses", [pytest.param(LOSSES[-2:], id="options"), pytest.param(LOSSES[:-2], id="types", marks=pytest.mark.slow)]
)
def test_the_loss_and_every_gradient_match_trl(build_overrides, tmp_path, losses):
    job = support.build_cpu_job(support.load_dpo_recipe(build_overrides("method=full", "train.micro_batch=3")))
    init_distributed(job.distributed, timedelta(minutes=1))
    reference_model = AutoModelForCausalLM.from_pretrained(job.recipe.model)
    trl_model = copy.deepcopy(reference_model)
    model, _ = job.load_model()
    scorer = PairScorer(model, chunk_size=32)
    with torch.no_grad():
        reference_log_probs = scorer(pairs=job.pairs)
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    trl_model.load_state_dict(model.state_dict())
    sampler = EpochSampler(range(len(job.dataset.train)), 7, 0, lambda index: 1)
    rows = support.find_text_rows([job.pairs[index] for index in sampler.get_batch(1)])

    for config in losses:
        recipe = job.recipe.model_copy(update={"loss": config})
        trainer = support.create_trl_trainer(recipe, copy.deepcopy(trl_model), copy.deepcopy(reference_model), rows)
        expected_loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
        expected_gradients = torch.autograd.grad(expected_loss, list(trainer.model.parameters()))

        reference_sums = np.array(sum_log_probs(reference_log_probs, job.pairs, config).tolist(), np.float32)
        tokenizer = job.base_model.build_padding_tokenizer()
        with open_preference_loss(tokenizer, tmp_path, **build_trl_options(config)) as trl_loss:
            module = DpoModule(replace(job, recipe=recipe), sampler, scorer, trl_loss, reference_sums)
            loss = sum(map(module.compute_loss, module.iterate_micro_batches(1)))
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4), config
        actual = torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
        expected = torch.nn.utils.parameters_to_vector(expected_gradients)
        assert (actual - expected).norm() < 1e-3 * expected.norm(), config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loss.type=kto"], "loss.type"),
        (["loss.type=[sigmoid, sft]", "loss.weights=[1]"], "weights should have 2 items"),
        (["loss.type=exo_pair"], "needs label_smoothing"),
        (["loss.label_smoothing=0.1"], "label_smoothing applies only"),
        (["loss.type=apo_zero", "loss.f_divergence_type=forward_kl"], "apo_zero needs f_divergence_type reverse_kl"),
        (["loss.type=aot", "lora.dropout=0.1"], "lora.dropout should be 0"),
    ],
)
def test_incompatible_loss_settings_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        support.load_dpo_recipe(["model=model", "data=data.jsonl", *overrides])
