"""The heatmap of divergences between entity types. `reporting.unit_maps` draws the maps of scores."""

import numpy as np
import pandas as pd

from t5peek.reporting.heatmaps import build_linear_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import set_column_labels, set_row_labels


def plot_divergences(divergences: pd.DataFrame) -> Sheet:
    """Returns `TypeMaps.divergences` as a matrix in which similar types are adjacent (Figure 12 of the paper)."""
    from scipy.cluster import hierarchy

    matrix = divergences.pivot(index="type", columns="other", values="kl")
    if len(matrix) > 2:
        distances = np.nan_to_num((matrix + matrix.T).to_numpy(), posinf=1e9)[np.triu_indices(len(matrix), 1)]
        order = hierarchy.leaves_list(hierarchy.linkage(distances.clip(0), "average", optimal_ordering=True))
        matrix = matrix.iloc[order, order]
    size = 3 + 0.3 * len(matrix)
    sheet = Sheet(size + 1.2, size)
    axes = sheet.add_panel()
    draw_heatmap(axes, matrix, build_linear_scale(matrix))
    labels = [name[:30] for name in matrix.index]
    set_row_labels(axes, labels)
    set_column_labels(axes, labels)
    sheet.add_colorbar([axes], "KL(row || column), in nats", shrink=0.8)
    return sheet
