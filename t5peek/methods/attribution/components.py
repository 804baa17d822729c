"""The parts of a model that are patched, and the inputs that receive a patched path."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.nn.config import STACKS, Stack, T5Config
from t5peek.nn.hooks import SITE_GROUPS, Site
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, HEADS, SUBLAYERS, Sublayer

LOGITS = "logits"
_RECEIVER = re.compile(r"(\w+)(?:\.(\d{1,9}|\*)(?:\.(\d{1,9}|\*)(?:\.([qkv]))?)?)?", re.ASCII)


class Component(NamedTuple):
    """A part of an activation.

    Attributes:
        site: The activation.
        head: The index in the unpruned model, if `site` has heads. None selects all.
        position: The token, in the corrupted question or in the target. None selects all.
    """

    site: Site
    head: int | None = None
    position: int | None = None


EMBEDDING = Component(Site("encoder_embedding", 0, "output"))


def get_output_site(sublayer: Sublayer, layer: int) -> Site:
    """Returns the site at which `sublayer` is patched in `layer`: its heads, or its feed-forward output."""
    return Site(sublayer.name, layer, HEADS.site if sublayer.unit_kind is HEADS else "output")


def get_entry_site(config: T5Config, stack: Stack, layer: int) -> Site:
    """Returns the stream that enters `layer` of `stack`, or its final norm if `layer` is its depth under `config`."""
    is_final = layer == config.get_layer_count(stack)
    return Site(f"{stack}_final", 0, "residual") if is_final else Site(stack, layer, "residual")


def get_forward_order(config: T5Config, site: Site) -> tuple[int, int]:
    """Returns the layer of `site` and its sublayer's index in the block. Under `config`, a final norm comes last."""
    if SITE_GROUPS[site.sublayer].is_in_block:
        return site.layer, BLOCK_SUBLAYERS[site.stack].index(SUBLAYERS[site.sublayer])
    is_final = site.sublayer == f"{site.stack}_final"
    return (config.get_layer_count(site.stack), 0) if is_final else (0, -1)


def list_outputs(config: T5Config) -> list[Component]:
    """Returns every head and every feed-forward sublayer under `config`, in the order of the forward pass."""
    return [
        Component(get_output_site(sublayer, layer), head)
        for stack in STACKS
        for layer in range(config.get_layer_count(stack))
        for sublayer in BLOCK_SUBLAYERS[stack]
        for head in (range(config.num_heads) if sublayer.unit_kind is HEADS else [None])
    ]


def list_stream_states(config: T5Config, lengths: Mapping[Stack, int]) -> list[Component]:
    """Returns the stream that enters each layer under `config`, at each of its stack's `lengths` tokens."""
    return [
        Component(get_entry_site(config, stack, layer), position=position)
        for stack in STACKS
        for layer in range(config.get_layer_count(stack))
        for position in range(lengths[stack])
    ]


def parse_receivers(text: str, config: T5Config) -> list[Component]:
    """Converts the name of a set of receivers to the activations that they compute from the residual stream.

    Args:
        text: `logits`, or names of the form `SUBLAYER[.LAYER[.HEAD[.INPUT]]]` that are joined by `+`. `INPUT` is q, k
            or v. An omitted part, or `*` as the layer or head, selects all.
        config: The architecture.

    Returns:
        Queries, keys, values and feed-forward outputs; or for `logits` the stream that enters the final norm.

    Raises:
        UserError: `text` names something that the model lacks.
    """
    if text == LOGITS:
        return [Component(get_entry_site(config, "decoder", config.decoder_layers))]
    return [receiver for name in text.split("+") for receiver in _parse_receiver(name.strip(), config)]


def _parse_receiver(name: str, config: T5Config) -> list[Component]:
    cause = f"{spell_setting('receivers')} has {name!r:.60}"
    match = _RECEIVER.fullmatch(name)
    if not match or match[1] not in SUBLAYERS:
        raise UserError(
            f"{cause}. Write {LOGITS} alone, or SUBLAYER.LAYER.HEAD.INPUT as in cross.9.3.v, cross.*.*.k or "
            f"decoder_ff.2. The sublayers are {', '.join(SUBLAYERS)}."
        )
    sublayer = SUBLAYERS[match[1]]
    layer, head = (None if part in (None, "*") else int(part) for part in match.group(2, 3))
    layer_count = config.get_layer_count(sublayer.stack)
    if (layer or 0) >= layer_count or (head or 0) >= config.num_heads:
        raise UserError(f"{cause}. Use a layer below {layer_count} and a head below {config.num_heads}.")
    if sublayer.unit_kind is HEADS:
        site_names = [match[4]] if match[4] else list(HEADS.input_matrices)
    elif match[3]:
        raise UserError(f"{cause}, and a feed-forward sublayer has no heads. Write {match[1]}.{match[2]}.")
    else:
        site_names = ["output"]
    layers = range(layer_count) if layer is None else [layer]
    return [Component(Site(sublayer.name, index, site_name), head) for index in layers for site_name in site_names]
