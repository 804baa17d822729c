"""Reads labelled words from CoNLL's columns, or from a table with a row for each word or each sentence."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from t5peek.common.errors import UserError
from t5peek.data.formats import tables
from t5peek.data.formats.delimited import Row, detect_delimiter, iterate_rows
from t5peek.data.formats.spreadsheets import open_sheets
from t5peek.data.formats.text_files import get_extension, open_text
from t5peek.data.formats.values import LIST_TYPES, list_texts, parse_list
from t5peek.data.treebanks.conllu_files import read_conllu
from t5peek.data.treebanks.sentences import MISSING_LABELS, Sentence, parse_labels, split_paragraphs

TABLE_FORMATS = (".csv", *tables.JSON_EXTENSIONS, *tables.PARQUET_EXTENSIONS, *tables.EXCEL_EXTENSIONS)

_IOB_TAG = re.compile(r"O|[BIESLU]-\S+", re.IGNORECASE)
_METADATA_LINE = re.compile(r"#\s*(\w[\w ]*=|newdoc|newpar)|-DOCSTART-")
_WORD_COLUMN_NAMES = ("word", "words", "token", "tokens", "form")
_LABEL_COLUMN = re.compile(r"(\w+[ _])?(labels?|tags?)|upos|ner|entity")  # not "pos", which is also a tag
_SENTENCE_COLUMN = re.compile(r"sent(ence)?[ _-]?(?P<suffix>id|idx|index|no|number|#)?")
_IGNORED_COLUMN = re.compile(rf"|id|(word|token|doc|document)[ _-]?id|__index_level_0__|{_SENTENCE_COLUMN.pattern}")
_MAX_HEADER_ROW = 3  # a title may precede the header
_MAX_SENTENCE_WORDS = 512


class _Row(NamedTuple):
    sentence_line_number: int
    line_number: int
    cells: list[str]


def read_word_columns(text: str, path: epath.Path, requested_properties: Collection[str]) -> Iterator[Sentence]:
    """Yields the sentences of a file whose columns are separated by tabs or spaces.

    Args:
        text: The file's content.
        path: The file.
        requested_properties: Passed to `read_conllu` if the content is CoNLL-U.
    """
    lines = (
        Row(line_number, _split_cells(line))
        for first_line_number, paragraph in split_paragraphs(text)
        for line_number, line in enumerate([*paragraph, ""], first_line_number)
        if not _METADATA_LINE.match(line)
    )
    rows = _group_rows(lines)
    if rows and len(rows[0].cells) == 10 and rows[0].cells[0].startswith("1"):
        return read_conllu(text, path, requested_properties)
    return _build_sentences(rows, path)


def read_word_table(path: epath.Path) -> Iterator[Sentence]:
    """Yields the sentences of `path`, which has one of the `TABLE_FORMATS`."""
    extension = get_extension(path)
    if extension == ".csv":
        with open_text(path) as file:
            # Any candidate may also be a word or a tag, but only the delimiter splits every row.
            delimiter = detect_delimiter(file, path, lambda rows: sum(any(row.cells[1:]) for row in rows), ";\t,")
            rows = _group_rows(tables.limit_rows(iterate_rows(file, path, delimiter), path))
    elif extension in tables.EXCEL_EXTENSIONS:
        with open_sheets(path) as sheets:
            _, sheet_rows = tables.select_sheet(sheets, path, lambda sample: any(sample[-1].cells[1:]))
            rows = _group_rows(sheet_rows)
        width = max((len(row.cells) for row in rows), default=0)
        rows = [row._replace(cells=row.cells + [""] * (width - len(row.cells))) for row in rows]
    else:
        rows = _group_rows(tables.limit_rows(_iterate_record_rows(path), path))
    return _build_sentences(rows, path)


def _iterate_record_rows(path: epath.Path) -> Iterator[Row]:
    """Yields a header and rows as a CSV export of the same records would have them."""
    header: Sequence[str] = ()
    schema = tables.TableSchema(lambda names: int(_find_word_column([name.lower() for name in names]) is not None), "")
    for number, (names, values, origin, _) in enumerate(tables.iterate_records(path, schema), 1):
        if not header:
            header = names
            if not schema.score_header(header):
                raise UserError(f"{origin}: no column is named 'word' or 'tokens'. {tables.describe_columns(header)}")
            yield Row(number, list(header))
        row = dict(zip(names, values, strict=True))
        yield Row(number, [_format_cell(row.get(name), f"{origin}: {name!r}") for name in header])


def _format_cell(value: object, origin: str) -> str:
    if isinstance(value, LIST_TYPES):
        return json.dumps([_format_cell(item, origin) for item in value], ensure_ascii=False)
    return "" if isinstance(value, dict) else "".join(list_texts(value, origin))


def _split_cells(line: str) -> list[str]:
    cells = [cell.strip() for cell in line.split("\t")] if "\t" in line.strip() else line.split()
    # A spreadsheet quotes entire cells. In a treebank, a single quotation mark is a word.
    return [cell[1:-1].replace('""', '"') if re.fullmatch('".+"', cell) else cell for cell in cells]


def _group_rows(lines: Iterable[Row]) -> list[_Row]:
    """Ends a sentence at each empty row, and removes the empty columns that a spreadsheet saves around the table."""
    rows: list[_Row] = []
    sentence_line_number = 0
    for line_number, cells in lines:
        if set(cells) <= {"", '""'}:
            sentence_line_number = 0
        elif not _METADATA_LINE.match(cells[0]):
            sentence_line_number = sentence_line_number or line_number
            rows.append(_Row(sentence_line_number, line_number, cells))
    columns = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    used_columns = slice(min(columns, default=0), max(columns, default=0) + 1)
    return [row._replace(cells=row.cells[used_columns]) for row in rows]


def _build_sentences(rows: list[_Row], path: epath.Path) -> Iterator[Sentence]:
    """Yields sentences with a property for each column that the header names.

    Without a header, the only property is the last IOB column, as `entity`, or else the last column, as `label`.
    """
    if not rows:
        return
    header, rows = _split_header(rows)
    if not rows:
        return
    width = len(header or rows[0].cells)
    _check_width(rows, width, path)

    if header:
        word_column = _find_word_column(header) or 0
        label_columns = {
            name: column
            for column, name in enumerate(header)
            if column != word_column and not _IGNORED_COLUMN.fullmatch(name)
        }
        if all(parse_list(row.cells[word_column]) is not None for row in rows):
            label_columns = {name: column for name, column in label_columns.items() if rows[0].cells[column][:1] == "["}
            rows = list(_expand_sentence_rows(rows, [word_column, *label_columns.values()], path))
        else:
            rows = _apply_sentence_ids(rows, header)
        iob_columns = [column for column in label_columns.values() if _is_iob_column(rows, column, path)]
    elif (match := _SENTENCE_COLUMN.fullmatch(rows[0].cells[0].lower())) and match["suffix"]:
        raise UserError(f"{path} has no column named 'word'. {tables.describe_columns(rows[0].cells)}")
    else:
        is_numbered = width > 2 and all(row.cells[0].isdigit() for row in rows)
        word_column = 1 if is_numbered else 0
        iob_columns = [column for column in range(word_column + 1, width) if _is_iob_column(rows, column, path)]
        label_columns = {"entity": iob_columns[-1]} if iob_columns else {"label": width - 1}
    if len(rows) > _MAX_SENTENCE_WORDS and rows[0].sentence_line_number == rows[-1].sentence_line_number:
        raise UserError(
            f"{path} is one run of {len(rows):,} words."
            " Put an empty line after each sentence, or add a sentence_id column."
        )
    for row in rows:
        if not row.cells[word_column]:
            raise UserError(f"{path}, line {row.line_number}: there are labels but no word. Add it, or empty the line.")
    for line_number, sentence_rows in itertools.groupby(rows, key=lambda row: row.sentence_line_number):
        columns = list(zip(*(row.cells for row in sentence_rows), strict=True))
        for column in iob_columns:
            columns[column] = tuple(tag.upper().split("-", 1)[-1] for tag in columns[column])
        labels = {name: parse_labels(columns[column]) for name, column in label_columns.items()}
        yield Sentence(list(columns[word_column]), labels, f"{path}, line {line_number}")


def _find_word_column(header: Sequence[str]) -> int | None:
    """Beside a column such as `label`, the words are in `text` or else in the first column that is not an id."""
    columns = [column for column, name in enumerate(header) if name in _WORD_COLUMN_NAMES]
    if not columns and (any(map(_LABEL_COLUMN.fullmatch, header)) or {"text", "pos"} <= set(header)):
        columns = [column for column, name in enumerate(header) if name == "text"] or [
            column
            for column, name in enumerate(header)
            if not (_IGNORED_COLUMN.fullmatch(name) or _LABEL_COLUMN.fullmatch(name))
        ]
    return columns[0] if columns else None


def _split_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """Returns the lower-case header, if any, and the data rows. The last candidate wins: a title may say "words"."""
    width = len(rows[-1].cells)
    for index in reversed(range(min(len(rows), _MAX_HEADER_ROW))):
        cells = rows[index].cells
        header = [cell.lower() for cell in cells]
        word_column = _find_word_column(header)
        label_cells = {
            (column, cell)
            for column, cell in enumerate(cells)
            if cell.lower() not in _WORD_COLUMN_NAMES and column != word_column and cell.lower() not in ("", "id")
        }
        if not label_cells or word_column is None or any(map(_IOB_TAG.fullmatch, header)):
            continue
        data_rows = [row for row in rows[index:] if row.cells != cells]  # concatenated files repeat their header
        # "word NN" is data if it follows a full row and NN also labels other words. So is "'s POS" in any row.
        follows_data = any(len(row.cells) == width and all(row.cells) for row in rows[:index])
        data_cells = {cell for row in data_rows for cell in enumerate(row.cells)}
        if header[word_column] in _WORD_COLUMN_NAMES:
            is_data = follows_data and label_cells <= data_cells
        else:
            is_data = follows_data or not label_cells.isdisjoint(data_cells)
        if not is_data:
            return header, data_rows
    return [], rows


def _expand_sentence_rows(rows: list[_Row], columns: Sequence[int], path: epath.Path) -> Iterator[_Row]:
    """Converts rows with a list in each of `columns`, as Hugging Face's datasets have them, to a row for each word."""
    for _, line_number, cells in rows:
        lists = [parse_list(cells[column]) or [] for column in columns]
        if len(set(map(len, lists))) > 1:
            raise UserError(f"{path}, line {line_number}: the lists differ in length. Give one label for each word.")
        for items in zip(*lists, strict=True):
            word_cells = dict(zip(columns, items, strict=True))
            yield _Row(line_number, line_number, [word_cells.get(column, "") for column in range(len(cells))])


