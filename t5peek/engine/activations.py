"""Reads selected states of the residual stream, over many examples."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5peek.common.errors import UserError
from t5peek.common.progress import create_progress_bar
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host
from t5peek.engine.teacher_forcing import run_forward
from t5peek.nn.capture import CaptureActivation, capture_activations
from t5peek.nn.hooks import Interventions, Site
from t5peek.nn.layout import Layout

__all__ = ["ActivationIndex", "CaptureActivation", "capture_activations", "read_states"]


class ActivationIndex(NamedTuple):
    """Selects states of the residual stream.

    Attributes:
        site: A site whose last axis is `d_model`.
        examples: The example of each state.
        positions: Its token. None selects the mean over the example's tokens.
    """

    site: Site
    examples: Int[np.ndarray, " states"]
    positions: Int[np.ndarray, " states"] | None = None


def read_states(
    model: Model,
    examples: Sequence[TokenizedExample],
    indices: Sequence[ActivationIndex],
    variants: Sequence[Interventions],
    description: str,
) -> list[list[Float[np.ndarray, "states d_model"]]]:
    """Reads selected states under several sets of interventions. Only the selected examples are run.

    Args:
        model: The model.
        examples: They need targets only if a site is in the decoder.
        indices: The states to read.
        variants: The interventions of each pass. Passes that involve only the decoder share one encoding.
        description: For the progress bar.

    Returns:
        For each of `variants`, for each of `indices`: `[states, d_model]`.
    """
    selected = np.unique(np.concatenate([index.examples for index in indices]))
    states = [
        [np.zeros((len(index.examples), model.config.d_model), np.float32) for index in indices] for _ in variants
    ]
    sites = [index.site for index in indices]
    edited_sites = [site for interventions in variants for site, _ in interventions]
    shares_encoding = all(site.stack == "decoder" for site in sites + edited_sites)
    variants = [model.place_interventions(None, interventions) for interventions in variants]

    with create_progress_bar(description, len(selected), "input") as progress:
        for batch in model.iterate_batches([examples[index] for index in selected]):
            filled_slots = np.flatnonzero(batch.indices >= 0)
            slot_by_example = np.full(len(examples), -1)
            slot_by_example[selected[batch.indices.flat[filled_slots]]] = filled_slots
            cross_cache = None
            for interventions, variant_states in zip(variants, states, strict=True):
                run = functools.partial(run_forward, model.network, batch, cross_cache=cross_cache)
                forward, activations = capture_activations(run, model.config, sites, interventions)
                cross_cache = forward.cross_cache if shares_encoding else None
                del forward
                for index, values in zip(indices, variant_states, strict=True):
                    rows = np.flatnonzero(slot_by_example[index.examples] >= 0)
                    slots = np.divmod(slot_by_example[index.examples[rows]], batch.indices.shape[1])
                    activation = activations[index.site]
                    if index.positions is None:
                        layout = batch.get_layout(index.site.token_stack)
                        values[rows] = gather_to_host(_average_tokens(activation, layout), model.mesh)[slots]
                    else:
                        values[rows] = gather_to_host(activation, model.mesh)[(*slots, index.positions[rows])]
            progress.update(len(filled_slots))
    if not all(np.isfinite(values).all() for variant_states in states for values in variant_states):
        raise UserError("The model's states are not finite. Check the weights.")
    return states


@jax.jit
def _average_tokens(padded: Array, layout: Layout) -> Float[Array, "groups examples d_model"]:
    return padded.sum(axis=2) / jnp.maximum(layout.token_mask.sum(axis=2), 1)[..., None]
