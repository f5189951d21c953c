"""Each task in Chromium, with three scripted logins at once, through to the commands that read the exports."""

import json
import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler

import psutil
import pytest
from playwright.sync_api import expect

from tests import support
from tests.annotate.support import (
    COORDINATOR,
    MARKUP,
    NAMES,
    read_articles,
    read_export,
    start_server,
    write_project,
)
from tests.evaluate.support import make_chat_response, serve_endpoint

API_KEY = "sk-test-3f9a"
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def open_pages(browser, server, names=NAMES):
    """Yield a page for each login. On exit, check that no script failed and no request went to another origin."""
    problems = []
    origin = server.links[COORDINATOR].partition("/login/")[0]
    with ExitStack() as stack:
        pages = []
        for name in names:
            page = stack.enter_context(browser.new_context(viewport={"width": 820, "height": 1100})).new_page()
            page.set_default_timeout(TIMEOUT_MS)
            page.on("pageerror", lambda error: problems.append(error))
            page.on("dialog", lambda dialog: problems.append(dialog.message))
            page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
            page.goto(server.links[name])
            pages.append(page)
        yield pages
    assert problems == []


def wait_for_editor(page):
    page.wait_for_selector("#editor[data-ready]")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("img").count() == 0


def open_item(page, item_id):
    page.goto(f"{page.evaluate('location.origin + document.body.dataset.rootPath')}/items/{item_id}")
    wait_for_editor(page)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def submit_form(page, key="Control+Enter"):
    with page.expect_event("load"):  # A conflict changes the fragment first, which also counts as a navigation.
        page.keyboard.press(key)


def write_dialogue(page, turns, summary, covers_summary):
    """Fill an empty form by keyboard alone."""
    wait_for_editor(page)
    for index, (question, answer) in enumerate(turns):
        if index:
            page.keyboard.press("Alt+Enter")
        page.keyboard.insert_text(question)
        page.keyboard.press("Enter")
        page.keyboard.insert_text(answer)
    press_keys(page, "Tab", "Tab", "Tab")
    page.keyboard.insert_text(summary)
    press_keys(page, "Tab", "Space" if covers_summary else "ArrowRight")


def stop_server(server, signal_number=signal.SIGINT):
    server.process.send_signal(signal_number)
    assert server.process.wait(timeout=60) == 0


@contextmanager
def record_requests():
    """Yield the origin of a server on another port of the same host, and the headers of the requests that it gets."""
    request_headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_headers.append(self.headers)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with support.serve_http(Handler) as server:
        yield f"http://127.0.0.1:{server.server_port}", request_headers


def test_another_port_gets_no_credentials_and_addresses_can_be_shared(browser, tmp_path):
    project_path = write_project(tmp_path, "rating", [{"source": text, "translation": text} for text in "ab"])
    with (
        start_server(project_path) as server,
        open_pages(browser, server, NAMES[1:2]) as (colleague,),
        record_requests() as (other_origin, request_headers),
        browser.new_context() as context,
    ):
        origin, _, token = server.links[NAMES[0]].partition("/login/")
        (colleague_cookie,) = colleague.context.cookies()
        # The control shows that cookies do reach the other port. The second is a login cookie for the whole host.
        cookies = {"control": "1", colleague_cookie["name"]: token}
        context.add_cookies([{"name": name, "value": value, "url": origin} for name, value in cookies.items()])
        page = context.new_page()
        page.goto(server.links[NAMES[0]])
        wait_for_editor(page)
        root_path = page.evaluate("document.body.dataset.rootPath")
        with page.expect_navigation():  # Unlike `goto`, a script's navigation may send a Referer.
            page.evaluate("url => location.assign(url)", other_origin)
        for path in ("/items/1", "/login/", colleague_cookie["path"]):
            page.goto(other_origin + path)
        assert {
            (headers["Cookie"], headers["Referer"])
            for headers in request_headers
            if headers["Sec-Fetch-Dest"] == "document"
        } == {("control=1", None)}

        open_item(colleague, 2)
        for address in (colleague.url, f"{origin}/items/2"):
            page.goto(address, wait_until="commit")
            page.wait_for_url(f"{origin}{root_path}/items/2")
            expect(page.locator(".account")).to_contain_text(NAMES[0])
        wait_for_editor(page)
        page.get_by_role("button", name="Log out").click()
        expect(page.locator(".notice")).to_contain_text("Open your personal link")
        assert [cookie["name"] for cookie in context.cookies()] == ["control"]


