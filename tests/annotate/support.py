"""Projects, servers and scripted logins. Every annotation in these tests is synthetic."""

import csv
import html
import json
import re
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from norglm.annotate.config import ProjectConfig
from norglm.annotate.workspace import open_project
from norglm.config.loader import load_config
from norglm.io import files
from norglm.quickstart.sample import generate_news_item
from tests import support

NAMES = ["Script Å", "Script B", "Script C"]
COORDINATOR = "(coordinator)"
MARKUP = "</textarea><img src=x onerror=alert(1)><script>alert(2)</script>\"'{{ 7*7 }}"


class Server(NamedTuple):
    process: subprocess.Popen
    links: dict[str, str]


def read_articles(count):
    """Return NLEBench's articles and summaries if the test data has them, and else synthetic ones."""
    path = support.TEST_DATA / "nlebench" / "multi_qa_sum_contain.csv"
    if not path.exists():
        return [{"article": item["text"], "summary": item["summary"]} for item in map(generate_news_item, range(count))]
    with path.open(newline="", encoding="utf-8") as file:
        return [{key: row[key].strip() for key in ("article", "summary")} for row in csv.DictReader(file)][:count]


def build_dialogue(turns=(("Hvem?", "Kari"),), summary="Kari vant.", covers_summary=True):
    return {
        "turns": [{"question": {"text": question}, "answer": {"text": answer}} for question, answer in turns],
        "summary": {"text": summary},
        "covers_summary": covers_summary,
    }


def write_project(directory, task, rows, **settings):
    files.write_json_lines(directory / "data.jsonl", rows)
    defaults = {"task": task, "data": f"{directory}/data.jsonl", "out": f"{directory}/out", "annotators": NAMES}
    path = directory / "project.yaml"
    path.write_text(json.dumps(defaults | {"language": "en"} | settings))
    return path


def read_export(project_path, name):
    return files.read_json_lines(project_path.parent / "out" / f"{name}.jsonl")


@contextmanager
def start_server(project_path, port=0, annotators=NAMES, **options):
    """Run `norglm annotate` in a new process, and kill it on exit."""
    command = support.build_command("annotate", project_path, "--port", port)
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", cwd=support.ROOT, **options) as process:
        try:
            lines = [process.stdout.readline() for _ in (*annotators, COORDINATOR)]
            assert all(lines), "The server exited before it printed the links."
            yield Server(process, dict(line.strip().split("\t") for line in lines))
        finally:
            process.kill()


class Login:
    """Sends the requests that a page's script sends, to an application in this process."""

    def __init__(self, client, token):
        self._client = client
        self.token = token
        response = client.get(f"/login/{token}", follow_redirects=False)
        client.cookies.clear()
        self.root_path = response.headers["Location"].removesuffix("/")
        self.headers = {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}
        self.headers["X-CSRF-Token"] = re.search(r'data-csrf-token="(\w+)"', self.get_page("/items"))[1]

    def send_request(self, path, body=None, **options):
        method = "GET" if body is None else "POST"
        url = self.root_path + path
        return self._client.request(method, url, json=body, headers=self.headers, follow_redirects=False, **options)

    def get_page(self, path):
        response = self.send_request(path)
        assert response.status_code == 200, response.text
        return response.text

    def get_next_item_id(self, query=""):
        location = self.send_request(f"/{query}").headers.get("Location")
        return location and int(location.removeprefix(f"{self.root_path}/items/"))

    def get_editor_state(self, item_id):
        return json.loads(re.search(r"data-state='(.*?)'", self.get_page(f"/items/{item_id}"))[1])

    def get_table_rows(self):
        rows = re.findall(r"<tr>(<td>.*?)</tr>", self.get_page("/overview"))
        return [list(map(html.unescape, re.findall(r"<td>(.*?)</td>", row))) for row in rows]

    def send_content(self, item_id, content, action="submit", base_revision_id=None, version="", expected_status=200):
        if base_revision_id is None:
            base_revision_id = self.get_editor_state(item_id)["latestRevisionId"]
        body = {"content": content, "base_revision_id": base_revision_id, "draft_version": version}
        response = self.send_request(f"/items/{item_id}/{action}", body)
        assert response.status_code == expected_status, response.text
        return response.json()


class Application(NamedTuple):
    client: object
    annotators: list[Login]
    coordinator: Login


@contextmanager
def open_application(project_path, *overrides, reset_names=()):
    """Serve the project in this process. The exports are written on exit."""
    from fastapi.testclient import TestClient

    from norglm.annotate.app import create_app
    from norglm.annotate.suggestions import SuggestionService

    config = load_config(ProjectConfig, project_path, overrides)
    with ExitStack() as stack:
        project = stack.enter_context(open_project(config, reset_names))
        app = create_app(project, config.suggestions and SuggestionService(config.suggestions))
        client = stack.enter_context(TestClient(app))
        coordinator, *annotators = (Login(client, login.token) for login in project.logins)
        yield Application(client, annotators, coordinator)
