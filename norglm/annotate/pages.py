"""Renders the HTML pages. Jinja escapes every value, and no template marks one as safe."""

import json
import math
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, get_args

import jinja2
import numpy as np
from ruamel.yaml import YAML
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from norglm.annotate import word_diff
from norglm.annotate.config import Language
from norglm.annotate.database import Annotator, Revision
from norglm.annotate.progress import AssignmentState, ItemState
from norglm.annotate.project import Project, get_latest_submission, select_submissions
from norglm.annotate.tasks.qa_summary import Turn
from norglm.annotate.tasks.rating import ErrorTag
from norglm.io import files
from norglm.io.tables import Cell, Table
from norglm.tasks.conversations import format_message

ItemFilter = Literal["all", "pending", "drafts", "done"]

LANGUAGE_COOKIE = "norglm_language"
_PACKAGE_DIRECTORY = Path(__file__).parent
_TRANSLATIONS = YAML(typ="base", pure=True).load(_PACKAGE_DIRECTORY / "messages.yaml")
MESSAGES: dict[str, dict[str, str]] = {
    language: {key: texts[language] for key, texts in _TRANSLATIONS.items()} for language in get_args(Language)
}
STATIC_DIRECTORY = _PACKAGE_DIRECTORY / "static"
STATIC_PREFIX = "/static/" + files.hash_values(
    [path.read_text("utf-8") for path in sorted(STATIC_DIRECTORY.glob("[!.]*"))]
)
"""The URL path of the static files. It changes with their contents, so browsers cache them without revalidation."""
_ITEMS_PER_PAGE = 25
_PREVIEW_CHARACTERS = 160
_NORWEGIAN_SEPARATORS = str.maketrans({",": "\N{NO-BREAK SPACE}", ".": ","})


