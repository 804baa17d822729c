"""Checks of Python arguments that are not fields of a `Settings` model, and the spelling of settings in messages."""

import contextlib
import contextvars
from collections.abc import Collection, Iterable, Iterator
from numbers import Integral

from t5peek.common.errors import UserError

_uses_macro_names = contextvars.ContextVar("uses_macro_names", default=False)


@contextlib.contextmanager
def use_macro_names() -> Iterator[None]:
    """Makes `spell_setting` return gin macro names during the block. The command line runs inside it."""
    token = _uses_macro_names.set(True)
    try:
        yield
    finally:
        _uses_macro_names.reset(token)


def spell_setting(name: str, macro: str | None = None) -> str:
    """Returns a setting's name as the caller writes it: `STEP` on the command line, and `step` in Python.

    Args:
        name: The Python keyword.
        macro: The gin macro, if it is not `name` in upper case.
    """
    return (macro or name.upper()) if _uses_macro_names.get() else name


def check_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    """Raises `UserError` unless `value`, the setting `name`, is an integer within the inclusive bounds."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):  # type: ignore[operator]
        bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
        raise UserError(f"{spell_setting(name)} must be an integer {bounds}, not {value!r}.")


def check_limit(limit: object) -> None:
    """Raises `UserError` unless `limit` is a positive integer or None."""
    if limit is not None:
        check_integer("limit", limit, 1)


def check_choice(name: str, value: object, choices: Collection[str], macro: str | None = None) -> None:
    """Raises `UserError` unless `value`, the setting `name` or `macro`, is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{spell_setting(name, macro)} must be one of {', '.join(choices)}, not {value!r}.")


def list_names(names: str | Iterable[str] | None) -> list[str]:
    """Returns `names` as a list. A string is one name, not a sequence of letters."""
    if names is None:
        return []
    items = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(item, str) for item in items):
        raise UserError(f"Expected a name or a list of names, not {names!r:.60}.")
    return items
