"""The metrics of Elazar et al. (2021) for each fact, and their means over relations.

`facts` is always a table like `ConsistencyResult.facts`.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from t5peek.common.errors import UserError
from t5peek.data.relations import PREDICTION_COLUMNS
from t5peek.evaluation.intervals import Estimate, estimate_mean_of_differences, estimate_mean_of_rates, to_columns

MAIN_METRICS = ("accuracy", "consistency", "consistent_accuracy")
METRICS = (*MAIN_METRICS, "known_consistency", "unknown_consistency", "baseline_accuracy", "commonest_prediction")


def score_facts(relation: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Computes the metrics of one relation's facts.

    Args:
        relation: The relation's name.
        rows: Its predictions, with the `PREDICTION_COLUMNS`.

    Returns:
        One row for each fact, with `subject`, `object`, `relation` and each of `METRICS` from 0 to 1.

    Raises:
        UserError: A fact has two different predictions under one pattern, or none.
    """
    grid = _pivot_predictions(relation, rows)
    facts = grid.index.to_frame(index=False)
    fact_count, pattern_count = grid.shape
    codes, _ = pd.factorize(np.column_stack([_fold_text(facts["object"]), grid]).ravel(), sort=True)
    objects, predictions = np.split(codes.reshape(fact_count, -1), [1], axis=1)
    is_correct = predictions == objects
    is_known = is_correct.any(axis=1)
    agreeing_pairs = sum((predictions == predictions[:, [index]]).sum(axis=1) - 1 for index in range(pattern_count))
    pair_count = pattern_count * (pattern_count - 1)
    agreement = pd.Series(agreeing_pairs / pair_count if pair_count else np.full(fact_count, np.nan))
    return facts.assign(
        relation=relation,
        accuracy=is_correct[:, 0].astype(float),
        consistency=agreement,
        consistent_accuracy=is_correct.all(axis=1).astype(float),
        known_consistency=agreement.where(is_known),
        unknown_consistency=agreement.where(~is_known),
        baseline_accuracy=(objects[:, 0] == np.bincount(objects[:, 0]).argmax()).astype(float),
        commonest_prediction=(predictions == np.bincount(predictions.ravel()).argmax()).mean(axis=1),
    )


def estimate_mean(facts: pd.DataFrame, metric: str) -> Estimate:
    """Returns the mean over relations of the column `metric` of `facts`, from 0 to 100."""
    return estimate_mean_of_rates(_group_by_relation(facts, facts[metric])).scale_by(100)


def compare_metrics(facts: pd.DataFrame, baseline: pd.DataFrame, suffix: str) -> dict[str, Estimate]:
    """Returns the paired difference of `facts` from `baseline` in each main metric, in points, as `METRIC_{suffix}`."""
    differences = {}
    for metric in MAIN_METRICS:
        estimate = estimate_mean_of_differences(_group_by_relation(facts, facts[metric] - baseline[metric]))
        if facts is baseline:  # exactly 0, without uncertainty
            estimate = Estimate(estimate.value, estimate.value, estimate.value)
        differences[f"{metric}_{suffix}"] = estimate.scale_by(100)
    return differences


def tabulate_changes(facts_by_key: Mapping[int, pd.DataFrame], column: str) -> pd.DataFrame:
    """Compares evaluations of the same facts with the first of them.

    Args:
        facts_by_key: The evaluations, by pruning round or training step.
        column: The name of the keys' column.

    Returns:
        One row for each evaluation, with `column`, the means over relations and each `METRIC_change`, with intervals.
    """
    baseline = next(iter(facts_by_key.values()))
    rows = []
    for key, facts in facts_by_key.items():
        metrics = (*MAIN_METRICS, "known_consistency", "commonest_prediction")
        means = {metric: estimate_mean(facts, metric) for metric in metrics}
        rows.append({column: key} | to_columns(means | compare_metrics(facts, baseline, "change")))
    return pd.DataFrame(rows)


def _group_by_relation(facts: pd.DataFrame, values: pd.Series) -> list[np.ndarray]:
    return [group.to_numpy() for _, group in values[facts["in_means"]].dropna().groupby(facts["relation"])]


def _fold_text(texts: pd.Series) -> pd.Series:
    return texts.str.normalize("NFKC").str.casefold()


def _pivot_predictions(relation: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the case-folded predictions, with a row for each fact and a column for each pattern."""
    rows = rows.assign(prediction=_fold_text(rows["prediction"])).drop_duplicates(PREDICTION_COLUMNS)
    conflicts = rows[rows.duplicated(["subject", "object", "pattern"])]
    if not conflicts.empty:
        subject, pattern = conflicts.iloc[0][["subject", "pattern"]]
        raise UserError(f"{relation} has two predictions for {subject!r} under {pattern!r}. Keep one.")
    grid = rows.pivot(index=["subject", "object"], columns="pattern", values="prediction")[rows["pattern"].unique()]
    missing_cells = np.argwhere(grid.isna())
    if missing_cells.size:
        row, column = missing_cells[0]
        raise UserError(
            f"{relation} has no prediction for {grid.index[row][0]!r} under {grid.columns[column]!r}. "
            "Give one for every fact and pattern."
        )
    return grid
