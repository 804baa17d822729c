"""The report of `python -m t5peek.gradients`."""

import pandas as pd

from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_small_sample, format_interval_column
from t5peek.studies.gradient_maps.maps import concatenate_tables
from t5peek.studies.gradient_maps.plots import plot_gradient_maps, plot_gradient_means
from t5peek.studies.gradient_maps.study import GradientResult

SCALING_NOTE = (
    "Multiplying W_q by c and dividing W_k by c changes no output, yet changes their gradient ratio by c squared. "
    "So gradient, the paper's measure, depends on how the weights are scaled, and scaled does not."
)


def build_report(result: GradientResult) -> ReportContent:
    """Returns the finding, tables and figures of `result`."""
    means = result.means
    gold_means = means[means["targets"] == "gold"]
    overview = format_ratio_table(gold_means)
    questions_by_targets = {"gold": result.maps.questions}
    tables = {"gradients.csv": result.table, "means.csv": means}
    scale_table = pd.concat([result.table, result.shuffled.table]) if result.shuffled else None
    figures = {"gradients": plot_gradient_maps(result.table, scale_table), "means": plot_gradient_means(means)}
    title = "With answers of the wrong type"
    shuffle_section = Section(title, "Skipped: it needs TYPE_SHUFFLE, and answers of at least two entity types.")
    if result.shuffled:
        questions_by_targets["shuffled"] = result.shuffled.questions
        shuffled_count = result.shuffled.questions["example"].nunique()
        tables["shuffled_gradients.csv"] = result.shuffled.table
        figures["shuffled"] = plot_gradient_maps(result.shuffled.table, scale_table)
        figures["shuffled"].sample = f"{shuffled_count:,} questions with answers of the wrong type"
        text = f"Each of the {shuffled_count:,} answers with an entity type was replaced by one of another type."
        shuffle_section = Section(title, text, "shuffled", format_ratio_table(means[means["targets"] == "shuffled"]))
    tables["questions.csv"] = concatenate_tables(questions_by_targets, "targets")
    if result.agreement is not None and result.predictions is not None:
        tables |= {"type_agreement.csv": result.agreement, "predictions.jsonl": result.predictions}
    sections = [
        Section("Gradient maps", SCALING_NOTE, "gradients"),
        Section("Means by matrix", "Over all layers and heads, with 95% intervals over questions.", "means", overview),
        shuffle_section,
        _build_agreement_section(result.agreement),
    ]

    raw_ratio, scaled_ratio = format_interval_column(gold_means.query("matrix == 'k'"), "q_ratio", digits=".2f")
    count = result.maps.questions["example"].nunique()
    finding = (
        f"{describe_small_sample(count, 'questions')} Over {count:,} questions, the gradient in W_q is {raw_ratio} "
        f"times that in W_k. Scaled by the weights, it is {scaled_ratio} times."
    )
    return ReportContent(
        finding=finding.strip(),
        headline=means,
        overview=overview,
        tables=tables,
        figures=figures,
        sections=sections,
        sample=f"{count:,} questions",
    )


def format_ratio_table(means: pd.DataFrame) -> pd.DataFrame:
    """Returns `means`, a `GradientMaps.means`, as text with one row for each matrix."""
    table = pd.DataFrame({"Matrix": means["matrix"].unique()})
    for measure, rows in means.groupby("measure", sort=False):
        table[f"Mean {measure}"] = [f"{value:.3g}" for value in rows["mean"]]
        table[f"W_q / matrix, {measure}"] = format_interval_column(rows, "q_ratio", digits=".2f")
    return table


def _build_agreement_section(agreement: pd.DataFrame | None) -> Section:
    title = "Do prediction and answer share a type?"
    if agreement is None:
        return Section(title, "Skipped: it needs TYPE_AGREEMENT, and SPACY for questions with their own types.")
    table = pd.DataFrame({"Predictions": agreement["answers"], "Count": agreement["count"]})
    table["Same type (%)"] = format_interval_column(agreement, "same_type")
    table["By chance (%)"] = agreement["chance"].round(1)
    return Section(title, "Among the questions whose answer spaCy gives a type.", table=table)
