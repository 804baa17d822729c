"""Counts the text that a model's vocabulary or the length limit excludes, and rejects input that is mostly that."""

import collections
import itertools
from collections.abc import Sequence

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.data import Example, Questions
from t5peek.data.questions.metrics import canonicalize_text, is_exact_match
from t5peek.evaluation.metrics import EXACT_MATCH
from t5peek.evaluation.settings import DecodingSettings
from t5peek.tokenization.prompts import TextCodec
from t5peek.tokenization.tokenizer import Tokenizer

_ENCODING_BATCH_SIZE = 1000  # the ids of a whole corpus would not fit in memory as lists
_REMEDY = "Use a model whose vocabulary covers this text, or remove that text."


def check_coverage(text: TextCodec, questions: Questions, settings: DecodingSettings, *, needs_answers: bool) -> str:
    """Warns about questions that the model cannot read or can never answer correctly.

    Args:
        text: The model's tokenizer and prompt.
        questions: The questions to check.
        settings: The resolved answer length and metrics.
        needs_answers: Whether the study depends on correct answers, unless its metrics need none.

    Returns:
        A sentence with the counts, for the report.

    Raises:
        UserError: Over half of the questions are unreadable, none can be answered correctly, or with `needs_answers`
            over half cannot.
    """
    tokenizer, origins, count = text.required_tokenizer, questions.origins, len(questions)
    question_texts = [example.question for example in questions]
    prompt_ids = questions.encode_prompts(text)
    with_unknown = [
        origin
        for origin, example, token_ids in zip(origins, questions, prompt_ids, strict=True)
        if tokenizer.unknown_id in (example.input_ids or token_ids)
    ]
    if with_unknown:
        check_readable(tokenizer, question_texts, f"questions of {questions.name}")

    _check_prompt_columns(text, questions)

    max_answer_tokens, is_exact = settings.answer_limit, settings.task_metric is EXACT_MATCH
    lengths: list[int | None] = [0] * count
    if settings.needs_answers:
        lengths = _measure_shortest_answers(tokenizer, questions, is_exact=is_exact)
    unwritable = [origin for origin, length in zip(origins, lengths, strict=True) if length is None]
    too_long = [origin for origin, length in zip(origins, lengths, strict=True) if (length or 0) > max_answer_tokens]
    of_questions = f"of the {count:,} questions of {questions.name}"
    if len(unwritable) == count or (needs_answers and 2 * len(unwritable) > count):
        raise UserError(
            f"{len(unwritable):,} {of_questions} have only answers with characters outside the model's vocabulary, so "
            f"it can never answer them correctly. The first is {unwritable[0]}. {_REMEDY}"
        )
    setting = spell_setting("max_answer_tokens")
    problems = {
        "have characters outside the model's vocabulary, which it reads as the unknown token.": with_unknown,
        "cannot be answered correctly: every answer has characters outside the model's vocabulary.": unwritable,
        f"cannot be answered correctly: every answer is over {max_answer_tokens} tokens. Raise {setting}.": too_long,
    }
    for problem, affected in problems.items():
        if affected:
            warn_about_input(f"{len(affected):,} {of_questions} {problem}", affected)
    return (
        f"{len(with_unknown):,} of {count:,} questions have unknown tokens; {len(unwritable):,} have no answer that "
        f"the vocabulary can write; {len(too_long):,} have none within {setting}={max_answer_tokens}"
    )


