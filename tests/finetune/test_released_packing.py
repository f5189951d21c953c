"""A run that release 0.1.0 started keeps its batch layout if that determines the dropout masks."""

import pytest

from norglm.config import input_version
from tests.finetune.support import build_cpu_job, build_small_arguments, load_finetune_recipe, write_summarization_data


@pytest.mark.parametrize(
    ("model_type", "version", "dropout", "expected"),
    [
        ("gemma2", 1, 0.05, False),
        ("mistral", 1, 0.05, False),  # Its window is shorter than the examples.
        ("llama", 1, 0.05, True),
        ("gemma2", 1, 0, True),
        ("gemma2", 2, 0.05, True),
    ],
)
def test_packing_follows_the_version_of_the_run(get_base_model, tmp_path, model_type, version, dropout, expected):
    data = write_summarization_data(tmp_path)
    arguments = build_small_arguments("lora-summarization", get_base_model(model_type), data, tmp_path / "run")
    with input_version.use_version(version):
        job = build_cpu_job(load_finetune_recipe([*arguments, f"lora.dropout={dropout}"]))
        model, _ = job.load_model()
        assert job.uses_packing == (model.config._attn_implementation == "norglm_causal") == expected
