"""The directory of one run: checks that it belongs to that run, and reads and writes its files atomically."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from t5peek.checkpoints import open_checkpoint, read_tokenizer
from t5peek.checkpoints.files import CONFIG_FILE, GENERATION_CONFIG_FILE
from t5peek.common.errors import StorageError, UserError
from t5peek.common.hashing import digest_json
from t5peek.common.progress import logger
from t5peek.common.run_files import IDENTITY_FILE, parse_identity_file
from t5peek.common.storage import is_bucket_path, make_path, write_atomically
from t5peek.runs import format_1, locks
from t5peek.runs.digests import Digest
from t5peek.runs.identity import FORMAT_VERSION, Identity, StoredIdentity, serialize_identity
from t5peek.tokenization.tokenizer import TOKENIZER_FILES

SUMMARY_FORMAT_VERSION = 1
SUMMARY_FILE = "summary.json"
GIN_FILE = "config.gin"
STEPS_DIRECTORY = "steps"
RERUN_HINT = "Start that run's command again, which repairs or finishes it."
_BACKUP_IDENTITY_FILE = f".{IDENTITY_FILE}"
_REPLACEABLE_MARKER = ".refused"
_TEMPORARY_FILE = ".t5peek-partial"
_IGNORED_FILES = {_TEMPORARY_FILE, _BACKUP_IDENTITY_FILE, _REPLACEABLE_MARKER, ".DS_Store"}
_MODEL_TEXT_FILES = (*TOKENIZER_FILES, CONFIG_FILE, GENERATION_CONFIG_FILE)


class RunDirectory:
    """A local or `gs://` directory. Write to it only inside `lock()`, and after `begin_run`.

    Args:
        path: The directory, which need not exist.
        defaults: The value of each macro that a stored identity lacks.
    """

    def __init__(self, path: str, defaults: Mapping[str, Any] = {}) -> None:
        self.path = make_path(path)
        self._defaults = defaults

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the directory if necessary, and excludes other runs during the block.

        Raises:
            UserError: The directory is in use, is not writable, or holds unrelated files.
        """
        with contextlib.ExitStack() as stack:
            with self._wrap_io_errors("write to"):
                if self.path.exists():
                    self._check_no_unrelated_files()
                elif not is_bucket_path(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.callback(self._remove_if_unused)
                stack.enter_context(locks.hold_lock(self.path))
            yield

    def read_identity(self) -> StoredIdentity | None:
        """Returns None unless the directory holds a run. The identity is stored twice, since all steps depend on it."""
        with self._wrap_io_errors("read"):
            if not self.path.is_dir():
                return None
            primary_content = self.read_file(IDENTITY_FILE)
            content = parse_identity_file(primary_content)
            # `rm -r DIRECTORY/*` leaves the hidden copy, so it counts only beside other files of a run.
            if content is None and _parse_json_object(primary_content) is None and self._has_run_files():
                content = parse_identity_file(self.read_file(_BACKUP_IDENTITY_FILE))
        return None if content is None else StoredIdentity(content)

    def list_differences(self, identity: Identity) -> list[str]:
        """Returns a phrase for each entry of `identity` that differs in the stored run, if there is one."""
        stored = self.read_identity()
        if stored and stored.format_version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {stored.format_version}, and this t5peek reads up to "
                f"{FORMAT_VERSION}. Upgrade t5peek, or set another OUTPUT_DIR."
            )
        return stored.list_differences(identity, self._defaults) if stored else []

    def check_identity(self, identity: Identity) -> None:
        """Raises `UserError` if the stored run differs in an entry of `identity` and is not replaceable."""
        differences = self.list_differences(identity)
        if differences and not self.is_replaceable():
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Go back to that run's settings and inputs, or set another OUTPUT_DIR."
            )

    def begin_run(self, identity: Identity) -> None:
        """Checks and stores `identity`. Deletes the steps of a replaceable run that differs from it."""
        self.check_identity(identity)
        stored = self.read_identity()
        with self._wrap_io_errors("write to"):
            if self.list_differences(identity):
                for path in list((self.path / STEPS_DIRECTORY).glob("*.npz")):
                    path.unlink()
                stored = None
            if (self.path / _REPLACEABLE_MARKER).exists():
                (self.path / _REPLACEABLE_MARKER).unlink()
        for name in (IDENTITY_FILE, _BACKUP_IDENTITY_FILE):
            self.write_if_changed(name, _encode_json(stored.content if stored else serialize_identity(identity)))

    def mark_replaceable(self) -> bool:
        """After a `UserError`, lets a corrected command replace this run. The same command can still resume it.

        Returns:
            False if the directory holds results, a model or other files, which are never replaced.
        """
        if self._holds_only_steps():
            self.write_file(_REPLACEABLE_MARKER, b"")
        return self.is_replaceable()

    def is_replaceable(self) -> bool:
        """Returns whether a run with another identity may use the directory."""
        return self.read_file(_REPLACEABLE_MARKER) is not None and self._holds_only_steps()

    def digest_model(self) -> Digest | None:
        """Returns the digest of the model that the run wrote, with its tokenizer files, or None if it does not open."""
        try:
            checkpoint = open_checkpoint(self.path)
            path = checkpoint.vocabulary_path
            vocabulary_digest = path and read_tokenizer(path, checkpoint.tokenization, checkpoint.config).digest
        except UserError:
            return None
        model_directory = make_path(checkpoint.source)
        digests = {
            name: hashlib.sha256((model_directory / name).read_bytes()).hexdigest()
            for name in _MODEL_TEXT_FILES
            if (model_directory / name).exists()
        }
        stored = self.read_identity()
        if stored is None or vocabulary_digest != stored.entries.get("vocabulary_digest"):
            return None
        return Digest(digest_json([checkpoint.identity, digests]), format_1.digest_checkpoint(checkpoint))

    def has_model(self, stored_digest: str) -> bool:
        """Returns whether the directory holds an undamaged model for which `digest_model` gave `stored_digest`."""
        digest = self.digest_model()
        return digest is not None and digest.matches(stored_digest)

    def finish_run(self, files: dict[str, bytes], summary: dict[str, Any]) -> None:
        """Writes the results. The summary is written last, so a directory that has one is complete.

        Args:
            files: The content of each result file, by relative path.
            summary: The content of `summary.json`, to which the files' digests are added.
        """
        for name, content in files.items():
            self.write_file(name, content)
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        summary = {"format_version": SUMMARY_FORMAT_VERSION} | summary | {"files": digests}
        self.write_file(SUMMARY_FILE, _encode_json(summary))

    def read_summary(self) -> dict[str, Any] | None:
        """Returns the summary, or None unless the run is finished and all its results match their digests."""
        summary = _parse_json_object(self.read_file(SUMMARY_FILE))
        if summary is None or "files" not in summary:
            return None
        for name, digest in summary["files"].items():
            if hashlib.sha256(self.read_file(name) or b"").hexdigest() != digest:
                logger.info(f"{self.path / name} is missing or altered, so the results will be written again.")
                return None
        if "model_written" in summary and not self.has_model(summary["model_written"]):
            logger.info(f"The model in {self.path} is missing or damaged, so it will be written again.")
            return None
        return summary

    def load_completed_summary(self, macro: str, command_name: str, table_name: str) -> dict[str, Any]:
        """Checks a run that is another run's input.

        Args:
            macro: The macro that named this directory, for messages.
            command_name: The command that is expected to have written it, for messages.
            table_name: A result file that it must have.

        Returns:
            The content of `summary.json`.

        Raises:
            UserError: The run is absent, incomplete or of another kind.
        """
        remedy = f"Set {macro} to the OUTPUT_DIR of a {command_name} run."
        if self.read_identity() is None:
            raise UserError(f"{self.path} is not a run directory. {remedy}")
        summary = self.read_summary()
        if summary is None:
            raise UserError(f"{self.path} is unfinished or altered. {RERUN_HINT}")
        if table_name not in summary["files"]:
            raise UserError(f"{self.path} holds no {table_name}. {remedy}")
        return summary

    def read_file(self, name: str) -> bytes | None:
        """Returns the content of the file at the relative path `name`, or None if there is none."""
        with self._wrap_io_errors("read"):
            try:
                return (self.path / name).read_bytes()
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

    def write_file(self, name: str, content: bytes) -> None:
        """Atomically writes `content` to the relative path `name`."""
        with self._wrap_io_errors("write to"):
            write_atomically(self.path / name, content, self.path / _TEMPORARY_FILE)

    def write_if_changed(self, name: str, content: bytes) -> None:
        """Skips the write if `name` already has `content`, so that a finished run can be shown on a full disk."""
        if self.read_file(name) != content:
            self.write_file(name, content)

    def _list_names(self) -> set[str]:
        with self._wrap_io_errors("read"):
            return {path.name for path in self.path.iterdir() if not locks.is_lock_file(path)} - _IGNORED_FILES

    def _has_run_files(self) -> bool:
        summary = _parse_json_object(self.read_file(SUMMARY_FILE)) or {}
        return {"finding", "files"} <= summary.keys() or any((self.path / STEPS_DIRECTORY).glob("*.npz"))

    def _holds_only_steps(self) -> bool:
        return self._list_names() <= {IDENTITY_FILE, GIN_FILE, STEPS_DIRECTORY}

    def _check_no_unrelated_files(self) -> None:
        remedy = "Set OUTPUT_DIR to a new or empty directory."
        if not self.path.is_dir():
            raise UserError(f"{self.path} is a file. {remedy}")
        names = sorted(self._list_names())
        if names and self.read_identity() is None:
            cause = f"{IDENTITY_FILE}, which is another tool's or damaged" if IDENTITY_FILE in names else names[0]
            raise UserError(f"{self.path} holds files that are not a t5peek run's, such as {cause}. {remedy}")
        self.check_identity({})  # checks the format version

    def _remove_if_unused(self) -> None:
        """A run that fails before `begin_run` leaves no empty directory."""
        with contextlib.suppress(OSError, ValueError):
            if not (self.path / IDENTITY_FILE).exists():
                with locks.hold_lock(self.path):
                    (self.path / locks.LOCK_FILE).unlink(missing_ok=True)
                    self.path.rmdir()

    @contextlib.contextmanager
    def _wrap_io_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # a bucket's client has its own error types
            raise StorageError(f"Cannot {verb} {self.path}", error) from error


def _encode_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def _parse_json_object(content: bytes | None) -> dict[str, Any] | None:
    try:
        parsed = json.loads(content or b"")
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None
