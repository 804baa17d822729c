"""Loads questions from a list, a DataFrame, a file or a seqio Task."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from t5peek.common.arguments import check_limit, spell_setting
from t5peek.common.constants import DEMO_TASK
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path
from t5peek.data.formats.tables import TABLE_EXTENSIONS, UNSUPPORTED_EXTENSIONS, Record
from t5peek.data.formats.text_files import DEMO_DIRECTORY
from t5peek.data.questions.columns import ColumnsArgument, NamedColumns, parse_named_columns
from t5peek.data.questions.examples import TEST_SPLIT, Example, Questions
from t5peek.data.questions.metrics import compute_answer_metrics, get_normalizer
from t5peek.data.questions.reader import read_question_file
from t5peek.data.questions.records import build_questions

QuestionSource = str | os.PathLike[str] | Iterable[object] | None

_TASK_NAME = re.compile(r"[\w.:#]+")  # the characters that seqio allows


def load_questions(
    source: QuestionSource = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    normalization: str | None = None,
    columns: ColumnsArgument = None,
) -> Questions:
    """Loads questions, with their answers if the source has any.

    Args:
        source: A question file, a seqio Task's name, a DataFrame, or a list of strings, (question, answers) pairs,
            dicts or `Example`s. The default is the built-in set.
        split: The Task's split. The default is "test", or the Task's only split.
        limit: Keeps only this many examples from the start.
        normalization: "squad" or "triviaqa". Overrides how the source compares answers.
        columns: The columns that hold the fields `question`, `answer`, `target`, `type`, `subject` and `context`, as
            `{"question": "en", "answer": "de"}` or "question=en,answer=de". By default, their names decide.

    Returns:
        The examples in source order.

    Raises:
        UserError: The source is missing, empty or invalid.
    """
    named_columns = parse_named_columns(columns)
    is_task = isinstance(source, str) and is_task_name(source)
    if named_columns and (is_task or isinstance(source, Questions)):
        raise UserError(
            f"{spell_setting('columns')} is for files, lists and DataFrames, not for {source!r}. Leave it out."
        )
    if isinstance(source, str) and is_task:
        from t5peek.data.seqio_tasks.reader import read_task_questions  # seqio takes seconds to import

        return read_task_questions(source, split=split, limit=limit, normalization=normalization)

    check_limit(limit)
    questions = _read_source(DEMO_TASK if source is None else source, named_columns, limit)
    if split not in (None, TEST_SPLIT):
        raise UserError(
            f"{questions.name} has no split {split!r}: all of it is the {TEST_SPLIT!r} split."
            f" Leave {spell_setting('split')} out."
        )
    return dataclasses.replace(questions, normalize=get_normalizer(normalization, questions.normalize))[:limit]


def attach_answer_metrics(questions: Questions) -> Questions:
    """Returns `questions` with a closed-book Task's metrics, so that files and Tasks give the same result columns."""
    if not questions[0].answers:
        return questions

    def score_predictions(indices: Sequence[int], predictions: Sequence[str], _: Sequence[float]) -> dict[str, float]:
        answers = [questions[index].answers for index in indices]
        return compute_answer_metrics(answers, predictions, normalize=questions.normalize)

    return dataclasses.replace(questions, scorer=score_predictions, selected_indices=None)


def is_task_name(source: str) -> bool:
    """Returns whether `source` names a seqio Task, rather than a file or the built-in questions."""
    has_extension = source.lower().removesuffix(".gz").endswith(TABLE_EXTENSIONS + UNSUPPORTED_EXTENSIONS)
    return source != DEMO_TASK and not has_extension and bool(_TASK_NAME.fullmatch(source))


def _read_source(source: object, named_columns: NamedColumns, limit: int | None) -> Questions:
    match source:
        case Questions():
            return source
        case str() if source == DEMO_TASK:
            questions = read_question_file(DEMO_DIRECTORY / "questions.jsonl", named_columns, limit)
            return dataclasses.replace(questions, name=DEMO_TASK)
        case str() | os.PathLike():
            return read_question_file(make_path(source), named_columns, limit)
        case pd.DataFrame():
            names = tuple(map(str, source.columns))
            rows = enumerate(source.itertuples(index=False, name=None), 1)
            frame_records = (Record(names, row, f"item {number} of the list") for number, row in rows)
            return build_questions(frame_records, "The list", "list", named_columns, limit)
        case Iterable() if not isinstance(source, Mapping):
            records = (_to_record(item, f"item {number} of the list") for number, item in enumerate(source, 1))
            return build_questions(records, "The list", "list", named_columns, limit)
    raise UserError(f"Cannot take questions from a {type(source).__name__}. Give a list, a file or a Task's name.")


def _to_record(item: object, origin: str) -> Record | Example:
    match item:
        case Example():
            return item
        case str():
            return Record(("question",), [item], origin)
        case Mapping():
            return Record.from_mapping(item, origin)
        case [question, answers]:
            return Record(("question", "answers"), [question, answers], origin)
    raise UserError(f"{origin}: {item!r:.60} is not a question. Give a string, a (question, answers) pair or a dict.")
