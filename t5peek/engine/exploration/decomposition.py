"""Splits a cached residual stream into components, and attributes logits to them."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from jaxtyping import Float

from t5peek.common.errors import UserError
from t5peek.common.views.tokens import show_tokens
from t5peek.nn.config import Stack, T5Config
from t5peek.nn.hooks import Site
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, CROSS_ATTENTION, HEADS, SublayerId

if TYPE_CHECKING:
    import pandas as pd

# By sublayer: TransformerLens's labels of the stream that enters it, and of its output.
_LABELS = {
    "encoder": ("pre", "attn_out"),
    "encoder_ff": ("mid", "mlp_out"),
    "decoder": ("pre", "attn_out"),
    "cross": ("mid", "cross_attn_out"),
    "decoder_ff": ("mid2", "mlp_out"),
}


class CachedRun(Protocol):
    """The part of `ActivationCache` that this module reads."""

    config: T5Config
    edited_sites: Collection[Site]

    def __getitem__(self, key: Site) -> np.ndarray: ...
    def has_sublayer(self, sublayer_id: SublayerId) -> bool: ...
    def compute_cross_head_factors(self, layer: int) -> np.ndarray: ...
    def read_weight(self, name: str) -> np.ndarray: ...
    def read_kernel(self, site: Site, matrix: str) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True, eq=False)
class ResidualComponents:
    """Vectors in the residual stream of one stack.

    Attributes:
        values: `[component, batch, position, d_model]`.
        labels: One for each component.
        stack: `encoder` or `decoder`.
    """

    values: Float[np.ndarray, "component batch position d_model"] = dataclasses.field(repr=False)
    labels: list[str]
    stack: Stack


@dataclasses.dataclass(frozen=True, eq=False)
class LogitAttribution:
    """The result of `ActivationCache.logit_attrs`. A notebook shows the first example as coloured tokens.

    Attributes:
        values: `[component, batch, position]`, zero at padding.
        labels: One for each component.
        tokens: For each example, the text of the token whose logit is explained at each position.
    """

    values: Float[np.ndarray, "component batch position"] = dataclasses.field(repr=False)
    labels: list[str]
    tokens: Sequence[Sequence[str]] = dataclasses.field(repr=False)

    @property
    def table(self) -> "pd.DataFrame":
        """The columns `component`, `example`, `position`, `token` and `attribution`, without padding."""
        import pandas as pd  # slow to import, and answering does not need it

        rows = [
            (label, example, position, token, float(values[example, position]))
            for label, values in zip(self.labels, self.values, strict=True)
            for example, tokens in enumerate(self.tokens)
            for position, token in enumerate(tokens)
        ]
        return pd.DataFrame(rows, columns=["component", "example", "position", "token", "attribution"])

    def _repr_html_(self) -> str:
        return show_tokens(self.tokens[0], self.values[:, 0, : len(self.tokens[0])], labels=self.labels).to_html()


def _iterate_sublayers(cache: CachedRun, stack: Stack, layers: Sequence[int]) -> Iterator[SublayerId]:
    for layer in layers:
        yield from filter(cache.has_sublayer, (SublayerId(sublayer, layer) for sublayer in BLOCK_SUBLAYERS[stack]))


def _get_entry_site(cache: CachedRun, stack: Stack, layer: int) -> Site:
    """Returns the site of the stream that enters `layer`, which may be the layer count."""
    first = next(_iterate_sublayers(cache, stack, range(layer, cache.config.get_layer_count(stack))), None)
    return Site(f"{stack}_final", 0, "residual") if first is None else Site.in_sublayer(first, "residual")


def decompose_stream(cache: CachedRun, stack: Stack, layer_count: int) -> ResidualComponents:
    """Returns the terms of the stream of `stack` in `cache` after `layer_count` layers."""
    components = {"embed": cache[Site(f"{stack}_embedding", 0, "output")]}

    def add_edit(site: Site, label: str) -> None:
        if site in cache.edited_sites:
            components[f"{label}_edit"] = cache[site] - sum(components.values())

    for layer in range(layer_count):
        for sublayer_id in _iterate_sublayers(cache, stack, [layer]):
            input_label, output_label = _LABELS[sublayer_id.sublayer.name]
            add_edit(Site.in_sublayer(sublayer_id, "residual"), f"{layer}_{input_label}")
            components[f"{layer}_{output_label}"] = cache[Site.in_sublayer(sublayer_id, "output")]
        add_edit(Site(f"{stack}_ff", layer, "after"), f"{layer}_post")
    is_final = layer_count == cache.config.get_layer_count(stack)
    add_edit(_get_entry_site(cache, stack, layer_count), "final" if is_final else f"{layer_count}_pre")
    return ResidualComponents(np.stack(list(components.values())), list(components), stack)


def accumulate_stream(cache: CachedRun, stack: Stack, layer_count: int, include_mid: bool) -> ResidualComponents:
    """Returns the stream of `stack` in `cache` after 0 to `layer_count` layers, and with `include_mid` inside them."""
    streams = {}
    for layer in range(layer_count):
        streams[f"{layer}_pre"] = cache[_get_entry_site(cache, stack, layer)]
        for sublayer_id in list(_iterate_sublayers(cache, stack, [layer]))[1:] if include_mid else []:
            label = _LABELS[sublayer_id.sublayer.name][0]
            streams[f"{layer}_{label}"] = cache[Site.in_sublayer(sublayer_id, "residual")]
    is_final = layer_count == cache.config.get_layer_count(stack)
    streams["final_post" if is_final else f"{layer_count}_pre"] = cache[_get_entry_site(cache, stack, layer_count)]
    return ResidualComponents(np.stack(list(streams.values())), list(streams), stack)


def compute_head_results(
    heads: Float[np.ndarray, "batch position heads d_kv"], kernel: Float[np.ndarray, "d_model heads d_kv"]
) -> Float[np.ndarray, "batch position heads d_model"]:
    """Returns each of `heads` times its own part of the output projection `kernel`."""
    by_head = heads.reshape(-1, *heads.shape[2:]).swapaxes(0, 1) @ kernel.transpose(1, 2, 0)
    results = by_head.swapaxes(0, 1).reshape(*heads.shape[:3], -1)
    results.flags.writeable = False
    return results


def stack_head_results(cache: CachedRun, stack: Stack, layer_count: int) -> ResidualComponents:
    """Returns the result in `cache` of each head of the first `layer_count` layers of `stack`."""
    attentions = [
        sublayer_id
        for sublayer_id in _iterate_sublayers(cache, stack, range(layer_count))
        if sublayer_id.sublayer.unit_kind is HEADS
    ]
    if not attentions:
        raise UserError(f"The {stack} has no heads before layer {layer_count}. Give a later layer.")
    head_count = cache.config.num_heads
    labels: list[str] = []
    values = np.empty(0, np.float32)
    for index, sublayer_id in enumerate(attentions):
        results = np.moveaxis(cache[Site.in_sublayer(sublayer_id, "result")], 2, 0)
        if index == 0:  # filled in place, which halves the peak memory
            values = np.empty((len(attentions), *results.shape), np.float32)
        values[index] = results
        suffix = "_cross" if sublayer_id.sublayer is CROSS_ATTENTION else ""
        labels += [f"L{sublayer_id.layer}H{head}{suffix}" for head in range(head_count)]
    return ResidualComponents(values.reshape(-1, *values.shape[2:]), labels, stack)


def attribute_logits(
    cache: CachedRun, components: ResidualComponents, directions: Float[np.ndarray, "batch position d_model"]
) -> Float[np.ndarray, "component batch position"]:
    """Returns the contribution of each of `components` of `cache` to the logits whose output rows are `directions`."""
    factors = _compute_final_norm_factors(cache, components.stack)
    if components.values.shape[1:] != factors.shape:
        raise UserError(
            f"components has vectors of shape {components.values.shape[1:]}, and this cache's stream has "
            f"{factors.shape}. Give components of the same cache."
        )
    directions = directions * _get_output_scale(cache.config) * _compute_final_norm_factors(cache, "decoder")
    if components.stack == "decoder":
        return np.einsum("cbtd,btd->cbt", components.values, directions)

    component_count, batch_size = components.values.shape[:2]
    attributions = np.zeros((component_count, *directions.shape[:2]), np.float32)
    patterns, head_directions = _trace_cross_attention(cache, directions)
    for example, position in np.ndindex(batch_size, directions.shape[1]):
        # The gradient of the logit at each input token's final state, with the patterns and the norms fixed.
        gradient = patterns[example, :, position].T @ head_directions[example, position] * factors[example]
        attributions[:, example, position] = (
            components.values[:, example].reshape(component_count, -1) @ gradient.ravel()
        )
    return attributions


def build_lens_table(
    cache: CachedRun, example: int, target: Sequence[int], label_tokens: Callable[[Sequence[int]], Sequence[str]]
) -> "pd.DataFrame":
    """Returns `apply_logit_lens` of the row `example` of `cache`, whose `target` is labelled by `label_tokens`."""
    import pandas as pd  # slow to import, and answering does not need it

    config = cache.config
    output_matrix = read_output_matrix(cache).astype(np.float32, copy=False)
    weight = cache.read_weight("decoder/final_norm") * _get_output_scale(config)
    streams = accumulate_stream(cache, "decoder", config.decoder_layers, include_mid=False)
    positions = np.arange(len(target))
    tables = []
    for label, stream in zip(streams.labels, streams.values[:, example, : len(target)], strict=True):
        scale = np.sqrt(np.square(stream).mean(axis=-1, keepdims=True) + config.norm_epsilon)
        logits = (stream / scale * weight) @ output_matrix.T
        probabilities = np.exp(logits - logits.max(axis=-1, keepdims=True))
        probabilities /= probabilities.sum(axis=-1, keepdims=True)
        columns = {
            "component": label,
            "position": positions,
            "token": label_tokens(logits.argmax(axis=-1).tolist()),
            "probability": probabilities.max(axis=-1),
            "target": label_tokens(target),
            "target_probability": probabilities[positions, target],
            "target_rank": 1 + (logits > logits[positions, target, None]).sum(axis=-1),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def read_output_matrix(cache: CachedRun) -> Float[np.ndarray, "vocab d_model"]:
    """Returns the matrix that gives the logits of the model of `cache`."""
    return cache.read_weight("embedding" if cache.config.tied_output else "output")


def _get_output_scale(config: T5Config) -> float:
    return config.d_model**-0.5 if config.scaled_output else 1.0


def _compute_final_norm_factors(cache: CachedRun, stack: Stack) -> Float[np.ndarray, "batch position d_model"]:
    """Returns what the final norm of `stack` multiplies the stream by, and zero at padding."""
    scale = cache[Site(f"{stack}_final", 0, "norm_scale")]
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0) * cache.read_weight(f"{stack}/final_norm")


def _trace_cross_attention(
    cache: CachedRun, directions: Float[np.ndarray, "batch position d_model"]
) -> tuple[Float[np.ndarray, "batch heads position key"], Float[np.ndarray, "batch position heads d_model"]]:
    """Returns, for the cross-attention heads of all layers, the patterns and `directions` times W_O and W_V."""
    patterns, head_directions = [], []
    for layer in range(cache.config.decoder_layers):
        if not cache.has_sublayer(SublayerId(CROSS_ATTENTION, layer)):
            continue
        site = Site(CROSS_ATTENTION.name, layer, "pattern")
        patterns.append(cache[site] * cache.compute_cross_head_factors(layer)[:, None, None])
        at_heads = np.tensordot(directions, cache.read_kernel(site, "o"), axes=1)
        head_directions.append(compute_head_results(at_heads, cache.read_kernel(site, "v").transpose(2, 0, 1)))
    return np.concatenate(patterns, axis=1), np.concatenate(head_directions, axis=2)
