"""The report of `python -m t5peek.trace`."""

import pandas as pd

from t5peek.evaluation.intervals import compute_t_interval, to_columns
from t5peek.nn.config import STACKS
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_small_sample, format_interval_column
from t5peek.reporting.sheet import Sheet
from t5peek.studies.causal_tracing.findings import describe_facts
from t5peek.studies.causal_tracing.plots import METHOD_LABELS, plot_lenses
from t5peek.studies.causal_tracing.study import SKIP_REASONS, TRACED, TraceResult
from t5peek.studies.causal_tracing.tables import CELL_COLUMNS

_MAX_PLOTTED_FACTS = 3
_MAX_LISTED_QUESTIONS = 200
_MAX_LISTED_PEAKS = 5


def build_report(result: TraceResult) -> ReportContent:
    """Returns the finding, tables and figures of `result`."""
    questions = result.questions
    traced = questions[questions["status"] == TRACED]
    is_single = len(questions) == 1
    methods = result.table["method"].unique()
    figures: dict[str, Sheet] = {}
    sections = []

    def add_maps(name: str, title: str, text: str, example: int | None = None, sample: str = "") -> None:
        for method in methods:
            figure_name = f"{name}_{method}"
            figures[figure_name] = result.plot(example, method)
            figures[figure_name].sample = sample
            sections.append(Section(f"{title} ({METHOD_LABELS[method]})", text, figure_name))
            text = ""

    if len(traced) > 1:
        add_maps("average", f"On average over {len(traced):,} facts", "Tokens are grouped by their roles.")
    for row in traced.head(_MAX_PLOTTED_FACTS).to_dict("records"):
        sample = f"one question, {row['question']!r}, with noise on {row['subject']!r} (*)"
        add_maps(
            f"trace_{row['example']}", row["question"], "" if is_single else row["finding"], row["example"], sample
        )
    if len(traced) == 1:
        sections.append(_build_peak_section(result.peaks))
    if len(methods) > 1:
        sections.append(_build_agreement_section(result.table))
    if not result.lenses.empty:
        means = _average_lenses(result.lenses)
        figures["lenses"] = plot_lenses(means)
        figures["lenses"].sample = f"{result.lenses['example'].nunique():,} of {len(questions):,} questions"
        texts = result.lenses if is_single else means.assign(text=means["same_answer"].map("{:.0%} the same".format))
        sections.append(_build_lens_section(texts))
    if not is_single:
        listed = questions.head(_MAX_LISTED_QUESTIONS)[["question", "subject", "prediction", "status"]].fillna("")
        legend = " ".join(f"{status}: {reason}." for status, reason in SKIP_REASONS.items())
        sections.append(Section("The questions", legend, table=listed.rename(columns=str.capitalize)))

    counts = questions["status"].value_counts().rename_axis("Status").reset_index(name="Questions")
    tables = {
        "questions.csv": questions,
        "effects.csv": result.table,
        "average.csv": result.average,
        "peaks.csv": result.peaks,
        "lenses.csv": result.lenses,
    }
    return ReportContent(
        finding=questions["finding"][0] if is_single else _describe_finding(result, traced),
        headline=counts.rename(columns=str.lower),
        overview=counts,
        tables={name: table for name, table in tables.items() if not table.empty},
        figures=figures,
        sections=sections,
        sample=f"{len(traced):,} traced facts of {len(questions):,} questions",
    )


def _describe_finding(result: TraceResult, traced: pd.DataFrame) -> str:
    sentences = [f"{len(traced):,} of {len(result.questions):,} questions could be traced."]
    if len(traced) == 1:
        sentences.append(traced["finding"].iloc[0])
    elif len(traced) > 1:
        caveat = describe_small_sample(len(traced), "facts")
        sentences += [describe_facts(result.peaks, result.table, draws_conclusion=not caveat), caveat]
    return " ".join(sentences).strip()


def _build_peak_section(peaks: pd.DataFrame) -> Section:
    rows = peaks.sort_values("recovered", ascending=False).groupby(["stack", "state"]).head(_MAX_LISTED_PEAKS)
    rows = rows.sort_values(["state", "stack"], ascending=False, kind="stable")
    table = rows[["stack", "state", "layer", "token", "draws"]].rename(columns=str.capitalize)
    table["Recovered (%)"] = format_interval_column(rows, "recovered", scale=100)
    table["Tied for strongest"] = rows["is_tied"].map({True: "yes", False: ""})
    text = "Exact restorations, with 95% intervals over draws of noise. Clearly weaker ones got fewer draws."
    return Section("The strongest restorations", text, table=table)


def _build_agreement_section(effects: pd.DataFrame) -> Section:
    pairs = effects.pivot(index=["example", *CELL_COLUMNS], columns="method", values="recovered")
    correlations = pairs.groupby(["stack", "state"], sort=False).corr().xs("exact", level="method")["first_order"]
    table = correlations.round(2).rename("correlation").reset_index().rename(columns=str.capitalize)
    return Section("How well the first-order estimate follows the exact trace", table=table)


def _build_lens_section(texts: pd.DataFrame) -> Section:
    table = texts.pivot(index="layer", columns="stack", values="text")[list(STACKS)].fillna("")
    text = (
        "Each layer's normalised output replaces that of its stack's last layer. For the encoder an answer is decoded; "
        "for the decoder, the likeliest token at each position of the answer is read."
    )
    return Section("Lenses", text, "lenses", table.reset_index().rename(columns=str.capitalize))


def _average_lenses(lenses: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {"stack": stack, "layer": layer, "same_answer": rows["same_answer"].mean()}
        | to_columns({"probability": compute_t_interval(rows["probability"].to_numpy())})
        for (stack, layer), rows in lenses.groupby(["stack", "layer"], sort=False)
    )
