"""The values of transformers' `model_type` that t5peek reads and writes."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    """How a model type differs from the others.

    Attributes:
        architecture: transformers' class for the model with its output matrix.
        defaults: The settings of `config.json` whose defaults are not T5's.
        shared_position_bias: Whether a stack has one position table, rather than one for each layer.
        may_scale_output: Whether `scale_decoder_outputs` and `tie_word_embeddings` can make it scale its logits.
        rebuilds_tokenizer: Whether `AutoTokenizer` replaces the components of `tokenizer.json` with T5's.
    """

    architecture: str
    defaults: Mapping[str, Any] = {}
    shared_position_bias: bool = True
    may_scale_output: bool = True
    rebuilds_tokenizer: bool = True


_MULTILINGUAL_DEFAULTS = {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
}

# ByT5, Flan-T5, CodeT5 and MADLAD-400 have the model type "t5".
FAMILIES = {
    "t5": Family("T5ForConditionalGeneration"),
    "mt5": Family("MT5ForConditionalGeneration", _MULTILINGUAL_DEFAULTS, may_scale_output=False),
    "umt5": Family(
        "UMT5ForConditionalGeneration", _MULTILINGUAL_DEFAULTS, shared_position_bias=False, rebuilds_tokenizer=False
    ),
}
