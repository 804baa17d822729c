"""Writes a run's model into its directory."""

from collections.abc import Callable

from t5peek.common.constants import ModelFormat
from t5peek.common.multihost import broadcast_from_primary, synchronize_errors
from t5peek.engine.model import Model
from t5peek.engine.saving import write_model
from t5peek.runs.run_directory import STEPS_DIRECTORY, RunDirectory

_MODEL_DIGEST_FILE = f"{STEPS_DIRECTORY}/model.txt"


def write_model_once(directory: RunDirectory, build_model: Callable[[], Model], model_format: ModelFormat) -> None:
    """Writes the result of `build_model` in `model_format`, unless `directory` already has the run's intact model.

    Rewriting would put that model at risk, and change its identity for the runs that use it.
    """

    def read_intact_digest() -> bytes | None:
        digest = directory.read_file(_MODEL_DIGEST_FILE) or b""
        return digest if directory.has_model(digest.decode(errors="replace")) else None

    def record_digest() -> None:
        if digest := directory.digest_model():
            directory.write_file(_MODEL_DIGEST_FILE, digest.current.encode())

    if broadcast_from_primary(read_intact_digest) is None:
        with synchronize_errors():
            write_model(build_model(), directory.path, model_format)
        broadcast_from_primary(record_digest)
