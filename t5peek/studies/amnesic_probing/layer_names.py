"""The names by which users select a layer's states, such as `encoder/3` and `decoder/final`."""

import re

from t5peek.common.errors import UserError
from t5peek.nn.config import STACKS, T5Config
from t5peek.nn.hooks import Site
from t5peek.studies.amnesic_probing.config import AmnesicSettings


def get_layer_site(layer: str, config: T5Config) -> Site:
    """Returns the site that `layer` names. Raises `UserError` if a model with `config` lacks it."""
    if match := re.fullmatch(r"(encoder|decoder)/(final|\d+)", layer):
        stack, index = match.groups()
        if index == "final":
            return Site(f"{stack}_final", 0, "output")
        if int(index) < config.get_layer_count(stack):
            return Site(f"{stack}_ff", int(index), "after")
    raise UserError(
        f"There is no layer {layer!r}. Use encoder/0 to encoder/{config.encoder_layers - 1}, "
        f"decoder/0 to decoder/{config.decoder_layers - 1}, encoder/final or decoder/final."
    )


def list_grid_layers(settings: AmnesicSettings, config: T5Config) -> list[str]:
    """Returns the grid's layers in forward order. Raises `UserError` if `config` lacks any layer in `settings`."""
    get_layer_site(settings.question_layer, config)
    stack = get_layer_site(settings.layer, config).stack
    layers = settings.grid_layers
    if layers is None:
        layers = (f"{stack}/0", f"{stack}/{config.get_layer_count(stack) // 2}", f"{stack}/final")

    def get_depth(layer: str) -> tuple[int, bool, int]:
        site = get_layer_site(layer, config)
        return STACKS.index(site.stack), layer.endswith("final"), site.layer

    return sorted(set(layers), key=get_depth)
