"""The bar chart of answer metrics."""

import pandas as pd

from t5peek.evaluation.metrics import METRICS
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import COLORS, GRAY, style_axes

# The label, the factor to a percentage, and the colour. A Task's own metrics have other units, so they are not drawn.
_BARS = {
    **{name: (metric.label, 1, COLORS[0]) for name, metric in METRICS.items()},
    "empty": ("Empty answers", 100, GRAY),
    "capped": ("Answers at the length limit", 100, GRAY),
}


def plot_metrics(metrics: pd.DataFrame) -> Sheet:
    """Returns a bar for each percentage in `metrics`, which is `AnswerResult.metrics`, with its 95% interval."""
    rows = metrics[metrics["metric"].isin(_BARS)].dropna(subset="value")
    sheet = Sheet(7, 0.8 + 0.4 * len(rows))
    axes = sheet.add_panel()
    for row in rows.to_dict("records"):
        label, factor, color = _BARS[row["metric"]]
        value, low, high = (factor * row[column] for column in ("value", "low", "high"))
        axes.barh(label, value, height=0.6, color=color, alpha=0.7)
        axes.plot([low, high], [label, label], color="black", marker="|", linewidth=1, clip_on=False)
        axes.annotate(f"{value:.1f}", (max(value, high), label), (5, 0), textcoords="offset points", va="center")
    axes.set(xlim=(0, 100), xlabel="Per cent, with 95% interval")
    axes.invert_yaxis()
    style_axes(axes)
    return sheet
