"""The SQLite database of a project. It has no derived state, and revisions are never changed or deleted."""

import itertools
import json
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import CorruptFileError

DATABASE_NAME = "annotations.sqlite"
FORMAT_VERSION = 1
COORDINATOR_ID = 0
"""The id of the login that sees all annotations and cannot write any. Its name is empty."""

ItemFields = dict[str, Any]
Action = Literal["submit", "approve", "archive_draft"]

_SCHEMA = """
CREATE TABLE project (task TEXT NOT NULL, secret TEXT NOT NULL);
CREATE TABLE annotators (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, token TEXT NOT NULL);
CREATE TABLE items (id INTEGER PRIMARY KEY, fingerprint TEXT NOT NULL UNIQUE, fields TEXT NOT NULL);
CREATE TABLE revisions (
    id INTEGER PRIMARY KEY,
    item_id INTEGER NOT NULL REFERENCES items,
    annotator_id INTEGER NOT NULL REFERENCES annotators,
    action TEXT NOT NULL,
    content TEXT NOT NULL,
    created TEXT NOT NULL
);
CREATE INDEX revisions_by_item ON revisions (item_id);
CREATE TABLE annotations (
    item_id INTEGER NOT NULL REFERENCES items,
    annotator_id INTEGER NOT NULL REFERENCES annotators,
    revision_id INTEGER NOT NULL REFERENCES revisions,
    PRIMARY KEY (item_id, annotator_id)
) WITHOUT ROWID;
CREATE TABLE drafts (
    item_id INTEGER NOT NULL REFERENCES items,
    annotator_id INTEGER NOT NULL REFERENCES annotators,
    base_revision_id INTEGER NOT NULL,
    version TEXT NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (item_id, annotator_id)
);
CREATE TABLE suggestion_counts (kind TEXT PRIMARY KEY, count INTEGER NOT NULL);
"""
_SELECT_ANNOTATIONS = """
SELECT annotations.item_id, annotations.annotator_id, name, revision_id, content FROM annotations
JOIN revisions ON revisions.id = revision_id JOIN annotators ON annotators.id = annotations.annotator_id
"""


class Annotator(NamedTuple):
    id: int
    name: str
    token: str
    """The secret part of the annotator's link."""

    @property
    def is_coordinator(self) -> bool:
        return self.id == COORDINATOR_ID


class Annotation(NamedTuple):
    """The latest revision that an annotator submitted or approved for an item."""

    item_id: int
    annotator_id: int
    annotator_name: str
    revision_id: int
    content: str


class Revision(NamedTuple):
    id: int
    annotator_id: int
    annotator_name: str
    action: Action
    content: str
    created: str


class Draft(NamedTuple):
    base_revision_id: int
    """The revision that the annotator started from, or 0 if there was none."""
    version: str
    """A random string that changes on each save. It detects a save from another browser tab."""
    content: str


