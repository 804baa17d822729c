"""The report of `python -m t5peek.noise`."""

import pandas as pd

from t5peek.evaluation.metrics import EXACT_MATCH, get_task_metric
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_sample, describe_small_sample, format_interval_column
from t5peek.studies.noise_injection.plots import plot_noise_curves
from t5peek.studies.noise_injection.study import NoiseResult

_METHOD_NOTE = (
    "Noise is added to one site at a time, in all layers. The same absolute sigma perturbs a site with smaller values "
    "more, which relative sigma corrects for. Values are means over the seeds, with 95% intervals over questions."
)


def build_report(result: NoiseResult) -> ReportContent:
    """Returns the finding, tables and figure of `result`."""
    table = result.table
    metric = get_task_metric(table.columns)
    noisy = table[table["sigma"] > 0]
    overview = (
        noisy.assign(cell=format_interval_column(noisy, metric.name))
        .pivot(index=["scale", "sigma"], columns="site", values="cell")[noisy["site"].unique()]
        .reset_index()
        .rename(columns={"scale": "Scale", "sigma": "Sigma"})
    )
    rms = result.rms.groupby("site", sort=False)["rms"].agg(["min", "median", "max"]).map("{:.3g}".format)
    return ReportContent(
        finding=_describe_finding(table),
        headline=noisy,
        overview=overview,
        tables={"noise.csv": table, "rms.csv": result.rms, "questions.csv": result.questions},
        figures={"noise": plot_noise_curves(table)},
        sections=[
            Section(f"{metric.label} under noise", _METHOD_NOTE, "noise", overview),
            Section("RMS of the clean activations", "Its range over the layers.", table=rms.reset_index()),
        ],
        sample=describe_sample(metric, table["known"].iloc[0], result.questions["example"].nunique()),
    )


def _describe_finding(table: pd.DataFrame) -> str:
    metric = get_task_metric(table.columns)
    known_count = table["known"].iloc[0]
    value = table[metric.name].iloc[0]
    if table["retained"].isna().all():
        return "The clean model answers none of these questions correctly, so noise has no effect to measure."
    if caveat := describe_small_sample(known_count, "known answers"):
        return f"Clean {metric.phrase} is {value:.1f}. {caveat}"
    sentences = [f"The clean model scores {metric.phrase} {value:.1f}."]
    if metric is EXACT_MATCH:
        sentences = [f"The clean model knows {known_count:,} answers (exact match {value:.1f})."]
    for scale, rows in table[table["sigma"] > 0].groupby("scale", sort=False):
        retained = rows.groupby("site")["retained"].mean().sort_values(kind="stable")
        by_site = ", ".join(f"{fraction:.0%} at {site}" for site, fraction in retained.items())
        sentences.append(f"Over the {scale} sigmas, the model keeps on average {by_site}.")
    return " ".join(sentences)
