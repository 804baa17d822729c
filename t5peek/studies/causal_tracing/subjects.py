"""Finds each question's subject, and the input tokens that spell it."""

import re
from collections.abc import Sequence

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import NoCorrectAnswersError, UserError
from t5peek.data import Questions
from t5peek.data.entities import DEFAULT_PIPELINE, find_subjects, is_pipeline_available
from t5peek.engine.model_spec import ModelSpec
from t5peek.evaluation.examples import tokenize_questions
from t5peek.studies.causal_tracing.config import MAX_EXACT_TOKENS, TraceSettings
from t5peek.tokenization.tokenizer import Tokenizer


def locate_subjects(
    model: ModelSpec, questions: Questions, settings: TraceSettings
) -> tuple[list[str | None], list[range]]:
    """Finds the subjects, and checks that the questions can be traced.

    Args:
        model: A model or its plan.
        questions: Those without a subject field get one from `find_subjects`.
        settings: Has the methods and the spaCy pipeline.

    Returns:
        Each question's subject, and its token positions, which are empty if the question does not contain it.

    Raises:
        UserError: A question is too long for exact tracing.
        NoCorrectAnswersError: No question contains its subject.
    """
    inputs = [example.inputs for example in tokenize_questions(model, questions, needs_answers=False)]
    max_length = max(map(len, inputs))
    if "exact" in settings.methods and max_length > MAX_EXACT_TOKENS:
        raise UserError(
            f"A question has {max_length} tokens, and exact tracing takes at most {MAX_EXACT_TOKENS}. "
            f"Shorten it, or set {spell_setting('methods')} to first_order."
        )
    unlabeled = [example.question for example in questions if not example.subject]
    inferred = dict(zip(unlabeled, find_subjects(unlabeled, settings.spacy), strict=True)) if unlabeled else {}
    subjects = [example.subject or inferred[example.question] for example in questions]
    spans = [
        find_subject_tokens(token_ids, subject or "", example.question, model.text.required_tokenizer)
        for token_ids, subject, example in zip(inputs, subjects, questions, strict=True)
    ]
    if any(spans):
        return subjects, spans

    cause = f"The subject {subjects[0]!r} is not in" if subjects[0] else "No subject was found in"
    cause += f" {questions[0].question!r}"
    if len(questions) > 1:
        cause += f", and none of the other {len(questions) - 1:,} questions has a usable one"
    remedy = f"Give complete words of the question in {spell_setting('subject')}, or in a file's subject field"
    if not subjects[0] and not is_pipeline_available(settings.spacy):
        remedy += f"; or, to detect subjects, run `python -m spacy download {DEFAULT_PIPELINE}`"
    raise NoCorrectAnswersError(f"{cause}. {remedy}.")


def find_subject_tokens(token_ids: Sequence[int], subject: str, question: str, tokenizer: Tokenizer) -> range:
    """Locates the first mention of a subject, in any letter case.

    Args:
        token_ids: The question inside its prompt.
        subject: The words to find.
        question: Without the prompt, whose own words are not searched.
        tokenizer: The one that gave `token_ids`.

    Returns:
        The token positions of the mention, which are empty if there is none.
    """
    text = tokenizer.decode(token_ids)
    subject, question = (tokenizer.decode(ids).strip() for ids in tokenizer.encode([subject, question]))
    pattern = re.compile(rf"(?<!\w){re.escape(subject)}(?!\w)", re.IGNORECASE)
    match = pattern.search(text, max(text.rfind(question), 0))
    if not match or not subject:
        return range(0)
    prefixes = [tokenizer.decode(token_ids[: index + 1]) for index in range(len(token_ids))]
    # With byte tokens, a prefix can end inside a character, which decodes to U+FFFD.
    start = next(index for index, prefix in enumerate(prefixes) if len(prefix) > match.start())
    end = next(index for index, prefix in enumerate(prefixes) if prefix.startswith(text[: match.end()]))
    return range(start, end + 1)
