"""Response times of `norglm annotate`, with concurrent scripted logins on a large, half-annotated project."""

import html
import http.client
import json
import re
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

from norglm.annotate.config import ProjectConfig
from norglm.annotate.tasks import TASKS
from norglm.annotate.workspace import open_project
from norglm.config.loader import load_config
from norglm.quickstart.sample import generate_news_item
from tests.annotate.support import build_dialogue, start_server, write_project

_NEWS_ITEMS = [generate_news_item(index) for index in range(500)]
_ARTICLES = ["\n".join(item["text"] for item in _NEWS_ITEMS[index : index + 5]) for index in range(0, 500, 5)]
_DRAFTS_PER_ITEM = 3


def add_options(parser):
    parser.add_argument("--task", action="append", choices=list(TASKS), help="by default all")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--logins", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=40, help="the number of items that each login submits")


def build_row(task_name, index):
    item = _NEWS_ITEMS[index % len(_NEWS_ITEMS)]
    if task_name == "qa_summary":
        return {"article": f"{index}. {_ARTICLES[index % len(_ARTICLES)]}"}
    if task_name == "rating":
        return {"source": f"{index}. {item['text']}", "translation": item["text"], "system": f"system-{index % 2}"}
    return {"prompt": f"{index}. {item['text']}", "candidates": [item["summary"], item["text"]], "models": ["a", "b"]}


