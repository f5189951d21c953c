"""The routes. They are coroutines that call `Project` synchronously, so the event loop serializes database access."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field, ValidationError, create_model
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from norglm.annotate.config import SuggestionKind
from norglm.annotate.database import Annotator
from norglm.annotate.exports import get_export_path, write_exports
from norglm.annotate.pages import STATIC_DIRECTORY, STATIC_PREFIX, ItemFilter, PageRenderer
from norglm.annotate.project import ConflictError, IncompleteContentError, Project
from norglm.annotate.security import SecurityMiddleware
from norglm.annotate.suggestions import SuggestionService
from norglm.annotate.tasks.base import Content
from norglm.run.progress import log_info

# A browser opens at most six connections to a host, and saving a draft needs one of them.
_MAX_PENDING_SUGGESTIONS = 3

router = APIRouter()


class _EditRequest(BaseModel):
    """`create_app` adds the field `content`, whose type depends on the task."""

    base_revision_id: int = Field(ge=0, lt=2**63)
    draft_version: str


class _SuggestionRequest(BaseModel):
    kind: SuggestionKind
    question: str = ""
    questions: list[str] = []


def create_app(project: Project, suggestion_service: SuggestionService | None) -> FastAPI:
    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        if suggestion_service:
            suggestion_service.start_workers()
        yield
        if suggestion_service:
            suggestion_service.stop_workers()
        for path, record_count in write_exports(project.config).items():
            log_info(f"{path}: {record_count:,} records")

    renderer = PageRenderer(project)
    app = FastAPI(
        openapi_url=None,
        lifespan=manage_lifespan,
        # An environment variable can enable OpenTelemetry export, and a span would contain a secret link.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.project = project
    app.state.renderer = renderer
    content_field = (project.task.content_class, ...)
    app.state.edit_request_class = create_model("EditRequest", __base__=_EditRequest, content=content_field)
    app.state.suggestion_service = suggestion_service
    app.state.pending_suggestion_counts = Counter()
    app.add_middleware(SecurityMiddleware, project=project, renderer=renderer)
    app.include_router(router)
    app.mount(STATIC_PREFIX, StaticFiles(directory=STATIC_DIRECTORY))
    handled_errors = (HTTPException, RequestValidationError, ValidationError, sqlite3.OperationalError, OSError)
    for error_class in (*handled_errors, ClientDisconnect, ConflictError, IncompleteContentError):
        app.add_exception_handler(error_class, _handle_error)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    renderer = _get_renderer(request)
    if request.url.path.startswith("/static/"):
        return Response(status_code=HTTPStatus.NOT_FOUND)
    if isinstance(error, HTTPException):
        return renderer.render_error(request, error.status_code)
    if isinstance(error, ConflictError):
        return renderer.render_error(request, HTTPStatus.CONFLICT)
    if isinstance(error, IncompleteContentError):
        return renderer.render_error(request, HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
    if isinstance(error, sqlite3.OperationalError | OSError):  # The disk may be full. The browser retries.
        log_info(f"Cannot read or write {_get_project(request).config.out}: {error}")
        return renderer.render_error(request, HTTPStatus.SERVICE_UNAVAILABLE)
    return renderer.render_error(request, HTTPStatus.BAD_REQUEST)


@router.get("/")
async def open_next_item(request: Request, skip: int | None = None) -> Response:
    project = _get_project(request)
    annotator: Annotator = request.state.annotator
    if annotator.is_coordinator:
        return RedirectResponse(_build_path(request, "/overview"), HTTPStatus.SEE_OTHER)
    if skip:
        _check_item_exists(project, skip)
        project.queue.skip_item(annotator.id, skip)
    if item_id := project.queue.select_next_item(annotator.id):
        return RedirectResponse(_build_path(request, f"/items/{item_id}"), HTTPStatus.SEE_OTHER)
    return _get_renderer(request).render_finished(request)


@router.get("/items/{item_id}")
async def show_item(request: Request, item_id: int) -> Response:
    project = _get_project(request)
    _check_item_exists(project, item_id)
    if not request.state.annotator.is_coordinator:
        project.queue.reserve_item(request.state.annotator.id, item_id)
    return _get_renderer(request).render_item(request, item_id)


@router.post("/items/{item_id}/draft")
async def save_draft(request: Request, item_id: int) -> Response:
    version = _get_project(request).save_draft(*await _parse_edit_request(request, item_id))
    await _sync_database(request)
    return JSONResponse({"draft_version": version})


@router.post("/items/{item_id}/submit")
async def submit_content(request: Request, item_id: int) -> Response:
    project = _get_project(request)
    try:
        project.submit_content(*await _parse_edit_request(request, item_id))
    finally:
        await _sync_database(request)  # A conflict also stores a draft.
    next_item_id = project.queue.select_next_item(request.state.annotator.id)
    return JSONResponse({"next_path": _build_path(request, f"/items/{next_item_id}" if next_item_id else "/")})


@router.post("/items/{item_id}/discard")
async def discard_draft(request: Request, item_id: int) -> Response:
    _get_project(request).discard_draft(_authorize_edit(request, item_id), item_id)
    await _sync_database(request)
    return JSONResponse({})


@router.post("/items/{item_id}/suggestion")
async def generate_suggestion(request: Request, item_id: int) -> Response:
    project = _get_project(request)
    annotator = _authorize_edit(request, item_id)
    service: SuggestionService | None = request.app.state.suggestion_service
    if not service:
        raise HTTPException(HTTPStatus.NOT_FOUND)
    body = _SuggestionRequest.model_validate_json(await request.body())
    pending_counts = request.app.state.pending_suggestion_counts
    if pending_counts[annotator.id] >= _MAX_PENDING_SUGGESTIONS:
        raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS)

    fields = project.database.get_item(item_id) | {"question": body.question, "questions": "\n".join(body.questions)}
    pending_counts[annotator.id] += 1
    try:
        suggestion = await service.generate_suggestion(body.kind, fields)
    finally:
        pending_counts[annotator.id] -= 1
    if not suggestion:
        raise HTTPException(HTTPStatus.BAD_GATEWAY)
    with project.database.transaction():
        project.database.increment_suggestion_count(body.kind)
    return JSONResponse(suggestion.model_dump())


@router.get("/items")
async def list_items(
    request: Request,
    item_filter: Annotated[ItemFilter, Query(alias="filter")] = "all",
    page_number: Annotated[int, Query(alias="page", ge=1)] = 1,
) -> Response:
    return _get_renderer(request).render_item_list(request, item_filter, page_number)


@router.get("/overview")
async def show_overview(request: Request) -> Response:
    return _get_renderer(request).render_overview(request)


@router.get("/exports/{name}.jsonl")
async def download_export(request: Request, name: str) -> Response:
    project = _get_project(request)
    if not request.state.annotator.is_coordinator:
        raise HTTPException(HTTPStatus.FORBIDDEN)
    if name not in project.task.export_names:
        raise HTTPException(HTTPStatus.NOT_FOUND)
    await asyncio.to_thread(write_exports, project.config)
    path = get_export_path(project.config, name)
    return FileResponse(path, media_type="application/jsonl", filename=path.name)


def _get_project(request: Request) -> Project:
    project: Project = request.app.state.project
    return project


def _get_renderer(request: Request) -> PageRenderer:
    renderer: PageRenderer = request.app.state.renderer
    return renderer


def _build_path(request: Request, route_path: str) -> str:
    return f"{request.scope['root_path']}{route_path}"


async def _sync_database(request: Request) -> None:
    """Wait until the request's writes are durable. The browser deletes its own copy when it gets the response."""
    await asyncio.to_thread(_get_project(request).database.sync_to_disk)


def _check_item_exists(project: Project, item_id: int) -> None:
    if not 0 < item_id < len(project.queue.item_states):
        raise HTTPException(HTTPStatus.NOT_FOUND)


def _authorize_edit(request: Request, item_id: int) -> Annotator:
    annotator: Annotator = request.state.annotator
    if annotator.is_coordinator:
        raise HTTPException(HTTPStatus.FORBIDDEN)
    _check_item_exists(_get_project(request), item_id)
    return annotator


async def _parse_edit_request(request: Request, item_id: int) -> tuple[Annotator, int, Content, int, str]:
    """Return the arguments of `Project.save_draft` and `Project.submit_content`."""
    project = _get_project(request)
    annotator = _authorize_edit(request, item_id)
    body = request.app.state.edit_request_class.model_validate_json(await request.body())
    content = body.content.swap_sides() if project.is_swapped(annotator, item_id) else body.content
    return annotator, item_id, content, body.base_revision_id, body.draft_version
