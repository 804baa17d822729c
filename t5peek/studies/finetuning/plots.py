"""The loss, the evaluations and the gradients during training."""

import pandas as pd

from t5peek.evaluation.metrics import get_task_metric
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import COLORS, plot_line, style_axes
from t5peek.studies.gradient_maps.plots import MEASURE_TITLES


def plot_training_curves(losses: pd.DataFrame, evaluations: pd.DataFrame) -> Sheet:
    """Returns the curves of `losses`, with their moving average, and of `evaluations`, as in `FinetuneResult`."""
    metric = get_task_metric(evaluations.columns)
    labels = {metric.name: metric.label, "target_log_prob": "Log-probability of the target"}
    sheet = Sheet(10, 3.2)
    panels = sheet.add_panels(["loss", *labels], sharex=True)
    moving_average = losses["loss"].rolling(max(len(losses) // 20, 1), center=True).mean()
    panels["loss"].plot(losses["step"], losses["loss"], color=COLORS[0], alpha=0.3, linewidth=0.8)
    panels["loss"].plot(losses["step"], moving_average, color=COLORS[0])
    panels["loss"].set(xlabel="Step", ylabel="Loss", title="Training batches")
    style_axes(panels["loss"], has_grid=True)
    for column, label in labels.items():
        plot_line(panels[column], evaluations["step"], evaluations, column)
        panels[column].set(xlabel="Step", ylabel=label, title="Held-out questions")
    return sheet


def plot_gradient_history(means: pd.DataFrame) -> Sheet:
    """Returns each kind of matrix's mean gradient by step, from `means`: `GradientMaps.means` with a `step` column."""
    sheet = Sheet(10, 3.6)
    for measure, axes in sheet.add_panels(means["measure"].unique()).items():
        for index, (matrix, rows) in enumerate(means[means["measure"] == measure].groupby("matrix", sort=False)):
            plot_line(axes, rows["step"], rows, "mean", str(matrix), index)
        axes.set(xlabel="Step", ylabel="Mean over entries", title=MEASURE_TITLES[measure], yscale="log")
    sheet.add_legend(columns=7)
    return sheet
