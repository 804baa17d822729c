"""Reads a directory that transformers saved: `config.json`, and weights in one file or in several shards."""

import dataclasses
import itertools
import math
import re
from typing import Any

import numpy as np
from etils import epath

from t5peek.checkpoints.files import CONFIG_FILE, find_first_file, read_json, wrap_read_errors
from t5peek.checkpoints.huggingface import flax_file, safetensors_file, torch_file
from t5peek.checkpoints.huggingface.config_file import PROMPT_METADATA_KEY, TOKENIZATION_KEY, parse_config
from t5peek.checkpoints.huggingface.families import FAMILIES
from t5peek.checkpoints.huggingface.lora import Adapter
from t5peek.checkpoints.raw_checkpoint import PromptMetadata, RawCheckpoint
from t5peek.checkpoints.tensors import LazyTensor
from t5peek.checkpoints.weight_names import get_block_weight_name, index_tensors
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.nn.config import T5Config
from t5peek.tokenization.tokenizer import PIPELINE_FILE

_INDEX_SUFFIX = ".index.json"
_FILE_READERS = {
    "model.safetensors": safetensors_file.list_tensors,
    "pytorch_model.bin": torch_file.list_tensors,
    "flax_model.msgpack": flax_file.list_tensors,
}
WEIGHT_FILES = [name + suffix for name in _FILE_READERS for suffix in ("", _INDEX_SUFFIX)]  # in order of preference

# The canonical weight name of each module outside the blocks.
TOP_LEVEL_WEIGHT_NAMES = {
    "shared": "shared",  # the source of the tied weights, which the network does not read itself
    "encoder.embed_tokens": "embedding",
    "decoder.embed_tokens": "decoder_embedding",
    "lm_head": "output",
    "encoder.final_layer_norm": "encoder/final_norm",
    "decoder.final_layer_norm": "decoder/final_norm",
}
_TIED_NAMES = ("shared", "embedding", "decoder_embedding", "output")
_COMPARED_ELEMENTS = 2**24  # at a time
_UNUSED_BIAS_PREFIX = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias."  # saved by early versions


def read_model(
    directory: epath.Path, weights_path: epath.Path | None = None, adapter: Adapter | None = None
) -> RawCheckpoint:
    """Opens a model.

    Args:
        directory: Contains `config.json`.
        weights_path: One of `WEIGHT_FILES` in `directory`. None is the first that exists.
        adapter: Is merged into the weights.

    Returns:
        The checkpoint.
    """
    config_path = directory / CONFIG_FILE
    config = parse_config(config_path)
    weights_path = weights_path or find_first_file(directory, WEIGHT_FILES)
    if weights_path is None:
        raise UserError(
            f"{directory} has a {CONFIG_FILE} but no weights. Add one of: {', '.join(WEIGHT_FILES)}. "
            "GGUF, ONNX and TensorFlow files are not supported."
        )

    shard_paths = [directory / name for name in list_shard_names(weights_path)]
    stored_tensors: list[LazyTensor] = []
    for shard_path in shard_paths:
        with wrap_read_errors(shard_path):
            stored_tensors += _FILE_READERS[weights_path.name.removesuffix(_INDEX_SUFFIX)](shard_path)
    used_tensors = [tensor for tensor in stored_tensors if not tensor.name.startswith(_UNUSED_BIAS_PREFIX)]
    # Flax's kernels are the transposes of PyTorch's weights.
    used_tensors = [tensor.rotate_axes() if tensor.name.endswith(".kernel") else tensor for tensor in used_tensors]
    tensors = index_tensors(used_tensors, _get_canonical_name)

    settings = read_json(config_path)
    if "output" not in tensors and not config.tied_output and not _has_output_matrix(settings):
        architecture = FAMILIES[config.family].architecture
        raise UserError(f"{directory} was saved without its lm_head. Save the model as a {architecture}.")
    config = _resolve_tied_tensors(tensors, config, adapter)
    tensors |= {name: tensor.rotate_axes() for name, tensor in tensors.items() if name.endswith("/position_bias")}

    if settings.get("auto_map"):
        warn_about_input(f"{config_path} names custom code in auto_map, which t5peek does not run.")
    with wrap_read_errors(config_path):
        stored_metadata = settings.get(PROMPT_METADATA_KEY) or {}
        prompt_metadata = PromptMetadata.from_json(stored_metadata) if "prompt" in stored_metadata else None
        # An export that transformers has saved again has a tokenizer.json.
        is_seqio_export = stored_metadata and stored_metadata.get(TOKENIZATION_KEY, "seqio") == "seqio"
    return RawCheckpoint(
        directory,
        directory,
        config,
        tensors,
        fingerprint_files=[*shard_paths, *(adapter.files if adapter else ())],
        prompt_metadata=prompt_metadata,
        tokenization="seqio" if is_seqio_export and not (directory / PIPELINE_FILE).exists() else "transformers",
    )


