"""The report of `python -m t5peek.batch`."""

from collections import Counter

import pandas as pd

from t5peek.evaluation.intervals import MIN_SAMPLE_SIZE
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import format_interval_column
from t5peek.studies.paper_claims.claims import CONTROL, EXTENSION
from t5peek.studies.paper_claims.plots import plot_verdicts

_VERDICT_RULE = (
    "A claim holds if the entire 95% interval of its statistic is above the threshold, and fails if none of it is. "
    f"Otherwise, or with under {MIN_SAMPLE_SIZE} questions, it is inconclusive. Statistics and thresholds are the "
    "same for every model. The intervals are over questions, and are not corrected for multiple comparisons."
)


def build_report(claims: pd.DataFrame, runs: pd.DataFrame) -> ReportContent:
    """Lists the paper's claims with each model's results.

    Args:
        claims: The rows of `evaluate_claims` for every model and task, with the columns `model` and `task`.
        runs: One row for each run, with `model`, `task`, `study`, `finding`, `report` and `seconds`.

    Returns:
        The finding, tables and figure.
    """
    sections = [Section("Verdicts", _VERDICT_RULE, "verdicts")]
    groups = claims.groupby(["model", "task"], sort=False)
    for (model, task), rows in groups:
        table = rows[["claim", "source", "statistic", "threshold", "value", "questions", "verdict"]]
        table = table.assign(value=format_interval_column(rows, "value", digits=".3g"))
        studies = runs.loc[(runs["model"] == model) & (runs["task"] == task), ["study", "finding", "report"]]
        sections.append(Section(f"{model} on {task}: the claims", table=table.rename(columns=str.capitalize)))
        sections.append(Section(f"{model} on {task}: the studies", table=studies.rename(columns=str.capitalize)))
    verdicts = claims.loc[~claims["source"].isin([CONTROL, EXTENSION]), "verdict"]
    counts = Counter(verdicts)
    return ReportContent(
        finding=f"Of {len(verdicts):,} tests of the paper's claims, {counts['holds']} hold, {counts['fails']} fail, "
        f"{counts['inconclusive']} are inconclusive and {counts['not tested']} were not made. Our own controls are "
        "listed beside them.",
        headline=claims[["model", "task", "claim", "value", "value_low", "value_high", "verdict"]],
        overview=groups["verdict"].value_counts().unstack(fill_value=0).reset_index(),
        tables={"claims.csv": claims, "runs.csv": runs},
        figures={"verdicts": plot_verdicts(claims)},
        sections=sections,
        sample=f"up to {claims['questions'].max():,} questions for each claim",
    )
