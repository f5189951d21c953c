import shutil

import pytest

from tests.rlhf.support import build_small_overrides, run_default_chain


@pytest.fixture
def build_overrides(get_base_model, get_finetuned_model, tmp_path):
    """A function that returns the overrides of a tiny run in `tmp_path / run_name`."""

    def build_run_overrides(*overrides, model_type="gpt2", run_name="run"):
        model = get_finetuned_model(model_type)
        return build_small_overrides(model, get_base_model("bert"), tmp_path, tmp_path / run_name, *overrides)

    return build_run_overrides


@pytest.fixture(scope="session")
def finished_run(get_base_model, get_finetuned_model, tmp_path_factory):
    """The directory and the overrides of a finished RLOO run of GPT-2. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("rlhf")
    model = get_finetuned_model("gpt2")
    # The parity tests fail if this dropout reaches the reward model or the policy.
    settings = ["lora.dropout=0.3", "reward.min_gap=0.02"]
    overrides = build_small_overrides(model, get_base_model("bert"), directory, directory / "run", *settings)
    run_default_chain(overrides)
    return directory / "run", overrides


@pytest.fixture
def finished_overrides(finished_run, tmp_path):
    """The overrides of a copy of `finished_run` in `tmp_path / "run"`."""
    run_directory, overrides = finished_run
    shutil.copytree(run_directory, tmp_path / "run", symlinks=True)
    return [*overrides, f"out={tmp_path / 'run'}"]


@pytest.fixture
def overrides_before_rl(finished_overrides, tmp_path):
    """As `finished_overrides`, but the `rl` step has yet to run."""
    shutil.rmtree(tmp_path / "run/rl")
    return finished_overrides
