"""Converts between `T5Config` and transformers' `config.json`."""

from typing import Any

from etils import epath

from t5peek.checkpoints.files import read_json
from t5peek.checkpoints.huggingface.families import FAMILIES
from t5peek.common.constants import DEFAULT_MODEL
from t5peek.common.errors import UserError
from t5peek.nn.config import T5Config
from t5peek.nn.layers import ACTIVATIONS

PROMPT_METADATA_KEY = "t5peek"
TOKENIZATION_KEY = "tokenization"  # under PROMPT_METADATA_KEY

_DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_heads": 8,
    "num_layers": 6,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
}
_MAX_POSITION_DISTANCE = 1_000_000
# transformers' name for each activation that has another name here.
_RENAMED_ACTIVATIONS = {"gelu": "gelu_new", "gelu_exact": "gelu"}
# The activation for each of transformers' names.
_ACTIVATIONS = {_RENAMED_ACTIVATIONS.get(name, name): name for name in ACTIVATIONS} | {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu"),
    "gelu_python": "gelu_exact",
    "swish": "silu",
}
# By the end of transformers' class name.
_UNSUPPORTED_ARCHITECTURES = {
    "EncoderModel": "an encoder-only model",
    "ForTokenClassification": "an encoder-only model with a classifier",
    "ForSequenceClassification": "a model with a classifier instead of an output matrix",
    "ForQuestionAnswering": "a model with a span classifier instead of an output matrix",
}


def parse_config(path: epath.Path) -> T5Config:
    """Reads a model's architecture.

    Args:
        path: A `config.json`. Settings that it omits take the defaults of transformers' `T5Config`.

    Returns:
        The architecture.

    Raises:
        UserError: If the file describes another model type or an unsupported variant.
    """
    stored = {key: value for key, value in read_json(path).items() if value is not None}
    _check_supported(stored, path)
    family = FAMILIES[stored["model_type"]]
    settings = {**_DEFAULTS, **family.defaults, **stored}
    settings.setdefault("num_decoder_layers", settings["num_layers"])

    def get_positive(key: str, allowed_types: tuple[type, ...] = (int,)) -> Any:
        value = settings[key]
        if type(value) not in allowed_types or value <= 0:
            raise UserError(f"{path}: {key} is {value!r}. It must be a positive {allowed_types[0].__name__}.")
        return value

    projection = str(settings["feed_forward_proj"])
    default_activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    activation = str(settings.get("dense_act_fn", default_activation))
    if activation not in _ACTIVATIONS:
        raise UserError(f"{path}: the activation {activation!r} is not supported, only {', '.join(_ACTIVATIONS)}.")
    if get_positive("relative_attention_max_distance") > _MAX_POSITION_DISTANCE:
        raise UserError(f"{path}: relative_attention_max_distance must be at most {_MAX_POSITION_DISTANCE:,}.")

    is_tied = bool(settings["tie_word_embeddings"])
    return T5Config(
        family=settings["model_type"],
        **{name: get_positive(name) for name in ("vocab_size", "d_model", "d_kv", "d_ff", "num_heads")},
        encoder_layers=get_positive("num_layers"),
        decoder_layers=get_positive("num_decoder_layers"),
        activation=_ACTIVATIONS[activation],
        gated=bool(settings.get("is_gated_act", projection.startswith("gated-"))),
        tied_output=is_tied,
        scaled_output=family.may_scale_output and bool(settings.get("scale_decoder_outputs", is_tied)),
        shared_position_bias=family.shared_position_bias,
        position_buckets=get_positive("relative_attention_num_buckets"),
        position_max_distance=settings["relative_attention_max_distance"],
        norm_epsilon=get_positive("layer_norm_epsilon", (float, int)),
    )


def serialize_config(config: T5Config) -> dict[str, Any]:
    """Returns the content of the `config.json` that describes `config`, without the special ids."""
    activation = _RENAMED_ACTIVATIONS.get(config.activation, config.activation)
    # "gated-gelu" implies gelu_new, and is the name that every release of transformers accepts for it.
    gated_projection = "gated-gelu" if activation == "gelu_new" else f"gated-{activation}"
    return {
        "model_type": config.family,
        "architectures": [FAMILIES[config.family].architecture],
        "is_encoder_decoder": True,
        **{name: getattr(config, name) for name in ("vocab_size", "d_model", "d_kv", "d_ff", "num_heads")},
        "num_layers": config.encoder_layers,
        "num_decoder_layers": config.decoder_layers,
        "feed_forward_proj": gated_projection if config.gated else activation,
        "dense_act_fn": activation,
        "tie_word_embeddings": config.tied_output,
        "scale_decoder_outputs": config.tied_output and config.scaled_output,
        "relative_attention_num_buckets": config.position_buckets,
        "relative_attention_max_distance": config.position_max_distance,
        "layer_norm_epsilon": config.norm_epsilon,
    }


def _check_supported(settings: dict[str, Any], path: epath.Path) -> None:
    model_type = settings.get("model_type")
    architectures = settings.get("architectures") or [""]
    architecture = str(architectures[0] if isinstance(architectures, list) else architectures)
    if str(model_type) not in FAMILIES:
        class_note = f" ({architecture:.60})" if architecture else ""
        raise UserError(
            f"{path} has the model type {model_type!r:.60}, not a T5{class_note}. "
            f"Use one of the types {', '.join(FAMILIES)}, such as {DEFAULT_MODEL}."
        )
    for suffix, description in _UNSUPPORTED_ARCHITECTURES.items():
        if architecture.endswith(suffix):
            raise UserError(
                f"{path} describes {architecture}, {description}, which is not supported. "
                f"Use a model that generates text, such as {DEFAULT_MODEL}."
            )
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method", "bitsandbytes") if isinstance(quantization, dict) else quantization
        raise UserError(
            f"{path} has a quantization_config ({method!s:.60}), and quantised weights are not supported. "
            "Use the model's floating-point weights."
        )
    for key in ("pruned_heads", "transformers_weights"):
        if settings.get(key):
            raise UserError(f"{path}: {key} = {settings[key]!r:.60} is not supported.")
