"""The faithfulness curves, and the map of a circuit's scores between sublayers."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from t5peek.nn.sublayers import CROSS_ATTENTION
from t5peek.reporting.heatmaps import ColorScale, build_score_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import GRAY, add_note, plot_line, set_row_labels
from t5peek.studies.circuit_discovery.findings import format_fraction
from t5peek.studies.circuit_discovery.graph import LOGITS
from t5peek.studies.circuit_discovery.tables import select_circuit_edges

METHOD_LABELS = {"edges": "Ranked by edge", "nodes": "Ranked by node", "random": "Random edges"}
_CELL_INCHES = 0.135
_MIN_MAP_CELLS = 12
_MAX_TICK_COUNT = 12
_MAP_PANELS = {  # by the stacks of the source and the destination
    ("encoder", "encoder"): "Within the encoder",
    ("encoder", "decoder"): "Encoder to cross-attention",
    ("decoder", "decoder"): "Within the decoder",
}


def plot_faithfulness(faithfulness: pd.DataFrame) -> Sheet:
    """Returns a curve with its interval for each `method` of `CircuitResult.faithfulness`."""
    sheet = Sheet(7, 4)
    axes = sheet.add_panel()
    for index, (method, label) in enumerate(METHOD_LABELS.items()):
        rows = faithfulness[faithfulness["method"] == method]
        style = {"color": GRAY, "linestyle": "--"} if method == "random" else {}
        plot_line(axes, rows["edge_fraction"], rows, "faithfulness", label, index, **style)  # type: ignore[arg-type]
    fractions = faithfulness["edge_fraction"].unique()
    axes.set_xscale("symlog", linthresh=fractions[1], linscale=0.4)  # linear below the first fraction, to include 0
    if len(fractions) <= _MAX_TICK_COUNT:
        axes.set_xticks(fractions)
    axes.xaxis.set_major_formatter(lambda fraction, _: format_fraction(fraction))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="Edges in the circuit", ylabel="Faithfulness", xlim=(-fractions[1] / 4, 1.2))
    if faithfulness["faithfulness"].isna().all():
        add_note(axes, "The clean and the corrupted run do not differ")
    sheet.add_legend()
    return sheet


def plot_edge_map(edges: pd.DataFrame, nodes: pd.DataFrame) -> Sheet:
    """Returns heatmaps of the circuit's scores between sublayers, from a `CircuitResult`'s `edges` and `nodes`."""
    sublayers = nodes["node"].str.split(".").str[:2].str.join(".")
    circuit = select_circuit_edges(edges, nodes)
    ends = [sublayers.to_numpy()[circuit[end]] for end in ("source_index", "destination_index")]
    totals = circuit["score"].abs().groupby(ends).sum().unstack()
    grids = {}
    for (source_stack, destination_stack), title in _MAP_PANELS.items():
        is_source = (nodes["stack"] == source_stack) & (nodes["sublayer"] != LOGITS)
        is_destination = (nodes["stack"] == destination_stack) & ~nodes["sublayer"].str.endswith("_embedding")
        if source_stack != destination_stack:
            is_destination = nodes["sublayer"] == CROSS_ATTENTION.name
        grids[title] = totals.reindex(sublayers[is_source].unique(), columns=sublayers[is_destination].unique())

    widths = [max(len(grid.columns), _MIN_MAP_CELLS) for grid in grids.values()]
    sheet = Sheet(4 + _CELL_INCHES * sum(widths), 2 + _CELL_INCHES * max(_MIN_MAP_CELLS, *map(len, grids.values())))
    panels = sheet.add_panels(grids, width_ratios=widths)
    scale = build_score_scale(totals)
    for title, axes in panels.items():
        _draw_totals(axes, grids[title], scale)
        axes.set(title=title, xlabel="Destination", ylabel="Source")
        axes.yaxis.label.set_visible(axes is sheet.axes[0])
    if drawn_panels := [axes for axes in panels.values() if axes.images]:
        sheet.add_colorbar(drawn_panels, "Summed magnitude of the circuit's scores", aspect=40)
    return sheet


def _draw_totals(axes: Axes, grid: pd.DataFrame, scale: ColorScale) -> None:
    if grid.empty:
        add_note(axes, "No sublayers")
        return
    draw_heatmap(axes, grid, scale)
    axes.patch.set_hatch("")  # a blank cell has no edge; it is not a missing measurement
    set_row_labels(axes, grid.index, fontsize=7)
    axes.set_xticks(range(len(grid.columns)), grid.columns, fontsize=7, rotation=90)
