"""The curves of the task's metric under noise."""

import pandas as pd

from t5peek.evaluation.metrics import get_task_metric
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import plot_line

_X_LABELS = {"absolute": "Absolute sigma, as in the paper", "relative": "Sigma over the site's clean RMS"}


def plot_noise_curves(table: pd.DataFrame) -> Sheet:
    """Returns the paper's Figure 2 from `table`, a `NoiseResult.table`, with one panel for each scale."""
    metric = get_task_metric(table.columns)
    scales = table["scale"].unique()
    sheet = Sheet(5 * len(scales), 3.8)
    for scale, axes in sheet.add_panels(scales, sharey=True).items():
        levels = table[table["scale"] == scale]
        for index, (site, rows) in enumerate(levels.groupby("site", sort=False)):
            plot_line(axes, rows["sigma"], rows, metric.name, "FF output" if site == "ff" else str(site), index)
        sigmas = sorted(levels["sigma"].unique())
        axes.set_xscale("symlog", linthresh=sigmas[1], linscale=0.4)
        axes.set_xticks(sigmas, [f"{sigma:g}" for sigma in sigmas])
        axes.minorticks_off()
        axes.set(xlabel=_X_LABELS[scale], ylabel=metric.label, xlim=(-0.1 * sigmas[1], 1.1 * sigmas[-1]))
    axes.set_ylim(bottom=0)
    sheet.add_legend()
    return sheet
