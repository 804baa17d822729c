"""Reads the records of a table in any format, with the title rows, empty rows and repeated headers that people save."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from etils import epath

from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.data.formats import text_files
from t5peek.data.formats.delimited import SAMPLE_ROWS, Row, detect_delimiter, iterate_rows, sample_rows
from t5peek.data.formats.json_files import iterate_json_items
from t5peek.data.formats.parquet_files import iterate_parquet_items
from t5peek.data.formats.spreadsheets import open_sheets

JSON_EXTENSIONS = (".jsonl", ".json", ".ndjson")
PARQUET_EXTENSIONS = (".parquet", ".pq")
EXCEL_EXTENSIONS = (".xlsx", ".xlsm")
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".tab", *JSON_EXTENSIONS, *PARQUET_EXTENSIONS, *EXCEL_EXTENSIONS)
UNSUPPORTED_EXTENSIONS = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".pkl", ".pickle", ".zip")
MAX_COLUMNS = 1000
MAX_CELLS = 20_000_000

_MAX_HEADER_ROW = 20
_PYTHON_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.(0|\d*[1-9])")
_QUESTION_TEXT = re.compile(r".*\?|(who|what|when|where|which|why|how) .*", re.IGNORECASE | re.DOTALL)


class Record(NamedTuple):
    """One row of a table.

    Attributes:
        names: The column names, as written. They may repeat.
        values: A value for each name.
        origin: Locates the row in messages, as in "a.csv, line 2".
        is_text: Whether the format stores every value as text, so that a list can only be a literal.
    """

    names: tuple[str, ...]
    values: Sequence[Any]
    origin: str
    is_text: bool = False

    @classmethod
    def from_mapping(cls, mapping: Any, origin: str) -> "Record":
        """Returns the record with the keys and values of `mapping`."""
        return cls(tuple(map(str, mapping)), list(mapping.values()), origin)


@dataclasses.dataclass(frozen=True)
class TableSchema:
    """What a caller expects of a table.

    Attributes:
        score_header: Rates names as the header. It is the number of recognised columns, or 0 if they are not one.
        expected: Completes the message "PATH has no header with ...", and gives the remedy.
        name_columns: Takes the first row of a table without a header, and returns its column names, or none.
        has_unquoted_cells: Whether a table with one column may have delimiters in its cells.
        delimiters: Restricts the delimiters of text files.
        check_row_count: Rejects a table by its row count, if the format stores that.
    """

    score_header: Callable[[Sequence[str]], int]
    expected: str
    name_columns: Callable[[Sequence[str]], Sequence[str]] = lambda cells: ()
    has_unquoted_cells: bool = False
    delimiters: str = ""
    check_row_count: Callable[[int], None] = lambda row_count: None


def iterate_records(path: epath.Path, schema: TableSchema, *, is_streamed: bool = False) -> Iterator[Record]:
    """Yields the rows of a table file, whose extension gives the format.

    Args:
        path: The file.
        schema: Identifies the header, the delimiter, the sheet or the JSON layout.
        is_streamed: Lifts the limits on the total size of delimited text and Parquet.

    Raises:
        UserError: The file is invalid or too large, or has no header that `schema` accepts.
    """
    extension = text_files.get_extension(path)
    if extension not in TABLE_EXTENSIONS:
        raise UserError(
            f"{path} has an unsupported extension. Give .csv, .tsv, .txt, .json, .jsonl, .parquet or .xlsx."
        )
    if extension in JSON_EXTENSIONS:
        yield from _convert_items(iterate_json_items(path, schema.score_header))
    elif extension in PARQUET_EXTENSIONS:
        yield from _convert_items(iterate_parquet_items(path, schema.check_row_count, is_streamed=is_streamed))
    elif extension in EXCEL_EXTENSIONS:
        with open_sheets(path) as sheets:
            title, rows = select_sheet(sheets, path, lambda sample: bool(_find_header(sample, schema)))
            yield from _convert_rows(rows, schema, f"{path}, sheet {title!r}", "row")
    else:
        with text_files.open_text(path, is_streamed=is_streamed) as file:
            delimiter = detect_delimiter(file, path, lambda sample: _score_sample(sample, schema), schema.delimiters)
            sample = sample_rows(file, delimiter)
            header = _find_header(sample, schema)
            if schema.has_unquoted_cells and any(header == row and len(row.cells) == 1 for row in sample):
                delimiter = "\t"
            rows = iterate_rows(file, path, delimiter)
            yield from _convert_rows(rows if is_streamed else limit_rows(rows, path), schema, str(path), "line")


def select_sheet(
    sheets: dict[str, Iterator[Row]], path: epath.Path, is_match: Callable[[list[Row]], bool]
) -> tuple[str, Iterator[Row]]:
    """Chooses among a workbook's sheets.

    Args:
        sheets: From `open_sheets`.
        path: Names the workbook in messages.
        is_match: Takes a sheet's first non-empty rows, and returns whether they are the expected table.

    Returns:
        The title and the rows of the only match, or else of the first sheet that is not empty.
    """
    heads = {title: list(islice(rows, 10 * _MAX_HEADER_ROW)) for title, rows in sheets.items()}
    samples = {title: [row for row in head if any(row.cells)] for title, head in heads.items()}
    titles = [title for title, sample in samples.items() if sample and is_match(sample)]
    if len(titles) > 1:
        raise UserError(f"{path} has tables on the sheets {_list_names(titles)}. Hide or remove all but one.")
    title = next(chain(titles, filter(samples.get, samples), sheets), "")
    return title, chain(heads.get(title, ()), sheets.get(title, ()))


def limit_rows(rows: Iterable[Row], path: epath.Path) -> Iterator[Row]:
    """Yields `rows`, and raises `UserError` when they exceed `MAX_LINES` or `MAX_CELLS`."""
    cell_count = 0
    for row in rows:
        cell_count += len(row.cells)
        if row.number > text_files.MAX_LINES or cell_count > MAX_CELLS:
            raise UserError(f"{path} has more than {text_files.MAX_LINES:,} lines or {MAX_CELLS:,} cells. Split it.")
        yield row


def describe_columns(names: Iterable[str]) -> str:
    """Returns the sentence that lists a table's column `names` in a message."""
    return f"The columns are {_list_names(names)}."


