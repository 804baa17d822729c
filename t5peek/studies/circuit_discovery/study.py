"""Finds a circuit by edge attribution patching, and measures its faithfulness on held-out pairs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from t5peek.common.arguments import check_integer
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions, Relation
from t5peek.engine.model import Model, check_model
from t5peek.engine.model_spec import ModelSpec
from t5peek.studies.circuit_discovery.circuit_runner import Circuit
from t5peek.studies.circuit_discovery.config import MAX_DRAWN_EDGES, CircuitSettings
from t5peek.studies.circuit_discovery.findings import describe_circuit, warn_about_scores
from t5peek.studies.circuit_discovery.graph import Graph
from t5peek.studies.circuit_discovery.measurements import measure_circuits, measure_edge_scores
from t5peek.studies.circuit_discovery.node_outputs import GraphModel
from t5peek.studies.circuit_discovery.pair_batches import check_pair_fits, count_tokens
from t5peek.studies.circuit_discovery.pairs import Pair, PairSource, load_pair_source, prepare_pairs
from t5peek.studies.circuit_discovery.rankings import (
    EdgeOrder,
    Scores,
    count_circuit_edges,
    rank_by_edges,
    rank_by_nodes,
    rank_randomly,
)
from t5peek.studies.circuit_discovery.tables import (
    CurvePoint,
    build_edge_table,
    build_faithfulness_table,
    build_node_table,
    build_pair_table,
)

if TYPE_CHECKING:
    from t5peek.reporting.sheet import Sheet


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CircuitResult:
    """The result of `find_circuit`. A node is named `SUBLAYER.LAYER.HEAD`, as in `cross.9.3` or `decoder_ff.10`.

    Attributes:
        edges: One row for each edge, by descending magnitude of `score`, for the first million or the whole circuit.
            Columns: `source`; `destination`, which for a head ends in `.q`, `.k` or `.v`; `score`, the estimated loss
            in the metric if only this edge is corrupted; `score_deviation` over the scoring pairs; and `in_circuit`.
        faithfulness: One row for each `method` (`edges`, `nodes` or `random`) and `edge_fraction`. Columns: the count
            `edges`, `faithfulness` with its 95% interval in `faithfulness_low` and `faithfulness_high`, and the mean
            `metric`.
        nodes: One row for each `node`, with its `stack`, `sublayer`, `layer` and `head`, the `score` summed over its
            outgoing edges, and the circuit's `edges_in` and `edges_out`.
        pairs: One row for each pair, with its four texts, its `group`, whether it is `held_out`, and its
            `clean_metric` and `corrupted_metric`.
        finding: The conclusion, with its sample size and intervals.
    """

    edges: pd.DataFrame
    faithfulness: pd.DataFrame
    nodes: pd.DataFrame
    pairs: pd.DataFrame
    finding: str

    def plot(self) -> "Sheet":
        """Returns a plot of each method's faithfulness by the fraction of edges."""
        from t5peek.studies.circuit_discovery.plots import plot_faithfulness

        return plot_faithfulness(self.faithfulness)

    def plot_circuit(self, drawn_edges: int = CircuitSettings.model_fields["drawn_edges"].default) -> "Sheet":
        """Draws the strongest edges of the circuit as a graph.

        Args:
            drawn_edges: Their number. A node that then lacks an incoming or outgoing edge gets its strongest one.

        Returns:
            A figure with the encoder below the decoder.
        """
        from t5peek.studies.circuit_discovery.drawing import draw_circuit

        check_integer("drawn_edges", drawn_edges, 1, MAX_DRAWN_EDGES)
        return draw_circuit(self.edges, self.nodes, drawn_edges)

    def __repr__(self) -> str:
        return self.finding


