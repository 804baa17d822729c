"""Reads T5X checkpoints, in T5X's own layout or Orbax's: `checkpoint_N/` and `config.gin`."""

import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from t5peek.checkpoints.files import find_latest_step
from t5peek.checkpoints.raw_checkpoint import RawCheckpoint
from t5peek.checkpoints.t5x import array_store
from t5peek.checkpoints.t5x.architecture import infer_config, parse_activations
from t5peek.checkpoints.t5x.gin_file import GinFile
from t5peek.checkpoints.tensors import LazyTensor, Region
from t5peek.checkpoints.weight_names import index_tensors
from t5peek.common.errors import UserError

_STEP_PATTERN = r"checkpoint_(\d+)"
_GIN_FILE = "config.gin"
_LAYER_WEIGHT = re.compile(r"(?P<stack>encoder|decoder)/layers_(?P<layer>\d+)/(?P<weight>.+)")
_STACKED_LAYER_WEIGHT = re.compile(r"(?P<stack>encoder|decoder)/\1/(?P<weight>.+)\[(?P<layer>\d+)\]")

# These tables map T5X's names to the canonical names.
_ATTENTION_MODULES = {
    "attention": "self_attention",
    "self_attention": "self_attention",
    "encoder_decoder_attention": "cross_attention",
}
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o"}
_LAYER_WEIGHT_NAMES = {
    **{
        f"{stored_module}/{stored_projection}/kernel": f"{module}/{projection}"
        for stored_module, module in _ATTENTION_MODULES.items()
        for stored_projection, projection in _PROJECTIONS.items()
    },
    "pre_attention_layer_norm/scale": "self_attention/norm",
    "pre_self_attention_layer_norm/scale": "self_attention/norm",
    "pre_cross_attention_layer_norm/scale": "cross_attention/norm",
    "pre_mlp_layer_norm/scale": "feed_forward/norm",
    "mlp/wi/kernel": "feed_forward/wi",
    "mlp/wi_0/kernel": "feed_forward/wi",
    "mlp/wi_1/kernel": "feed_forward/wi_linear",
    "mlp/wo/kernel": "feed_forward/wo",
    "relpos_bias/rel_embedding": "position_bias",
}
_TOP_LEVEL_WEIGHT_NAMES = {
    "token_embedder/embedding": "embedding",
    "decoder/logits_dense/kernel": "output",
    "encoder/encoder_norm/scale": "encoder/final_norm",
    "decoder/decoder_norm/scale": "decoder/final_norm",
    "encoder/relpos_bias/rel_embedding": "encoder/0/position_bias",
    "decoder/relpos_bias/rel_embedding": "decoder/0/position_bias",
}


def read_checkpoint(path: epath.Path) -> RawCheckpoint | None:
    """Opens a T5X checkpoint.

    Args:
        path: A directory `checkpoint_N`, its `checkpoint` or `state` entry, or its parent, whose latest finished
            step is opened.

    Returns:
        The checkpoint, or None if `path` contains none in this format.
    """
    if path.name in ("checkpoint", "state") and re.fullmatch(_STEP_PATTERN, path.parent.name):
        path = path.parent
    if not path.is_dir():
        return None
    path = find_latest_step(path, _STEP_PATTERN, array_store.is_step_finished) or path
    if not array_store.is_step_finished(path):
        return None
    directory = path if (path / _GIN_FILE).exists() else path.parent
    gin_fields = _read_config_fields(GinFile(directory / _GIN_FILE)) if (directory / _GIN_FILE).exists() else {}

    stored_tensors, fingerprint_files = array_store.list_tensors(path)
    tensors = index_tensors(map(_reorder_axes, _unstack_layers(stored_tensors)), _get_canonical_name)
    return RawCheckpoint(path, directory, infer_config(tensors, gin_fields, path), tensors, fingerprint_files)


def _read_config_fields(gin: GinFile) -> dict[str, Any]:
    if not gin.list_values(r"T5Config\.\w+"):
        raise UserError(f"{gin.path} binds no T5Config parameter, so its network is not a T5. Use a T5's checkpoint.")
    return parse_activations(gin.get_value("T5Config.mlp_activations", "relu"), gin.path) | {
        "vocab_size": gin.get_value("T5Config.vocab_size"),
        "d_model": gin.get_value("T5Config.emb_dim"),
        "d_kv": gin.get_value("T5Config.head_dim"),
        "d_ff": gin.get_value("T5Config.mlp_dim"),
        "num_heads": gin.get_value("T5Config.num_heads"),
        "encoder_layers": gin.get_value("T5Config.num_encoder_layers"),
        "decoder_layers": gin.get_value("T5Config.num_decoder_layers"),
        "tied_output": gin.get_value("T5Config.logits_via_embedding", False),
    }


def _unstack_layers(tensors: list[LazyTensor]) -> Iterator[LazyTensor]:
    """Splits each tensor of `scalable_t5`, which stacks the layers on axis 1, into tensors named `name[layer]`.

    A compressed chunk spans all layers, so the most recent read is cached.
    """
    lock = threading.Lock()

    @functools.lru_cache(maxsize=1)
    def read_all_layers(tensor: LazyTensor, region: Region) -> np.ndarray:
        return tensor.read((region[0], slice(0, tensor.shape[1]), *region[1:]))

    def read_layer(tensor: LazyTensor, layer: int, region: Region) -> np.ndarray:
        with lock:
            return read_all_layers(tensor, region)[:, layer]

    for tensor in tensors:
        if re.match(r"(encoder|decoder)/\1/", tensor.name) and len(tensor.shape) > 1:
            shape = (tensor.shape[0], *tensor.shape[2:])
            for layer in range(tensor.shape[1]):
                yield LazyTensor(f"{tensor.name}[{layer}]", shape, functools.partial(read_layer, tensor, layer))
        else:
            yield tensor


def _reorder_axes(tensor: LazyTensor) -> LazyTensor:
    """Moves a kernel's input axes last. An unfolded attention output kernel has two: heads and kv."""
    if "/kernel" not in tensor.name:
        return tensor
    return tensor.rotate_axes(2 if "/out/" in tensor.name and len(tensor.shape) == 3 else 1)


def _get_canonical_name(name: str) -> str:
    match = _LAYER_WEIGHT.fullmatch(name) or _STACKED_LAYER_WEIGHT.fullmatch(name)
    if match and match["weight"] in _LAYER_WEIGHT_NAMES:
        return f"{match['stack']}/{match['layer']}/{_LAYER_WEIGHT_NAMES[match['weight']]}"
    return _TOP_LEVEL_WEIGHT_NAMES.get(name, name)
