"""The architecture of a T5 model."""

import dataclasses
from typing import Literal

Stack = Literal["encoder", "decoder"]
STACKS: tuple[Stack, ...] = ("encoder", "decoder")


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config:
    """Sizes and variants. The defaults are those of T5 1.0; T5 1.1 has gated GELU and its own output matrix.

    Attributes:
        vocab_size: Rows of the embedding.
        d_model: Width of the residual stream.
        d_kv: Width of one attention head.
        d_ff: Neurons in one feed-forward sublayer.
        num_heads: Heads in one attention sublayer.
        encoder_layers: Depth of the encoder.
        decoder_layers: Depth of the decoder.
        activation: Of the feed-forward sublayers, a key of `nn.layers.ACTIVATIONS`. "gelu" is the tanh approximation.
        gated: Whether the activation is multiplied by a second, linear projection.
        tied_output: Whether the embedding is also the output matrix.
        scaled_output: Whether logits are multiplied by `d_model ** -0.5`.
        shared_position_bias: Whether a stack has one position table, rather than one for each layer.
        position_buckets: Columns of a position table.
        position_max_distance: The distance from which all offsets share one bucket.
        norm_epsilon: Added to the mean square in RMS normalisation.
        shared_embedding: Whether the decoder uses the encoder's embedding, rather than its own.
        family: transformers' `model_type`, which an export keeps. It does not affect the computation.
    """

    vocab_size: int
    d_model: int
    d_kv: int
    d_ff: int
    num_heads: int
    encoder_layers: int
    decoder_layers: int
    activation: str = "relu"
    gated: bool = False
    tied_output: bool = True
    scaled_output: bool = True
    shared_position_bias: bool = True
    position_buckets: int = 32
    position_max_distance: int = 128
    norm_epsilon: float = 1e-6
    shared_embedding: bool = True
    family: str = "t5"

    def get_layer_count(self, stack: str) -> int:
        """Returns the depth of `stack`, which is "encoder" or "decoder"."""
        return {"encoder": self.encoder_layers, "decoder": self.decoder_layers}[stack]
