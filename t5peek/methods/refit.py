"""Refits a masked model's output projections, so that its residual stream follows the unpruned model's.

Sublayers are fitted in the order of the forward pass, each on all examples, so a fit also corrects earlier errors.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from t5peek.common.errors import UserError
from t5peek.common.progress import create_progress_bar
from t5peek.engine.activations import capture_activations
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model
from t5peek.engine.process import release_freed_memory
from t5peek.engine.sharding import gather_to_host, place_on_devices, replicate
from t5peek.methods.gram import GramAccumulator, solve_ridge
from t5peek.nn.config import STACKS
from t5peek.nn.hooks import SITE_GROUPS, HookSchedule, Site
from t5peek.nn.layers import ResidualStream
from t5peek.nn.layout import Layout
from t5peek.nn.masks import Mask
from t5peek.nn.network import CrossAttentionCache
from t5peek.nn.products import project_tokens
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, CROSS_ATTENTION, HEADS, SublayerId, list_sublayers
from t5peek.nn.units import get_unit_indices

MAX_REFIT_FEATURES = 16_384  # in one fit, whose Gram matrix then takes 2 GB in float64

RefitColumns = dict[str, np.ndarray]  # by weight name: the new columns of the active units, `[d_model, features]`


def check_refittable(model: Model) -> None:
    """Raises `UserError` if `model` has a standing intervention between an output projection and the next sublayer."""
    for site, _ in model.standing_interventions:
        if SITE_GROUPS[site.sublayer].is_in_block and site.name in ("residual", "result", "output", "after"):
            raise UserError(
                f"A refit needs each sublayer's output to reach the residual stream unchanged, and there is an "
                f"intervention at {site}. Leave out that intervention, or the suffix _refit."
            )


def refit_output_matrices(
    model: Model, examples: Sequence[TokenizedExample], mask: Mask, *, ridge: float, refit_feed_forward: bool
) -> RefitColumns:
    """Fits each output projection after the first masked unit by ridge regression.

    Args:
        model: The unpruned model.
        examples: Teacher-forced on their targets.
        mask: Of zeros and ones.
        ridge: As in `solve_ridge`.
        refit_feed_forward: Whether to refit also the feed-forward sublayers that have no masked neuron.

    Returns:
        The columns for `apply_refit`.
    """
    release_freed_memory()
    network = model.network
    no_hooks = HookSchedule(model.config)
    batches = list(model.iterate_batches(examples))
    fitter = _SublayerFitter(model, mask, ridge, refit_feed_forward)
    original, masked = _Streams([], []), _Streams([], [])
    with create_progress_bar("refitting", len(list_sublayers(model.config)), "sublayer") as progress:
        for stack in STACKS:
            inputs = [batch.inputs if stack == "encoder" else batch.decoder_inputs for batch in batches]
            embedded = [(network.embed(stack, packed, no_hooks), packed.layout) for packed in inputs if packed]
            for streams in (original, masked):
                streams.encoder_outputs = [
                    (network.apply_final_norm("encoder", x, layout, no_hooks), layout) for x, layout in streams.states
                ]
                streams.states = embedded
            del embedded
            for layer in range(model.config.get_layer_count(stack)):
                for sublayer in BLOCK_SUBLAYERS[stack]:
                    fitter.fit_sublayer(SublayerId(sublayer, layer), original, masked)
                    progress.update()
    return fitter.columns


def apply_refit(model: Model, mask: Mask | None, columns: Mapping[str, np.ndarray]) -> Model:
    """Returns `model` with the refitted `columns`, and with zeros in the columns of the units that `mask` removes."""
    weights = {}
    for sublayer_id in list_sublayers(model.config):
        name = sublayer_id.output_matrix
        if name in columns:
            is_active = find_active_features(model, mask, sublayer_id)
            weights[name] = _build_kernel(model.weights[name], is_active, columns[name])
    return model.replace_params(weights)


def find_active_features(model: Model, mask: Mask | None, sublayer_id: SublayerId) -> Bool[np.ndarray, " features"]:
    """Returns which of the features that `model` stores in `sublayer_id`, padding included, remain under `mask`."""
    indices = get_unit_indices(model.config, model.retained_units, sublayer_id)
    is_active = np.zeros(model.weights[sublayer_id.output_matrix].shape[1], bool)
    is_active[: len(indices)] = _find_unmasked_units(model, mask, sublayer_id)[indices]
    return np.repeat(is_active, sublayer_id.sublayer.unit_kind.get_unit_width(model.config))


def _find_unmasked_units(model: Model, mask: Mask | None, sublayer_id: SublayerId) -> Bool[np.ndarray, " units"]:
    sublayer, layer = sublayer_id
    if mask is None or sublayer.name not in mask.factors:
        return np.ones(sublayer.unit_kind.get_unit_count(model.config), bool)
    return np.asarray(mask.factors[sublayer.name])[layer] != 0


def _build_kernel(old_kernel: Array, is_active: np.ndarray, columns: np.ndarray) -> Array:
    matrix = np.zeros((len(old_kernel), len(is_active)), old_kernel.dtype)
    matrix[:, is_active] = columns
    return place_on_devices(matrix.reshape(old_kernel.shape), old_kernel.sharding)


@dataclasses.dataclass
class _Streams:
    """One model's residual stream and encoder output in every batch, each with its layout."""

    states: list[tuple[ResidualStream, Layout]]
    encoder_outputs: list[tuple[ResidualStream, Layout]]


