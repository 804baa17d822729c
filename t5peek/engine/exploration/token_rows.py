"""Converts a user's text or token ids to validated rows of ids, and predicted ids back to text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model_spec import ModelSpec
from t5peek.tokenization.limits import check_answer_length, check_input_length
from t5peek.tokenization.prompts import PromptValues, TextCodec
from t5peek.tokenization.tokenizer import SpecialIds, Tokenizer

if TYPE_CHECKING:
    import pandas as pd

TextOrIds = PromptValues | ArrayLike | Sequence[int] | Sequence[PromptValues] | Sequence[Sequence[int]]


def is_single_row(value: Any) -> bool:
    """Returns whether `value` is one text, one id or one row of ids, and not a list of texts or rows."""
    if isinstance(value, str | Mapping) or getattr(value, "ndim", None) == 0 or not isinstance(value, Iterable):
        return True
    if not hasattr(value, "__len__"):  # a generator, which must not be consumed here
        return False
    first = next(iter(value), 0)
    return not isinstance(first, str | Mapping) and np.ndim(first) == 0


def _list_rows(value: Any, parameter: str) -> list[Any]:
    if hasattr(value, "columns"):  # iterating a DataFrame gives its column names
        raise UserError(f"{parameter} is a table. Give one of its columns, or table.to_dict('records').")
    if hasattr(value, "__array__"):  # iterating a JAX array would compile programs for its shape
        value = np.asarray(value)
    return [value] if is_single_row(value) else list(value)


def list_id_rows(value: Any, parameter: str) -> list[list[int]]:
    """Returns `value`, the argument `parameter`, as rows of token ids. It is one id, one row or several rows."""
    rows = [np.atleast_1d(np.asarray(row)) for row in _list_rows(value, parameter)]
    for row in rows:
        if row.ndim != 1 or (row.size and (row.dtype.kind not in "iu" or row.min() < 0)):
            raise UserError(f"{parameter} has a row that is not token ids such as [363, 19, 1]: {row.tolist()!r:.60}.")
    return [row.tolist() for row in rows]


def remove_padding(row: Sequence[int], special_ids: SpecialIds) -> list[int]:
    """Returns `row` without its trailing padding ids, except for one if that is also the end token."""
    length = len(row)
    while length and row[length - 1] == special_ids.pad:
        length -= 1
    return list(row[: length + 1 if special_ids.pad == special_ids.eos else length])


def pad_rows(rows: Sequence[Sequence[int]], pad_id: int) -> Int[np.ndarray, "batch length"]:
    """Returns `rows` as an array, each followed by `pad_id` up to the length of the longest."""
    padded = np.full((len(rows), max(map(len, rows), default=0)), pad_id, np.int32)
    for padded_row, row in zip(padded, rows, strict=True):
        padded_row[: len(row)] = row
    return padded


def tokenize_rows(
    codec: TextCodec, value: Any, parameter: str, *, apply_prompt: bool, keep_padding: bool = False
) -> list[list[int]]:
    """Converts text or token ids to rows of token ids.

    Args:
        codec: The tokenizer and the prompt.
        value: One text or row of ids, or a list of either.
        parameter: The name of `value`, for messages.
        apply_prompt: Whether text is put in the prompt. Ids never are.
        keep_padding: Whether rows of ids keep their trailing padding.
    """
    rows = _list_rows(value, parameter)
    if all(isinstance(row, str | Mapping) for row in rows):
        return codec.encode_questions(rows) if apply_prompt else codec.encode(rows)
    id_rows = list_id_rows(rows[0] if is_single_row(value) else rows, parameter)
    return id_rows if keep_padding else [remove_padding(row, codec.special_ids) for row in id_rows]


def _check_ids(spec: ModelSpec, rows: Sequence[Sequence[int]], parameter: str) -> None:
    if not rows or not all(rows):
        raise UserError(f"{parameter} is empty, or has a row without tokens. Give text, or token ids.")
    if max(map(max, rows)) >= spec.config.vocab_size:  # JAX would silently clamp the id
        raise UserError(f"The token ids of {parameter} must be from 0 to {spec.config.vocab_size - 1} for this model.")


def check_inputs(codec: TextCodec, inputs: Sequence[Sequence[int]], *, is_text: bool = True) -> None:
    """Raises `UserError` if one of `inputs` is too long for `codec`. Warns of unknown tokens if `is_text`."""
    for index, row in enumerate(inputs):
        check_input_length(row, f"Question {index + 1}", codec.max_input_tokens)
    unknown_id = None if codec.tokenizer is None else codec.tokenizer.unknown_id
    origins = [f"question {index + 1}" for index, row in enumerate(inputs) if unknown_id in row]
    if origins and is_text:
        message = f"{len(origins):,} of {len(inputs):,} questions have characters outside the model's vocabulary"
        warn_about_input(f"{message}, which it reads as the unknown token.", origins)


def tokenize_inputs(spec: ModelSpec, questions: TextOrIds) -> list[list[int]]:
    """Returns the validated token ids of `questions` for the model `spec`."""
    rows = _list_rows(questions, "questions")
    inputs = tokenize_rows(spec.text, rows, "questions", apply_prompt=True)
    _check_ids(spec, inputs, "questions")
    check_inputs(spec.text, inputs, is_text=isinstance(rows[0], str | Mapping))
    return inputs


def tokenize_targets(spec: ModelSpec, targets: TextOrIds, question_count: int) -> list[list[int]]:
    """Returns the validated token ids of `targets` for the model `spec`, one for each of `question_count` questions."""
    rows = tokenize_rows(spec.text, targets, "targets", apply_prompt=False)
    _check_ids(spec, rows, "targets")
    if len(rows) != question_count:
        raise UserError(f"There are {question_count:,} questions and {len(rows):,} targets. Give one for each.")
    for index, row in enumerate(rows):
        check_answer_length(row, f"Target {index + 1}")
    return rows


def convert_answers_to_targets(spec: ModelSpec, answers: Int[np.ndarray, "batch length"]) -> list[list[int]]:
    """Returns each of the decoded `answers` of the model `spec` up to its end token, and warns of those with none."""
    special_ids = spec.text.special_ids
    targets = [special_ids.truncate_at_eos(row) for row in answers]
    origins = [f"question {index + 1}" for index, row in enumerate(targets) if not special_ids.is_eos(row[-1])]
    if origins:
        message = f"{len(origins):,} of {len(targets):,} answers were cut off at {answers.shape[1]} tokens."
        warn_about_input(f"{message} For longer ones, give targets.", origins)
    return targets


def build_prefix_example(spec: ModelSpec, question: TextOrIds, prefix: TextOrIds) -> TokenizedExample:
    """Returns the example of `question` whose last target position predicts the token after `prefix`."""
    inputs = tokenize_inputs(spec, question)
    if isinstance(prefix, str):
        prefixes = [spec.text.special_ids.remove_eos(spec.text.encode([prefix])[0])]
    else:
        prefixes = list_id_rows(prefix, "prefix")
    if len(inputs) != 1 or len(prefixes) != 1:
        raise UserError("predict_top_k takes one question and one prefix. For several, use run_with_cache's logits.")
    target = [*prefixes[0], spec.text.special_ids.eos]
    _check_ids(spec, [target], "prefix")
    check_answer_length(target, "The prefix")
    return TokenizedExample(inputs[0], target)


def build_top_k_table(logits: Float[np.ndarray, " vocab"], k: int, tokenizer: Tokenizer) -> "pd.DataFrame":
    """Returns the `k` likeliest tokens under `logits`, with their labels from `tokenizer`. Ties go by id."""
    import pandas as pd  # slow to import, and answering does not need it

    if not np.isfinite(logits).all():
        raise UserError("The model's logits are not finite. Check the weights, the mask and any interventions.")
    weights = np.exp(logits.astype(float) - logits.max())
    candidates = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
    token_ids = candidates[np.argsort(-logits[candidates], kind="stable")[:k]]
    labels = tokenizer.get_token_labels(token_ids.tolist())
    return pd.DataFrame({"token": labels, "token_id": token_ids, "probability": weights[token_ids] / weights.sum()})
