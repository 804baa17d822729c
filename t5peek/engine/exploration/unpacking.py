"""Converts between the engine's packed activations and the `[batch, position, ...]` arrays that users see.

This runs on the host, where a new length needs no compilation.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from t5peek.engine.batching import TokenizedExample, get_lengths
from t5peek.engine.model_spec import ModelSpec
from t5peek.nn.config import STACKS, Stack, T5Config
from t5peek.nn.hooks import ATTENTION_MATRICES, Site
from t5peek.nn.sublayers import CROSS_ATTENTION, HEADS, SUBLAYERS, SublayerId


class PackedActivation(NamedTuple):
    """One batch's activation at a site.

    Attributes:
        indices: The `indices` of the `Batch`.
        values: As the network has it; see `Site`.
    """

    indices: Int[np.ndarray, "groups examples"]
    values: np.ndarray


def get_key_stack(site: Site) -> Stack:
    """Returns the stack whose tokens are the keys of the attention sublayer that has `site`."""
    return "encoder" if site.sublayer == CROSS_ATTENTION.name else site.stack


def _get_feature_shape(config: T5Config, site: Site) -> tuple[int, ...]:
    if site.unit_kind is HEADS:
        return config.num_heads, config.d_model if site.name == "result" else config.d_kv
    if site.unit_kind is not None:
        return (config.d_ff,)
    return (1 if site.name == "norm_scale" else config.d_model,)


class Unpacker:
    """Unpacks and packs the activations of some examples. Units have their indices in the unpruned model.

    Args:
        spec: The model.
        examples: The rows of the unpacked arrays, in order.

    Attributes:
        lengths: By stack, each example's number of tokens.
    """

    def __init__(self, spec: ModelSpec, examples: Sequence[TokenizedExample]) -> None:
        self._spec = spec
        self.lengths = dict(zip(STACKS, get_lengths(examples).T.tolist(), strict=True))
        self._max_lengths = {stack: max(lengths) for stack, lengths in self.lengths.items()}

    def get_shape(self, site: Site) -> tuple[int, ...]:
        """Returns the shape of the unpacked activation at `site`."""
        config, row_count = self._spec.config, len(self.lengths["encoder"])
        length = self._max_lengths[site.token_stack]
        if site.name in ATTENTION_MATRICES:
            return row_count, config.num_heads, length, self._max_lengths[get_key_stack(site)]
        return row_count, length, *_get_feature_shape(config, site)

    def unpack(self, site: Site, batches: Sequence[PackedActivation]) -> np.ndarray:
        """Returns the activation at `site`, from its `batches`, with zeros at padding and for pruned units.

        Scores are minus infinity at the keys that a token cannot attend to. The result may be a view of a batch.
        """
        shape = self.get_shape(site)
        if shape[0] == 1 and site.name != "scores" and self._get_retained_units(site) is None:
            _, packed_region, _ = next(self._iterate_regions(site, batches[0].indices))
            return batches[0].values[packed_region][None]
        unpacked = np.zeros(shape, np.float32)
        for indices, values in batches:
            for row, packed_region, region in self._iterate_regions(site, indices):
                unpacked[row][region] = values[packed_region]
        if site.name == "scores":
            self._mask_scores(site, unpacked)
        return unpacked

    def unpack_tokens(self, stack: Stack, batch: PackedActivation, unpacked: np.ndarray) -> None:
        """Copies `batch`, which has any features for each token of `stack`, into its rows of `unpacked`."""
        for row, packed_region, region in self._iterate_regions(Site(f"{stack}_final", 0, "output"), batch.indices):
            unpacked[row][region] = batch.values[packed_region]

    def pack(self, site: Site, unpacked: np.ndarray, batch: PackedActivation) -> np.ndarray:
        """Returns the `values` of `batch` at `site`, with every token's replaced by that in `unpacked`."""
        values = batch.values.copy()
        for row, packed_region, region in self._iterate_regions(site, batch.indices):
            values[packed_region] = unpacked[row][region]
        return values

    def _get_retained_units(self, site: Site) -> np.ndarray | None:
        if site.unit_kind is None:
            return None
        return self._spec.retained_units.get(SublayerId(SUBLAYERS[site.sublayer], site.layer).weight_prefix)

    def _iterate_regions(self, site: Site, indices: np.ndarray) -> Iterator[tuple[int, tuple, tuple]]:
        """Yields each example's row, the index of its entries in the packed array, and their index in that row."""
        retained = self._get_retained_units(site)
        units = slice(None) if retained is None else retained
        stored_units = slice(None if retained is None else len(retained))  # padding units come last
        for group, rows in enumerate(indices.tolist()):
            start = 0
            for slot, row in enumerate(rows):
                if row < 0:
                    continue
                length = self.lengths[site.token_stack][row]
                if site.name in ATTENTION_MATRICES:
                    matrix = slice(length), slice(self.lengths[get_key_stack(site)][row])
                    yield row, (group, slot, stored_units, *matrix), (units, *matrix)
                else:
                    yield row, (group, slice(start, start + length), stored_units), (slice(length), units)
                start += length

    def _mask_scores(self, site: Site, scores: np.ndarray) -> None:
        is_causal = get_key_stack(site) == "decoder"
        keys = np.arange(scores.shape[3])
        lengths = zip(self.lengths[site.stack], self.lengths[get_key_stack(site)], strict=True)
        for row_scores, (query_count, key_count) in zip(scores, lengths, strict=True):
            is_hidden = keys > np.arange(query_count)[:, None] if is_causal else keys >= key_count
            np.copyto(row_scores[:, :query_count], -np.inf, where=is_hidden)
