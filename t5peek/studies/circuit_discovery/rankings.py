"""Orders of all edges. The circuit of a given size is the start of an order."""

import numpy as np
from jaxtyping import Float, Int

from t5peek.studies.circuit_discovery.graph import Graph

Scores = Float[np.ndarray, " edges"]
EdgeOrder = Int[np.ndarray, " edges"]


def count_circuit_edges(graph: Graph, fraction: float) -> int:
    """Returns the size of a circuit with `fraction` of the edges of `graph`."""
    return round(fraction * graph.edge_count)


def compute_node_scores(graph: Graph, scores: Scores) -> Float[np.ndarray, " nodes"]:
    """Returns the sum of `scores` over each node's outgoing edges, which is the attribution of its output."""
    return np.bincount(graph.edges.sources, scores, minlength=len(graph.nodes))


def rank_by_edges(scores: Scores) -> EdgeOrder:
    """Returns the edges by descending magnitude of `scores`."""
    return np.argsort(-np.abs(scores), kind="stable")


def rank_by_nodes(graph: Graph, scores: Scores) -> EdgeOrder:
    """Adds the nodes of `graph` by descending magnitude of their summed `scores`, each with its edges to earlier picks.

    The embeddings and the logits come first, because a circuit without them carries nothing.
    """
    is_terminal = [node.layer is None for node in graph.nodes]
    magnitudes = np.where(is_terminal, np.inf, np.abs(compute_node_scores(graph, scores)))
    node_ranks = np.argsort(np.argsort(-magnitudes, kind="stable"))
    return np.argsort(np.maximum(node_ranks[graph.edges.sources], node_ranks[graph.edges.destinations]), kind="stable")


def rank_randomly(graph: Graph, seed: int) -> EdgeOrder:
    """Returns the edges of `graph` in the random order of `seed`."""
    return np.random.default_rng(seed).permutation(graph.edge_count)
