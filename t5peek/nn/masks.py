"""Masks: a factor on the output of each head or neuron."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from t5peek.common.errors import UserError
from t5peek.nn.config import T5Config
from t5peek.nn.hooks import Hook, Interventions, Site
from t5peek.nn.interventions import Scale
from t5peek.nn.sublayers import HEADS, NEURONS, SUBLAYERS, UNIT_KINDS, UnitKind


class Mask:
    """A pytree with a `[layers, units]` array for each of its sublayers. 1 keeps a unit, and 0 removes it.

    `first * second` is the mask that applies both, also where one is of heads and the other of neurons.
    """

    unit_kinds: ClassVar[tuple[UnitKind, ...]]

    @classmethod
    def ones(cls, config: T5Config) -> Self:
        """Creates the mask that keeps every unit.

        Args:
            config: `model.config`.

        Returns:
            A mask of NumPy arrays, which can be edited in place.
        """
        if not isinstance(config, T5Config):
            raise UserError(f"{cls.__name__}.ones takes model.config, not a {type(config).__name__}.")
        names = [sublayer.name for kind in cls.unit_kinds for sublayer in kind.sublayers]
        return cls(**{name: np.ones(_get_mask_shape(config, name), np.float32) for name in names})

    @property
    def factors(self) -> dict[str, Any]:
        """The `[layers, units]` arrays, by sublayer name."""
        return dict(vars(self))

    def __mul__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        # Copies, so that editing the product in place does not change an operand.
        factors = {name: _to_float32(values) for name, values in (self.factors | other.factors).items()}
        for name in self.factors.keys() & other.factors.keys():
            first, second = _to_float32(self.factors[name]), factors[name]
            if first.shape != second.shape:
                raise UserError(f"The two {name} masks have the different shapes {first.shape} and {second.shape}.")
            factors[name] = first * second
        return create_mask(factors)

    def to_interventions(self, config: T5Config) -> Interventions:
        """Returns a `Scale` hook for each row of `factors`. Raises `UserError` if a shape does not fit `config`."""
        interventions = []
        for name, values in self.factors.items():
            factors = _to_float32(values)
            unit_kind = SUBLAYERS[name].unit_kind
            if factors.shape != (expected := _get_mask_shape(config, name)):
                raise UserError(
                    f"The {name} mask has shape {factors.shape}; [layers, {unit_kind.name}] is {expected} here."
                )
            interventions += [(Site(name, layer, unit_kind.site), Scale(row)) for layer, row in enumerate(factors)]
        return interventions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadMask(Mask):
    """A factor on each head's output: xi in equation 5 of the paper. 1 keeps a head, and 0 removes it.

    Attributes:
        encoder: `[encoder_layers, heads]`, for the encoder's self-attention.
        decoder: `[decoder_layers, heads]`, for the decoder's self-attention.
        cross: `[decoder_layers, heads]`, for cross-attention.
    """

    unit_kinds = (HEADS,)
    encoder: Float[ArrayLike, "encoder_layers heads"]
    decoder: Float[ArrayLike, "decoder_layers heads"]
    cross: Float[ArrayLike, "decoder_layers heads"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class NeuronMask(Mask):
    """A factor on each feed-forward neuron. 1 keeps a neuron, and 0 removes it.

    Attributes:
        encoder_ff: `[encoder_layers, d_ff]`.
        decoder_ff: `[decoder_layers, d_ff]`.
    """

    unit_kinds = (NEURONS,)
    encoder_ff: Float[ArrayLike, "encoder_layers d_ff"]
    decoder_ff: Float[ArrayLike, "decoder_layers d_ff"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CombinedMask(NeuronMask, HeadMask):
    """The product of a `HeadMask` and a `NeuronMask`, with the attributes of both."""

    unit_kinds = (HEADS, NEURONS)  # type: ignore[assignment]


def create_mask(factors: Mapping[str, Any]) -> Mask:
    """Returns the mask with `factors`, which has an array for every sublayer of one unit kind or of both."""
    unit_kinds = tuple(kind for kind in UNIT_KINDS.values() if kind.sublayers[0].name in factors)
    mask_classes: dict[tuple, type] = {cls.unit_kinds: cls for cls in (HeadMask, NeuronMask, CombinedMask)}
    return mask_classes[unit_kinds](**factors)


def check_mask(mask: object) -> None:
    """Raises `UserError` unless `mask` is a `Mask`."""
    if not isinstance(mask, Mask):
        raise UserError(
            f"mask must be a t5peek.HeadMask or t5peek.NeuronMask, not {type(mask).__name__}. Start from "
            "HeadMask.ones(model.config), or give HeadMask(encoder=, decoder=, cross=) a [layers, heads] array each."
        )


def collect_interventions(config: T5Config, mask: Mask | None, interventions: Any) -> Interventions:
    """Validates a user's mask and interventions.

    Args:
        config: The model's architecture.
        mask: A mask or None.
        interventions: One `(Site, Hook)` pair, or an iterable of them.

    Returns:
        The hooks of `mask`, followed by `interventions`.
    """
    if mask is not None:
        check_mask(mask)
    pairs: list[Any] = list(interventions) if isinstance(interventions, Iterable) else [interventions]
    if pairs and isinstance(pairs[0], Site) and isinstance(pairs[-1], Hook):
        pairs = [pairs]
    for pair in pairs:
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(map(isinstance, pair, (Site, Hook)))):
            raise UserError(f"Each of interventions must be a (t5peek.Site, t5peek.Hook) pair, not {pair!r:.80}.")
    mask_hooks = () if mask is None else mask.to_interventions(config)
    return [*mask_hooks, *map(tuple, pairs)]


def _get_mask_shape(config: T5Config, sublayer_name: str) -> tuple[int, int]:
    sublayer = SUBLAYERS[sublayer_name]
    return config.get_layer_count(sublayer.stack), sublayer.unit_kind.get_unit_count(config)


def _to_float32(values: Any) -> Any:
    return values.astype(np.float32) if isinstance(values, jax.Array) else np.array(values, np.float32)