@expand_settings(CircuitSettings)
def find_circuit(
    model: Model, pairs: PairSource = None, *, step_cache: StepCache | None = None, settings: CircuitSettings
) -> CircuitResult:
    """Finds the edges that make the model prefer each question's answer to that of its corrupted question.

    Args:
        model: The result of `t5peek.load`.
        pairs: A file, a DataFrame, or a list of dictionaries or tuples, with `question`, `answer`,
            `corrupted_question` and `corrupted_answer`; or the result of `t5peek.relations`. By default capitals.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        Every edge's score, and the faithfulness of circuits of several sizes.
    """
    check_model(model)
    step_cache = step_cache or StepCache()
    graph, all_pairs = plan_circuit_search(model, load_pair_source(pairs), settings)
    graph_model = GraphModel(model, graph)
    scoring_indices = [index for index, pair in enumerate(all_pairs) if not pair.is_held_out]
    evaluated_indices = [index for index, pair in enumerate(all_pairs) if pair.is_held_out] or scoring_indices

    scoring_pairs = [all_pairs[index].tokens for index in scoring_indices]
    scores = measure_edge_scores(graph_model, scoring_pairs, settings.integration_steps, step_cache)
    points, circuit_builders = _plan_curves(graph, scores.means, settings)
    evaluated_pairs = [all_pairs[index].tokens for index in evaluated_indices]
    evaluated_baselines, metrics = measure_circuits(graph_model, evaluated_pairs, circuit_builders, step_cache)

    baselines = np.zeros((len(all_pairs), 2))
    baselines[scoring_indices] = scores.baselines
    baselines[evaluated_indices] = evaluated_baselines
    pair_table = build_pair_table(all_pairs, baselines)
    faithfulness = build_faithfulness_table(points, pair_table.iloc[evaluated_indices], metrics)
    order = rank_by_edges(scores.means)
    circuit_size = count_circuit_edges(graph, settings.circuit_fraction)
    nodes = build_node_table(graph, scores, order[:circuit_size])
    warn_about_scores(nodes, pair_table)
    return CircuitResult(
        edges=build_edge_table(graph, scores, order, circuit_size),
        faithfulness=faithfulness,
        nodes=nodes,
        pairs=pair_table,
        finding=describe_circuit(faithfulness, pair_table, settings.circuit_fraction),
    )


def plan_circuit_search(
    model: ModelSpec, source: Questions | list[Relation], settings: CircuitSettings
) -> tuple[Graph, list[Pair]]:
    """Returns the graph of `model` and the checked pairs of `source` under `settings`. It needs no weights."""
    graph = Graph(model.config, model.retained_units)
    pairs = prepare_pairs(model, source, settings)
    longest = max(pairs, key=lambda pair: count_tokens(pair.tokens))
    check_pair_fits(model, graph, longest.tokens, longest.origin)
    return graph, pairs


def _plan_curves(
    graph: Graph, scores: Scores, settings: CircuitSettings
) -> tuple[list[CurvePoint], list[Callable[[], Circuit]]]:
    """Returns the points of every curve, and the distinct circuits that they need."""
    rankers: dict[str, list[Callable[[], EdgeOrder]]] = {
        "edges": [functools.partial(rank_by_edges, scores)],
        "nodes": [functools.partial(rank_by_nodes, graph, scores)],
        "random": [
            functools.partial(rank_randomly, graph, seed) for seed in settings.derive_seeds(settings.random_seeds)
        ],
    }
    fractions = sorted({0.0, *settings.edge_fractions, settings.circuit_fraction, 1.0})
    sizes = [count_circuit_edges(graph, fraction) for fraction in fractions]
    # The circuits of one order are nested, so one byte an edge, the index of its first size, describes them all.
    builders: list[Callable[[], Circuit]] = [
        functools.partial(np.full, graph.edge_count, is_included) for is_included in (False, True)
    ]
    points = []
    for method, method_rankers in rankers.items():
        first_sizes = [
            np.searchsorted(sizes, np.argsort(rank()), side="right").astype(np.uint8) for rank in method_rankers
        ]
        for size_index, (fraction, size) in enumerate(zip(fractions, sizes, strict=True)):
            if size in (0, graph.edge_count):  # all orders give the same circuit
                indices = [int(size > 0)]
            else:
                indices = list(range(len(builders), len(builders) + len(first_sizes)))
                builders += [functools.partial(np.less_equal, values, size_index) for values in first_sizes]
            points.append(CurvePoint(method, fraction, size, indices))
    return points, builders
