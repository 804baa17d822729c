"""Hooks that edit activations: scaling, shifts, affine maps, noise, dropout and patches."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from t5peek.common.errors import UserError
from t5peek.nn.hooks import Hook, HookContext, Site
from t5peek.nn.layout import Layout
from t5peek.nn.products import einsum_float32


class Scale(Hook):
    """Multiplies each head, neuron or feature by its factor.

    Attributes:
        factors: `[units]`, for the units of the unpruned model, or a scalar.
    """

    factors: Float[ArrayLike, " units"]

    def edit(self, value: Array, context: HookContext) -> Array:
        shape = np.shape(self.factors)
        unit_count = _get_unpruned_shape(value, context)[0]
        if len(shape) == 1 and shape[0] not in (1, unit_count):
            raise UserError(f"Scale has {shape[0]:,} factors, and its {context.name!r} site needs {unit_count:,}.")
        return value * jnp.expand_dims(context.units.select(self.factors), range(1, value.ndim - 2))


class Shift(Hook):
    """Adds an offset. The gradient with respect to a zero offset is the gradient at the site.

    Attributes:
        offset: Broadcast against the activation.
    """

    offset: Float[ArrayLike, "..."]

    def edit(self, value: Array, context: HookContext) -> Array:
        return value + self.offset


class Affine(Hook):
    """Replaces each token's state `x` by `x @ matrix + offset`, as a concept eraser does."""

    matrix: Float[ArrayLike, "d_model d_model"]
    offset: Float[ArrayLike, " d_model"]

    def edit(self, value: Array, context: HookContext) -> Array:
        return einsum_float32("gti,io->gto", value, jnp.asarray(self.matrix)) + self.offset


def derive_site_seed(site: Site, seed: int, step: int = 0) -> UInt32[np.ndarray, " 2"]:
    """Returns the key data of the random draws at `site`, for `seed` and the training step `step`."""
    return np.array([seed, zlib.crc32(f"{site.sublayer}/{site.layer}/{site.name}".encode(), step)], np.uint32)


def _draw_per_example(
    draw: Callable[[Array], Array], seed: UInt32[ArrayLike, " 2"], example_seeds: UInt32[Array, "groups examples 2"]
) -> Array:
    """Returns `[groups, examples, ...]`: `draw` of a key that depends only on `seed` and the example's content."""

    def draw_for_example(example_seed: Array) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
        return draw(jax.random.fold_in(jax.random.fold_in(key, example_seed[0]), example_seed[1]))

    return jax.vmap(jax.vmap(draw_for_example))(example_seeds)


def _get_unpruned_shape(value: Array, context: HookContext) -> tuple[int, ...]:
    """Returns one token's shape in the unpruned model, so that a compact model gets the draws of the masked one."""
    return (context.units.total or value.shape[2], *value.shape[3:])


class Noise(Hook):
    """Adds N(0, sigma). A draw depends only on the seed, the site, the example and the token's position.

    Attributes:
        sigma: The standard deviation.
        seed: `[2]`, from `derive_site_seed`.
    """

    sigma: Float[ArrayLike, ""]
    seed: UInt32[ArrayLike, " 2"]

    @classmethod
    def at(cls, site: Site, *, sigma: float, seed: int = 0) -> tuple[Site, "Noise"]:
        """Creates an intervention that adds noise.

        Args:
            site: The activation to add it to.
            sigma: The standard deviation.
            seed: Selects the draws. Different sites get different draws from one seed.

        Returns:
            A `(Site, Hook)` pair for `interventions`.
        """
        return site, cls(np.float32(sigma), derive_site_seed(site, seed))

    def edit(self, value: Array, context: HookContext) -> Array:
        layout = context.layout

        def draw_for_token(key_data: Array, position: Array) -> Array:
            key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), position)
            return jax.random.normal(key, _get_unpruned_shape(value, context))

        key_data = layout.broadcast_to_tokens(_draw_per_example(jax.random.key_data, self.seed, layout.seeds))
        draws = jax.vmap(jax.vmap(draw_for_token))(key_data, layout.pack(layout.positions))
        return value + self.sigma * context.units.select(draws, axis=2)


@functools.partial(jax.jit, static_argnums=3)
def _draw_keep_mask(
    rate: Array, seed: Array, example_seeds: Array, feature_count: int
) -> Bool[Array, "groups examples features"]:
    return _draw_per_example(lambda key: jax.random.bernoulli(key, 1 - rate, (feature_count,)), seed, example_seeds)


class Dropout(Hook):
    """As in T5X, all positions of an example share one mask. It depends only on the seed and the example.

    Masks are drawn outside the layers, where the generator would dominate the time to compile each new shape.

    Attributes:
        rate: The probability of dropping a feature.
        keep_mask: Has at least as many features as one position has in the unpruned model.
    """

    rate: Float[ArrayLike, ""]
    keep_mask: Bool[Array, "groups examples features"]

    @classmethod
    def draw_mask(cls, layout: Layout, feature_count: int, *, rate: float, seed: UInt32[np.ndarray, " 2"]) -> Self:
        """Returns dropout at `rate` for `feature_count` features of each example of `layout`, drawn from `seed`."""
        return cls(np.float32(rate), _draw_keep_mask(np.float32(rate), seed, layout.seeds, feature_count))

    def edit(self, value: Array, context: HookContext) -> Array:
        def get_factors(*shape: int) -> Array:
            keep_mask = self.keep_mask[..., : math.prod(shape)]
            return keep_mask.reshape(*keep_mask.shape[:2], *shape) / (1 - self.rate)

        shape = _get_unpruned_shape(value, context)
        if context.name == "pattern":  # keys come first in the draw, so that their padding does not shift it
            factors = get_factors(shape[-1], shape[0]).swapaxes(2, 3)
            return value * context.units.select(factors, axis=2)[:, :, :, None]
        return value * context.layout.broadcast_to_tokens(context.units.select(get_factors(*shape), axis=2))


class Patch(Hook):
    """Interpolates between the activation and a recorded one.

    Attributes:
        recorded: The activations of several runs.
        run_indices: The run that each example takes.
        weights: Of the recorded activation, for each token and optionally each head. 1 replaces the activation.
    """

    recorded: Float[ArrayLike, "runs length *features"]
    run_indices: Int[ArrayLike, "groups examples"]
    weights: Float[ArrayLike, "groups examples length *heads"]

    def edit(self, value: Array, context: HookContext) -> Array:
        weights = context.layout.pack(jnp.asarray(self.weights))
        if weights.ndim > 2:
            weights = context.units.select(weights, axis=2)
        weights = jnp.expand_dims(weights, range(weights.ndim, value.ndim))
        return (1 - weights) * value + weights * context.layout.pack(jnp.asarray(self.recorded)[self.run_indices])
