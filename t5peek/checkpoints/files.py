"""File names, read errors and fingerprints, shared by all checkpoint formats."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from t5peek.common.errors import UserError
from t5peek.common.storage import is_bucket_path, read_range

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"

_MAX_JSON_BYTES = 64 << 20
_SAMPLE_COUNT = 1024  # enough to sample every matrix of a 24-layer T5
_SAMPLE_BYTES = 4096


@contextlib.contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Converts an error in the block to a `UserError` that names `source`. Parsers raise all types on corrupt input."""
    try:
        yield
    except (UserError, ImportError, MemoryError):
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise UserError(
            f"Cannot read {source}: it is truncated, damaged or inaccessible "
            f"({type(error).__name__}: {first_line:.200}). Download or copy it again."
        ) from error


def read_json(path: epath.Path) -> dict[str, Any]:
    """Returns the JSON object in `path`. Raises `UserError` for any other content."""
    with wrap_read_errors(path):
        if path.stat().length > _MAX_JSON_BYTES:
            raise UserError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MB, so it is not a settings file.")
        return {**json.loads(path.read_bytes())}


def find_first_file(directory: epath.Path, names: Iterable[str]) -> epath.Path | None:
    """Returns the path of the first of `names` that exists in `directory`, or None."""
    return next((directory / name for name in names if (directory / name).exists()), None)


def find_latest_step(
    directory: epath.Path, pattern: str, is_finished: Callable[[epath.Path], bool] = lambda _: True
) -> epath.Path | None:
    """Finds the checkpoint of the latest training step.

    Args:
        directory: The directory to list.
        pattern: A regular expression for a checkpoint's name. Its first group is the step.
        is_finished: Whether a checkpoint was written completely.

    Returns:
        The finished checkpoint with the highest step, or None.
    """
    paths = {int(match[1]): path for path in directory.iterdir() if (match := re.fullmatch(pattern, path.name))}
    latest_first = [paths[step] for step in sorted(paths, reverse=True)]
    return next(filter(is_finished, latest_first), None)


def compute_fingerprint(paths: Sequence[epath.Path]) -> str:
    """Hashes the content of files, independently of their names.

    Args:
        paths: The files, in a fixed order. Of a large file in a bucket, only evenly spaced samples are hashed,
            including its first and last bytes.

    Returns:
        A hexadecimal SHA-256.
    """

    def digest_file(path: epath.Path) -> bytes:
        sample_count = _SAMPLE_COUNT // len(paths) + 2
        with wrap_read_errors(path):
            file_size = path.stat().length
            hasher = hashlib.sha256(str(file_size).encode())
            if is_bucket_path(path) and file_size > sample_count * _SAMPLE_BYTES:
                offsets = np.linspace(0, file_size - _SAMPLE_BYTES, sample_count, dtype=np.int64).tolist()
                with ThreadPoolExecutor(16) as request_pool:
                    samples = request_pool.map(lambda offset: read_range(path, offset, _SAMPLE_BYTES), offsets)
                    hasher.update(b"".join(samples))
            else:
                with path.open("rb") as file:
                    while block := file.read(2**22):
                        hasher.update(block)
        return hasher.digest()

    with ThreadPoolExecutor(16) as pool:
        return hashlib.sha256(b"".join(pool.map(digest_file, paths))).hexdigest()
