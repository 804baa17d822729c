"""Reads the columns of a table that have fixed names and hold text."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from etils import epath

from t5peek.common.errors import UserError
from t5peek.data.formats.tables import TableSchema, describe_columns, iterate_records
from t5peek.data.formats.values import list_texts, parse_text_list

# ParaRel's and LAMA's names, and PopQA's, which apply where a table lacks the field's own name.
_FIELD_ALIASES = {"subject": ("sub_label", "subj"), "object": ("obj_label", "obj"), "pattern": ("template",)}


def read_text_fields(
    path: epath.Path,
    fields: Sequence[str],
    *,
    nullable_fields: Collection[str] = (),
    optional_fields: Collection[str] = (),
    list_field: str = "",
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Reads fields that hold one text each.

    Args:
        path: A table file.
        fields: The column names, in lower case.
        nullable_fields: Those of `fields` that may be empty.
        optional_fields: Those of `fields` that may be empty or absent.
        list_field: The one of `fields` that may hold a list, which gives a row for each item.

    Yields:
        A row's text in each of `fields`, and the row's origin.
    """
    required_fields = [field for field in fields if field not in optional_fields]
    requirement = f"the columns {', '.join(required_fields)}."

    def score_header(names: Sequence[str]) -> int:
        return len(required_fields) if all(_find_columns(names, field) for field in required_fields) else 0

    schema = TableSchema(score_header, f"{requirement} Add one.", has_unquoted_cells=True)
    for names, values, origin, _ in iterate_records(path, schema):
        row = []
        for field in fields:
            columns = _find_columns(names, field)
            cells = [parse_text_list(values[column]) if field == list_field else values[column] for column in columns]
            texts = list(dict.fromkeys(text for cell in cells for text in list_texts(cell, f"{origin}: {field!r}")))
            if len(texts) > 1 and field != list_field:
                raise UserError(f"{origin}: {field!r} holds several texts. Keep one.")
            if not texts and field in required_fields and not (columns and field in nullable_fields):
                raise UserError(
                    f"{origin}: there is no {field}. Each row needs {requirement} {describe_columns(names)}"
                )
            row.append([text.replace("\xa0", " ") for text in texts] or [""])
        for texts_of_row in itertools.product(*row):
            yield texts_of_row, origin


def _find_columns(names: Sequence[str], field: str) -> list[int]:
    normalized_names = [name.strip().lower() for name in names]
    for alias in (field, *_FIELD_ALIASES.get(field, ())):
        if alias in normalized_names:
            return [column for column, name in enumerate(normalized_names) if name == alias]
    return []
