"""The positions of each example's tokens in a batch.

Matrix products see packed tokens, `[groups, tokens, ...]`, so padding costs them nothing. Attention and measurements
of an example see padded ones, `[groups, examples, length, ...]`. A group is one shard of the mesh's `data` axis, and
an example never leaves its group.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int, Shaped, UInt32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """Converts between packed and padded tokens. Without the two indices, packing only flattens.

    Attributes:
        token_mask: False at padding.
        start_positions: The position of each example's first token, which is above 0 while decoding.
        seeds: The key of each example's random draws, from `derive_example_seeds`.
        packed_index: The packed index of each padded token; out of range at padding.
        padded_index: The inverse of `packed_index`.
        mesh: The devices.
        product_sizes: Token counts below the packed size, in order. A projection skips the padding after the first of
            them that holds all tokens.
    """

    token_mask: Bool[Array, "groups examples length"]
    start_positions: Int[Array, "groups examples"]
    seeds: UInt32[Array, "groups examples 2"]
    packed_index: Int[Array, "groups examples*length"] | None = None
    padded_index: Int[Array, "groups tokens"] | None = None
    mesh: Mesh = dataclasses.field(metadata={"static": True})
    product_sizes: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def positions(self) -> Int[Array, "groups examples length"]:
        """Each token's position in its sequence."""
        return self.start_positions[..., None] + jnp.arange(self.token_mask.shape[-1])

    def spread(self, packed: Shaped[Array, "groups tokens *rest"]) -> Shaped[Array, "groups examples length *rest"]:
        """Returns `packed` as `[groups, examples, length, ...]`. Values at padding are arbitrary."""
        if self.packed_index is not None:
            packed = _permute(packed, self.packed_index, self.padded_index)
        return packed.reshape(*self.token_mask.shape, *packed.shape[2:])

    def unpack_masked(
        self, packed: Shaped[Array, "groups tokens *rest"]
    ) -> Shaped[Array, "groups examples length *rest"]:
        """Returns `spread(packed)` with zeros at padding."""
        padded = self.spread(packed)
        return jnp.where(jnp.expand_dims(self.token_mask, range(3, padded.ndim)), padded, 0)

    def pack(self, padded: Shaped[Array, "groups examples length *rest"]) -> Shaped[Array, "groups tokens *rest"]:
        """Returns `padded` as `[groups, tokens, ...]`."""
        groups, examples, length = self.token_mask.shape
        flat = padded.reshape(groups, examples * length, *padded.shape[3:])
        return flat if self.padded_index is None else _permute(flat, self.padded_index, self.packed_index)

    def broadcast_to_tokens(
        self, values: Shaped[Array, "groups examples *rest"]
    ) -> Shaped[Array, "groups tokens *rest"]:
        """Returns, for each packed token, its example's entry of `values`."""
        groups, examples, length = self.token_mask.shape
        padded_index = self.padded_index
        if padded_index is None:
            padded_index = jnp.broadcast_to(jnp.arange(examples * length), (groups, examples * length))
        return take_in_groups(values, padded_index // length)

    def shard(self, value: Array, *, model_axis: int | None = None) -> Array:
        """Annotates `value` as split by group, and along `model_axis` over the mesh's `model` axis."""
        return jax.lax.with_sharding_constraint(value, get_batch_sharding(self.mesh, model_axis=model_axis))

    def replicate(self, value: Array) -> Array:
        """Annotates `value` as replicated on every device, so that every host can read it."""
        return jax.lax.with_sharding_constraint(value, get_replicated_sharding(self.mesh))


def derive_example_seeds(token_ids: Int[np.ndarray | Array, "*batch length"]) -> UInt32[Any, "*batch 2"]:
    """Returns a hash of each row of `token_ids`, NumPy's or JAX's, that trailing zeros do not change."""
    multipliers = np.random.PCG64(0).random_raw((token_ids.shape[-1], 2)).astype(np.uint32) | 1
    return (token_ids.astype(np.uint32)[..., None] * multipliers).sum(axis=-2, dtype=np.uint32)


def is_cpu_mesh(mesh: Mesh) -> bool:
    """Returns whether the devices of `mesh` are CPUs."""
    return mesh.devices.flat[0].platform == "cpu"


def get_batch_sharding(mesh: Mesh, *, model_axis: int | None = None) -> NamedSharding:
    """Returns the sharding that splits axis 0 over the `data` axis of `mesh`, and `model_axis` over `model`."""
    later_axes = [] if model_axis is None else [*[None] * (model_axis - 1), "model"]
    return NamedSharding(mesh, PartitionSpec("data", *later_axes))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that puts a full copy on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


@jax.jit(inline=True)  # for blocks that run without `jax.jit`
def take_in_groups(values: Shaped[Array, "groups n *rest"], index: Int[Array, "groups m"]) -> Array:
    """Returns `values[g, index[g]]` for each group, with zeros where `index` is out of range."""
    return jax.vmap(lambda group, rows: group.at[rows].get(mode="fill", fill_value=0))(values, index)


@jax.jit
def take_rows(tree: Any, rows: Int[Array, "groups rows"]) -> Any:
    """Returns `tree` with `take_in_groups(leaf, rows)` in place of each leaf."""
    return jax.tree.map(lambda values: take_in_groups(values, rows), tree)


@jax.custom_vjp
def _permute(values: Array, index: Array, inverse: Array) -> Array:
    return take_in_groups(values, index)


# No row is taken twice, so the gradient is another gather. JAX would derive a scatter-add, which is much slower.
_permute.defvjp(
    lambda values, index, inverse: (take_in_groups(values, index), inverse),
    lambda inverse, gradient: (take_in_groups(gradient, inverse), None, None),
)
