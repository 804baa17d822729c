"""Splits CSV and tab-separated text into rows."""

import contextlib
import csv
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from etils import epath

from t5peek.common.errors import UserError
from t5peek.data.formats.text_files import MAX_LINE_CHARACTERS, get_extension

SAMPLE_ROWS = 1000
_SAMPLE_CHARACTERS = 2**18
_QUOTING_SAMPLE_CHARACTERS = 2**24
_QUOTE_IN_QUOTED_CELL = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+)++"(?:\t|$)', re.MULTILINE)


class Row(NamedTuple):
    """A row of a table: the `number` of its first line, counted from 1, and its stripped `cells`."""

    number: int
    cells: list[str]


def iterate_rows(file: TextIO, path: epath.Path, delimiter: str) -> Iterator[Row]:
    """Yields every row of `file`, the content of `path`, even if empty. Raises `UserError` for invalid quoting."""
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _has_literal_quotes(file) else csv.QUOTE_MINIMAL
    file.seek(0)
    line_number = 1
    row_characters = 0

    def iterate_lines() -> Iterator[str]:
        nonlocal row_characters
        while line := file.readline(MAX_LINE_CHARACTERS):
            row_characters += len(line)
            if row_characters >= MAX_LINE_CHARACTERS:
                raise UserError(f"{path}, line {line_number}: the row has over {MAX_LINE_CHARACTERS:,} characters.")
            yield line.removeprefix("\ufeff")  # concatenated files repeat their byte order mark

    reader = csv.reader(iterate_lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield Row(line_number, [cell.strip() for cell in cells])
            line_number = reader.line_num + 1
            row_characters = 0
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: a cell is too long, or its quotes do not pair up ({error})."
            ' Put a cell that holds " in double quotes, and write each one inside as "".'
        ) from error


def sample_rows(file: TextIO, delimiter: str) -> list[Row]:
    """Returns the rows at the start of `file`, and tolerates a wrong `delimiter`."""
    file.seek(0)
    reader = csv.reader(_split_lines(file.read(_SAMPLE_CHARACTERS)), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line_number = 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append(Row(line_number, [cell.strip() for cell in cells]))
            if len(rows) == SAMPLE_ROWS:
                break
            line_number = reader.line_num + 1
    return rows


def detect_delimiter(
    file: TextIO, path: epath.Path, score_rows: Callable[[list[Row]], Any], candidates: str = ""
) -> str:
    """Returns the delimiter with which the start of a file best fits the layout that the caller expects.

    Args:
        file: The file's content.
        path: The file.
        score_rows: Rates the non-empty rows that a candidate gives. Higher is better.
        candidates: The possible delimiters. The first wins a tie. By default the extension decides the order.
    """
    candidates = candidates or (",;|\t" if get_extension(path) == ".csv" else "\t,;|")
    return max(candidates, key=lambda delimiter: score_rows(sample_rows(file, delimiter)))


def _split_lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r".+\n?|\n", text))


def _has_literal_quotes(file: TextIO) -> bool:
    """Many programs write tab-separated text without CSV's quoting, so that a cell may start with a quotation."""
    file.seek(0)
    text = file.read(_QUOTING_SAMPLE_CHARACTERS)
    if '"' not in text or _QUOTE_IN_QUOTED_CELL.search(text):
        return False
    try:
        for _ in csv.reader(_split_lines(text), delimiter="\t", skipinitialspace=True, strict=True):
            pass
    except csv.Error as error:
        return "end of data" not in str(error) or len(text) < _QUOTING_SAMPLE_CHARACTERS  # the sample may end in a cell
    return False
