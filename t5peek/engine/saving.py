"""Writes a model to a directory that `load` opens."""

import functools
import os
from typing import get_args

import jax
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Array

from t5peek.checkpoints import PromptMetadata, native
from t5peek.checkpoints.files import GENERATION_CONFIG_FILE
from t5peek.checkpoints.huggingface import writer as huggingface_writer
from t5peek.common.arguments import check_choice
from t5peek.common.constants import ModelFormat
from t5peek.common.errors import StorageError, UserError
from t5peek.common.storage import make_path, write_atomically
from t5peek.engine.compaction import select_units
from t5peek.engine.model import Model
from t5peek.engine.sharding import block_on_cpu_mesh, gather_to_host
from t5peek.nn.layout import get_replicated_sharding
from t5peek.nn.parameters import get_parameter_shapes


def save(model: Model, directory: str | os.PathLike, *, format: ModelFormat = "orbax") -> None:
    """Saves a model with its tokenizer, prompt and generation settings.

    Args:
        model: Compact or not.
        directory: A new or empty directory, local or `gs://`.
        format: `orbax` stores only the units that a compact model retains. `huggingface` is the standard format of
            transformers, in which the pruned units are zeros.

    Raises:
        UserError: The directory is not empty or cannot be written, or the model has standing interventions.
    """
    check_choice("format", format, get_args(ModelFormat))
    if model.standing_interventions:
        raise UserError(
            "A checkpoint cannot store the mask and interventions of model.intervene. Save "
            "model.remove_interventions(), after t5peek.compact if it should lack the masked units."
        )
    write_model(model, check_empty_directory(directory), format)


def check_empty_directory(directory: str | os.PathLike) -> epath.Path:
    """Returns `directory` as a path. Raises `UserError` if it exists and is not an empty directory."""
    path = make_path(directory)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is not empty. Give a new directory, so that nothing is overwritten.")
    return path


def write_model(model: Model, directory: epath.Path, model_format: ModelFormat = "orbax") -> None:
    """Writes `model` in `model_format`, replacing any model in `directory`. Every host must call this."""
    metadata = PromptMetadata(model.text.prompt, model.text.prefix, tuple(model.trained_on))
    try:
        if model_format == "orbax":
            description = native.ModelDescription(model.config, model.retained_units, metadata)
            native.write_checkpoint(directory, description, _remove_padding(model), _get_text_files(model))
        else:
            huggingface_writer.check_exportable(model.config)
            unpruned_weights = select_units(model, {}).weights
            weights = {name: gather_to_host(weight, model.mesh) for name, weight in unpruned_weights.items()}
            del unpruned_weights
            if jax.process_index() == 0:
                huggingface_writer.write_checkpoint(
                    directory, model.config, model.text.special_ids, metadata, weights, _get_text_files(model)
                )
    except UserError:
        raise
    except Exception as error:  # TensorStore, safetensors and a bucket's client each have their own error types
        raise StorageError(f"Cannot write a model to {directory}", error) from error


def repair_text_files(model: Model, directory: epath.Path) -> None:
    """Rewrites the tokenizer and generation settings of `model` in `directory`, where they are missing or altered."""
    for name, content in _get_text_files(model).items():
        path = directory / name
        if jax.process_index() == 0 and not (path.exists() and path.read_bytes() == content):
            write_atomically(path, content)


def _get_text_files(model: Model) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    if model.text.tokenizer is not None:
        files.update(model.text.tokenizer.files)
    if model.generation_config is not None:
        files[GENERATION_CONFIG_FILE] = model.generation_config
    return files


def _remove_padding(model: Model) -> dict[str, Array]:
    """Returns the weights without padded units, and without those that are then empty."""
    weights = {}
    shapes = get_parameter_shapes(model.config, model.retained_units)
    for name, weight in model.weights.items():
        if weight.shape == shapes[name]:
            weights[name] = weight
        elif all(shapes[name]):
            weights[name] = block_on_cpu_mesh(_slice_to_shape(weight, shapes[name], model.mesh), model.mesh)
    return weights


@functools.partial(jax.jit, static_argnums=(1, 2))
def _slice_to_shape(weight: Array, shape: tuple[int, ...], mesh: Mesh) -> Array:
    return jax.lax.with_sharding_constraint(weight[tuple(map(slice, shape))], get_replicated_sharding(mesh))
