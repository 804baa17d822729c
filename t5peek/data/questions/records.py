"""Converts records, from a file or from Python, to examples."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.data.formats.tables import MAX_COLUMNS, Record, describe_columns
from t5peek.data.formats.values import (
    LIST_TYPES,
    list_texts,
    parse_list,
    parse_nested,
    parse_text_list,
    starts_like_text_list,
)
from t5peek.data.questions.columns import NamedColumns, check_columns, describe_remedy
from t5peek.data.questions.examples import MAX_QUESTIONS, Example, Questions
from t5peek.data.questions.metrics import normalize_squad, normalize_triviaqa
from t5peek.tokenization.prompts import normalize_column_name
from t5peek.tokenization.sentinels import replace_mask_token

_MAX_NESTING_DEPTH = 3
_GROUP_KEYS = ("paragraphs", "qas")  # SQuAD's lists of records that inherit their parent's fields
_NESTED_ANSWERS_START = re.compile(r"""\[?\{['"](text|answer_start|aliases)['"]:""")
_BARE_NUMBER = re.compile(r"Q?\d+[.)]?", re.IGNORECASE)


def build_questions(
    records: Iterable[Record | Example], source: str, name: str, named_columns: NamedColumns, limit: int | None
) -> Questions:
    """Builds an example for each record.

    Args:
        records: The records of one source. Examples pass through unchanged.
        source: Names the source in messages.
        name: The name of the result.
        named_columns: The columns that the user named.
        limit: No more records are read after this many examples.

    Raises:
        UserError: There are no records or too many, a record is invalid, or only some have answers.
    """
    examples: list[Example] = []
    unanswerable: list[Example] = []
    normalize = normalize_squad
    flat_records: Iterable[Record | Example] = (flat for record in records for flat in _expand_groups(record))
    if limit is None or limit > MAX_QUESTIONS:  # counting is several times faster than validating
        flat_records = list(islice(flat_records, MAX_QUESTIONS + 1))
        check_question_count(len(flat_records), source, limit)
    for record in flat_records:
        example = record if isinstance(record, Example) else _build_example(flatten_record(record), named_columns)
        (unanswerable if _is_unanswerable(example) else examples).append(example)
        if "answer.aliases" in example.columns:
            normalize = normalize_triviaqa
        if len(examples) == limit or len(unanswerable) > MAX_QUESTIONS:
            break

    if examples and unanswerable:
        message = f"{len(unanswerable):,} unanswerable questions of {name} are left out."
        warn_about_input(message, [example.origin for example in unanswerable])
    examples = examples or unanswerable[:limit]
    if not examples:
        raise UserError(f"{source} has no questions. Add some, or give another source.")
    unanswered = [example for example in examples if not example.answers]
    if 0 < len(unanswered) < len(examples):
        raise UserError(
            f"{unanswered[0].origin or source}: {unanswered[0].question!r:.80} has no answer, though others have."
            " Add one, or remove it."
        )
    if "question" not in dict(named_columns):
        _check_not_numbering(examples, source)
    return Questions(tuple(examples), name, normalize)


def check_question_count(count: int, source: str, limit: int | None) -> None:
    """Raises `UserError` if `limit` leaves more than `MAX_QUESTIONS` of the `count` questions in `source`."""
    if min(count, limit or count) > MAX_QUESTIONS:
        raise UserError(
            f"{source} has more than {MAX_QUESTIONS:,} questions. Set {spell_setting('limit')} to at most that."
        )


def _is_unanswerable(example: Example) -> bool:
    """SQuAD 2.0 has questions with an empty list of answer spans."""
    return not example.answers and not example.columns.keys().isdisjoint({"is_impossible", "answers.answer_start"})


def _check_not_numbering(examples: list[Example], source: str) -> None:
    names = examples[0].columns
    if len(names) > 2 and all(_BARE_NUMBER.fullmatch(example.question) for example in examples):
        raise UserError(
            f"{source}: the question column holds only numbers. {describe_remedy()} {describe_columns(names)}"
        )


def _expand_groups(record: Record | Example) -> Iterator[Record | Example]:
    if isinstance(record, Example) or all(key not in record.names for key in _GROUP_KEYS):
        yield record
        return
    parent = dict(zip(record.names, record.values, strict=True))
    key = next(key for key in _GROUP_KEYS if key in parent)
    children = parent.pop(key)
    is_group = isinstance(children, LIST_TYPES) and all(isinstance(child, Mapping) for child in children)
    if not is_group or "question" in parent:
        yield record
        return
    for number, child in enumerate(children, 1):
        origin = f"{record.origin}, {'question' if key == 'qas' else 'paragraph'} {number}"
        yield from _expand_groups(Record.from_mapping(parent | dict(child), origin))


def flatten_record(record: Record) -> Record:
    """Adds a column such as `answers.text` for each key of a nested dictionary, or of a list of dictionaries."""
    nested_columns: dict[str, Any] = {}
    for name, value in zip(record.names, record.values, strict=True):
        if not isinstance(value, str) or value.startswith(("{", "[")):
            _collect_nested(name, parse_nested(value), nested_columns, _MAX_NESTING_DEPTH)
    if len(record.names) + len(nested_columns) > MAX_COLUMNS:
        raise UserError(f"{record.origin} has more than {MAX_COLUMNS:,} fields. Drop the unused ones.")
    if not nested_columns:
        return record
    return record._replace(names=(*record.names, *nested_columns), values=[*record.values, *nested_columns.values()])


def _collect_nested(name: str, value: Any, columns: dict[str, Any], depth: int) -> None:
    if isinstance(value, LIST_TYPES) and len(value) and all(isinstance(item, dict) for item in value):
        transposed: dict[str, list[Any]] = {}
        for item in value:
            for key, child in item.items():
                transposed.setdefault(key, []).append(child)
        value = transposed
    if isinstance(value, dict) and depth:
        for key, child in value.items():
            columns[f"{name}.{key}"] = child
            _collect_nested(f"{name}.{key}", child, columns, depth - 1)


@lru_cache(maxsize=256)
def _normalize_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(normalize_column_name, names))


def _build_example(record: Record, named_columns: NamedColumns) -> Example:
    names, values, origin, is_text = record
    indices = check_columns(names, named_columns, origin)
    normalized_names = _normalize_names(names)
    answers: list[str] = []
    for index in indices.by_field["answer"]:
        answers += _list_answers(values[index], f"{origin}: {names[index]!r}", is_text)

    fields = {}
    for field in ("question", "target", "type", "subject"):
        texts: list[str] = []
        for index in indices.by_field[field]:
            texts += list_texts(values[index], f"{origin}: {names[index]!r}")
        if len(texts) > 1:
            raise UserError(f"{origin}: there is more than one {field}. Keep one. {describe_remedy()}")
        if texts:
            fields[field] = texts[0]
    if "question" not in fields:
        raise UserError(f"{origin}: the question is empty. Fill it in, or remove the record.")

    question = fields["question"]
    columns = dict(zip(normalized_names, values, strict=True))
    if _BARE_NUMBER.fullmatch(question) and not named_columns:  # a quiz numbers its rows under "Question"
        question = "".join(list_texts(columns.get("question text", columns.get("question_text")), origin)) or question
    if "requested_rewrite.prompt" in columns:  # CounterFact's template
        question = question.replace("{}", fields.get("subject", "{}"))
    if indices.subject_hint is not None and isinstance(hint := values[indices.subject_hint], str):
        subject = hint.replace("_", " ").strip()
        if _contains_words(question, subject):
            fields["subject"] = subject
    for index in indices.by_field["context"]:
        columns["context"] = values[index]
    if not answers and "target" in fields:
        answers = [fields["target"]]
    return Example(
        # Prompting replaces mask tokens too, but stored digests and result tables hold the replaced question.
        question=replace_mask_token(question),
        answers=tuple(answers),
        target=fields.get("target", answers[0] if answers else ""),
        type=fields.get("type"),
        subject=fields.get("subject"),
        # TriviaQA's `value` is the dataset's first answer, not a target that the user chose.
        is_target_fixed="target" in fields and "answer.value" not in columns,
        origin=origin,
        columns=columns,
    )


def _contains_words(text: str, words: str) -> bool:
    before, match, after = text.partition(words) if words else ("", "", "")
    return bool(match) and not (before[-1:].isalnum() or after[:1].isalnum())


def _list_answers(value: object, origin: str, is_text: bool) -> list[str]:
    """A string is one answer, unless it is a list literal."""
    if isinstance(value, dict):
        raise UserError(f"{origin} holds {value!r:.60}. {describe_remedy()} A nested one is written as answer.text.")
    if is_text and isinstance(value, str):
        items = parse_list(value)
        is_unparsed = _NESTED_ANSWERS_START.match(value) and parse_nested(value) is value
        if items is None and (starts_like_text_list(value) or is_unparsed):
            raise UserError(f"{origin}: {value!r:.60} is a malformed list. Write it as ['one', 'two'].")
        return list_texts(value if items is None else items, origin)
    return list_texts([] if isinstance(value, str) and value == "[]" else parse_text_list(value), origin)
