"""Table files in CSV and JSON Lines format."""

import io
import json
from typing import Any

import pandas as pd

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def serialize_table(name: str, table: pd.DataFrame) -> bytes:
    """Serializes a table without its index.

    Args:
        name: The file name. The format is CSV if it ends in .csv, and otherwise JSON Lines.
        table: The table. In CSV, text that a spreadsheet would evaluate as a formula gets a leading apostrophe.

    Returns:
        The file's content, in UTF-8.
    """
    if not name.endswith(".csv"):
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in to_records(table)).encode()
    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    escaped = table.assign(**{column: table[column].map(_escape_formula) for column in text_columns})
    # A lone \r in a cell is quoted only if the line terminator contains \r.
    return escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\r\n").encode()


def read_table(name: str, content: bytes | None) -> pd.DataFrame:
    """Parses a file that `serialize_table` wrote.

    Args:
        name: The file name, whose extension selects the format.
        content: The file's content. None is read as an empty file.

    Returns:
        The table. In CSV, only an empty cell is a missing value.
    """
    if name.endswith(".csv"):
        return pd.read_csv(io.BytesIO(content or b""), keep_default_na=False, na_values=[""])
    return pd.DataFrame([json.loads(line) for line in (content or b"").splitlines()])


def to_records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Returns the rows of `table` as dictionaries of plain Python values, with None for a missing value."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
