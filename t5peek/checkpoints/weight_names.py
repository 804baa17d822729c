"""Translates stored tensor names to canonical weight names, which are those of `nn.parameters.get_parameter_axes`."""

from collections.abc import Callable, Iterable
from typing import cast

from t5peek.checkpoints.tensors import LazyTensor
from t5peek.common.errors import UserError
from t5peek.nn.config import Stack
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, SublayerId

_CANONICAL_WEIGHT_NAMES = {"layer_norm": "norm", "wi_0": "wi", "wi_1": "wi_linear"}


def get_block_weight_name(stack: str, layer: int, sublayer_index: int, weight: str) -> str | None:
    """Names a weight that is addressed by the index of its sublayer, as in Mesh TensorFlow and transformers.

    Args:
        stack: "encoder" or "decoder".
        layer: The index of the block in the stack.
        sublayer_index: The index of the sublayer in the block, in forward order.
        weight: The stored name within the sublayer, such as "q", "wi_0" or "layer_norm".

    Returns:
        The canonical name, or None if a block has no such sublayer.
    """
    sublayers = BLOCK_SUBLAYERS[cast(Stack, stack)]
    if sublayer_index >= len(sublayers):
        return None
    if sublayer_index == 0 and weight == "relative_attention_bias":
        return f"{stack}/{layer}/position_bias"
    prefix = SublayerId(sublayers[sublayer_index], layer).weight_prefix
    return f"{prefix}/{_CANONICAL_WEIGHT_NAMES.get(weight, weight)}"


def index_tensors(tensors: Iterable[LazyTensor], get_canonical_name: Callable[[str], str]) -> dict[str, LazyTensor]:
    """Indexes a checkpoint's tensors by canonical name.

    Args:
        tensors: The stored tensors.
        get_canonical_name: Translates a stored name, and returns an unknown name unchanged.

    Returns:
        The tensors by canonical name. Each keeps its stored name in `name`.

    Raises:
        UserError: If two tensors have the same canonical name.
    """
    tensors_by_name: dict[str, LazyTensor] = {}
    for tensor in tensors:
        first = tensors_by_name.setdefault(get_canonical_name(tensor.name), tensor)
        if first is not tensor:
            raise UserError(f"The checkpoint has one weight twice, as {first.name} and {tensor.name}. Remove one.")
    return tensors_by_name
