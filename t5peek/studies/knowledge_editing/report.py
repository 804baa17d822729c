"""The report of `python -m t5peek.edit`."""

import pandas as pd

from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_small_sample, format_interval_column
from t5peek.studies.knowledge_editing.edit_log import LOG_FILE
from t5peek.studies.knowledge_editing.evaluation import METRIC_TITLES
from t5peek.studies.knowledge_editing.plan import EditPlan
from t5peek.studies.knowledge_editing.plots import plot_metrics
from t5peek.studies.knowledge_editing.study import EditResult

_MAX_LISTED_ROWS = 1000
_KIND_TITLES = {
    "edited": "Edited question",
    "earlier": "Earlier edit",
    "paraphrase": "Paraphrase",
    "removed": "Removed edit",
    "same_subject": "Same subject",
    "other_subject": "Other subject",
    "unrelated": "Unrelated",
}
_METRICS_NOTE = (
    "Every answer is decoded greedily. An edited question or a paraphrase must get exactly the new answer, an erased "
    "answer must no longer occur, and any other question must get the same text as before. Brackets are 95% intervals."
)


def build_report(result: EditResult, plan: EditPlan, directory: str) -> ReportContent:
    """Returns the finding, tables and figure of `result`, which applied `plan` and is saved in `directory`."""
    metrics = result.metrics
    overview = pd.DataFrame(
        {
            "Method": metrics["method"],
            "Metric": metrics["metric"].map(METRIC_TITLES),
            "Questions": metrics["count"],
            "Percent": format_interval_column(metrics, "value"),
        }
    )
    answers = result.answers
    first_answers = answers[answers["method"] == answers["method"].iloc[0]]
    built_in_kinds = first_answers.loc[first_answers["built_in"], "kind"].unique()
    note = _METRICS_NOTE
    if len(built_in_kinds):
        note += f" Built-in questions were used for the columns that the edits lack: {', '.join(built_in_kinds)}."
    sections = [
        Section("Metrics", note, "metrics", overview),
        _list_answers("Failed edits", result.failed, "failed.csv"),
        _list_answers("Answers that changed by accident", result.changed, "changed.csv"),
        _list_answers("All edits", first_answers[first_answers["kind"].isin(["edited", "removed"])], "answers.jsonl"),
    ]
    return ReportContent(
        finding=f"{_describe_result(result, plan, first_answers)} The model is in {directory}.",
        headline=metrics,
        overview=overview,
        tables={
            "metrics.csv": metrics,
            "failed.csv": result.failed,
            "changed.csv": result.changed,
            "answers.jsonl": answers,
            LOG_FILE: result.log.to_frame(),
        },
        figures={"metrics": plot_metrics(metrics)},
        sections=sections,
        sample=f"{len(plan.edits):,} edits",
    )


def _describe_result(result: EditResult, plan: EditPlan, answers: pd.DataFrame) -> str:
    sentences = []
    if plan.removed:
        sentences.append(f"Earlier edits removed or replaced: {len(plan.removed):,}.")
    if plan.edits:
        entry = result.log.entries[-1]
        sentences.append(f"Edits applied with {entry.method} in encoder layer {entry.layer}: {len(plan.edits):,}.")
    metrics = result.metrics[result.metrics["method"] == answers["method"].iloc[0]]
    caveat = describe_small_sample(len(plan.edits), "edits") if plan.edits else ""
    if plan.edits and not caveat:
        values = [
            f"{text} of {count:,}" for text, count in zip(_format_percentages(metrics), metrics["count"], strict=True)
        ]
    else:
        values = [f"{row['successes']:,} of {row['count']:,}" for row in metrics.to_dict("records")]
    parts = [f"{METRIC_TITLES[name].lower()} {value}" for name, value in zip(metrics["metric"], values, strict=True)]
    sentences.append(f"{'; '.join(parts).capitalize()}.")
    if unknown_count := int(((answers["kind"] == "edited") & answers["metric"].isna()).sum()):
        sentences.append(f"Erased facts that the model did not know, which are not counted: {unknown_count:,}.")
    return " ".join(filter(None, [*sentences, caveat]))


def _format_percentages(metrics: pd.DataFrame) -> list[str]:
    return [text.replace(" (", "% (") for text in format_interval_column(metrics, "value")]


def _list_answers(title: str, answers: pd.DataFrame, file_name: str) -> Section:
    if answers.empty:
        return Section(title, "None.")
    order = answers["kind"].map(list(_KIND_TITLES).index).argsort(kind="stable")
    rows = answers.iloc[order.to_numpy()[:_MAX_LISTED_ROWS]]
    table = pd.DataFrame(
        {
            "Method": rows["method"],
            "Edit": rows["edit"].map(lambda edit_id: str(edit_id or "")),
            "Kind": rows["kind"].map(_KIND_TITLES),
            "Question": rows["question"],
            "Before": rows["before"],
            "After": rows["after"],
            "Expected": rows["expected"].fillna(""),
        }
    )
    note = f"The first {len(rows):,} of {len(answers):,}; {file_name} has all." if len(rows) < len(answers) else ""
    return Section(title, note, table=table.drop(columns="Expected") if file_name == "changed.csv" else table)