@pytest.mark.slow
def test_dialogues_are_written_reviewed_and_evaluated(browser, tmp_path, run_cli, get_base_model):
    project_path = write_project(tmp_path, "qa_summary", read_articles(2))
    with start_server(project_path) as server, open_pages(browser, server) as pages:
        first, second, third = pages
        assert [page.url[-8:] for page in (first, second)] == ["/items/1", "/items/2"]
        write_dialogue(first, [("Hvem?", "Kari"), ("Hvor?", MARKUP)], "Første utkast.", True)
        write_dialogue(second, [("Når?", "I går")], "Det skjedde i går.", False)
        # The third login has item 1 open too, since no other is left.
        write_dialogue(third, [("Hvorfor?", "Uvisst")], "Samtidig utkast.", True)
        for page in pages:
            submit_form(page)

        expect(third.locator("#conflict")).to_contain_text("Script Å submitted another version")
        wait_for_editor(third)
        expect(third.get_by_label("Summary", exact=True)).to_have_value("Samtidig utkast.")
        for button in third.locator("[data-action=copy-turn]").all():
            button.click()
        third.get_by_role("button", name="Use this summary").click()
        expect(third.get_by_label("Summary", exact=True)).to_have_value("Første utkast.")
        third.get_by_role("button", name="Remove").first.click()
        third.get_by_role("button", name="Undo").click()
        with third.expect_navigation():
            third.get_by_role("button", name="Submit my version").click()

        open_item(first, 1)
        expect(first.locator("#changes ins").first).to_contain_text("Hvorfor?")
        open_item(second, 1)
        second.get_by_label("Summary", exact=True).fill("Endelig sammendrag.")
        expect(second.locator("#submit")).to_have_text("Submit correction")
        submit_form(second)
        submit_form(first)  # This approves a revision that is no longer the latest.
        expect(first.locator("#changed")).to_be_visible()
        for page, item_id in ((first, 1), (third, 1), (first, 2), (third, 2)):
            open_item(page, item_id)
            expect(page.locator("#submit")).to_have_text("Approve")
            submit_form(page)
        expect(third.locator(".notice")).to_contain_text("Nothing is waiting")
        stop_server(server)

    (record,) = read_export(project_path, "contain")
    assert record["summary"] == "Endelig sammendrag."
    assert record["question_answer"] == [["Hvorfor?", "Uvisst"], ["Hvem?", "Kari"], ["Hvor?", MARKUP]]
    settings = ["multi_qa.answer_tokens=4", "mauve.featurizer=null", "precision=fp32", "only=[contain, not_contain]"]
    for name in ("contain", "not_contain"):
        settings += [f"tasks.{name}.data={tmp_path}/out/{name}.jsonl", f"tasks.{name}.new_tokens=4"]
    run_cli("evaluate", "nlebench", f"model={get_base_model('gpt2')}", f"out={tmp_path}/scores", *settings)
    tasks = json.loads((tmp_path / "scores/result.json").read_text())["tasks"]
    assert [tasks[name]["n"] for name in ("contain.summary", "contain.answer", "not_contain.cot_answer")] == [1, 3, 1]


