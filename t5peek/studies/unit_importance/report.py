"""The report of `python -m t5peek.importance`."""

import collections
import math
from collections.abc import Mapping

import pandas as pd

from t5peek.methods.importance.method_spec import is_random
from t5peek.nn.sublayers import HEADS, SUBLAYERS
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.explorer import build_score_explorer
from t5peek.reporting.formatting import describe_small_sample
from t5peek.reporting.heatmaps import build_score_scale
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.unit_maps import add_map_pages, plot_unit_maps
from t5peek.studies.unit_importance.entity_types import NO_TYPE, TypeMaps
from t5peek.studies.unit_importance.plots import plot_divergences
from t5peek.studies.unit_importance.study import ImportanceResult

_REPORTED_UNIT_COUNT = 15
_PRINTED_UNIT_COUNT = 5


def build_report(result: ImportanceResult) -> ReportContent:
    """Returns the finding, tables and figures of `result`."""
    tables = {}
    figures: dict[str, Sheet] = {}
    sections = []
    if not result.table.empty:
        tables["importance.csv"] = result.table
        sections += _build_head_sections(result, figures)
        scores = drop_random_methods(result.table).pivot(index=list(HEADS.columns), columns="method", values="score")
        if len(scores.columns) > 1:
            tables["agreement.csv"] = scores.corr("spearman").reset_index()
            text = "Spearman's rank correlation over all heads."
            sections.append(Section("Agreement between the maps", text, table=tables["agreement.csv"].round(2)))
    if not result.neurons.empty:
        tables["neurons.csv"] = result.neurons
        figures["neurons"] = plot_unit_maps(result.neurons)
        top_neurons = _select_top_units(result.neurons, _REPORTED_UNIT_COUNT)
        sections.append(Section("Neurons", figure="neurons", table=_format_scores(top_neurons)))
    if types := result.types:
        tables |= {"types.csv": types.counts, "type_maps.csv": types.table}
        tables |= {"divergences.csv": types.divergences, "questions.csv": types.questions}
        sections += _build_type_sections(types, figures)
    top_units = _select_top_units(result.primary_table, _PRINTED_UNIT_COUNT)
    return ReportContent(
        finding=_describe_finding(result.primary_table, result.scored_counts),
        headline=top_units,
        overview=_format_scores(top_units),
        tables=tables,
        figures=figures,
        sections=sections,
        sample=describe_scored_counts(result.scored_counts),
    )


def describe_scored_counts(scored_counts: Mapping[str, int]) -> str:
    """Returns `scored_counts` as "120 questions", or as "120 questions for attn, norm; 37 questions for fisher"."""
    methods_by_count = collections.defaultdict(list)
    for method, count in scored_counts.items():
        methods_by_count[count].append(method)
    if len(methods_by_count) == 1:
        return f"{max(methods_by_count):,} questions"
    return "; ".join(f"{count:,} questions for {', '.join(methods)}" for count, methods in methods_by_count.items())


def drop_random_methods(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of `table` whose `method` is not random."""
    return table[~table["method"].map(is_random)]


def _build_head_sections(result: ImportanceResult, figures: dict[str, Sheet]) -> list[Section]:
    heads = result.table
    text = "Scores before any normalisation. Layers and heads count from 0."
    if result.scored_counts:
        text += f" The scores come from {describe_scored_counts(result.scored_counts)}."
    normalized = Section(
        "Normalised by layer", "Scores divided by their layer's l2 norm: the paper's ln.", "normalized"
    )
    return [
        *add_map_pages(figures, Section("Head maps", text, "importance"), heads),
        build_score_explorer(heads),
        *add_map_pages(figures, normalized, heads, "normalized"),
        Section("The highest-scoring heads", table=_format_scores(_select_top_units(heads, _REPORTED_UNIT_COUNT))),
    ]


def _build_type_sections(types: TypeMaps, figures: dict[str, Sheet]) -> list[Section]:
    counts = types.counts
    rare_types = counts.loc[counts["encoder"].isna() & (counts["type"] != NO_TYPE), "type"]
    text = "Each type's fraction of the score in the three kinds of attention."
    if not rare_types.empty:
        text += f" Left out, with fewer questions than MIN_TYPE_COUNT: {', '.join(rare_types.head(30))}."
    sections = [Section("Entity types of the answers", text, table=counts.round(3).astype(object).fillna("left out"))]
    if types.table.empty:
        return sections
    question_counts = counts.set_index("type")["count"]
    sample = f"{question_counts[types.table['type'].unique()].sum():,} questions of the mapped types"
    figures["divergences"] = plot_divergences(types.divergences)
    figures["divergences"].sample = sample
    sections.append(Section("Differences between types", "The KL divergence between those fractions.", "divergences"))
    return sections + add_map_pages(
        figures,
        Section("A map for each type", figure="type_maps"),
        types.table.rename(columns={"type": "method"}),
        scale=build_score_scale(types.table["score"]),
        format_title=lambda name: f"{name} ({question_counts[name]:,} questions)",
        sample=sample,
    )


def _select_top_units(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Returns each method's `count` highest-scoring units, in descending order."""
    scored = table.drop(columns="normalized").dropna()
    top_units = [rows.nlargest(count, "score") for _, rows in scored.groupby("method", sort=False)]
    return pd.concat(top_units) if top_units else scored


def _format_scores(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(score=rows["score"].map("{:.3g}".format)).rename(columns=str.capitalize)


def _describe_finding(table: pd.DataFrame, scored_counts: Mapping[str, int]) -> str:
    ranked = _select_top_units(drop_random_methods(table), len(table))
    if ranked.empty:
        return "These scores are random draws, or of units that were pruned: they say nothing of the model."
    method, sublayer_name, layer, unit_index, score = ranked.iloc[0]
    sublayer = SUBLAYERS[sublayer_name]
    *_, unit = sublayer.unit_kind.columns
    scores = ranked.loc[ranked["method"] == method, "score"]
    source = f"By {method}"
    small_sample_note = ""
    if method in scored_counts:  # a saved map's count is unknown
        source += f" on {scored_counts[method]:,} questions"
        small_sample_note = describe_small_sample(scored_counts[method], f"questions scored by {method}")
    if scores.nunique() == 1:
        return f"{source}, every {unit} scores {score:.3g}, so none can be told from another."
    if small_sample_note:
        return f"{small_sample_note} The scores are in the tables."
    finding = (
        f"{source}, the most important {unit} is {unit} {unit_index} in layer {layer} of {sublayer.title.lower()}."
    )
    if scores.min() < 0:  # a fraction of a signed total is meaningless
        return finding
    count = math.ceil(len(scores) / 10)
    fraction = scores.head(count).sum() / scores.sum()
    return f"{finding} The top {count:,} of {len(scores):,} {unit}s hold {fraction:.0%} of the total score."
