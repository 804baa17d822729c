"""A metric's values on a set of answers, with their intervals."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from t5peek.data import Questions
from t5peek.evaluation.intervals import (
    Estimate,
    compute_bootstrap_interval,
    compute_wilson_interval,
    estimate_rate_difference,
    estimate_retained,
)
from t5peek.evaluation.metrics import EXACT_MATCH, Metric


@dataclasses.dataclass(frozen=True)
class MetricValues:
    """One metric on one answer to each question. Values are from 0 to 1.

    In the methods, `original` is the same metric on the unpruned model's answers to the same questions.

    Attributes:
        metric: The metric.
        statistics: `[questions, statistics]`, from `metric.compute_statistics`.
    """

    metric: Metric
    statistics: Float[np.ndarray, "questions statistics"]

    @classmethod
    def from_exact_matches(cls, is_correct: Bool[np.ndarray, " questions"]) -> Self:
        """Returns the values of exact match for `is_correct`."""
        return cls(EXACT_MATCH, np.column_stack([is_correct, np.ones(len(is_correct))]))

    @classmethod
    def average(cls, by_seed: Sequence[Self]) -> Self:
        """Returns each question's mean statistics over `by_seed`."""
        return cls(by_seed[0].metric, np.mean([values.statistics for values in by_seed], axis=0))

    @property
    def value(self) -> float:
        """The metric over all questions."""
        return self.metric.compute_value(self.statistics.sum(axis=0).tolist())

    @functools.cached_property
    def by_question(self) -> Float[np.ndarray, " questions"]:
        """The metric of each answer alone."""
        compute_value = self.metric.compute_single_value or self.metric.compute_value
        return np.array([compute_value(row) for row in self.statistics.tolist()], np.float64)

    @property
    def is_known(self) -> Bool[np.ndarray, " questions"]:
        """Which answers score above 0. Under exact match, they are the correct ones."""
        return self.by_question > 0

    def select(self, is_selected: Bool[np.ndarray, " questions"]) -> Self:
        """Returns the values of the questions for which `is_selected` is true."""
        return dataclasses.replace(self, statistics=self.statistics[is_selected])

    def estimate(self) -> Estimate:
        """Returns `value` with its interval."""
        if self.metric.is_binary or self.metric.is_normalized:
            return compute_wilson_interval(self.by_question)
        return _resample_values(lambda value: value, self)

    def compute_retained(self, original: Self) -> float:
        """Returns the fraction of the known answers that is left, or for a graded metric of its value; else NaN."""
        if not self.metric.is_binary:
            return _divide(self.value, original.value)
        return self.select(original.is_known).value if original.is_known.any() else math.nan

    def estimate_retained(self, original: Self, *, is_baseline: bool = False) -> Estimate:
        """Returns `compute_retained` with its interval. If `is_baseline`, it is 1 by definition and has none."""
        if self.metric.is_binary:
            return estimate_retained(self.by_question[original.is_known], is_baseline=is_baseline)
        if is_baseline and len(self.statistics):
            return Estimate(self.compute_retained(original))
        return _resample_values(_divide, self, original)

    def estimate_difference(self, other: Self) -> Estimate:
        """Returns `value` minus that of `other`, paired by question."""
        if self.metric.is_binary:
            return estimate_rate_difference(self.by_question - other.by_question)
        return _resample_values(lambda first, second: first - second, self, other)

    def estimate_retained_difference(self, other: Self, original: Self) -> Estimate:
        """Returns `compute_retained` minus that of `other`, paired by question."""
        if self.metric.is_binary:
            return estimate_rate_difference((self.by_question - other.by_question)[original.is_known])
        return _resample_values(lambda first, second, total: _divide(first - second, total), self, other, original)

    def describe_retained(self, original: Self) -> str:
        """Returns a progress message with `compute_retained` and `value`."""
        known_count, retained = original.is_known.sum(), self.compute_retained(original)
        if self.metric is EXACT_MATCH:
            amount = f"{retained:.0%} of {known_count:,} known answers" if known_count else "none of 0 known answers"
        else:
            amount = "nothing" if math.isnan(retained) else f"{retained:.0%}"
        return f"retained {amount}, {self.metric.phrase} {100 * self.value:.1f}"


def measure_answers(
    metrics: Sequence[Metric], questions: Questions, grades: pd.DataFrame, original_grades: pd.DataFrame
) -> dict[str, MetricValues]:
    """Computes metrics on a model's answers.

    Args:
        metrics: The metrics.
        questions: With accepted answers, if a metric needs them.
        grades: One row for each of `questions`.
        original_grades: The same for the unpruned model, whose predictions are the references of agreement.

    Returns:
        The values, by metric name.
    """
    answers = [example.answers for example in questions]
    original_predictions = [(prediction,) for prediction in original_grades["prediction"]]
    rows = list(grades.itertuples())
    values = {}
    for metric in metrics:
        pairs = zip(rows, answers if metric.needs_answers else original_predictions, strict=True)
        values[metric.name] = MetricValues(
            metric, np.array([metric.compute_statistics(*pair) for pair in pairs], float)
        )
    return values


def estimate_metrics(values_by_name: Mapping[str, MetricValues]) -> dict[str, Estimate]:
    """Returns the estimate of each of `values_by_name`, from 0 to 100."""
    return {name: values.estimate().scale_by(100) for name, values in values_by_name.items()}


def _divide(value: float, total: float) -> float:
    return value / total if total else math.nan


def _resample_values(combine: Callable[..., float], *paired_values: MetricValues) -> Estimate:
    """Returns `combine` of the value of each of `paired_values`, with an interval from resampling their questions."""
    compute_value = paired_values[0].metric.compute_value
    count = len(paired_values[0].statistics)

    def compute_statistic(means: np.ndarray) -> float:
        return combine(*map(compute_value, (count * means).reshape(len(paired_values), -1).tolist()))

    return compute_bootstrap_interval(compute_statistic, np.hstack([values.statistics for values in paired_values]))
