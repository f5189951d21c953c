"""Reference implementations of the steps in plain torch and peft: one summary at a time, no cache, padding or TRL."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from norglm.distributed.context import DistributedContext
from norglm.finetune.sampler import EpochSampler
from norglm.hardware import get_local_cpu
from norglm.inference.sampler import GenerationRequest
from norglm.rlhf import preflight
from norglm.rlhf.dataset import compute_max_new_tokens
from norglm.rlhf.preference_dataset import read_preferences, split_preferences
from norglm.training.lr_scheduler import compute_learning_rate
from tests.pretrain.support import read_metric_column


@torch.no_grad()
def sample_without_cache(model, request, sample_count, temperature, eos_token_id):
    """Sample by inverting the cumulative distribution, with the random numbers that `Sampler` uses."""
    completions = [[] for _ in range(sample_count)]
    uniforms = np.random.default_rng(request.seed).random((request.max_new_tokens, sample_count), np.float32)
    for position_uniforms in uniforms:
        for completion, uniform in zip(completions, position_uniforms, strict=True):
            if completion[-1:] == [eos_token_id]:
                continue
            logits = model(torch.tensor([request.prompt + completion])).logits[0, -1]
            if temperature:
                cumulative = (logits / temperature).softmax(0).cumsum(0)
                completion.append(int((cumulative <= uniform * cumulative[-1]).sum()))
            else:
                completion.append(int(logits.argmax()))
    return completions


def build_cpu_context(recipe):
    return preflight.build_context(recipe, get_local_cpu(), DistributedContext(0, 1, 0, 1))


def check_reward_model(recipe, finetuned_model, tolerance=1e-3):
    """Compare the `reward` step's losses, gradient norms, exported model and accuracies with the reference."""
    context = build_cpu_context(recipe)
    run_directory = Path(recipe.out)
    location = recipe.reward.preferences or str(run_directory / "preferences/preferences.jsonl")
    groups, _ = read_preferences(location, context.task)
    train_groups, held_out_groups = split_preferences(groups, context.dataset, recipe.split)
    model = AutoModelForSequenceClassification.from_pretrained(
        finetuned_model, num_labels=1, pad_token_id=context.base_model.pad_token_id
    )
    model.score.weight.data.zero_()
    model = attach_adapter(model, recipe, task_type="SEQ_CLS")

    def score_pairs(reward_model, group):
        return _score_summaries(reward_model, context, group.fields, group.summaries)[torch.tensor(group.pairs)].T

    def compute_loss(group, step):
        chosen, rejected = score_pairs(model, group)
        return -logsigmoid(chosen - rejected).mean() + 0.01 * (chosen + rejected).square().mean()

    step_recipe = recipe.build_training_recipe("reward", "-", context.task)
    _train_and_compare(model, step_recipe, train_groups, compute_loss, tolerance)

    result = json.loads((run_directory / "reward/result.json").read_text())
    exported_model = AutoModelForSequenceClassification.from_pretrained(run_directory / "reward/model")
    for reward_model in (model, exported_model):
        margins = [torch.sub(*score_pairs(reward_model, group)).detach() for group in held_out_groups]
        loss = np.mean([-logsigmoid(group_margins).mean() for group_margins in margins])
        accuracy = 100 * np.mean([(group_margins > 0).float().mean() for group_margins in margins])
        assert loss == pytest.approx(result["val_loss"], rel=tolerance / 10)
        assert accuracy == pytest.approx(result["reward_accuracy"])

    length_signs = []
    for group in held_out_groups:
        lengths = list(map(len, group.summaries))
        length_signs.append(np.sign([lengths[chosen] - lengths[rejected] for chosen, rejected in group.pairs]).mean())
    assert result["longer_accuracy"] == pytest.approx(50 + 50 * np.mean(length_signs))


