"""The report of `python -m t5peek.answer`."""

import pandas as pd

from t5peek.evaluation.metrics import EXACT_MATCH, METRICS, Metric
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import format_answers, format_interval
from t5peek.studies.answering.plots import plot_metrics
from t5peek.studies.answering.study import AnswerResult

_MAX_SHOWN_ANSWERS = 200
_LABELS = {name: metric.label for name, metric in METRICS.items()} | {
    "empty": "Empty (%)",
    "capped": "At the length limit (%)",
}
_FRACTION_METRICS = ("empty", "capped")


def build_report(result: AnswerResult) -> ReportContent:
    """Returns the finding, tables and figure of `result`."""
    metrics = result.metrics.dropna(subset="value")
    metric = result.settings.task_metric
    overview = pd.DataFrame(
        {
            "Metric": [_LABELS.get(name, name) for name in metrics["metric"]],
            "Value (95% interval)": [_format_metric(*row) for row in metrics.itertuples(index=False)],
        }
    )
    return ReportContent(
        finding=_describe_finding(result.table, metrics, metric),
        headline=metrics,
        overview=overview,
        tables={"predictions.jsonl": result.table, "metrics.csv": metrics},
        figures={"metrics": plot_metrics(metrics)},
        sections=[Section("Metrics", figure="metrics", table=overview), _build_answers_section(result.table, metric)],
        sample=f"{len(result.table):,} questions",
    )


def _format_metric(name: str, value: float, low: float, high: float) -> str:
    if name not in _LABELS:
        return f"{value:.4g}"
    return format_interval(value, low, high, scale=100 if name in _FRACTION_METRICS else 1)


def _build_answers_section(table: pd.DataFrame, metric: Metric) -> Section:
    rows = table.head(_MAX_SHOWN_ANSWERS)
    answers = pd.DataFrame(
        {
            "Question": rows["question"],
            "Accepted answers": rows["answers"].map(format_answers),
            "Prediction": rows["prediction"],
        }
    )
    if metric is EXACT_MATCH:
        answers["Correct"] = rows["correct"].map({True: "yes", False: "no"}).fillna("")
    else:
        answers[metric.label] = [format_interval(value, scale=100) for value in rows[metric.name]]
    note = f"The first {len(rows)} of {len(table):,}; predictions.jsonl has them all." if len(table) > len(rows) else ""
    return Section("Answers", note, table=answers)


def _describe_finding(table: pd.DataFrame, metrics: pd.DataFrame, metric: Metric) -> str:
    is_correct = table["correct"].dropna()
    if is_correct.empty:
        return f"Questions answered: {len(table):,}. None has an accepted answer, so nothing is graded."
    row = metrics[metrics["metric"] == metric.name].iloc[0]
    score = f"{metric.phrase} {row['value']:.1f}"
    if pd.notna(row["low"]):
        score += f" (95% interval {row['low']:.1f} to {row['high']:.1f})"
    if metric is EXACT_MATCH:
        finding = f"The model gets {int(is_correct.sum()):,} of {len(is_correct):,} right: {score}."
    else:
        finding = f"On {len(is_correct):,} questions the model scores {score}."
    if ungraded_count := len(table) - len(is_correct):
        finding += f" Not graded, for lack of an accepted answer: {ungraded_count:,} more."
    return finding
