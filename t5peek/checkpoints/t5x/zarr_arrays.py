"""Opens zarr arrays, as directories or in an OCDBT store. TensorStore decodes them, but never connects to a bucket."""

import hashlib
import itertools
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from etils import epath

from t5peek.checkpoints.tensors import Region
from t5peek.common.storage import download_directory, get_bucket_filesystem, is_bucket_path

OCDBT_MANIFEST = "manifest.ocdbt"
_METADATA_KEY = ".zarray"
_SPEC = {"driver": "zarr", "fill_missing_data_reads": False}  # by default, a missing chunk reads as zeros


def open_directory_array(directory: epath.Path, key: str) -> Any:
    """Returns the array in the subdirectory `key` of `directory`. It has `shape`, `dtype` and indexing by region."""
    if is_bucket_path(directory):
        return _BucketArray(directory / key)
    return _open_array({"driver": "file", "path": f"{directory / key}/"})


def open_ocdbt_array(local_store: os.PathLike[str], key: str) -> Any:
    """Returns the array `key` of `local_store`, an OCDBT store from `fetch_ocdbt_store`."""
    base = {"driver": "file", "path": f"{os.fspath(local_store)}/"}
    return _open_array({"driver": "ocdbt", "base": base, "path": f"{key}/"})


def fetch_ocdbt_store(directory: epath.Path) -> os.PathLike[str]:
    """Returns a local path to the store in `directory`. A store in a bucket is downloaded to the user's cache once."""
    if not is_bucket_path(directory):
        return directory
    digest = hashlib.sha256((directory / OCDBT_MANIFEST).read_bytes()).hexdigest()
    cached_store = platformdirs.user_cache_path("t5peek") / "checkpoints" / digest
    if not cached_store.exists():
        cached_store.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached_store.parent) as staging_directory:
            download_directory(directory, Path(staging_directory, digest))
            if not cached_store.exists():  # another process may have finished first
                Path(staging_directory, digest).rename(cached_store)
    return cached_store


def _open_array(kvstore: Any) -> Any:
    import tensorstore

    if isinstance(kvstore, dict):
        kvstore = tensorstore.KvStore.Spec(kvstore)
    return tensorstore.open(_SPEC, kvstore=kvstore, read=True).result()


class _BucketArray:
    """Fetches only the chunks that a region intersects, and decodes them in memory."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._metadata = get_bucket_filesystem().cat_file(os.fspath(directory / _METADATA_KEY))
        empty_array = self._decode_chunks({})
        self.shape = empty_array.shape
        self.dtype = empty_array.dtype

    def __getitem__(self, region: Region) -> np.ndarray:
        metadata = json.loads(self._metadata)
        index_ranges = (
            range(part.start // size, math.ceil(part.stop / size))
            for part, size in zip(region, metadata["chunks"], strict=True)
        )
        separator = metadata.get("dimension_separator", ".")
        keys = [separator.join(map(str, index)) for index in itertools.product(*index_ranges)]
        chunks = {key: get_bucket_filesystem().cat_file(os.fspath(self._directory / key)) for key in keys}
        return np.asarray(self._decode_chunks(chunks)[region])

    def _decode_chunks(self, chunks: dict[str, bytes]) -> Any:
        import tensorstore

        kvstore = tensorstore.KvStore.open({"driver": "memory"}).result()
        for key, content in ({_METADATA_KEY: self._metadata} | chunks).items():
            kvstore[key] = content
        return _open_array(kvstore)
