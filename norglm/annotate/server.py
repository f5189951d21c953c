"""Serves a project until the process is interrupted."""

import gc
import ipaddress
import os
import signal
import socket
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import uvicorn

from norglm.annotate.app import create_app
from norglm.annotate.config import ProjectConfig
from norglm.annotate.project import Project
from norglm.annotate.security import LOGIN_PREFIX
from norglm.annotate.suggestions import SuggestionService
from norglm.annotate.workspace import open_project
from norglm.errors import UserError
from norglm.io import files
from norglm.run.progress import log_info

_SHUTDOWN_TIMEOUT_SECONDS = 2


def serve_project(config: ProjectConfig, host: str, port: int, reset_names: Sequence[str] = ()) -> None:
    """Print the secret links, and serve on `host` and `port`. Port 0 selects a free one."""
    suggestion_service = SuggestionService(config.suggestions) if config.suggestions else None
    with open_project(config, reset_names) as project, _create_listener(host, port) as listener:
        app = create_app(project, suggestion_service)
        base_url = _format_base_url(listener)
        log_info("Send each annotator their own link. Ctrl+C stops the server and writes the exports.")
        print_links(project, base_url)

        gc.freeze()  # Otherwise each full collection scans the imported libraries, and delays a response.
        server_config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,  # It would contain the links.
            server_header=False,
            ws="none",
            timeout_keep_alive=60,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        # After its shutdown, uvicorn raises the signal again. SIGTERM's default action would leave the database open.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(server_config).run([listener])


def print_links(project: Project, base_url: str) -> None:
    """Print the secret links. If standard output is a log file, which others may read, write them to a private file."""
    logins = [*project.annotators.values(), project.logins[0]]
    text = "".join(f"{login.name or '(coordinator)'}\t{base_url}{LOGIN_PREFIX}{login.token}\n" for login in logins)
    if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
        path = Path(project.config.out, "links.tsv")
        with files.write_atomically(path) as temporary_path:
            temporary_path.touch(mode=0o600)
            temporary_path.write_text(text, encoding="utf-8")
        text = f"Standard output is a file, so the links are in {path}.\n"
    print(text, end="", flush=True)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Change --port or --host.") from None
    # Connections inherit this. Without it, Nagle's algorithm delays each response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_base_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    address = ipaddress.ip_address(host)
    if not address.is_loopback:
        log_info(f"--host {host} serves unencrypted HTTP to the network. Prefer an SSH tunnel or an HTTPS proxy.")
    if address.is_unspecified:
        return f"http://{socket.gethostname()}:{port}"
    return f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"
