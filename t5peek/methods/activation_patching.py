"""Activation patching: runs one example with noise on some input embeddings, and restores clean activations."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from t5peek.engine.activations import capture_activations
from t5peek.engine.batching import Batch, Buckets, TokenizedExample, round_up_length
from t5peek.engine.decoding.scheduler import DecodingScheduler
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host, replicate, shard_batch
from t5peek.engine.teacher_forcing import BatchOutput, ForwardOutput, run_forward, score_targets
from t5peek.methods.attribution.metric_runs import sum_log_probs
from t5peek.nn.config import STACKS, Stack
from t5peek.nn.hooks import Hook, HookContext, HookSchedule, Interventions, Site
from t5peek.nn.interventions import Noise, Patch, derive_site_seed
from t5peek.nn.layout import take_rows
from t5peek.nn.network import CrossAttentionCache
from t5peek.nn.sublayers import HEADS

_EXACT_BUCKETS = Buckets(int)
_PADDED_BUCKETS = Buckets(round_up_length)  # questions of similar length share compiled programs
_PACKED_BUCKETS = Buckets(round_up_length, int)  # matrix products skip the padding
_MIN_PACKED_DRAWS = 16  # with fewer, compiling for each length takes longer than multiplying the padding


class State(NamedTuple):
    """An activation of every layer, which is restored for one token or one head at a time.

    Attributes:
        stack: The stack that it is in.
        name: As in result tables and stored steps. It is unique in the stack.
        sublayer: As in `Site`.
        site_name: As `Site.name`.
    """

    stack: Stack
    name: str
    sublayer: str
    site_name: str

    @property
    def is_per_head(self) -> bool:
        """Whether one head is restored at all tokens, instead of all features at one token."""
        return self.site_name == HEADS.site

    def get_site(self, layer: int) -> Site:
        """Returns the site of this state in `layer`."""
        return Site(self.sublayer, layer, self.site_name)


STATES = {
    (state.stack, state.name): state
    for state in (
        State("encoder", "residual", "encoder_ff", "after"),
        State("encoder", "attention", "encoder", "output"),
        State("encoder", "feed_forward", "encoder_ff", "output"),
        State("decoder", "residual", "decoder_ff", "after"),
        State("decoder", "attention", "decoder", "output"),
        State("decoder", "cross_attention", "cross", "output"),
        State("decoder", "feed_forward", "decoder_ff", "output"),
        State("decoder", "cross_heads", "cross", "head"),
    )
}

# The gain in the target's log-probability from each restoration. An index is a token or a head.
PatchingEffects = dict[State, Float[np.ndarray, "layers draws indices"]]


class LensOutput(NamedTuple):
    """What a lens reads from each layer.

    Attributes:
        log_probs: Of the target.
        tokens: The predicted token ids.
    """

    log_probs: Float[np.ndarray, " layers"]
    tokens: Int[np.ndarray, "layers length"]


class _TokenNoise(Hook):
    """`Noise` with a standard deviation for each token, and a key for each run. Other hooks keep the example's key."""

    sigmas: Float[ArrayLike, "groups examples length"]
    seed: ArrayLike
    run_seeds: UInt32[ArrayLike, "groups examples 2"]

    def edit(self, value: Array, context: HookContext) -> Array:
        layout = dataclasses.replace(context.layout, seeds=jnp.asarray(self.run_seeds))
        noise = Noise(layout.pack(jnp.asarray(self.sigmas))[..., None], self.seed)
        return noise.edit(value, dataclasses.replace(context, layout=layout))


