"""Text for the findings and tables of a report."""

import math
from collections.abc import Sequence

import pandas as pd

from t5peek.evaluation.intervals import MIN_SAMPLE_SIZE
from t5peek.evaluation.metrics import EXACT_MATCH, Metric

_MAX_LISTED_ANSWERS = 3


def format_interval(
    value: float, low: float = math.nan, high: float = math.nan, *, scale: float = 1, digits: str = ".1f"
) -> str:
    """Formats an estimate with its confidence interval.

    Args:
        value: The estimate.
        low: The lower bound. If it is missing, the interval is omitted.
        high: The upper bound.
        scale: A factor for all three numbers, such as 100 for a percentage.
        digits: The format specification of each number.

    Returns:
        Text such as "25.0 (20.1 to 30.6)", or "n/a" if `value` is missing.
    """
    if pd.isna(value):
        return "n/a"
    if pd.isna(low):
        return f"{scale * value:{digits}}"
    return f"{scale * value:{digits}} ({scale * low:{digits}} to {scale * high:{digits}})"


def format_interval_column(table: pd.DataFrame, column: str, *, scale: float = 1, digits: str = ".1f") -> list[str]:
    """Applies `format_interval` to each row of a table.

    Args:
        table: A table with the columns `column`, `{column}_low` and `{column}_high`.
        column: The column of the estimates.
        scale: As for `format_interval`.
        digits: As for `format_interval`.

    Returns:
        One string for each row.
    """
    rows = table[[column, f"{column}_low", f"{column}_high"]].itertuples(index=False)
    return [format_interval(*row, scale=scale, digits=digits) for row in rows]


def describe_small_sample(count: int, items: str) -> str:
    """Explains why a sample supports no conclusion.

    Args:
        count: The sample size.
        items: What was counted, as a plural noun.

    Returns:
        The sentence that replaces the conclusion, or "" if `count` is at least `MIN_SAMPLE_SIZE`.
    """
    if count >= MIN_SAMPLE_SIZE:
        return ""
    return f"Too few {items} for a conclusion: {count}, where at least {MIN_SAMPLE_SIZE} are needed."


def describe_sample(metric: Metric, known_count: int, question_count: int) -> str:
    """Returns `question_count` for a figure's caption, with `known_count` if `metric` is exact match."""
    questions = f"{question_count:,} questions"
    return f"{known_count:,} known answers of {questions}" if metric is EXACT_MATCH else questions


def format_answers(answers: Sequence[str]) -> str:
    """Returns the first few of `answers`, joined by semicolons, and the count of the others."""
    text = "; ".join(answers[:_MAX_LISTED_ANSWERS])
    if len(answers) > _MAX_LISTED_ANSWERS:
        text += f" (and {len(answers) - _MAX_LISTED_ANSWERS} more)"
    return text
