"""Coordinates hosts: only the primary accesses the run directory, and a `UserError` on any host stops all of them."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from t5peek.common.errors import UserError

_TIMEOUT_SECONDS = 60  # after which the other hosts exit if one is unresponsive
_BLOCK_BYTES = 2**24


@contextlib.contextmanager
def connect_hosts(address: str | None, process_count: int | None, process_index: int | None) -> Iterator[None]:
    """Joins the distributed job during the block. Enter it before JAX computes anything.

    Args:
        address: The coordinator's HOST:PORT. With None, joins the job of this TPU slice, if there is one.
        process_count: The number of processes in the job.
        process_index: The rank of this process.
    """
    jax.config.update("jax_enable_preemption_service", False)  # it intercepts SIGTERM, and steps are stored anyway
    if address:
        jax.distributed.initialize(
            address,
            process_count,
            process_index,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_TIMEOUT_SECONDS,
        )
    elif importlib.util.find_spec("libtpu"):
        with contextlib.suppress(ValueError):  # JAX detected no slice, so this is the only host
            jax.distributed.initialize(
                heartbeat_timeout_seconds=_TIMEOUT_SECONDS, shutdown_timeout_seconds=_TIMEOUT_SECONDS
            )
    try:
        yield
    except UserError:
        jax.distributed.shutdown()
        raise
    except Exception as error:  # no shutdown: it would wait for hosts that may have exited
        if jax.process_count() > 1:
            error.add_note("If another host was lost, start the same command on all hosts to resume.")
        raise
    jax.distributed.shutdown()


def is_primary_host() -> bool:
    """Returns whether this is process 0."""
    return jax.process_index() == 0


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Barrier that re-raises the lowest-ranked host's `UserError` on every host.

    Do not call a collective after code that can raise on only some hosts: it deadlocks.
    """
    local_message = None
    try:
        yield
    except UserError as error:
        if jax.process_count() == 1:
            raise
        prefix = "" if is_primary_host() else f"On host {jax.process_index()}: "
        local_message = f"{prefix}{error}".encode(errors="replace")
    message = _broadcast_first_content(local_message)
    if message is not None:
        raise UserError(message.decode())


def broadcast_from_primary(action: Callable[[], bytes | None]) -> bytes | None:
    """Calls `action` on the primary host. Returns its result, or raises its `UserError`, on every host."""
    with synchronize_errors():
        result = action() if is_primary_host() else None
    return _broadcast_first_content(result)


def _broadcast_first_content(content: bytes | None) -> bytes | None:
    """Returns the content of the lowest-ranked host on which it is not None."""
    if jax.process_count() == 1:
        return content
    local_size = (-1, 0) if content is None else divmod(len(content), _BLOCK_BYTES)
    block_counts, remainders = multihost_utils.process_allgather(np.array(local_size, np.int32)).T
    source_rank = int(np.argmax(block_counts >= 0))
    if block_counts[source_rank] < 0:
        return None
    blocks = []
    for index, size in enumerate([*[_BLOCK_BYTES] * block_counts[source_rank], int(remainders[source_rank])]):
        padded_size = min(16 ** (size.bit_length() // 4 + 1), _BLOCK_BYTES)  # few sizes, since each is compiled
        start = index * _BLOCK_BYTES
        padded = np.frombuffer((content or b"")[start : start + size].ljust(padded_size), np.uint8)
        received = multihost_utils.broadcast_one_to_all(padded, is_source=jax.process_index() == source_rank)
        blocks.append(received[:size].astype(np.uint8).tobytes())
    return b"".join(blocks)
