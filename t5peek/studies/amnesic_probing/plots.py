"""The accuracy that erasure costs, its relation to probe accuracy, and both by layer."""

import itertools
import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from t5peek.reporting.heatmaps import build_linear_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet, escape_mathtext
from t5peek.reporting.style import (
    GRAY,
    add_note,
    get_series_style,
    plot_line,
    plot_points,
    set_column_labels,
    set_row_labels,
    style_axes,
)

_MAX_ANNOTATED_LAYERS = 6  # with more, a grid's cells are too small for their values
_MAX_NAME_LENGTH = 30
_EFFECT_LABEL = "Amnesic effect (points)"


def plot_accuracies(table: pd.DataFrame) -> Sheet:
    """Returns the clean, erased and Rand accuracy of each row of `table`, an `AmnesicResult.table`, by method."""
    methods = table["method"].unique()
    sheet = Sheet(2.5 + 4 * len(methods), 1.4 + 0.36 * len(table) / len(methods))
    for method, axes in sheet.add_panels(methods, sharex=True, sharey=True).items():
        rows = table[table["method"] == method]
        for index, (column, label) in enumerate({"accuracy": "Clean", "erased": "Erased", "rand": "Rand"}.items()):
            plot_points(axes, np.arange(len(rows)) + 0.24 * (index - 1), rows, column, label, index)
        axes.set(xlabel="Accuracy (%)", title=method.upper())
        set_row_labels(axes, rows["mode"] + ": " + rows["property"].str[:_MAX_NAME_LENGTH])
    axes.set_xlim(left=-2)
    sheet.add_legend()
    return sheet


def plot_probe_against_effect(table: pd.DataFrame) -> Sheet:
    """Returns each effect in `table`, an `AmnesicResult.table`, against the probe's accuracy, by method and mode."""
    methods, modes, properties = (list(table[column].unique()) for column in ("method", "mode", "property"))
    sheet = Sheet(max(3.3 * len(modes), 6), 0.8 + 2.6 * len(methods))
    names = [f"{method}_{mode}" for method, mode in itertools.product(methods, modes)]
    panels = sheet.add_panels(names, columns=len(modes), sharex=True, sharey=True)
    for (method, mode), panel_rows in table.groupby(["method", "mode"], sort=False):
        axes = panels[f"{method}_{mode}"]
        axes.axhline(0, color=GRAY, linewidth=0.8)
        for row in panel_rows.to_dict("records"):
            style = get_series_style(properties.index(row["property"]))
            style.update(linestyle="none", markersize=6)
            axes.vlines(row["probe"], row["effect_low"], row["effect_high"], color=style["color"], linewidth=1)
            axes.plot(row["probe"], row["effect"], label=escape_mathtext(row["property"][:_MAX_NAME_LENGTH]), **style)
        axes.set(title=f"{str(method).upper()}, {mode}", xlabel="Probe accuracy (%)", ylabel=_EFFECT_LABEL)
        _add_note_if_inconclusive(axes, panel_rows)
        style_axes(axes, has_grid=True)
    sheet.add_legend()
    return sheet


def plot_layer_effects(table: pd.DataFrame) -> Sheet:
    """Returns the effect against the erased layer from `table`, an `AmnesicResult.layers`, by mode."""
    modes, layers = (list(table[column].unique()) for column in ("mode", "layer"))
    sheet = Sheet(max(5 * len(modes), 7), 3.9)
    for mode, axes in sheet.add_panels(modes, sharey=True).items():
        panel_rows = table[table["mode"] == mode]
        for name, rows in panel_rows.groupby("property", sort=False):
            index = list(table["property"].unique()).index(name)
            plot_line(axes, rows["layer"].map(layers.index), rows, "effect", str(name)[:_MAX_NAME_LENGTH], index)
        set_column_labels(axes, layers, fontsize=8)
        axes.set(title=mode, xlabel="Erased at", ylabel=_EFFECT_LABEL)
        _add_note_if_inconclusive(axes, panel_rows)
    sheet.add_legend(columns=6)
    return sheet


def plot_erasure_grids(grid: pd.DataFrame) -> Sheet:
    """Returns a heatmap for each mode and property of `grid`, an `AmnesicResult.grid`. Its top row has no erasure."""
    layers = list(grid["probed_at"].unique())
    groups = {f"{mode}: {name}": rows for (mode, name), rows in grid.groupby(["mode", "property"], sort=False)}
    column_count = min(len(groups), 3)
    row_count = math.ceil(len(groups) / column_count)
    panel_inches = max(2.2, 0.16 * len(layers))
    sheet = Sheet(2.4 + panel_inches * 1.15 * column_count, 1 + panel_inches * 0.8 * row_count)
    panels = sheet.add_panels(groups, columns=column_count, sharex=True, sharey=True)
    scale = build_linear_scale(100)
    for name, axes in panels.items():
        values = groups[name].pivot(index="erased_at", columns="probed_at", values="probe")
        values = values.loc[["nowhere", *layers], layers]
        draw_heatmap(axes, values, scale)
        for (row, column), value in np.ndenumerate(values):
            if len(layers) <= _MAX_ANNOTATED_LAYERS and np.isfinite(value):
                color = "white" if value > 40 else "black"
                axes.text(column, row, f"{value:.0f}", ha="center", va="center", size=8, color=color)
        set_column_labels(axes, layers, fontsize=8)
        set_row_labels(axes, values.index, fontsize=8)
        axes.set_title(escape_mathtext(name[:40]), size=10)
        axes.set(xlabel="Probed at", ylabel="Erased at")
    sheet.add_colorbar(panels.values(), "Probe accuracy (%)", shrink=min(1, 2 / row_count))
    return sheet


def _add_note_if_inconclusive(axes: Axes, rows: pd.DataFrame) -> None:
    if rows["effect"].isna().all():
        add_note(axes, "no conclusion")
