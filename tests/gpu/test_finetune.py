"""The fine-tuning paths that need a GPU: flash attention, bf16 and compiled blocks."""

import pytest
import torch

from tests.finetune import support

pytestmark = pytest.mark.gpu


def finetune_on_summaries(base_directory, directory, *overrides):
    data = support.write_summarization_data(directory)
    arguments = support.build_small_arguments("lora-summarization", base_directory, data, directory / "run", *overrides)
    return support.run_arguments(arguments)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt2", "train.micro_batch=3"),
        ("llama", "precision=bf16 compile=true"),
        ("llama", "precision=bf16 zero.stage=3 activation_checkpointing=true"),
        ("gptj", "precision=bf16"),
    ],
)
def test_fine_tuning_matches_the_reference(tmp_path, model_type, overrides):
    torch._dynamo.reset()
    base_directory = support.save_model(tmp_path / "base", model_type)
    support.check_against_reference_loop(finetune_on_summaries(base_directory, tmp_path, *overrides.split()))


def test_qlora_merges_into_the_quantized_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    base_directory = support.save_model(tmp_path / "base", "llama", hidden_size=64)
    support.check_exported_models(finetune_on_summaries(base_directory, tmp_path, "method=qlora"), 1e-3)
