import pytest

from tests.dpo import support
from tests.finetune.support import write_rows


@pytest.fixture(scope="session")
def chat_model(get_base_model, tmp_path_factory):
    return support.copy_with_chat_template(get_base_model("qwen3"), tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture
def build_overrides(chat_model, tmp_path):
    """A function that returns the overrides of a small run in `tmp_path / run_name`."""

    def build_run_overrides(*overrides, rows=support.TEXT_ROWS, model=chat_model, run_name="run"):
        data = write_rows(tmp_path / f"{run_name}.jsonl", rows)
        return [*support.SMALL_OVERRIDES, f"model={model}", f"data={data}", f"out={tmp_path / run_name}", *overrides]

    return build_run_overrides
