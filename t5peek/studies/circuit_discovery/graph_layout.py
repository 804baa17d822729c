"""A layered layout of an acyclic graph (Sugiyama's method), in which edges pass between the nodes of other rows."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, sparse

_ORDERING_SWEEPS = 12
_STRAIGHTENING_SWEEPS = 40


class GraphLayout(NamedTuple):
    """Positions whose x is in the unit of the widths, and whose y is a row index.

    Attributes:
        nodes: The centre of each node.
        paths: For each edge, its point in every row from its source's to its destination's.
    """

    nodes: Float[np.ndarray, "nodes 2"]
    paths: list[Float[np.ndarray, "points 2"]]


def assign_rows(links: Sequence[tuple[int, int]], bands: Sequence[int]) -> Int[np.ndarray, " nodes"]:
    """Returns each node's row, which is above those of its sources and of all nodes of earlier bands.

    Args:
        links: Each edge's source and destination. A source has the lower index.
        bands: Each node's band, in ascending order.
    """
    rows = np.zeros(len(bands), int)
    first_row = 0
    for node, band in enumerate(bands):
        if node and band != bands[node - 1]:
            first_row = rows.max() + 1
        rows[node] = max([first_row, *(rows[source] + 1 for source, destination in links if destination == node)])
    return rows


def lay_out_graph(
    links: Sequence[tuple[int, int]], rows: Int[np.ndarray, " nodes"], *, node_width: float, edge_width: float
) -> GraphLayout:
    """Moves each node, and each point of an edge, towards its neighbours, without overlaps in a row.

    Args:
        links: Each edge's source and destination.
        rows: From `assign_rows`.
        node_width: The space that a node takes in its row.
        edge_width: The space that an edge takes in a row that it passes.

    Returns:
        The positions.
    """
    all_rows = list(rows)
    paths = []
    for source, destination in links:
        passed_rows = range(rows[source] + 1, rows[destination])
        paths.append([source, *range(len(all_rows), len(all_rows) + len(passed_rows)), destination])
        all_rows += passed_rows
    point_rows = np.array(all_rows)
    point_count = len(point_rows)
    widths = np.where(np.arange(point_count) < len(rows), node_width, edge_width)
    segments = np.array([segment for path in paths for segment in itertools.pairwise(path)])
    below = sparse.csr_array((np.ones(len(segments)), (segments[:, 1], segments[:, 0])), shape=(point_count,) * 2)
    above = below.T.tocsr()

    x = np.zeros(point_count)
    row_members = [np.flatnonzero(point_rows == row) for row in np.unique(point_rows)]
    for sweep in range(_ORDERING_SWEEPS + _STRAIGHTENING_SWEEPS):
        is_upward = sweep % 2 == 0
        # One-sided sweeps reorder the rows to remove crossings. Two-sided ones then straighten the edges.
        neighbours = below if is_upward else above
        if sweep >= _ORDERING_SWEEPS:
            neighbours = below + above
        for members in row_members if is_upward else reversed(row_members):
            counts = neighbours[members].sum(axis=1)
            targets = np.where(counts > 0, neighbours[members] @ x / counts.clip(min=1), x[members])
            x[members] = _separate_points(targets, widths[members])
    points = np.column_stack([x, point_rows])
    return GraphLayout(points[: len(rows)], [points[path] for path in paths])


def _separate_points(targets: Float[np.ndarray, " points"], widths: Float[np.ndarray, " points"]) -> np.ndarray:
    """Returns the positions closest to `targets`, in their order, at which intervals of `widths` do not overlap."""
    order = np.argsort(targets, kind="stable")
    offsets = widths[order].cumsum() - widths[order] / 2
    positions = np.zeros(len(targets))
    positions[order] = optimize.isotonic_regression(targets[order] - offsets).x + offsets
    return positions
