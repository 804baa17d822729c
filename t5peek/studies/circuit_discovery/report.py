"""The report of `python -m t5peek.circuit`."""

import pandas as pd

from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import format_interval, format_interval_column
from t5peek.studies.circuit_discovery.findings import (
    compute_completeness,
    describe_evaluated_pairs,
    format_fraction,
    select_evaluated_pairs,
)
from t5peek.studies.circuit_discovery.plots import METHOD_LABELS, plot_edge_map
from t5peek.studies.circuit_discovery.study import CircuitResult
from t5peek.studies.circuit_discovery.tables import estimate_metric_gap

_MAX_LISTED_EDGES = 20
_MAX_LISTED_PAIRS = 100


def build_report(result: CircuitResult, drawn_edges: int) -> ReportContent:
    """Returns the finding, tables and figures of `result`, whose drawing has `drawn_edges` edges."""
    overview = _build_overview(result.faithfulness)
    figures = {
        "faithfulness": result.plot(),
        "circuit": result.plot_circuit(drawn_edges),
        "edge_map": plot_edge_map(result.edges, result.nodes),
    }
    for name in ("circuit", "edge_map"):
        figures[name].sample = f"edges scored on {(~result.pairs['held_out']).sum():,} pairs"
    sections = [
        Section(
            "Faithfulness",
            "Every edge outside a circuit carries its value from the corrupted question. 0 is the corrupted run's "
            "metric and 1 is the clean run's. The 95% intervals resample groups of pairs.",
            "faithfulness",
            overview,
        ),
        Section(
            "The strongest edges",
            "A score estimates how much of the metric is lost if only that edge is corrupted. The drawing has only the "
            "strongest edges, and the faithfulness above is not theirs alone.",
            "circuit",
            _list_strongest_edges(result.edges),
        ),
        Section(
            "The whole circuit",
            "Its scores between each two sublayers. A blank cell has no edge in the circuit.",
            "edge_map",
        ),
        _build_pair_section(result),
    ]
    return ReportContent(
        finding=result.finding,
        headline=result.faithfulness,
        overview=overview,
        tables={
            "edges.csv": result.edges,
            "faithfulness.csv": result.faithfulness,
            "nodes.csv": result.nodes,
            "pairs.csv": result.pairs,
        },
        figures=figures,
        sections=sections,
        sample=describe_evaluated_pairs(result.pairs),
    )


def _build_overview(faithfulness: pd.DataFrame) -> pd.DataFrame:
    sizes = faithfulness.drop_duplicates("edge_fraction")
    columns = {
        "Fraction": list(map(format_fraction, sizes["edge_fraction"])),
        "Edges": list(map("{:,}".format, sizes["edges"])),
    }
    for method, label in METHOD_LABELS.items():
        rows = faithfulness[faithfulness["method"] == method]
        columns[label] = format_interval_column(rows, "faithfulness", digits="z.2f")
    return pd.DataFrame(columns)


def _list_strongest_edges(edges: pd.DataFrame) -> pd.DataFrame:
    rows = edges.head(_MAX_LISTED_EDGES)
    table = rows[["source", "destination"]].rename(columns=str.capitalize)
    table["Score (nats)"] = rows["score"].map("{:.3g}".format)
    table["Standard deviation over pairs"] = rows["score_deviation"].map("{:.3g}".format)
    return table


def _build_pair_section(result: CircuitResult) -> Section:
    pairs = result.pairs
    gap = estimate_metric_gap(select_evaluated_pairs(pairs))
    embedding_score, scoring_gap = compute_completeness(result.nodes, pairs)
    is_distinguished = (pairs["clean_metric"] > 0) & (pairs["corrupted_metric"] < 0)
    text = (
        "The metric is the answer's log-probability minus the corrupted answer's. The model prefers the right one of "
        f"the two for both questions in {is_distinguished.sum():,} of {len(pairs):,} pairs. On "
        f"{describe_evaluated_pairs(pairs)}, corruption lowers the metric by {format_interval(*gap, digits='.2f')} "
        f"nats. On the scoring pairs it lowers it by {scoring_gap:.2f}, and the scores of the embedding's edges add up "
        f"to {embedding_score:.2f}."
    )
    if len(pairs) > _MAX_LISTED_PAIRS:
        text += f" These are the first {_MAX_LISTED_PAIRS}."
    table = pairs.head(_MAX_LISTED_PAIRS).drop(columns="group").round(2)
    table["held_out"] = table["held_out"].map({True: "yes", False: ""})
    return Section("The pairs", text, table=table.rename(columns=lambda name: name.replace("_", " ").capitalize()))
