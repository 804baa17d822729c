"""Infers the architecture of a Mesh TensorFlow or T5X checkpoint, whose gin file may be partial or absent."""

import math
import re
from collections.abc import Mapping
from typing import Any

from t5peek.checkpoints.tensors import LazyTensor
from t5peek.common.errors import UserError
from t5peek.nn.config import T5Config

# In both libraries, "gelu" is the tanh approximation.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "silu", "swish": "silu"}


def infer_config(tensors: Mapping[str, LazyTensor], gin_fields: Mapping[str, Any], source: object) -> T5Config:
    """Combines the gin file's settings with those that the tensors' names and shapes imply.

    Args:
        tensors: The checkpoint's tensors by canonical name.
        gin_fields: `T5Config` fields from the gin file, with None for an unbound one. Empty if there is no gin file.
        source: The checkpoint's location, for messages.

    Returns:
        The architecture. `gin_fields` takes precedence over the tensors.

    Raises:
        UserError: If the architecture cannot be determined.
    """

    def get_shape(name: str) -> tuple[int, ...]:
        if name not in tensors or len(tensors[name].shape) < 2:
            raise UserError(f"{source} has no matrix for {name}. Use the checkpoint of a complete T5.")
        return tensors[name].shape

    def count_layers(stack: str) -> int:
        matches = (re.match(rf"{stack}/(\d+)/", name) for name in tensors)
        return 1 + max((int(match[1]) for match in matches if match), default=0)

    head_count, bucket_count = get_shape("encoder/0/position_bias")[:2]
    is_gated = any(name.endswith("/wi_linear") for name in tensors)
    fields: dict[str, Any] = {
        "vocab_size": get_shape("embedding")[0],
        "d_model": get_shape("embedding")[1],
        "d_kv": math.prod(get_shape("encoder/0/self_attention/q")[:-1]) // head_count,
        "d_ff": get_shape("encoder/0/feed_forward/wi")[0],
        "num_heads": head_count,
        "encoder_layers": count_layers("encoder"),
        "decoder_layers": count_layers("decoder"),
        "activation": "gelu" if is_gated else "relu",
        "gated": is_gated,
        "tied_output": "output" not in tensors,
        "shared_position_bias": not tensors.keys() & {"encoder/1/position_bias", "decoder/1/position_bias"},
        "position_buckets": bucket_count,
    }
    if not gin_fields and is_gated == fields["tied_output"]:  # T5 1.0 is tied and not gated; T5 1.1 is the opposite
        raise UserError(
            f"{source} has the tensors of neither T5 1.0 nor T5 1.1, and no gin file that describes it. "
            "Add the config.gin or operative_config.gin that was saved with it."
        )
    for field, value in gin_fields.items():
        if value is not None:
            default = fields.get(field, getattr(T5Config, field, None))
            if type(value) is not type(default):
                raise UserError(f"The gin file of {source} has {value!r} for {field}. Replace it with a literal.")
            fields[field] = value
    return T5Config(**fields, scaled_output=fields["tied_output"])


def parse_activations(activations: Any, source: object) -> dict[str, Any]:
    """Parses the feed-forward activations of a gin file.

    Args:
        activations: A value such as `'relu'` or `('gelu', 'linear')`.
        source: The gin file, for messages.

    Returns:
        The `T5Config` fields `activation` and `gated`.

    Raises:
        UserError: If the activations are not supported.
    """
    match [activations] if isinstance(activations, str) else activations:
        case [str(name), *others] if name in _ACTIVATIONS and others in ([], ["linear"]):
            return {"activation": _ACTIVATIONS[name], "gated": bool(others)}
    raise UserError(
        f"{source}: the feed-forward activation {activations!r} is not supported, "
        f"only {', '.join(_ACTIVATIONS)}, alone or followed by 'linear'."
    )
