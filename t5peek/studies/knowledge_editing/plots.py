"""The metrics of each editing method."""

import pandas as pd

from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import plot_points, set_row_labels
from t5peek.studies.knowledge_editing.evaluation import METRIC_TITLES

_METHOD_SPACING = 0.22


def plot_metrics(metrics: pd.DataFrame) -> Sheet:
    """Returns a row for each metric of `metrics`, which is `EditResult.metrics`, with a point for each method."""
    counts = dict(zip(metrics["metric"], metrics["count"], strict=True))
    method_count = metrics["method"].nunique()
    sheet = Sheet(7.5, 1.5 + (0.2 + 0.12 * method_count) * len(counts))
    axes = sheet.add_panels(["metrics"])["metrics"]
    for index, (method, rows) in enumerate(metrics.groupby("method", sort=False)):
        positions = rows["metric"].map(list(counts).index) + _METHOD_SPACING * (index - (method_count - 1) / 2)
        plot_points(axes, positions, rows, "value", str(method), index)
    axes.set(xlim=(-2, 102), xlabel="Questions (%), with 95% interval")
    set_row_labels(axes, [f"{METRIC_TITLES[metric]} (n = {count:,})" for metric, count in counts.items()])
    sheet.add_legend()
    return sheet
