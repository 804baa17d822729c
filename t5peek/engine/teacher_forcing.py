"""One batch through the encoder and, teacher-forced, the decoder; and the backward pass that gradient hooks need."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5peek.engine.batching import Batch
from t5peek.engine.measurement_hooks import GradientHook
from t5peek.engine.memory import DeviceProfile
from t5peek.nn.compilation import jit_program
from t5peek.nn.hooks import HookList, HookOutputs, HookSchedule, Interventions, Site
from t5peek.nn.interventions import Shift
from t5peek.nn.layers import KVCache, ResidualStream
from t5peek.nn.layout import Layout, get_batch_sharding, is_cpu_mesh
from t5peek.nn.network import T5, CrossAttentionCache, Unembedding
from t5peek.nn.sublayers import SUBLAYERS


class ForwardOutput(NamedTuple):
    """The result of `run_forward`. For a batch without targets, only `cross_cache` is set.

    Attributes:
        cross_cache: The encoder's output.
        states: The decoder's final states.
        caches: Each decoder layer's self-attention keys and values.
    """

    cross_cache: CrossAttentionCache
    states: ResidualStream | None = None
    caches: list[KVCache | None] | None = None


class TeacherForcingOutput(NamedTuple):
    """The scores of a batch's targets, which every host can read.

    Attributes:
        log_probs: Of each target, summed over its tokens.
        greedy_ids: The likeliest token after each prefix of the target.
    """

    log_probs: Float[Array, "groups examples"]
    greedy_ids: Int[Array, "groups examples length"]


class BatchOutput(NamedTuple):
    """The result of `run_batch`.

    Attributes:
        forward: The keys and values that decoding continues from.
        scores: None for a batch without targets.
        measurements: One `[groups, examples, ...]` array for each measurement hook.
    """

    forward: ForwardOutput
    scores: TeacherForcingOutput | None
    measurements: list[Array]


def run_forward(
    network: T5, batch: Batch, schedule: HookSchedule, cross_cache: CrossAttentionCache | None = None
) -> ForwardOutput:
    """Encodes a batch's inputs and, if it has targets, runs the decoder on them. Every forward pass goes through here.

    Args:
        network: The weights.
        batch: The examples.
        schedule: The hooks. It receives their outputs.
        cross_cache: An encoder output to use in place of encoding the inputs.

    Returns:
        The keys, values and final states.
    """
    if cross_cache is None:
        cross_cache = network.encode(batch.inputs, schedule)
    if batch.decoder_inputs is None:
        return ForwardOutput(cross_cache)
    return ForwardOutput(cross_cache, *network.decode(batch.decoder_inputs, schedule, cross_cache))


def score_targets(network: T5, batch: Batch, forward: ForwardOutput) -> TeacherForcingOutput:
    """Returns the scores of the targets of `batch`, from the output `forward` of `network` on it."""
    return _score_targets(network.unembedding, forward.states, batch.targets, batch.decoder_layout)


@jit_program
def _score_targets(
    unembedding: Unembedding, states: ResidualStream, targets: Array, layout: Layout
) -> TeacherForcingOutput:
    logits = unembedding(states, layout)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    token_log_probs = jnp.where(is_target, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
    log_probs = layout.unpack_masked(token_log_probs).sum(axis=-1)
    greedy_ids = layout.spread(select_greedy_tokens(jax.lax.stop_gradient(logits), layout))
    return TeacherForcingOutput(layout.replicate(log_probs), layout.replicate(greedy_ids))


def select_greedy_tokens(logits: Float[Array, "*batch vocab"], layout: Layout) -> Int[Array, " *batch"]:
    """Returns the index of the first largest of `logits`, or the vocabulary's size if that logit is not finite."""
    vocab_size = logits.shape[-1]
    if not is_cpu_mesh(layout.mesh) or layout.mesh.shape["model"] > 1:
        return jnp.where(jnp.isfinite(logits.max(axis=-1)), logits.argmax(axis=-1), vocab_size)
    # On CPUs `max` is vectorised and `argmax` is not, so this finds the best block first.
    block_size = math.gcd(vocab_size, 128)
    blocks = logits.reshape(*logits.shape[:-1], -1, block_size)
    best_block = blocks.max(axis=-1).argmax(axis=-1)
    best_logits = jnp.take_along_axis(blocks, best_block[..., None, None], axis=-2)[..., 0, :]
    token_ids = best_block * block_size + best_logits.argmax(axis=-1)
    return jnp.where(jnp.isfinite(best_logits.max(axis=-1)), token_ids, vocab_size)


