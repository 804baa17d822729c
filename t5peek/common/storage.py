"""Paths on a disk or in a `gs://` bucket. All bucket access goes through gcsfs."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath import backend, gpath

_BUCKET_SCHEME = "gs://"
_MIN_STREAMED_BYTES = 5 * 2**20  # below this gcsfs's put_file makes a multipart upload


def make_path(location: str | os.PathLike[str]) -> epath.Path:
    """Use this for every user-supplied path: a plain `epath.Path` would open a bucket through TensorFlow."""
    return _BucketPath(location) if is_bucket_path(location) else epath.Path(location).expanduser()


def is_bucket_path(location: str | os.PathLike[str]) -> bool:
    """Returns whether `location` is a gs:// path."""
    return os.fspath(location).startswith(_BUCKET_SCHEME)


def get_bucket_filesystem() -> Any:
    """Returns the shared gcsfs instance. Listings are not cached, because other processes write to the same bucket."""
    import fsspec

    return fsspec.filesystem("gcs", use_listings_cache=False)


def read_range(path: epath.Path, start: int, length: int) -> bytes:
    """Returns `length` bytes of a local or bucket file, from the offset `start`."""
    if is_bucket_path(path):  # a file object would add a metadata request and megabytes of read-ahead
        return get_bucket_filesystem().cat_file(os.fspath(path), start, start + length) if length else b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def write_atomically(path: epath.Path, content: bytes, temporary_path: epath.Path | None = None) -> None:
    """Writes `content` so that readers see the previous file or the complete new one."""
    if is_bucket_path(path):  # an object upload is already atomic
        # gcsfs ends a multipart body with a bare LF, so a MIME parser takes a final CR for part of the delimiter.
        # A chunk size that the content reaches selects a resumable upload, which has no delimiter.
        options = {"chunksize": len(content)} if content.endswith(b"\r") else {}
        get_bucket_filesystem().pipe_file(os.fspath(path), content, **options)
        return
    temporary_path = temporary_path or path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def upload_directory(source: Path, destination: epath.Path) -> None:
    """Uploads each file below `source` to the same relative name below `destination`."""

    def upload_file(path: Path) -> None:
        target = destination / path.relative_to(source).as_posix()
        if path.stat().st_size < _MIN_STREAMED_BYTES:
            write_atomically(target, path.read_bytes())
        else:
            get_bucket_filesystem().put_file(os.fspath(path), os.fspath(target))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(upload_file, filter(Path.is_file, source.rglob("*"))))


def download_directory(source: epath.Path, destination: Path) -> None:
    """Downloads each object below `source` to the same relative name below `destination`."""
    filesystem = get_bucket_filesystem()
    prefix = os.fspath(source).removeprefix(_BUCKET_SCHEME) + "/"
    names = [name for name in filesystem.find(prefix) if not name.endswith("/") and ".." not in name.split("/")]
    filesystem.get(names, [os.fspath(destination / name.removeprefix(prefix)) for name in names])


class _BucketBackend(type(backend.fsspec_backend)):  # type: ignore[misc]
    def fs(self, path: str) -> Any:
        return get_bucket_filesystem()

    def listdir(self, path: str) -> list[str]:
        # The Cloud console represents a directory by an empty object named "directory/".
        prefix = path.removeprefix(_BUCKET_SCHEME) + "/"
        names = (name.removeprefix(prefix).rstrip("/") for name in self.fs(path).ls(path) if name.startswith(prefix))
        return sorted({name for name in names if name})

    def makedirs(self, path: str, **_options: Any) -> None:
        """A bucket has no directories to create."""


class _BucketPath(gpath.PosixGPath):
    _backend = _BucketBackend()
