"""The report of `python -m t5peek.consistency`."""

import dataclasses

import pandas as pd

from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_small_sample, format_interval, format_interval_column
from t5peek.studies.paraphrase_consistency.metrics import MAIN_METRICS
from t5peek.studies.paraphrase_consistency.plots import METRIC_TITLES, plot_consistency_curves, plot_relation_scores
from t5peek.studies.paraphrase_consistency.study import ConsistencyResult

COLLAPSE_NOTE = (
    "A model that always gives the same answer is perfectly consistent, so read consistency together with the share "
    "of the commonest prediction. Changes are paired over facts."
)
_METRICS_NOTE = (
    "Accuracy is under a relation's first pattern, consistency is the share of pairs of patterns that give the same "
    "object, and consistent accuracy needs every pattern to be correct. The baseline always predicts the relation's "
    "commonest object, so it is perfectly consistent. Brackets are 95% intervals over the facts of these relations."
)


def build_report(result: ConsistencyResult) -> ReportContent:
    """Returns the finding, tables and figure of `result`."""
    table = result.table
    means = result.means.set_index("metric")
    baseline_accuracy = means["value"]["baseline_accuracy"]
    baselines = {"accuracy": baseline_accuracy, "consistent_accuracy": baseline_accuracy}
    texts = {metric: format_interval(*means.loc[metric][["value", "low", "high"]]) for metric in METRIC_TITLES}
    overview = pd.DataFrame(
        {
            "Metric": METRIC_TITLES.values(),
            "Mean over relations": texts.values(),
            "Standard deviation": [format_interval(means["deviation"][metric]) for metric in METRIC_TITLES],
            "Baseline": [format_interval(baselines.get(metric, 100)) for metric in METRIC_TITLES],
        }
    )
    by_relation = pd.DataFrame(
        {"Relation": table["relation"], "Facts": table["facts"], "Patterns": table["patterns"]}
        | {METRIC_TITLES[metric]: format_interval_column(table, metric) for metric in MAIN_METRICS}
        | {"Baseline accuracy": format_interval_column(table, "baseline_accuracy")}
    )
    excluded = ", ".join(table.loc[~table["in_means"], "relation"])
    note = f"Left out of the means, as many-to-many or with under two patterns: {excluded}." if excluded else ""
    finding = f"No relation counts toward the means; relations.csv has each one's scores. {note}"
    if fact_count := result.facts["in_means"].sum():
        finding = (
            f"{describe_small_sample(fact_count, 'facts')} Over {fact_count:,} facts in {table['in_means'].sum()} "
            f"relations, accuracy is {texts['accuracy']}, consistency {texts['consistency']} and consistent accuracy "
            f"{texts['consistent_accuracy']}. The commonest object is correct {baseline_accuracy:.1f}% of the time."
        ).strip()
    return ReportContent(
        finding=finding,
        headline=result.means,
        overview=overview,
        tables={"relations.csv": table, "means.csv": result.means, "predictions.jsonl": result.predictions},
        figures={"relations": plot_relation_scores(table)},
        sections=[
            Section("Means", _METRICS_NOTE, table=overview),
            Section("Relations", note, "relations", by_relation),
        ],
        sample=f"{len(result.facts):,} facts in {len(table):,} relations",
    )


def build_pruning_report(last_result: ConsistencyResult, rounds: pd.DataFrame) -> ReportContent:
    """Returns the report on `last_result` extended by `rounds`, which is from `tabulate_changes` with a `fraction`."""
    content = build_report(last_result)
    overview = format_changes(rounds, {"Round": rounds["round"], "Masked": rounds["fraction"].map("{:.0%}".format)})
    finding = content.finding
    if fact_count := last_result.facts["in_means"].sum():
        declines = f"{_describe_decline(rounds, 'consistency')}, and {_describe_decline(rounds, 'accuracy')}"
        finding = describe_small_sample(fact_count, "facts") or f"Over {fact_count:,} facts, {declines}."
    section = Section("Under pruning", f"{COLLAPSE_NOTE} The sections below are of the last round.", "rounds", overview)
    return dataclasses.replace(
        content,
        finding=finding,
        headline=rounds,
        overview=overview,
        tables=content.tables | {"rounds.csv": rounds},
        figures=content.figures | {"rounds": plot_consistency_curves(rounds, 100 * rounds["fraction"], "Masked (%)")},
        sections=[section, *content.sections],
    )


def format_changes(changes: pd.DataFrame, label_columns: dict[str, pd.Series]) -> pd.DataFrame:
    """Returns `changes`, from `tabulate_changes`, as a table of text that starts with `label_columns`."""
    table = pd.DataFrame(label_columns)
    for metric in (*MAIN_METRICS, "commonest_prediction"):
        table[METRIC_TITLES[metric]] = changes[metric].map(format_interval)
    for metric in ("accuracy", "consistency"):
        table[f"Change in {metric}"] = format_interval_column(changes, f"{metric}_change")
    return table


def _describe_decline(rounds: pd.DataFrame, metric: str) -> str:
    fractions = rounds.loc[rounds[f"{metric}_change_high"] < 0, "fraction"]
    if fractions.empty:
        return f"{metric} does not clearly fall up to {rounds['fraction'].max():.0%} masked"
    return f"{metric} first clearly falls at {fractions.iloc[0]:.0%} masked"
