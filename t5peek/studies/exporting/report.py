"""The report of `python -m t5peek.export`."""

import pandas as pd

from t5peek.evaluation.metrics import EXACT_MATCH, get_task_metric
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import format_interval_column
from t5peek.studies.exporting.plots import plot_size_and_speed
from t5peek.studies.exporting.study import Comparison

_MAX_SHOWN_DIFFERENCES = 50


def build_report(comparison: Comparison, *, round_description: str, directory: str, file_bytes: int) -> ReportContent:
    """Builds the report of an export.

    Args:
        comparison: The exported model's size, speed and answers.
        round_description: The first sentences of the finding, on the exported round.
        directory: Where the model was written.
        file_bytes: The size of its weights.

    Returns:
        The finding, tables and figure.
    """
    table = comparison.table
    predictions = comparison.predictions
    masked, exported = table.to_dict("records")
    overview = pd.DataFrame(
        {
            "Model": table["model"],
            "Parameters": table["parameters"].map("{:,}".format),
            "Questions per second": table["questions_per_second"].round(1),
            "Same as masked (%)": table["same"].round(1),
            "Same as original (%)": format_interval_column(table, "same_as_original"),
            "Retained (%)": format_interval_column(table, "retained", scale=100),
        }
    )
    metric = get_task_metric(table.columns)
    if metric is not EXACT_MATCH:
        overview[metric.label] = format_interval_column(table, metric.name)
        overview[f"Original {metric.phrase}"] = format_interval_column(table, f"original_{metric.name}")
    speedup = exported["questions_per_second"] / masked["questions_per_second"]
    finding = (
        f"{round_description} It is in {directory}: {exported['parameters'] / masked['parameters']:.0%} of the "
        f"parameters, in {file_bytes / 1e6:,.0f} MB. Read back, it answers {speedup:.2f} times as fast as the masked "
        "model."
    )
    if exported["compared"]:
        finding += (
            f" It gives the original model's answer to {exported['same_as_original']:.1f}% of "
            f"{exported['compared']:,} questions."
        )
    text = (
        f"The exported model was read back from its files, and should answer all {len(predictions):,} questions as the "
        f"masked one does. The original is compared on {exported['compared']:,} of them, and knows "
        f"{exported['known']:,}. Each rate is one timing, after a warm-up."
    )
    if excluded_count := len(predictions) - exported["compared"]:
        text += f" The run may have fitted on the other {excluded_count:,}."
    sections = [Section("Size, speed and quality", text, "size_and_speed", overview)]
    differing = predictions[predictions["masked"] != predictions["exported"]].head(_MAX_SHOWN_DIFFERENCES)
    if not differing.empty:
        sections.append(Section("Answers that differ", "Rounding can reorder nearly equal logits.", table=differing))
    return ReportContent(
        finding=finding,
        headline=table.assign(file_bytes=[None, file_bytes]),
        overview=overview,
        tables={"comparison.csv": table, "predictions.jsonl": predictions},
        figures={"size_and_speed": plot_size_and_speed(table)},
        sections=sections,
        sample=f"{len(predictions):,} questions",
    )
