"""Decides which of a table's columns hold the question, the answers and the other fields."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from t5peek.common.arguments import list_names, spell_setting
from t5peek.common.errors import UserError
from t5peek.data.formats.tables import describe_columns
from t5peek.tokenization.prompts import normalize_column_name

ColumnsArgument = Mapping[str, str | Sequence[str]] | str | Sequence[str] | None
NamedColumns = tuple[tuple[str, str], ...]  # the (field, column name) pairs that a user set

FIELDS = ("question", "answer", "target", "type", "subject", "context")

_ANSWER = r"(?:(?:correct|right|gold|expected|accepted)[ _])?answer(?:s|\(s\))?(?:[ _.#-]*\d+)?"
_NESTED_ANSWER = rf"{_ANSWER}\.(?:text|aliases)"  # SQuAD's and TriviaQA's
_OTHER_ANSWER = r"(?:possible|golden|reference|true)[ _]answers?|ground[ _]truths?|answer[ _]text"
_MULTIPLE_CHOICE = (r"^answer[ _.#-]*\d", r"^(?:correct|right|gold)")  # together, the numbered ones may be distractors
# For each field, the first pattern that matches any column selects the columns.
_PATTERNS = {
    "question": (r"questions?|qtext|question\.text", r"requested_rewrite\.prompt", r"question[ _]text"),
    "answer": (_NESTED_ANSWER, _ANSWER, r"requested_rewrite\.target_true\.str"),
    "target": (r"target", rf"{_ANSWER}\.value"),
    "type": (r"type",),
    "subject": (r"subject", r"requested_rewrite\.subject"),
    "context": (r"contexts?", r"passages?|paragraphs?|story|article|document|ctxs\.text"),
}
# Names that mean a question and an answer only together. Alone, `source` or `label` may be metadata.
_PAIRS = (
    (r"questions?|qtext|question[ _.]text", _OTHER_ANSWER),
    (
        r"(?:inputs?|prompt|query|instruction|src|source)[ _]text|inputs?|prompt|query|instruction|src|q",
        rf"{_NESTED_ANSWER}|{_ANSWER}|{_OTHER_ANSWER}|output\.answer|(?:targets?|outputs?)(?:[ _]text)?"
        r"|completion|response|target_true|tgt|labels?|references?|a",
    ),
    (r"source", r"targets?|translation|references?"),
    (r"text|sentence", r"labels?|targets?|summary"),
    (r"document|article|dialogue", r"summary|highlights|abstract|targets?"),
)


class ColumnIndices(NamedTuple):
    """The interpretation of a header.

    Attributes:
        by_field: The indices of each field's columns. A field without a column has none.
        missing_names: The columns that a user named and the header lacks.
        ambiguous_field: A field that several differently named columns could hold, or "".
        subject_hint: The index of a column that holds the subject if the question contains its text.
    """

    by_field: dict[str, list[int]]
    missing_names: list[str]
    ambiguous_field: str
    subject_hint: int | None


def parse_named_columns(columns: ColumnsArgument) -> NamedColumns:
    """Validates `columns`: a dictionary, or `field=column` items in a list or a comma-separated string."""
    if isinstance(columns, Mapping):
        items = [f"{field}={name}" for field, names in columns.items() for name in list_names(names) or [""]]
    else:
        items = re.split(r",(?=[^,]*=)", columns) if isinstance(columns, str) else list_names(columns)
    pairs = []
    for item in items:
        field, separator, name = map(normalize_column_name, item.partition("="))
        field = field.removesuffix("s")
        if field not in FIELDS or not separator or (field == "question" and not name):
            raise UserError(
                f"{spell_setting('columns')} has {item!r}. Write FIELD=COLUMN, as in question=input,answer=output,"
                f" where FIELD is one of {', '.join(FIELDS)}."
            )
        pairs.append((field, name))
    return tuple(pairs)


def describe_remedy() -> str:
    """Returns the sentence that tells a user how to name columns."""
    return f"Name the columns in {spell_setting('columns')}, as in question=input,answer=output."


@lru_cache(maxsize=256)
def match_columns(header: tuple[str, ...], named_columns: NamedColumns) -> ColumnIndices:
    """Interprets the column names in `header`. `named_columns` take precedence, and missing ones match nothing."""
    names = [normalize_column_name(name) for name in header]
    named: dict[str, list[int]] = {}
    for field, name in named_columns:
        named.setdefault(field, []).extend(_find_named_column(names, name))
    if "answer" in named:  # a column that happens to be called `target` belongs to other answers
        named.setdefault("target", [])
    taken = {index for indices in named.values() for index in indices}

    def find_columns(*patterns: str) -> list[int]:
        for pattern in patterns:
            indices = [index for index, name in enumerate(names) if index not in taken and re.fullmatch(pattern, name)]
            if indices:
                return _drop_parents(indices, names)
        return []

    by_field = {field: named[field] if field in named else find_columns(*_PATTERNS[field]) for field in FIELDS}
    has_plain_answers = any(re.fullmatch(_ANSWER, names[index]) for index in by_field["answer"])
    ambiguous_field = ""
    answer_names = "\n".join(names[index] for index in by_field["answer"])
    if "answer" not in named and all(re.search(pattern, answer_names, re.MULTILINE) for pattern in _MULTIPLE_CHOICE):
        ambiguous_field = "answer"
    if not by_field["question"] and "question" not in named:
        pairs = [pair for pair in _PAIRS if "answer" in named or find_columns(pair[1])]
        by_field["question"] = find_columns("|".join(question for question, _ in pairs)) if pairs else []
        ambiguous_field = "question" if len(by_field["question"]) > 1 else ""
    if by_field["question"] and not (by_field["answer"] or by_field["target"] or "answer" in named):
        question_name = names[by_field["question"][0]]
        pairs = [pair for pair in _PAIRS if re.fullmatch(pair[0], question_name)]
        by_field["answer"] = find_columns("|".join(answer for _, answer in pairs)) if pairs else []
        ambiguous_field = ambiguous_field or ("answer" if len(by_field["answer"]) > 1 else "")
    if "answer" not in named:  # the first answer is the default target, so "answer" must precede "answer 2"
        by_field["answer"].sort(key=lambda index: float("".join(re.findall(r"\d", names[index])) or 0))
    if "context" not in named:
        by_field["context"] = [index for index in by_field["context"] if index not in by_field["question"]][:1]

    # PopQA's `subj` and SQuAD's `title`. Beside a plain answer column they would change the digests of stored runs.
    is_hinted = by_field["answer"] and not (has_plain_answers or by_field["subject"] or "subject" in named)
    hints = find_columns("subj", "title") if is_hinted else []
    missing_names = [name for _, name in named_columns if name and not _find_named_column(names, name)]
    return ColumnIndices(by_field, missing_names, ambiguous_field, hints[0] if hints else None)


def check_columns(header: tuple[str, ...], named_columns: NamedColumns, origin: str) -> ColumnIndices:
    """Returns `match_columns` of the same arguments. Raises `UserError`, for `origin`, unless that is conclusive."""
    indices = match_columns(header, named_columns)
    if indices.missing_names:
        problem = f"there is no column {indices.missing_names[0]!r}"
    elif indices.ambiguous_field:
        candidates = " or ".join(repr(header[index]) for index in indices.by_field[indices.ambiguous_field])
        problem = f"the {indices.ambiguous_field} could be in {candidates}"
    elif not indices.by_field["question"]:
        problem = "there is no column for the question"
    else:
        return indices
    raise UserError(f"{origin}: {problem}. {describe_remedy()} {describe_columns(header)}")


def _find_named_column(names: Sequence[str], name: str) -> list[int]:
    """A nested column such as `translation.en` is also called `en`, and `answers` means `answers.text`."""
    if not name:
        return []
    for candidates in ({f"{name}.text", f"{name}.aliases"} if re.fullmatch(_ANSWER, name) else set(), {name}):
        if indices := [index for index, other in enumerate(names) if other in candidates]:
            return indices
    indices = [index for index, other in enumerate(names) if other.endswith(f".{name}")]
    return indices if len(indices) == 1 else []


def _drop_parents(indices: Iterable[int], names: Sequence[str]) -> list[int]:
    """Prefers `answers.text` to the `answers` that contains it."""
    indices = list(indices)
    return [index for index in indices if not any(names[other].startswith(f"{names[index]}.") for other in indices)]
