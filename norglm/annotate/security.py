"""Authenticates every request before it reaches a route, and adds the response headers that restrict the browser.

A browser sends a host's cookies to all of its ports, where other users may run servers. Each login therefore has its
pages under a secret root path, to which its cookie is restricted.
"""

import hashlib
import hmac
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from norglm.annotate.database import Annotator
from norglm.annotate.pages import LANGUAGE_COOKIE, MESSAGES, PageRenderer
from norglm.annotate.project import Project

LOGIN_PREFIX = "/login/"
MAX_REQUEST_BYTES = 1_000_000
_COOKIE_SECONDS = 90 * 24 * 3600
_ROOT_PATH_BYTES = 12
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_ENCODED_HEADERS = [(name.lower().encode(), value.encode()) for name, value in _RESPONSE_HEADERS.items()]


class SecurityMiddleware:
    """Sets the scope's `root_path`, and `request.state.annotator`, `.csrf_token` and `.language`.

    Only static files are served without a login.
    """

    def __init__(self, app: ASGIApp, project: Project, renderer: PageRenderer) -> None:
        self._app = app
        self._project = project
        self._renderer = renderer
        self._cookie_name = f"norglm_{renderer.project_id}"
        # The lookup is by hash, so that its timing reveals nothing about a token.
        self._logins_by_hash = {_hash_token(login.token): login for login in project.logins}
        self._csrf_tokens = {login.id: project.derive_secret("csrf", login.token).hex() for login in project.logins}
        self._root_paths = {
            login.id: "/" + project.derive_secret("root_path", login.token)[:_ROOT_PATH_BYTES].hex()
            for login in project.logins
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        is_static = scope["path"].startswith("/static/")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                is_cacheable = is_static and message["status"] < HTTPStatus.BAD_REQUEST
                cache_control = b"max-age=31536000, immutable" if is_cacheable else b"no-store"
                message["headers"] = [*message["headers"], *_ENCODED_HEADERS, (b"cache-control", cache_control)]
            await send(message)

        response = None if is_static else self._intercept_request(Request(scope))
        await (response or self._app)(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return the response to a login, a logout or a rejected request, and None for a request that may proceed."""
        path = request.scope["path"]
        languages = (request.cookies.get(LANGUAGE_COOKIE), self._project.config.language)
        request.state.language = next(language for language in languages if language in MESSAGES)
        is_login = path.startswith(LOGIN_PREFIX)
        token = path.removeprefix(LOGIN_PREFIX) if is_login else request.cookies.get(self._cookie_name, "")
        annotator = self._logins_by_hash.get(_hash_token(token))
        if not annotator or not path.startswith((LOGIN_PREFIX, f"{self._root_paths[annotator.id]}/")):
            return self._delete_host_cookie(self._renderer.render_error(request, HTTPStatus.UNAUTHORIZED))
        if is_login:
            return self._delete_host_cookie(self._log_in(request, annotator))

        root_path = self._root_paths[annotator.id]
        path = path.removeprefix(root_path)
        request.scope["root_path"] = root_path
        request.state.annotator = annotator
        request.state.csrf_token = self._csrf_tokens[annotator.id]
        if request.method == "GET":
            # A download rewrites the exports, and a link on another site would arrive with the cookie.
            if path.startswith("/exports/") and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
                return self._renderer.render_error(request, HTTPStatus.FORBIDDEN)
            return None
        if status := _find_rejection_status(request):
            return self._renderer.render_error(request, status)
        if path != "/logout":
            return None
        response = JSONResponse({})
        response.delete_cookie(self._cookie_name, f"{root_path}/")
        return response

    def _log_in(self, request: Request, annotator: Annotator) -> Response:
        """Move the token from the address bar to a cookie, so that the address of a page is not a password."""
        start_path = f"{self._root_paths[annotator.id]}/"
        response = RedirectResponse(start_path, HTTPStatus.SEE_OTHER)
        response.set_cookie(
            self._cookie_name,
            annotator.token,
            _COOKIE_SECONDS,
            path=start_path,
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="lax",  # With Strict, a link in an email would arrive at the next page without the cookie.
        )
        return response

    def _delete_host_cookie(self, response: Response) -> Response:
        """Delete a login cookie with the path `/`. It would reach every port, and would shadow the restricted one."""
        response.delete_cookie(self._cookie_name)
        return response


def _find_rejection_status(request: Request) -> HTTPStatus | None:
    """Check a request that changes state."""
    headers = request.headers
    has_csrf_token = hmac.compare_digest(headers.get("x-csrf-token", "").encode(), request.state.csrf_token.encode())
    if not has_csrf_token or headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return HTTPStatus.FORBIDDEN
    if "transfer-encoding" in headers:  # Otherwise the HTTP parser reads no more than Content-Length.
        return HTTPStatus.LENGTH_REQUIRED
    if int(headers.get("content-length", "0")) > MAX_REQUEST_BYTES:
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    return None


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
