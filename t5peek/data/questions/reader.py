"""Reads question files."""

import functools
import re
from collections.abc import Sequence

from etils import epath

from t5peek.data.formats.tables import TableSchema, iterate_records
from t5peek.data.formats.text_files import get_extension
from t5peek.data.formats.values import parse_list
from t5peek.data.questions.columns import NamedColumns, describe_remedy, match_columns
from t5peek.data.questions.examples import Questions
from t5peek.data.questions.records import build_questions, check_question_count


def read_question_file(path: epath.Path, named_columns: NamedColumns = (), limit: int | None = None) -> Questions:
    """Reads a table of questions.

    Args:
        path: The file.
        named_columns: The columns that the user named. `column1`, `column2` and so on denote a table without a header.
        limit: No more rows are read after this many questions.

    Raises:
        UserError: The file is invalid, or its columns are ambiguous.
    """
    names = [name for _, name in named_columns if name]
    is_positional = bool(names) and all(re.fullmatch(r"column\d+", name) for name in names)
    # A table saves a nested record as a literal in one cell, so its header lacks the names within.
    nesting_names = {"translation", "requested_rewrite", *(name.split(".")[0] for name in names if "." in name)}

    def score_header(cells: Sequence[str]) -> int:
        by_field = match_columns(tuple(cells), named_columns).by_field
        if by_field["question"]:
            return len({index for indices in by_field.values() for index in indices})
        return int(not nesting_names.isdisjoint(cells))

    def name_columns(cells: Sequence[str]) -> Sequence[str]:
        if is_positional:
            return [f"column{index + 1}" for index in range(len(cells))] if len(cells) >= len(set(names)) else ()
        if len(cells) == 2 and parse_list(cells[1]) is not None:  # DPR's layout
            return ["question", "answers"]
        return ()

    expected = (
        f"the column {dict(named_columns)['question']!r}"
        if "question" in dict(named_columns)
        else "a column for the question"
    )
    remedy = f"{describe_remedy()} Without a header, they are column1, column2 and so on."
    check_row_count = functools.partial(check_question_count, source=str(path), limit=limit)
    schema = TableSchema(
        score_header,
        f"{expected}. {remedy}",
        name_columns,
        delimiters="\t" if is_positional and get_extension(path) != ".csv" else "",  # no header confirms a comma
        check_row_count=check_row_count,
    )
    records = (record for record in iterate_records(path, schema) if record.names != ("header",))  # MRQA's first line
    return build_questions(records, str(path), path.name, named_columns, limit)
