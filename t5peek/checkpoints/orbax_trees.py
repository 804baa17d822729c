"""Writes and reads pytrees of arrays with Orbax. Every host must make the same calls.

Orbax rewrites some files several times and has bucket clients of its own, so it is given only local directories.
"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from t5peek.checkpoints.files import wrap_read_errors
from t5peek.common.storage import download_directory, is_bucket_path, upload_directory


def write_tree(path: epath.Path, tree: Any) -> None:
    """Writes a pytree of arrays.

    Args:
        path: The directory to create or replace. For a bucket, host 0 gathers the arrays, writes them to a temporary
            directory and uploads it.
        tree: The arrays, which may be sharded across hosts.
    """
    import orbax.checkpoint as orbax  # the import takes seconds

    if not is_bucket_path(path):
        with orbax.StandardCheckpointer() as checkpointer:
            checkpointer.save(path.resolve(), tree, force=True)
        return
    host_tree = jax.tree.map(_gather_on_primary_host, tree)
    if jax.process_index() == 0:
        with tempfile.TemporaryDirectory() as staging_directory, _create_single_host_checkpointer() as checkpointer:
            checkpointer.save(Path(staging_directory, path.name), host_tree)
            path.rmtree(missing_ok=True)
            upload_directory(Path(staging_directory, path.name), path)


def read_tree(path: epath.Path, like: Any) -> Any:
    """Reads a pytree that `write_tree` wrote.

    Args:
        path: The tree's directory.
        like: A pytree of arrays with the expected structure.

    Returns:
        The stored values, with the shapes, dtypes and shardings of `like`.

    Raises:
        UserError: If the files are damaged or do not match `like`.
    """
    import orbax.checkpoint as orbax

    with wrap_read_errors(path):
        if not is_bucket_path(path):
            with orbax.StandardCheckpointer() as checkpointer:
                return checkpointer.restore(path.resolve(), like)
        with tempfile.TemporaryDirectory() as staging_directory, _create_single_host_checkpointer() as checkpointer:
            download_directory(path, Path(staging_directory))
            restore_args = jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), like)
            host_tree = checkpointer.restore(Path(staging_directory), item=restore_args, restore_args=restore_args)
    return jax.tree.map(_shard_like, host_tree, like)


def _create_single_host_checkpointer() -> Any:
    """Writes one zarr directory per array, because those can be streamed from a bucket and an OCDBT store cannot."""
    import orbax.checkpoint as orbax

    process_index = jax.process_index()
    options = orbax.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=options)
    return orbax.Checkpointer(handler, multiprocessing_options=options)


def _gather_on_primary_host(array: Any) -> np.ndarray | None:
    replicated = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec())).block_until_ready()
    return np.asarray(replicated) if jax.process_index() == 0 else None


def _shard_like(values: np.ndarray, like: jax.Array) -> jax.Array:
    return jax.make_array_from_callback(like.shape, like.sharding, np.asarray(values, like.dtype).__getitem__)
