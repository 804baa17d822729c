import numpy as np
import pandas as pd
import pytest

from t5peek.studies.circuit_discovery.graph import Graph
from t5peek.studies.circuit_discovery.rankings import rank_by_nodes
from t5peek.studies.circuit_discovery.tables import CurvePoint, build_faithfulness_table
from tests import tiny

COLUMNS = ["faithfulness", "faithfulness_low", "faithfulness_high"]


def make_pair_rows(count):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"group": range(count), "clean_metric": rng.uniform(1, 9, count), "corrupted_metric": -2.0})


def test_repeating_the_pairs_of_each_group_does_not_narrow_the_interval():
    pairs = make_pair_rows(20)
    metrics = np.random.default_rng(1).uniform(-2, 6, (20, 1))
    points = [CurvePoint("edges", 0.1, 1, [0])]
    value, low, high = build_faithfulness_table(points, pairs, metrics).loc[0, COLUMNS]
    assert value == pytest.approx((metrics.mean() + 2) / (pairs["clean_metric"].mean() + 2))
    assert low < value - 0.05 < value + 0.05 < high
    repeated = build_faithfulness_table(points, pd.concat([pairs] * 4), np.tile(metrics, (4, 1)))
    assert repeated.loc[0, COLUMNS].tolist() == pytest.approx([value, low, high])


def test_interval_of_random_edges_covers_every_seed():
    pairs = make_pair_rows(20)
    metrics = pairs[["corrupted_metric", "clean_metric"]].to_numpy()
    table = build_faithfulness_table([CurvePoint("random", 0.1, 1, [0, 1])], pairs, metrics)
    assert table.loc[0, COLUMNS].tolist() == pytest.approx([0.5, 0, 1])


def test_node_ranking_starts_with_all_edges_between_the_strongest_nodes():
    graph = Graph(tiny.CONFIG, {})
    names = np.array([node.name for node in graph.nodes])
    sources, destinations = names[graph.edges.sources], names[graph.edges.destinations]
    scores = 1.0 * (sources == "encoder.1.2") - 9.0 * (sources == "cross.2.0")
    selected = ["encoder_embedding", "decoder_embedding", "logits", "encoder.1.2", "cross.2.0"]
    expected = np.flatnonzero(np.isin(sources, selected) & np.isin(destinations, selected))
    assert sorted(rank_by_nodes(graph, scores)[: len(expected)]) == expected.tolist()
