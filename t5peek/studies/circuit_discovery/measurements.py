"""The two passes of `find_circuit`, as stored steps: scoring the edges, and running circuits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from t5peek.common.errors import UserError
from t5peek.common.progress import create_progress_bar
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.engine.process import release_freed_memory
from t5peek.methods.contrast_pairs import ContrastPair
from t5peek.studies.circuit_discovery.circuit_runner import Circuit, CircuitRunner
from t5peek.studies.circuit_discovery.edge_scores import score_edges
from t5peek.studies.circuit_discovery.node_outputs import GraphModel
from t5peek.studies.circuit_discovery.pair_batches import iterate_pair_batches, split_into_steps

Baselines = Float[np.ndarray, "pairs 2"]  # the metric on the clean and on the corrupted question


class EdgeScores(NamedTuple):
    """The result of `measure_edge_scores`.

    Attributes:
        means: Each edge's score, averaged over the pairs.
        deviations: Its standard deviation over the pairs.
        baselines: The metrics of the model's ordinary runs.
    """

    means: Float[np.ndarray, " edges"]
    deviations: Float[np.ndarray, " edges"]
    baselines: Baselines


def measure_edge_scores(
    graph_model: GraphModel, pairs: Sequence[ContrastPair], integration_steps: int, step_cache: StepCache
) -> EdgeScores:
    """Scores every edge of `graph_model` on `pairs`, with `integration_steps` gradients, as steps of `step_cache`."""
    graph = graph_model.graph

    def score_step(members: list[ContrastPair], report_progress: Callable[[float], object]) -> Arrays:
        step_moments = np.zeros((2, graph.edge_count))
        step_baselines = np.zeros((len(members), 2))
        for batch in iterate_pair_batches(graph_model.model, graph, members, gradients=True):
            scores = score_edges(graph_model, batch, integration_steps)
            is_filled = batch.clean.indices >= 0
            step_moments += scores.moments
            step_baselines[batch.clean.indices[is_filled]] = np.stack([scores.clean, scores.corrupted], -1)[is_filled]
            report_progress(int(is_filled.sum()))
        return {"moments": step_moments.astype(np.float32), "baselines": step_baselines}

    moments = np.zeros((2, graph.edge_count))
    baselines = np.zeros((len(pairs), 2))
    for indices, arrays in _iterate_steps(pairs, score_step, step_cache, name="scores", phase="scoring edges"):
        moments += arrays["moments"]
        baselines[indices] = arrays["baselines"]
    means, mean_squares = moments / len(pairs)
    return EdgeScores(means, np.sqrt((mean_squares - np.square(means)).clip(min=0)), baselines)


def measure_circuits(
    graph_model: GraphModel,
    pairs: Sequence[ContrastPair],
    circuit_builders: Sequence[Callable[[], Circuit]],
    step_cache: StepCache,
) -> tuple[Baselines, Float[np.ndarray, "pairs circuits"]]:
    """Runs circuits on pairs.

    Args:
        graph_model: The model and its graph.
        pairs: The pairs to run.
        circuit_builders: Each returns one circuit, so that only one is in memory.
        step_cache: Stores the steps.

    Returns:
        The metrics of the model's ordinary runs, and those of the circuits.
    """

    def run_step(members: list[ContrastPair], report_progress: Callable[[float], object]) -> Arrays:
        step_metrics = np.zeros((len(members), 2 + len(circuit_builders)))
        for batch in iterate_pair_batches(graph_model.model, graph_model.graph, members, gradients=False):
            is_filled = batch.clean.indices >= 0
            runner = CircuitRunner(graph_model, batch)
            columns = [np.asarray(runner.clean_metrics), np.asarray(runner.corrupted_metrics)]
            for build_circuit in circuit_builders:
                columns.append(np.asarray(runner.run_circuit(build_circuit())))
                report_progress(is_filled.sum() / len(circuit_builders))
            step_metrics[batch.clean.indices[is_filled]] = np.stack(columns, axis=-1)[is_filled]
            del runner  # otherwise two batches' activations would be in memory at once
        return {"metrics": step_metrics}

    metrics = np.zeros((len(pairs), 2 + len(circuit_builders)))
    for indices, arrays in _iterate_steps(pairs, run_step, step_cache, name="circuits", phase="running circuits"):
        metrics[indices] = arrays["metrics"]
    return metrics[:, :2], metrics[:, 2:]


def _iterate_steps(
    pairs: Sequence[ContrastPair],
    compute_step: Callable[[list[ContrastPair], Callable[[float], object]], Arrays],
    step_cache: StepCache,
    *,
    name: str,
    phase: str,
) -> Iterator[tuple[list[int], Arrays]]:
    """Yields each step's indices into `pairs`, and its result."""
    finished_count = 0
    with create_progress_bar(phase, len(pairs), "pair") as progress:
        fractional_count = 0.0

        def report_progress(pair_count: float) -> None:
            nonlocal fractional_count
            fractional_count += pair_count
            progress.update(int(fractional_count) - progress.n)

        for step_index, indices in enumerate(split_into_steps(pairs)):
            release_freed_memory()
            compute = functools.partial(compute_step, [pairs[index] for index in indices], report_progress)
            arrays = step_cache.get_or_compute(f"{name}-{step_index}", compute, phase=phase)
            if not all(np.isfinite(values).all() for values in arrays.values()):
                raise UserError("The model's activations or gradients are not finite. Check the weights.")
            finished_count += len(indices)
            report_progress(finished_count - fractional_count)  # a stored step reports no progress of its own
            yield indices, arrays