def list_shard_names(weights_path: epath.Path) -> list[str]:
    """Returns the names of the files that the index `weights_path` lists, or its own name if it is not an index."""
    if not weights_path.name.endswith(_INDEX_SUFFIX):
        return [weights_path.name]
    with wrap_read_errors(weights_path):
        return sorted({epath.Path(name).name for name in read_json(weights_path)["weight_map"].values()})


def _get_canonical_name(name: str) -> str:
    module, _, leaf = name.rpartition(".")
    if leaf not in ("weight", "kernel", "embedding"):
        return name
    if match := re.fullmatch(r"(encoder|decoder)\.block\.(\d+)\.layer\.(\d)\.(?:\w+\.)?(\w+)", module):
        return get_block_weight_name(match[1], int(match[2]), int(match[3]), match[4]) or name
    return TOP_LEVEL_WEIGHT_NAMES.get(module, name)


def _has_output_matrix(settings: dict[str, Any]) -> bool:
    """Returns whether the class that saved the model has an `lm_head`. `T5Model` has none."""
    return not any(name.endswith("T5Model") for name in settings.get("architectures") or ())


def _resolve_tied_tensors(tensors: dict[str, LazyTensor], config: T5Config, adapter: Adapter | None) -> T5Config:
    """Merges `adapter` into `tensors`, leaves one tensor for each distinct embedding, and returns the matching config.

    A tied weight is saved under any of its names, or under several. transformers 5 sets `tie_word_embeddings` for
    every model, and unties the stored tensors that differ.
    """
    stored_names = [name for name in _TIED_NAMES if name in tensors]
    if not stored_names:
        return config
    is_declared_untied = not config.tied_output and "output" in stored_names[1:]
    if not config.tied_output and not is_declared_untied:
        warn_about_input(
            "The model has tie_word_embeddings=false, but lacks its lm_head or its embedding. "
            "They are tied, as transformers ties them. Check that the checkpoint is complete."
        )
    for name in _TIED_NAMES:
        tensors.setdefault(name, tensors[stored_names[0]])
    if adapter:
        _merge_adapter(tensors, adapter)
        # After tokens were added, the adapter has the resized embeddings.
        config = dataclasses.replace(config, vocab_size=tensors["embedding"].shape[0])
    del tensors["shared"]
    return dataclasses.replace(
        config,
        shared_embedding=_remove_if_tied(tensors, "decoder_embedding"),
        tied_output=not is_declared_untied and _remove_if_tied(tensors, "output"),
    )


def _merge_adapter(tensors: dict[str, LazyTensor], adapter: Adapter) -> None:
    """An update to `shared` applies to the weights that are tied to it. Any other applies to its own module only."""
    base_tensors = dict(tensors)
    for module in sorted(adapter.modules, key=lambda module: module != "shared"):
        name = _get_canonical_name(f"{module}.weight")
        merged = adapter.merge_module(module, base_tensors.get(name))
        if name == "shared":
            tensors |= {other: merged for other in _TIED_NAMES if _are_equal(base_tensors[name], base_tensors[other])}
        tensors[name] = merged


def _remove_if_tied(tensors: dict[str, LazyTensor], name: str) -> bool:
    """Removes the tensor `name` if it equals the embedding, and returns whether it did."""
    is_tied = _are_equal(tensors["embedding"], tensors[name])
    if is_tied:
        del tensors[name]
    return is_tied


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Compares all values. The first block is one row, in which most pairs that are not tied already differ."""
    if first is second or first.shape != second.shape:
        return first is second
    row_count, *row_shape = first.shape
    block_rows = max(1, _COMPARED_ELEMENTS // max(1, math.prod(row_shape)))
    boundaries = sorted({0, *range(1, row_count, block_rows), row_count})
    for start, stop in itertools.pairwise(boundaries):
        region = (slice(start, stop), *(slice(0, size) for size in row_shape))
        if not np.array_equal(first.read(region), second.read(region)):
            return False
    return True