class Patcher:
    """Records the clean run, which is run 0, and one corrupted run for each draw of noise.

    Args:
        model: The model.
        example: The input, and the target whose log-probability is measured.
        noised_positions: The input tokens whose embeddings get noise.
        sigma: The noise's standard deviation.
        draw_count: The number of corrupted runs.
        seed: A draw depends only on this, its index and `example`.
        first_draw: The index of the first draw.

    Attributes:
        clean_log_prob: Of the target, without noise.
        corrupted_log_probs: `[draws]`, with noise.
    """

    def __init__(
        self,
        model: Model,
        example: TokenizedExample,
        noised_positions: range,
        *,
        sigma: float,
        draw_count: int,
        seed: int,
        first_draw: int = 0,
    ) -> None:
        self._model = model
        self._example = example
        self._draw_count = draw_count
        self._lengths = {"encoder": len(example.inputs), "decoder": len(example.target)}
        self._layers = {stack: range(model.config.get_layer_count(stack)) for stack in STACKS}

        # Every group makes all runs, so that every group has the corrupted keys and values.
        buckets = _PACKED_BUCKETS if draw_count >= _MIN_PACKED_DRAWS else _PADDED_BUCKETS
        self._runs = self._build_batch(model.batcher.group_count * (1 + draw_count), buckets)
        seeds = np.tile(example.seed, (*self._runs.indices.shape, 1))
        seeds[..., 0] += np.arange(first_draw, first_draw + 1 + draw_count, dtype=np.uint32)
        sigmas = np.zeros(self._runs.inputs.layout.token_mask.shape, np.float32)
        sigmas[:, 1:, noised_positions] = sigma
        noise_site = Site("encoder_embedding", 0, "output")
        noise = _TokenNoise(sigmas, derive_site_seed(noise_site, seed), seeds)
        self._noise = noise_site, replicate(noise, model.mesh)

        sites = [state.get_site(layer) for state in STATES.values() for layer in self._layers[state.stack]]
        sites += [Site(stack, layer, "residual") for stack in STACKS for layer in self._layers[stack]]
        run = functools.partial(run_forward, model.network, self._runs)
        forward, activations = capture_activations(run, model.config, sites, [self._noise])
        self._cross_cache = forward.cross_cache
        self._activations = {site: values[0] for site, values in gather_to_host(activations, model.mesh).items()}
        log_probs = np.asarray(self._score(self._runs, forward))[0]
        self.clean_log_prob = float(log_probs[0])
        self.corrupted_log_probs = log_probs[1:]

    def estimate_effects(self) -> PatchingEffects:
        """Returns the first-order estimate of every restoration's gain, from one backward pass."""

        def sum_log_probs(weights: Mapping[Site, Array]) -> Array:
            patches = [self._build_restoration(site, site_weights) for site, site_weights in weights.items()]
            return self._score(self._runs, self._run(self._runs, [self._noise, *patches])).sum()

        zeros = {
            state.get_site(layer): self._broadcast_to_runs(state, np.zeros(self._count_indices(state)))
            for state in STATES.values()
            for layer in self._layers[state.stack]
        }
        gradients = gather_to_host(jax.grad(sum_log_probs)(replicate(zeros, self._model.mesh)), self._model.mesh)
        effects = {}
        for state in STATES.values():
            gains = np.array([gradients[state.get_site(layer)][0, 1:] for layer in self._layers[state.stack]])
            effects[state] = gains.sum(axis=2) if state.is_per_head else gains[..., : self._count_indices(state)]
        return effects

    def compute_exact_effects(self, draw_count: int) -> PatchingEffects:
        """Returns every restoration's gain under the first `draw_count` draws, from one forward pass each."""
        return self._restore_stack("encoder", draw_count) | self._restore_stack("decoder", draw_count)

    def restore_state(self, state: State, layer: int, index: int) -> Float[np.ndarray, " draws"]:
        """Returns the exact gains of restoring the token or head `index` of `state` in `layer`, for each draw."""
        run_indices = np.broadcast_to(np.arange(1 + self._draw_count), self._runs.indices.shape)
        entry_site = Site(state.stack, layer, "residual")
        weights = self._broadcast_to_runs(state, np.eye(self._count_indices(state))[index])
        patches = [
            (entry_site, _build_overwrite(self._activations[entry_site], run_indices)),
            self._build_restoration(state.get_site(layer), weights),
        ]
        cross_cache = self._cross_cache if state.stack == "decoder" else None
        forward = self._run(self._runs, patches, {state.stack: layer}, cross_cache)
        return np.asarray(self._score(self._runs, forward))[0, 1:] - self.corrupted_log_probs

    def apply_lens(self, stack: Stack, max_tokens: int) -> LensOutput:
        """Replaces the output of a stack's last layer by the clean output of each layer.

        Args:
            stack: For the encoder, an answer is decoded. For the decoder, the target is teacher-forced, and the
                likeliest token is read at each position.
            max_tokens: The longest decoded answer.

        Returns:
            One row for each layer of `stack`.
        """
        layer_count = len(self._layers[stack])
        batch = self._build_batch(layer_count, _PADDED_BUCKETS)
        residual = STATES[stack, "residual"]
        slot_layers = np.minimum(batch.indices.ravel(), layer_count - 1).tolist()
        outputs = np.array([self._activations[residual.get_site(layer)][0] for layer in slot_layers])
        cross_cache = self._select_cross_cache(stack, np.zeros_like(batch.indices))
        forward = self._resume_after(batch, stack, layer_count - 1, outputs, cross_cache)
        scores = score_targets(self._model.network, batch, forward)
        log_probs = np.asarray(scores.log_probs).ravel()[:layer_count]
        if stack == "decoder":
            greedy_ids = np.concatenate(np.asarray(scores.greedy_ids))
            return LensOutput(log_probs, greedy_ids[:layer_count, : self._lengths[stack]])
        examples = [self._example] * batch.indices.size
        scheduler = DecodingScheduler(self._model, self._model.network, examples, max_tokens=max_tokens)
        scheduler.add_batch(batch, BatchOutput(forward, scores, []))
        return LensOutput(log_probs, scheduler.finish()[:layer_count])

    def _restore_stack(self, stack: Stack, draw_count: int) -> PatchingEffects:
        """Runs each restoration from the layer after its own, in batches that all have one shape."""
        states = [state for state in STATES.values() if state.stack == stack]
        *boundaries, restoration_count = np.cumsum([self._count_indices(state) for state in states]).tolist()
        length = sum(self._lengths.values()) if stack == "encoder" else self._lengths["decoder"]
        batch, row_chunks = self._split_rows(restoration_count * draw_count, length)
        variant_indices, is_restored = self._index_variants(states)
        variant_streams = self._run_variants(states, draw_count)

        log_probs = np.zeros((len(self._layers[stack]), restoration_count, draw_count), np.float32)
        for rows in row_chunks:
            restorations, draws = np.divmod(rows.ravel(), draw_count)
            cross_cache = self._select_cross_cache(stack, draws.reshape(rows.shape) + 1)
            for layer in self._layers[stack]:
                restored = variant_streams[layer, variant_indices[restorations], draws]
                corrupted = self._activations[STATES[stack, "residual"].get_site(layer)][draws + 1]
                streams = np.where(is_restored[restorations, :, None], restored, corrupted[:, : self._lengths[stack]])
                forward = self._resume_after(batch, stack, layer, streams, cross_cache)
                log_probs[layer, restorations, draws] = np.asarray(self._score(batch, forward)).ravel()
        gains = log_probs - self.corrupted_log_probs[:draw_count]
        return dict(zip(states, np.split(gains.swapaxes(1, 2), boundaries, axis=-1), strict=True))

    def _index_variants(
        self, states: Sequence[State]
    ) -> tuple[Int[np.ndarray, " restorations"], Bool[np.ndarray, "restorations length"]]:
        """Returns each restoration's variant in `_run_variants`, and the tokens that it takes from that variant."""
        length = self._lengths[states[0].stack]
        variant_indices: list[int] = []
        token_masks = []
        for state in states:
            first_variant = max(variant_indices, default=-1) + 1
            count = self._count_indices(state)
            variant_indices += [first_variant + (index if state.is_per_head else 0) for index in range(count)]
            token_masks.append(np.ones((count, length), bool) if state.is_per_head else np.eye(length, dtype=bool))
        return np.array(variant_indices), np.concatenate(token_masks)

    def _run_variants(
        self, states: Sequence[State], draw_count: int
    ) -> Float[np.ndarray, "layers variants draws length d_model"]:
        """Returns the stream after each layer, for each variant: a state, or a head, restored there at all tokens.

        The rest of a layer processes each token separately, so one variant serves the restorations of all tokens.
        """
        stack = states[0].stack
        length = self._lengths[stack]
        network = self._model.network
        variant_counts = [self._model.config.num_heads if state.is_per_head else 1 for state in states]
        *boundaries, variant_count = np.cumsum(variant_counts).tolist()
        batch, row_chunks = self._split_rows(variant_count * draw_count, length)
        shape = (len(self._layers[stack]), variant_count, draw_count, length, network.config.d_model)
        streams = np.zeros(shape, np.float32)
        group_count, slot_count = batch.indices.shape
        placeholder = shard_batch(np.zeros((group_count, slot_count * length, shape[-1]), np.float32), self._model.mesh)
        for rows in row_chunks:
            variants, draws = np.divmod(rows, draw_count)
            cross_cache = self._select_cross_cache(stack, draws + 1)
            one_hots = np.repeat(np.eye(variant_count, dtype=np.float32)[variants][:, :, None], length, axis=2)
            weights = np.split(one_hots, boundaries, axis=-1)
            for layer in self._layers[stack]:
                entry_site = Site(stack, layer, "residual")
                patches = [(entry_site, _build_overwrite(self._activations[entry_site][:, :length], draws + 1))]
                for state, state_weights in zip(states, weights, strict=True):
                    token_weights = state_weights if state.is_per_head else state_weights[..., 0]
                    patches.append(self._build_restoration(state.get_site(layer), token_weights))
                schedule = HookSchedule(network.config, patches)
                block = network.blocks[stack][layer]
                x, _ = network.run_block(block, layer, placeholder, batch.get_layout(stack), schedule, cross_cache)
                streams[layer, variants, draws] = gather_to_host(x, self._model.mesh).reshape(*rows.shape, length, -1)
        return streams

    def _split_rows(self, row_count: int, length: int) -> tuple[Batch, Int[np.ndarray, "batches groups examples"]]:
        """Returns an unpadded batch that fits the device, and the rows of each use of it. Spare slots repeat rows."""
        max_slots = max(self._model.memory_planner.choose_batch_tokens(length) // length, 1)
        batch_count = math.ceil(row_count / (max_slots * self._model.batcher.group_count))
        batch = self._build_batch(math.ceil(row_count / batch_count), _EXACT_BUCKETS)
        return batch, np.resize(np.arange(row_count), (batch_count, *batch.indices.shape))

    def _resume_after(
        self,
        batch: Batch,
        stack: Stack,
        layer: int,
        streams: Float[np.ndarray, "rows length d_model"],
        cross_cache: CrossAttentionCache | None,
    ) -> ForwardOutput:
        """Runs the rest of the network on `streams`, one for each slot of `batch`, as the output of `layer`."""
        patch = Site(f"{stack}_embedding", 0, "output"), _build_overwrite(streams, batch.indices)
        return self._run(batch, [patch], {stack: layer + 1}, cross_cache)

    def _run(
        self,
        batch: Batch,
        patches: Interventions,
        first_layers: Mapping[str, int] = {},
        cross_cache: CrossAttentionCache | None = None,
    ) -> ForwardOutput:
        network = self._model.network
        return run_forward(network, batch, HookSchedule(network.config, patches, first_layers), cross_cache)

    def _score(self, batch: Batch, forward: ForwardOutput) -> Float[Array, "groups examples"]:
        return sum_log_probs(self._model.network, batch, forward.states, range(self._lengths["decoder"]))

    def _build_batch(self, count: int, buckets: Buckets) -> Batch:
        """Returns `count` copies of the example, and further copies until every group has equally many."""
        batcher = self._model.batcher
        indices = np.arange(count + -count % batcher.group_count).reshape(1, batcher.group_count, -1)
        return next(batcher.build_batches([self._example] * indices.size, indices, buckets))

    def _count_indices(self, state: State) -> int:
        return self._model.config.num_heads if state.is_per_head else self._lengths[state.stack]

    def _to_token_weights(self, state: State, weights: np.ndarray) -> np.ndarray:
        """Converts `[..., indices]` to the `[..., length, *heads]` of `Patch.weights`."""
        return np.repeat(weights[..., None, :], self._lengths[state.stack], axis=-2) if state.is_per_head else weights

    def _broadcast_to_runs(self, state: State, index_weights: Float[np.ndarray, " indices"]) -> np.ndarray:
        """Returns `Patch.weights` for the padded batch of all runs."""
        weights = self._to_token_weights(state, index_weights)
        padded_length = self._activations[state.get_site(0)].shape[1]
        padded = np.zeros((*self._runs.indices.shape, padded_length, *weights.shape[1:]), np.float32)
        padded[:, :, : len(weights)] = weights
        return padded

    def _build_restoration(self, site: Site, weights: Array | np.ndarray) -> tuple[Site, Patch]:
        clean = self._activations[site][:1, : weights.shape[2]]
        return site, Patch(clean, np.zeros(weights.shape[:2], np.int32), weights)

    def _select_cross_cache(self, stack: Stack, run_indices: np.ndarray) -> CrossAttentionCache | None:
        """Returns the encoder outputs of the runs `run_indices`, or None if the patched `stack` is the encoder."""
        if stack == "encoder":
            return None
        return take_rows(self._cross_cache, shard_batch(run_indices.astype(np.int32), self._model.mesh))


def _build_overwrite(recorded: np.ndarray, run_indices: Int[np.ndarray, "groups examples"]) -> Patch:
    return Patch(recorded, run_indices, np.ones((*run_indices.shape, recorded.shape[1]), np.float32))


def compute_embedding_std(model: Model) -> float:
    """Returns the standard deviation of the entries of the embedding table of `model`."""
    return float(gather_to_host(_compute_std(model.weights["embedding"]), model.mesh))


_compute_std = jax.jit(lambda table: table.astype(np.float32).std())