class Database:
    """One connection, for use by one thread at a time. Writes must be inside `transaction`."""

    def __init__(self, path: Path) -> None:
        self._wal_path = Path(f"{path.resolve()}-wal")
        self._connection = sqlite3.connect(path, autocommit=True, check_same_thread=False, timeout=30)
        try:
            ((version,),) = self._connection.execute("PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise UserError(f"{path} has format {version}, and this norglm reads {FORMAT_VERSION}. Upgrade it.")
            project_row = self._connection.execute("SELECT task, secret FROM project").fetchone()
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = NORMAL")  # See `sync_to_disk`.
            self._connection.execute("PRAGMA foreign_keys = ON")
        except (UserError, sqlite3.DatabaseError) as error:
            self.close()
            if isinstance(error, UserError):
                raise
            raise CorruptFileError(f"{path} cannot be opened as an annotation database ({error}).") from None
        self.task_name: str = project_row[0]
        self.secret: str = project_row[1]

    @staticmethod
    def create_file(path: Path, task_name: str) -> None:
        with files.write_atomically(path) as temporary_path:
            temporary_path.touch(mode=0o600)  # It contains the secret links. SQLite's other files inherit the mode.
            connection = sqlite3.connect(temporary_path, autocommit=True)
            connection.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
            connection.execute("INSERT INTO project VALUES (?, ?)", (task_name, _generate_token()))
            connection.execute("INSERT INTO annotators VALUES (?, '', ?)", (COORDINATOR_ID, _generate_token()))
            connection.close()

    def close(self) -> None:
        self._connection.close()

    def sync_to_disk(self) -> None:
        """Make the committed transactions survive a power failure. Any thread may call this.

        `PRAGMA synchronous = FULL` does the same inside each commit, which would block the event loop.
        """
        files.fsync_path(self._wal_path)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._connection.execute("BEGIN")
        try:
            yield
            self._connection.execute("COMMIT")
        finally:
            if self._connection.in_transaction:
                self._connection.execute("ROLLBACK")

    def add_annotators(self, names: list[str]) -> None:
        rows = [(name, _generate_token()) for name in names]
        self._connection.executemany("INSERT OR IGNORE INTO annotators (name, token) VALUES (?, ?)", rows)

    def reset_token(self, name: str) -> None:
        self._connection.execute("UPDATE annotators SET token = ? WHERE name = ?", (_generate_token(), name))

    def list_annotators(self, names: list[str]) -> list[Annotator]:
        """Return the coordinator, and then the stored annotators that have one of `names`."""
        annotators = map(Annotator._make, self._connection.execute("SELECT * FROM annotators ORDER BY id"))
        return [annotator for annotator in annotators if annotator.is_coordinator or annotator.name in names]

    def add_items(self, items: Iterable[ItemFields]) -> list[int]:
        """Store the `items` that are new, and return the id of each. Items with equal fields have the same id."""
        ids_by_fingerprint = dict(self._connection.execute("SELECT fingerprint, id FROM items"))
        item_ids = []
        for fields in items:
            fingerprint = files.hash_values(fields)
            if fingerprint not in ids_by_fingerprint:
                item_id = len(ids_by_fingerprint) + 1
                ids_by_fingerprint[fingerprint] = item_id
                values = (item_id, fingerprint, json.dumps(fields, ensure_ascii=False))
                self._connection.execute("INSERT INTO items VALUES (?, ?, ?)", values)
            item_ids.append(ids_by_fingerprint[fingerprint])
        return item_ids

    def get_max_item_id(self) -> int:
        return int(self._connection.execute("SELECT coalesce(max(id), 0) FROM items").fetchone()[0])

    def get_item(self, item_id: int) -> ItemFields:
        ((fields,),) = self._connection.execute("SELECT fields FROM items WHERE id = ?", (item_id,))
        return dict(json.loads(fields))

    def list_annotations(self, item_id: int) -> list[Annotation]:
        rows = self._connection.execute(f"{_SELECT_ANNOTATIONS} WHERE annotations.item_id = ?", (item_id,))
        return list(map(Annotation._make, rows))

    def iterate_annotated_items(self) -> Iterator[tuple[int, ItemFields, list[Annotation]]]:
        rows = self._connection.execute(f"{_SELECT_ANNOTATIONS} ORDER BY annotations.item_id, annotations.annotator_id")
        for item_id, annotations in itertools.groupby(map(Annotation._make, rows), lambda row: row.item_id):
            yield item_id, self.get_item(item_id), list(annotations)

    def set_annotation(self, item_id: int, annotator_id: int, revision_id: int) -> None:
        self._connection.execute("REPLACE INTO annotations VALUES (?, ?, ?)", (item_id, annotator_id, revision_id))

    def add_revision(self, item_id: int, annotator_id: int, action: Action, content: str) -> int:
        values = (item_id, annotator_id, action, content, datetime.now(UTC).isoformat(timespec="seconds"))
        return self._connection.execute("INSERT INTO revisions VALUES (NULL, ?, ?, ?, ?, ?)", values).lastrowid or 0

    def list_revisions(self, item_id: int) -> list[Revision]:
        rows = self._connection.execute(
            "SELECT revisions.id, annotator_id, name, action, content, created FROM revisions "
            "JOIN annotators ON annotators.id = annotator_id WHERE item_id = ? ORDER BY revisions.id",
            (item_id,),
        )
        return list(map(Revision._make, rows))

    def get_draft(self, item_id: int, annotator_id: int) -> Draft | None:
        row = self._connection.execute(
            "SELECT base_revision_id, version, content FROM drafts WHERE item_id = ? AND annotator_id = ?",
            (item_id, annotator_id),
        ).fetchone()
        return Draft._make(row) if row else None

    def list_draft_keys(self) -> list[tuple[int, int]]:
        """Return the item id and the annotator id of every draft."""
        return self._connection.execute("SELECT item_id, annotator_id FROM drafts").fetchall()

    def set_draft(self, item_id: int, annotator_id: int, draft: Draft | None) -> None:
        key = (item_id, annotator_id)
        if draft:
            self._connection.execute("REPLACE INTO drafts VALUES (?, ?, ?, ?, ?)", (*key, *draft))
        else:
            self._connection.execute("DELETE FROM drafts WHERE item_id = ? AND annotator_id = ?", key)

    def increment_suggestion_count(self, kind: str) -> None:
        self._connection.execute(
            "INSERT INTO suggestion_counts VALUES (?, 1) ON CONFLICT (kind) DO UPDATE SET count = count + 1", (kind,)
        )

    def get_suggestion_counts(self) -> dict[str, int]:
        """Return the number of suggestions of each kind that were shown. Their texts are not stored."""
        return dict(self._connection.execute("SELECT kind, count FROM suggestion_counts"))


def _generate_token() -> str:
    return secrets.token_hex(20)  # Unlike base64, it has no punctuation that a mail client might drop from a link.
