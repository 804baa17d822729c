"""Limits on the length of a text, in tokens."""

import math
from collections.abc import Sequence

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input

TRAINING_LENGTH = 512  # the length that T5 was trained on
DEFAULT_MAX_INPUT_TOKENS = 2048
INPUT_TOKENS_CEILING = 32_768
DEFAULT_MAX_ANSWER_TOKENS = 32  # for short answers, and the least that is chosen for any task
ANSWER_TOKENS_CEILING = 2048  # also of a target


def check_input_length(token_ids: Sequence[int], description: str, max_input_tokens: int) -> None:
    """Raises `UserError` if `token_ids`, which `description` names in the message, is over `max_input_tokens` long."""
    if len(token_ids) > max_input_tokens:
        raise UserError(
            f"{description} has {len(token_ids):,} tokens, and the limit is {max_input_tokens:,}. Raise "
            f"{spell_setting('max_input_tokens')}, which takes more memory, or shorten the text."
        )


def check_answer_length(token_ids: Sequence[int], description: str) -> None:
    """Raises `UserError` if `token_ids`, which `description` names in the message, is too long for a target."""
    if len(token_ids) > ANSWER_TOKENS_CEILING:
        raise UserError(
            f"{description} has {len(token_ids):,} tokens, and the limit is {ANSWER_TOKENS_CEILING:,}. Shorten it or "
            "remove it."
        )


def round_up_answer_limit(token_count: int) -> int:
    """Returns the `max_answer_tokens` for answers of `token_count` tokens: a multiple of 16 within its range."""
    return min(max(16 * math.ceil(token_count / 16), DEFAULT_MAX_ANSWER_TOKENS), ANSWER_TOKENS_CEILING)


def choose_limit_from_inputs(inputs: Sequence[Sequence[int]]) -> int:
    """Returns a `max_answer_tokens` that fits a translation or a summary of each of the tokenised `inputs`."""
    return round_up_answer_limit(min(2 * max(map(len, inputs), default=0), TRAINING_LENGTH))


def warn_about_truncated_answers(origins: Sequence[str], answer_count: int, max_answer_tokens: int) -> None:
    """Warns if there are any `origins`: the questions, of `answer_count`, whose answers reached `max_answer_tokens`."""
    if origins:
        message = f"{len(origins):,} of {answer_count:,} answers were cut off at {max_answer_tokens} tokens."
        warn_about_input(f"{message} For longer ones, raise {spell_setting('max_answer_tokens')}.", origins)
