"""The reports of `python -m t5peek.causal`, with and without a model."""

import pandas as pd

from t5peek.data.corpus.counting import Counts
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import format_interval_column
from t5peek.studies.corpus_effects import plots
from t5peek.studies.corpus_effects.study import CausalResult

COUNTS_FILE = "counts.jsonl"
CORPUS_FILE = "corpus.jsonl"
_TEST_TITLES = {
    "drop_subject": "Drop the subject",
    "swap_pattern": "Swap in a pattern of another meaning",
    "paraphrase": "Paraphrase",
}
_EFFECTS_NOTE = (
    "Each effect is the increase, in points, in the probability that the model predicts an object when that object is "
    "treated. It is adjusted over the strata that have both arms; the naive difference is not. Brackets are 95% "
    "intervals from resampling the subjects. One sample of random weights prefers some objects too, so it shows how "
    "large an effect can arise by chance. An always-correct model shows the effect that the truth alone gives."
)
_DIAGRAM_NOTE = (
    "The estimates assume that the strata block every other path from the treatment to the prediction. Any other "
    "common cause, such as an object's overall frequency, stays in the estimate."
)
_BEHAVIOR_NOTE = (
    "How often the prediction under the first pattern is unchanged. An unchanged prediction without the subject "
    "indicates pattern preference, and under another meaning co-occurrence. A correct prediction that a paraphrase "
    "changes indicates memorisation."
)


def build_counting_report(counts: Counts, corpus_name: str) -> ReportContent:
    """Returns the tables and figure of `counts`, which are of the corpus `corpus_name`."""
    totals = counts.table.groupby("kind")["count"].agg(distinct="size", count="sum")
    totals = totals.reindex(list(plots.COUNT_TITLES), fill_value=0).reset_index(names="kind")
    overview = pd.DataFrame(
        {"Found together": plots.COUNT_TITLES.values(), "Distinct": totals["distinct"], "Count": totals["count"]}
    )
    sample = f"{counts.files['sentences'].sum():,} sentences"
    text = f"{sample} in {len(counts.files):,} file(s) of {corpus_name}."
    return ReportContent(
        finding=f"Counted {text} Give this directory in COUNTS to estimate the effects.",
        headline=totals,
        overview=overview,
        tables={COUNTS_FILE: counts.table, CORPUS_FILE: counts.files},
        figures={"counts": plots.plot_count_distribution(counts.table)},
        sections=[Section("The corpus", text, "counts", overview)],
        sample=sample,
    )


def build_report(result: CausalResult, corpus_name: str) -> ReportContent:
    """Returns the finding, tables and figures of `result`, whose counts are of the corpus `corpus_name`."""
    table = result.table
    tests = result.tests
    counting = build_counting_report(result.counts, corpus_name)
    overview = pd.DataFrame(
        {
            "Shortcut": table["shortcut"].map(plots.SHORTCUT_TITLES),
            "Predictor": table["predictor"].map(plots.PREDICTOR_TITLES),
            "Effect": format_interval_column(table, "ate"),
            "Naive difference": format_interval_column(table, "naive"),
            "Subjects": table["subjects"],
            "Rows left out": table["left_out"].map("{:.0%}".format),
        }
    )
    effects = overview.assign(**{"No estimate": table["no_estimate"]})
    sentences = []
    for row in effects[table["predictor"] == "model"].to_dict("records"):
        if row["No estimate"]:
            sentences.append(f"{row['Shortcut']}: no estimate is possible, since {row['No estimate']}.")
        else:
            sentences.append(f"{row['Shortcut']}: {row['Effect']} points, over {row['Subjects']:,} subjects.")
    caveat = f"The counts are from {corpus_name}. An effect is causal only if the model was trained on that corpus."
    behavior = pd.DataFrame(
        {
            "Change": tests["test"].map(_TEST_TITLES),
            "Predictions": tests["facts"].map({"all": "all", "right": "correct"}),
            "Unchanged (%)": format_interval_column(tests, "unchanged"),
            "Pairs": tests["pairs"],
        }
    )
    figures = {"effects": plots.plot_treatment_effects(table), "diagram": plots.plot_causal_diagram()}
    return ReportContent(
        finding=" ".join([*sentences, caveat]),
        headline=table,
        overview=overview,
        tables={"effects.csv": table, "behaviour.csv": tests, "rows.jsonl": result.rows} | counting.tables,
        figures=figures | counting.figures,
        sections=[
            Section("Effects", _EFFECTS_NOTE, "effects", effects),
            Section("The causal diagram", _DIAGRAM_NOTE, "diagram"),
            Section("Behavioural tests", _BEHAVIOR_NOTE, table=behavior),
            *counting.sections,
        ],
        sample=f"{result.rows['subject'].nunique():,} subjects in a corpus of {counting.sample}",
    )