def build_content(task_name, index):
    if task_name == "qa_summary":
        item = _NEWS_ITEMS[index % len(_NEWS_ITEMS)]
        return build_dialogue([list(pair.values()) for pair in item["questions"] * 2], item["summary"])
    if task_name == "rating":
        return {"adequacy": 1 + index % 5, "fluency": 1 + index // 3 % 5, "errors": ["word_order"]}
    return {"choice": ("first", "second", "tie")[index // 2 % 3]}


def annotate_first_half(project_path, task_name):
    """Store three annotations of each item in the first half. For a dialogue, that is a revision and two approvals."""
    with open_project(load_config(ProjectConfig, project_path)) as project, project.database.transaction():
        database = project.database
        annotator_ids = list(project.annotators)
        for item_id in range(1, database.get_max_item_id() // 2 + 1):
            for offset in range(3):
                annotator_id = annotator_ids[(item_id + offset) % len(annotator_ids)]
                if offset == 0 or not project.task.is_shared:
                    content = json.dumps(build_content(task_name, item_id + offset))
                    revision_id = database.add_revision(item_id, annotator_id, "submit", content)
                database.set_annotation(item_id, annotator_id, revision_id)


class ScriptedLogin:
    """Sends the requests of a browser on one connection, and records their times."""

    def __init__(self, link):
        self.milliseconds = defaultdict(list)
        self._connection = http.client.HTTPConnection(urlsplit(link).netloc, timeout=120)
        self._headers = {}
        response, _ = self._send_request("GET", urlsplit(link).path)
        self._next_path = response.headers["Location"]
        self.root_path = self._next_path.removesuffix("/")
        self._headers["Cookie"] = response.headers["Set-Cookie"].partition(";")[0]

    def close(self):
        self._connection.close()

    def _send_request(self, method, path, body=None):
        self._connection.request(method, path, body and json.dumps(body).encode(), self._headers)
        response = self._connection.getresponse()
        text = response.read().decode()
        if response.status not in (200, 303, 409):
            raise RuntimeError(f"{method} {path} returned status {response.status}: {text[:300]}")
        return response, text

    def time_request(self, name, path, body=None):
        """Return the response's text. The time includes a redirect."""
        start_time = time.perf_counter()
        response, text = self._send_request("POST" if body else "GET", path, body)
        if response.status == 303:
            _, text = self._send_request("GET", response.headers["Location"])
        self.milliseconds[name].append(1000 * (time.perf_counter() - start_time))
        return text

    def annotate_next_item(self, task_name):
        page = self.time_request("item page", self._next_path)
        self._headers["X-CSRF-Token"] = re.search(r'data-csrf-token="(\w+)"', page)[1]
        state = json.loads(re.search(r"data-state='(.*?)'", page)[1])
        if task_name == "qa_summary" and state["latestRevisionId"]:
            content = json.loads(html.unescape(re.search(r'data-latest-content="(.*?)"', page)[1]))
        else:
            content = build_content(task_name, state["itemId"])
        path = f"{self.root_path}/items/{state['itemId']}"
        body = {"content": content, "base_revision_id": state["latestRevisionId"], "draft_version": ""}
        for length in range(1, _DRAFTS_PER_ITEM + 1):
            content["comment"] = "x" * length
            body |= json.loads(self.time_request("draft", f"{path}/draft", body))
        response = json.loads(self.time_request("submission", f"{path}/submit", body))
        self._next_path = response.get("next_path", f"{self.root_path}/")


def run_login(link, task_name, round_count, is_coordinator):
    with closing(ScriptedLogin(link)) as login:
        for round_index in range(round_count):
            if not is_coordinator:
                login.annotate_next_item(task_name)
            if is_coordinator or round_index % 5 == 0:
                login.time_request("overview page", f"{login.root_path}/overview")
                login.time_request("list page", f"{login.root_path}/items?filter=pending&page={1 + 40 * round_index}")
        return login.milliseconds


def measure_task(task_name, arguments, directory):
    names = [f"script-{index}" for index in range(arguments.logins)]
    rows = (build_row(task_name, index) for index in range(arguments.items))
    settings = {} if task_name == "qa_summary" else {"annotations_per_item": 3}
    project_path = write_project(directory, task_name, rows, annotators=names, **settings)
    annotate_first_half(project_path, task_name)

    start_time = time.perf_counter()
    with start_server(project_path, annotators=names) as server, ThreadPoolExecutor(len(names) + 1) as pool:
        startup_seconds = time.perf_counter() - start_time
        process = psutil.Process(server.process.pid)
        initial_cpu_seconds = sum(process.cpu_times()[:2])
        futures = [
            pool.submit(run_login, link, task_name, arguments.rounds, name not in names)
            for name, link in server.links.items()
        ]
        milliseconds = defaultdict(list)
        for future in futures:
            for name, values in future.result().items():
                milliseconds[name] += values
        cpu_seconds = sum(process.cpu_times()[:2]) - initial_cpu_seconds
        memory_bytes = process.memory_info().rss
    return {
        "startup_seconds": startup_seconds,
        "server_mib": memory_bytes / 2**20,
        "server_cpu_ms_per_request": 1000 * cpu_seconds / sum(map(len, milliseconds.values())),
        "requests": {
            name: {"count": len(values), "p50_ms": np.median(values), "p95_ms": np.percentile(values, 95)}
            for name, values in sorted(milliseconds.items())
        },
    }


def run_benchmark(arguments):
    cases = {}
    for task_name in arguments.task or TASKS:
        print(f"Measuring {task_name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as directory:
            cases[task_name] = measure_task(task_name, arguments, Path(directory))
    max_p95 = max(times["p95_ms"] for case in cases.values() for times in case["requests"].values())
    return {"items": arguments.items, "logins": arguments.logins, "p95_ms": max_p95, "cases": cases}


def format_results(results):
    lines = []
    for task_name, case in results["cases"].items():
        lines.append(
            f"{task_name}: starts in {case['startup_seconds']:.1f} s, uses {case['server_mib']:.0f} MiB and "
            f"{case['server_cpu_ms_per_request']:.2f} ms of CPU time per request"
        )
        for name, times in case["requests"].items():
            lines.append(f"  {name}: median {times['p50_ms']:.0f} ms, 95th percentile {times['p95_ms']:.0f} ms")
    summary = f"{results['items']:,} items, {results['logins']} logins: the highest 95th percentile is"
    return "\n".join([*lines, f"{summary} {results['p95_ms']:.0f} ms"])
