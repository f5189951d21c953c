"""Restricts a project to one server, and its database to one machine: SQLite's write-ahead log uses shared memory.

Some network file systems have locks that are local to each machine, so a server also keeps a heartbeat file current.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from norglm.errors import UserError
from norglm.io import files

_LOCK_FILE = ".lock"
_HOST_FILE = ".host"
_HEARTBEAT_INTERVAL_SECONDS = 10
_HEARTBEAT_TIMEOUT_SECONDS = 60


@contextmanager
def lock_project(directory: Path) -> Iterator[None]:
    check_host(directory)
    try:
        lock = filelock.FileLock(directory / _LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another server is using {directory}. Stop it, or choose another out.") from None
    with lock:
        host_path = directory / _HOST_FILE
        files.write_text(host_path, socket.gethostname())
        stop_event = threading.Event()
        threading.Thread(target=_send_heartbeats, args=(host_path, stop_event), daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()
            host_path.unlink(missing_ok=True)


def check_host(directory: Path) -> None:
    """Raise `UserError` if a server on another machine has the project in `directory` open."""
    host_path = directory / _HOST_FILE
    try:
        server_host = host_path.read_text(encoding="utf-8")
        heartbeat_age = time.time() - host_path.stat().st_mtime
    except FileNotFoundError:
        return
    if server_host == socket.gethostname():
        return
    if heartbeat_age > _HEARTBEAT_TIMEOUT_SECONDS:
        with suppress(filelock.Timeout), filelock.FileLock(directory / _LOCK_FILE).acquire(blocking=False):
            return
    raise UserError(
        f"A server on {server_host} is using {directory}. Run this command on that machine. "
        f"If that server was killed, retry in {_HEARTBEAT_TIMEOUT_SECONDS} seconds."
    )


def _send_heartbeats(host_path: Path, stop_event: threading.Event) -> None:
    while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
        with suppress(OSError):  # The file system may be unavailable temporarily.
            os.utime(host_path)
