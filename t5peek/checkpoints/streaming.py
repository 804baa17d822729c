"""Loads a checkpoint's tensors onto their device shards, with only a few tensors in host memory at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.experimental import multihost_utils

from t5peek.checkpoints.checkpoint import Checkpoint
from t5peek.checkpoints.files import wrap_read_errors
from t5peek.checkpoints.tensors import ALIGNMENT_BYTES, Region, allocate_aligned_buffer
from t5peek.common.multihost import synchronize_errors
from t5peek.common.progress import create_progress_bar

_THREAD_COUNT = 4  # also the maximum number of tensors in host memory
_TILE_COLUMNS = 64  # this many columns of a transposed matrix fit in the CPU cache


def read_parameters(checkpoint: Checkpoint, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Loads weights onto the devices. With several hosts, this is a collective.

    Args:
        checkpoint: The checkpoint to read.
        targets: The shape, dtype and sharding of each weight to load, by canonical name.

    Returns:
        An array for each of `targets`, padded with zeros where the target is larger than the stored tensor.

    Raises:
        UserError: If a file is truncated or damaged.
    """

    def read_tensor(name: str) -> np.ndarray:
        tensor = checkpoint.tensors[name].pad_to(targets[name].shape)
        with wrap_read_errors(f"{tensor.name} in {checkpoint.source}"):
            return tensor.read(tuple(slice(0, size) for size in tensor.shape))

    # Largest first, so that their temporary copies exist while the most memory is free. The stored name breaks ties,
    # so that the layers of one stacked tensor are read consecutively.
    names = sorted(targets, key=lambda name: (-targets[name].size, checkpoint.tensors[name].name))
    arrays = {}
    with ThreadPoolExecutor(_THREAD_COUNT) as pool, create_progress_bar("loading", len(names), "tensor") as bar:
        if jax.process_count() == 1:
            loaded = pool.map(lambda name: _place_shards(read_tensor(name), targets[name]), names)
        else:
            loaded = _load_across_hosts(names, targets, read_tensor, pool)
        for name, array in zip(names, loaded, strict=True):
            arrays[name] = array
            bar.update()
    return {name: arrays[name] for name in targets}


def _load_across_hosts(
    names: Sequence[str],
    targets: Mapping[str, jax.ShapeDtypeStruct],
    read_tensor: Callable[[str], np.ndarray],
    pool: ThreadPoolExecutor,
) -> Iterator[jax.Array]:
    """Each tensor is read by one host, which sends it to the others through the devices.

    A host's own shard of a tensor is usually a few columns of every row, which storage cannot read efficiently, and
    which no stored checksum covers.
    """
    host_count, rank = jax.process_count(), jax.process_index()
    for round_names in itertools.batched(names, host_count * _THREAD_COUNT):
        own_names = round_names[rank::host_count]
        with synchronize_errors():
            own_values = dict(zip(own_names, pool.map(read_tensor, own_names), strict=True))
        for name in round_names:
            target = targets[name]
            is_source = name in own_values
            values = own_values.pop(name).astype(target.dtype) if is_source else np.zeros(target.shape, target.dtype)
            yield _place_shards(multihost_utils.broadcast_one_to_all(values, is_source), target)


def _place_shards(values: np.ndarray, target: jax.ShapeDtypeStruct) -> jax.Array:
    def copy_shard(index: Region | None) -> np.ndarray:
        if target.sharding.num_devices == 1 and _is_usable_without_copy(values, target.dtype):
            return values
        return _copy_to_aligned_buffer(values[index], target.dtype)

    return jax.make_array_from_callback(target.shape, target.sharding, copy_shard).block_until_ready()


def _is_usable_without_copy(values: np.ndarray, dtype: np.dtype) -> bool:
    """Returns whether `values` is a row-major, aligned array of `dtype` that is not part of a larger one."""
    is_entire_buffer = isinstance(values.base, np.ndarray) and values.base.nbytes == values.nbytes + ALIGNMENT_BYTES
    is_aligned = values.ctypes.data % ALIGNMENT_BYTES == 0
    return is_entire_buffer and is_aligned and values.flags.c_contiguous and values.dtype == dtype


def _copy_to_aligned_buffer(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns a row-major copy of `values`, converted to `dtype`."""
    result = allocate_aligned_buffer(values.size * dtype.itemsize).view(dtype).reshape(values.shape)
    if values.strides[-1] == values.itemsize:
        result[...] = values
    else:  # without tiling, a transposing copy misses the cache on every element
        axis = int(np.argmax(values.strides))
        tile_size = max(1, _TILE_COLUMNS // math.prod(values.shape[axis + 1 :]))
        for start in range(0, values.shape[axis], tile_size):
            tile = (*[slice(None)] * axis, slice(start, start + tile_size))
            result[tile] = values[tile]
    return result
