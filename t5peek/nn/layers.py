"""T5's attention and feed-forward sublayers. Widths come from the weights, so they may differ between layers."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from t5peek.nn.config import T5Config
from t5peek.nn.hooks import HookRunner, Projection
from t5peek.nn.layout import Layout
from t5peek.nn.products import einsum_float32, map_projections, multiply_batches
from t5peek.nn.projection import project_filled_tokens
from t5peek.nn.sublayers import Sublayer
from t5peek.nn.units import UnitIndexMap

ResidualStream = Float[Array, "groups tokens d_model"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_10": lambda x: jnp.clip(jax.nn.gelu(x, approximate=False), -10, 10),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "hardswish": jax.nn.hard_swish,
    "laplace": lambda x: jax.scipy.special.ndtr((x - 0.707107) / 0.282095),
    "leaky_relu": jax.nn.leaky_relu,
    "linear": lambda x: x,
    "mish": jax.nn.mish,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "relu6": jax.nn.relu6,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda x: jnp.sqrt(jax.nn.softplus(x)),
    "tanh": jnp.tanh,
}


class KVCache(NamedTuple):
    """The keys and values of one attention sublayer."""

    keys: Float[Array, "groups examples heads length d_kv"]
    values: Float[Array, "groups examples heads length d_kv"]


def apply_rms_norm(x: ResidualStream, scale: Float[Array, " d_model"], config: T5Config) -> ResidualStream:
    """Returns each token of `x` over its root mean square, times `scale`. `config` gives the epsilon."""
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + config.norm_epsilon) * scale


def normalize_stream(
    sublayer: str, x: ResidualStream, weight: Float[Array, " d_model"], config: T5Config, runner: HookRunner
) -> ResidualStream:
    """Returns `apply_rms_norm` of `x` with `weight` and `config`, under the hooks of `runner` in `sublayer`."""
    if not (runner.has_hooks(sublayer, "norm_scale") or runner.has_hooks(sublayer, "normalized")):
        return apply_rms_norm(x, weight, config)
    scale = jnp.sqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + config.norm_epsilon)
    scale = runner.apply_hooks(sublayer, "norm_scale", scale)
    # A hook may leave a scale of zero at padding.
    return runner.apply_hooks(sublayer, "normalized", x / jnp.where(scale == 0, 1, scale)) * weight


@jax.jit(static_argnames=("config", "causal"), inline=True)  # for blocks that run without `jax.jit`
def compute_position_bias(
    table: Float[Array, "heads buckets"], offsets: Int[Array, "*batch queries keys"], config: T5Config, *, causal: bool
) -> Float[Array, "*batch heads queries keys"]:
    """Looks up the relative position bias. Near offsets have a bucket each, and far ones logarithmic buckets.

    Args:
        table: `[heads, buckets]`.
        offsets: `[*batch, queries, keys]`, each key's position minus its query's.
        config: Gives the bucket count and the maximum distance.
        causal: Whether all buckets are for earlier keys, rather than half.

    Returns:
        `[*batch, heads, queries, keys]`.
    """
    max_distance = config.position_max_distance
    all_offsets = np.arange(-max_distance, max_distance + 1)
    bucket_count = config.position_buckets if causal else config.position_buckets // 2
    distance = np.maximum(-all_offsets, 0) if causal else np.abs(all_offsets)
    exact_count = bucket_count // 2
    log_fraction = np.log(np.maximum(distance, exact_count) / exact_count) / math.log(max_distance / exact_count)
    # Some distances fall exactly on a bucket's edge, and must not be rounded down into the previous bucket.
    log_bucket = exact_count + (log_fraction * (bucket_count - exact_count) + 1e-9).astype(int)
    bucket = np.where(distance < exact_count, distance, np.minimum(log_bucket, bucket_count - 1))
    if not causal:
        bucket += bucket_count * (all_offsets > 0)
    return jnp.moveaxis(table[:, bucket][:, jnp.clip(offsets, -max_distance, max_distance) + max_distance], 0, -3)


class SublayerModule(nnx.Module):
    """Has a parameter for each entry of `weights`: `norm`, and the matrices of the sublayer's unit kind."""

    norm: nnx.Param

    def __init__(self, config: T5Config, sublayer: Sublayer, weights: Mapping[str, Array], units: UnitIndexMap) -> None:
        self.config = config
        self.name = sublayer.name
        self.units = nnx.data(units)
        for name, weight in weights.items():
            setattr(self, name, nnx.Param(weight))

    def _normalize(self, x: ResidualStream, runner: HookRunner) -> ResidualStream:
        return normalize_stream(self.name, x, self.norm[...], self.config, runner)

    def _project_input(self, matrix: str, x: ResidualStream, runner: HookRunner) -> Array:
        kernel = getattr(self, matrix)[...]
        projected = project_filled_tokens(x, kernel, runner.layout)
        return runner.apply_hooks(self.name, matrix, projected, self.units, Projection(x, kernel, self.units))

    def _project_output(self, site: str, features: Array, kernel: Array, runner: HookRunner) -> ResidualStream:
        features = runner.apply_hooks(self.name, site, runner.layout.shard(features, model_axis=2), self.units)
        if runner.has_hooks(self.name, "result"):
            results = runner.layout.shard(einsum_float32("gthk,dhk->gthd", features, kernel), model_axis=2)
            output = runner.apply_hooks(self.name, "result", results, self.units).sum(axis=2)
        else:
            output = project_filled_tokens(features, kernel, runner.layout)
        output = runner.layout.shard(output)
        return runner.apply_hooks(self.name, "output", output, projection=Projection(features, kernel, self.units))