def check_readable(tokenizer: Tokenizer, texts: Sequence[str], description: str) -> list[str]:
    """Returns the distinct `texts` that have unknown tokens. Raises `UserError` if over half are unreadable.

    A text is unreadable if it loses over half of its letters and digits, or gets the token ids of a different text.
    `description` names the texts in the message.
    """
    ids_by_text: dict[str, tuple[int, ...]] = {}
    for batch in itertools.batched(dict.fromkeys(texts), _ENCODING_BATCH_SIZE):
        pairs = zip(batch, tokenizer.encode(batch), strict=True)
        ids_by_text |= {text: tuple(ids) for text, ids in pairs if tokenizer.unknown_id in ids}
    texts_by_ids = collections.defaultdict(set)
    for text, ids in ids_by_text.items():
        texts_by_ids[ids].add(canonicalize_text(text))
    distinct_unreadable = {
        text
        for text, ids in ids_by_text.items()
        if len(texts_by_ids[ids]) > 1 or 2 * _count_letters(tokenizer.decode(ids)) < _count_letters(text)
    }
    unreadable = [text for text in texts if text in distinct_unreadable]
    if 2 * len(unreadable) > len(texts):
        raise UserError(
            f"The model cannot read {len(unreadable):,} of the {len(texts):,} {description}: their characters are "
            f"outside its vocabulary and become unknown tokens. {unreadable[0]!r:.60} is read as "
            f"{tokenizer.decode(ids_by_text[unreadable[0]]).strip()!r:.60}. {_REMEDY}"
        )
    return list(ids_by_text)


def check_texts(tokenizer: Tokenizer, texts: Sequence[str], description: str) -> int:
    """Returns the length of `check_readable` with the same arguments, and warns if that is above 0."""
    affected = check_readable(tokenizer, texts, description)
    if affected:
        message = (
            f"{len(affected):,} of the {len(set(texts)):,} distinct {description} have characters outside the model's "
            "vocabulary, which it reads as the unknown token."
        )
        warn_about_input(message, [f"{text!r:.60}" for text in affected])
    return len(affected)


def _check_prompt_columns(text: TextCodec, questions: Questions) -> None:
    """Warns about passages that the prompt leaves out, and about placeholders that are filled with nothing."""
    origins_by_problem = collections.defaultdict(list)
    setting = spell_setting("prompt")
    for origin, example, values in zip(questions.origins, questions, questions.list_prompt_values(text), strict=True):
        if example.has_passage and not any(example.columns.get(name) is example.columns["context"] for name in values):
            problem = (
                f"have a passage that {setting} leaves out, so they are asked closed-book. "
                f"To include it, set {setting} "
                "to 'question: {question} context: {context}'."
            )
            origins_by_problem[problem].append(origin)
        for name, value in values.items():
            if not value:
                origins_by_problem[f"have no text for the placeholder {{{name}}} of {setting}."].append(origin)
    for problem, origins in origins_by_problem.items():
        warn_about_input(f"{len(origins):,} of the {len(questions):,} questions of {questions.name} {problem}", origins)


def _count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _measure_shortest_answers(tokenizer: Tokenizer, questions: Questions, *, is_exact: bool) -> list[int | None]:
    """Returns the token count of each question's shortest writable answer: 0 without answers, None if none is.

    Unless `is_exact`, an answer gets partial credit, and is writable if the vocabulary has half of its letters.
    """
    answers = list({answer for example in questions for answer in example.answers})
    lengths: dict[str, int] = {}
    for answer, token_ids in zip(answers, tokenizer.encode(answers), strict=True):
        if tokenizer.unknown_id not in token_ids:
            lengths[answer] = len(token_ids) - 1
            continue
        if not is_exact and 2 * _count_letters(tokenizer.decode(token_ids)) >= _count_letters(answer):
            lengths[answer] = len(token_ids) - 1
            continue
        # Grading ignores letter case and punctuation, so an answer may be correct without its unknown characters.
        for variant_ids in tokenizer.encode([answer, answer.lower(), answer.upper()]):
            known_ids = [token for token in variant_ids if token != tokenizer.unknown_id]
            if is_exact_match(tokenizer.decode(known_ids), [answer], questions.normalize):
                lengths.setdefault(answer, len(known_ids) - 1)

    def get_shortest_length(example: Example) -> int | None:
        return min((lengths[answer] for answer in example.answers if answer in lengths), default=None)

    return [get_shortest_length(example) if example.answers else 0 for example in questions]
