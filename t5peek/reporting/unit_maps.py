"""Heatmaps of one value per attention head or feed-forward neuron."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.ticker import LogLocator, MaxNLocator

from t5peek.methods.importance.method_spec import format_method_label
from t5peek.nn.sublayers import SUBLAYERS
from t5peek.reporting.content import Section
from t5peek.reporting.heatmaps import IMPORTANCE_COLORMAP, ColorScale, build_score_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet

MAX_HEADS_SIDE_BY_SIDE = 32
_PAGE_HEIGHT_INCHES = 13
_ROUND_COLUMN = "pruned_round"
_VALUE_LABELS = {"score": "Score", "normalized": "Normalised score", _ROUND_COLUMN: "Masked in round"}


def build_round_scale(rounds: pd.Series, order: str) -> ColorScale:
    """Builds the scale for `pruned_round`, on which the more important units are darker.

    Args:
        rounds: The round in which each unit was masked, or a missing value.
        order: The pruning order. Early rounds are dark for "most", and late rounds for "least".

    Returns:
        A scale with one colour for each round.
    """
    round_count = int(max(rounds.fillna(0).max(), 1))
    colormap = IMPORTANCE_COLORMAP.reversed() if order == "most" else IMPORTANCE_COLORMAP
    return ColorScale(Normalize(0.5, round_count + 0.5), colormap.resampled(round_count))


def plot_unit_maps(
    table: pd.DataFrame,
    column: str = "score",
    *,
    scale: ColorScale | None = None,
    format_title: Callable[[str], str] = format_method_label,
    sample: str = "",
) -> Sheet:
    """Plots a column by layer and unit, for each method and sublayer.

    Args:
        table: One row per method and unit, with the columns `method`, `layer`, `column`, and either `attention` and
            `head`, or `sublayer` and `neuron`. With a `seed` column, each method's first seed is shown. Neurons have
            no meaningful order, so each layer's are sorted by value.
        column: The column to plot.
        scale: One colour scale for all methods. By default each method has its own `build_score_scale`.
            "pruned_round" requires the result of `build_round_scale`.
        format_title: Converts a value of `method` to the title of its maps.
        sample: As for `Sheet`.

    Returns:
        A sheet with the panels METHOD_SUBLAYER.

    Raises:
        ValueError: If `column` is "pruned_round" and `scale` is None.
    """
    if column == _ROUND_COLUMN and scale is None:
        raise ValueError(f"column={column!r} requires scale=build_round_scale(rounds, order).")
    is_stacked, height = _get_method_layout(table)
    rows_by_method = {}
    titles = []
    for method, rows in table.groupby("method", sort=False):
        title = format_title(str(method))
        if "seed" in rows and rows["seed"].nunique() > 1:
            seed = rows["seed"].iloc[0]
            rows = rows[rows["seed"] == seed]
            title += f", seed {seed}"
        rows_by_method[method] = rows.assign(value=rows[column].to_numpy(float, na_value=float("nan")))
        titles.append(title)

    sheet = Sheet(10, height * len(titles), sample=sample)
    sublayer_column, _ = _get_unit_columns(table)
    for group, (method, rows) in zip(sheet.add_groups(titles), rows_by_method.items(), strict=True):
        if column == _ROUND_COLUMN:  # Round 0 marks a unit that the model had lost before the run.
            rows["value"] = rows["value"].where(rows["value"] > 0)
        method_scale = scale or build_score_scale(rows["value"])
        sublayers = rows.groupby(sublayer_column, sort=False)
        names = [f"{method}_{sublayer}" for sublayer, _ in sublayers]
        panels = list(sheet.add_panels(names, columns=1 if is_stacked else None, group=group).values())
        for axes, (sublayer, units) in zip(panels, sublayers, strict=True):
            _draw_sublayer(axes, str(sublayer), units, method_scale)
            axes.xaxis.label.set_visible(not is_stacked or axes is panels[-1])
            axes.yaxis.label.set_visible(is_stacked or axes is panels[0])
        _add_colorbar(sheet, panels, column, rows["value"], aspect=40 if is_stacked else 15)
    return sheet


def add_map_pages(
    figures: dict[str, Sheet], section: Section, table: pd.DataFrame, column: str = "score", **options: Any
) -> list[Section]:
    """Plots unit maps on as many sheets as it takes for each to fit a page.

    Args:
        figures: The report's figures, to which the sheets are added as NAME, NAME_2, NAME_3 and so on.
        section: The section of the first sheet. Its `figure` is NAME.
        table: As for `plot_unit_maps`.
        column: The column to plot.
        **options: Further arguments of `plot_unit_maps`.

    Returns:
        `section`, and an untitled section for each further sheet.
    """
    _, height = _get_method_layout(table)
    methods_per_page = max(int(_PAGE_HEIGHT_INCHES / height), 1)
    method_indices, _ = pd.factorize(table["method"])
    sections = []
    for page_number, (_, rows) in enumerate(table.groupby(method_indices // methods_per_page), start=1):
        sections.append(section if page_number == 1 else Section("", figure=f"{section.figure}_{page_number}"))
        figures[str(sections[-1].figure)] = plot_unit_maps(rows, column, **options)
    return sections


def _get_unit_columns(table: pd.DataFrame) -> tuple[str, str]:
    return ("attention", "head") if "head" in table else ("sublayer", "neuron")


def _get_method_layout(table: pd.DataFrame) -> tuple[bool, float]:
    """Returns whether one method's maps are stacked vertically, and their total height in inches."""
    sublayer_column, unit_column = _get_unit_columns(table)
    layer_count = table["layer"].max() + 1
    if table[unit_column].max() < MAX_HEADS_SIDE_BY_SIDE:
        return False, 1.6 + 0.1 * layer_count
    return True, 0.5 + table[sublayer_column].nunique() * (0.7 + 0.07 * layer_count)


def _draw_sublayer(axes: Axes, sublayer: str, units: pd.DataFrame, scale: ColorScale) -> None:
    _, unit_column = _get_unit_columns(units)
    grid = units.pivot(index="layer", columns=unit_column, values="value").to_numpy(copy=True)
    if unit_column == "neuron":
        grid.sort(axis=1)
    draw_heatmap(axes, grid, scale)
    axes.set_title(SUBLAYERS[sublayer].title, fontsize="medium")
    axes.set(xlabel="Head" if unit_column == "head" else "Neurons, sorted by value", ylabel="Layer")


def _add_colorbar(sheet: Sheet, panels: Iterable[Axes], column: str, values: pd.Series, aspect: int) -> None:
    label = _VALUE_LABELS.get(column, column)
    if values.isna().any():
        label += "\n(hatched: never)" if column == _ROUND_COLUMN else "\n(hatched: none)"
    panels = list(panels)
    norm = panels[0].images[0].norm
    options: dict[str, Any] = {"aspect": aspect, "extend": "min" if values.min() < norm.vmin else "neither"}
    if column == _ROUND_COLUMN:
        options["ticks"] = MaxNLocator("auto", integer=True, min_n_ticks=1)
    if isinstance(norm, LogNorm | SymLogNorm):
        options["format"] = "{x:g}"  # The default labels are mathtext, which is slow to parse.
    if isinstance(norm, LogNorm) and norm.inverse(1) < 100 * norm.inverse(0):
        options["ticks"] = LogLocator(subs=(1, 3))  # Under two decades have too few powers of ten.
    sheet.add_colorbar(panels, label, **options).minorticks_off()