@pytest.mark.slow
def test_a_draft_survives_a_reload_a_lost_connection_and_a_killed_server(browser, tmp_path):
    project_path = write_project(tmp_path, "qa_summary", read_articles(2))
    port = support.find_free_port()
    with start_server(project_path, port) as server, open_pages(browser, server, NAMES[:1]) as (page,):
        summary = page.get_by_label("Summary", exact=True)
        status = page.locator("#status")
        write_dialogue(page, [("Hvem?", "Kari")], "\nFør omlasting", True)
        page.reload()
        expect(summary).to_have_value("\nFør omlasting")

        page.context.set_offline(True)
        summary.fill("Uten nett")
        expect(status).to_contain_text("No connection")
        page.context.set_offline(False)
        expect(status).to_have_text("Draft saved")
        page.get_by_label("Answer").fill("Lagret før kill")
        expect(status).to_have_text("Draft saved")

        server.process.kill()
        server.process.wait()
        summary.fill("Skrevet uten server")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#problem")).to_contain_text("No connection")
        page.goto("about:blank")

        with start_server(project_path, port) as new_server, open_pages(browser, new_server, NAMES[:1]) as (device,):
            assert new_server.links == server.links
            expect(device.get_by_label("Answer")).to_have_value("Lagret før kill")
            expect(device.get_by_label("Summary", exact=True)).to_have_value("Uten nett")
            device.get_by_label("Summary", exact=True).fill("Fra en annen enhet")
            expect(device.locator("#status")).to_have_text("Draft saved")

            page.goto(server.links[NAMES[0]])
            expect(summary).to_have_value("Skrevet uten server")
            expect(status).to_have_text("Draft saved")
            device.reload()
            expect(device.get_by_label("Summary", exact=True)).to_have_value("Skrevet uten server")
            device.locator("#history summary").click()
            device.get_by_role("button", name="Restore").first.click()
            expect(device.get_by_label("Summary", exact=True)).to_have_value("Fra en annen enhet")


@pytest.mark.slow
def test_suggestions_are_stored_only_when_used_and_never_block(browser, tmp_path):
    may_respond = threading.Event()
    questions = iter(["Avvist spørsmål?", "Godtatt spørsmål?\nOg ett til?"])

    def build_response(prompt):
        if prompt.endswith("Sammendrag:"):
            may_respond.wait(120)
            return 401, {}, {"error": f"Invalid key {API_KEY}"}
        return make_chat_response(next(questions) if prompt.endswith("Spørsmål:") else "Foreslått svar")

    with ExitStack() as stack:
        url, requests = stack.enter_context(serve_endpoint(build_response))
        stack.callback(may_respond.set)
        suggestions = {"model": "mock", "endpoint": {"url": url}}
        project_path = write_project(tmp_path, "qa_summary", read_articles(1), suggestions=suggestions)
        server = stack.enter_context(start_server(project_path, env=os.environ | {"NORGLM_API_KEY": API_KEY}))
        page, overview = stack.enter_context(open_pages(browser, server, [NAMES[0], COORDINATOR]))
        wait_for_editor(page)
        page.locator("#summary").get_by_role("button", name="Suggest").click()
        page.get_by_label("Question", exact=True).focus()
        ready_suggestion = page.locator(".suggestion[data-state=ready]:visible p")
        for expected_text, keys in (("Avvist spørsmål?", ["Escape"]), ("Godtatt spørsmål?", ["Tab", "Enter"])):
            page.keyboard.press("Alt+g")
            expect(ready_suggestion).to_have_text(expected_text)
            press_keys(page, *keys)
        page.keyboard.press("Alt+g")
        expect(ready_suggestion).to_have_text("Foreslått svar")
        press_keys(page, "Tab", "Tab", "Enter", "!")
        page.get_by_label("Summary", exact=True).fill("Skrevet mens modellen venter.")
        expect(page.locator("#status")).to_have_text("Draft saved")

        with page.expect_response("**/suggestion") as response_info:
            may_respond.set()
        assert API_KEY not in response_info.value.text()
        expect(page.locator("#summary .suggestion")).to_contain_text("The model gave no suggestion")
        page.get_by_label("Yes").check()
        submit_form(page)
        overview.reload()
        rows = [row.split("\t") for row in overview.locator("tr").all_inner_texts()]
        assert ["Question", "0", "2", "1", "0", "50.00"] in rows
        assert ["Answer", "0", "1", "0", "1", "0.00"] in rows
        assert ["Summary", "1", "0", "0", "0", "–"] in rows

        workers = psutil.Process(server.process.pid).children()
        server.process.kill()
        support.wait_until(lambda: not any(map(is_running, workers)))
    assert {request["key"] for request in requests} == {f"Bearer {API_KEY}"}
    assert any("Avvist spørsmål?" in request["messages"][0]["content"] for request in requests)
    stored_bytes = b"".join(support.read_directory_files(tmp_path / "out").values())
    assert b"Godtatt" in stored_bytes
    assert b"Avvist" not in stored_bytes
    assert API_KEY.encode() not in stored_bytes


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_translations_are_rated_by_keyboard_and_scored(browser, tmp_path, run_cli):
    rows = [{"source": row["article"][:300], "translation": row["summary"] + MARKUP} for row in read_articles(2)]
    project_path = write_project(tmp_path, "rating", rows, language="nb")
    with start_server(project_path) as server, open_pages(browser, server) as pages:
        assert server.links[COORDINATOR].startswith("http://127.0.0.1:")
        wait_for_editor(pages[0])
        pages[0].keyboard.press("Enter")
        expect(pages[0].locator("#problem")).to_have_text("Gi poeng for både dekning og flyt.")
        with pages[1].expect_navigation():
            pages[1].get_by_role("button", name="English").click()
        expect(pages[1].locator("#instructions")).to_contain_text("Adequacy is how much")
        for keys_by_page in (["54", "54q", "53we"], ["21", "22", "21r"]):
            for page, keys in zip(pages, keys_by_page, strict=True):
                wait_for_editor(page)
                assert page.locator("input:checked").count() == 0
                press_keys(page, *keys)
            for page in pages:
                submit_form(page, "Enter")
        expect(pages[1].locator(".notice")).to_contain_text("no items left")
        pages[1].get_by_role("button", name="Log out").click()
        expect(pages[1].locator(".notice")).to_contain_text("Open your personal link")
        stop_server(server, signal.SIGTERM)

    assert not (tmp_path / "out/annotations.sqlite-wal").exists()
    assert read_export(project_path, "ratings")[2]["errors"] == ["missing_word", "word_order"]
    summary = json.loads(run_cli("score", "agreement", tmp_path / "out/ratings.jsonl", "--json").out)
    assert summary["adequacy"] == {"mean": 3.5, "kappa": 1, "items": 2, "ratings": 6}
    assert summary["fluency"] == {"mean": 2.5, "kappa": pytest.approx(1 / 13), "items": 2, "ratings": 6}