class Attention(SublayerModule):
    """Multi-head attention: equations 1 to 5 of the paper."""

    k: nnx.Param
    o: nnx.Param

    def project_keys_values(self, x: ResidualStream, runner: HookRunner) -> KVCache:
        """Returns the keys and values of the normalised states `x`, after the hooks of `runner`."""
        return KVCache(self._project_heads("k", x, runner), self._project_heads("v", x, runner))

    def attend_to_self(
        self, x: ResidualStream, bias_table: Array, cache: KVCache | None, runner: HookRunner, *, causal: bool
    ) -> tuple[ResidualStream, KVCache]:
        """Applies self-attention.

        Args:
            x: The stream. With a cache, it has one token for each example.
            bias_table: `[heads, buckets]`.
            cache: The keys and values of earlier tokens. Those of `x` are written at its positions.
            runner: The hooks and the layout of `x`.
            causal: Whether a token sees only itself and earlier tokens.

        Returns:
            The updated stream, and the keys and values that were attended to.
        """
        layout = runner.layout
        x = runner.apply_hooks(self.name, "residual", x)
        normalized = self._normalize(x, runner)
        source = self.project_keys_values(normalized, runner)
        if cache is None:
            query_positions = jnp.arange(layout.token_mask.shape[-1])
        else:
            source = jax.tree.map(lambda old, new: _write_token(old, new, layout), cache, source)
            query_positions = layout.positions
        offsets = jnp.arange(source.keys.shape[-2]) - query_positions[..., None]
        is_visible = (offsets <= 0)[..., None, :, :] if causal else layout.token_mask[:, :, None, None, :]
        bias = compute_position_bias(self.units.select(bias_table), offsets, self.config, causal=causal)
        return x + self._attend(normalized, source, is_visible, bias, runner), source

    def attend_to_encoder(
        self, x: ResidualStream, source: KVCache, source_mask: Bool[Array, "groups examples length"], runner: HookRunner
    ) -> ResidualStream:
        """Returns the stream `x` after cross-attention to the tokens of `source` at which `source_mask` is true."""
        x = runner.apply_hooks(self.name, "residual", x)
        return x + self._attend(self._normalize(x, runner), source, source_mask[:, :, None, None, :], 0.0, runner)

    def _project_heads(
        self, matrix: str, x: ResidualStream, runner: HookRunner
    ) -> Float[Array, "groups examples heads length d_kv"]:
        heads = self._project_input(matrix, x, runner).astype(self.o.dtype)
        return runner.layout.shard(runner.layout.spread(heads).swapaxes(2, 3), model_axis=2)

    def _attend(
        self, x: ResidualStream, source: KVCache, is_visible: Array, bias: Array | float, runner: HookRunner
    ) -> ResidualStream:
        # No division by sqrt(d_kv): T5 folds it into W_q.
        scores = multiply_batches(self._project_heads("q", x, runner), source.keys, inner_axis=-1) + bias
        scores = runner.apply_hooks(self.name, "scores", scores, self.units)
        pattern = jax.nn.softmax(jnp.where(is_visible, scores, -1e30))
        pattern = runner.apply_hooks(self.name, "pattern", pattern, self.units)
        z = runner.layout.pack(multiply_batches(pattern, source.values, inner_axis=-2).swapaxes(2, 3))
        return self._project_output("head", z, self.o[...], runner)


def _write_token(cache: Array, token: Float[Array, "groups examples heads 1 d_kv"], layout: Layout) -> Array:
    def write_example(old: Array, new: Array, position: Array) -> Array:
        return old.at[:, position].set(new[:, 0], mode="drop")

    return layout.shard(jax.vmap(jax.vmap(write_example))(cache, token, layout.start_positions), model_axis=2)


class FeedForward(SublayerModule):
    """The feed-forward sublayer, gated or not."""

    wo: nnx.Param

    def __call__(self, x: ResidualStream, runner: HookRunner) -> ResidualStream:
        """Returns the stream `x` plus the sublayer's output, under the hooks of `runner`."""
        x = runner.apply_hooks(self.name, "residual", x)
        normalized = self._normalize(x, runner)
        matrices = ("wi", "wi_linear") if self.config.gated else ("wi",)
        projections = [self._project_input(matrix, normalized, runner) for matrix in matrices]
        hidden = map_projections(self._activate, projections, runner.layout)
        return x + self._project_output("hidden", hidden, self.wo[...], runner)

    def _activate(self, gate: Array, linear: Array | None = None) -> Array:
        hidden = ACTIVATIONS[self.config.activation](gate)
        return hidden if linear is None else hidden * linear
