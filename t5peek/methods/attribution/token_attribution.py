"""Attributes the metric to the input tokens, by gradient times input and by integrated gradients."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from t5peek.engine.batching import round_up_length
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host
from t5peek.methods.attribution.components import EMBEDDING
from t5peek.methods.attribution.metric_runs import build_copies, differentiate_metric
from t5peek.methods.contrast_pairs import MIN_METRIC_GAP, ContrastPair
from t5peek.nn.capture import capture_activations
from t5peek.nn.hooks import Interventions
from t5peek.nn.interventions import Patch

_INITIAL_PANELS = 7  # with their midpoints, these fill one round
_PANELS_PER_ROUND = 4  # halving a panel takes two evaluations
_SLOTS_PER_BATCH = 2 * _PANELS_PER_ROUND


class TokenAttribution(NamedTuple):
    """The result of `attribute_to_tokens`.

    Attributes:
        gradient_x_input: The metric's gradient at each token's embedding, times that embedding.
        integrated_gradients: Each token's share of `metric - baseline_metric`.
        metric: On the question.
        baseline_metric: With the padding token's embedding in place of every token but the end token.
        step_count: The number of points at which the gradient was evaluated.
        is_converged: Whether the integration error is within the tolerance.
    """

    gradient_x_input: Float[np.ndarray, " tokens"]
    integrated_gradients: Float[np.ndarray, " tokens"]
    metric: float
    baseline_metric: float
    step_count: int
    is_converged: bool


class _PathPoints(NamedTuple):
    """Points on the line from the baseline, at `alphas` 0, to the question, at 1."""

    alphas: Float[np.ndarray, " points"]
    metrics: Float[np.ndarray, " points"]
    slopes: Float[np.ndarray, "points tokens"]  # each token's term of the metric's derivative by alpha
    gradient_x_input: Float[np.ndarray, "points tokens"]


def attribute_to_tokens(model: Model, pair: ContrastPair, *, tolerance: float, max_steps: int) -> TokenAttribution:
    """Integrates the gradient from the baseline to the question (Sundararajan, Taly and Yan 2017).

    The metric changes abruptly along that line, so evenly spaced points converge slowly. This uses Simpson's rule on
    panels. A panel's error is known, because its integral must equal the metric's change across it, and the panels
    with the largest errors are halved. The attributions are not rescaled.

    Args:
        model: The model.
        pair: Its clean question is attributed.
        tolerance: The largest sum of the panels' absolute errors, as a fraction of the metric's change.
        max_steps: No round starts that would evaluate more points than this in total.

    Returns:
        Both attributions, with what the integrated gradients must add up to.
    """
    path = _EmbeddingPath(model, pair)
    points = path.evaluate_points(np.linspace(0, 1, 2 * _INITIAL_PANELS + 1))
    while True:
        alphas, metrics, slopes, _ = points
        widths = np.diff(alphas[::2])
        integrals = (slopes[:-1:2] + 4 * slopes[1::2] + slopes[2::2]) * widths[:, None] / 6
        errors = np.abs(integrals.sum(axis=1) - np.diff(metrics[::2]))
        is_converged = bool(errors.sum() <= tolerance * max(abs(metrics[-1] - metrics[0]), MIN_METRIC_GAP))
        if is_converged or len(alphas) + 2 * _PANELS_PER_ROUND > max_steps or not np.isfinite(errors).all():
            break
        worst = np.argsort(-errors, kind="stable")[:_PANELS_PER_ROUND]
        new_alphas = alphas[2 * worst, None] + widths[worst, None] * [0.25, 0.75]
        points = _merge_points([points, path.evaluate_points(new_alphas.ravel())])
    return TokenAttribution(
        gradient_x_input=points.gradient_x_input[-1],
        integrated_gradients=integrals.sum(axis=0),
        metric=float(metrics[-1]),
        baseline_metric=float(metrics[0]),
        step_count=len(alphas),
        is_converged=is_converged,
    )


def _merge_points(parts: list[_PathPoints]) -> _PathPoints:
    """Returns the points of all `parts`, sorted by alpha."""
    merged = _PathPoints(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.argsort(merged.alphas, kind="stable")
    return _PathPoints(*(values[order] for values in merged))


class _EmbeddingPath:
    def __init__(self, model: Model, pair: ContrastPair) -> None:
        self._model = model
        self._pair = pair
        length = round_up_length(len(pair.clean)) + round_up_length(max(map(len, pair.targets)))
        fitting_slots = model.memory_planner.choose_batch_tokens(length, gradients=True) // (length * len(pair.targets))
        slot_count = max(min(fitting_slots, math.ceil(_SLOTS_PER_BATCH / model.batcher.group_count)), 1)
        examples = pair.list_examples(pair.clean)
        self._batches = [build_copies(model, example, slot_count, is_padded=True) for example in examples]

        special_ids = model.text.special_ids
        baseline_ids = [token if token == special_ids.eos else special_ids.pad for token in pair.clean]
        inputs = build_copies(model, examples[0]._replace(inputs=baseline_ids), slot_count, is_padded=True).inputs
        _, embeddings = capture_activations(
            lambda schedule: model.network.embed("encoder", inputs, schedule), model.config, [EMBEDDING.site]
        )
        self._baseline = gather_to_host(embeddings[EMBEDDING.site], model.mesh)[0, :1]

    def evaluate_points(self, alphas: Float[np.ndarray, " points"]) -> _PathPoints:
        shape = self._batches[0].inputs.layout.token_mask.shape
        parts = []
        for chunk in itertools.batched(alphas, shape[0] * shape[1]):
            baseline_weights = np.broadcast_to(1 - np.resize(chunk, shape[:2])[..., None], shape).astype(np.float32)
            weights = [baseline_weights, np.zeros(shape, np.float32)]
            gradients, metrics = differentiate_metric(
                self._model, self._pair, self._batches, self._build_patches, weights
            )
            # Both weights move away from the question's embeddings, hence the sign.
            terms = [-values.reshape(-1, shape[2])[: len(chunk), : len(self._pair.clean)] for values in gradients]
            parts.append(_PathPoints(np.array(chunk), metrics.ravel()[: len(chunk)].astype(float), *terms))
        return _merge_points(parts)

    def _build_patches(self, weights: list[Array]) -> list[Interventions]:
        """`weights` interpolate each embedding to the baseline's, and then to zero."""
        run_indices = np.zeros(self._batches[0].indices.shape, np.int32)
        endpoints = zip([self._baseline, np.zeros_like(self._baseline)], weights, strict=True)
        patches = [(EMBEDDING.site, Patch(endpoint, run_indices, weight)) for endpoint, weight in endpoints]
        return [patches] * len(self._batches)