class PageRenderer:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.project_id = project.derive_secret("id").hex()[:12]
        self._environments = {language: self._build_environment(language) for language in MESSAGES}
        for name in ("layout", "item", "items", "overview", project.config.task):  # Compiling would delay a request.
            self._environments[project.config.language].get_template(f"{name}.html")

    def render_error(self, request: Request, status: int, message_key: str | None = None) -> Response:
        """Return a page for a GET request, and else JSON with a `message` for the page's script to show."""
        messages = MESSAGES[request.state.language]
        message = messages.get(message_key or f"error_{int(status)}", messages["error_400"])
        if request.method != "GET":
            return JSONResponse({"message": message}, status)
        return self._render_page(request, "notice", status, message=message)

    def render_finished(self, request: Request) -> Response:
        message_key = "finished_shared" if self._project.task.is_shared else "finished"
        return self._render_page(request, "notice", message=MESSAGES[request.state.language][message_key])

    def render_item(self, request: Request, item_id: int) -> Response:
        project = self._project
        annotator: Annotator = request.state.annotator
        is_swapped = project.is_swapped(annotator, item_id)

        def orient_content(content: Any) -> Any:
            return content.swap_sides() if is_swapped else content

        def parse_revision(revision: Revision | None) -> Any:
            return orient_content(project.get_editable_content(revision))

        revisions = project.list_visible_revisions(annotator, item_id)
        submissions = select_submissions(revisions)
        latest_revision = get_latest_submission(revisions)
        latest_id = latest_revision.id if latest_revision else 0
        latest_content = parse_revision(latest_revision)
        draft = project.database.get_draft(item_id, annotator.id)
        context = {
            "item_id": item_id,
            "fields": project.database.get_item(item_id),
            "previous_item_id": project.queue.last_submitted_ids.get(annotator.id),
            "is_swapped": is_swapped,
            "latest_revision": latest_revision,
            "latest_content": latest_content,
            "draft": draft,
            "content": orient_content(project.task.parse_content(draft.content)) if draft else latest_content,
            "has_conflict": bool(draft and latest_revision and draft.base_revision_id != latest_id),
            "history": [
                (revision, orient_content(project.task.parse_content(revision.content))) for revision in revisions
            ],
            "editor_state": {
                "itemId": item_id,
                "latestRevisionId": latest_id,
                "baseRevisionId": draft.base_revision_id if draft and latest_revision else latest_id,
                "draftVersion": draft.version if draft else "",
            },
        }
        if project.task.is_shared:
            annotations = project.database.list_annotations(item_id)
            # A reviewer sees the changes since their own last approval, or else the latest change.
            seen_id = next((row.revision_id for row in annotations if row.annotator_id == annotator.id), latest_id)
            older_submissions = [revision for revision in submissions[:-1] if revision.id <= seen_id]
            reservations = project.queue.get_reservations(annotator.id)
            context |= {
                "annotations": annotations,
                "progress": project.compute_progress(annotations),
                "previous_content": parse_revision(older_submissions[-1]) if older_submissions else None,
                "other_editors": [project.annotators[key].name for key in reservations if reservations[key] == item_id],
            }
        return self._render_page(request, "item", **context)

    def render_item_list(self, request: Request, item_filter: ItemFilter, page_number: int) -> Response:
        annotator: Annotator = request.state.annotator
        item_ids = self._select_item_ids(annotator, item_filter)
        page_count = max(math.ceil(len(item_ids) / _ITEMS_PER_PAGE), 1)
        page_number = min(page_number, page_count)
        rows = []
        for item_id in item_ids[(page_number - 1) * _ITEMS_PER_PAGE :][:_ITEMS_PER_PAGE].tolist():
            preview = _format_preview(self._project.database.get_item(item_id)[self._project.task.preview_field])
            rows.append((item_id, preview, self._get_state_key(annotator, item_id)))
        return self._render_page(
            request, "items", rows=rows, item_filter=item_filter, page_number=page_number, page_count=page_count
        )

    def render_overview(self, request: Request) -> Response:
        """Results are for the coordinator only, unless the task is shared: a mean would reveal another's score."""
        project = self._project
        queue = project.queue
        messages = MESSAGES[request.state.language]
        state_counts = {
            f"state_{state.name.lower()}": queue.count_items(state)
            for state in (ItemState.NEW, ItemState.STARTED, ItemState.COMPLETE)
        }
        progress_rows: list[list[Cell]] = [
            [annotator.name, *self._count_assignments(annotator)] for annotator in project.annotators.values()
        ]
        progress_header = [messages[key] for key in ("annotator", "filter_done", "filter_pending")]
        tables = [Table(messages["progress"], progress_header, progress_rows)]
        shows_results = request.state.annotator.is_coordinator or project.task.is_shared
        if shows_results:
            tables += project.task.build_tables(project.statistics, project.database.get_suggestion_counts(), messages)
        return self._render_page(
            request, "overview", state_counts=state_counts, tables=tables, shows_results=shows_results
        )

    def _select_item_ids(self, annotator: Annotator, item_filter: ItemFilter) -> Any:
        queue = self._project.queue
        if item_filter == "all":
            return np.flatnonzero(queue.item_states != ItemState.UNLISTED.value)
        if item_filter == "drafts":
            return np.array(sorted(queue.draft_ids[annotator.id]), int)
        if annotator.is_coordinator:
            is_complete = queue.item_states == ItemState.COMPLETE.value
            return np.flatnonzero(is_complete if item_filter == "done" else (queue.item_states > 0) & ~is_complete)
        state = AssignmentState.DONE if item_filter == "done" else AssignmentState.PENDING
        return np.flatnonzero(queue.assignments[annotator.id] == state.value)

    def _get_state_key(self, annotator: Annotator, item_id: int) -> str:
        queue = self._project.queue
        state = ItemState(queue.item_states[item_id])
        assignment = queue.assignments[annotator.id, item_id]
        if item_id in queue.draft_ids[annotator.id]:
            return "state_draft"
        if state == ItemState.STARTED and assignment == AssignmentState.DONE:
            return "state_done"
        if state == ItemState.STARTED and assignment == AssignmentState.PENDING:
            return "state_review" if self._project.task.is_shared else "state_new"
        return f"state_{state.name.lower()}"

    def _count_assignments(self, annotator: Annotator) -> list[int]:
        states = (AssignmentState.DONE, AssignmentState.PENDING)
        return [self._project.queue.count_assignments(annotator.id, state) for state in states]

    def _render_page(self, request: Request, page_name: str, status: int = HTTPStatus.OK, **context: Any) -> Response:
        annotator = getattr(request.state, "annotator", None)
        template = self._environments[request.state.language].get_template(f"{page_name}.html")
        html = template.render(
            context,
            page_name=page_name,
            annotator=annotator,
            root_path=request.scope["root_path"] if annotator else "",
            csrf_token=request.state.csrf_token if annotator else "",
            assignment_counts=self._count_assignments(annotator) if annotator else None,
        )
        return HTMLResponse(html, status)

    def _build_environment(self, language: str) -> jinja2.Environment:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["format_cell"] = lambda cell: _format_cell(cell, language)
        script_messages = {key: text for key, text in MESSAGES[language].items() if key.startswith("script_")}
        environment.globals.update(
            language=language,
            translate=MESSAGES[language].__getitem__,
            script_messages=json.dumps(script_messages, ensure_ascii=False),
            static_prefix=STATIC_PREFIX,
            config=self._project.config,
            task=self._project.task,
            project_id=self.project_id,
            item_filters=get_args(ItemFilter),
            error_tags=get_args(ErrorTag),
            format_message=format_message,
            empty_turn=Turn(),
            compute_word_diff=word_diff.compute_word_diff,
            align_versions=word_diff.align_versions,
        )
        return environment


def _format_cell(cell: Cell, language: str) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, str):
        return cell
    text = f"{cell:,}" if isinstance(cell, int) else f"{cell:,.2f}"
    return text.translate(_NORWEGIAN_SEPARATORS) if language == "nb" else text


def _format_preview(value: Any) -> str:
    """Return the beginning of a text, of the first of several fields, or of the last of several messages."""
    if isinstance(value, dict):
        value = value.get("prompt") or next(iter(value.values()), "")
    text = value[-1]["content"] if isinstance(value, list) else value
    return str(text[:_PREVIEW_CHARACTERS])