def check_policy(recipe, finetuned_model, tolerance=2e-3):
    """Compare the `rl` step's losses, gradient norms, rewards, lengths and KL with the reference."""
    context = build_cpu_context(recipe)
    config = recipe.rl
    eos_token_id = AutoTokenizer.from_pretrained(finetuned_model).eos_token_id
    reward_model = AutoModelForSequenceClassification.from_pretrained(Path(recipe.out, "reward/model"))
    reference_model = AutoModelForCausalLM.from_pretrained(finetuned_model).requires_grad_(False)
    policy = attach_adapter(AutoModelForCausalLM.from_pretrained(finetuned_model), recipe)
    episodes_by_step = {}

    def compute_log_probs(model, prompt, completion):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / config.temperature
        return logits.log_softmax(1)[range(len(completion)), completion]

    def compute_loss(article, step):
        prompt = article.prompt_ids.tolist()
        max_new_tokens = compute_max_new_tokens(context.task, len(prompt))
        request = GenerationRequest(prompt, max_new_tokens, [recipe.seed, step, article.key])
        completions = sample_without_cache(policy, request, config.samples, config.temperature, eos_token_id)
        summaries = list(map(context.decode_summary, completions))
        is_unfinished = torch.tensor([completion[-1] != eos_token_id for completion in completions])
        rewards = _score_summaries(reward_model, context, article.row.fields, summaries).detach() - 1.0 * is_unfinished
        log_ratios = [
            compute_log_probs(policy, prompt, completion) - compute_log_probs(reference_model, prompt, completion)
            for completion in completions
        ]
        episodes_by_step.setdefault(step, []).extend(
            (reward, log_ratio.sum().item(), len(log_ratio))
            for reward, log_ratio in zip(rewards.tolist(), log_ratios, strict=True)
        )
        return compute_reference_loss(config, completions, rewards, log_ratios)

    step_recipe = recipe.build_training_recipe("rl", "-", context.task)
    _train_and_compare(policy, step_recipe, context.splits.rl, compute_loss, tolerance)
    mean_rewards, mean_kls, mean_lengths = np.array(list(episodes_by_step.values())).mean(1).T
    assert read_metric_column(step_recipe.out, "reward") == pytest.approx(mean_rewards, abs=1e-4)
    assert read_metric_column(step_recipe.out, "length") == pytest.approx(mean_lengths)
    assert read_metric_column(step_recipe.out, "kl") == pytest.approx(
        mean_kls / mean_lengths, rel=10 * tolerance, abs=1e-6
    )


def compute_reference_loss(config, completions, rewards, log_ratios):
    """Return one article's loss. `log_ratios` has each completion's per-token log(policy / reference)."""
    sample_count = config.samples
    sequence_log_ratios = torch.stack([log_ratio.sum() for log_ratio in log_ratios])
    if config.algorithm == "dpo":
        ranking = sorted(range(sample_count), key=lambda index: (rewards[index], completions[index]), reverse=True)
        ranked_log_ratios = sequence_log_ratios[ranking]
        return -logsigmoid(config.kl * (ranked_log_ratios - ranked_log_ratios.flip(0))[: sample_count // 2]).mean()
    if config.algorithm == "rloo":
        returns = rewards - config.kl * sequence_log_ratios.detach()
        advantages = returns - (returns.sum() - returns) / (sample_count - 1)
        return -(advantages * (sequence_log_ratios - sequence_log_ratios.detach()).exp()).mean()
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    losses = []
    for log_ratio, advantage in zip(log_ratios, advantages, strict=True):
        importance_ratio = (log_ratio - log_ratio.detach()).exp()
        kl = (-log_ratio).exp() + log_ratio - 1
        losses.append((importance_ratio * (config.kl * kl - advantage)).mean())
    return torch.stack(losses).mean()


def _score_summaries(reward_model, context, fields, summaries):
    completions = context.prompt_encoder.encode_answers(summaries)
    (prompt,) = context.prompt_encoder.encode_prompts([fields], [max(completions, key=len)])
    inputs = [torch.tensor([prompt.token_ids + completion]) for completion in completions]
    return torch.cat([reward_model(input_ids).logits[0] for input_ids in inputs])


def attach_adapter(model, recipe, **options):
    torch.manual_seed(recipe.seed)
    config = LoraConfig(r=recipe.lora.rank, lora_alpha=32, fan_in_fan_out=model.config.model_type == "gpt2", **options)
    return get_peft_model(model, config).eval()


def _train_and_compare(model, recipe, examples, compute_loss, tolerance):
    """Train `model`, and compare each step's loss and gradient norm with those logged in `recipe.out`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.999), weight_decay=0)
    sampler = EpochSampler(examples, recipe.train.batch_size, recipe.seed, lambda example: 1)
    losses = []
    grad_norms = []
    for step in range(1, recipe.train.steps + 1):
        loss = torch.stack([compute_loss(example, step) for example in sampler.get_batch(step)]).mean()
        loss.backward()
        losses.append(loss.item())
        grad_norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1).item())
        learning_rate = compute_learning_rate(step, recipe.train.steps, recipe.optimizer.lr, recipe.schedule)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()
        optimizer.zero_grad()
    assert read_metric_column(recipe.out, "loss") == pytest.approx(losses, rel=tolerance, abs=1e-5)
    assert read_metric_column(recipe.out, "grad_norm") == pytest.approx(grad_norms, rel=tolerance)
    assert min(grad_norms) > 0
