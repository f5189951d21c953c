"""Other publishers' models and adapters give the token ids, logits and generations of transformers and peft."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from norglm.errors import UserError
from norglm.finetune.stage import run_finetuning
from norglm.inference import generation
from norglm.pretrain.stage import run_pretraining
from tests.evaluate.support import evaluate_arguments, read_run_predictions
from tests.finetune.support import (
    NEWS_ITEMS,
    build_small_arguments,
    check_exported_models,
    load_finetune_recipe,
    load_trained_weights,
    write_rows,
    write_summarization_data,
)
from tests.support import load_small_recipe

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 160}
GROUPED = {"intermediate_size": 24, "num_key_value_heads": 1}
LONG_ROPE_THRESHOLD = 40
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0, 8.0, 16.0, 64.0],
    "original_max_position_embeddings": LONG_ROPE_THRESHOLD,
}
ARCHITECTURES = {
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 24},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen3": GROUPED | {"head_dim": 8},
    "gemma2": GROUPED | {"head_dim": 8, "final_logit_softcapping": 4.0},
    "granite": GROUPED | {"logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "phi3": GROUPED | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": LONG_ROPE_THRESHOLD},
    "mixtral": GROUPED | {"num_local_experts": 3},
    "qwen3_moe": GROUPED | {"head_dim": 8, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
QUICK_MODEL_TYPES = ("gpt2", "llama", "gemma2", "phi3", "mixtral")
WRONGLY_TIED_MODEL_TYPE = "llama"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
RANDOM_LORA = ATTENTION | {"init_lora_weights": False}
ADAPTERS = {
    "lora": (peft.LoraConfig, RANDOM_LORA | {"use_rslora": True}),
    "dora": (peft.LoraConfig, RANDOM_LORA | {"use_dora": True}),
    "activated_lora": (peft.LoraConfig, RANDOM_LORA),
    "new_tokens": (peft.LoraConfig, RANDOM_LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "ia3": (peft.IA3Config, ATTENTION | {"feedforward_modules": [], "init_ia3_weights": False}),
    "loha": (peft.LoHaConfig, ATTENTION | {"init_weights": False}),
    "fourier": (peft.FourierFTConfig, ATTENTION | {"n_frequency": 20, "init_weights": False}),
}
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }} {ber}: {{ m.content }}{{ eos_token }}{% endfor %}Svar:\n{{ '' }}"
PROMPT = "{article}\nKort:\n"
MAX_NEW_TOKENS = 10
EXAMPLES = [
    {"article": item["text"][:length].strip(), "summary": item["summary"][:9].strip()}
    for item, length in zip(NEWS_ITEMS, (8, 20, 35, 45, 55, 70, 90, 120), strict=False)
]


def test_generate_uses_the_sampler_for_a_supported_generation_config(get_base_model, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(get_base_model("gpt2"))
    model = AutoModelForCausalLM.from_pretrained(get_base_model("gpt2"))
    output_ids = model.generate(**tokenizer("Filmen er", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    monkeypatch.delattr(generation, "_generate_with_transformers")
    actual = generation.generate_text(str(get_base_model("gpt2")), "Filmen er", generation.SamplingConfig(12, 0))
    assert actual == tokenizer.decode(output_ids[0], skip_special_tokens=True)


def save_base_model(directory, model_type, tokenizer_directory):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory, chat_template=CHAT_TEMPLATE)
    eos_token_id = tokenizer.eos_token_id
    special_ids = {"bos_token_id": eos_token_id, "eos_token_id": eos_token_id, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), **SIZES, **ARCHITECTURES[model_type], **special_ids
    )
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    # An ordinary token that this model generates, so that the second EOS id takes effect.
    input_ids = tokenizer(PROMPT.format(**EXAMPLES[0]), return_tensors="pt").input_ids
    second_eos_id = model.eval().generate(input_ids, max_new_tokens=3, do_sample=False)[0, -1].item()
    model.generation_config.update(eos_token_id=[eos_token_id, second_eos_id], do_sample=True, temperature=0.6)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def evaluate_examples(model_directory, output_directory, *overrides, prompt=PROMPT):
    data = write_rows(output_directory.with_suffix(".jsonl"), EXAMPLES)
    task = {"data": str(data), "prompt": prompt, "answer": "summary", "new_tokens": MAX_NEW_TOKENS, "stop": []}
    recipe = {"extends": "nlebench", "only": ["custom"], "tasks": {"custom": task}, "mauve": {"featurizer": None}}
    output_directory.with_suffix(".yaml").write_text(json.dumps(recipe | {"chat_template": False}))
    arguments = [f"model={model_directory}", f"out={output_directory}", "precision=fp32", *overrides]
    evaluate_arguments([str(output_directory.with_suffix(".yaml")), *arguments])
    return read_run_predictions(output_directory, "custom")


@torch.no_grad()
def assert_matches_reference(predictions, model, tokenizer, prompts):
    """Compare `predictions` with `model`, which processes one sequence at a time."""
    for prediction, example, prompt in zip(predictions, EXAMPLES, prompts, strict=True):
        prompt_ids = tokenizer(prompt, return_tensors="pt").input_ids
        answer_ids = tokenizer(example["summary"], return_tensors="pt").input_ids
        logits = model(input_ids=torch.cat([prompt_ids, answer_ids], 1)).logits[0, prompt_ids.shape[1] - 1 : -1]
        expected = logits.log_softmax(1).gather(1, answer_ids.T).sum().item()
        assert prediction["tokens"] == answer_ids.shape[1]
        assert prediction["log_likelihood"] == pytest.approx(expected, abs=2e-3)
        generated = model.generate(input_ids=prompt_ids, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)[0]
        expected_text = tokenizer.decode(generated[prompt_ids.shape[1] :], skip_special_tokens=True)
        assert prediction["prediction"] == expected_text.replace("\r\n", "\n").replace("\r", "\n").strip()


def assert_evaluation_conforms(directory, output_directory, auto_class=AutoModelForCausalLM, prompt=PROMPT):
    predictions = evaluate_examples(directory, output_directory, prompt=prompt)
    model = auto_class.from_pretrained(directory).eval()
    tokenizer = AutoTokenizer.from_pretrained(directory)
    assert_matches_reference(predictions, model, tokenizer, [prompt.format(**example) for example in EXAMPLES])
    return predictions


def assert_inherits_from_base(directory, base_directory):
    """With a tiny learning rate, the logits stay near the base's unless a trained weight is lost."""
    paths = (directory, base_directory)
    model, base_model = (AutoModelForCausalLM.from_pretrained(path) for path in paths)
    tokenizer, base_tokenizer = (AutoTokenizer.from_pretrained(path) for path in paths)
    for key in ("eos_token_id", "do_sample", "temperature"):
        assert getattr(model.generation_config, key) == getattr(base_model.generation_config, key)
    assert tokenizer.chat_template == CHAT_TEMPLATE
    input_ids = tokenizer(EXAMPLES[-1]["article"], return_tensors="pt").input_ids
    assert input_ids[0].tolist() == base_tokenizer(EXAMPLES[-1]["article"]).input_ids
    assert 0 < (model(input_ids).logits - base_model(input_ids).logits).abs().mean() < 0.05


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK_MODEL_TYPES else pytest.mark.slow) for name in ARCHITECTURES],
)
def test_architecture_conforms_in_every_stage(corpus, tmp_path, model_type):
    base_directory = save_base_model(tmp_path / "base", model_type, corpus / "tokenizer")
    if model_type == WRONGLY_TIED_MODEL_TYPE:
        update_json(base_directory / "config.json", tie_word_embeddings=True)
    predictions = assert_evaluation_conforms(base_directory, tmp_path / "base-scores")
    assert predictions[0]["ended"]

    continued = tmp_path / "continued"
    run_pretraining(
        load_small_recipe(corpus, continued, f"model={base_directory}", "train.steps=2", "optimizer.lr=0.0001")
    )
    assert_inherits_from_base(continued / "model", base_directory)
    if model_type in ("gpt2", WRONGLY_TIED_MODEL_TYPE):  # Evaluation of each architecture is checked above.
        assert_evaluation_conforms(continued / "model", tmp_path / "continued-scores")

    finetuned = tmp_path / "finetuned"
    data = write_summarization_data(tmp_path)
    overrides = [
        "lora.targets=all",
        "lora.dropout=0.1",
        "train.steps=2",
        "optimizer.lr=0.00002",
        "validation.share=0.4",
    ]
    recipe = load_finetune_recipe(
        build_small_arguments("lora-summarization", base_directory, data, finetuned, *overrides)
    )
    run_finetuning(recipe)
    check_exported_models(recipe)
    assert_inherits_from_base(finetuned / "model", base_directory)
    base_model, finetuned_model = (
        AutoModelForCausalLM.from_pretrained(path) for path in (base_directory, finetuned / "model")
    )
    for name, parameter in base_model.named_parameters():
        if "experts" in name:
            assert not torch.equal(parameter, finetuned_model.get_parameter(name)), name
    (finetuned / "adapter" / "task.json").unlink()  # Evaluation would take its prompt.
    assert_evaluation_conforms(finetuned / "adapter", tmp_path / "finetuned-scores", peft.AutoPeftModelForCausalLM)


