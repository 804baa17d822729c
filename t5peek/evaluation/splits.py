"""Keeps the questions that something is fitted or scored on apart from those that it is evaluated on."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.hashing import hash_content
from t5peek.common.progress import logger
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions, QuestionSource, load_questions
from t5peek.engine.model import Model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.evaluator import select_known_questions
from t5peek.evaluation.settings import EvaluationSettings
from t5peek.tokenization.prompts import TextCodec


class QuestionSplit(NamedTuple):
    """The questions of a study that masks units by their scores.

    Attributes:
        evaluated: The questions to answer under each mask.
        scored: Those to compute scores and refits on. It is `evaluated` itself if they are the same.
        overlap_count: The number of requested scoring questions that were removed because they are evaluated.
    """

    evaluated: Questions
    scored: Questions
    overlap_count: int


def split_questions(
    model: Model,
    questions: QuestionSource,
    score_questions: QuestionSource,
    settings: EvaluationSettings,
    step_cache: StepCache,
    *,
    only_known: bool,
    is_disjoint: bool,
) -> QuestionSplit:
    """Loads and checks the questions to evaluate on, and those to score on.

    Args:
        model: The unpruned model.
        questions: The questions to evaluate on.
        score_questions: Those to score on. None: `questions`, as in the paper, or half of them if `is_disjoint`.
        settings: The resolved answer length and metrics, and the seed.
        step_cache: Stores the pass that `only_known` needs.
        only_known: Whether to evaluate only the questions that `model` answers correctly.
        is_disjoint: Whether no evaluated question may be scored on, because something is fitted to the scored ones.

    Returns:
        The two sets.
    """
    evaluated = load_questions(questions)
    requested = None if score_questions is None else load_questions(score_questions)
    for question_set in filter(None, (evaluated, requested)):
        check_coverage(model.text, question_set, settings, needs_answers=True)
    if is_disjoint:
        setting = spell_setting("score_questions", "SCORE_TASK")
        evaluated, scored = hold_out_questions(model.text, evaluated, requested, seed=settings.seed, setting=setting)
    else:
        scored = evaluated if requested is None or _are_equal(model.text, requested, evaluated) else requested
    if only_known:
        evaluated = select_known_questions(model, evaluated, settings, step_cache)
    return QuestionSplit(evaluated, scored, len(requested) - len(scored) if requested else 0)


def hold_out_questions(
    text: TextCodec, questions: Questions, fit_questions: Questions | None, *, seed: int, setting: str
) -> tuple[Questions, Questions]:
    """Makes the evaluated and the fitted questions disjoint.

    Args:
        text: Has the prompt. Equal questions are distinct if another column in it differs, such as a passage.
        questions: The questions to evaluate on.
        fit_questions: Those to fit on, from which evaluated ones are removed. None splits `questions` in half.
        seed: Of that split.
        setting: The name of `fit_questions` in messages, from `spell_setting`.

    Returns:
        The questions to evaluate on, and those to fit on.
    """
    if fit_questions is None:
        # By text, so that duplicates fall on one side and the order does not matter.
        keys = questions.list_keys(text)
        shuffled = sorted(set(keys), key=lambda key: hash_content(seed, key))
        if len(shuffled) < 2:
            raise UserError("This needs at least two questions: some to fit on and others to evaluate on.")
        fitted_keys = set(shuffled[: len(shuffled) // 2])
        is_fitted = np.array([key in fitted_keys for key in keys])
        logger.info(f"Without {setting}, {is_fitted.sum():,} of the questions are fitted on, and the others evaluated.")
        return questions.select(np.flatnonzero(~is_fitted)), questions.select(np.flatnonzero(is_fitted))

    rows = [row for row, is_shared in enumerate(find_shared_questions(text, questions, fit_questions)) if not is_shared]
    if not rows:
        raise UserError(
            f"A fit is evaluated only on questions that it has not seen, and {setting} has only evaluated ones. "
            f"Give other questions, or leave {setting} and its split and limit unset to split the questions in two."
        )
    if removed_count := len(fit_questions) - len(rows):
        logger.info(f"Leaving out {removed_count:,} questions of {setting}, which are also among the evaluated ones.")
    return questions, fit_questions.select(rows)


def find_unfitted(texts: Sequence[str], evaluated_texts: Collection[str], *, seed: int) -> list[bool]:
    """Returns which normalised `texts` the split with `seed` cannot have fitted on, given some `evaluated_texts`."""
    lowest_evaluated_hash = min(hash_content(seed, text) for text in evaluated_texts)
    return [hash_content(seed, text) >= lowest_evaluated_hash for text in texts]


def find_shared_questions(text: TextCodec, evaluated: Questions, other: Questions) -> list[bool]:
    """Returns which of `other` are also in `evaluated`, comparing every column that the prompt of `text` uses."""
    evaluated_keys = set(evaluated.list_keys(text))
    return [key in evaluated_keys for key in dataclasses.replace(other, normalize=evaluated.normalize).list_keys(text)]


def _are_equal(text: TextCodec, first: Questions, second: Questions) -> bool:
    return first.digest == second.digest and first.digest_prompt_columns(text) == second.digest_prompt_columns(text)
