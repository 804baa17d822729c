"""Reads edits, in t5peek's layout, zsRE's or CounterFact's; and the built-in questions that editing uses."""

import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import pandas as pd

from t5peek.common.arguments import check_limit, spell_setting
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path
from t5peek.data.formats.tables import Record, TableSchema, describe_columns, iterate_records
from t5peek.data.formats.text_fields import read_text_fields
from t5peek.data.formats.text_files import DEMO_DIRECTORY
from t5peek.data.formats.values import list_texts, parse_text_list
from t5peek.data.questions.records import flatten_record

MAX_EDITS = 10_000
_DIRECTORY = DEMO_DIRECTORY / "editing"
_NESTED_COLUMN = "requested_rewrite"  # CounterFact's
_ZSRE_PREFIX = "nq question: "  # a prompt, which the model's own replaces
# For each field of `Edit`, the first pattern that matches any column selects the columns.
_PATTERNS = {
    "question": (r"questions?", r"src|(requested_rewrite\.)?prompt"),
    "subject": (r"subjects?", r"requested_rewrite\.subject"),
    "new_answer": (r"new_?answers?", r"(requested_rewrite\.)?target_new\.str", r"alt|target_new"),
    "old_answers": (r"old_?answers?", r"(requested_rewrite\.)?target_true\.str", r"answers?|ground_truth|target_true"),
    "paraphrases": (r"paraphrases?(_?\d+)?|rephrase(_prompt)?|paraphrase_prompts",),
    "same_subject": (r"same_?subject(_?\d+)?",),
    "other_subject": (r"other_?subject(_?\d+)?|locality_prompt|neighborhood_prompts",),
    "unrelated": (r"unrelated(_?\d+)?|loc",),
}
_SINGLE_FIELDS = ("question", "subject", "new_answer")


@dataclasses.dataclass(frozen=True)
class Edit:
    """One fact to change. The fields from `old_answers` on are used only to evaluate.

    Attributes:
        question: Without the model's prompt.
        subject: The words of `question` that it is about.
        new_answer: Empty to erase the fact.
        old_answers: What erasing must remove. Without any, it is the model's own answer.
        paraphrases: Rewordings of `question`, which should get the new answer too.
        same_subject: Other questions about `subject`, whose answers should not change.
        other_subject: The same question about other subjects, likewise.
        unrelated: Any other questions, likewise.
        origin: Locates the edit in messages, as in "a.csv, line 2".
    """

    question: str
    subject: str
    new_answer: str = ""
    old_answers: tuple[str, ...] = ()
    paraphrases: tuple[str, ...] = ()
    same_subject: tuple[str, ...] = ()
    other_subject: tuple[str, ...] = ()
    unrelated: tuple[str, ...] = ()
    origin: str = dataclasses.field(default="", compare=False)


type EditSource = str | os.PathLike[str] | pd.DataFrame | Iterable[Edit | Mapping[str, Any] | Sequence[str | None]]


class RelationTemplates(NamedTuple):
    """Built-in wordings of one relation, with `[X]` for the subject. They are model-written.

    Attributes:
        relation: Its name.
        subject_type: The kind of subject that it applies to.
        keywords: The starts of words that a question under this relation is likely to have.
        nouns: Its names in a question.
        fitting: The wordings that statistics are computed on, besides `list_noun_wordings`.
        evaluation: Other wordings, for locality questions.
    """

    relation: str
    subject_type: str
    keywords: list[str]
    nouns: list[str]
    fitting: list[str]
    evaluation: list[str]

    def list_noun_wordings(self) -> list[str]:
        """Returns each of `nouns` in each built-in sentence frame, such as "What is the [R] of [X]?"."""
        wordings = [frame.replace("[R]", noun) for frame in _load_frames() for noun in self.nouns]
        return [wording for wording in wordings if wording not in (*self.fitting, *self.evaluation)]


def load_edits(source: EditSource | None = None, limit: int | None = None) -> list[Edit]:
    """Reads edits.

    Args:
        source: A table file; a DataFrame; or a list of dictionaries or of `(question, subject, new_answer)` tuples.
            None gives the built-in edits.
        limit: Only this many rows are read.

    Raises:
        UserError: A row is invalid, or there are none or too many.
    """
    check_limit(limit)
    source = _DIRECTORY / "edits.tsv" if source is None else source
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The list"
    records = list(itertools.islice(_iterate_source(source), min(limit or MAX_EDITS + 1, MAX_EDITS + 1)))
    if not records:
        raise UserError(f"{name} has no edits. Add rows with a question, a subject and a new_answer.")
    if len(records) > MAX_EDITS:
        raise UserError(f"{name} has more than {MAX_EDITS:,} edits. Split it, or set {spell_setting('limit')}.")
    records = [flatten_record(record) if isinstance(record, Record) else record for record in records]
    edits = [_build_edit(record) if isinstance(record, Record) else record for record in records]
    _check_answer_column({record.names for record in records if isinstance(record, Record)}, name)
    return edits