@pytest.mark.parametrize("adapter_type", ADAPTERS)
def test_adapter_conforms_in_evaluation(corpus, tmp_path, adapter_type):
    base_directory = save_base_model(tmp_path / "base", "llama", corpus / "tokenizer")
    model = AutoModelForCausalLM.from_pretrained(base_directory)
    tokenizer = AutoTokenizer.from_pretrained(base_directory)
    config_class, options = ADAPTERS[adapter_type]
    prompt = PROMPT
    if adapter_type == "activated_lora":
        options = options | {"alora_invocation_tokens": tokenizer("\nKort:").input_ids}
    if adapter_type == "new_tokens":
        tokenizer.add_special_tokens({"extra_special_tokens": ["<kort>"]})
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        prompt = "{article}<kort>\n"
    peft.get_peft_model(model, config_class(task_type="CAUSAL_LM", **options)).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_evaluation_conforms(tmp_path / "adapter", tmp_path / "scores", peft.AutoPeftModelForCausalLM, prompt)


def test_chat_template_wraps_the_prompt(corpus, tmp_path):
    directory = save_base_model(tmp_path / "base", "llama", corpus / "tokenizer")
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    chats = [[{"role": "user", "content": PROMPT.format(**example)}] for example in EXAMPLES]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    predictions = evaluate_examples(directory, tmp_path / "scores", "chat_template=null")
    assert_matches_reference(predictions, model, tokenizer, prompts)


