"""The pruning curves."""

import math

import pandas as pd

from t5peek.evaluation.metrics import EXACT_MATCH, get_task_metric, list_metrics
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import add_note, plot_method_line

# By column: the axis label, and the factor to its unit.
_PANELS = {
    "target_log_prob": ("Log-probability of the target", 1),
    "empty": ("Empty answers (%)", 100),
    "capped": ("Answers at the length limit (%)", 100),
}
_MAX_BANDS = 7  # more would hide the lines


def plot_pruning_curves(curve: pd.DataFrame) -> Sheet:
    """Returns a panel for each metric of `curve`, which is `PruneResult.table`, with a line for each method."""
    if curve["unit"].nunique() == 1:
        masked = 100 * curve["fraction"]
        x_label = f"{curve['unit'].iloc[0].capitalize()} masked (%)"
    else:
        masked = curve["parameters"] / 1e6
        x_label = "Parameters masked (millions)"
    methods = curve.groupby("method", sort=False)
    has_band = len(methods) <= _MAX_BANDS
    metric = get_task_metric(curve.columns)
    panels = {"retained": (f"{'Known answers' if metric is EXACT_MATCH else metric.label} retained (%)", 100)}
    panels |= {item.name: (item.label, 1) for item in list_metrics(curve.columns)} | _PANELS
    if not metric.needs_answers:  # it equals the metric
        del panels["retained"]
    column_count = 4 if len(panels) in (4, 7, 8) else 3
    sheet = Sheet(10, 3 * math.ceil(len(panels) / column_count))
    for column, axes in sheet.add_panels(panels, columns=column_count, sharex=True).items():
        y_label, scale = panels[column]
        for index, (method, rows) in enumerate(methods):
            plot_method_line(axes, masked[rows.index], rows, column, str(method), index, scale=scale, has_band=has_band)
        axes.set(xlabel=x_label, ylabel=y_label)
        if column != "target_log_prob":
            top = max(axes.dataLim.y1, 100 if column == "retained" else 10)
            axes.set_ylim(-0.03 * top, 1.03 * top)
        if curve[column].isna().all():
            add_note(axes, "The unpruned model\nhas no correct answer")
    sheet.add_legend()
    return sheet
