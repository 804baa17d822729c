"""Writes a directory that transformers opens with `AutoModelForSeq2SeqLM`, with its tokenizer."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from etils import epath

from t5peek.checkpoints.files import CONFIG_FILE
from t5peek.checkpoints.huggingface.config_file import PROMPT_METADATA_KEY, TOKENIZATION_KEY, serialize_config
from t5peek.checkpoints.huggingface.families import FAMILIES
from t5peek.checkpoints.huggingface.generation_file import serialize_special_ids
from t5peek.checkpoints.huggingface.reader import TOP_LEVEL_WEIGHT_NAMES
from t5peek.checkpoints.raw_checkpoint import PromptMetadata
from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.storage import is_bucket_path, upload_directory, write_atomically
from t5peek.nn.config import T5Config
from t5peek.nn.parameters import fold_head_axes, get_parameter_axes
from t5peek.nn.sublayers import BLOCK_SUBLAYERS
from t5peek.tokenization.pipelines import T5_CLASS
from t5peek.tokenization.sentencepiece_tokenizer import SENTINEL_COUNT, parse_model_proto
from t5peek.tokenization.tokenizer import SENTENCEPIECE_FILE, TOKENIZER_CONFIG_FILE, SpecialIds

WEIGHTS_FILE = "model.safetensors"
_STAGING_PREFIX = ".partial-weights"
# transformers' name for each `Sublayer.module`.
_MODULES = {"self_attention": "SelfAttention", "cross_attention": "EncDecAttention", "feed_forward": "DenseReluDense"}
_GATED_WEIGHT_NAMES = {"wi": "wi_0", "wi_linear": "wi_1"}


def check_exportable(config: T5Config) -> None:
    """Raises `UserError` unless transformers can represent the architecture `config`."""
    if config.shared_position_bias != FAMILIES[config.family].shared_position_bias:
        raise UserError(
            "This model has a position bias table per layer, but transformers' T5 has one per stack. "
            f"Set {spell_setting('format')} to 'orbax'."
        )


def write_checkpoint(
    directory: epath.Path,
    config: T5Config,
    special_ids: SpecialIds,
    prompt_metadata: PromptMetadata,
    weights: Mapping[str, np.ndarray],
    text_files: Mapping[str, bytes],
) -> None:
    """Writes or replaces a checkpoint. `config.json` is written last, so a directory that has one is complete.

    Args:
        directory: The model's directory, local or in a bucket.
        config: An architecture that passes `check_exportable`.
        special_ids: Stored in `config.json`.
        prompt_metadata: Stored in `config.json`, under a key that transformers ignores.
        weights: The weights by canonical name, with the shapes of the unpruned model.
        text_files: The content of the vocabulary and generation config files, by file name.
    """
    tensors = {}
    for name, axes in get_parameter_axes(config).items():
        value = weights[name].reshape(fold_head_axes(weights[name].shape, axes))
        if name == "output" and config.scaled_output:  # transformers 4 scales only tied outputs
            value = (value * config.d_model**-0.5).astype(value.dtype)
        stored_name = f"{_get_module_name(name, config)}.weight"
        tensors[stored_name] = np.ascontiguousarray(value.T if "buckets" in axes else value)

    directory.mkdir(parents=True, exist_ok=True)
    (directory / CONFIG_FILE).unlink(missing_ok=True)
    _write_safetensors(directory, tensors)
    for name, content in text_files.items():
        write_atomically(directory / name, content)
    is_seqio_tokenizer = SENTENCEPIECE_FILE in text_files and TOKENIZER_CONFIG_FILE not in text_files
    if is_seqio_tokenizer:
        spare_rows = config.vocab_size - len(parse_model_proto(text_files[SENTENCEPIECE_FILE]).pieces)
        tokenizer_config = {
            "tokenizer_class": T5_CLASS,
            "extra_ids": SENTINEL_COUNT if spare_rows >= SENTINEL_COUNT else 0,
            "model_max_length": 512,
        }
        write_atomically(directory / TOKENIZER_CONFIG_FILE, json.dumps(tokenizer_config, indent=2).encode())
    metadata = prompt_metadata.to_json() | {TOKENIZATION_KEY: "seqio" if is_seqio_tokenizer else "transformers"}
    settings = serialize_config(config) | serialize_special_ids(special_ids) | {PROMPT_METADATA_KEY: metadata}
    write_atomically(directory / CONFIG_FILE, json.dumps(settings, indent=2).encode())


def _write_safetensors(directory: epath.Path, tensors: dict[str, np.ndarray]) -> None:
    """Writes the file atomically, through a local staging directory: safetensors cannot write to a bucket."""
    import safetensors.numpy

    is_local = not is_bucket_path(directory)
    if is_local:
        for stale_directory in directory.glob(f"{_STAGING_PREFIX}*"):  # left by a killed process
            stale_directory.rmtree()
    with tempfile.TemporaryDirectory(dir=directory if is_local else None, prefix=_STAGING_PREFIX) as staging_directory:
        staged_path = epath.Path(staging_directory, WEIGHTS_FILE)
        safetensors.numpy.save_file(tensors, staged_path, metadata={"format": "pt"})
        if is_local:
            staged_path.replace(directory / WEIGHTS_FILE)
        else:
            upload_directory(Path(staging_directory), directory)


def _get_module_name(name: str, config: T5Config) -> str:
    """Returns the path of transformers' module that holds the weight with the canonical name `name`."""
    match name.split("/"):
        case ["embedding"]:  # transformers ties every weight that is not stored to this one
            return "shared"
        case [stack, layer, "position_bias"]:
            return f"{stack}.block.{layer}.layer.0.SelfAttention.relative_attention_bias"
        case [("encoder" | "decoder") as stack, layer, module, weight]:
            sublayer_index = [sublayer.module for sublayer in BLOCK_SUBLAYERS[stack]].index(module)
            if config.gated:
                weight = _GATED_WEIGHT_NAMES.get(weight, weight)
            leaf = "layer_norm" if weight == "norm" else f"{_MODULES[module]}.{weight}"
            return f"{stack}.block.{layer}.layer.{sublayer_index}.{leaf}"
    return next(module for module, weight_name in TOP_LEVEL_WEIGHT_NAMES.items() if weight_name == name)
