"""Merges a LoRA adapter that peft saved into its base model's tensors, as they are read."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from t5peek.checkpoints.files import find_first_file, read_json, wrap_read_errors
from t5peek.checkpoints.huggingface import safetensors_file, torch_file
from t5peek.checkpoints.tensors import LazyTensor, Region
from t5peek.common.errors import UserError

ADAPTER_CONFIG_FILE = "adapter_config.json"
_FILE_READERS = {
    "adapter_model.safetensors": safetensors_file.list_tensors,
    "adapter_model.bin": torch_file.list_tensors,
}
ADAPTER_WEIGHT_FILES = tuple(_FILE_READERS)

_MERGE_HINT = "Merge the adapter with peft's merge_and_unload(), and save the model with save_pretrained()."
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.token_adapter)?(?:\.base_layer)?"
    r"\.(?:(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.weight)?|weight)"
)
# The other methods also change the base weights, which the adapter's file does not record.
_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
# The settings that are applied here, or that have no effect beyond the stored tensors. Any other must be unset.
_SUPPORTED_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config", "revision"),
    *("base_model_name_or_path", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("trainable_token_indices", "ensure_weight_tying", "init_lora_weights", "eva_config", "loftq_config", "bias"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "merge_weights"),
    *("modules_to_tie", "target_modules_to_tie"),
}


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A LoRA adapter whose settings are supported.

    Attributes:
        settings: The content of `adapter_config.json`.
        files: That file and the weights file.
        modules: The tensors of each adapted module, by the module's path and then by peft's name for the tensor.
    """

    settings: Mapping[str, Any]
    files: list[epath.Path]
    modules: Mapping[str, Mapping[str, LazyTensor]]

    def merge_module(self, module: str, base: LazyTensor | None) -> LazyTensor:
        """Returns the adapted weight of `module`, given the weight `base`. Both have PyTorch's order of axes."""
        parts = dict(self.modules[module])
        replacement = parts.pop("weight", None)
        if base is None:
            raise UserError(f"{self.files[1]} adapts {module}, which its base model lacks. Check the base model.")
        weight = replacement or base
        if not parts:
            return weight
        with wrap_read_errors(self.files[0]):
            if "trainable_tokens_delta" in parts:
                weight = self._replace_rows(module, weight, parts.pop("trainable_tokens_delta"))
            return self._add_low_rank_update(module, weight, parts) if parts else weight

    def _replace_rows(self, module: str, weight: LazyTensor, rows: LazyTensor) -> LazyTensor:
        indices = self.settings["trainable_token_indices"]
        if isinstance(indices, dict):  # a module without an entry is tied to the one that has it
            indices = next(
                (value for key, value in indices.items() if module.endswith(key)), next(iter(indices.values()))
            )
        if rows.shape != (len(indices), weight.shape[1]) or max(indices) >= weight.shape[0]:
            raise UserError(f"{rows.name} in {self.files[1]} does not fit its base model. Check the base model.")

        def read(region: Region) -> np.ndarray:
            values = _read_float32(weight)
            values[indices] = _read_float32(rows)
            return values[region]

        return LazyTensor(weight.name, weight.shape, read)

    def _add_low_rank_update(self, module: str, weight: LazyTensor, parts: Mapping[str, LazyTensor]) -> LazyTensor:
        is_embedding = "lora_embedding_A" in parts
        if is_embedding:  # the update is stored transposed
            left = parts["lora_embedding_A"].rotate_axes()
            right = parts["lora_embedding_B"].rotate_axes()
        else:
            left = parts["lora_B"]
            right = parts["lora_A"]
        rank = right.shape[0]
        if left.shape[1] != rank or weight.shape != (left.shape[0], right.shape[1]):
            raise UserError(
                f"{self.files[1]} does not fit its base model: {module} has the shape {weight.shape}, and its factors "
                f"{left.shape} and {right.shape}. Check the base model."
            )
        alpha_patterns = (self.settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in alpha_patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(alphas, self.settings.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        magnitude = parts["lora_magnitude_vector"] if self.settings.get("use_dora") else None

        def read(region: Region) -> np.ndarray:
            values = _read_float32(weight)
            values += (scale * _read_float32(left)) @ _read_float32(right)
            if magnitude:
                norms = np.linalg.norm(values, axis=0 if is_embedding else 1, keepdims=True)
                values *= _read_float32(magnitude).reshape(norms.shape) / norms
            return values[region]

        return LazyTensor(weight.name, weight.shape, read)


def read_adapter_settings(path: epath.Path) -> dict[str, Any]:
    """Returns the content of the `adapter_config.json` at `path`. Raises `UserError` for an unsupported adapter."""
    settings = read_json(path)
    if settings.get("peft_type") != "LORA":
        raise UserError(
            f"{path}: the adapter type {settings.get('peft_type')} is not supported, only LORA. {_MERGE_HINT}"
        )
    unsupported = [name for name, value in settings.items() if value and name not in _SUPPORTED_SETTINGS]
    if settings.get("init_lora_weights", True) not in _INITIALIZATIONS:
        unsupported.insert(0, "init_lora_weights")
    if unsupported:
        raise UserError(f"{path}: {unsupported[0]} = {settings[unsupported[0]]!r:.60} is not supported. {_MERGE_HINT}")
    return settings


def read_adapter(directory: epath.Path) -> Adapter:
    """Opens the adapter in `directory`. Raises `UserError` if it is incomplete or not supported."""
    settings = read_adapter_settings(directory / ADAPTER_CONFIG_FILE)
    weights_path = find_first_file(directory, ADAPTER_WEIGHT_FILES)
    if weights_path is None:
        raise UserError(f"{directory} has an {ADAPTER_CONFIG_FILE} but no {ADAPTER_WEIGHT_FILES[0]}. Copy it again.")
    with wrap_read_errors(weights_path):
        tensors = _FILE_READERS[weights_path.name](weights_path)
    modules: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for tensor in tensors:
        match = _TENSOR_NAME.fullmatch(tensor.name)
        if match is None:
            raise UserError(f"{weights_path}: the tensor {tensor.name} is not supported. {_MERGE_HINT}")
        modules[match["module"]][match["part"] or "weight"] = tensor
    if not modules:
        raise UserError(f"{weights_path} has no tensors. Save the adapter again.")
    return Adapter(settings, [directory / ADAPTER_CONFIG_FILE, weights_path], dict(modules))


def _read_float32(tensor: LazyTensor) -> np.ndarray:
    return tensor.read(tuple(slice(0, size) for size in tensor.shape)).astype(np.float32)
