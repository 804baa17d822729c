"""The report of `python -m t5peek.prune`."""

import math

import pandas as pd

from t5peek.evaluation.metrics import EXACT_MATCH, METRICS
from t5peek.methods.importance.method_spec import is_random
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.explorer import build_pruning_explorer, select_first_seed
from t5peek.reporting.formatting import describe_sample, format_answers, format_interval, format_interval_column
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.unit_maps import add_map_pages, build_round_scale
from t5peek.studies.pruning.curves import get_primary_method, get_score_column
from t5peek.studies.pruning.finding import describe_finding
from t5peek.studies.pruning.plots import plot_pruning_curves
from t5peek.studies.pruning.study import PruneResult
from t5peek.studies.role_ablation.report import ABLATION_NOTES
from t5peek.studies.unit_importance.report import describe_scored_counts, drop_random_methods

_MAX_EXAMPLES = 12
_LOST_BELOW = 0.5  # an answer is lost if its score is below this fraction of its score in the unpruned model
_MAX_DETAILED_METHODS = 4  # the number that get examples, and are compared in all pairs
# By column: the label, and the factor to its unit.
_METRICS = {
    "retained": ("Retained (%)", 100),
    **{name: (metric.label, 1) for name, metric in METRICS.items()},
    "retained_seen": ("Retained, answer seen in scoring (%)", 100),
    "retained_unseen": ("Retained, answer not seen (%)", 100),
}
_CURVE_GUIDE = (
    "Bands and brackets are "
    "95% intervals over questions; random is the mean over its seeds. Many answers that are empty or truncated at "
    "MAX_ANSWER_TOKENS mean that generation broke, not only that facts were lost."
)


def build_report(result: PruneResult) -> ReportContent:
    """Returns the finding, tables and figures of `result`."""
    curve = result.table
    figures = {"curves": plot_pruning_curves(curve)}
    metric = result.settings.task_metric
    columns = ["retained", *(item.name for item in result.settings.selected_metrics)]
    definition = f"Retained is {metric.phrase} as a fraction of the unpruned model's."
    if metric is EXACT_MATCH:
        columns += [column for column in ("retained_seen", "retained_unseen") if column in curve]
        definition = "Retained is the fraction of the unpruned model's correct answers that are still correct."
    metrics = _format_metrics(curve, columns)
    sections = [
        Section("Pruning curves", f"{_describe_questions(result)} {definition} {_CURVE_GUIDE}", "curves", metrics),
        build_pruning_explorer(curve, result.heads, result.predictions, result.evaluated, get_score_column(metric)),
        *_build_example_sections(result)[:_MAX_DETAILED_METHODS],
    ]
    if not result.differences.empty:
        sections.append(_build_difference_section(result))
    tables = {
        "curve.csv": curve,
        "differences.csv": result.differences,
        "predictions.jsonl": result.predictions,
        "lost.jsonl": _list_lost_answers(result),
    }
    for unit, table, score_figure in (
        ("head", result.heads, "importance"),
        ("neuron", result.neurons, "neuron_importance"),
    ):
        if not table.empty:
            tables[f"{unit}s.csv"] = table
            sections += _build_map_sections(result, table, unit, score_figure, figures)
    return ReportContent(
        finding=describe_finding(
            curve,
            result.differences,
            order=result.settings.order,
            scored_counts=result.scored_counts,
            ablation=result.settings.ablation,
        ),
        headline=curve.groupby("method", sort=False).tail(1),
        overview=_format_metrics(curve, ["retained", metric.name]),
        tables=tables,
        figures=figures,
        sections=sections,
        sample=describe_sample(metric, curve["known"].iloc[0], len(result.evaluated)),
    )


def _describe_questions(result: PruneResult) -> str:
    scored_count = len(result.scored)
    sentences = []
    if result.scored_counts:
        sentences.append(f"The scores come from {describe_scored_counts(result.scored_counts)}.")
    if any(count < scored_count for count in result.scored_counts.values()):
        sentences.append(f"A count below {scored_count:,} is of the scoring questions that the model knew.")
    if result.settings.ablation != "zero":
        sentences.append(ABLATION_NOTES[result.settings.ablation])
    if result.table["refit"].any():
        sentences.append(f"Refits come from {min(scored_count, result.settings.refit_questions):,} questions.")
    if result.is_held_out:
        sentences.append(f"The curves come from {len(result.evaluated):,} other questions.")
    elif result.scored is not result.evaluated:
        sentences.append("Some of the evaluated questions were also scored on, which may bias the curves.")
    else:
        sentences.append(
            "Units were scored and evaluated on the same questions, as in the paper, so the curves may not generalise "
            "to new questions; SCORE_TASK gives others to score on."
        )
    if result.overlap_count:
        sentences.append(f"{result.overlap_count:,} scoring questions were left out because they are evaluated.")
    if result.settings.only_known:
        sentences.append("Only questions that the unpruned model knows were evaluated.")
    return " ".join(sentences)


