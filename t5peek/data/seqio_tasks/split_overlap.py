"""Decides whether two TFDS split expressions share examples, without the dataset."""

import math
import re
from collections.abc import Iterator


def do_splits_overlap(first: str, second: str) -> bool:
    """Returns whether the split expressions `first` and `second` may share an example.

    The result is exact for slices by index, such as "train[:3417]+test". Any other slice counts as its entire split.
    """
    return any(
        (name == other_name or "all" in (name, other_name)) and max(start, other_start) < min(stop, other_stop)
        for name, start, stop in _parse_slices(first)
        for other_name, other_start, other_stop in _parse_slices(second)
    )


def _parse_slices(expression: str) -> Iterator[tuple[str, float, float]]:
    for part in expression.split("+"):
        name, _, selector = part.strip().partition("[")
        bounds = re.fullmatch(r"([\d_]*):([\d_]*)\]", selector)
        start, stop = bounds.groups() if bounds else ("", "")
        yield name, float(start or 0), float(stop or math.inf)
