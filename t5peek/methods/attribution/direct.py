"""Direct logit attribution: with the final norm's scale fixed, a logit is a sum over the decoder's components."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from t5peek.engine.batching import TokenizedExample
from t5peek.engine.exploration.cache import ActivationCache
from t5peek.engine.exploration.decomposition import ResidualComponents
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host, replicate
from t5peek.methods.attribution.components import Component, list_outputs
from t5peek.nn.config import T5Config
from t5peek.nn.hooks import Site
from t5peek.nn.products import einsum_float32
from t5peek.nn.sublayers import CROSS_ATTENTION, SUBLAYERS, SublayerId
from t5peek.nn.units import get_unit_indices

_FEED_FORWARD = SUBLAYERS["decoder_ff"]
_SPLIT_TOLERANCE = 0.05  # of a head's norm; rounding in bfloat16 is smaller


class DirectAttribution(NamedTuple):
    """The result of `attribute_directly`. All but the first two fields are for one position of the answer.

    Attributes:
        explained_logits: Of the answer's tokens, minus those of any contrasting tokens.
        components: The share of each of `list_direct_components`.
        input_tokens: Each cross-attention head's share, split by the input token whose value carries it.
        attention: Each cross-attention head's pattern.
        neurons: The share of each feed-forward neuron of the decoder.
        neuron_activations: Their values.
    """

    explained_logits: Float[np.ndarray, " positions"]
    components: Float[np.ndarray, "components positions"]
    input_tokens: Float[np.ndarray, "layers heads tokens"]
    attention: Float[np.ndarray, "layers heads tokens"]
    neurons: Float[np.ndarray, "layers d_ff"]
    neuron_activations: Float[np.ndarray, "layers d_ff"]


def list_direct_components(config: T5Config) -> list[Component]:
    """Returns the decoder's embedding, heads and feed-forward sublayers under `config`."""
    outputs = [component for component in list_outputs(config) if component.site.stack == "decoder"]
    return [Component(Site("decoder_embedding", 0, "output")), *outputs]


def attribute_directly(
    model: Model, example: TokenizedExample, position: int, contrast_ids: Mapping[int, int]
) -> tuple[Float[np.ndarray, "positions vocab"], DirectAttribution]:
    """Splits the logits of an answer.

    Args:
        model: The model.
        example: The question and the answer.
        position: Of the answer's token whose logit is also split by input token and by neuron.
        contrast_ids: By position, a token whose logit is subtracted from that of the answer's token.

    Returns:
        The logits of all tokens, and the attribution.
    """
    config = model.config
    layers = range(config.decoder_layers)
    components = list_direct_components(config)
    output_sites = dict.fromkeys(site if head is None else site._replace(name="result") for site, head, _ in components)
    sites = [*output_sites, Site("decoder_final", 0, "norm_scale")]
    sites += [Site(CROSS_ATTENTION.name, layer, name) for layer in layers for name in ("v", "pattern", "head")]
    sites += [Site(_FEED_FORWARD.name, layer, "hidden") for layer in layers]
    batch_logits, cache = model.run_with_cache([example.inputs], [example.target], names_filter=sites)
    logits = batch_logits[0]

    explained_logits = logits[range(len(example.target)), example.target]
    directions = _compute_logit_directions(cache, example.target)
    for contrast_position, contrast_id in contrast_ids.items():
        explained_logits[contrast_position] -= logits[contrast_position, contrast_id]
        directions[contrast_position] -= _compute_logit_directions(cache, [contrast_id])[contrast_position]
    shares = [np.einsum("t...d,td->...t", cache[site][0], directions) for site in output_sites]

    direction = replicate(directions[position], model.mesh)
    activations = np.stack([cache[Site(_FEED_FORWARD.name, layer, "hidden")][0, position] for layer in layers])
    neuron_directions = [_project_to_units(model, SublayerId(_FEED_FORWARD, layer), direction) for layer in layers]
    input_tokens = [_split_by_input_token(model, cache, layer, position, direction) for layer in layers]
    return logits, DirectAttribution(
        explained_logits=explained_logits,
        components=np.vstack(shares),
        input_tokens=np.stack(input_tokens),
        attention=np.stack([cache[Site(CROSS_ATTENTION.name, layer, "pattern")][0, :, position] for layer in layers]),
        neurons=activations * np.stack(neuron_directions),
        neuron_activations=activations,
    )


