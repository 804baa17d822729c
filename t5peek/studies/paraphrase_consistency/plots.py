"""Accuracy and consistency: of each relation, and during pruning or training."""

import numpy as np
import pandas as pd

from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import GRAY, plot_line, plot_points, set_row_labels
from t5peek.studies.paraphrase_consistency.metrics import MAIN_METRICS

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "consistency": "Consistency",
    "consistent_accuracy": "Consistent accuracy",
    "known_consistency": "Consistency, some pattern correct",
    "unknown_consistency": "Consistency, no pattern correct",
    "commonest_prediction": "Share of the commonest prediction",
}
_MAX_RELATIONS = 100


def plot_relation_scores(table: pd.DataFrame) -> Sheet:
    """Returns a panel for each main metric of `table`, which is `ConsistencyResult.table`, with a row per relation."""
    rows = table.nlargest(_MAX_RELATIONS, "facts").sort_values("consistency", ascending=False)
    positions = np.arange(len(rows))
    labels = rows["relation"].str[:30] + np.where(rows["in_means"], "", " (not in means)")
    sheet = Sheet(10, 1.3 + 0.22 * len(rows))
    for metric, axes in sheet.add_panels(MAIN_METRICS, sharey=True).items():
        plot_points(axes, positions, rows, metric, "Predictions, with 95% interval")
        if metric != "consistency":
            axes.plot(rows["baseline_accuracy"], positions, "x", color=GRAY, markersize=4, label="The commonest object")
        axes.set(xlim=(-2, 102), xlabel=f"{METRIC_TITLES[metric]} (%)")
        set_row_labels(axes, labels)
    sheet.add_legend()
    return sheet


def plot_consistency_curves(changes: pd.DataFrame, x: pd.Series, x_label: str) -> Sheet:
    """Returns the means and the changes in `changes`, from `tabulate_changes`, against `x` with the label `x_label`."""
    sheet = Sheet(9, 3.6)
    panels = sheet.add_panels(["means", "changes"], sharex=True)
    for index, metric in enumerate((*MAIN_METRICS, "commonest_prediction")):
        plot_line(panels["means"], x, changes, metric, METRIC_TITLES[metric], index)
        if metric in MAIN_METRICS:
            plot_line(panels["changes"], x, changes, f"{metric}_change", METRIC_TITLES[metric], index)
    panels["means"].set(xlabel=x_label, ylabel="Mean over relations (%)", ylim=(0, 102))
    panels["changes"].set(xlabel=x_label, ylabel="Change (points)")
    sheet.add_legend()
    return sheet
