"""Cloze questions, in which a sentinel such as `<extra_id_0>` marks the span to fill."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from t5peek.common.errors import UserError
from t5peek.tokenization.tokenizer import Tokenizer

SENTINEL_PREFIX = "<extra_id_"
MASK_TOKEN = re.compile(r"\[mask\]|<mask>", re.IGNORECASE)  # of other models; T5 would read it as text


class AnswerSpan(NamedTuple):
    """The answer within a model's output.

    Attributes:
        ids: The answer's tokens.
        output_ids: The output up to and including the token that ends the answer.
        is_complete: False if the output stops before such a token.
    """

    ids: list[int]
    output_ids: list[int]
    is_complete: bool


def replace_mask_token(text: str, tokenizer: Tokenizer | None = None) -> str:
    """Returns `text` with each `[MASK]` or `<mask>` replaced by the next unused sentinel.

    `text` stays unchanged if `tokenizer` has no sentinels, or has a token for the mask itself.
    """
    match = MASK_TOKEN.search(text)
    if match and tokenizer and (not tokenizer.sentinel_ids or len(tokenizer.encode_content([match[0]])[0]) == 1):
        return text
    result, *parts = MASK_TOKEN.split(text)
    for index, part in enumerate(parts, start=text.count(SENTINEL_PREFIX)):
        result = f"{result.rstrip()} {SENTINEL_PREFIX}{index}>{part}".lstrip()
    return result


def find_cloze_sentinel(tokenizer: Tokenizer, input_ids: Sequence[int]) -> int | None:
    """Returns the sentinel in `input_ids` if there is exactly one, which makes the input a cloze question."""
    sentinels = [token for token in input_ids if token in tokenizer.sentinel_ids]
    return sentinels[0] if len(sentinels) == 1 else None


def check_sentinel_count(tokenizer: Tokenizer, count: int, feature: str, remedy: str) -> None:
    """Raises `UserError`, which names `feature` and ends with `remedy`, unless `tokenizer` has `count` sentinels."""
    if len(tokenizer.sentinel_ids) < count:
        raise UserError(
            f"{feature} needs the sentinel {SENTINEL_PREFIX}{count - 1}>, which the model's tokenizer lacks. {remedy}"
        )


def list_stop_ids(tokenizer: Tokenizer, sentinel: int | None) -> list[int]:
    """Returns the ids that end an answer: the sentinel after `sentinel`, if there is one, and the end tokens."""
    start = len(tokenizer.sentinel_ids) if sentinel is None else tokenizer.sentinel_ids.index(sentinel) + 1
    special_ids = tokenizer.special_ids
    return list(dict.fromkeys([*tokenizer.sentinel_ids[start : start + 1], special_ids.eos, *special_ids.eos_ids]))


def decode_answer(
    tokenizer: Tokenizer, answer_ids: Sequence[int], input_ids: Sequence[int], accepted_answers: Sequence[str] = ()
) -> str:
    """Converts an answer to text, without special tokens, as transformers' `skip_special_tokens` does.

    Args:
        tokenizer: Gives the special tokens.
        answer_ids: The `ids` of an `AnswerSpan`.
        input_ids: The question. If it has several sentinels, the answer keeps those that separate its spans.
        accepted_answers: The answer keeps the special tokens that these contain.
    """
    skipped_ids = tokenizer.skipped_tokens.keys() & set(answer_ids)
    if skipped_ids and sum(token in tokenizer.sentinel_ids for token in map(int, input_ids)) > 1:
        skipped_ids -= set(tokenizer.sentinel_ids)
    accepted_text = "\n".join(accepted_answers)
    skipped_ids = {token for token in skipped_ids if tokenizer.skipped_tokens[token] not in accepted_text}
    return tokenizer.format_answer(tokenizer.decode([token for token in answer_ids if token not in skipped_ids]))


def locate_answer(tokenizer: Tokenizer, input_ids: Sequence[int], output_ids: Iterable[int]) -> AnswerSpan:
    """Finds the answer in a model's output.

    Args:
        tokenizer: Gives the special ids.
        input_ids: The question.
        output_ids: The output, possibly padded.

    Returns:
        For a cloze question whose sentinel the output repeats, the span after it. Otherwise the entire output.
    """
    tokens = tokenizer.special_ids.truncate_at_eos(output_ids)
    sentinel = find_cloze_sentinel(tokenizer, input_ids)
    start = tokens.index(sentinel) + 1 if sentinel is not None and sentinel in tokens else 0
    for index in range(start, len(tokens)):
        if tokenizer.special_ids.is_eos(tokens[index]) or (start and tokens[index] in tokenizer.sentinel_ids):
            token = tokens[index]
            is_special = token == tokenizer.special_ids.eos or token in tokenizer.skipped_tokens
            # An end token may be an ordinary token, such as a full stop, which is then part of the answer.
            end = index if is_special or token in tokenizer.sentinel_ids else index + 1
            return AnswerSpan(tokens[start:end], tokens[: index + 1], is_complete=True)
    return AnswerSpan(tokens[start:], tokens, is_complete=False)
