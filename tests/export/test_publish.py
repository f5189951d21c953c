import base64
import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import ModelCard, constants

from norglm import api
from tests.support import serve_http

TOKEN = "hf_test"


class MockHubHandler(BaseHTTPRequestHandler):
    """The endpoints of the hub that an upload uses, for the one repository `lab/model`. Weights go through Git LFS."""

    def handle_request(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.paths.append(self.path)
        if self.command == "PUT":
            hub.lfs_objects[hashlib.sha256(body).hexdigest()] = body
            status, response = 200, {}
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, response = 401, {"error": "Invalid credentials"}
        else:
            status, response = self.call_endpoint(body)
        content = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = handle_request

    def call_endpoint(self, body):
        hub = self.server
        url = f"{constants.ENDPOINT}/lab/model"
        match self.path.partition("?")[0]:
            case "/api/repos/create" if hub.is_private is not None:
                return 409, {"error": "You already created this model repo", "url": url}
            case "/api/repos/create":
                settings = json.loads(body)
                hub.is_private = settings.get("visibility") == "private" or settings.get("private", False)
                return 200, {"url": url}
            case "/api/models/lab/model":
                siblings = [{"rfilename": name} for name in hub.files]
                return 200, {"id": "lab/model", "private": hub.is_private, "siblings": siblings}
            case "/api/validate-yaml":
                return 200, {}
            case "/api/models/lab/model/preupload/main":
                return 200, {"files": [describe_upload(file["path"]) for file in json.loads(body)["files"]]}
            case "/lab/model.git/info/lfs/objects/batch":
                actions = {"upload": {"href": f"{constants.ENDPOINT}/lfs"}}
                return 200, {"objects": [entry | {"actions": actions} for entry in json.loads(body)["objects"]]}
            case "/api/models/lab/model/commit/main":
                self.apply_commit(map(json.loads, body.splitlines()))
                return 200, {"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 404, {"error": "Not found"}

    def apply_commit(self, operations):
        hub = self.server
        for operation in operations:
            match operation:
                case {"key": "file", "value": {"path": name, "content": content}}:
                    hub.files[name] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": name, "oid": object_id}}:
                    hub.files[name] = hub.lfs_objects[object_id]
                case {"key": "deletedFile", "value": {"path": name}}:
                    del hub.files[name]

    def log_message(self, *unused):
        pass


def describe_upload(name):
    mode = "lfs" if name.endswith((".safetensors", ".gguf")) else "regular"
    return {"path": name, "uploadMode": mode, "shouldIgnore": False}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_http(MockHubHandler) as server:
        server.is_private = None  # The repository does not exist.
        server.files = {}
        server.lfs_objects = {}
        server.paths = []
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture
def model_directory(tmp_path):
    contents = {"config.json": json.dumps({"_name_or_path": str(tmp_path)}), "README.md": "# Kort", "LICENSE": "CC0"}
    contents |= {"model.safetensors": "weights", "additional_chat_templates/tools.jinja": "{{ tools }}"}
    contents |= dict.fromkeys([".env", ".norglm-examples.json", "README.md.previous", ".git/config"], "private")
    for name, content in contents.items():
        path = tmp_path / "model" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return tmp_path / "model"


def test_a_new_repository_is_private_and_has_the_model_and_its_card(run_cli, hub, model_directory, tmp_path):
    assert run_cli("publish", model_directory, "lab/model").out.strip() == f"{constants.ENDPOINT}/lab/model"
    assert hub.is_private is True
    assert json.loads(hub.files.pop("config.json")) == {"_name_or_path": None}
    assert hub.files == {
        "LICENSE": b"CC0",
        "README.md": b"# Kort",
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "model.safetensors": b"weights",
    }
    assert "stays private" in run_cli("publish", model_directory, "lab/model", "--public").err


def test_a_gguf_file_has_its_card_unless_the_repository_has_a_model_directory(
    run_cli, hub, model_directory, get_base_model, tmp_path
):
    source = shutil.copytree(get_base_model("gpt2"), tmp_path / "source")
    assert "has no model card" in run_cli("publish", api.export(source, tmp_path / "a.gguf"), "lab/model").err
    assert list(hub.files) == ["a.gguf"]

    (source / "README.md").write_text("---\nlicense: mit\nbase_model: lab/base\nlibrary_name: peft\n---\n# Blåbær")
    path = api.export(source, tmp_path / "b.gguf").rename(tmp_path / "moved.gguf")
    hub.files["README.md"] = b"old"
    api.publish(path, "lab/model")
    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.to_dict() == {"license": "mit", "base_model": "lab/base", "library_name": "gguf"}
    assert card.text.startswith("# Blåbær")

    api.publish(model_directory, "lab/model")
    expected_files = hub.files.copy()
    api.publish(path, "lab/model")
    assert hub.files == expected_files
    assert hub.files["moved.gguf"] == path.read_bytes()

    for size in (0, 100, path.stat().st_size - 100):
        path.write_bytes(expected_files["moved.gguf"][:size])
        assert "not a complete GGUF file" in run_cli("publish", path, "lab/model", expected_status=2).err


def test_a_public_repository_needs_the_option(run_cli, hub, model_directory):
    api.publish(model_directory, "lab/model", public=True)
    assert hub.is_private is False
    hub.files = dict.fromkeys(["model-00001-of-00002.safetensors", "adapter_config.json", "notes.md"], b"old")
    hub.files |= dict.fromkeys(["special_tokens_map.json", "additional_chat_templates/default.jinja"], b"old")
    hub.paths.clear()
    assert "is a public repository" in run_cli("publish", model_directory, "lab/model", expected_status=2).err
    assert hub.paths == ["/api/repos/create", "/api/models/lab/model"]
    run_cli("publish", model_directory, "lab/model", "--public")
    assert [name for name, content in hub.files.items() if content == b"old"] == ["notes.md"]


def test_invalid_input_is_rejected_before_a_repository_exists(run_cli, hub, model_directory, monkeypatch):
    def get_error(*arguments):
        return run_cli("publish", *arguments, expected_status=2).err

    assert "NAMESPACE/NAME" in get_error(model_directory, "model")
    assert "has no model" in get_error(model_directory.parent, "lab/model")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in get_error(model_directory, "lab/model")
    assert not hub.paths
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "Invalid credentials" in get_error(model_directory, "lab/model")
    assert hub.is_private is None
