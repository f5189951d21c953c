import re
from contextlib import redirect_stdout

import pytest

from norglm.annotate.app import router
from norglm.annotate.pages import STATIC_PREFIX
from norglm.annotate.security import MAX_REQUEST_BYTES
from norglm.annotate.server import print_links
from tests.annotate.support import MARKUP, open_application, write_project

RATING = {"adequacy": 4, "fluency": 2, "comment": "privat merknad"}
BODY = {"content": RATING, "base_revision_id": 0, "draft_version": ""}


@pytest.fixture
def project_path(tmp_path):
    return write_project(tmp_path, "rating", [{"source": f"hemmelig {MARKUP}", "translation": MARKUP, "system": "mt9"}])


@pytest.fixture
def app(project_path):
    with open_application(project_path) as application:
        yield application


def test_every_route_needs_a_login(app):
    assert len(router.routes) > 5
    root_path = app.coordinator.root_path
    for route in router.routes:
        for path_prefix, headers in [
            (root_path, {}),
            (root_path, {"Cookie": app.coordinator.headers["Cookie"][:-1]}),
            (root_path, app.annotators[0].headers),
            ("", app.coordinator.headers),
        ]:
            path = path_prefix + route.path.format(item_id=1, name="ratings")
            response = app.client.request(*route.methods, path, headers=headers, follow_redirects=False)
            assert response.status_code == 401
            assert not re.search(f"hemmelig|Script|{root_path}", f"{response.headers}{response.text}")
    for path in ("/login/", "/login/æ", "/docs", f"{STATIC_PREFIX}/%2e%2e/messages.yaml", "/static/missing"):
        assert app.client.get(path).status_code in (401, 404)


def test_a_link_sets_a_cookie_that_scripts_cannot_read_and_can_be_replaced(project_path):
    with open_application(project_path) as app:
        tokens = [login.token for login in app.annotators]
        response = app.client.get(f"/login/{tokens[0]}", follow_redirects=False)
        assert re.search(f"HttpOnly.*Path={app.annotators[0].root_path}/; SameSite=lax", response.headers["Set-Cookie"])
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        assert {path.stat().st_mode & 0o777 for path in project_path.parent.glob("out/*.sqlite*")} == {0o600}
    with open_application(project_path, reset_names=["Script B"]) as app:
        statuses = [app.client.get(f"/login/{token}", follow_redirects=False).status_code for token in tokens]
        assert statuses == [303, 401, 303]


def test_the_links_are_not_written_to_a_log_file(app, tmp_path):
    with (tmp_path / "server.log").open("w") as log_file, redirect_stdout(log_file):
        print_links(app.client.app.state.project, "http://127.0.0.1:8000")
    assert "/login/" not in (tmp_path / "server.log").read_text()
    assert app.coordinator.token in (tmp_path / "out/links.tsv").read_text()
    assert (tmp_path / "out/links.tsv").stat().st_mode & 0o777 == 0o600


def test_only_static_files_are_cached(app):
    page = app.annotators[0].send_request("/items/1")
    assert (page.headers["Cache-Control"], page.headers["Referrer-Policy"]) == ("no-store", "no-referrer")
    static_paths = re.findall(r'"(/static/.*?)"', page.text)
    assert ["immutable" in app.client.get(path).headers["Cache-Control"] for path in static_paths] == [True] * 4


def test_every_link_stays_under_the_root_path_of_the_login(app):
    app.annotators[0].send_content(1, RATING)
    for login in (app.annotators[0], app.coordinator):
        pages = "".join(map(login.get_page, ("/items/1", "/items", "/overview")))
        first_segments = set(re.findall(r'(?:href|src)="(/[^/"?]*)', pages))
        assert first_segments == {"/static", login.root_path}


def test_a_rater_cannot_see_scores_of_others_or_the_system(app):
    rater, other_rater, _ = app.annotators
    rater.send_content(1, RATING)
    for path in ("/items/1", "/items", "/overview"):
        assert not re.search(r"privat merknad|mt9|4\.00|checked|Adequacy:", other_rater.get_page(path))
    assert other_rater.send_request("/exports/ratings.jsonl").status_code == 403
    assert "privat merknad" in app.coordinator.get_page("/items/1")
    assert "4.00" in app.coordinator.get_page("/overview")
    assert app.coordinator.send_request("/exports/ratings.jsonl").json()["adequacy"] == 4
    app.coordinator.send_content(1, RATING, expected_status=403)


def test_cross_site_and_oversized_requests_are_rejected(app):
    login, other_login, _ = app.annotators
    item_path = f"{login.root_path}/items/1"
    rejected_headers = [
        {"Cookie": login.headers["Cookie"]},
        login.headers | {"X-CSRF-Token": other_login.headers["X-CSRF-Token"]},
        login.headers | {"Sec-Fetch-Site": "same-site"},
    ]
    for headers in rejected_headers:
        assert app.client.post(f"{item_path}/submit", json=BODY, headers=headers).status_code == 403
    cross_site_headers = app.coordinator.headers | {"Sec-Fetch-Site": "cross-site"}
    export_path = f"{app.coordinator.root_path}/exports/ratings.jsonl"
    assert app.client.get(export_path, headers=cross_site_headers).status_code == 403
    assert app.client.post(f"{item_path}/draft", content=iter([b"{}"]), headers=login.headers).status_code == 411
    login.send_content(1, {"comment": "x" * MAX_REQUEST_BYTES}, "draft", expected_status=413)
    assert login.get_editor_state(1) == {"itemId": 1, "latestRevisionId": 0, "baseRevisionId": 0, "draftVersion": ""}


def test_malformed_requests_are_rejected(app):
    login = app.annotators[0]
    for content in ({"adequacy": 6}, {"adequacy": "4"}, {"errors": ["other"]}, {"unknown": 1}, None):
        login.send_content(1, content, expected_status=400)
    login.send_content(1, RATING, base_revision_id=2**70, expected_status=400)
    for content in (b"\xff", b"[" * 100_000, b'{"content": {"comment": "\\ud800"}}'):
        response = app.client.post(f"{login.root_path}/items/1/draft", content=content, headers=login.headers)
        assert response.status_code == 400
    for path in ("/items/0", "/items/-1", f"/items/{2**70}", "/?skip=9", "/items/x", "/items?page=0", "/unknown"):
        assert login.send_request(path).status_code in (400, 404)


def test_markup_is_rendered_as_text(app):
    login = app.annotators[0]
    login.send_content(1, RATING | {"comment": MARKUP})
    for page in (login.get_page("/items/1"), login.get_page("/items"), app.coordinator.get_page("/items/1")):
        assert "&lt;img src=x" in page
        assert not re.search("<img|<script>", page)
