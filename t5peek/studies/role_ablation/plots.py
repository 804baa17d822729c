"""The stacked bars of changed predictions."""

import pandas as pd

from t5peek.nn.sublayers import SUBLAYERS
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import COLORS, style_axes

_CHANGE_COLORS = {"same": "0.8", "overlapping": COLORS[5], "different": COLORS[4]}
_MIN_LABELED_PERCENTAGE = 3


def plot_changes(table: pd.DataFrame) -> Sheet:
    """Returns a stacked bar for each row of `table`, which is `RolesResult.table`."""
    labels = []
    for row in table.to_dict("records"):
        note = "" if row["reached"] else ", drop never reached"
        labels.append(f"{SUBLAYERS[row['part']].title}\n{row['fraction']:.0%} masked{note}")
    sheet = Sheet(8, 1.2 + 0.5 * len(table))
    axes = sheet.add_panel()
    left = pd.Series(0.0, index=table.index)
    for change, color in _CHANGE_COLORS.items():
        bars = axes.barh(labels, table[change], left=left, color=color, label=change.capitalize(), height=0.7)
        texts = [f"{value:.0f}" if value >= _MIN_LABELED_PERCENTAGE else "" for value in table[change]]
        axes.bar_label(bars, texts, label_type="center")
        left += table[change]
    axes.set(xlim=(0, 100), xlabel="Predictions, compared with the unpruned model's (%)")
    axes.invert_yaxis()
    style_axes(axes)
    sheet.add_legend()
    return sheet
