"""Reads Mesh TensorFlow checkpoints, the format of the original release: `model.ckpt-N.*` and a gin file."""

import re
from typing import Any

from etils import epath

from t5peek.checkpoints.files import find_latest_step, wrap_read_errors
from t5peek.checkpoints.raw_checkpoint import RawCheckpoint
from t5peek.checkpoints.t5x import tensor_bundle
from t5peek.checkpoints.t5x.architecture import infer_config, parse_activations
from t5peek.checkpoints.t5x.gin_file import GinFile
from t5peek.checkpoints.tensors import LazyTensor
from t5peek.checkpoints.weight_names import get_block_weight_name, index_tensors
from t5peek.common.errors import UserError

_OPTIMIZER_VARIABLE = re.compile(r"global_step|.*_slot_(v|vr|vc|m)")
_BLOCK_VARIABLE = re.compile(
    r"(encoder|decoder)/block_(\d+)/layer_(\d+)/"
    r"(?:(?:SelfAttention|EncDecAttention|DenseReluDense)/(\w+)(?:/kernel)?|(?:layer|rms)_norm/scale)"
)
_SUPPORTED_VALUES: dict[str, list[Any]] = {
    "Bitransformer.shared_embedding": [True],
    "EncDecAttention.relative_attention_type": [None],
    "SelfAttention.attention_func": [None],
    "SelfAttention.fold_scaling_into_initializer": [True],
    "SelfAttention.num_memory_heads": [0],
    "SelfAttention.relative_attention_type": ["bias_shared", "bias"],
    "SelfAttention.shared_kv": [False],
    "Unitransformer.positional_embedding": [False],
    "Unitransformer.sinusoid_positional_embedding": [False],
    "VocabEmbedding.scale_variable_like_classifier_weights": [False],
    "unit_scaling_convention.value": [False],
}
_SUPPORTED_OPERATIONS = ["rms_norm", "call_layer", "residual"]  # of one sublayer, apart from dropout


def read_checkpoint(path: epath.Path) -> RawCheckpoint | None:
    """Opens a Mesh TensorFlow checkpoint.

    Args:
        path: A prefix `model.ckpt-N`, one of its files, or a directory, whose latest step is opened.

    Returns:
        The checkpoint, or None if `path` contains none in this format.
    """
    index_path = _find_index(path)
    if index_path is None:
        return None
    gin_path = index_path.parent / "operative_config.gin"
    gin_fields = _read_config_fields(GinFile(gin_path)) if gin_path.exists() else {}

    with wrap_read_errors(index_path):
        variables = tensor_bundle.list_tensors(index_path)
    weights = (variable for variable in variables if not _OPTIMIZER_VARIABLE.fullmatch(variable.name))
    tensors = index_tensors(map(_reorder_axes, weights), _get_canonical_name)
    prefix = index_path.with_suffix("")
    config = infer_config(tensors, gin_fields, prefix)
    # The index suffices as a fingerprint, because it contains a checksum of every tensor.
    return RawCheckpoint(prefix, prefix.parent, config, tensors, fingerprint_files=[index_path])


def _find_index(path: epath.Path) -> epath.Path | None:
    """The index is written last, so a step that has one is finished."""
    if path.is_dir():
        return find_latest_step(path, r"model\.ckpt-(\d+)\.index")
    index_path = path.parent / (re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path.name) + ".index")
    return index_path if index_path.exists() else None


def _read_config_fields(gin: GinFile) -> dict[str, Any]:
    for name, supported_values in _SUPPORTED_VALUES.items():
        gin.check_supported(name, supported_values)
    for value in gin.list_values("LayerStack.sublayers_per_layer"):
        operations = re.findall(r"sublayer_(?:legacy_)?(\w+)", str(value))
        if operations and [name for name in operations if name != "dropout"] != _SUPPORTED_OPERATIONS:
            raise UserError(
                f"{gin.path}: sublayers_per_layer = {operations} is not supported, only {_SUPPORTED_OPERATIONS}."
            )
    return parse_activations(gin.get_value("DenseReluDense.activation", "relu"), gin.path) | {
        "d_model": gin.get_value("Unitransformer.d_model"),
        "d_kv": gin.get_value("SelfAttention.key_value_size"),
        "d_ff": gin.get_value("DenseReluDense.hidden_size"),
        "num_heads": gin.get_value("SelfAttention.num_heads"),
        "encoder_layers": gin.get_value("encoder/make_layer_stack.num_layers"),
        "decoder_layers": gin.get_value("decoder/make_layer_stack.num_layers"),
        "tied_output": gin.get_value("Unitransformer.shared_embedding_and_softmax_weights"),
        "position_buckets": gin.get_value("SelfAttention.relative_attention_num_buckets"),
        "norm_epsilon": gin.get_value("LayerStack.norm_epsilon") or gin.get_value("sublayer_rms_norm.epsilon"),
    }


def _reorder_axes(tensor: LazyTensor) -> LazyTensor:
    """Moves a kernel's input axis last."""
    return tensor.rotate_axes() if re.search(r"/(kernel|[qkvo])$", tensor.name) else tensor


def _get_canonical_name(name: str) -> str:
    if match := re.fullmatch(r"(encoder|decoder)/(final_layer_norm|rms_norm)/scale", name):
        return f"{match[1]}/final_norm"
    if match := _BLOCK_VARIABLE.fullmatch(name):
        return get_block_weight_name(match[1], int(match[2]), int(match[3]), match[4] or "layer_norm") or name
    return {"shared/embedding": "embedding", "decoder/logits/kernel": "output"}.get(name, name)
