"""The state of a pool of rows that are decoded together, each at its own position."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from t5peek.nn.layers import Attention, KVCache
from t5peek.nn.layout import Layout, get_batch_sharding, take_in_groups
from t5peek.nn.network import CrossAttentionCache


class DecodingState(NamedTuple):
    """A pytree whose structure and shapes a decoding step leaves unchanged.

    Attributes:
        tokens: Each row's last token.
        layout: One token for each row, at its position. `token_mask` is false for an empty row.
        cross_cache: The keys and values of each row's input.
        caches: Each layer's keys and values of the row's earlier tokens.
    """

    tokens: Int[Array, "groups rows"]
    layout: Layout
    cross_cache: CrossAttentionCache
    caches: list[KVCache | None]


def allocate_caches(
    attentions: Sequence[Attention | None], row_count: int, length: int, mesh: Mesh
) -> list[KVCache | None]:
    """Returns a zero cache for each of `attentions`, with `row_count` rows a group of `length` tokens, on `mesh`."""

    def allocate_array(attention: Attention) -> Array:
        heads, d_kv, _ = attention.k.shape
        shape = (mesh.shape["data"], row_count, heads, length, d_kv)
        return jnp.zeros(shape, attention.k.dtype, device=get_batch_sharding(mesh, model_axis=2))

    return [
        None if attention is None else KVCache(allocate_array(attention), allocate_array(attention))
        for attention in attentions
    ]


@functools.partial(jax.jit, donate_argnums=0)
def write_cache_rows(pool: KVCache, source: KVCache, rows: Int[Array, "groups examples"]) -> KVCache:
    """Returns `pool`, which is donated, with each example of `source` in its entry of `rows`, if that is in range."""

    def write_group(old: Array, new: Array, destinations: Array) -> Array:
        length = min(old.shape[2], new.shape[2])
        return old.at[destinations, :, :length].set(new[:, :, :length], mode="drop")

    return jax.tree.map(lambda old, new: jax.vmap(write_group)(old, new, rows), pool, source)


@functools.partial(jax.jit, static_argnames=("length", "mesh"))
def resize_cache(pool: KVCache, rows: Int[Array, "groups rows"], *, length: int, mesh: Mesh) -> KVCache:
    """Returns the `rows` of `pool` on `mesh`, padded to `length` tokens. A row that is out of range is zeros."""

    def resize_array(old: Array) -> Array:
        padded = jnp.pad(take_in_groups(old, rows), [(0, 0), (0, 0), (0, 0), (0, length - old.shape[3]), (0, 0)])
        return jax.lax.with_sharding_constraint(padded, get_batch_sharding(mesh, model_axis=2))

    return jax.tree.map(resize_array, pool)
