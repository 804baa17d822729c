"""The record of pruning, round by round, and the result tables that are built from it."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from t5peek.data import Questions
from t5peek.data.questions.metrics import split_words
from t5peek.evaluation.grading import compute_task_metrics
from t5peek.evaluation.intervals import (
    compute_t_interval,
    compute_wilson_interval,
    to_columns,
)
from t5peek.evaluation.metric_values import MetricValues, estimate_metrics
from t5peek.evaluation.metrics import EXACT_MATCH, Metric
from t5peek.methods.importance.method_spec import MethodSpec, is_random
from t5peek.methods.importance.unit_vectors import build_unit_table
from t5peek.nn.config import T5Config
from t5peek.nn.sublayers import UnitKind


@dataclasses.dataclass
class Trial:
    """One sequence of masks. The lists have an item for each round, from round 0, the unpruned model.

    Attributes:
        seed: The seed of a random order.
        initial_scores: `[units]`, the scores in round 0.
        is_active: `[units]`, the units that remain after each round.
        grades: The grades of each round's answers.
        metric_values: Their metrics by name, the task's first.
    """

    seed: int
    initial_scores: Float[np.ndarray, " units"]
    is_active: list[Bool[np.ndarray, " units"]]
    grades: list[pd.DataFrame]
    metric_values: list[dict[str, MetricValues]]


@dataclasses.dataclass(frozen=True)
class Curve:
    """The trials of one method.

    Attributes:
        spec: How units are scored and ranked.
        trials: One, or one for each seed of a random method.
        unit_parameter_count: The number of weights of one unit.
    """

    spec: MethodSpec
    trials: list[Trial]
    unit_parameter_count: int

    @property
    def round_count(self) -> int:
        """The number of rounds, with round 0."""
        return len(self.trials[0].grades)

    @property
    def original(self) -> MetricValues:
        """The task's metric in the unpruned model."""
        return next(iter(self.trials[0].metric_values[0].values()))

    def average_metric(self, round_index: int, name: str | None = None) -> MetricValues:
        """Returns the mean over trials of the metric `name`, by default the task's, in round `round_index`."""
        name = name or self.original.metric.name
        return MetricValues.average([trial.metric_values[round_index][name] for trial in self.trials])

    def average_grades(self, round_index: int, column: str) -> Float[np.ndarray, " questions"]:
        """Returns the mean over trials of `column` in round `round_index`."""
        return np.array([trial.grades[round_index][column] for trial in self.trials], np.float64).mean(axis=0)

    def get_masked_units(self, round_index: int) -> Bool[np.ndarray, " units"]:
        """Returns the first trial's masked units in round `round_index`. Every trial masks equally many."""
        return ~self.trials[0].is_active[round_index]


def get_score_column(metric: Metric) -> str:
    """Returns the column of `PruneResult.predictions` that has each answer's score, if `metric` is the task's."""
    return "correct" if metric is EXACT_MATCH else metric.name


def get_primary_method(table: pd.DataFrame) -> str:
    """Returns the first `method` of `table` that is not random, or the first if all are."""
    return min(table["method"], key=is_random)


def build_curve_table(curves: Sequence[Curve], evaluated: Questions, scored: Questions) -> pd.DataFrame:
    """Returns `PruneResult.table` for `curves`, which were `evaluated` and `scored` on those questions."""
    is_seen = None if scored is evaluated else find_seen_answers(evaluated, scored)
    return pd.DataFrame(
        [_build_curve_row(curve, index, evaluated, is_seen) for curve in curves for index in range(curve.round_count)]
    )


def find_seen_answers(evaluated: Questions, scored: Questions) -> Bool[np.ndarray, " questions"]:
    """Returns which `evaluated` questions share an accepted answer with any of the `scored` ones."""

    def normalize_answer(answer: str) -> tuple[str, ...]:
        return tuple(split_words(answer, evaluated.normalize))

    seen = {normalize_answer(answer) for example in scored for answer in example.answers}
    return np.array([not seen.isdisjoint(map(normalize_answer, example.answers)) for example in evaluated])


