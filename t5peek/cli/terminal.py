"""The process's standard streams."""

import contextlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from t5peek.common.progress import logger


@contextlib.contextmanager
def log_to_stderr(*, is_enabled: bool) -> Iterator[None]:
    """Writes progress messages to standard error during the block, or discards them unless `is_enabled`."""
    handler = _ProgressHandler() if is_enabled else logging.NullHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library's root handler would repeat each message
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = True


class _ProgressHandler(logging.Handler):
    """Writes to the current `sys.stderr` without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.ExitStack() as stack:
            if sys.stderr.isatty():  # in a log file, redrawing would print bars that are still hidden
                stack.enter_context(tqdm.external_write_mode(file=sys.stderr))
            print(record.getMessage(), file=sys.stderr)


def silence_libraries() -> None:
    """Keeps libraries' warnings and log records off standard error, unless PYTHONWARNINGS or -W is set."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        os.environ["PYTHONWARNINGS"] = "ignore"  # for worker processes
        os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
        logging.getLogger().addHandler(logging.NullHandler())  # or records would go to the handler of last resort


def ignore_terminal_loss() -> None:
    """Lets the process continue after its terminal, SSH connection or output pipe has closed."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # A stream that was closed before the process started is None.
    sys.stdout = _FailSafeStream(sys.stdout or Path(os.devnull).open("w"))  # noqa: SIM115
    sys.stderr = _FailSafeStream(sys.stderr or Path(os.devnull).open("w"))  # noqa: SIM115


class _FailSafeStream:
    """Redirects the stream's file descriptor to the null device once a write fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._redirect_to_null()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._redirect_to_null()

    def _redirect_to_null(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
