"""Stores finished steps in the run directory, so that a run resumes after the last one."""

import collections
import contextlib
import io
import time
from collections.abc import Callable, Iterator

import numpy as np

from t5peek.common.multihost import broadcast_from_primary
from t5peek.common.progress import logger
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.runs.run_directory import STEPS_DIRECTORY, RunDirectory

_SECONDS_KEY = "_seconds"
_MAX_COMPRESSED_BYTES = 2**24  # larger steps hold weights, which are slow to compress


class DiskStepCache(StepCache):
    """Stores each step as a .npz file. Every host must make the same calls in the same order.

    Attributes:
        directory: Holds the steps.
        seconds: The time spent in each phase. A reused step counts the time that its computation took.
        reused_count: The number of steps that were read instead of computed.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.reused_count = 0

    def get_or_compute(self, name: str, compute: Callable[[], Arrays], *, phase: str) -> Arrays:
        """Returns the step `name`, after computing and storing it if it is absent or damaged."""
        content = broadcast_from_primary(lambda: self._read_step(name))
        if content is None:
            start_time = time.monotonic()
            computed = compute() | {_SECONDS_KEY: np.array(time.monotonic() - start_time)}
            content = broadcast_from_primary(lambda: self._write_step(name, computed))
        else:
            self.reused_count += 1
        # Every host parses the same bytes, computed or reused, so all continue from the same numbers.
        arrays = parse_step(content)
        self.seconds[phase] += float(arrays.pop(_SECONDS_KEY))
        return arrays

    def contains(self, name: str) -> bool:
        """Returns whether the step `name` is stored and undamaged."""
        return broadcast_from_primary(lambda: self._read_step(name)) is not None

    @contextlib.contextmanager
    def measure_time(self, phase: str) -> Iterator[None]:
        """Adds the duration of a block that is not a step to `phase`."""
        start_time = time.monotonic()
        yield
        self.seconds[phase] += time.monotonic() - start_time

    def _read_step(self, name: str) -> bytes | None:
        content = self.directory.read_file(get_step_file(name))
        if content is None:
            return None
        try:
            parse_step(content)[_SECONDS_KEY]
        except Exception:  # besides a failed checksum, damage causes any error of the zip or array parser
            logger.info(f"{self.directory.path / get_step_file(name)} is damaged, so that step will be done again.")
            return None
        return content

    def _write_step(self, name: str, arrays: Arrays) -> bytes:
        buffer = io.BytesIO()
        is_large = sum(array.nbytes for array in arrays.values()) > _MAX_COMPRESSED_BYTES
        save_arrays = np.savez if is_large else np.savez_compressed
        save_arrays(buffer, allow_pickle=False, **arrays)
        self.directory.write_file(get_step_file(name), buffer.getvalue())
        return buffer.getvalue()


def get_step_file(name: str) -> str:
    """Returns the path of the step `name`, relative to its run directory."""
    return f"{STEPS_DIRECTORY}/{name}.npz"


def parse_step(content: bytes | None) -> Arrays:
    """Returns the arrays in a step file's `content`. Raises if it is None or damaged."""
    with np.load(io.BytesIO(content or b""), allow_pickle=False) as archive:
        return dict(archive)
