"""Enables JAX's persistent compilation cache, and makes it recover from corrupt entries.

JAX never overwrites an entry, so without this one interrupted write costs a warning and a compilation in every later
process. It has no public hook for the recovery; tests/engine/test_compilation_cache.py covers these private names.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache

from t5peek.common.storage import make_path

DEFAULT_DIRECTORY = platformdirs.user_cache_path("t5peek") / "compiled"


def enable_compilation_cache() -> None:
    """Uses the user's cache directory, unless `JAX_COMPILATION_CACHE_DIR` names another."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(DEFAULT_DIRECTORY))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # a layer compiles in less than the default

    module: Any = compilation_cache
    module.get_executable_and_time = _delete_entry_on_error(module.get_executable_and_time, (None, None))
    module.put_executable_and_time = _delete_entry_on_error(module.put_executable_and_time, None)
    if zstd := getattr(module, "zstd", None):  # without a checksum, a flipped bit could load as other machine code
        options = {zstd.CompressionParameter.checksum_flag: 1}
        module.compress_executable = functools.partial(zstd.compress, options=options)


def _delete_entry_on_error(function: Callable[..., Any], miss_result: Any) -> Callable[..., Any]:
    """An unreadable entry becomes a cache miss, and a failed write leaves no partial entry."""

    @functools.wraps(function)
    def wrapper(cache_key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return function(cache_key, *arguments, **options)
        except Exception:  # the decompressor, XLA and the file system each have their own error types
            with contextlib.suppress(OSError):
                directory = make_path(jax.config.values["jax_compilation_cache_dir"])
                (directory / f"{cache_key}-cache").unlink(missing_ok=True)
            return miss_result

    return wrapper
