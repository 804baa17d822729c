"""Locks that allow one process in a run directory. Neither kind outlasts its process, however that exits."""

import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from t5peek.common.errors import UserError
from t5peek.common.progress import logger
from t5peek.common.storage import is_bucket_path, write_atomically

LOCK_FILE = ".lock"
HEARTBEAT_SECONDS = 4.0
_MISSED_HEARTBEAT_LIMIT = 5


def is_lock_file(path: epath.Path) -> bool:
    """Returns whether `path` belongs to either kind of lock."""
    return path.name == LOCK_FILE or path.name.startswith(f"{LOCK_FILE}-")


def hold_lock(directory: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that locks `directory`, or raises `UserError` if another process has locked it."""
    return _hold_heartbeat_lock(directory) if is_bucket_path(directory) else _hold_file_lock(directory)


@contextlib.contextmanager
def _hold_file_lock(directory: epath.Path) -> Iterator[None]:
    lock = filelock.FileLock(str(directory / LOCK_FILE))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _make_locked_error(directory) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _hold_heartbeat_lock(directory: epath.Path) -> Iterator[None]:
    """For buckets, which have no locks: the holder periodically replaces its lock object by one with a new name.

    Cloud Storage limits writes to one name. Its listings are strongly consistent, so of two runs that start together at
    least one sees the other. No clocks are compared, so hosts need not agree on the time.
    """
    own_prefix = f"{LOCK_FILE}-{uuid.uuid4().hex}-"
    own_paths = (directory / f"{own_prefix}{index}" for index in itertools.count())

    def list_other_locks() -> set[epath.Path]:
        return {path for path in directory.glob(f"{LOCK_FILE}-*") if not path.name.startswith(own_prefix)}

    if stale_locks := list_other_locks():
        timeout = _MISSED_HEARTBEAT_LIMIT * HEARTBEAT_SECONDS
        logger.info(f"Watching {directory} for up to {timeout:.0f} s, to see if its last run is still active.")
        for _ in range(_MISSED_HEARTBEAT_LIMIT):
            time.sleep(HEARTBEAT_SECONDS)
            if list_other_locks() - stale_locks:
                raise _make_locked_error(directory)

    current_path = next(own_paths)

    def replace_lock_periodically() -> None:
        nonlocal current_path
        while not stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # the next heartbeat retries, and the run's own writes report errors
                new_path = next(own_paths)
                write_atomically(new_path, b"")
                previous_path = current_path
                current_path = new_path
                previous_path.unlink(missing_ok=True)

    stop = threading.Event()
    thread = threading.Thread(target=replace_lock_periodically, daemon=True)
    write_atomically(current_path, b"")
    thread.start()
    try:
        if list_other_locks() - stale_locks:
            raise _make_locked_error(directory)
        for path in stale_locks:
            path.unlink(missing_ok=True)
        yield
    finally:
        stop.set()
        thread.join()
        with contextlib.suppress(Exception):  # a stale lock only delays the next run
            current_path.unlink(missing_ok=True)


def _make_locked_error(directory: epath.Path) -> UserError:
    return UserError(f"Another run is using {directory}. Wait for it, stop it, or set another OUTPUT_DIR.")
