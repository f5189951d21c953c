import io
import json
import random
import shutil
import tarfile
from http.server import BaseHTTPRequestHandler

import pytest

from norglm.errors import UserError
from norglm.harness import definitions
from norglm.harness.catalog import TaskCatalog
from norglm.harness.config import TaskSelectionConfig
from norglm.harness.generation_options import parse_generation_options
from norglm.harness.task import LoadedTask, PromptOptions
from tests.harness.support import NEWS_TEMPLATE, NOREVAL_DIRECTORY
from tests.harness.test_parity import needs_noreval
from tests.support import serve_http


def select_names(tasks_directory, **settings):
    catalog = TaskCatalog(TaskSelectionConfig(tasks_path=str(tasks_directory), **settings))
    return [variant.name for variant in catalog.select_variants()]


def test_names_select_tasks_datasets_formulations_and_categories(harness_inputs):
    directory = harness_inputs / "tasks"
    assert len(select_names(directory)) == 10
    assert select_names(directory, only="sentiment_nob_cf") == ["sentiment_nob_cf_p0", "sentiment_nob_cf_p1"]
    assert select_names(directory, only="sentiment", exclude="sentiment_nob_cf") == ["sentiment_nob_mcf_p0"]
    assert select_names(directory, only="knowledge", exclude="completion_nno") == ["pairs_sme_long", "pairs_sme_short"]
    with pytest.raises(UserError, match="exclude removes every"):
        select_names(directory, only="greedy", exclude="greedy")


def test_an_invalid_definition_is_not_skipped(harness_inputs, tmp_path):
    shutil.copytree(harness_inputs / "tasks", tmp_path / "tasks")
    (tmp_path / "tasks/sentiment_nob_cf_p1.yaml").write_text("task: sentiment_nob_cf_p1\ninclude: _missing_yaml\n")
    with pytest.raises(UserError, match=r"sentiment_nob_cf_p1\.yaml is not a valid task definition"):
        select_names(tmp_path)


def test_a_definition_that_shuffles_gives_the_same_prompts_in_every_process(harness_inputs, tmp_path):
    (tmp_path / "prompts.py").write_text(
        "import random, numpy\ndef format_prompt(doc):\n    return f'{random.random()} {numpy.random.rand()}'\n"
    )
    (tmp_path / "shuffled.yaml").write_text(
        f"task: shuffled\n{NEWS_TEMPLATE}doc_to_text: !function prompts.format_prompt\ndoc_to_target: word\n"
    )
    selection = TaskSelectionConfig(tasks_path=str(tmp_path), data_path=str(harness_inputs / "data"))
    (variant,) = TaskCatalog(selection).select_variants()
    random_state = random.getstate()
    first_prompts, second_prompts = (
        [example[0].args[0] for example in LoadedTask(variant).build_examples(PromptOptions())] for _ in range(2)
    )
    assert first_prompts == second_prompts
    assert len(set(first_prompts)) == 10
    assert random.getstate() == random_state


def test_an_unsupported_generation_setting_is_rejected():
    options = parse_generation_options({"until": "\n", "temperature": 0.7, "num_beams": 1}, "task")
    assert (options.stop_strings, options.temperature, options.top_k) == (("\n",), 0.7, 50)
    with pytest.raises(UserError, match="task: generation_kwargs has num_beams=4"):
        parse_generation_options({"num_beams": 4}, "task")


@pytest.mark.full
def test_the_harness_tasks_are_found_but_not_its_outdated_noreval(harness_inputs):
    selection = TaskSelectionConfig(tasks_path=str(harness_inputs / "tasks"), only=["hellaswag", "ai2_arc"])
    catalog = TaskCatalog(selection)
    assert [variant.name for variant in catalog.select_variants()] == ["arc_challenge", "arc_easy", "hellaswag"]
    for name in ("norquad", "norquad_p0", "sentiment_nbo"):
        with pytest.raises(UserError, match=f"only: {name} is not a task. Try .*sentiment_nob"):
            catalog._resolve_name(name, "only")


@needs_noreval
def test_the_pinned_release_has_its_checksum_and_its_published_metadata():
    catalog = TaskCatalog(TaskSelectionConfig(tasks_path=str(NOREVAL_DIRECTORY)))
    assert catalog.definitions.release == "v1.3"
    actual = {}
    for variant in catalog.select_variants():
        fields = variant.task.model_dump(exclude={"name", "languages", "is_partitioned", "weight_by_size"})
        fields |= {"language": list(variant.task.languages), "version": 1.3, "variants": []}
        actual.setdefault(variant.task.name, fields)["variants"].append(variant.name)
    assert actual == json.loads((NOREVAL_DIRECTORY / "noreval_metadata.json").read_text())


def build_archive(contents):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(f"noreval-commit/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_the_release_is_downloaded_verified_and_cached(tmp_path, monkeypatch):
    contents = {"quiz/quiz.yaml": b"task: quiz\n", "metrics.py": b"SCALE = 100\n"}
    repository = {f"tasks/{name}": content for name, content in contents.items()} | {"README.md": b"NorEval"}
    responses = []

    class ArchiveHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = responses.pop()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(definitions, "RELEASE_CHECKSUM", definitions.compute_checksum(contents))
    directory = tmp_path / "norglm/noreval/v1.3"
    with serve_http(ArchiveHandler) as server:
        monkeypatch.setattr(definitions, "RELEASE_URL", f"http://127.0.0.1:{server.server_port}/noreval.tar.gz")
        for response, message in [
            ((404, b""), "download of .* failed"),
            ((200, b"<html>"), "not a valid archive"),
            ((200, build_archive(repository)[:-60]), "not a valid archive"),
            ((200, build_archive(repository | {"tasks/metrics.py": b"SCALE = 1\n"})), "have the checksum"),
            ((200, build_archive(repository | {"tasks/extra.py": b""})), "have the checksum"),
        ]:
            responses.append(response)
            with pytest.raises(UserError, match=message):
                definitions.resolve_definitions(None)
            assert not directory.exists()

        responses += [(200, build_archive(repository))] * 2
        assert definitions.resolve_definitions(None) == definitions.resolve_definitions(str(directory))
        assert definitions.resolve_definitions(None).release == "v1.3"
        assert len(responses) == 1
        (directory / "extra.py").touch()
        assert definitions.resolve_definitions(str(directory)).release is None
        assert definitions.resolve_definitions(None).release == "v1.3"
        assert not responses
