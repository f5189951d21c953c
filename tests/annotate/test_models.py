"""Items from evaluation runs, and suggestions from a local model."""

import multiprocessing

import pytest

from norglm import api
from tests.annotate.support import open_application, read_articles, read_export, write_project
from tests.evaluate.support import make_chat_response, serve_endpoint
from tests.finetune.support import write_rows


def test_two_evaluation_runs_are_paired_by_their_inputs(tmp_path):
    rows = [{"article": f"Artikkel {index}.", "summary": "Kort."} for index in range(4)]
    for name, run_rows in (("before", rows), ("after", rows[:0:-1])):
        data_path = write_rows(tmp_path / f"{name}.jsonl", run_rows)
        with serve_endpoint(lambda prompt, name=name: make_chat_response(f"{name} {prompt.split()[2]}")) as (url, _):
            settings = [f"endpoint.url={url}", f"data={data_path}", f"out={tmp_path / name}", "mauve.featurizer=null"]
            api.evaluate("nlebench", "model=mock", "only=summarization", *settings)
    project_path = write_project(tmp_path, "preference", [], data=[f"{tmp_path}/before", f"{tmp_path}/after"])
    with open_application(project_path) as app:
        for item_id in (1, 2, 3):
            app.annotators[0].send_content(item_id, {"choice": "first"})
        assert app.annotators[0].get_next_item_id() is None
    records = read_export(project_path, "preferences")
    assert [record["article"] for record in records] == [row["article"] for row in rows[1:]]
    for record in records:
        for side in ("chosen", "rejected"):
            assert record[side] == f"{record[f'{side}_model']} {record['article'].split()[1]}"


@pytest.mark.slow
def test_a_local_model_suggests_and_its_crash_does_not_affect_the_server(tmp_path, get_finetuned_model):
    suggestions = {"model": str(get_finetuned_model("gpt2")), "new_tokens": 8, "summary": "{article}\n\nSammendrag:"}
    suggestions["endpoint"] = {"timeout_seconds": 600}
    with open_application(write_project(tmp_path, "qa_summary", read_articles(1), suggestions=suggestions)) as app:
        login = app.annotators[0]
        (worker,) = multiprocessing.active_children()
        worker.kill()
        assert login.send_request("/items/1/suggestion", {"kind": "summary"}).status_code == 502
        suggestion = login.send_request("/items/1/suggestion", {"kind": "summary"}).json()
        assert suggestion["text"]
        assert suggestion["model"] == "run/model"
