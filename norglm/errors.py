"""The exceptions that are shown to users without a traceback."""

import errno
from pathlib import Path

from norglm.redaction import redact_text

_TRANSIENT_ERROR_CODES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)


class UserError(Exception):
    """A problem that the user can fix. The message names the file, line or key, and the fix."""

    def __str__(self) -> str:
        return redact_text(super().__str__())


class Stopped(Exception):
    """A run saved its state and stopped early on request. `status` is the exit status of the process."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error` is a network file system failure, which a retry may resolve and the user cannot."""
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERROR_CODES


def build_load_error(key: str | None, location: str, cause: object) -> UserError:
    """Return the error for a path or hub id that cannot be loaded. `key` is the recipe key that names `location`."""
    if Path(location).exists():
        problem = "cannot be opened"
    else:
        problem = "is not a local path, and its download from the hub failed"
    summary = str(cause).strip().partition("\n")[0].rstrip(".")
    message = f"{location} {problem} ({summary})."
    return UserError(f"{key}: {message} Set {key}= to another path or hub id." if key else message)
