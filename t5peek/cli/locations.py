"""Chooses a run's directory, and the settings with which a command continues the run that is stored there."""

import json
import re
from pathlib import Path

from t5peek.cli.gin_config import Configuration
from t5peek.cli.options import Macros
from t5peek.common.hashing import digest_json
from t5peek.common.multihost import broadcast_from_primary
from t5peek.common.progress import logger
from t5peek.runs.identity import FORMAT_VERSION, Identity, serialize_identity
from t5peek.runs.run_directory import RunDirectory

DEFAULT_ROOT = Path("runs")


def list_default_directories(command_name: str, macros: Macros) -> list[Path]:
    """Returns the existing directories under runs/ that are named after `command_name`, MODEL and TASK."""
    return sorted(DEFAULT_ROOT.glob(f"{_get_name_prefix(command_name, macros)}-*"))


def find_default_directory(macros: Macros, identity: Identity, defaults: Macros) -> str:
    """Chooses the directory of a run without OUTPUT_DIR.

    Runs are found by their stored identity, so the digest in the name may be computed differently between releases.

    Args:
        macros: The run's macros, of which MODEL and TASK are part of the name.
        identity: The run's complete identity.
        defaults: The value of each macro that a stored identity lacks.

    Returns:
        The directory under runs/ that holds this run, or else a new one.
    """
    earlier_paths = []
    for path in list_default_directories(identity["command"], macros):
        stored = RunDirectory(str(path)).read_identity()
        if stored and not stored.list_differences(identity, defaults):
            return str(path)
        if stored and stored.format_version < FORMAT_VERSION:
            earlier_paths.append(path)
    for path in earlier_paths:
        logger.info(
            f"{path} is from an earlier release, and has other settings. To continue it, set OUTPUT_DIR={path}."
        )
    digest = digest_json(serialize_identity(identity))[:8]
    return str(DEFAULT_ROOT / f"{_get_name_prefix(identity['command'], macros)}-{digest}")


def restore_original_defaults(configuration: Configuration) -> Configuration:
    """Returns `configuration`, with the earlier defaults if OUTPUT_DIR holds its run from an earlier release.

    A command line then means what it meant when it started that run.
    """
    output_directory = configuration.options.output_dir
    if not output_directory:
        return configuration

    def read_defaults() -> bytes:
        stored = RunDirectory(output_directory).read_identity()
        is_same_command = stored and stored.entries["command"] == configuration.spec.name
        return json.dumps(stored.get_original_defaults() if stored and is_same_command else {}).encode()

    defaults = json.loads(broadcast_from_primary(read_defaults) or b"")
    names = (defaults.keys() & configuration.macros.keys()) - configuration.user_defined
    return configuration.replace_macros({name: defaults[name] for name in names})


def _get_name_prefix(command_name: str, macros: Macros) -> str:
    names = [re.sub(r"[^\w.-]+", "_", Path(macros[name]).name)[:40] for name in ("MODEL", "TASK") if macros.get(name)]
    return "-".join([command_name, *names])
