"""Runs copies of one question under different hooks, and measures the metric of a `ContrastPair` on each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5peek.engine.batching import Batch, Buckets, TokenizedExample, round_up_length
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host, shard_batch
from t5peek.engine.teacher_forcing import run_forward
from t5peek.methods.contrast_pairs import ContrastPair, compute_metric, count_common_prefix
from t5peek.nn.compilation import jit_program
from t5peek.nn.config import STACKS
from t5peek.nn.hooks import HookSchedule, Interventions, Site
from t5peek.nn.interventions import Shift
from t5peek.nn.layers import ResidualStream
from t5peek.nn.layout import Layout
from t5peek.nn.network import T5, CrossAttentionCache, Unembedding


def build_copies(model: Model, example: TokenizedExample, slot_count: int, *, is_padded: bool) -> Batch:
    """Builds a batch in which every slot has the same example.

    Args:
        model: Gives the mesh.
        example: With or without a target.
        slot_count: The number of copies in each group.
        is_padded: Whether matrix products include the padding, so that examples of similar length share programs.

    Returns:
        A batch whose padded lengths are those of `round_up_length`.
    """
    assignment = np.zeros((1, model.batcher.group_count, slot_count), int)
    buckets = Buckets(round_up_length, None if is_padded else int)
    return next(model.batcher.build_batches([example], assignment, buckets))


def differentiate_metric(
    model: Model,
    pair: ContrastPair,
    batches: Sequence[Batch],
    build_patches: Callable[[Any], Sequence[Interventions]],
    weights: Any,
) -> tuple[Any, Float[np.ndarray, "groups examples"]]:
    """Runs a pair forward and backward.

    Args:
        model: The model.
        pair: Gives the targets.
        batches: One for each of `pair.targets`.
        build_patches: From `weights` to the hooks for each of `batches`. The first are also those of the encoder.
        weights: A pytree of `[groups, examples, ...]` arrays.

    Returns:
        The gradient of each example's metric with respect to its `weights`, and the metrics, on the host.
    """

    def sum_metrics(weights: Any, offset: Array) -> tuple[Array, Array]:
        # A gradient at the embeddings too lets the first layers use the programs that are compiled for the others.
        shifts = [(Site(f"{stack}_embedding", 0, "output"), Shift(offset)) for stack in STACKS]
        schedules = [HookSchedule(model.config, [*shifts, *patches]) for patches in build_patches(weights)]
        cross_cache = model.network.encode(batches[0].inputs, schedules[0])
        metrics = measure_metric(model, pair, batches, cross_cache, schedules)
        return metrics.sum(), metrics

    compute_gradients = jax.grad(sum_metrics, argnums=(0, 1), has_aux=True)
    (gradients, _), metrics = compute_gradients(shard_batch(weights, model.mesh), np.float32(0))
    return gather_to_host((gradients, metrics), model.mesh)


def measure_metric(
    model: Model,
    pair: ContrastPair,
    batches: Sequence[Batch],
    cross_cache: CrossAttentionCache,
    schedules: Sequence[HookSchedule],
) -> Float[Array, "groups examples"]:
    """Runs the decoder on each target of a pair.

    Args:
        model: The model.
        pair: Gives the targets.
        batches: One for each of `pair.targets`.
        cross_cache: The encoder's output, which the targets share.
        schedules: The decoder's hooks for each of `batches`. They must agree on the targets' common prefix.

    Returns:
        The metric of each example.
    """
    network = model.network
    states = [
        run_forward(network, batch, schedule, cross_cache).states
        for batch, schedule in zip(batches, schedules, strict=True)
    ]
    if not pair.contrast:
        return sum_log_probs(network, batches[0], states[0], range(len(pair.answer)))

    # The common prefix cancels, and so does the softmax's denominator at the first token that differs.
    position = min(count_common_prefix(pair.answer, pair.contrast), *(len(target) - 1 for target in pair.targets))
    token_ids = np.array([target[position] for target in pair.targets], np.int32)
    difference = _subtract_logits(
        network.unembedding, states[0], batches[0].decoder_layout, np.int32(position), token_ids
    )
    log_probs = [
        sum_log_probs(network, batch, own_states, range(position + 1, len(target)))
        for batch, own_states, target in zip(batches, states, pair.targets, strict=True)
    ]
    return difference + compute_metric(log_probs)


def sum_log_probs(
    network: T5, batch: Batch, states: ResidualStream | None, positions: range
) -> Float[Array, "groups examples"]:
    """Returns the log-probability of the tokens at `positions` of each target of `batch`, from the final `states`.

    Unlike `score_targets`, this multiplies no other token by the output matrix, and selects no greedy tokens.
    """
    return _sum_log_probs(network.unembedding, states, batch.targets, batch.decoder_layout, positions)


@functools.partial(jit_program, static_argnums=4)
def _sum_log_probs(
    unembedding: Unembedding, states: ResidualStream, targets: Array, layout: Layout, positions: range
) -> Float[Array, "groups examples"]:
    group_count, slot_count, _ = layout.token_mask.shape
    if not positions:
        return layout.replicate(jnp.zeros((group_count, slot_count)))

    def select_tokens(packed: Array) -> Array:
        selected = layout.spread(packed)[:, :, positions.start : positions.stop]
        return selected.reshape(group_count, -1, *packed.shape[2:])

    logits = unembedding(select_tokens(states), layout)
    target_logits = jnp.take_along_axis(logits, select_tokens(targets)[..., None], axis=-1)[..., 0]
    log_probs = target_logits - jax.nn.logsumexp(logits, axis=-1)
    return layout.replicate(log_probs.reshape(group_count, slot_count, -1).sum(axis=-1))


@jit_program
def _subtract_logits(
    unembedding: Unembedding, states: ResidualStream, layout: Layout, position: Array, token_ids: Int[Array, " 2"]
) -> Float[Array, "groups examples"]:
    logits = unembedding(layout.spread(states)[:, :, position], layout, token_ids)
    return layout.replicate(logits[..., 0] - logits[..., 1])
