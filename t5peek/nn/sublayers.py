"""The sublayers of a T5 block, and the units (heads and neurons) that can be scored, masked and pruned.

This module does not import JAX, so settings can use it.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from t5peek.nn.config import STACKS, Stack, T5Config

UnitName = Literal["heads", "neurons"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class UnitKind:
    """Attention heads or feed-forward neurons.

    Attributes:
        name: As in the setting `unit`.
        site: The site of the units' outputs, where a mask applies.
        input_matrices: The matrices that have a row for each unit feature. Each is also the name of a site.
        output_matrix: The matrix that projects the units' outputs to the residual stream.
        columns: The names of the sublayer, layer and unit columns in result tables.
        get_unit_count: Returns the number of units in one unpruned sublayer.
        get_unit_width: Returns the number of features of one unit.
    """

    name: UnitName
    site: str
    input_matrices: tuple[str, ...]
    output_matrix: str
    columns: tuple[str, str, str]
    get_unit_count: Callable[[T5Config], int]
    get_unit_width: Callable[[T5Config], int]

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def sublayers(self) -> tuple["Sublayer", ...]:
        """The sublayers that consist of these units."""
        return tuple(sublayer for sublayer in SUBLAYERS.values() if sublayer.unit_kind is self)

    def list_matrices(self, config: T5Config) -> list[str]:
        """Returns the matrices that a sublayer of this kind has under `config`, with the output matrix last."""
        inputs = [matrix for matrix in self.input_matrices if config.gated or matrix != "wi_linear"]
        return [*inputs, self.output_matrix]

    def count_unit_parameters(self, config: T5Config) -> int:
        """Returns the number of weights that belong to one unit under `config`."""
        return len(self.list_matrices(config)) * self.get_unit_width(config) * config.d_model


HEADS = UnitKind(
    name="heads",
    site="head",
    input_matrices=("q", "k", "v"),
    output_matrix="o",
    columns=("attention", "layer", "head"),
    get_unit_count=lambda config: config.num_heads,
    get_unit_width=lambda config: config.d_kv,
)
NEURONS = UnitKind(
    name="neurons",
    site="hidden",
    input_matrices=("wi", "wi_linear"),
    output_matrix="wo",
    columns=("sublayer", "layer", "neuron"),
    get_unit_count=lambda config: config.d_ff,
    get_unit_width=lambda _: 1,
)
UNIT_KINDS: dict[str, UnitKind] = {kind.name: kind for kind in (HEADS, NEURONS)}


class Sublayer(NamedTuple):
    """One kind of residual branch, which every block of its stack may have.

    Attributes:
        name: As in sites, masks and result tables.
        stack: The stack that it is in.
        module: Its attribute in a block, and its part of a weight's name.
        unit_kind: What it consists of.
        title: For figures and reports.
    """

    name: str
    stack: Stack
    module: str
    unit_kind: UnitKind
    title: str


# In the order of the forward pass.
SUBLAYERS = {
    sublayer.name: sublayer
    for sublayer in (
        Sublayer("encoder", "encoder", "self_attention", HEADS, "Encoder self-attention"),
        Sublayer("encoder_ff", "encoder", "feed_forward", NEURONS, "Encoder feed-forward"),
        Sublayer("decoder", "decoder", "self_attention", HEADS, "Decoder self-attention"),
        Sublayer("cross", "decoder", "cross_attention", HEADS, "Cross-attention"),
        Sublayer("decoder_ff", "decoder", "feed_forward", NEURONS, "Decoder feed-forward"),
    )
}
CROSS_ATTENTION = SUBLAYERS["cross"]
BLOCK_SUBLAYERS = {
    stack: tuple(sublayer for sublayer in SUBLAYERS.values() if sublayer.stack == stack) for stack in STACKS
}


class SublayerId(NamedTuple):
    """A sublayer in one layer of its stack."""

    sublayer: Sublayer
    layer: int

    @property
    def weight_prefix(self) -> str:
        """The start of its weights' names, such as `decoder/3/cross_attention`."""
        return f"{self.sublayer.stack}/{self.layer}/{self.sublayer.module}"

    @property
    def output_matrix(self) -> str:
        """The name of the weight that projects its units to the residual stream."""
        return f"{self.weight_prefix}/{self.sublayer.unit_kind.output_matrix}"


def list_sublayers(config: T5Config, sublayers: Iterable[Sublayer] = SUBLAYERS.values()) -> list[SublayerId]:
    """Returns every layer under `config` of the first of `sublayers`, then every layer of the second, and so on."""
    return [
        SublayerId(sublayer, layer) for sublayer in sublayers for layer in range(config.get_layer_count(sublayer.stack))
    ]