def find_promoted_tokens(
    model: Model,
    layers: Int[np.ndarray, " neurons"],
    neurons: Int[np.ndarray, " neurons"],
    signs: Float[np.ndarray, " neurons"],
    count: int,
) -> Int[np.ndarray, "neurons count"]:
    """Projects feed-forward neurons of the decoder to the vocabulary (Geva et al. 2022).

    Args:
        model: The model.
        layers: Of the neurons.
        neurons: Their indices in the unpruned model, which `model` must retain.
        signs: Of their activations. A negative one reverses what a neuron promotes.
        count: The number of tokens for each neuron.

    Returns:
        The ids of the tokens whose logits each neuron raises most, the strongest first.
    """
    vectors = []
    for layer, neuron in zip(layers.tolist(), neurons.tolist(), strict=True):
        sublayer_id = SublayerId(_FEED_FORWARD, layer)
        stored_index = get_unit_indices(model.config, model.retained_units, sublayer_id).tolist().index(neuron)
        vectors.append(gather_to_host(model.weights[sublayer_id.output_matrix][:, stored_index], model.mesh))
    names = ["decoder/final_norm", "embedding" if model.config.tied_output else "output"]
    norm, output_matrix = gather_to_host([model.weights[name] for name in names], model.mesh)
    directions = np.array(vectors, np.float32) * signs[:, None].astype(np.float32) * norm
    logits = directions @ output_matrix[: len(model.text.required_tokenizer)].astype(np.float32, copy=False).T
    return np.argsort(-logits, kind="stable")[:, :count]


def _compute_logit_directions(cache: ActivationCache, token_ids: Sequence[int]) -> Float[np.ndarray, "positions d"]:
    """`logit_attrs` is linear, so its values on the unit vectors are the direction that it projects onto."""
    d_model = cache.config.d_model
    basis = np.broadcast_to(
        np.eye(d_model, dtype=np.float32)[:, None, None], (d_model, *cache.target_ids.shape, d_model)
    )
    components = ResidualComponents(basis, list(map(str, range(d_model))), "decoder")
    return cache.logit_attrs(components, [token_ids]).values[:, 0].T


def _split_by_input_token(
    model: Model, cache: ActivationCache, layer: int, position: int, direction: Float[Array, " d_model"]
) -> Float[np.ndarray, "heads tokens"]:
    pattern = cache[Site(CROSS_ATTENTION.name, layer, "pattern")][0, :, position]
    terms = pattern[..., None] * cache[Site(CROSS_ATTENTION.name, layer, "v")][0].swapaxes(0, 1)
    # A mask scales a head's terms. If an intervention replaced the head, none of it comes from the input tokens.
    unedited = terms.sum(axis=1)
    heads = cache[Site(CROSS_ATTENTION.name, layer, "head")][0, position]
    factors = (heads * unedited).sum(axis=1) / np.maximum(np.square(unedited).sum(axis=1), np.finfo(np.float32).tiny)
    errors = np.linalg.norm(heads - factors[:, None] * unedited, axis=1)
    factors[errors > _SPLIT_TOLERANCE * np.linalg.norm(heads, axis=1)] = 0
    head_directions = _project_to_units(model, SublayerId(CROSS_ATTENTION, layer), direction)
    return np.einsum("htk,hk,h->ht", terms, head_directions, factors)


def _project_to_units(model: Model, sublayer_id: SublayerId, direction: Float[Array, " d_model"]) -> np.ndarray:
    """Returns `direction` times the output matrix of `sublayer_id`, for the unpruned model's units."""
    stored = gather_to_host(_multiply(direction, model.weights[sublayer_id.output_matrix]), model.mesh)
    indices = get_unit_indices(model.config, model.retained_units, sublayer_id)
    values = np.zeros((sublayer_id.sublayer.unit_kind.get_unit_count(model.config), *stored.shape[1:]), np.float32)
    values[indices] = stored[: len(indices)]
    return values


@jax.jit
def _multiply(direction: Float[Array, " d_model"], kernel: Float[Array, "d_model *units"]) -> Array:
    return einsum_float32("d,d...->...", direction, kernel)
