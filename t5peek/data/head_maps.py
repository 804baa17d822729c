"""Reads head maps: the head scores that an earlier `importance` run saved."""

import math
import re
from collections.abc import Sequence

import pandas as pd
from etils import epath

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path
from t5peek.data.formats.text_fields import read_text_fields

_MAP_FILE = "importance.csv"
_COLUMNS = ("attention", "layer", "head", "score")
_PREFERRED_METHOD = "grad_avg"


def read_maps(sources: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Reads head maps.

    Args:
        sources: Each is `PATH` or `LABEL=PATH`, where `PATH` is a run directory or a file like its `importance.csv`.
            The default label is the name of the directory or file.

    Returns:
        By label, a table with a row for each head and the columns `attention`, `layer`, `head` and `score`.
    """
    maps = {}
    for source in sources:
        label, location = split_label(source)
        path = make_path(location)
        if path.is_dir():
            path /= _MAP_FILE
        if not label:
            label = path.resolve().parent.name if path.name == _MAP_FILE else path.stem
        if label in maps:
            raise UserError(f"Two of {spell_setting('maps')} are named {label!r}. Give one as name=path.")
        maps[label] = _read_map(path)
    return maps


def split_label(source: str) -> tuple[str, str]:
    """Returns the label and the path of `source`, which is `LABEL=PATH`, or `PATH` with an empty label."""
    match = re.fullmatch(r"([\w.@-]+)=(.+)", source)
    return (match[1], match[2]) if match else ("", source)


def select_one_method(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """Reduces an importance table to one head map.

    Args:
        table: Head scores, with an optional `method` column.
        source: Names the table in messages.

    Returns:
        The columns `attention`, `layer`, `head` and `score` of the only method, or of `grad_avg` among several.
    """
    if missing_columns := [column for column in _COLUMNS if column not in table]:
        raise UserError(f"{source} has no column {missing_columns[0]!r}. Give an importance table.")
    if "method" in table and table["method"].nunique() > 1:
        table = table[table["method"] == _PREFERRED_METHOD]
        if table.empty:
            raise UserError(f"{source} holds several methods, and none is {_PREFERRED_METHOD}. Keep the rows of one.")
    return table[list(_COLUMNS)].reset_index(drop=True)


def _read_map(path: epath.Path) -> pd.DataFrame:
    rows = []
    fields = read_text_fields(path, ["method", *_COLUMNS], optional_fields=["method"], nullable_fields=["score"])
    for (method, attention, layer, head, score), origin in fields:
        try:
            indices = [int(index.removesuffix(".0")) for index in (layer, head)]
            value = float(score.replace(",", ".") or math.nan)  # a compact model's removed heads have no score
        except ValueError:
            raise UserError(f"{origin}: layer and head must be integers, and score a number.") from None
        rows.append((method.lower(), attention.lower(), *indices, value))
    if not rows:
        raise UserError(f"{path} has no head scores. Give an importance table.")
    return select_one_method(pd.DataFrame(rows, columns=["method", *_COLUMNS]), str(path))