def _build_curve_row(curve: Curve, index: int, questions: Questions, is_seen: np.ndarray | None) -> dict[str, object]:
    original = curve.original
    mean = curve.average_metric(index)
    estimates = {
        **estimate_metrics({name: curve.average_metric(index, name) for name in curve.trials[0].metric_values[0]}),
        "retained": mean.estimate_retained(original, is_baseline=index == 0),
        "target_log_prob": compute_t_interval(curve.average_grades(index, "target_log_prob")),
        "empty": compute_wilson_interval(curve.average_grades(index, "empty")),
        "capped": compute_wilson_interval(curve.average_grades(index, "capped")),
    }
    if is_seen is not None:
        for name, subset in {"retained_seen": is_seen, "retained_unseen": ~is_seen}.items():
            estimates[name] = mean.select(subset).estimate_retained(original.select(subset), is_baseline=index == 0)

    is_masked = curve.get_masked_units(index)
    row: dict[str, object] = {
        "method": curve.spec.name,
        "unit": curve.spec.unit_kind.name,
        "round": index,
        "pruned": int(is_masked.sum()),
        "fraction": is_masked.mean(),
        "parameters": int(is_masked.sum()) * curve.unit_parameter_count,
        "refit": curve.spec.refit and bool(is_masked.sum() > curve.get_masked_units(0).sum()),
        **to_columns(estimates),
    }
    by_seed = [trial.metric_values[index][original.metric.name] for trial in curve.trials]
    for name, seed_values in {
        original.metric.name: [100 * values.value for values in by_seed],
        "retained": [values.compute_retained(original) for values in by_seed],
    }.items():
        extremes = np.array(seed_values if is_random(curve.spec.name) else np.nan)
        row |= {f"{name}_min": extremes.min(), f"{name}_max": extremes.max()}
    row["known"] = int(original.is_known.sum())
    task_metrics = pd.DataFrame([compute_task_metrics(questions, trial.grades[index]) for trial in curve.trials])
    return row | {str(name): value for name, value in task_metrics.mean().items()}


def build_difference_table(curves: Sequence[Curve]) -> pd.DataFrame:
    """Returns `PruneResult.differences` for `curves`."""
    rows = []
    for curve, baseline in itertools.combinations(sorted(curves, key=lambda curve: is_random(curve.spec.name)), 2):
        for index in range(1, min(curve.round_count, baseline.round_count)):
            first, second = curve.average_metric(index), baseline.average_metric(index)
            key = (curve.spec.name, baseline.spec.name, index, curve.get_masked_units(index).mean())
            rows.append((*key, first.metric.name, *first.estimate_difference(second).scale_by(100)))
            rows.append((*key, "retained", *first.estimate_retained_difference(second, curve.original)))
    columns = ["method", "baseline", "round", "fraction", "metric", "difference", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def build_pruned_round_table(curves: Sequence[Curve], config: T5Config, unit_kind: UnitKind) -> pd.DataFrame:
    """Returns `PruneResult.heads` or `PruneResult.neurons`, by `unit_kind`, for `curves` on a model with `config`."""
    units = build_unit_table(config, unit_kind)
    tables = [
        units.assign(
            method=curve.spec.name,
            seed=trial.seed,
            score=np.where(trial.is_active[0], trial.initial_scores, np.nan),
            pruned_round=pd.Series(np.sum(trial.is_active, axis=0), dtype="Int64").mask(trial.is_active[-1]),
        )
        for curve in curves
        for trial in curve.trials
        if curve.spec.unit_kind is unit_kind
    ]
    columns = ["method", "seed", *units.columns, "score", "pruned_round"]
    return pd.concat(tables, ignore_index=True)[columns] if tables else pd.DataFrame(columns=columns)


def build_prediction_table(curves: Sequence[Curve], questions: Questions) -> pd.DataFrame:
    """Returns `PruneResult.predictions` for `curves` on the evaluated `questions`."""
    examples = {"example": questions.source_indices, "question": [example.question for example in questions]}
    metric = curves[0].original.metric
    tables = []
    for curve in curves:
        for trial in curve.trials:
            for index, grades in enumerate(trial.grades):
                table = pd.DataFrame({"method": curve.spec.name, "seed": trial.seed, "round": index, **examples})
                table = table.join(grades[["prediction", "correct"] if metric.needs_answers else ["prediction"]])
                if metric is not EXACT_MATCH:
                    table[metric.name] = trial.metric_values[index][metric.name].by_question
                tables.append(table)
    return pd.concat(tables, ignore_index=True)
