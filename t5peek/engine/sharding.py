"""The `(data, model)` device mesh, and the sharding of weights and batches over it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5peek.nn.config import T5Config
from t5peek.nn.layout import get_batch_sharding, get_replicated_sharding, is_cpu_mesh
from t5peek.nn.parameters import get_parameter_axes, get_parameter_shapes
from t5peek.nn.sublayers import HEADS, NEURONS, list_sublayers
from t5peek.nn.units import NO_PRUNED_UNITS, RetainedUnits, UnitIndexMap

_WIDTH_BUCKET_COUNTS = {HEADS: 6, NEURONS: 8}  # each width of a compact model's sublayers is compiled


def create_mesh(model_parallel: int) -> Mesh:
    """Returns a mesh of all devices whose `model` axis has the size `model_parallel`."""
    shape = (jax.device_count() // model_parallel, model_parallel)
    return Mesh(mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True), ("data", "model"))


def list_model_parallel_sizes(config: T5Config, device_count: int) -> list[int]:
    """Returns the sizes of the `model` axis that divide `device_count` and the heads and neurons of `config`."""
    common_divisor = math.gcd(device_count, config.num_heads, config.d_ff)
    return [size for size in range(1, common_divisor + 1) if common_divisor % size == 0]


def get_sharded_axes(config: T5Config, model_parallel: int) -> set[str]:
    """Returns the names of the weight axes of `config` that are split over `model_parallel` devices."""
    return {"heads", "mlp", "vocab"} if config.vocab_size % model_parallel == 0 else {"heads", "mlp"}


def build_index_maps(config: T5Config, retained_units: RetainedUnits, model_parallel: int) -> dict[str, UnitIndexMap]:
    """Pads the retained units with all-zero ones, to one of a few widths that the mesh divides.

    Args:
        config: The architecture.
        retained_units: Of a compact model.
        model_parallel: The size of the mesh's `model` axis.

    Returns:
        The units that the devices store, by weight prefix, for the sublayers in `retained_units`.
    """
    index_maps = {}
    for sublayer_id in list_sublayers(config):
        indices = retained_units.get(sublayer_id.weight_prefix)
        if indices is None:
            continue
        unit_kind = sublayer_id.sublayer.unit_kind
        total = unit_kind.get_unit_count(config)
        bucket_size = model_parallel * math.ceil(total / (_WIDTH_BUCKET_COUNTS[unit_kind] * model_parallel))
        padded_size = min(bucket_size * max(math.ceil(len(indices) / bucket_size), 1), total)
        padded_indices = np.append(indices, [total] * (padded_size - len(indices))).astype(np.int32)
        index_maps[sublayer_id.weight_prefix] = UnitIndexMap(padded_indices, total)
    return index_maps


def get_stored_units(config: T5Config, retained_units: RetainedUnits, model_parallel: int) -> RetainedUnits:
    """Returns the `indices` of each result of `build_index_maps`, which takes the same arguments."""
    index_maps = build_index_maps(config, retained_units, model_parallel)
    return {prefix: np.asarray(index_map.indices) for prefix, index_map in index_maps.items()}


def build_abstract_weights(
    config: T5Config, mesh: Mesh, dtype: str, retained_units: RetainedUnits = NO_PRUNED_UNITS
) -> dict[str, jax.ShapeDtypeStruct]:
    """Describes the weights as the devices store them.

    Args:
        config: The architecture.
        mesh: The devices.
        dtype: Of the matrices. Norm scales and position tables are always float32.
        retained_units: Of a compact model.

    Returns:
        Each weight's shape, dtype and sharding, by name.
    """
    model_parallel = mesh.shape["model"]
    sharded_axes = get_sharded_axes(config, model_parallel)
    shapes = get_parameter_shapes(config, get_stored_units(config, retained_units, model_parallel))
    return {
        name: jax.ShapeDtypeStruct(
            shapes[name],
            jnp.float32 if name.endswith(("norm", "position_bias")) else jnp.dtype(dtype),
            sharding=NamedSharding(mesh, PartitionSpec(*("model" if axis in sharded_axes else None for axis in axes))),
        )
        for name, axes in get_parameter_axes(config).items()
    }


def shard_batch(tree: Any, mesh: Mesh) -> Any:
    """Returns `tree` on `mesh`, split along its first axis, the groups. Every host passes the full arrays."""
    return place_on_devices(tree, get_batch_sharding(mesh))


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Returns `tree` with a full copy on every device of `mesh`."""
    return place_on_devices(tree, get_replicated_sharding(mesh))


def place_on_devices(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Returns `tree` with `sharding`. Unlike `jax.device_put`, this does not make the hosts compare their copies."""

    def place_array(value: Any) -> jax.Array:
        array = np.asarray(value)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.tree.map(place_array, tree)


def gather_to_host(tree: Any, mesh: Mesh) -> Any:
    """Returns `tree`, which is on `mesh`, as full NumPy arrays on every host."""
    return jax.device_get(jax.device_put(tree, get_replicated_sharding(mesh)))


def block_on_cpu_mesh(tree: Any, mesh: Mesh) -> Any:
    """Returns `tree`, after waiting for it if `mesh` has several CPU devices.

    CPU devices share threads, and can deadlock when many independent programs run collectives at once.
    """
    return jax.block_until_ready(tree) if mesh.size > 1 and is_cpu_mesh(mesh) else tree
