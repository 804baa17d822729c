"""The architectures of the released models, for sizing a job or a benchmark without their weights."""

import functools

from t5peek.nn.config import T5Config

_v1_0 = functools.partial(T5Config, vocab_size=32128)
_v1_1 = functools.partial(_v1_0, activation="gelu", gated=True, tied_output=False, scaled_output=False)

SHAPES = {
    "small": _v1_0(d_model=512, d_kv=64, d_ff=2048, num_heads=8, encoder_layers=6, decoder_layers=6),
    "large": _v1_0(d_model=1024, d_kv=64, d_ff=4096, num_heads=16, encoder_layers=24, decoder_layers=24),
    "11b": _v1_0(d_model=1024, d_kv=128, d_ff=65536, num_heads=128, encoder_layers=24, decoder_layers=24),
    "base_1.1": _v1_1(d_model=768, d_kv=64, d_ff=2048, num_heads=12, encoder_layers=12, decoder_layers=12),
    "xxl_1.1": _v1_1(d_model=4096, d_kv=64, d_ff=10240, num_heads=64, encoder_layers=24, decoder_layers=24),
}