@pytest.mark.slow
def test_preferences_are_collected_and_trained_on(browser, tmp_path, run_cli, get_base_model, get_finetuned_model):
    from tests.finetune.support import write_rows
    from tests.rlhf import test_chat_run
    from tests.rlhf.support import build_small_overrides, run_default_chain

    rows = [
        {"article": row["article"][:150], "candidates": [f"Kort: {row['summary'][:20]}", "Vet ikke."]}
        for row in read_articles(6)
    ]
    project_path = write_project(tmp_path, "preference", rows, annotations_per_item=1)
    with start_server(project_path) as server, open_pages(browser, server, [*NAMES, COORDINATOR]) as pages:
        *annotator_pages, overview = pages
        for page in annotator_pages * 2:
            wait_for_editor(page)
            page.keyboard.press("1" if "Kort:" in page.locator(".completion").first.inner_text() else "2")
            submit_form(page, "Enter")
        with overview.expect_download() as download_info:
            overview.get_by_role("link", name="preferences.jsonl").click()
        export_path = tmp_path / "out/preferences.jsonl"
        assert download_info.value.path().read_bytes() == export_path.read_bytes()
    assert [record["rejected"] for record in read_export(project_path, "preferences")] == ["Vet ikke."] * 6

    model = get_finetuned_model("gpt2")
    settings = [f"reward.preferences={export_path}", "rl.steps=1"]
    run_default_chain(build_small_overrides(model, get_base_model("bert"), tmp_path, tmp_path / "rlhf", *settings))
    assert json.loads((tmp_path / "rlhf/result.json").read_text())["held_out_pairs"] == 1

    settings = ["train.steps=2", "train.batch_size=2", "validation.share=0.2", "lora.rank=4", "precision=fp32"]
    run_cli("dpo", f"model={model}", f"data={export_path}", f"out={tmp_path}/dpo", *settings)
    pair_counts = json.loads((tmp_path / "dpo/result.json").read_text())["examples"]
    assert pair_counts["train"] + pair_counts["held_out"] == 6

    test_chat_run.save_chat_model(tmp_path / "model")
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in test_chat_run.PROMPTS])
    settings = [f"reward.preferences={export_path}", "reward.steps=2", "rl.steps=1"]
    run_cli("rlhf", *test_chat_run.build_arguments(tmp_path, tmp_path / "chat", *settings))
    assert json.loads((tmp_path / "chat/result.json").read_text())["reward_model"]["held_out_pairs"] == 1
