"""Recognises the identity file of a run directory, which tells t5peek's output from everything else."""

import json
from typing import Any

from etils import epath

IDENTITY_FILE = "run.json"
FORMAT_NAME = "t5peek-run"
_MAX_IDENTITY_BYTES = 2**24


def parse_identity_file(content: bytes | None) -> dict[str, Any] | None:
    """Returns None unless t5peek wrote `content`. Format 1 has no `format` key, and is recognised by its others."""
    try:
        entries = json.loads(content or b"")
    except (ValueError, RecursionError):
        return None
    match entries:
        case {"format": name, "format_version": int(), "command": str()} if name == FORMAT_NAME:
            return entries
        case {"format_version": 1, "command": str(), "other gin": _} | {"format_version": 1, "command": "batch"}:
            return entries
    return None


def is_run_directory(directory: epath.Path) -> bool:
    """Returns whether `directory` has the identity file of a t5peek run."""
    path = directory / IDENTITY_FILE
    if not path.exists() or path.is_dir() or path.stat().length > _MAX_IDENTITY_BYTES:
        return False
    return parse_identity_file(path.read_bytes()) is not None
