"""Finds and streams corpus files: text with one passage on each line, JSON Lines, or a table with a text column."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from t5peek.common.errors import UserError
from t5peek.common.run_files import is_run_directory
from t5peek.common.storage import is_bucket_path, make_path
from t5peek.data.formats.tables import (
    EXCEL_EXTENSIONS,
    JSON_EXTENSIONS,
    PARQUET_EXTENSIONS,
    TableSchema,
    describe_columns,
    iterate_records,
)
from t5peek.data.formats.text_files import DEMO_DIRECTORY, MAX_FILE_BYTES, MAX_LINE_CHARACTERS, get_extension, open_text
from t5peek.data.formats.values import LIST_TYPES, format_scalar

Location = str | os.PathLike[str]

DEMO_CORPUS = DEMO_DIRECTORY / "corpus.txt"
MAX_PASSAGE_CHARACTERS = 100_000
_BLOCK_CHARACTERS = 2**19
_MAX_TITLE_LINES = 5
_JSON_RECORD_START = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')  # WikiExtractor's files have no extension
_DOCUMENT_TAG = re.compile(r'<doc id=.{0,2000}?">|</doc>')  # its text files have these around each article
_COLUMN_NAME = r'"?[A-Za-z_]\w*+(?: \w++)?"?'
_HEADER_LINE = re.compile(rf"(?:{_COLUMN_NAME})?(?:[,;\t]{_COLUMN_NAME})++")
# A message may come from a worker process, where `spell_setting` does not know the caller.
_TEXT_FIELD_REMEDY = "Name the text's column in TEXT_FIELD (text_field in Python)."


class _Block(NamedTuple):
    text: str  # complete lines
    first_line_number: int = 1
    is_json: bool = False
    is_from_records: bool = False


def list_corpus_files(sources: Sequence[Location], *, excluded: Sequence[Location] = ()) -> list[epath.Path]:
    """Expands directories and globs.

    Args:
        sources: Each is a file, a directory, which is read recursively, or a path with `*`.
        excluded: Directories to skip, like run directories. A file that a source names exactly is never skipped.

    Returns:
        The distinct files, in the order of `sources` and sorted within each.

    Raises:
        UserError: A source has no file.
    """
    excluded_paths = {_get_real_path(make_path(directory)) for directory in excluded}

    def list_files(path: epath.Path) -> list[epath.Path]:
        if not path.is_dir():
            return [path] if path.exists() else []
        if _get_real_path(path) in excluded_paths or is_run_directory(path):
            return []
        return [file for child in path.iterdir() if not child.name.startswith(".") for file in list_files(child)]

    files = []
    for source in sources:
        matches = _expand_glob(make_path(source))
        if "*" in os.fspath(source):
            # A run's files are at most two levels down, in figures/ and steps/.
            ancestors = {path: (path.parent, path.parent.parent) for path in matches}
            run_directories = set(filter(is_run_directory, {*itertools.chain(*ancestors.values())}))
            matches = [path for path in matches if run_directories.isdisjoint(ancestors[path])]
        source_files = [file for path in matches for file in list_files(path)]
        if not source_files:
            raise UserError(f"There is no file at {source}, outside t5peek's own inputs and output. Check the path.")
        files += sorted(source_files)
    return list(dict.fromkeys(files))


def iterate_text_blocks(
    path: epath.Path, text_field: str, *, shard_index: int = 0, shard_count: int = 1
) -> Iterator[str]:
    """Streams a file of any size.

    Args:
        path: A text file or a table, gzipped or not.
        text_field: The column of a table that holds the text.
        shard_index: Selects the blocks whose index modulo `shard_count` is this.
        shard_count: The number of readers that divide the file between them.

    Yields:
        Blocks of complete lines, without WikiExtractor's markup.
    """
    for block in itertools.islice(_read_blocks(path, text_field), shard_index, None, shard_count):
        if "\0" in block.text:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, gzipped or not.")
        yield _remove_markup(_parse_json_lines(block, text_field, path) if block.is_json else block.text)


def read_passages(paths: Location | Sequence[Location], text_field: str = "text") -> list[str]:
    """Reads a corpus into memory.

    Args:
        paths: One or more sources, as for `list_corpus_files`.
        text_field: The column of a table that holds the text.

    Returns:
        The stripped, non-blank lines of text. Plain text keeps any markup, because stored digests depend on it.

    Raises:
        UserError: The corpus is empty or over `MAX_FILE_BYTES`, or a line is over `MAX_PASSAGE_CHARACTERS`.
    """
    sources = [paths] if isinstance(paths, str | os.PathLike) else paths
    name = ", ".join(map(str, sources))
    passages: list[str] = []
    byte_count = 0
    for path in list_corpus_files(sources):
        for block in _read_blocks(path, text_field):
            text = _parse_json_lines(block, text_field, path) if block.is_json else block.text
            if block.is_from_records:
                text = _remove_markup(text)
            byte_count += len(text.encode(errors="replace"))
            if byte_count > MAX_FILE_BYTES:
                raise UserError(f"{name} holds more than {MAX_FILE_BYTES >> 20} MiB of text. Give a part of it.")
            lines = [line.strip() for line in text.splitlines()]
            if any(len(line) > MAX_PASSAGE_CHARACTERS for line in lines):
                raise _build_long_line_error(path, MAX_PASSAGE_CHARACTERS)
            passages += filter(None, lines)
    if not passages:
        raise UserError(f"{name} is empty. Give a text file with a passage on each line.")
    return passages


def _get_real_path(path: epath.Path) -> str:
    return os.fspath(path) if is_bucket_path(path) else os.path.realpath(path)


def _expand_glob(path: epath.Path) -> list[epath.Path]:
    if "*" not in str(path):
        return [path]
    if "**" in path.name:
        raise UserError(f"{path}: ** is not supported. Give the directory, which is read recursively.")
    return [match for directory in _expand_glob(path.parent) for match in directory.glob(path.name)]


def _read_blocks(path: epath.Path, text_field: str) -> Iterator[_Block]:
    """Yields JSON Lines unparsed, so that each of several readers parses only its own blocks."""
    extension = get_extension(path)
    if extension in PARQUET_EXTENSIONS + EXCEL_EXTENSIONS:
        yield from _read_table_blocks(path, text_field)
        return
    with open_text(path, is_streamed=True) as file:
        start = file.read(_BLOCK_CHARACTERS).lstrip() + file.readline(MAX_LINE_CHARACTERS)
        is_json = extension in JSON_EXTENSIONS or bool(_JSON_RECORD_START.match(start))
        if _is_table(start, extension, text_field):
            yield from _read_table_blocks(path, text_field)
            return
        file.seek(0)
        line_number = 1
        while text := file.read(_BLOCK_CHARACTERS):
            line_remainder = file.readline(MAX_LINE_CHARACTERS)
            if len(line_remainder) == MAX_LINE_CHARACTERS:
                raise _build_long_line_error(path, MAX_LINE_CHARACTERS)
            text += line_remainder
            yield _Block(text, line_number, is_json, is_from_records=is_json)
            line_number += text.count("\n")


def _is_table(start: str, extension: str, text_field: str) -> bool:
    """Returns whether a file that begins with `start` is neither JSON Lines nor text without a header."""
    lines = start.strip().split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    if extension in JSON_EXTENSIONS:
        try:
            record = {name.lower(): value for name, value in json.loads(lines[0]).items()}
            return len(lines) < 2 and not isinstance(record.get(text_field.lower()), str)
        except (ValueError, AttributeError, RecursionError):
            return True
    if extension not in (".csv", ".tsv"):
        return False
    cells = {cell.strip(' "').lower() for line in lines for cell in re.split(r"[,;|\t]", line[:1000])}
    return text_field.lower() in cells or bool(_HEADER_LINE.fullmatch(lines[0]))


def _read_table_blocks(path: epath.Path, text_field: str) -> Iterator[_Block]:
    def find_column(names: Sequence[str]) -> int | None:
        return next((index for index, name in enumerate(names) if name.strip().lower() == text_field.lower()), None)

    expected = f"the column {text_field!r}. {_TEXT_FIELD_REMEDY}"
    schema = TableSchema(lambda names: int(find_column(names) is not None), expected, has_unquoted_cells=True)
    texts = []
    character_count = 0
    for names, values, origin, _ in iterate_records(path, schema, is_streamed=True):
        column = find_column(names)
        if column is None or isinstance(values[column], dict):
            raise UserError(f"{origin}: expected text in {expected} {describe_columns(names)}")
        for value in values[column] if isinstance(values[column], LIST_TYPES) else [values[column]]:
            texts.append("" if value is None else f"{format_scalar(value)}\n")
            character_count += len(texts[-1]) + 1
        if character_count >= _BLOCK_CHARACTERS:
            yield _Block("\n".join(texts), is_from_records=True)
            texts = []
            character_count = 0
    yield _Block("\n".join(texts), is_from_records=True)


def _build_long_line_error(path: epath.Path, max_characters: int) -> UserError:
    return UserError(f"{path} has a line of over {max_characters:,} characters. Put one passage on each line.")


def _parse_json_lines(block: _Block, text_field: str, path: epath.Path) -> str:
    texts = []
    for line_number, line in enumerate(block.text.split("\n"), block.first_line_number):
        if not line.strip():
            continue
        try:
            record = {name.lower(): value for name, value in json.loads(line.removeprefix("\ufeff")).items()}
            text = record[text_field.lower()]
            texts.append("" if text is None else text + "\n")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path}, line {line_number}: expected a JSON record with text in {text_field!r}. "
                f"Put one record on each line. {_TEXT_FIELD_REMEDY}"
            ) from error
    return "\n".join(texts)


def _remove_markup(text: str) -> str:
    return _DOCUMENT_TAG.sub("", text).replace("&amp;", "&")
