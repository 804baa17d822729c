"""The effects of a corpus, their causal diagram and the distribution of the counts."""

import numpy as np
import pandas as pd

from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import COLORS, GRAY, get_series_style, plot_points, set_row_labels, style_axes

SHORTCUT_TITLES = {
    "cooccurrence": "Co-occurrence",
    "pattern_preference": "Pattern preference",
    "memorisation": "Memorisation",
}
PREDICTOR_TITLES = {"model": "The model", "random_weights": "Random weights", "always_right": "Always correct"}
COUNT_TITLES = {
    "subject_object": "Subject and object",
    "pattern_object": "Pattern and object",
    "sentence": "Complete filled pattern",
}
_EFFECT_LABELS = {"ate": "Adjusted effect (points)", "naive": "Naive difference (points)"}
_TREATMENTS_AND_STRATA = {
    "cooccurrence": ("most frequent\nwith the subject", "count of the subject\nwith the object"),
    "pattern_preference": ("most frequent\nwith the pattern", "the exact sentence\nis in the corpus"),
    "memorisation": ("the exact sentence\nis in the corpus", "count of the pair, pattern,\nwhether the fact is true"),
}


def plot_treatment_effects(table: pd.DataFrame) -> Sheet:
    """Returns the adjusted and the naive effects in `table`, which is `CausalResult.table`, with 95% intervals."""
    sheet = Sheet(9, 3)
    for column, axes in sheet.add_panels(_EFFECT_LABELS, sharex=True, sharey=True).items():
        axes.axvline(0, color=GRAY, linewidth=0.8)
        for index, (predictor, title) in enumerate(PREDICTOR_TITLES.items()):
            rows = table[table["predictor"] == predictor]
            plot_points(axes, np.arange(len(rows)) + 0.2 * (index - 1), rows, column, title, index)
        for row in np.flatnonzero(table.loc[table["predictor"] == "model", column].isna()).tolist():
            axes.text(0.98, row, "no estimate", ha="right", color=GRAY, transform=axes.get_yaxis_transform())
        axes.set_xlabel(_EFFECT_LABELS[column])
        set_row_labels(axes, SHORTCUT_TITLES.values())
    sheet.add_legend()
    return sheet


def plot_causal_diagram() -> Sheet:
    """Returns, for each shortcut, the graph of its strata z, its treatment T and the outcome Y."""
    sheet = Sheet(11, 2.6)
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": GRAY}
    style = {"ha": "center", "va": "center", "size": 9, "bbox": box}
    for shortcut, axes in sheet.add_panels(SHORTCUT_TITLES).items():
        treatment_text, strata_text = _TREATMENTS_AND_STRATA[shortcut]
        strata = axes.text(0.5, 0.8, f"z: {strata_text}", style)
        treatment = axes.text(0.22, 0.15, f"T: {treatment_text}", style)
        outcome = axes.text(0.84, 0.15, "Y: the object\nis predicted", style)
        for start, end, color in ((strata, treatment, GRAY), (strata, outcome, GRAY), (treatment, outcome, COLORS[0])):
            arrow = {"arrowstyle": "-|>", "color": color, "linewidth": 1.5}
            arrow |= {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
            axes.annotate("", end.get_position(), start.get_position(), arrowprops=arrow, zorder=4)
        axes.set_title(SHORTCUT_TITLES[shortcut])
        axes.set_axis_off()
    return sheet


def plot_count_distribution(counts: pd.DataFrame) -> Sheet:
    """Returns, for each kind in `counts`, which is `Counts.table`, the number of items that reach each count."""
    sheet = Sheet(7, 3)
    axes = sheet.add_panel()
    for index, (kind, title) in enumerate(COUNT_TITLES.items()):
        values, frequencies = np.unique(counts.loc[counts["kind"] == kind, "count"], return_counts=True)
        axes.plot(values, frequencies[::-1].cumsum()[::-1], label=title, **get_series_style(index))
    scale = "log" if len(counts) else "linear"
    axes.set(xscale=scale, yscale=scale, xlabel="Sentences", ylabel="Items in at least that many")
    style_axes(axes, has_grid=True)
    sheet.add_legend()
    return sheet
