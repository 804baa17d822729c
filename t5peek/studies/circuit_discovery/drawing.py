"""Draws a circuit's strongest edges as a graph, from the encoder's embedding at the bottom to the logits at the top."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from scipy import interpolate

from t5peek.nn.config import STACKS
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import COLORS, GRAY, add_note
from t5peek.studies.circuit_discovery.graph_layout import assign_rows, lay_out_graph
from t5peek.studies.circuit_discovery.tables import select_circuit_edges

_INPUT_STYLES = {  # the label, the colour, and the offset in inches at which an edge enters its destination
    "q": ("To a query", COLORS[1], -0.22),
    "k": ("To a key", COLORS[2], 0.22),
    "v": ("To a value", COLORS[0], 0),
    "": ("To an FF or the logits", GRAY, 0),
}
_FILL_COLORS = {
    **dict.fromkeys(("encoder", "decoder"), "#DCEBF7"),
    **dict.fromkeys(("encoder_ff", "decoder_ff"), "#E8E8E8"),
    "cross": "#FBE8C8",
}
_NODE_WIDTH_INCHES = 1.25
_NODE_HEIGHT_INCHES = 0.2
_EDGE_WIDTH_INCHES = 0.09
_ROW_HEIGHT_INCHES = 0.62
_MIN_WIDTH_INCHES = 8
_MIN_LINE_WIDTH = 0.7
_MAX_LINE_WIDTH = 8
_SAMPLES_PER_ROW = 40


def select_drawn_edges(circuit: pd.DataFrame, count: int) -> pd.DataFrame:
    """Returns the first `count` rows of `circuit`, and each drawn node's strongest incoming and outgoing edge in it.

    Args:
        circuit: From `select_circuit_edges`.
        count: The number of strongest edges.
    """
    strongest = {end: circuit.drop_duplicates(end) for end in ("source_index", "destination_index")}
    drawn = circuit.head(count)
    while True:
        node_indices = np.union1d(drawn["source_index"], drawn["destination_index"])
        additions = [rows[rows[end].isin(np.setdiff1d(node_indices, drawn[end]))] for end, rows in strongest.items()]
        if all(rows.empty for rows in additions):
            return drawn
        drawn = circuit.loc[drawn.index.union(additions[0].index).union(additions[1].index)]


def draw_circuit(edges: pd.DataFrame, nodes: pd.DataFrame, count: int) -> Sheet:
    """Draws the `count` strongest circuit edges of a `CircuitResult`'s `edges`, between its `nodes`."""
    circuit = select_circuit_edges(edges, nodes)
    if circuit.empty:
        sheet = Sheet(6, 2)
        add_note(sheet.add_panel(), "The circuit has no edges")
        sheet.panels["main"].set_axis_off()
        return sheet
    drawn = select_drawn_edges(circuit, count)
    node_indices, links = np.unique(drawn[["source_index", "destination_index"]].to_numpy(), return_inverse=True)
    drawn_nodes = nodes.loc[node_indices]
    rows = assign_rows(links.tolist(), list(map(STACKS.index, drawn_nodes["stack"])))
    layout = lay_out_graph(links.tolist(), rows, node_width=_NODE_WIDTH_INCHES, edge_width=_EDGE_WIDTH_INCHES)

    x = np.concatenate(layout.paths)[:, 0]
    margin = max(_NODE_WIDTH_INCHES, (_MIN_WIDTH_INCHES - np.ptp(x)) / 2)
    sheet = Sheet(np.ptp(x) + 2 * margin, _ROW_HEIGHT_INCHES * (rows.max() + 1) + 0.8)
    axes = sheet.add_panel()
    axes.set(xlim=(x.min() - margin, x.max() + margin), ylim=(-0.5, rows.max() + 0.5))
    axes.set_axis_off()
    for stack, color in zip(STACKS, ("#F7F7F7", "#FFFBF2"), strict=True):
        _draw_band(axes, rows[drawn_nodes["stack"] == stack], stack.capitalize(), color)
    for node, (node_x, row) in zip(drawn_nodes.to_dict("records"), layout.nodes, strict=True):
        box = {"boxstyle": "round,pad=0.3", "facecolor": _FILL_COLORS.get(node["sublayer"], "white"), "linewidth": 0.6}
        axes.text(node_x, row, node["node"], fontsize=9, ha="center", va="center", bbox=box)
    largest = drawn["score"].abs().max()
    for edge, path in zip(drawn.to_dict("records"), layout.paths, strict=True):
        _draw_edge(axes, path, layout.nodes, edge["input"], edge["score"] / (largest or 1))

    for label, color, _ in _INPUT_STYLES.values():
        axes.plot([], [], color=color, linewidth=2.5, label=label)
    axes.plot([], [], color="black", linestyle="--", label="Negative score")
    sheet.add_legend(columns=5)
    title = f"{len(drawn):,} of the circuit's {len(circuit):,} edges"
    axes.set_title(f"{title}, directed upwards. The widest has a score of magnitude {largest:.3g}.", fontsize="medium")
    return sheet


def _draw_band(axes: Axes, rows: np.ndarray, label: str, color: str) -> None:
    if len(rows):
        axes.axhspan(rows.min() - 0.47, rows.max() + 0.47, color=color, zorder=0)
        center = (rows.min() + rows.max()) / 2
        axes.text(0.01, center, label, color=GRAY, rotation=90, va="center", transform=axes.get_yaxis_transform())


def _draw_edge(
    axes: Axes, path: Float[np.ndarray, "points 2"], node_points: np.ndarray, input_name: str, relative_score: float
) -> None:
    _, color, offset = _INPUT_STYLES[input_name]
    half_height = _NODE_HEIGHT_INCHES / _ROW_HEIGHT_INCHES / 2
    knots = []
    for x, row in [*path[:-1], path[-1] + (offset, 0)]:
        # Next to a node the edge is vertical, so that it does not cut the node's corner.
        is_near_node = (np.abs(node_points - (x, row)) < (_NODE_WIDTH_INCHES * 0.8, 0.5)).all(axis=1).any()
        knots += [(row - half_height, x), (row + half_height, x)] if is_near_node else [(row, x)]
    y = np.linspace(path[0, 1], path[-1, 1], _SAMPLES_PER_ROW * len(path))
    axes.plot(
        interpolate.pchip_interpolate(*np.transpose(knots), y),
        y,
        color=color,
        alpha=0.75,
        linewidth=max(_MAX_LINE_WIDTH * abs(relative_score), _MIN_LINE_WIDTH),
        linestyle="--" if relative_score < 0 else "-",
        solid_capstyle="butt",
    )
