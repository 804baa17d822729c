"""Converts the values of a table to validated text, and parses lists and dictionaries that were saved as text."""

import ast
import datetime
import json
import re
import warnings
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from t5peek.common.errors import UserError

MAX_TEXT_CHARACTERS = 100_000
LIST_TYPES = (list, tuple, np.ndarray)

_NULL_OR_SURROGATE = re.compile(r"[\x00\ud800-\udfff]")
_SCALAR_TYPES = (str, bytes, Number, np.bool_, datetime.date, datetime.time, datetime.timedelta)
# A list as JSON, Python or NumPy writes it. NumPy omits the commas.
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]++""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM.pattern})\s*+,?\s*+)*+\]")
_NUMPY_SCALAR = re.compile(rf"np\.\w++\(({_LIST_ITEM.pattern})\)")
_NESTED_LITERAL_START = re.compile(r"""\[?\s*\{\s*['"]""")


def format_scalar(value: object) -> str:
    """Returns `value` as text. An integral float has no decimal point, and a date is in ISO 8601."""
    match value:
        case str():
            return value
        case bytes():
            return value.decode(errors="surrogateescape")
        case float() | np.floating():
            return str(value).removesuffix(".0")
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
    return str(value)


def list_texts(value: object, origin: str) -> list[str]:
    """Returns the stripped, non-blank texts in `value`, a scalar or a list. `origin` names it in a `UserError`."""
    texts = []
    for item in value if isinstance(value, LIST_TYPES) else [value]:
        if not isinstance(item, str):
            if pd.isna(item) is True:
                continue
            if not isinstance(item, _SCALAR_TYPES):
                raise UserError(f"{origin} holds {item!r:.60}. Give text, or a list of texts.")
        text = format_scalar(item).strip()
        if len(text) > MAX_TEXT_CHARACTERS:
            raise UserError(f"{origin} is longer than {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
        if _NULL_OR_SURROGATE.search(text):
            raise UserError(f"{origin} holds a null or an unpaired surrogate. Remove it, and save as UTF-8.")
        if text:
            texts.append(text)
    return texts


def starts_like_text_list(value: object) -> bool:
    """Returns whether `value` is a string that starts as a saved list of strings does."""
    return isinstance(value, str) and value.startswith(("['", '["'))


def parse_list(text: str) -> list[str] | None:
    """Returns the items of `text` if it is a list of strings or numbers, as JSON, Python or NumPy writes one."""
    if text.startswith("[np."):
        text = _NUMPY_SCALAR.sub(r"\1", text)
    elif text.startswith(("('", '("')) and text.endswith(")") and "," in text:  # a tuple
        text = f"[{text[1:-1]}]"
    if _LIST.fullmatch(text):
        with suppress(SyntaxError, ValueError):
            return [_parse_list_item(item) for item in _LIST_ITEM.findall(text)]
    return None


def parse_text_list(value: object) -> object:
    """Returns the items of `value` if it is a list of strings that was saved as text, and otherwise `value`."""
    return (parse_list(str(value)) or value) if starts_like_text_list(value) else value


def parse_nested(value: object) -> object:
    """Returns the dictionary, or list of them, that `value` spells in JSON or Python, and otherwise `value`."""
    if not isinstance(value, str) or not _NESTED_LITERAL_START.match(value) or len(value) > 2 * MAX_TEXT_CHARACTERS:
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        source = re.sub(r"""\}\s+(?=\{['"])""", "}, ", value)  # NumPy omits these commas
        with warnings.catch_warnings(action="ignore"):  # about invalid escape sequences
            return ast.literal_eval(_ArrayCallRemover().visit(ast.parse(source, mode="eval")))
    return value


class _ArrayCallRemover(ast.NodeTransformer):
    """Replaces `array([...], dtype=object)` with its list. `ast.literal_eval` rejects any other call."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _parse_list_item(item: str) -> str:
    if item[0] not in "'\"":
        return item.removesuffix(".0")
    if "\\" not in item:
        return item[1:-1]
    with suppress(json.JSONDecodeError):  # JSON's escapes differ from Python's for "/" and emoji
        return json.loads(item)
    return ast.literal_eval(item)
