"""Every configuration matches a plain peft loop, and unmodified transformers and peft load its exports."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from norglm.models import attention, packing
from tests.finetune import support
from tests.finetune.support import (
    check_against_reference_loop,
    check_exported_models,
    compute_reference_loss,
    read_result,
    run_arguments,
)

ZERO_3_OVERRIDES = "zero.stage=3 train.micro_batch=3 activation_checkpointing=true"


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *((model_type, "") for model_type in ("gpt2", "qwen3", "mistral", "gemma2")),
        *((model_type, ZERO_3_OVERRIDES) for model_type in ("gpt2", "llama", "qwen3", "gptj", "gemma2")),
    ],
)
def test_each_architecture_matches_the_reference(build_summarization_arguments, model_type, overrides):
    recipe = run_arguments(build_summarization_arguments(*overrides.split(), model_type=model_type))
    check_against_reference_loop(recipe)


@pytest.mark.parametrize(
    "overrides",
    [
        "train.micro_batch=1",
        "train.micro_batch=3 zero.stage=1",
        "train.micro_batch=3 zero.offload=true",
        "train.micro_batch=3 precision=bf16",
        "zero.stage=3 precision=bf16",
        "method=full train.micro_batch=3",
        "method=full zero.stage=3",
    ],
)
def test_each_memory_configuration_matches_the_reference(build_summarization_arguments, overrides):
    recipe = run_arguments(build_summarization_arguments(*overrides.split()))
    check_against_reference_loop(recipe)


@pytest.mark.slow
def test_compiled_blocks_match_the_reference(build_summarization_arguments):
    recipe = run_arguments(build_summarization_arguments("compile=true", "train.micro_batch=4", model_type="llama"))
    check_against_reference_loop(recipe)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_packed_examples_do_not_attend_to_each_other(get_base_model, model_type):
    directory = get_base_model(model_type)
    model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation=attention.IMPLEMENTATION_NAME)
    hf_model = AutoModelForCausalLM.from_pretrained(directory)
    sequences = [
        torch.randint(4, 400, (length,), generator=torch.manual_seed(length)).int().numpy() for length in (70, 1, 9)
    ]
    expected = torch.cat([hf_model(torch.from_numpy(sequence).long()[None]).logits[0] for sequence in sequences])
    logits = model(**packing.pack_sequences(sequences, model.device)).logits[0]
    torch.testing.assert_close(logits, expected)
    (logits.square().mean() + expected.square().mean()).backward()
    torch.testing.assert_close(
        [parameter.grad for parameter in model.parameters()], [parameter.grad for parameter in hf_model.parameters()]
    )
    sequences[0][:] = 7
    assert model(**packing.pack_sequences(sequences, model.device)).logits[0, 70:].equal(logits[70:])


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "gpt2", "llama", "gptj"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_classifiers_head_is_saved(build_classification_arguments, model_type, method):
    """The BERT has no pooler, which must then be trained and saved too."""
    recipe = run_arguments(
        build_classification_arguments(f"method={method}", "train.micro_batch=3", model_type=model_type)
    )
    result = read_result(recipe.out)
    assert result["val_loss_before"] == pytest.approx(torch.tensor(2.0).log())
    assert result["val_loss"] != pytest.approx(result["val_loss_before"], rel=1e-3)
    check_exported_models(recipe)


@pytest.mark.parametrize("model_type", ["gptj", "gpt2"])
def test_a_classifier_pools_the_same_token_as_transformers(build_classification_arguments, tmp_path, model_type):
    """The model's padding id is not the tokenizer's, and ends each prompt."""
    base_directory = support.save_model(tmp_path / "base", model_type)
    AutoTokenizer.from_pretrained(base_directory, pad_token="<pad>").save_pretrained(base_directory)
    AutoConfig.from_pretrained(base_directory, pad_token_id=0).save_pretrained(base_directory)
    recipe = run_arguments(
        build_classification_arguments(f"model={base_directory}", "task.prompt={evidence} {claim}</s>")
    )
    check_exported_models(recipe)


def test_only_the_last_layer_of_a_head_is_replaced(build_classification_arguments, tmp_path, run_cli):
    base_directory = support.save_model(tmp_path / "base", "modernbert")
    recipe = run_arguments(build_classification_arguments(f"model={base_directory}", "method=lora"))
    check_exported_models(recipe)
    base_weights = load_file(base_directory / "model.safetensors")
    exported_weights = load_file(tmp_path / "run/model/model.safetensors")
    assert base_weights["head.dense.weight"].equal(exported_weights["head.dense.weight"])
    assert all(".attn." in name or "classifier" in name for name in support.load_trained_weights(recipe.out))
    overrides = [f"model={recipe.out}", "task.labels=[supports, refutes, not enough info]", "zero.stage=3"]
    arguments = build_classification_arguments(*overrides, run_name="next")
    assert "cannot replace the head" in run_cli("finetune", *arguments, expected_status=2).err


def test_a_head_too_large_to_stay_gathered_is_trained_under_zero_3(build_summarization_arguments, tmp_path):
    base_directory = support.save_model(tmp_path / "base", "gptj", hidden_size=224, n_inner=32, num_hidden_layers=1)
    recipe = run_arguments(
        build_summarization_arguments(f"model={base_directory}", "method=full", "zero.stage=3", "optimizer.lr=1e-3")
    )
    check_against_reference_loop(recipe)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bert"])
def test_qlora_merges_into_the_quantized_weights(tmp_path, model_type):
    base_directory = support.save_model(tmp_path / "base", model_type, hidden_size=64)
    is_classifier = model_type == "bert"
    recipe_name = "entailment" if is_classifier else "lora-summarization"
    data = support.write_entailment_data(tmp_path) if is_classifier else support.write_summarization_data(tmp_path)
    recipe = run_arguments(
        support.build_small_arguments(recipe_name, base_directory, data, tmp_path / "run", "method=qlora")
    )
    check_exported_models(recipe, 1e-4)
    assert "quantization_config" not in (tmp_path / "run/model/config.json").read_text()
    if is_classifier:
        return

    result = read_result(recipe.out)
    examples = support.build_cpu_job(recipe).dataset.validation
    unquantized_loss = compute_reference_loss(AutoModelForCausalLM.from_pretrained(base_directory), examples).item()
    assert unquantized_loss != pytest.approx(result["val_loss_before"], rel=1e-4)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(base_directory, quantization_config=config, device_map="cpu")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # A CPU with this extension would otherwise compute in bf16.
    peft_model = PeftModel.from_pretrained(model, tmp_path / "run/adapter").eval()
    assert compute_reference_loss(peft_model, examples).item() == pytest.approx(result["val_loss"], rel=1e-4)


def test_the_merged_model_has_the_base_precision_and_the_adapter_is_fp32(build_summarization_arguments, tmp_path):
    def read_dtypes(file_name):
        return {tensor.dtype for tensor in load_file(tmp_path / "run" / file_name).values()}

    base_directory = support.save_model(tmp_path / "base", "llama", torch.bfloat16)
    arguments = build_summarization_arguments(f"model={base_directory}")
    run_arguments(arguments)
    assert read_dtypes("model/model.safetensors") == {torch.bfloat16}
    assert read_dtypes("adapter/adapter_model.safetensors") == {torch.float32}

    recipe = run_arguments([*arguments, "export_precision=fp32"])
    merged_model = next(support.load_exported_models(recipe))
    loss = compute_reference_loss(merged_model, support.build_cpu_job(recipe).dataset.validation).item()
    assert loss == pytest.approx(read_result(recipe.out)["val_loss"], rel=1e-5)