@dataclasses.dataclass
class _SublayerFitter:
    model: Model
    mask: Mask
    ridge: float
    refit_feed_forward: bool
    columns: RefitColumns = dataclasses.field(default_factory=dict)
    has_diverged: bool = False  # whether a unit was masked in this or an earlier sublayer

    def fit_sublayer(self, sublayer_id: SublayerId, original: _Streams, masked: _Streams) -> None:
        """Advances both streams through the sublayer, after fitting it to bring `masked` close to `original`."""
        is_active = find_active_features(self.model, self.mask, sublayer_id)
        has_masked_units = not _find_unmasked_units(self.model, self.mask, sublayer_id).all()
        self.has_diverged |= has_masked_units
        original.states = [state for state, _ in self._run_sublayer(sublayer_id, original)]
        if not self.has_diverged:
            masked.states = original.states
        elif not is_active.any():
            return
        elif has_masked_units or self.refit_feed_forward or sublayer_id.sublayer.unit_kind is HEADS:
            features = [values for _, values in self._run_sublayer(sublayer_id, masked)]
            kernel = self._fit_kernel(sublayer_id.output_matrix, is_active, features, original, masked)
            masked.states = [
                (_add_projection(x, values, kernel, layout), layout)
                for (x, layout), values in zip(masked.states, features, strict=True)
            ]
        else:
            masked.states = [state for state, _ in self._run_sublayer(sublayer_id, masked)]

    def _run_sublayer(self, sublayer_id: SublayerId, streams: _Streams) -> Iterator[tuple[tuple, Array]]:
        """Yields each batch's state after the unmasked sublayer, and the outputs of its units."""
        network, (sublayer, layer) = self.model.network, sublayer_id
        block = network.blocks[sublayer.stack][layer].select_sublayers([sublayer])
        site = Site.in_sublayer(sublayer_id, sublayer.unit_kind.site)
        for index, (x, layout) in enumerate(streams.states):
            cross_cache = None
            if sublayer is CROSS_ATTENTION:
                encoded, encoder_layout = streams.encoder_outputs[index]
                cache = network.project_encoder_states(layer, encoded, encoder_layout, HookSchedule(network.config))
                cross_cache = CrossAttentionCache({layer: cache}, encoder_layout.token_mask)
            run = functools.partial(network.run_block, block, layer, x, layout, cross_cache=cross_cache)
            (x, _), activations = capture_activations(run, network.config, [site], packed=True)
            yield (x, layout), activations[site]

    def _fit_kernel(
        self, name: str, is_active: np.ndarray, features: list[Array], original: _Streams, masked: _Streams
    ) -> Array:
        mesh = self.model.mesh
        old_kernel = self.model.weights[name]
        active_count, total = int(is_active.sum()), len(is_active)
        bucket_size = math.ceil(total / 3)  # each size is compiled
        padded_size = min(math.ceil(active_count / bucket_size) * bucket_size, total)
        padded_indices = np.append(np.flatnonzero(is_active), [total] * (padded_size - active_count))
        indices = replicate(padded_indices.astype(np.int32), mesh)
        accumulator = GramAccumulator(mesh)
        for values, (x, layout), (target, _) in zip(features, masked.states, original.states, strict=True):
            accumulator.add_rows(*_build_weighted_rows(values, indices, x, target, layout))
        gram, moments = accumulator.get_sums()
        prior = gather_to_host(old_kernel, mesh).reshape(len(old_kernel), -1)[:, is_active].T
        solution = solve_ridge(gram[:active_count, :active_count], moments[:active_count], prior, self.ridge)
        self.columns[name] = solution.T.astype(np.float32)
        return _build_kernel(old_kernel, is_active, self.columns[name])


@jax.jit
def _build_weighted_rows(
    features: Array, indices: Array, x: ResidualStream, target: ResidualStream, layout: Layout
) -> tuple[Array, Array]:
    """Weights each token by the inverse norm of its target, because otherwise a few large ones decide the fit."""
    norms = jnp.linalg.norm(target, axis=-1, keepdims=True)
    weights = jnp.where(layout.pack(layout.token_mask)[..., None] & (norms > 0), 1 / norms, 0)
    active = jnp.take(features.reshape(*x.shape[:2], -1), indices, axis=-1, mode="fill", fill_value=0)
    return (weights * active).reshape(-1, len(indices)), (weights * (target - x)).reshape(-1, x.shape[-1])


@jax.jit
def _add_projection(x: ResidualStream, features: Array, kernel: Array, layout: Layout) -> ResidualStream:
    return x + layout.shard(project_tokens(features, kernel, layout))
