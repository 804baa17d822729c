"""Reads the activations of encoder feed-forward sublayers, without running the layers after them."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from t5peek.common.errors import UserError
from t5peek.engine.activations import capture_activations
from t5peek.engine.batching import Batch, TokenizedExample
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host
from t5peek.methods.editing.examples import iterate_fixed_batches, list_slots
from t5peek.nn.hooks import HookSchedule, Site
from t5peek.nn.sublayers import SUBLAYERS, SublayerId

ENCODER_FF = SUBLAYERS["encoder_ff"]
States = Float[np.ndarray, "tokens features"]

_MAX_SLOTS = 64


def get_site(layer: int, name: str) -> Site:
    """Returns the site `name` of the encoder feed-forward sublayer in `layer`."""
    return Site(ENCODER_FF.name, layer, name)


def get_weight_name(layer: int, matrix: str) -> str:
    """Returns the name of the weight `matrix` of the encoder feed-forward sublayer in `layer`."""
    return f"{SublayerId(ENCODER_FF, layer).weight_prefix}/{matrix}"


def read_weight(model: Model, layer: int, matrix: str) -> np.ndarray:
    """Returns a float32 copy of the weight of `model` that `get_weight_name(layer, matrix)` names."""
    return np.array(gather_to_host(model.weights[get_weight_name(layer, matrix)], model.mesh), np.float32)


def read_encoder_states(
    model: Model, inputs: Sequence[Sequence[int]], sites: Sequence[Site]
) -> dict[Site, list[States]]:
    """Returns, for each of `sites`, the activations of all tokens of each of `inputs`."""
    examples = [TokenizedExample(token_ids) for token_ids in inputs]
    states: dict[Site, list[States]] = {site: [np.empty(0)] * len(inputs) for site in sites}
    for batch in iterate_fixed_batches(model, examples, _MAX_SLOTS):
        run = functools.partial(_run_layers, model, batch, max(site.layer for site in sites) + 1)
        _, activations = capture_activations(run, model.config, sites, packed=True)
        for site, activation in activations.items():
            packed = gather_to_host(activation, model.mesh)
            if not np.isfinite(packed).all():
                raise UserError("The model's states are not finite. Check the weights.")
            for index, group, _, tokens in list_slots(batch, examples):
                states[site][index] = packed[group, tokens].copy()
    return states


def read_sublayer_inputs(
    model: Model, inputs: Sequence[Sequence[int]], layers: Sequence[int]
) -> dict[int, list[States]]:
    """Returns, for each of `layers`, the normalised input of its feed-forward sublayer for each of `inputs`."""
    states = read_encoder_states(model, inputs, [get_site(layer, "residual") for layer in layers])
    return {site.layer: normalize_states(model, site.layer, residuals) for site, residuals in states.items()}


def normalize_states(model: Model, layer: int, residuals: Sequence[States]) -> list[States]:
    """Returns `residuals` over their root mean square, with zeros where the norm of `layer` has a scale of zero."""
    is_read = read_weight(model, layer, "norm") != 0
    epsilon = model.config.norm_epsilon
    return [is_read * x / np.sqrt(np.mean(np.square(x), axis=-1, keepdims=True) + epsilon) for x in residuals]


def _run_layers(model: Model, batch: Batch, layer_count: int, schedule: HookSchedule) -> None:
    network = model.network
    x = network.embed("encoder", batch.inputs, schedule)
    for layer in range(layer_count):
        x, _ = network.run_block(network.blocks["encoder"][layer], layer, x, batch.inputs.layout, schedule)
