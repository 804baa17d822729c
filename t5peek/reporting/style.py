"""Colours, markers, and estimates with their confidence intervals as lines or points."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from t5peek.methods.importance.method_spec import format_method_label
from t5peek.reporting.sheet import escape_mathtext

# Okabe and Ito's palette without its yellow, which is faint on white. Markers distinguish series in greyscale.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GRAY = "#666666"
_MARKERS = "os^Dv<>PX"


def get_series_style(index: int) -> dict[str, Any]:
    """Returns the colour, marker and line style of series `index`, as keyword arguments of `Axes.plot`."""
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 4,
        "linestyle": "-" if index < len(COLORS) else "-.",
    }


def style_axes(axes: Axes, *, has_grid: bool = False) -> None:
    """Removes the top and right spines of `axes`, and draws a grid behind the data if `has_grid`."""
    if has_grid:
        axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)


def plot_line(
    axes: Axes,
    x: ArrayLike,
    rows: pd.DataFrame,
    column: str,
    label: str = "",
    index: int = 0,
    *,
    scale: float = 1,
    has_band: bool = True,
    **style: Any,
) -> None:
    """Draws a column as a line, with its confidence interval as a band.

    Args:
        axes: The panel.
        x: The x coordinate of each row.
        rows: A table with the columns `column`, `{column}_low` and `{column}_high`.
        column: The column of the estimates.
        label: The legend label, as plain text.
        index: The series index, for `get_series_style`.
        scale: A factor for the values, such as 100 for a percentage.
        has_band: Whether to draw the interval.
        **style: Arguments of `Axes.plot` that override the series style.
    """
    values, low, high = _get_interval_columns(rows, column, scale)
    style = get_series_style(index) | style
    if has_band:
        axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.plot(x, values, label=escape_mathtext(label), **style)
    style_axes(axes, has_grid=True)


def plot_method_line(
    axes: Axes, x: ArrayLike, rows: pd.DataFrame, column: str, method: str, index: int, **options: Any
) -> None:
    """Draws an importance method's curve with a readable label. Random baselines are dashed.

    Args:
        axes: The panel.
        x: The x coordinate of each row.
        rows: As for `plot_line`.
        column: The column of the estimates.
        method: A method name, such as "grad_avg_global_ln".
        index: The series index.
        **options: Further arguments of `plot_line`.
    """
    if method.startswith("random"):
        options["linestyle"] = "--"
    if method == "random":
        options["color"] = GRAY
    plot_line(axes, x, rows, column, format_method_label(method), index, **options)


def plot_points(axes: Axes, y: ArrayLike, rows: pd.DataFrame, column: str, label: str = "", index: int = 0) -> None:
    """Draws a column as points, with its confidence intervals as horizontal lines.

    Args:
        axes: The panel.
        y: The y coordinate of each row.
        rows: As for `plot_line`.
        column: The column of the estimates, which are the x coordinates.
        label: The legend label, as plain text.
        index: The series index.
    """
    values, low, high = _get_interval_columns(rows, column, 1)
    style = get_series_style(index)
    style["linestyle"] = "none"
    axes.hlines(y, low, high, color=style["color"], linewidth=1)
    axes.plot(values, y, label=escape_mathtext(label), **style)
    style_axes(axes, has_grid=True)


def set_row_labels(axes: Axes, labels: Iterable[str], fontsize: float = 9) -> None:
    """Labels y = 0, 1, ... of `axes` from the top down with the plain text `labels`, in `fontsize` points."""
    escaped = [escape_mathtext(label) for label in labels]
    axes.set_yticks(range(len(escaped)), escaped, fontsize=fontsize)
    axes.set_ylim(len(escaped) - 0.5, -0.5)


def set_column_labels(axes: Axes, labels: Iterable[str], fontsize: float = 9) -> None:
    """Labels x = 0, 1, ... of `axes` with the plain text `labels`, rotated and in `fontsize` points."""
    escaped = [escape_mathtext(label) for label in labels]
    axes.set_xticks(range(len(escaped)), escaped, fontsize=fontsize, rotation=45, horizontalalignment="right")


def add_note(axes: Axes, text: str) -> None:
    """Writes `text` in the centre of `axes`, to explain why the panel has no data."""
    axes.text(0.5, 0.5, text, color=GRAY, horizontalalignment="center", transform=axes.transAxes)


def _get_interval_columns(rows: pd.DataFrame, column: str, scale: float) -> list[pd.Series]:
    """Returns the scaled estimates, lower bounds and upper bounds. A missing bound equals the estimate."""
    values = rows[column].astype(float)
    return [scale * rows[column + suffix].astype(float).fillna(values) for suffix in ("", "_low", "_high")]
