"""Warnings about a user's input that do not stop a study."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

_MAX_LISTED_ORIGINS = 3
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])

CollectedWarnings = dict[str, Sequence[str]]  # each message, and the location of every input that it is about
_collector: contextvars.ContextVar[CollectedWarnings | None] = contextvars.ContextVar("collector", default=None)


class InputWarning(UserWarning):
    """Part of the input cannot be read, written or measured as the user probably expects."""


def warn_about_input(message: str, origins: Sequence[str] = ()) -> None:
    """Emits an `InputWarning`, or records it inside `collect_warnings`.

    Args:
        message: The cause and the remedy.
        origins: The locations of the affected inputs. The first three are appended to `message`.
    """
    if origins:
        unlisted_count = len(origins) - _MAX_LISTED_ORIGINS
        remainder = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
        message += f" See {'; '.join(origins[:_MAX_LISTED_ORIGINS])}{remainder}."
    collected = _collector.get()
    if collected is None:
        warnings.warn(message, InputWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,), stacklevel=2)
    else:
        collected[message] = origins


@contextlib.contextmanager
def collect_warnings() -> Iterator[CollectedWarnings]:
    """Yields the dictionary in which `warn_about_input` records its warnings during the block."""
    collected: CollectedWarnings = {}
    token = _collector.set(collected)
    try:
        yield collected
    finally:
        _collector.reset(token)
