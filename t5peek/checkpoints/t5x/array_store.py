"""Lists the arrays of one T5X or Orbax step: an index of the tree, and zarr arrays in directories or an OCDBT store."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from t5peek.checkpoints.files import find_first_file, read_json, wrap_read_errors
from t5peek.checkpoints.t5x import zarr_arrays
from t5peek.checkpoints.tensors import LazyTensor, parse_float_dtype
from t5peek.common.storage import is_bucket_path

# A msgpack index may contain small arrays inline, so it takes precedence over Orbax's list of names.
_INDEX_FILES = ("checkpoint", "state/checkpoint", "state/_METADATA")


def is_step_finished(step_directory: epath.Path) -> bool:
    """Returns whether the checkpoint in `step_directory` was written completely.

    T5X writes its index last. Orbax renames a finished local directory, and writes a marker file in a bucket.
    """
    index_path = find_first_file(step_directory, _INDEX_FILES)
    if index_path is None:
        return False
    needs_marker = index_path.parent != step_directory and is_bucket_path(step_directory)
    return not needs_marker or (step_directory / "commit_success.txt").exists()


def list_tensors(step_directory: epath.Path) -> tuple[list[LazyTensor], list[epath.Path]]:
    """Opens the model's arrays, without the optimizer's.

    Args:
        step_directory: A finished checkpoint.

    Returns:
        The tensors, named by their path in the tree, and the files whose content changes when the tensors do.
    """
    index_path = find_first_file(step_directory, _INDEX_FILES)
    assert index_path is not None
    with wrap_read_errors(index_path):
        leaves = _read_index(index_path)
    directory = index_path.parent
    manifest_path = directory / zarr_arrays.OCDBT_MANIFEST
    is_ocdbt = manifest_path.exists()
    if is_ocdbt:
        with wrap_read_errors(directory):
            open_array = functools.partial(zarr_arrays.open_ocdbt_array, zarr_arrays.fetch_ocdbt_store(directory))
    else:
        open_array = functools.partial(zarr_arrays.open_directory_array, directory)

    def open_tensor(name: str, leaf: str | np.ndarray) -> LazyTensor:
        with wrap_read_errors(f"{name} in {step_directory}"):
            return _wrap_array(name, open_array(leaf) if isinstance(leaf, str) else leaf)

    with ThreadPoolExecutor(16) as pool:
        tensors = list(pool.map(open_tensor, leaves, leaves.values()))
    if is_ocdbt:  # the manifest lists the data files, whose names are never reused
        return tensors, [manifest_path]

    fingerprint_files = [index_path]
    if step_counter_path := find_first_file(directory, ["state.step/0"]):
        fingerprint_files.append(step_counter_path)
    for tensor, leaf in zip(tensors, leaves.values(), strict=True):
        if isinstance(leaf, str):  # the array's first chunk, which ends in its gzip checksum
            fingerprint_files.append(directory / leaf / ".".join("0" for _ in tensor.shape))
    return tensors, fingerprint_files


def _read_index(index_path: epath.Path) -> dict[str, str | np.ndarray]:
    """Returns each parameter's inline values, or the key of its zarr array."""
    if index_path.name == "_METADATA":
        entries = read_json(index_path)["tree_metadata"].values()
        tree_paths = [[part["key"] for part in entry["key_metadata"]] for entry in entries]
        return {"/".join(keys[1:]): ".".join(keys) for keys in tree_paths if keys[0] == "target"}

    from flax import serialization, traverse_util

    tree = serialization.msgpack_restore(index_path.read_bytes())
    target = tree.get("optimizer", tree)["target"]
    leaves = traverse_util.flatten_dict(target, is_leaf=lambda _, node: "driver" in node, sep="/")
    for name, leaf in leaves.items():
        if isinstance(leaf, dict):  # a TensorStore spec, whose driver and bucket refer to the original location
            leaf = leaf.get("path") or leaf["kvstore"]["path"]
        if isinstance(leaf, str):  # Orbax writes PLACEHOLDER://key
            leaves[name] = leaf.rstrip("/").rpartition("/")[2]
    return leaves


def _wrap_array(name: str, array: Any) -> LazyTensor:
    """`array` is from NumPy or `zarr_arrays`. Version 2 of T5X's format stores bfloat16 as uint16."""
    dtype = parse_float_dtype(array.dtype.name.replace("uint16", "bfloat16"), name)
    return LazyTensor(name, tuple(array.shape), lambda region: np.asarray(array[region]).view(dtype))
