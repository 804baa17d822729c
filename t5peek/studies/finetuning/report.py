"""The report of `python -m t5peek.finetune`."""

import dataclasses

import pandas as pd

from t5peek.evaluation.metrics import get_task_metric, list_metrics
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_small_sample, format_interval_column
from t5peek.studies.finetuning.plots import plot_gradient_history, plot_training_curves
from t5peek.studies.finetuning.study import FinetuneResult
from t5peek.studies.gradient_maps.maps import GradientMaps, concatenate_tables
from t5peek.studies.gradient_maps.plots import plot_gradient_maps
from t5peek.studies.gradient_maps.report import SCALING_NOTE, format_ratio_table
from t5peek.studies.paraphrase_consistency.plots import plot_consistency_curves
from t5peek.studies.paraphrase_consistency.report import COLLAPSE_NOTE, format_changes

_GRADIENT_FILES = {"gradients.csv": "table", "means.csv": "means", "questions.csv": "questions"}
_CONTROL_NOTE = (
    "The same training with CONSISTENCY_WEIGHT=0. Denoising alone raises consistency, so only the gain over this "
    "control is due to the loss. Gains are paired over facts; their intervals do not cover the choice of SEED."
)


def build_report(result: FinetuneResult, model_path: str) -> ReportContent:
    """Returns the finding, tables and figures of `result`, whose model loads from `model_path`."""
    table = result.table
    losses = result.losses["loss"]
    question_count = len(result.predictions) // len(table)
    overview = pd.DataFrame({"Step": table["step"]})
    metric = get_task_metric(table.columns)
    titles = {item.name: item.label for item in list_metrics(table.columns)}
    for column, title in (titles | {"target_log_prob": "Log-probability of the target"}).items():
        overview[title] = format_interval_column(table, column)
    note = (
        f"An epoch has {result.trained_on:,} examples. The {question_count:,} evaluated questions are not among any "
        "training questions. Brackets and bands are 95% intervals over them."
    )
    window = max(len(losses) // 10, 1)
    content = ReportContent(
        finding=f"In {len(losses):,} steps the training loss went from {losses.head(window).mean():.2f} to "
        f"{losses.tail(window).mean():.2f}, and {metric.phrase} on {question_count:,} questions from "
        f"{overview[metric.label].iloc[0]} to {overview[metric.label].iloc[-1]}.",
        headline=table,
        overview=overview,
        tables={"evaluations.csv": table, "losses.csv": result.losses, "predictions.jsonl": result.predictions},
        figures={"training": plot_training_curves(result.losses, table)},
        sections=[Section("Training", note, "training", overview)],
        sample=f"{question_count:,} held-out questions",
    )
    if result.maps:
        _add_gradient_sections(content, result.maps)
    if result.consistency is None:
        sentences = [describe_small_sample(question_count, "questions")]
    else:
        sentences = _add_consistency_sections(content, result)
        overview = format_changes(result.consistency, {"Step": table["step"]})
    finding = " ".join(filter(None, [content.finding, *sentences, f"The model loads as MODEL={model_path}"]))
    return dataclasses.replace(content, finding=finding, overview=overview)


def _add_gradient_sections(content: ReportContent, maps_by_step: dict[int, GradientMaps]) -> None:
    for file_name, attribute in _GRADIENT_FILES.items():
        tables = {step: getattr(maps, attribute) for step, maps in maps_by_step.items()}
        content.tables[file_name] = concatenate_tables(tables, "step")
    means = content.tables["means.csv"]
    figures = {"gradient_history": plot_gradient_history(means)}
    content.sections.append(Section("Gradients during training", SCALING_NOTE, "gradient_history"))
    for step, maps in maps_by_step.items():
        figures[f"gradients_{step}"] = plot_gradient_maps(maps.table, content.tables["gradients.csv"])
        ratios = format_ratio_table(means[means["step"] == step])
        content.sections.append(Section(f"Gradient maps at step {step:,}", "", f"gradients_{step}", ratios))
    for sheet in figures.values():
        sheet.sample = f"{content.tables['questions.csv']['example'].nunique():,} held-out questions"
    content.figures.update(figures)


def _add_consistency_sections(content: ReportContent, result: FinetuneResult) -> list[str]:
    """Adds the tables, the figure and the sections to `content`. Returns the sentences of the finding."""
    changes = result.consistency
    relations = result.relations
    control = result.control
    assert changes is not None
    assert relations is not None
    step_column = {"Step": changes["step"]}
    fact_count = relations.query("step == 0 and in_means")["facts"].sum()
    content.tables.update({"consistency.csv": changes, "relations.csv": relations})
    content.figures["consistency"] = plot_consistency_curves(changes, changes["step"], "Step")
    content.figures["consistency"].sample = f"{fact_count:,} facts of held-out relations"
    note = (
        f"Trained on {', '.join(result.trained_relations)}. Evaluated on {', '.join(relations['relation'].unique())}. "
        f"{COLLAPSE_NOTE}"
    )
    content.sections.insert(0, Section("Held-out relations", note, "consistency", format_changes(changes, step_column)))
    first, last = changes.iloc[0], changes.iloc[-1]
    sentences = [
        f"On {fact_count:,} facts of unseen relations, consistency went from {first['consistency']:.1f} to "
        f"{last['consistency']:.1f}, and accuracy from {first['accuracy']:.1f} to {last['accuracy']:.1f}."
    ]
    if control is not None:
        content.tables["control.csv"] = control
        table = format_changes(control, step_column)
        for metric in ("consistency", "accuracy"):
            table[f"Gain in {metric}"] = format_interval_column(control, f"{metric}_gain", digits="+.1f")
        content.sections.insert(1, Section("The control, without the consistency loss", _CONTROL_NOTE, table=table))
        sentences.append(
            f"Against the control without the loss, consistency differs by {table['Gain in consistency'].iloc[-1]} "
            f"and accuracy by {table['Gain in accuracy'].iloc[-1]}, with one seed."
        )
    return [*sentences, describe_small_sample(fact_count, "facts")]
