"""t5peek's own format: Orbax weights in `state/`, and their description in `t5peek.json`, which is written last.

The weights of a sublayer that retains no units are empty, and are not stored.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from t5peek.checkpoints.files import find_latest_step, read_json, wrap_read_errors
from t5peek.checkpoints.orbax_trees import write_tree
from t5peek.checkpoints.raw_checkpoint import PromptMetadata, RawCheckpoint
from t5peek.checkpoints.t5x import array_store
from t5peek.checkpoints.tensors import LazyTensor
from t5peek.common.constants import Tokenization
from t5peek.common.errors import UserError
from t5peek.common.storage import is_bucket_path, write_atomically
from t5peek.nn.config import T5Config
from t5peek.nn.parameters import get_parameter_shapes
from t5peek.nn.sublayers import list_sublayers
from t5peek.nn.units import RetainedUnits
from t5peek.tokenization.tokenizer import TOKENIZER_CONFIG_FILE, TOKENIZER_FILES

FORMAT_VERSION = 1
DESCRIPTION_FILE = "t5peek.json"
CHECKPOINTS_DIRECTORY = "checkpoints"  # in a run directory; contains the step directories
OPTIMIZER_DIRECTORY = "optimizer"
WEIGHTS_DIRECTORY = "state"
_ARRAY_DIRECTORIES = (WEIGHTS_DIRECTORY, OPTIMIZER_DIRECTORY)

# The stored key of each T5Config field. Renaming a field must not change its key.
_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "d_model": "d_model",
    "d_kv": "d_kv",
    "d_ff": "d_ff",
    "num_heads": "num_heads",
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "activation": "activation",
    "gated": "gated",
    "tied_output": "tied_output",
    "scaled_output": "scaled_output",
    "shared_position_bias": "shared_position_bias",
    "position_buckets": "position_buckets",
    "position_max_distance": "position_max_distance",
    "norm_epsilon": "norm_epsilon",
}
# The fields that are stored only where they differ from their defaults, so that earlier digests stay valid.
_OPTIONAL_CONFIG_KEYS = {"shared_embedding": "shared_embedding", "family": "family"}


class ModelDescription(NamedTuple):
    """The content of `t5peek.json`, apart from its version and checksums.

    Attributes:
        config: The architecture of the unpruned model.
        retained_units: The units of the pruned sublayers.
        prompt_metadata: The prompt format and the training data.
    """

    config: T5Config
    retained_units: RetainedUnits
    prompt_metadata: PromptMetadata


def serialize_config(config: T5Config) -> dict[str, Any]:
    """Returns `config` as it is stored and hashed."""
    keys = _CONFIG_KEYS | {
        field: key for field, key in _OPTIONAL_CONFIG_KEYS.items() if getattr(config, field) != getattr(T5Config, field)
    }
    return {key: getattr(config, field) for field, key in keys.items()}


def get_step_directory(directory: epath.Path, step: int) -> epath.Path:
    """Returns the path of the checkpoint of training step `step` in `directory`."""
    return directory / f"step_{step}"


def is_checkpoint_finished(directory: epath.Path) -> bool:
    """Returns whether the checkpoint in `directory` was written completely."""
    return (directory / DESCRIPTION_FILE).exists()


def is_checkpoint_valid(directory: epath.Path) -> bool:
    """Returns whether training can resume from `directory`: its weights and optimizer state match their checksums."""
    try:
        _verify_checksums(directory, _ARRAY_DIRECTORIES)
    except UserError:
        return False
    return (directory / OPTIMIZER_DIRECTORY).exists()


def read_checkpoint(path: epath.Path) -> RawCheckpoint | None:
    """Opens a native checkpoint and verifies the checksums of its weights and vocabulary.

    Args:
        path: A checkpoint, a directory of steps, or a run directory. The latest finished step is opened.

    Returns:
        The checkpoint, or None if `path` contains none in this format.
    """
    directory = _find_checkpoint(path)
    if directory is None:
        return None
    config, retained_units, prompt_metadata = _read_description(directory / DESCRIPTION_FILE)
    _verify_checksums(directory, (WEIGHTS_DIRECTORY, *TOKENIZER_FILES))
    with wrap_read_errors(directory / WEIGHTS_DIRECTORY):
        stored_tensors, fingerprint_files = array_store.list_tensors(directory)
    fingerprint_files.append(directory / DESCRIPTION_FILE)
    tensors = {tensor.name: tensor for tensor in stored_tensors}
    for name, shape in get_parameter_shapes(config, retained_units).items():
        if math.prod(shape) == 0:
            tensors[name] = LazyTensor(name, shape, np.zeros(shape, np.float32).__getitem__)
    tokenization: Tokenization = "transformers" if (directory / TOKENIZER_CONFIG_FILE).exists() else "seqio"
    return RawCheckpoint(
        directory,
        directory,
        config,
        tensors,
        fingerprint_files,
        retained_units,
        prompt_metadata,
        tokenization=tokenization,
    )


def write_checkpoint(
    directory: epath.Path,
    description: ModelDescription,
    weights: Mapping[str, jax.Array],
    text_files: Mapping[str, bytes],
) -> None:
    """Writes or replaces a native checkpoint. Every host must call it.

    Args:
        directory: The checkpoint's directory. An optimizer state that is already in it is checksummed too.
        description: The content of `t5peek.json`.
        weights: The non-empty weights by canonical name.
        text_files: The content of the vocabulary and generation config files, by file name.
    """
    from flax import traverse_util

    is_primary_host = jax.process_index() == 0
    if is_primary_host:
        (directory / DESCRIPTION_FILE).unlink(missing_ok=True)
    write_tree(directory / WEIGHTS_DIRECTORY, {"target": traverse_util.unflatten_dict(weights, sep="/")})
    if is_primary_host:
        for name, file_content in text_files.items():
            write_atomically(directory / name, file_content)
        content = {
            "format_version": FORMAT_VERSION,
            "config": serialize_config(description.config),
            "usage": description.prompt_metadata.to_json(),
            "kept": {prefix: indices.tolist() for prefix, indices in description.retained_units.items()},
            "sha256": {} if is_bucket_path(directory) else _compute_checksums(Path(directory)),
        }
        write_atomically(directory / DESCRIPTION_FILE, json.dumps(content).encode())


def _find_checkpoint(path: epath.Path) -> epath.Path | None:
    if is_checkpoint_finished(path):
        return path
    for directory in (path, path / CHECKPOINTS_DIRECTORY):
        if directory.is_dir() and (latest := find_latest_step(directory, r"step_(\d+)", is_checkpoint_finished)):
            return latest
    return None


def _read_description(path: epath.Path) -> ModelDescription:
    content = read_json(path)
    version = content.get("format_version")
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version!r}, but t5peek reads {FORMAT_VERSION}. Upgrade t5peek.")
    with wrap_read_errors(path):
        stored = content["config"]
        keys = _CONFIG_KEYS | {field: key for field, key in _OPTIONAL_CONFIG_KEYS.items() if key in stored}
        config = T5Config(**{field: stored[key] for field, key in keys.items()})
        retained_units = {prefix: np.array(indices, np.int32) for prefix, indices in content["kept"].items()}
        unit_kinds = {item.weight_prefix: item.sublayer.unit_kind for item in list_sublayers(config)}
        for prefix, indices in retained_units.items():
            valid_indices = np.arange(unit_kinds[prefix].get_unit_count(config))
            if not np.array_equal(indices, np.intersect1d(indices, valid_indices)):
                raise ValueError(f"the unit indices of {prefix} are out of order or out of range")
        return ModelDescription(config, retained_units, PromptMetadata.from_json(content["usage"]))


def _compute_checksums(directory: Path) -> dict[str, str]:
    paths = [directory / name for name in TOKENIZER_FILES]
    for name in _ARRAY_DIRECTORIES:
        paths += (directory / name).rglob("*")
    return {path.relative_to(directory).as_posix(): _digest_file(path) for path in sorted(paths) if path.is_file()}


def _verify_checksums(directory: epath.Path, prefixes: tuple[str, ...]) -> None:
    """Checks the local files whose names start with `prefixes`. Orbax stores no checksums; a bucket has its own."""
    with wrap_read_errors(directory):
        for name, digest in read_json(directory / DESCRIPTION_FILE).get("sha256", {}).items():
            is_checked = name.startswith(prefixes) and not is_bucket_path(directory)
            if is_checked and _digest_file(Path(directory, name)) != digest:
                raise ValueError(f"{name} does not match its SHA-256 in {DESCRIPTION_FILE}")


def _digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
