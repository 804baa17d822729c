"""The report of `python -m t5peek.prune` with `ROLES`."""

import math

import pandas as pd

from t5peek.evaluation.intervals import MIN_SAMPLE_SIZE, compute_wilson_interval
from t5peek.evaluation.metrics import get_task_metric
from t5peek.nn.sublayers import SUBLAYERS
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_sample, describe_small_sample, format_interval, format_interval_column
from t5peek.studies.role_ablation.plots import plot_changes
from t5peek.studies.role_ablation.study import CHANGES, RolesResult

_MAX_EXAMPLES = 10
ABLATION_NOTES = {
    "mean": "A masked unit's output was replaced by its mean over the tokens of the scoring questions.",
    "resample": "A masked unit's output was replaced by its output on another scoring question.",
}


def build_report(result: RolesResult) -> ReportContent:
    """Returns the finding, tables and figure of `result`."""
    table = result.table
    metric = get_task_metric(table.columns)
    known_count = table["known"].iloc[0]
    changed = result.predictions[result.predictions["change"] != "same"]
    overview = _build_overview(table)
    text = (
        f"Each sublayer type was pruned alone until {metric.phrase}, {table[f'whole_{metric.name}'].iloc[0]:.1f} in "
        "the unpruned model, had fallen by DROP. Predictions overlap if they share a normalised word. Brackets are 95% "
        "intervals."
    )
    if result.ablation != "zero":
        text += f" {ABLATION_NOTES[result.ablation]}"
    sections = [Section("How the predictions changed", text, "roles", overview)]
    for name, rows in changed.groupby("part", sort=False):
        examples = rows.iloc[:: math.ceil(len(rows) / _MAX_EXAMPLES)][["question", "before", "after", "change"]]
        title = f"{SUBLAYERS[str(name)].title}: evenly spaced examples"
        sections.append(Section(title, table=examples.replace("", "(empty)").rename(columns=str.capitalize)))
    return ReportContent(
        finding=_describe_finding(changed, known_count),
        headline=table,
        overview=overview,
        tables={"roles.csv": table, "search.csv": result.search, "predictions.jsonl": result.predictions},
        figures={"roles": plot_changes(table)},
        sections=sections,
        sample=describe_sample(metric, known_count, len(result.predictions) // len(table)),
    )


def _build_overview(table: pd.DataFrame) -> pd.DataFrame:
    masked = [
        f"{row['pruned']:,} ({row['fraction']:.0%}){'' if row['reached'] else ', never reached'}"
        for row in table.to_dict("records")
    ]
    metric = get_task_metric(table.columns)
    columns = {"Sublayer": table["part"], "Masked": masked, metric.label: format_interval_column(table, metric.name)}
    return pd.DataFrame(columns | {f"{name.capitalize()} (%)": format_interval_column(table, name) for name in CHANGES})


def _describe_finding(changed: pd.DataFrame, known_count: int) -> str:
    if changed.empty:
        return "Pruning changed no prediction."
    phrases = []
    for name, rows in changed.groupby("part", sort=False):
        is_overlapping = (rows["change"] == "overlapping").to_numpy()
        phrase = f"{is_overlapping.sum():,} of {len(rows):,}"
        if len(rows) >= MIN_SAMPLE_SIZE:
            percentage = format_interval(*compute_wilson_interval(is_overlapping), scale=100, digits=".0f")
            phrase += f", or {percentage} per cent,"
        phrases.append(f"{phrase} for {name}")
    finding = f"Of the predictions that pruning changed, those that kept a word are {'; '.join(phrases)}."
    return f"{describe_small_sample(known_count, 'known answers')} {finding}".strip()
