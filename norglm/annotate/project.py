"""An open project: saves drafts and submissions, and detects conflicts between them."""

import hmac
import secrets
from collections import Counter, defaultdict
from typing import Any

from norglm.annotate.config import ProjectConfig
from norglm.annotate.database import Annotation, Annotator, Database, Draft, ItemFields, Revision
from norglm.annotate.progress import ItemProgress, WorkQueue, compute_item_progress
from norglm.annotate.tasks import TASKS
from norglm.annotate.tasks.base import Content, Statistics


class ConflictError(Exception):
    """A submission was based on a revision that is no longer the latest. It is stored as a draft."""


class IncompleteContentError(Exception):
    """A submission lacks a required value. The argument is the key of the message for the annotator."""


class Project:
    """No method yields to the event loop, so each is atomic with respect to other requests."""

    def __init__(self, config: ProjectConfig, database: Database, listed_ids: list[int]) -> None:
        self.config = config
        self.database = database
        self.task = TASKS[config.task]
        self.logins = database.list_annotators(config.annotators)
        self.annotators = {login.id: login for login in self.logins if not login.is_coordinator}
        self.statistics: Statistics = defaultdict(Counter)

        draft_keys = database.list_draft_keys()
        listed_ids = [*listed_ids, *(item_id for item_id, _ in draft_keys)]
        is_exclusive = self.task.is_shared or config.required_count < len(self.annotators)
        self.queue = WorkQueue(list(self.annotators), database.get_max_item_id(), listed_ids, is_exclusive)
        for item_id, annotator_id in draft_keys:
            self.queue.draft_ids[annotator_id].add(item_id)
        for item_id, fields, annotations in database.iterate_annotated_items():
            self._update_derived_state(item_id, fields, [], annotations)

    def derive_secret(self, *purpose: object) -> bytes:
        return hmac.digest(self.database.secret.encode(), repr(purpose).encode(), "sha256")

    def is_swapped(self, annotator: Annotator, item_id: int) -> bool:
        """Return whether `annotator` sees the item's second completion first. It is random, and never changes."""
        if annotator.is_coordinator or self.config.task != "preference":
            return False
        return self.derive_secret("order", annotator.id, item_id)[0] % 2 == 1

    def compute_progress(self, annotations: list[Annotation]) -> ItemProgress:
        return compute_item_progress(annotations, self.task.is_shared, self.config.required_count, self.annotators)

    def list_visible_revisions(self, annotator: Annotator, item_id: int) -> list[Revision]:
        """Return the item's history, without others' drafts and, unless the task is shared, others' annotations."""
        sees_submissions = self.task.is_shared or annotator.is_coordinator
        return [
            revision
            for revision in self.database.list_revisions(item_id)
            if revision.annotator_id == annotator.id or (sees_submissions and revision.action != "archive_draft")
        ]

    def get_editable_content(self, revision: Revision | None) -> Any:
        """Return the form's values when `revision` is opened. In a shared task, a comment belongs to one revision."""
        if not revision:
            return self.task.content_class()
        content = self.task.parse_content(revision.content)
        return content.model_copy(update={"comment": ""}) if self.task.is_shared and content.comment else content

    def save_draft(
        self, annotator: Annotator, item_id: int, content: Content, base_revision_id: int, previous_version: str
    ) -> str:
        """Store a draft, and return its version. The result is empty if `content` has no changes to store.

        If the stored draft is not `previous_version`, it was saved from another tab, and moves to the history.
        """
        submissions = select_submissions(self.list_visible_revisions(annotator, item_id)) if base_revision_id else []
        base_revision = next((revision for revision in submissions if revision.id == base_revision_id), None)
        draft = None
        if content.normalize() != self.get_editable_content(base_revision):
            draft = Draft(base_revision_id, secrets.token_hex(8), content.model_dump_json())
        with self.database.transaction():
            self._archive_unseen_draft(annotator, item_id, content, previous_version)
            self.database.set_draft(item_id, annotator.id, draft)
        self._record_draft(annotator, item_id, has_draft=bool(draft))
        return draft.version if draft else ""

    def discard_draft(self, annotator: Annotator, item_id: int) -> None:
        """Move the annotator's draft to the history."""
        with self.database.transaction():
            if draft := self.database.get_draft(item_id, annotator.id):
                self.database.add_revision(item_id, annotator.id, "archive_draft", draft.content)
                self.database.set_draft(item_id, annotator.id, None)
        self._record_draft(annotator, item_id, has_draft=False)

    def submit_content(
        self, annotator: Annotator, item_id: int, content: Content, base_revision_id: int, draft_version: str
    ) -> None:
        """Approve the latest revision if `content` equals it, or else add a revision, which resets the approvals.

        Repeating a call whose response was lost has no further effect on the annotation.
        """
        normalized_content = content.normalize()
        if problem := normalized_content.find_problem():
            raise IncompleteContentError(problem)
        latest_revision = get_latest_submission(self.list_visible_revisions(annotator, item_id))
        latest_id = latest_revision.id if latest_revision else 0
        compared_content = normalized_content.model_copy(update={"comment": ""} if self.task.is_shared else {})
        is_unchanged = compared_content == self.get_editable_content(latest_revision)
        if not is_unchanged and base_revision_id != latest_id:
            self.save_draft(annotator, item_id, content, base_revision_id, draft_version)
            raise ConflictError

        old_annotations = self.database.list_annotations(item_id)
        is_done = annotator.id in self.compute_progress(old_annotations).done_ids
        serialized_content = normalized_content.model_dump_json()
        with self.database.transaction():
            self._archive_unseen_draft(annotator, item_id, content, draft_version)
            self.database.set_draft(item_id, annotator.id, None)
            if not is_unchanged:
                latest_id = self.database.add_revision(item_id, annotator.id, "submit", serialized_content)
            elif not is_done or compared_content != normalized_content:
                self.database.add_revision(item_id, annotator.id, "approve", serialized_content)
            self.database.set_annotation(item_id, annotator.id, latest_id)
        self._record_draft(annotator, item_id, has_draft=False)
        self.queue.release_item(annotator.id)
        self.queue.last_submitted_ids[annotator.id] = item_id
        new_annotations = self.database.list_annotations(item_id)
        self._update_derived_state(item_id, self.database.get_item(item_id), old_annotations, new_annotations)

    def _archive_unseen_draft(self, annotator: Annotator, item_id: int, content: Content, seen_version: str) -> None:
        draft = self.database.get_draft(item_id, annotator.id)
        if draft and draft.version != seen_version and draft.content != content.model_dump_json():
            self.database.add_revision(item_id, annotator.id, "archive_draft", draft.content)

    def _record_draft(self, annotator: Annotator, item_id: int, has_draft: bool) -> None:
        if has_draft:
            self.queue.draft_ids[annotator.id].add(item_id)
            self.queue.list_item(item_id)
            self.queue.reserve_item(annotator.id, item_id)
        else:
            self.queue.draft_ids[annotator.id].discard(item_id)

    def _update_derived_state(
        self, item_id: int, fields: ItemFields, old_annotations: list[Annotation], new_annotations: list[Annotation]
    ) -> None:
        self.queue.update_item(item_id, self.compute_progress(new_annotations))
        if old_annotations:
            for key, counts in self.task.compute_statistics(fields, old_annotations).items():
                self.statistics[key].subtract(counts)
        for key, counts in self.task.compute_statistics(fields, new_annotations).items():
            self.statistics[key].update(counts)


def select_submissions(revisions: list[Revision]) -> list[Revision]:
    return [revision for revision in revisions if revision.action == "submit"]


def get_latest_submission(revisions: list[Revision]) -> Revision | None:
    return next(reversed(select_submissions(revisions)), None)
