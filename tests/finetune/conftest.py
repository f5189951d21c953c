import pytest

from tests.finetune import support


@pytest.fixture
def build_summarization_arguments(get_base_model, tmp_path):
    """A function that returns the command-line arguments of a small generation run in `tmp_path / run_name`."""

    def build_arguments(*overrides, model_type="gpt2", run_name="run"):
        data = support.write_summarization_data(tmp_path)
        model = get_base_model(model_type)
        return support.build_small_arguments("lora-summarization", model, data, tmp_path / run_name, *overrides)

    return build_arguments


@pytest.fixture
def build_classification_arguments(get_base_model, tmp_path):
    """A function that returns the command-line arguments of a small classification run in `tmp_path / run_name`."""

    def build_arguments(*overrides, model_type="bert", run_name="run"):
        data = support.write_entailment_data(tmp_path)
        model = get_base_model(model_type)
        return support.build_small_arguments("entailment", model, data, tmp_path / run_name, *overrides)

    return build_arguments