def _list_names(names: Iterable[str]) -> str:
    return f"{', '.join(f'{name!r:.60}' for name in islice(names, 50)):.600}"


def _convert_items(items: Iterable[tuple[object, str]]) -> Iterator[Record]:
    for item, origin in items:
        if not isinstance(item, dict):
            raise UserError(f'{origin}: expected a record such as {{"name": "value"}}, not {item!r:.60}.')
        yield Record.from_mapping(item, origin)


def _trim_row(row: Row) -> Row:
    """Removes the empty cells that a spreadsheet saves after the table."""
    width = len(row.cells)
    while width and not row.cells[width - 1]:
        width -= 1
    return row if width == len(row.cells) else Row(row.number, row.cells[:width])


def _find_header(sample: Sequence[Row], schema: TableSchema) -> Row | None:
    """Returns the first row that scores over 1, or else the widest that scores 1. One from `name_columns` is row 0."""
    candidates = [_trim_row(row) for row in sample[:_MAX_HEADER_ROW]]
    candidates = [row for row in candidates if len(row.cells) <= MAX_COLUMNS]
    if not candidates:
        return None
    weak_matches = []
    for row in candidates:
        score = schema.score_header(row.cells)
        if score > 1:
            return row
        if score:
            weak_matches.append(row)
    if weak_matches:
        return max(weak_matches, key=lambda row: len(row.cells))
    names = schema.name_columns(candidates[0].cells)
    return Row(0, list(names)) if names else None


def _score_sample(sample: Sequence[Row], schema: TableSchema) -> tuple[int, ...]:
    header = _find_header(sample, schema)
    if header and header.number:
        return 2, schema.score_header(header.cells), len(header.cells)
    width = len(sample[0].cells) if sample else 0
    return bool(header), sum(len(row.cells) == width > 1 for row in sample)


def _find_float_columns(rows: Sequence[Row], width: int) -> list[int]:
    """pandas saves 12 as 12.0 in a column that also has a missing value or a fraction."""
    columns = ([row.cells[column] for row in rows if any(row.cells[column : column + 1])] for column in range(width))
    return [column for column, cells in enumerate(columns) if all(map(_PYTHON_FLOAT.fullmatch, cells))]


def _convert_rows(all_rows: Iterable[Row], schema: TableSchema, source: str, unit: str) -> Iterator[Record]:
    rows = (row for row in map(_trim_row, all_rows) if row.cells)
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    header = _find_header(sample, schema)
    if header is None:
        widest = max(sample[:_MAX_HEADER_ROW], key=lambda row: len(row.cells))
        if len(widest.cells) > MAX_COLUMNS:
            raise UserError(f"{source} has more than {MAX_COLUMNS:,} columns. Drop the unused ones.")
        raise UserError(f"{source} has no header with {schema.expected} {describe_columns(widest.cells)}")
    names = tuple(header.cells)
    folded_names = {name.casefold() for name in names} - {""}
    data_rows = [row for row in sample if row.number > header.number and row.cells != header.cells]
    float_columns = _find_float_columns(data_rows, len(names)) if unit == "line" else []  # a sheet has typed cells
    for number, cells in chain(sample, rows):
        origin = f"{source}, {unit} {number}"
        if number < header.number:
            _check_title_row(cells, origin)
        elif number == header.number or (header.number and _is_repeated_header(cells, folded_names, schema)):
            names = tuple(cells)
        elif len(cells) > len(names):
            raise UserError(
                f"{origin}: there are more cells than columns, and {cells[-1]!r:.60} is in no named column."
                " Name its column, or put double quotes around text that holds the delimiter."
            )
        else:
            cells += [""] * (len(names) - len(cells))
            for column in float_columns:
                if column < len(cells) and _PYTHON_FLOAT.fullmatch(cells[column]):
                    cells[column] = cells[column].removesuffix(".0")
            yield Record(names, cells, origin, is_text=True)


def _is_repeated_header(cells: Sequence[str], folded_names: set[str], schema: TableSchema) -> bool:
    """Concatenated files repeat their header, not always with the same columns or in the same order."""
    if folded_names.isdisjoint(map(str.casefold, cells)):
        return False
    return folded_names == set(map(str.casefold, cells)) - {""} or schema.score_header(cells) > 1


def _check_title_row(cells: Sequence[str], origin: str) -> None:
    if sum(map(bool, cells)) < 2:
        return
    if any(map(_QUESTION_TEXT.fullmatch, cells)):
        raise UserError(f"{origin}: this looks like a question above the header. Move it down, or remove it.")
    warn_about_input(f"{origin} is above the header, so it is read as a title and left out: {_list_names(cells)}.")