def _apply_sentence_ids(rows: list[_Row], header: Sequence[str]) -> list[_Row]:
    """Starts a sentence where the sentence id changes. The id may be empty after a sentence's first word."""
    column = next((column for column, name in enumerate(header) if _SENTENCE_COLUMN.fullmatch(name)), None)
    if column is None:
        return rows
    result = []
    sentence_id = ""
    start_line_number = 0
    for row in rows:
        if row.cells[column] not in ("", sentence_id):
            sentence_id = row.cells[column]
            start_line_number = row.line_number
        elif not row.cells[column]:  # then an empty row ends a sentence too
            start_line_number = max(start_line_number, row.sentence_line_number)
        result.append(row._replace(sentence_line_number=start_line_number))
    return result


def _check_width(rows: list[_Row], width: int, path: epath.Path) -> None:
    if width < 2:
        raise UserError(f"{path} starts with {rows[0].cells!r:.60}. Give a word and its label on each line.")
    for _, line_number, cells in rows:
        if len(cells) != width:
            raise UserError(f"{path}, line {line_number}: {cells!r:.60} should have {width} columns. Correct it.")


def _is_iob_column(rows: list[_Row], column: int, path: epath.Path) -> bool:
    """Rejects an IOB column with up to 10% invalid tags, which would otherwise make B- and I- separate classes."""
    labelled_rows = [row for row in rows if row.cells[column] not in MISSING_LABELS]
    tags = {row.cells[column] for row in labelled_rows}
    invalid_tags = {tag for tag in tags if not _IOB_TAG.fullmatch(tag)}
    invalid_rows = [row for row in labelled_rows if row.cells[column] in invalid_tags]
    if 0 < 10 * len(invalid_rows) <= len(labelled_rows) and any(tag.upper().startswith("B-") for tag in tags):
        _, line_number, cells = invalid_rows[0]
        raise UserError(
            f"{path}, line {line_number}: {cells[column]!r:.60} is not an IOB tag, as the rest of its "
            "column are. Correct it, or if this is a header, name the words' column 'word'."
        )
    return bool(tags) and not invalid_tags
