"""The result tables of `find_circuit`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from t5peek.evaluation.intervals import Estimate, compute_bootstrap_interval, to_columns
from t5peek.methods.contrast_pairs import MIN_METRIC_GAP, normalize_metric
from t5peek.studies.circuit_discovery.graph import INPUT_NAMES, Graph
from t5peek.studies.circuit_discovery.measurements import Baselines, EdgeScores
from t5peek.studies.circuit_discovery.pairs import PAIR_COLUMNS, Pair
from t5peek.studies.circuit_discovery.rankings import EdgeOrder, compute_node_scores

MAX_LISTED_EDGES = 1_000_000  # also about the most rows that a spreadsheet opens


class CurvePoint(NamedTuple):
    """One row of the faithfulness table, and the indices of the circuits, one for each seed, that it is the mean of."""

    method: str
    edge_fraction: float
    edge_count: int
    circuit_indices: list[int]


def build_edge_table(graph: Graph, scores: EdgeScores, order: EdgeOrder, circuit_size: int) -> pd.DataFrame:
    """Returns `CircuitResult.edges`: the edges of `graph` in `order`, of which the first `circuit_size` are marked."""
    listed = order[: max(MAX_LISTED_EDGES, circuit_size)]
    sources, destinations, inputs = (values[listed] for values in graph.edges)
    node_names = np.array([node.name for node in graph.nodes], object)
    input_names = np.array([[f"{name}.{suffix}".rstrip(".") for suffix in INPUT_NAMES] for name in node_names], object)
    return pd.DataFrame(
        {
            "source": node_names[sources],
            "destination": input_names[destinations, inputs],
            "score": scores.means[listed].astype(np.float32),
            "score_deviation": scores.deviations[listed].astype(np.float32),
            "in_circuit": np.arange(len(listed)) < circuit_size,
        }
    )


def select_circuit_edges(edges: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Returns the circuit's rows of `edges`, with `input`, and `source_index` and `destination_index` into `nodes`."""
    circuit = edges[edges["in_circuit"]]
    parts = circuit["destination"].str.extract(r"(?P<node>.+?)(?:\.(?P<input>[qkv]))?$")
    names = pd.Index(nodes["node"])
    return circuit.assign(
        input=parts["input"].fillna(""),
        source_index=names.get_indexer(pd.Index(circuit["source"])),
        destination_index=names.get_indexer(pd.Index(parts["node"])),
    )


def build_node_table(graph: Graph, scores: EdgeScores, circuit_edges: Int[np.ndarray, " circuit"]) -> pd.DataFrame:
    """Returns `CircuitResult.nodes` for `graph`, its edges' `scores` and the indices `circuit_edges`."""
    table = pd.DataFrame(graph.nodes).astype({"layer": "Int64", "head": "Int64"})
    table.insert(0, "node", [node.name for node in graph.nodes])
    return table.assign(
        score=compute_node_scores(graph, scores.means),
        edges_in=np.bincount(graph.edges.destinations[circuit_edges], minlength=len(table)),
        edges_out=np.bincount(graph.edges.sources[circuit_edges], minlength=len(table)),
    )


def build_pair_table(pairs: Sequence[Pair], baselines: Baselines) -> pd.DataFrame:
    """Returns `CircuitResult.pairs` for `pairs` and their `baselines`."""
    return pd.DataFrame([pair.texts for pair in pairs], columns=PAIR_COLUMNS).assign(
        group=[pair.group for pair in pairs],
        held_out=[pair.is_held_out for pair in pairs],
        clean_metric=baselines[:, 0],
        corrupted_metric=baselines[:, 1],
    )


def build_faithfulness_table(
    points: Sequence[CurvePoint], pairs: pd.DataFrame, metrics: Float[np.ndarray, "pairs circuits"]
) -> pd.DataFrame:
    """Returns `CircuitResult.faithfulness` at `points`, from the circuits' `metrics` on the rows `pairs`."""
    rows = []
    for method, edge_fraction, edge_count, circuit_indices in points:
        own_metrics = metrics[:, circuit_indices]
        estimate = _estimate_faithfulness(pairs, own_metrics.mean(axis=1))
        if len(circuit_indices) > 1:  # resampling the pairs does not cover the choice of random edges
            by_seed = [_estimate_faithfulness(pairs, column) for column in own_metrics.T]
            estimate = Estimate(estimate.value, np.min(by_seed, axis=0)[1], np.max(by_seed, axis=0)[2])
        row = {"method": method, "edge_fraction": edge_fraction, "edges": edge_count}
        rows.append(row | to_columns({"faithfulness": estimate}) | {"metric": own_metrics.mean()})
    return pd.DataFrame(rows)


def estimate_metric_gap(pairs: pd.DataFrame) -> Estimate:
    """Returns the mean difference between the clean and the corrupted metric of the rows `pairs`."""
    gaps = pairs["clean_metric"] - pairs["corrupted_metric"]
    return compute_bootstrap_interval(lambda means: means[0] / means[1], _sum_by_group(pairs, gaps, np.ones(len(gaps))))


def _estimate_faithfulness(pairs: pd.DataFrame, metrics: Float[np.ndarray, " pairs"]) -> Estimate:
    """A ratio of means: a mean of ratios would be dominated by the pairs whose two runs hardly differ."""
    if abs((pairs["clean_metric"] - pairs["corrupted_metric"]).mean()) < MIN_METRIC_GAP:
        return Estimate()
    rows = _sum_by_group(pairs, pairs["clean_metric"], pairs["corrupted_metric"], metrics)
    return compute_bootstrap_interval(
        lambda means: normalize_metric(means[2], clean=means[0], corrupted=means[1]), rows
    )


def _sum_by_group(pairs: pd.DataFrame, *columns: pd.Series | np.ndarray) -> Float[np.ndarray, "groups columns"]:
    return pd.DataFrame(np.column_stack(columns)).groupby(pairs["group"].to_numpy()).sum().to_numpy()
