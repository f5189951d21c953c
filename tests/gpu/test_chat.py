"""Chat fine-tuning and DPO with shared prefixes in a GPU's kernels, against unmodified transformers on the CPU."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from norglm import api
from norglm.dpo.encoding import split_pair
from norglm.finetune.sampler import EpochSampler
from tests.dpo import support as dpo_support
from tests.finetune import support, test_chat
from tests.pretrain.support import read_metric_column

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_chat_fine_tuning_matches_transformers_and_bf16_is_near_it(get_base_model, tmp_path, model_type):
    torch._dynamo.reset()
    arguments = test_chat.build_arguments(get_base_model(model_type), tmp_path)
    recipe = support.run_arguments(arguments)
    test_chat.check_chat_run(recipe)

    bf16_recipe = support.run_arguments([*arguments, "precision=bf16", "compile=true", f"out={tmp_path}/bf16"])
    for name, tolerance in (("loss", 0.01), ("grad_norm", 0.2)):
        expected = read_metric_column(recipe.out, name)
        assert read_metric_column(bf16_recipe.out, name) == pytest.approx(expected, rel=tolerance)


def compute_log_prob_margin(model, pair):
    """Return the chosen completion's log-probability minus the rejected one's, from one sequence for each."""
    prompt, *completions = (torch.from_numpy(token_ids).long() for token_ids in split_pair(pair))
    chosen_loss, rejected_loss = (
        torch.nn.functional.cross_entropy(
            model(torch.cat([prompt, completion])[None]).logits[0, len(prompt) - 1 : -1], completion, reduction="sum"
        )
        for completion in completions
    )
    return rejected_loss - chosen_loss


def run_reference_dpo(recipe):
    """Return each step's loss and gradient norm, from a plain PyTorch loop on the CPU."""
    reference_model, model = (AutoModelForCausalLM.from_pretrained(recipe.model) for _ in range(2))
    reference_model.requires_grad_(False)
    if recipe.method == "lora":
        torch.manual_seed(recipe.seed)
        model = get_peft_model(model, LoraConfig(r=recipe.lora.rank, lora_alpha=32, target_modules="all-linear"))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, recipe.optimizer.lr, weight_decay=0)
    sampler = EpochSampler(dpo_support.build_cpu_job(recipe).dataset.train, recipe.train.batch_size, recipe.seed)
    losses = []
    grad_norms = []
    for step in range(1, recipe.train.steps + 1):
        margins = [
            compute_log_prob_margin(model, pair) - compute_log_prob_margin(reference_model, pair)
            for pair in sampler.get_batch(step)
        ]
        loss = -torch.nn.functional.logsigmoid(recipe.loss.beta * torch.stack(margins)).mean()
        loss.backward()
        losses.append(loss.item())
        grad_norms.append(torch.nn.utils.clip_grad_norm_(parameters, recipe.optimizer.clip).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, grad_norms


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("qwen3", "train.micro_batch=3"),
        ("qwen3", "precision=bf16 compile=true activation_checkpointing=true"),
        ("mistral", "precision=bf16 method=full zero.stage=3"),
    ],
)
def test_dpo_matches_the_reference_loop(get_base_model, tmp_path, model_type, overrides):
    torch._dynamo.reset()
    data = support.write_rows(tmp_path / "pairs.jsonl", dpo_support.TEXT_ROWS)
    locations = [f"model={get_base_model(model_type)}", f"data={data}", f"out={tmp_path}/run"]
    arguments = [*dpo_support.SMALL_OVERRIDES, *locations, *overrides.split()]
    api.dpo("dpo", *arguments)
    recipe = dpo_support.load_dpo_recipe(arguments)
    losses, grad_norms = run_reference_dpo(recipe)
    loss_tolerance, norm_tolerance = (1e-3, 5e-3) if recipe.precision == "fp32" else (0.05, 0.1)
    assert read_metric_column(recipe.out, "loss") == pytest.approx(losses, rel=loss_tolerance)
    assert read_metric_column(recipe.out, "grad_norm") == pytest.approx(grad_norms, rel=norm_tolerance)
