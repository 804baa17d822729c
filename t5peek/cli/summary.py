"""The entries that every `summary.json` has, and how a finished run is shown on standard output."""

import importlib.metadata
import platform
from typing import Any

import jax

from t5peek.common.multihost import is_primary_host
from t5peek.reporting.content import ReportContent
from t5peek.reporting.page import REPORT_FILE
from t5peek.reporting.tables import to_records
from t5peek.runs.run_directory import RunDirectory

_LIBRARIES = (
    "t5peek",
    "jax",
    "jaxlib",
    "flax",
    "numpy",
    "pandas",
    "sentencepiece",
    "seqio",
    "tensorflow",
    "optax",
    "orbax-checkpoint",
    "spacy",
    "scikit-learn",
    "sacrebleu",
    "rouge-score",
)


def build_common_summary(content: ReportContent, seconds: dict[str, float], **device_entries: Any) -> dict[str, Any]:
    """Returns the entries of `summary.json` that do not depend on the kind of run.

    Args:
        content: The results.
        seconds: The duration of each phase.
        **device_entries: Added to the entry `devices`.
    """
    devices = {"kind": jax.devices()[0].device_kind, "count": jax.device_count(), "hosts": jax.process_count()}
    return {
        "finding": content.finding,
        "headline": to_records(content.headline),
        "overview": content.overview.to_string(index=False).splitlines(),
        "seconds": {phase: round(duration, 2) for phase, duration in seconds.items()},
        "devices": devices | device_entries,
        "versions": {"python": platform.python_version()} | {name: _get_version(name) for name in _LIBRARIES},
    }


def print_results(summary: dict[str, Any], directory: RunDirectory, *, is_default_directory: bool = True) -> None:
    """On the primary host, prints a run's overview, finding and warnings, and the path of its report.

    Args:
        summary: The content of `summary.json`.
        directory: The run's directory.
        is_default_directory: If False, a warning's remedy also needs another OUTPUT_DIR, and a line says so.
    """
    if not is_primary_host():
        return
    warnings = [f"Warning: {message}" for message in summary.get("warnings", ())]
    if warnings and not is_default_directory:
        warnings.append(format_directory_hint(directory))
    print(*summary["overview"], "", summary["finding"], *warnings, f"Report: {directory.path / REPORT_FILE}", sep="\n")


def format_directory_hint(directory: RunDirectory) -> str:
    """Returns the sentence that follows a remedy that cannot be applied in `directory`."""
    return f"With other settings or inputs, also set another OUTPUT_DIR: {directory.path} holds results."


def _get_version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout, or installed under another name
        return None
