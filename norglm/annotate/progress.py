"""The state of every item for every annotator. It is kept in memory, so that no request scans the database."""

import time
from collections import defaultdict
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from norglm.annotate.database import Annotation

_RESERVATION_SECONDS = 1800


class ItemState(IntEnum):
    UNLISTED = 0
    """The item is no longer in `data`, and has no annotation or draft."""
    NEW = 1
    STARTED = 2
    COMPLETE = 3


class AssignmentState(IntEnum):
    UNASSIGNED = 0
    PENDING = 1
    DONE = 2


class ItemProgress(NamedTuple):
    done_ids: set[int]
    """The annotators who have annotated the item or, if it is shared, have approved its latest revision."""
    outdated_ids: set[int]
    """The annotators whose approval an edit has reset."""
    is_complete: bool
    has_vacancy: bool
    """Whether the item needs an annotator who has not worked on it yet."""


def compute_item_progress(
    annotations: list[Annotation], is_shared: bool, required_count: int, active_ids: Collection[int]
) -> ItemProgress:
    """Return an item's progress. An annotator who is not in `active_ids` is replaced, and not waited for."""
    min_revision_id = max((annotation.revision_id for annotation in annotations), default=0) if is_shared else 0
    done_ids = {annotation.annotator_id for annotation in annotations if annotation.revision_id >= min_revision_id}
    outdated_ids = {annotation.annotator_id for annotation in annotations if annotation.annotator_id in active_ids}
    outdated_ids -= done_ids
    is_complete = len(done_ids) >= required_count and not outdated_ids
    return ItemProgress(done_ids, outdated_ids, is_complete, len(done_ids) + len(outdated_ids) < required_count)


class WorkQueue:
    """Selects each annotator's next item. The arrays are indexed by database id."""

    def __init__(self, annotator_ids: list[int], max_item_id: int, listed_ids: list[int], is_exclusive: bool) -> None:
        """With `is_exclusive`, annotators are steered away from the items that others are working on."""
        self._annotator_ids = annotator_ids
        self._is_exclusive = is_exclusive
        self.item_states = np.zeros(max_item_id + 1, np.int8)
        self.item_states[listed_ids] = ItemState.NEW
        self.assignments = np.zeros((max(annotator_ids) + 1, max_item_id + 1), np.int8)
        self.assignments[np.ix_(annotator_ids, listed_ids)] = AssignmentState.PENDING
        self.draft_ids: dict[int, set[int]] = defaultdict(set)
        self.last_submitted_ids: dict[int, int] = {}
        self._skipped_ids: dict[int, set[int]] = defaultdict(set)
        self._open_items: dict[int, tuple[int, float]] = {}

    def update_item(self, item_id: int, progress: ItemProgress) -> None:
        self.item_states[item_id] = ItemState.COMPLETE if progress.is_complete else ItemState.STARTED
        default_state = AssignmentState.PENDING if progress.has_vacancy else AssignmentState.UNASSIGNED
        states = dict.fromkeys(progress.outdated_ids, AssignmentState.PENDING)
        states |= dict.fromkeys(progress.done_ids, AssignmentState.DONE)
        self.assignments[self._annotator_ids, item_id] = [
            states.get(annotator_id, default_state) for annotator_id in self._annotator_ids
        ]

    def list_item(self, item_id: int) -> None:
        """List an item that was removed from `data` while an annotator had it open."""
        if self.item_states[item_id] == ItemState.UNLISTED:
            self.item_states[item_id] = ItemState.NEW
            self.assignments[self._annotator_ids, item_id] = AssignmentState.PENDING

    def reserve_item(self, annotator_id: int, item_id: int) -> None:
        self._open_items[annotator_id] = (item_id, time.monotonic() + _RESERVATION_SECONDS)

    def release_item(self, annotator_id: int) -> None:
        self._open_items.pop(annotator_id, None)

    def get_reservations(self, excluded_annotator_id: int) -> dict[int, int]:
        """Return the item that each other annotator has open."""
        now = time.monotonic()
        return {
            annotator_id: item_id
            for annotator_id, (item_id, expiry_time) in self._open_items.items()
            if annotator_id != excluded_annotator_id and now < expiry_time
        }

    def skip_item(self, annotator_id: int, item_id: int) -> None:
        self._skipped_ids[annotator_id].add(item_id)

    def select_next_item(self, annotator_id: int) -> int | None:
        """Return a pending item: one with the annotator's draft, or else the first. Skipped items come last."""
        is_pending = self.assignments[annotator_id] == AssignmentState.PENDING.value
        skipped_ids = self._skipped_ids[annotator_id]
        is_candidate = _exclude_ids(is_pending, skipped_ids)
        if not is_candidate.any():
            skipped_ids.clear()
            is_candidate = is_pending

        reserved_ids: set[int] = set()
        if self._is_exclusive:
            reserved_ids.update(self.get_reservations(annotator_id).values(), *self.draft_ids.values())
        draft_ids = [item_id for item_id in self.draft_ids[annotator_id] if is_candidate[item_id]]
        # Index 0 is never an item, so `argmax` returns 0 only if nothing matches.
        item_id = (
            min(draft_ids, default=0) or _exclude_ids(is_candidate, reserved_ids).argmax() or is_candidate.argmax()
        )
        if not item_id:
            self.release_item(annotator_id)
            return None
        self.reserve_item(annotator_id, int(item_id))
        return int(item_id)

    def count_items(self, state: ItemState) -> int:
        return int(np.count_nonzero(self.item_states == state.value))

    def count_assignments(self, annotator_id: int, state: AssignmentState) -> int:
        return int(np.count_nonzero(self.assignments[annotator_id] == state.value))


def _exclude_ids(mask: NDArray[np.bool_], item_ids: set[int]) -> NDArray[np.bool_]:
    remaining_mask = mask.copy()
    remaining_mask[list(item_ids)] = False
    return remaining_mask
