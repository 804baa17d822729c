"""Chooses the metrics and the answer length that suit a task, where the user has not set them."""

import statistics
from collections.abc import Sequence

from t5peek.data import Example, Questions
from t5peek.evaluation.metrics import SHORT_ANSWER_METRICS, SUMMARY_METRICS, TRANSLATION_METRICS, is_wide_character
from t5peek.evaluation.settings import DecodingSettings, MetricSettings
from t5peek.tokenization.limits import DEFAULT_MAX_ANSWER_TOKENS, choose_limit_from_inputs, round_up_answer_limit
from t5peek.tokenization.prompts import TextCodec

_MIN_LONG_ANSWER_WORDS = 6  # the short answers of Natural Questions have at most 5
_MIN_SENTENCE_WORDS = 3  # of an answer that ends like a sentence
_SENTENCE_ENDINGS = tuple(".?!\u3002\uff01\uff1f")
_MIN_SUMMARY_COMPRESSION = 2.5  # input words for each answer word
# WebQuestions and TriviaQA have a few long answers, which should not slow every pass. `check_coverage` lists them.
_MAX_OUTLIER_FRACTION = 0.01


def resolve_settings[SettingsT: DecodingSettings](
    settings: SettingsT, text: TextCodec, questions: Questions, other_questions: Questions | None = None
) -> SettingsT:
    """Sets `metrics` and `max_answer_tokens` where they are None. Call it before selecting from the questions.

    Args:
        settings: A study's settings.
        text: The model's tokenizer and prompt.
        questions: The questions to evaluate on.
        other_questions: Further questions that the model answers, such as those to score on.

    Returns:
        The settings that the study runs with.
    """
    if isinstance(settings, MetricSettings) and settings.metrics is None:
        settings = settings.replace_values(metrics=choose_metrics(text, questions))
    if settings.max_answer_tokens is None:
        limits = [choose_answer_limit(text, item) for item in (questions, other_questions) if item]
        settings = settings.replace_values(max_answer_tokens=max(limits, default=DEFAULT_MAX_ANSWER_TOKENS))
    return settings


def choose_metrics(text: TextCodec, questions: Questions) -> tuple[str, ...]:
    """Returns the names of the metrics for short answers, translations or summaries, whichever `questions` have."""
    if not _has_free_text_answers(questions):
        return SHORT_ANSWER_METRICS
    ratios = [
        sum(map(_count_words, values.values())) / max(_count_answer_words(example), 1)
        for example, values in zip(questions, questions.list_prompt_values(text), strict=True)
        if example.answers
    ]
    return SUMMARY_METRICS if statistics.median(ratios) >= _MIN_SUMMARY_COMPRESSION else TRANSLATION_METRICS


def choose_answer_limit(text: TextCodec, questions: Questions) -> int:
    """Returns a `max_answer_tokens` that fits the accepted answers of `questions`, or without any their inputs."""
    answers = list({answer for example in questions for answer in example.answers})
    if not answers:
        prompt_ids = questions.encode_prompts(text)
        return choose_limit_from_inputs([row.input_ids or ids for row, ids in zip(questions, prompt_ids, strict=True)])
    lengths = dict(zip(answers, map(len, text.encode(answers)), strict=True))
    if _has_free_text_answers(questions):  # a good output may be longer than every reference
        return round_up_answer_limit(max(lengths.values()) * 3 // 2)
    shortest_lengths = [min(lengths[answer] for answer in row.answers) for row in questions if row.answers]
    long_count = sum(length > DEFAULT_MAX_ANSWER_TOKENS for length in shortest_lengths)
    if long_count <= _MAX_OUTLIER_FRACTION * len(shortest_lengths):
        return DEFAULT_MAX_ANSWER_TOKENS
    return round_up_answer_limit(max(shortest_lengths))


def _has_free_text_answers(questions: Questions) -> bool:
    """Returns whether most answers are sentences, which exact match cannot grade. Repeated ones are class labels."""
    labeled = [example for example in questions if example.answers]
    free_texts = {example.answers for example in labeled if _are_sentences(example.answers)}
    question_count = len({(example.question, example.answers) for example in labeled})
    return 2 * len(free_texts) > question_count


def _are_sentences(answers: Sequence[str]) -> bool:
    return all(
        _count_words(answer) >= (_MIN_SENTENCE_WORDS if answer.endswith(_SENTENCE_ENDINGS) else _MIN_LONG_ANSWER_WORDS)
        for answer in answers
    )


def _count_answer_words(example: Example) -> float:
    return min(map(_count_words, example.answers))


def _count_words(text: str) -> float:
    """Counts two East Asian characters as one word."""
    return max(len(text.split()), 0 if text.isascii() else sum(map(is_wide_character, text)) / 2)
