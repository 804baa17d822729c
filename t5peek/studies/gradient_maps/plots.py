"""The gradient maps, and their means by matrix."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from t5peek.nn.sublayers import HEADS, NEURONS
from t5peek.reporting.heatmaps import ColorScale, build_linear_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import COLORS, style_axes
from t5peek.reporting.unit_maps import MAX_HEADS_SIDE_BY_SIDE

MEASURE_TITLES = {"gradient": "gradient: mean |dL/dW|", "scaled": "scaled: mean |W dL/dW|"}
_TARGET_LABELS = {"gold": "All answers", "typed": "Those with an entity type", "shuffled": "The same, shuffled"}
_SCALE_QUANTILE = 0.99  # with the maximum as the limit, a few heads would leave all others light


def plot_gradient_maps(table: pd.DataFrame, scale_table: pd.DataFrame | None = None) -> Sheet:
    """Draws the paper's Figure 1. The maps of a measure share one colour scale.

    Args:
        table: A `GradientMaps.table`.
        scale_table: The rows that set the scales, so that several sheets can share them. By default `table`.

    Returns:
        One panel for each measure and attention matrix, and for each measure and stack's feed-forward matrices.
    """
    scale_rows = table if scale_table is None else scale_table
    is_stacked = table["head"].max() >= MAX_HEADS_SIDE_BY_SIDE
    sheet = Sheet(13, 13) if is_stacked else Sheet(13, 6.5)
    groups = sheet.add_groups(list(MEASURE_TITLES.values()), columns=1 if is_stacked else 2)
    # One row for each kind of attention. The last column has the feed-forward matrices of each stack.
    cells: list[str | None] = []
    for attention, feed_forward in zip(HEADS.sublayers, [*NEURONS.sublayers, None], strict=True):
        cells += [f"{attention.name}_{matrix}" for matrix in "qkvo"]
        cells.append(feed_forward and feed_forward.name)
    for measure, group in zip(MEASURE_TITLES, groups, strict=True):
        names = [cell and f"{measure}_{cell}" for cell in cells]
        width_ratios = [1, 1, 1, 1, 0.25 if is_stacked else 0.7]
        panels = sheet.add_panels(names, columns=5, group=group, sharey="row", width_ratios=width_ratios)
        _draw_maps(panels, table, measure, build_linear_scale(scale_rows[measure].quantile(_SCALE_QUANTILE)))
        colorbar = sheet.add_colorbar(panels.values(), "", aspect=40, extend="max")
        colorbar.ax.ticklabel_format(axis="y", scilimits=(0, 0))
    return sheet


def _draw_maps(panels: dict[str, Axes], table: pd.DataFrame, measure: str, scale: ColorScale) -> None:
    for sublayer in HEADS.sublayers:
        for matrix, rows in table[table["sublayer"] == sublayer.name].groupby("matrix"):
            axes = panels[f"{measure}_{sublayer.name}_{matrix}"]
            draw_heatmap(axes, rows.pivot(index="layer", columns="head", values=measure), scale)
            axes.set(title=matrix, xlabel="Head", ylabel=f"{sublayer.title}\nlayer")
            axes.xaxis.label.set_visible(sublayer is HEADS.sublayers[-1])
    for sublayer in NEURONS.sublayers:
        axes = panels[f"{measure}_{sublayer.name}"]
        grid = table[table["sublayer"] == sublayer.name].pivot(index="layer", columns="matrix", values=measure)
        draw_heatmap(axes, grid, scale)
        axes.set_xticks(range(grid.shape[1]), [matrix.replace("wi_linear", "lin") for matrix in grid], size=7)
        axes.set(title="FF", ylabel=f"{sublayer.title}\nlayer")


def plot_gradient_means(means: pd.DataFrame) -> Sheet:
    """Returns a bar with its 95% interval for each row of `means`, a `GradientResult.means`."""
    sheet = Sheet(10, 3.2)
    for measure, axes in sheet.add_panels(MEASURE_TITLES).items():
        by_targets = means[means["measure"] == measure].groupby("targets", sort=False)
        width = 0.8 / len(by_targets)
        for index, (targets, rows) in enumerate(by_targets):
            x = np.arange(len(rows)) + (index - (len(by_targets) - 1) / 2) * width
            label = _TARGET_LABELS[str(targets)]
            axes.bar(x, rows["mean"], width, color=COLORS[index], hatch=(None, "//", "////")[index], label=label)
            axes.vlines(x, rows["mean_low"], rows["mean_high"], color="black", linewidth=1)
        axes.set_xticks(range(len(rows)), list(rows["matrix"]))
        axes.set(title=MEASURE_TITLES[measure], xlabel="Matrix", ylim=(0, None))
        axes.ticklabel_format(axis="y", scilimits=(0, 0))
        style_axes(axes)
    sheet.add_legend()
    return sheet