def _format_metrics(curve: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    masked = [f"{row['pruned']:,} {row['unit']} ({row['fraction']:.0%})" for row in curve.to_dict("records")]
    table = pd.DataFrame({"Method": list(curve["method"]), "Masked": masked})
    for column in columns:
        label, scale = _METRICS[column]
        table[label] = format_interval_column(curve, column, scale=scale)
    return table


def _build_difference_section(result: PruneResult) -> Section:
    differences = result.differences
    text = "In points, paired by question. A difference whose 95% interval includes 0 may be chance."
    if result.table["method"].nunique() > _MAX_DETAILED_METHODS:
        differences = differences[differences["baseline"] == differences["baseline"].iloc[-1]]
        text += " differences.csv has every pair."
    rows = []
    for (method, baseline, _), pairs in differences.groupby(["method", "baseline", "round"], sort=False):
        row = {"Methods": f"{method} minus {baseline}", "Masked": f"{pairs['fraction'].iloc[0]:.0%}"}
        for pair in pairs.to_dict("records"):
            label, scale = _METRICS[pair["metric"]]
            row[label] = format_interval(pair["difference"], pair["low"], pair["high"], scale=scale)
        rows.append(row)
    return Section("Differences between methods", text, table=pd.DataFrame(rows))


def _build_map_sections(
    result: PruneResult, table: pd.DataFrame, unit: str, score_figure: str, figures: dict[str, Sheet]
) -> list[Section]:
    sections = []
    sample = describe_scored_counts(result.scored_counts)
    scores = drop_random_methods(table)
    if not scores.empty:
        # Curves that differ only in how they rank have the same initial scores.
        distinct_methods = scores.groupby("method", sort=False)["score"].sum().drop_duplicates().index
        section = Section(f"{unit.capitalize()} scores in the unpruned model", figure=score_figure)
        sections += add_map_pages(figures, section, scores[scores["method"].isin(distinct_methods)], sample=sample)
    text = f"Darker is more important. Hatched {unit}s were never masked."
    section = Section(f"When each {unit} was masked", text, f"masked_{unit}s")
    scale = build_round_scale(table["pruned_round"], result.settings.order)
    return sections + add_map_pages(figures, section, table, "pruned_round", scale=scale, sample=sample)


def _list_lost_answers(result: PruneResult) -> pd.DataFrame:
    """Returns the known answers that are lost in the primary method's last round, as a question file."""
    rows = select_first_seed(result.predictions, get_primary_method(result.table))
    first, last = (rows[rows["round"] == index].reset_index(drop=True) for index in (0, rows["round"].max()))
    questions = pd.DataFrame(
        [(example.question, example.answers, example.subject) for example in result.evaluated],
        columns=["question", "answers", "subject"],
    )
    questions = questions.join(result.prompt_values.drop(columns=questions.columns, errors="ignore"))
    column = get_score_column(result.settings.task_metric)
    is_lost = last[column] < _LOST_BELOW * first[column]
    return questions.assign(before=first["prediction"], after=last["prediction"])[is_lost]


def _build_example_sections(result: PruneResult) -> list[Section]:
    """Returns, for each method, known answers that it lost, evenly spaced from the first lost to the last."""
    metric = result.settings.task_metric
    column = get_score_column(metric)
    known = result.predictions.query(f"round == 0 and {column} > 0").drop_duplicates("example").set_index("example")
    examples = dict(zip(result.evaluated.source_indices, result.evaluated, strict=True))
    sections = []
    for method in result.table["method"].unique():
        rows = select_first_seed(result.predictions, method)
        lost = rows[rows[column] < _LOST_BELOW * rows["example"].map(known[column].astype(float))].drop_duplicates(
            "example"
        )
        if lost.empty:
            continue
        sample = lost.iloc[:: math.ceil(len(lost) / _MAX_EXAMPLES)]
        fractions = result.table[result.table["method"] == method].set_index("round")["fraction"]
        table = pd.DataFrame(
            {
                "Question": sample["question"],
                "Accepted answers": [format_answers(examples[index].answers) for index in sample["example"]],
                "Unpruned model": sample["example"].map(known["prediction"]),
                "Pruned model": sample["prediction"].replace("", "(empty)"),
                "Masked": sample["round"].map(fractions).map("{:.0%}".format),
            }
        )
        seed_note = ", under the first seed" if is_random(method) else ""
        loss = "known answers were incorrect"
        if metric is not EXACT_MATCH:
            loss = "answers changed" if metric.is_binary else f"answers lost over half of their {metric.phrase}"
        text = (
            f"{len(lost):,} of {len(known):,} {loss} in at least one round{seed_note}. "
            "Each example shows the first such answer."
        )
        sections.append(Section(f"Answers lost under {method}", text, table=table))
    return sections
