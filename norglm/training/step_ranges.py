"""The value of `train.skip_steps`: steps, and inclusive ranges of steps such as `100-120`."""

import re
from collections.abc import Iterable, Sequence


def normalize_step_ranges(value: object) -> list[str]:
    """Return the steps and ranges in `value`, which is one of them or a list, sorted and with overlaps merged."""
    items = value if isinstance(value, list | tuple) else [] if value is None else str(value).split(",")
    merged: list[range] = []
    for steps in sorted(parse_step_ranges(map(str, items)), key=lambda steps: steps.start):
        if merged and steps.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, steps.stop))
        else:
            merged.append(steps)
    return format_step_ranges(merged)


def parse_step_ranges(texts: Iterable[str]) -> list[range]:
    ranges = []
    for text in texts:
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", text)
        if not (match and 1 <= int(match[1]) <= int(match[2] or match[1])):
            raise ValueError("should list steps from 1, or ascending ranges such as 100-120")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def format_step_ranges(ranges: Iterable[range]) -> list[str]:
    return [f"{steps[0]}-{steps[-1]}" if steps[1:] else str(steps[0]) for steps in ranges]


def truncate_step_ranges(ranges: Sequence[range], last_step: int) -> list[range]:
    """Return the parts of `ranges` up to and including `last_step`."""
    return [range(steps.start, min(steps.stop, last_step + 1)) for steps in ranges if steps.start <= last_step]