@functools.cache
def load_templates() -> list[RelationTemplates]:
    """Returns the built-in relations."""
    lines = (_DIRECTORY / "relations.jsonl").read_text(encoding="utf-8").splitlines()
    return [RelationTemplates(**json.loads(line)) for line in lines]


@functools.cache
def load_subjects(use: Literal["fitting", "evaluation"]) -> dict[str, str]:
    """Returns the type of each built-in subject that is reserved for `use`."""
    rows = read_text_fields(_DIRECTORY / "subjects.tsv", ["subject", "subject_type", "use"])
    return {subject: subject_type for (subject, subject_type, row_use), _ in rows if row_use == use}


def load_general_text() -> list[str]:
    """Returns the built-in passages, which are model-written and unlike the built-in questions."""
    return (_DIRECTORY / "general.txt").read_text(encoding="utf-8").splitlines()


@functools.cache
def _load_frames() -> list[str]:
    return (_DIRECTORY / "frames.txt").read_text(encoding="utf-8").splitlines()


def _iterate_source(source: object) -> Iterator[Record | Edit]:
    if isinstance(source, str | os.PathLike):
        schema = TableSchema(_score_header, "the columns question, subject and new_answer. Add one.")
        yield from iterate_records(make_path(source), schema)
        return
    if isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    if not isinstance(source, Iterable) or isinstance(source, Mapping):
        raise UserError(f"Cannot take edits from a {type(source).__name__}. Give a list, a DataFrame or a file.")
    for number, item in enumerate(source, 1):
        origin = f"item {number} of the list"
        match item:
            case Edit():
                yield dataclasses.replace(item, origin=item.origin or origin)
            case Mapping():
                yield Record.from_mapping(item, origin)
            case [_, _, _]:
                yield Record(_SINGLE_FIELDS, item, origin)
            case _:
                raise UserError(f"{origin}: {item!r:.60} is not an edit. Give (question, subject, new_answer).")


@functools.lru_cache(maxsize=256)
def _match_columns(header: tuple[str, ...]) -> dict[str, list[int]]:
    names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]
    columns = {}
    for field, patterns in _PATTERNS.items():
        matches = ([index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns)
        columns[field] = next(filter(None, matches), [])
    return columns


def _score_header(cells: Sequence[str]) -> int:
    columns = _match_columns(tuple(cells))
    return sum(map(bool, columns.values())) if columns["question"] else int(_NESTED_COLUMN in cells)


def _build_edit(record: Record) -> Edit:
    fields: dict[str, Any] = {}
    for field, indices in _match_columns(record.names).items():
        texts = [
            text.replace("\xa0", " ")
            for index in indices
            for text in list_texts(parse_text_list(record.values[index]), f"{record.origin}: {record.names[index]!r}")
        ]
        fields[field] = tuple(dict.fromkeys(texts))
    for field in _SINGLE_FIELDS:
        if len(fields[field]) > 1:
            raise UserError(f"{record.origin}: there is more than one {field}. Keep one.")
        if not fields[field] and field != "new_answer":
            raise UserError(
                f"{record.origin}: there is no {field}. Each edit needs one. {describe_columns(record.names)}"
            )
        fields[field] = "".join(fields[field])
    fields["question"] = fields["question"].replace("{}", fields["subject"])  # CounterFact's template
    fields["unrelated"] = tuple(text.removeprefix(_ZSRE_PREFIX) for text in fields["unrelated"])
    return Edit(**fields, origin=record.origin)


def _check_answer_column(headers: set[tuple[str, ...]], source_name: str) -> None:
    """If the new answers were in a column of another name, every row would erase its fact."""
    if any(_match_columns(header)["new_answer"] for header in headers):
        return
    for header in sorted(headers):
        columns = _match_columns(header)
        recognized = {index for field, indices in columns.items() if field != "old_answers" for index in indices}
        if any(name and index not in recognized for index, name in enumerate(header)):
            raise UserError(
                f"{source_name} has no column new_answer. Rename the column of the new answers, or add an empty one to "
                f"erase the facts. {describe_columns(header)}"
            )
