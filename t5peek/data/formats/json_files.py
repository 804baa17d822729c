"""Reads JSON Lines, JSON arrays and pandas' layouts. All occur under every extension, so the content decides."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from etils import epath

from t5peek.common.errors import UserError
from t5peek.data.formats.text_files import read_text

MAX_DOCUMENT_VALUES = 10_000_000  # parsing takes up to 100 bytes for each

# Numbers keep their spelling, so the answer 1.50 is not 1.5. pandas writes 12 as 12.0 in a column with missing values.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=lambda text: text.removesuffix(".0"))
_NON_SPACE = re.compile(r"\S")


def iterate_json_items(path: epath.Path, is_header: Callable[[list[str]], object]) -> Iterator[tuple[object, str]]:
    """Reads the items of a JSON file.

    Args:
        path: The file.
        is_header: Returns whether keys are the column names that the caller expects.

    Returns:
        An iterator over the items, each with its origin.
    """
    documents = _iterate_documents(read_text(path), path)
    first_documents = list(islice(documents, 2))
    items = _list_items(first_documents[0][0], is_header, path) if len(first_documents) == 1 else None
    if items is None:
        return chain(first_documents, documents)
    return ((item, f"{path}, item {item_number}") for item_number, item in enumerate(items, 1))


def _list_items(document: Any, is_header: Callable[[list[str]], object], path: epath.Path) -> list[Any] | None:
    """Returns the rows in a file's only `document`, or None if it is itself the only row."""
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            if any(len(row) != len(names) for row in rows):
                raise UserError(f"{path}: a row of 'data' does not have one value for each of 'columns'. Correct it.")
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        case list(items) | {"data": list(items)} | {"Data": list(items)} | {"questions": [dict(), *_] as items}:
            return items
        case dict() if document:
            names = list(document)
            values = list(document.values())
        case _:
            return None

    if all(isinstance(value, dict) for value in values):
        keys = list(dict.fromkeys(key for value in values for key in value))
        if is_header(keys) and not is_header(names):  # pandas' orient="index"
            return values
        has_row_labels = all(map(str.isdigit, keys)) or (len(names) > 1 and is_header(names))
        if has_row_labels and len(names) * len(keys) <= MAX_DOCUMENT_VALUES:
            return [{name: column.get(key) for name, column in document.items()} for key in keys]  # pandas' default
        return values if all(map(str.isdigit, names)) else None
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1 and is_header(list(tables[0][0])) and not is_header(names):  # under any key
        return tables[0]
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):  # a list for each column
        return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _count_values(text: str) -> int:
    return sum(map(text.count, ",:[{"))


def _iterate_documents(text: str, path: epath.Path) -> Iterator[tuple[object, str]]:
    is_large = _count_values(text) > MAX_DOCUMENT_VALUES
    start = end = 0
    line_number = 1
    while match := _NON_SPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        origin = f"{path}, line {line_number}"
        try:
            if is_large:  # only JSON Lines can then be parsed within the memory limit
                end = text.find("\n", start) + 1 or len(text)
                line = text[start:end]
                value = _DECODER.decode(line if _count_values(line) <= MAX_DOCUMENT_VALUES else "")
            else:
                value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if is_large:
                raise UserError(
                    f"{origin}: a JSON file with over {MAX_DOCUMENT_VALUES:,} keys and values needs one valid record "
                    "on each line. Save it as JSON Lines or Parquet."
                ) from error
            raise UserError(
                f"{origin}: this is not valid JSON ({error.msg.removesuffix(' at')}"
                f" at line {error.lineno}, column {error.colno}). Correct it."
            ) from error
        except RecursionError as error:
            raise UserError(f"{origin}: the JSON is nested too deeply. Give flat records.") from error
        yield value, origin
