"""Process-wide settings that make repeated work fast. They are set when a model is first loaded."""

import ctypes
import functools
import platform
from typing import Any

import jax

from t5peek.engine.compilation_cache import enable_compilation_cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


@functools.cache
def configure_process() -> None:
    """Tunes the allocator and enables the compilation cache, once."""
    if _load_glibc():
        _retain_freed_memory()
    # JAX writes the cache on the first host only, so hosts with disks of their own would compile different programs.
    if jax.process_count() == 1:
        enable_compilation_cache()


def release_freed_memory() -> None:
    """Returns free heap pages to the system. The gaps that one pass leaves seldom fit the next pass's arrays."""
    if _load_glibc():
        _load_glibc().malloc_trim(0)


@functools.cache
def _load_glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _retain_freed_memory() -> None:
    """XLA's CPU backend allocates every array anew. By default glibc unmaps large ones, which costs page faults."""
    mallopt = _load_glibc().mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # the maximum
    mallopt(_M_TRIM_THRESHOLD, 2**30)
    mallopt(_M_ARENA_MAX, 1)  # so that one thread reuses what another has freed