@jax.jit
def _sum_losses(log_probs: Float[Array, "groups examples"], layout: Layout) -> Array:
    """Returns the sum of the examples' losses L, whose gradient at an example's tokens is that of its own L."""
    return -(log_probs / jnp.maximum(layout.token_mask.sum(axis=-1), 1)).sum()


def run_batch(
    network: T5, batch: Batch, interventions: Interventions, measurement_hooks: Interventions, device: DeviceProfile
) -> BatchOutput:
    """Runs a batch forward, and backward if there is a `GradientHook`.

    Args:
        network: The weights.
        batch: The examples.
        interventions: The hooks that edit activations.
        measurement_hooks: Applied after `interventions`. Each is a `GradientHook` or a hook with a `read` method.
        device: Says whether this is one program, and how many gradient entries may exist at once.

    Returns:
        The keys and values, the targets' scores and the measurements.
    """
    run = _run_batch_program if device.fuses_layers else _run_batch
    hook_lists = HookList.from_pairs(interventions), HookList.from_pairs(measurement_hooks)
    return run(network, batch, *hook_lists, device.max_chunk_elements)


def _run_batch(network: T5, batch: Batch, edits: HookList, measures: HookList, max_chunk_elements: int) -> BatchOutput:
    interventions, measurement_hooks = edits.pairs, measures.pairs

    def measure(placeholders: dict[int, Array], shifts: Interventions) -> tuple[BatchOutput, HookOutputs]:
        hooks = list(measurement_hooks)
        for index, placeholder in placeholders.items():
            site, hook = hooks[index]
            fields = {"gradient_placeholder": placeholder, "max_chunk_elements": max_chunk_elements}
            hooks[index] = site, dataclasses.replace(hook, **fields)  # type: ignore[type-var]
        schedule = HookSchedule(network.config, [*interventions, *shifts, *hooks])
        forward = run_forward(network, batch, schedule)
        scores = None if batch.targets is None else score_targets(network, batch, forward)
        return BatchOutput(forward._replace(states=None), scores, []), schedule.outputs

    def compute_loss(placeholders: dict[int, Array], offset: Array) -> tuple:
        # A gradient at the embeddings too lets the first layers use the programs that are compiled for the others.
        stacks = {"decoder", *(measurement_hooks[index][0].stack for index in placeholders)}
        shifts = [(Site(f"{stack}_embedding", 0, "output"), Shift(offset)) for stack in stacks]
        output, hook_outputs = measure(placeholders, shifts)
        assert output.scores is not None
        return _sum_losses(output.scores.log_probs, batch.decoder_layout), (output, hook_outputs)

    @functools.cache
    def create_zeros(shape: tuple[int, ...]) -> Array:
        sharding = get_batch_sharding(batch.inputs.layout.mesh, model_axis=2 if shape[0] > 1 else None)
        return jnp.zeros((*batch.indices.shape, *shape), np.float32, device=sharding)

    placeholders = {}
    for index, (site, hook) in enumerate(measurement_hooks):
        if isinstance(hook, GradientHook):
            unit_count = SUBLAYERS[site.sublayer].unit_kind.get_unit_count(network.config)
            placeholders[index] = create_zeros(hook.get_placeholder_shape(unit_count))
    if placeholders:
        compute_gradients = jax.grad(compute_loss, argnums=(0, 1), has_aux=True)
        (gradients, _), (output, hook_outputs) = compute_gradients(placeholders, np.float32(0))
    else:
        gradients = {}
        output, hook_outputs = measure({}, ())
    measurements = [
        gradients[index] if index in gradients else hook_outputs[site].pop(0)
        for index, (site, _) in enumerate(measurement_hooks)
    ]
    return output._replace(measurements=measurements)


_run_batch_program = jit_program(_run_batch, static_argnums=4)
