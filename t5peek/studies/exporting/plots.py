"""The bar charts of size and speed."""

import pandas as pd

from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import COLORS, GRAY, style_axes

# By column: the axis label, and the factor to its unit.
_PANELS = {"parameters": ("Parameters (millions)", 1e-6), "questions_per_second": ("Questions per second", 1)}


def plot_size_and_speed(table: pd.DataFrame) -> Sheet:
    """Returns the size and the speed of each model in `table`, which is `Comparison.table`."""
    sheet = Sheet(8, 1.8)
    for column, axes in sheet.add_panels(_PANELS, sharey=True).items():
        label, scale = _PANELS[column]
        values = scale * table[column]
        bars = axes.barh(table["model"].str.capitalize(), values, color=[GRAY, COLORS[0]], height=0.6)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(xlabel=label, xlim=(0, 1.15 * values.max()), ylim=(1.5, -0.5))
        style_axes(axes)
    return sheet
