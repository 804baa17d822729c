"""The grid of verdicts."""

import textwrap

import pandas as pd

from t5peek.reporting.sheet import Sheet, escape_mathtext
from t5peek.reporting.style import set_row_labels

VERDICT_COLORS = {"holds": "#9fd0f0", "fails": "#f2b27e", "inconclusive": "0.9", "not tested": "white"}


def plot_verdicts(claims: pd.DataFrame) -> Sheet:
    """Returns a grid of the `verdict` column of `claims`, by `claim` (rows) and by `model` and `task` (columns)."""
    texts = list(claims["claim"].unique())
    groups = claims.groupby(["model", "task"], sort=False)
    sheet = Sheet(6.5 + 1.2 * len(groups), 0.9 + 0.27 * len(texts))
    axes = sheet.add_panel()
    headings = []
    for column, (names, rows) in enumerate(groups):
        headings.append("\n".join(textwrap.fill(str(name), max(16, 40 // len(groups))) for name in names))
        for text, verdict in zip(rows["claim"], rows["verdict"], strict=True):
            axes.barh(texts.index(text), 0.96, 0.9, left=column - 0.48, color=VERDICT_COLORS[verdict])
            axes.text(column, texts.index(text), verdict, ha="center", va="center", size=8)
    axes.set_xticks(range(len(groups)), [escape_mathtext(heading) for heading in headings], size=8)
    set_row_labels(axes, texts, fontsize=8)
    axes.set(xlim=(-0.5, len(groups) - 0.5), frame_on=False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return sheet
