"""The report of `python -m t5peek.amnesic`."""

import pandas as pd

from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import format_interval, format_interval_column
from t5peek.studies.amnesic_probing import plots
from t5peek.studies.amnesic_probing.study import AmnesicResult
from t5peek.studies.amnesic_probing.tables import mask_inconclusive_effects

_EFFECT_NOTE = (
    "Accuracy is on held-out words, or exact match on held-out questions. Rand removes as many random directions, and "
    "the effect is Rand's accuracy minus the erased one. Brackets are 95% intervals over sentences or questions. T5 "
    "was not trained to copy, so unmasked results count only where accuracy is high before erasure."
)
_OMISSION_NOTE = "Effects are omitted where accuracy is too low, nothing was erased, or Rand also breaks the model."
_PROBE_NOTE = "A new probe is trained on sentences that the eraser was not fitted on, and tested on a third set."
_SELECTIVITY_NOTE = (
    "With the eraser in place, the gold label is appended to the decoder's final state and the output is tuned. After "
    "an erasure at an earlier layer, that cannot restore all that the later layers lost. Only the gain over the same "
    "tuning without the label is due to the label. KL is from the original distribution, in nats."
)
_MAX_SHOWN_LABELS = 12
# Other columns are titled with their capitalised names.
_TITLES = {
    "fitted": "Fitted on",
    "evaluated": "Items",
    "probe_erased": "After erasure",
    "selectivity": "Tuned with the label",
    "tuned_without_label": "Tuned without it",
    "kl": "KL",
    "kl_rand": "KL of Rand",
}
_KEYS = ["mode", "property", "method"]


def build_report(result: AmnesicResult) -> ReportContent:
    """Returns the finding, tables and figures of `result`."""
    table = result.table
    first_method = table["method"].iloc[0]
    conclusive = mask_inconclusive_effects(table)
    overview = _format_columns(table, [*_KEYS, "probe", "accuracy", "erased", "rand", "effect", "verdict"], ["effect"])
    probe_columns = [*_KEYS, "layer", "labels", "fitted", "directions", "majority", "probe", "probe_erased"]
    probes = _format_columns(table, probe_columns, ["probe", "probe_erased"])
    controls = _format_columns(table, [*_KEYS, "erased", "selectivity", "tuned_without_label", "kl", "kl_rand"], [])
    tables = {"amnesic.csv": table, "labels.csv": result.labels}
    figures = {"amnesic": plots.plot_accuracies(table), "probing": plots.plot_probe_against_effect(conclusive)}
    sections = [
        Section("What the model uses", _EFFECT_NOTE, "amnesic", overview),
        Section("Probes, before and after", _PROBE_NOTE, table=probes),
        Section("Probing against amnesic effect", _describe_correlations(conclusive), "probing"),
        Section("Selectivity and divergence", _SELECTIVITY_NOTE, table=controls),
    ]
    if not result.grid.empty:
        tables |= {"layers.csv": result.layers, "grid.csv": result.grid}
        figures["layers"] = plots.plot_layer_effects(mask_inconclusive_effects(result.layers))
        figures["grid"] = plots.plot_erasure_grids(result.grid)
        figures["layers"].sample = figures["grid"].sample = _describe_samples(table[table["mode"] != "questions"])
        sections += [
            Section("Erasing at each layer", f"The eraser is {first_method}. {_OMISSION_NOTE}", "layers"),
            Section("Erase at one layer, probe at a later one", "Later layers may rebuild what was erased.", "grid"),
        ]
    return ReportContent(
        finding=_describe_finding(table),
        headline=table,
        overview=overview,
        tables=tables,
        figures=figures,
        sections=[*sections, _build_label_section(result.labels, first_method)],
        sample=_describe_samples(table),
    )


def _format_columns(table: pd.DataFrame, columns: list[str], interval_columns: list[str]) -> pd.DataFrame:
    formatted = table[columns].copy()
    for column in formatted.select_dtypes("floating"):
        has_interval = column in interval_columns
        formatted[column] = (
            format_interval_column(table, column) if has_interval else table[column].map(format_interval)
        )
    return formatted.rename(columns=lambda column: _TITLES.get(column, column.capitalize()))


def _build_label_section(labels: pd.DataFrame, method: str) -> Section:
    ranks = labels.groupby(_KEYS)["evaluated"].rank(method="first", ascending=False)
    rows = labels[(ranks <= _MAX_SHOWN_LABELS) & (labels["method"] == method)]
    table = _format_columns(
        rows, ["mode", "property", "label", "evaluated", "accuracy", "erased", "effect"], ["effect"]
    )
    return Section("By label", f"Each property's most frequent labels, by {method}. labels.csv has all.", table=table)


def _describe_sample(mode: object, rows: pd.DataFrame) -> str:
    return f"{rows['evaluated'].min():,} held-out {'questions' if mode == 'questions' else 'words'}"


def _describe_samples(table: pd.DataFrame) -> str:
    return ", ".join(
        _describe_sample(mode, rows) + ("" if mode == "questions" else f" ({mode})")
        for mode, rows in table.groupby("mode", sort=False)
    )


def _describe_finding(table: pd.DataFrame) -> str:
    sentences = []
    for mode, rows in table.groupby("mode", sort=False):
        decided = rows[~rows["verdict"].str.startswith("no conclusion")]
        used_fraction = (decided["verdict"] == "used").groupby(decided["property"], sort=False).mean()
        clauses = []
        if used := ", ".join(used_fraction.index[used_fraction == 1]):
            clauses.append(f"the model uses {used}")
        if disputed := ", ".join(used_fraction.index[used_fraction.between(0, 1, inclusive="neither")]):
            clauses.append(f"the erasers disagree on {disputed}")
        if not clauses:
            clauses.append("no conclusion is possible" if decided.empty else "no property is shown to be used")
        sentences.append(f"{str(mode).capitalize()}, on {_describe_sample(mode, rows)}: {'; '.join(clauses)}.")
    return " ".join(sentences)


def _describe_correlations(table: pd.DataFrame) -> str:
    correlations = [
        f"{rows['probe'].rank().corr(rows['effect'].rank()):.2f} for {method}, {mode}"
        for (mode, method), rows in table.dropna(subset="effect").groupby(["mode", "method"], sort=False)
        if len(rows) > 2 and rows[["probe", "effect"]].nunique().min() > 1
    ]
    text = f"A property that is easy to probe need not be one that is used. {_OMISSION_NOTE}"
    if correlations:
        text += f" Spearman's correlation over the properties is {'; '.join(correlations)}."
    return text
