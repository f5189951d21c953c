"""Small test sets for each task, and a mock endpoint."""

import csv
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from norglm.config.loader import load_config
from norglm.evaluate.nlebench.config import NlebenchRecipe
from norglm.evaluate.nlebench.stage import run_evaluation
from norglm.io.files import read_json_lines
from tests.finetune.support import NEWS_ITEMS, write_rows
from tests.support import serve_http

ARTICLES = [
    {"article": item["text"][: 40 + 9 * index], "summary": item["summary"]} for index, item in enumerate(NEWS_ITEMS)
]
INSTRUCTIONS = [{"instruction": item["questions"][0]["question"], "output": item["summary"]} for item in NEWS_ITEMS[:5]]
ROWS = {
    "conversation": [{"prompt": item["text"][:50], "answer": item["summary"]} for item in NEWS_ITEMS[:5]],
    "summarization": ARTICLES,
    "instruction": INSTRUCTIONS,
    "culture": INSTRUCTIONS[:3],
    "expressions": INSTRUCTIONS[3:],
    "boolq": [
        {"passage": row["article"], "question": "Er det sant?", "label": index % 3 == 0}
        for index, row in enumerate(ARTICLES)
    ],
    "qnli": [{"premise": "Hvor?", "hypothesis": row["summary"], "label": "entailment"} for row in ARTICLES[:4]],
    "mrpc": [{"text_a": row["summary"], "text_b": "Nei.", "label": 0} for row in ARTICLES[:4]],
}


def write_multi_qa(path, items=NEWS_ITEMS[:3]):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["article", "summary", "question_answer"])
        for item in items:
            writer.writerow([item["text"][:90], item["summary"], [list(pair.values()) for pair in item["questions"]]])
    return path


def build_small_arguments(model, directory, *overrides, run_name="run"):
    """Return the arguments of `norglm evaluate`, after writing a data file for every task to `directory`."""
    data_paths = {name: write_rows(directory / f"{name}.jsonl", task_rows) for name, task_rows in ROWS.items()}
    data_paths["contain"] = write_multi_qa(directory / "contain.csv")
    data_paths["not_contain"] = write_multi_qa(directory / "not.csv", NEWS_ITEMS[3:5])
    arguments = ["nlebench", "multi_qa.answer_tokens=6", "mauve.featurizer=null", "precision=fp32"]
    for name, path in data_paths.items():
        arguments += [f"tasks.{name}.data={path}", f"tasks.{name}.new_tokens=12"]
    return [*arguments, f"model={model}", f"out={directory / run_name}", *overrides]


def evaluate_arguments(arguments):
    return run_evaluation(load_config(NlebenchRecipe, arguments[0], arguments[1:]))


def read_run_predictions(run_directory, name):
    return read_json_lines(run_directory / "predictions" / f"{name}.jsonl")


def get_column(records, key="prediction"):
    return [record[key] for record in records]


def make_chat_response(text, finish_reason="stop"):
    return 200, {}, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


@contextmanager
def serve_endpoint(build_response):
    """Yield the URL of a mock endpoint, and the list of its requests.

    `build_response` takes a request's prompt, and returns the status, the headers and the body of the response.
    """
    requests = []

    class MockEndpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            status, headers, response_body = build_response(body.get("prompt") or body["messages"][-1]["content"])
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(response_body).encode())

        def log_message(self, *unused):
            pass

    with serve_http(MockEndpoint) as server:
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
