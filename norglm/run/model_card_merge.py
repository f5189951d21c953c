"""A three-way merge of model cards: a regenerated card keeps the edits that were made to the previous one."""

import re
from collections import defaultdict
from difflib import SequenceMatcher

# Release 0.1.0 listed a source under its corpus, where a card now lists it under the run that trained on it.
_RELEASED_SOURCE_ROW = re.compile(r"\|[^|]*\| [\w\\-]+: [\d,]+ documents +\|")


def merge_edits(original: str, edited: str, updated: str) -> str:
    """Apply the changes from `original` to `updated` to `edited`. Where both changed a line, the edit wins."""
    original_lines = original.split("\n")
    edited_lines = edited.split("\n")
    updated_lines = updated.split("\n")

    replacements: dict[int, list[str]] = defaultdict(list)
    insertions: dict[int, list[str]] = defaultdict(list)
    keys = [list(map(_get_line_key, lines)) for lines in (original_lines, updated_lines)]
    for tag, start, _, new_start, new_stop in SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        if tag == "equal":
            for index, line in enumerate(updated_lines[new_start:new_stop], start):
                replacements[index] = [line]
        else:
            insertions[start] = updated_lines[new_start:new_stop]

    merged_lines: list[str] = []
    edits = SequenceMatcher(None, original_lines, edited_lines, autojunk=False).get_opcodes()
    for tag, start, stop, edit_start, edit_stop in edits:
        if tag == "equal":
            merged_lines += [line for index in range(start, stop) for line in insertions[index] + replacements[index]]
        elif tag != "delete":
            merged_lines += [line for index in range(start, stop) for line in insertions[index]]
            merged_lines += edited_lines[edit_start:edit_stop]
    return "\n".join(merged_lines + insertions[len(original_lines)])


def estimate_original(edited: str, updated: str) -> str:
    """Return the lines of `edited` that have a counterpart in `updated`, for a card with no stored original."""
    keys = set(map(_get_line_key, updated.split("\n")))
    lines = edited.split("\n")
    return "\n".join(line for line in lines if _get_line_key(line) in keys or _RELEASED_SOURCE_ROW.match(line))


def _get_line_key(line: str) -> str:
    """Return a key that identifies a generated line across versions of a card, ignoring values and padding."""
    if label := re.match(r"\|[^|]*\|| *\w+: |CO2e is of the estimate", line):
        return re.sub(r"[ :-]+", "", label[0])
    return "origin" if re.search(r" with norglm \d", line) else re.sub(r"[\d.,]+", "", line)
