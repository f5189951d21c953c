import functools
import gc
import glob
import os
import shutil
import tempfile

import pytest
from hypothesis import configuration, settings

from tests import support
from tests.support import write_news_items

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
configuration.set_hypothesis_home_dir(tempfile.gettempdir() + "/norglm-hypothesis")

os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Each xdist worker already occupies a core.


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, and do not skip, where there is no GPU")


def pytest_collection_modifyitems(items):
    # The longest tests start first, so that no worker is left with them at the end.
    items.sort(key=lambda item: item.path.name != "test_documented_commands.py")


def pytest_runtest_setup(item):
    # An earlier test's stage may have set it, and transformers' Trainer would then wait for other processes.
    os.environ.pop("LOCAL_RANK", None)
    # The stages collect garbage between steps. Without this, each collection scans every imported library.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("needs a GPU")


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture(scope="session")
def reviews():
    if not glob.glob(support.REVIEWS_GLOB):  # noqa: PTH207
        pytest.skip(f"no test data in {support.TEST_DATA}; set NORGLM_TEST_DATA")
    return support.REVIEWS_GLOB


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A prepared corpus of synthetic news. Tests must not modify it."""
    from norglm import api

    directory = tmp_path_factory.mktemp("corpus")
    write_news_items(directory / "news.jsonl", range(120))
    paths = [f"input={directory}/news.jsonl", f"out={directory}/data"]
    api.prepare("corpus", *paths, "tokenizer.vocab_size=401", "validation_share=0.1")
    return directory / "data"


@pytest.fixture(scope="session")
def two_source_corpus(tmp_path_factory):
    """A prepared corpus with the sources `news` and `web`. Tests must not modify it."""
    from norglm import api
    from tests.corpus.support import make_articles, write_jsonl

    directory = tmp_path_factory.mktemp("two-sources")
    write_jsonl(directory / "news.jsonl", make_articles(0, 30))
    write_jsonl(directory / "web.jsonl", make_articles(30, 100))
    paths = [f"input=[{directory}/news.jsonl, {directory}/web.jsonl]", f"out={directory}/data"]
    api.prepare("corpus", *paths, "tokenizer.vocab_size=300", "validation_share=0.2", "workers=1")
    return directory / "data"


@pytest.fixture(scope="session")
def get_base_model(tmp_path_factory):
    """A function that returns the directory of a tiny model of a type. Tests must not modify it."""
    from tests.finetune.support import save_model

    return functools.cache(lambda model_type: save_model(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def get_finetuned_model(get_base_model, tmp_path_factory):
    """As `get_base_model`, but fine-tuned to generate a short summary and then the EOS token."""
    from tests.rlhf.support import finetune_model

    @functools.cache
    def get_model(model_type):
        return finetune_model(get_base_model(model_type), tmp_path_factory.mktemp(f"finetuned-{model_type}"))

    return get_model


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def run_cli(capsys):
    """A function that runs a subcommand in this process, checks its exit status and returns the captured output."""
    from norglm.cli import main

    def run(*arguments, expected_status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert exit_info.value.code == expected_status, output.err
        return output

    return run


@pytest.fixture(scope="session")
def slurm_environment():
    """The environment variables with which Slurm's commands reach a single-node test cluster."""
    from tests import slurm_cluster

    if reason := slurm_cluster.get_skip_reason():
        pytest.skip(reason)
    with slurm_cluster.start_cluster() as environment:
        yield environment


@pytest.fixture(scope="session")
def harness_inputs(tmp_path_factory):
    """A directory with synthetic task definitions in `tasks/`, and their dataset in `data/`."""
    import datasets

    from tests.harness.support import write_definitions, write_news_dataset

    directory = tmp_path_factory.mktemp("harness")
    write_definitions(directory / "tasks")
    write_news_dataset(directory / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", directory / "cache")
        patch.setenv("HF_DATASETS_CACHE", str(directory / "cache"))
        yield directory