def test_evaluation_started_with_one_eos_token_is_not_mixed_with_two(corpus, tmp_path):
    directory = save_base_model(tmp_path / "base", "llama", corpus / "tokenizer")
    generation_config = (directory / "generation_config.json").read_text()
    (directory / "generation_config.json").unlink()
    evaluate_examples(directory, tmp_path / "scores")
    (directory / "generation_config.json").write_text(generation_config)
    with pytest.raises(UserError, match="came from another model, tokenizer"):
        evaluate_examples(directory, tmp_path / "scores")


@pytest.mark.parametrize("key", ["repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "bad_words_ids"])
def test_generate_honours_the_generation_config(corpus, tmp_path, key):
    directory = save_base_model(tmp_path / "base", "llama", corpus / "tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    update_json(directory / "generation_config.json", eos_token_id=tokenizer.eos_token_id)
    input_ids = tokenizer(EXAMPLES[-1]["article"], return_tensors="pt").input_ids

    def generate_reference():
        model = AutoModelForCausalLM.from_pretrained(directory)
        return model.generate(input_ids, max_new_tokens=30, do_sample=False)[0]

    default_ids = generate_reference().tolist()
    first_id = default_ids[input_ids.shape[1]]
    values = {
        "repetition_penalty": 9.0,
        "no_repeat_ngram_size": 1,
        "suppress_tokens": [first_id],
        "bad_words_ids": [[first_id]],
    }
    update_json(directory / "generation_config.json", **{key: values[key]})
    expected = tokenizer.decode(generate_reference(), skip_special_tokens=True)
    assert expected != tokenizer.decode(default_ids, skip_special_tokens=True)
    assert (
        generation.generate_text(str(directory), EXAMPLES[-1]["article"], generation.SamplingConfig(30, 0)) == expected
    )


@pytest.mark.parametrize("has_record", [True, False])
def test_adapter_is_rejected_after_its_base_changes(get_base_model, tmp_path, has_record):
    base_directory = shutil.copytree(get_base_model("llama"), tmp_path / "base")
    run_directory = tmp_path / "run"
    data = write_summarization_data(tmp_path)
    run_finetuning(
        load_finetune_recipe(
            build_small_arguments("lora-summarization", base_directory, data, run_directory, "train.steps=1")
        )
    )
    if has_record:
        adapter_directory = shutil.copytree(run_directory / "adapter", tmp_path / "copy")
    else:  # As release 0.1.0 stored it.
        adapter_directory = run_directory / "adapter"
        (adapter_directory / "base_model.json").unlink()
    assert len(evaluate_examples(adapter_directory, tmp_path / "before")) == len(EXAMPLES)
    model = AutoModelForCausalLM.from_pretrained(base_directory)
    model.lm_head.weight.data += 0.01
    model.save_pretrained(base_directory)
    with pytest.raises(UserError, match="was trained on other weights"):
        evaluate_examples(adapter_directory, tmp_path / "after")


def test_run_started_without_expert_adapters_resumes_without_them(corpus, tmp_path):
    base_directory = save_base_model(tmp_path / "base", "mixtral", corpus / "tokenizer")
    run_directory = tmp_path / "run"
    arguments = build_small_arguments(
        "lora-summarization", base_directory, write_summarization_data(tmp_path), run_directory, "lora.targets=all"
    )
    with pytest.MonkeyPatch.context() as monkeypatch:  # As release 0.1.0 trained.
        monkeypatch.setattr("norglm.finetune.lora._find_expert_parameters", lambda blocks: [])
        run_finetuning(load_finetune_recipe([*arguments, "train.steps=1"]))
    assert run_finetuning(load_finetune_recipe([*arguments, "train.steps=2"])).steps == 2
    assert not any("experts" in name for name in load_trained_weights(run_directory))
