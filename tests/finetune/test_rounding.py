"""A small LoRA update survives the merge into 16-bit weights."""

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from norglm import api
from norglm.models.rounding import round_stochastically
from tests.support import write_news_items

WEIGHT_NAME = "model.layers.0.self_attn.v_proj.weight"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_unbiased_and_keeps_representable_values(dtype):
    values = torch.tensor([1.5, -1.5, 0, torch.inf]).repeat(100_000, 1)
    assert torch.equal(round_stochastically(values, dtype, "a"), values.to(dtype))

    gpu_nan = torch.full((100,), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    assert round_stochastically(gpu_nan, dtype, "a").isnan().all()

    spacing = torch.finfo(dtype).eps
    shifted = values[:, :2] + 0.1 * spacing
    steps = (round_stochastically(shifted, dtype, "a").float() - values[:, :2]) / spacing
    assert steps.unique().tolist() == [0, 1]
    assert steps.mean(0).tolist() == pytest.approx([0.1, 0.1], abs=0.005)


def test_each_export_keeps_an_update_that_rounding_to_nearest_discards(corpus, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(corpus / "tokenizer")
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    data = tmp_path / "news.jsonl"
    write_news_items(data, range(12))
    run = tmp_path / "run"
    overrides = [
        "train.steps=2",
        "train.batch_size=2",
        "optimizer.lr=1e-5",
        "precision=fp32",
        "task.columns.article=text",
    ]
    api.finetune("lora-summarization", *overrides, model=tmp_path / "base", data=data, out=run)

    base_weight = load_file(tmp_path / "base/model.safetensors")[WEIGHT_NAME].float()
    adapter = load_file(run / "adapter/adapter_model.safetensors")
    factor_a, factor_b = (
        adapter[f"base_model.model.{WEIGHT_NAME}".replace("weight", f"lora_{name}.weight")] for name in "AB"
    )
    update = 2 * factor_b @ factor_a

    def compute_retained_ratio(weight):
        return float(((weight.float() - base_weight) * update).sum() / update.square().sum())

    assert compute_retained_ratio((base_weight + update).bfloat16()) < 0.3
    merged_weight = load_file(run / "model/model.safetensors")[WEIGHT_NAME]
    assert merged_weight.dtype == torch.bfloat16
    assert compute_retained_ratio(merged_weight) == pytest.approx(1, abs=0.1)

    checkpoint_export = api.export(run, tmp_path / "export", steps=[2])
    assert torch.equal(load_file(checkpoint_export / "model.safetensors")[WEIGHT_NAME], merged_weight)
    tensors = gguf.GGUFReader(api.export(run / "adapter", tmp_path / "adapter.gguf")).tensors
    (tensor,) = (tensor for tensor in tensors if tensor.name == "blk.0.attn_v.weight")
    gguf_weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    assert compute_retained_ratio(gguf_weight) == pytest.approx(1, abs=0.1)
