"""Decodes the nodes of a trie for a pool of prompts, in any order, each from its ancestors' keys and values."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5peek.common.errors import UserError
from t5peek.engine.batching import Batch, round_up_to_power_of_two
from t5peek.engine.candidate_search.trie import Trie
from t5peek.engine.model import Model
from t5peek.engine.process import release_freed_memory
from t5peek.engine.sharding import replicate, shard_batch
from t5peek.nn.compilation import jit_program
from t5peek.nn.hooks import HookSchedule
from t5peek.nn.layers import Attention, KVCache, ResidualStream
from t5peek.nn.layout import Layout, get_batch_sharding, take_in_groups, take_rows
from t5peek.nn.network import CrossAttentionCache, PackedSequences, Unembedding

MIN_ROWS = 16  # below this a step only reads weights
_MAX_ROWS = 4096


def rank_within_groups(keys: np.ndarray) -> np.ndarray:
    """Returns each item's index among the items with the same key. `keys` is sorted."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


class _RowAssignment(NamedTuple):
    """The group and row on the devices of each node of one step."""

    groups: np.ndarray
    rows: np.ndarray
    row_count: int
    mesh: jax.sharding.Mesh

    def scatter(self, values: np.ndarray) -> Int[Array, "groups rows *rest"]:
        padded = np.zeros((self.mesh.shape["data"], self.row_count, *values.shape[1:]), np.int32)
        padded[self.groups, self.rows] = values
        return shard_batch(padded, self.mesh)

    def gather_log_probs(self, values: Float[Array, "groups rows *rest"]) -> np.ndarray:
        log_probs = np.asarray(values)[self.groups, self.rows]
        if not np.isfinite(log_probs).all():
            raise UserError("The model's logits are not finite. Check the weights and the mask.")
        return log_probs

    def create_layout(self, depths: np.ndarray) -> Layout:
        shape = self.mesh.shape["data"], self.row_count
        token_mask, seeds = shard_batch((np.ones((*shape, 1), bool), np.zeros((*shape, 2), np.uint32)), self.mesh)
        return Layout(token_mask=token_mask, start_positions=self.scatter(depths), seeds=seeds, mesh=self.mesh)


class NodeExpander:
    """Decodes one token in each row, for any node of any example, and stores its keys, values and state in a slot.

    The methods take parallel arrays of groups, examples and nodes, sorted by group.

    Attributes:
        max_rows: The most nodes of a group in one step.
    """

    def __init__(self, model: Model, schedule: HookSchedule, pool: Sequence[Batch], trie: Trie) -> None:
        self._model = model
        self._schedule = schedule
        self._trie = trie
        self._shortlist = replicate(trie.shortlist, model.mesh)
        layers, token_masks = zip(*(model.network.encode(batch.inputs, schedule) for batch in pool), strict=True)
        joined_layers = [_concatenate_examples(caches) for caches in zip(*layers, strict=True)]
        self._cross_cache = CrossAttentionCache(joined_layers, _concatenate_examples(token_masks))
        self._seeds = _concatenate_examples(tuple(batch.inputs.layout.seeds for batch in pool))
        group_count, example_count, input_length = self._cross_cache.token_mask.shape

        planner = model.memory_planner
        row_bytes = (input_length + trie.paths.shape[1]) * planner.cached_token_bytes
        # A step copies each row's keys and values for one layer at a time, which long prompts make large.
        copied_bytes = planner.device.cache_bytes * model.config.decoder_layers // 8
        fitting_rows = min(planner.free_bytes // 8, copied_bytes) // row_bytes
        row_limit = max(min(fitting_rows, 4 * planner.device.decode_rows, _MAX_ROWS), 1)
        self.max_rows = round_up_to_power_of_two(row_limit + 1) // 2

        self._slot_by_node = np.zeros((group_count, example_count, trie.size), np.int32)
        self._used_slot_count = 0
        self._store = [self._create_empty_store(block.self_attention) for block in model.network.blocks["decoder"]]
        self._states = jnp.zeros((group_count, 0, model.config.d_model), device=get_batch_sharding(model.mesh))

    def expand_nodes(
        self, groups: np.ndarray, examples: np.ndarray, nodes: np.ndarray
    ) -> Float[np.ndarray, "nodes shortlist"]:
        """Returns the log-probability of each token after each node, under a softmax over the shortlist."""
        log_probs = np.zeros((len(nodes), len(self._trie.shortlist)), np.float32)
        for is_selected, rows in self._split_into_steps(groups):
            states, layout = self._decode_nodes(rows, examples[is_selected], nodes[is_selected])
            values = _compute_shortlist_log_probs(self._model.network.unembedding, states, self._shortlist, layout)
            log_probs[is_selected] = rows.gather_log_probs(values)
        return log_probs

    def compute_shortlist_mass(
        self, groups: np.ndarray, examples: np.ndarray, nodes: np.ndarray
    ) -> Float[np.ndarray, " nodes"]:
        """Returns the log-probability, over all tokens, that the token after each expanded node is on the shortlist."""
        log_masses = np.zeros(len(nodes), np.float32)
        slots = self._slot_by_node[groups, examples, nodes]
        for is_selected, rows in self._split_into_steps(groups):
            states = take_rows(self._states, rows.scatter(slots[is_selected]))
            layout = rows.create_layout(self._trie.depths[nodes[is_selected]])
            values = _compute_shortlist_mass(self._model.network.unembedding, states, self._shortlist, layout)
            log_masses[is_selected] = rows.gather_log_probs(values)
        return log_masses

    def _create_empty_store(self, attention: Attention | None) -> KVCache | None:
        if attention is None:
            return None
        mesh = self._model.mesh
        shape = (mesh.shape["data"], 0, *attention.k.shape[:2])
        empty = jnp.zeros(shape, attention.k.dtype, device=get_batch_sharding(mesh, model_axis=2))
        return KVCache(empty, empty)

    def _split_into_steps(self, groups: np.ndarray) -> Iterator[tuple[np.ndarray, _RowAssignment]]:
        rows = rank_within_groups(groups)
        while (remaining_count := int(rows.max()) + 1) > 0:
            row_count = round_up_to_power_of_two(remaining_count)
            if row_count > 4 * MIN_ROWS and 4 * remaining_count < 3 * row_count:  # a further step costs less
                row_count //= 2
            row_count = min(max(row_count, MIN_ROWS), self.max_rows)
            is_selected = (rows >= 0) & (rows < row_count)
            yield is_selected, _RowAssignment(groups[is_selected], rows[is_selected], row_count, self._model.mesh)
            rows = rows - row_count

    def _grow_store(self) -> None:
        slot_count = max(2 * self._states.shape[1], 8 * self.max_rows)
        for layer in range(len(self._store)):  # in place, so that only one layer is in memory twice
            self._store[layer] = jax.block_until_ready(_pad_slots(self._store[layer], slot_count))
            release_freed_memory()
        self._states = _pad_slots(self._states, slot_count)

    def _decode_nodes(
        self, rows: _RowAssignment, examples: np.ndarray, nodes: np.ndarray
    ) -> tuple[ResidualStream, Layout]:
        trie = self._trie
        if self._used_slot_count + rows.row_count > self._states.shape[1]:
            self._grow_store()
        row_examples = rows.scatter(examples)
        seeds = take_rows(self._seeds, row_examples)  # for interventions that draw at random
        layout = dataclasses.replace(rows.create_layout(trie.depths[nodes]), seeds=seeds)
        ancestor_slots = rows.scatter(self._slot_by_node[rows.groups[:, None], examples[:, None], trie.paths[nodes]])
        cross_layers: Any = _LazyLayers(take_rows, self._cross_cache.layers, row_examples)
        cross_cache = CrossAttentionCache(cross_layers, take_rows(self._cross_cache.token_mask, row_examples))
        caches: Any = _LazyLayers(_gather_ancestors, self._store, ancestor_slots)
        inputs = PackedSequences(rows.scatter(trie.tokens[nodes]), layout)
        states, caches = self._model.network.decode(inputs, self._schedule, cross_cache, caches)

        first_slot = np.int32(self._used_slot_count)
        self._store = [
            _store_last_token(store, cache, layout.start_positions, first_slot)
            for store, cache in zip(self._store, caches, strict=True)
        ]
        self._states = _write_slots(self._states, states, first_slot)
        self._slot_by_node[rows.groups, examples, nodes] = first_slot + rows.rows
        self._used_slot_count += rows.row_count
        return states, layout


@dataclasses.dataclass(frozen=True)
class _LazyLayers:
    """Gathers a layer's rows when the decoder reaches it, so that only one layer's are in memory."""

    gather: Callable[[Any, Array], KVCache]
    layers: Any
    index: Array

    def __getitem__(self, layer: int) -> KVCache:
        return self.gather(self.layers[layer], self.index)


@jax.jit
def _concatenate_examples(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *trees)


@jax.jit
def _gather_ancestors(store: KVCache, slots: Int[Array, "groups rows depth"]) -> KVCache:
    return jax.tree.map(lambda values: take_in_groups(values, slots).swapaxes(2, 3), store)


@functools.partial(jax.jit, donate_argnums=0)
def _store_last_token(store: KVCache, cache: KVCache, depths: Int[Array, "groups rows"], first_slot: Array) -> KVCache:
    def store_array(slots: Array, values: Array) -> Array:
        last_token = jnp.take_along_axis(values, depths[..., None, None, None], axis=3)[:, :, :, 0]
        return _write_slots(slots, last_token, first_slot)

    return jax.tree.map(store_array, store, cache)


@functools.partial(jax.jit, donate_argnums=0)
def _write_slots(slots: Array, values: Array, first_slot: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(slots, values, first_slot, axis=1)


@functools.partial(jax.jit, static_argnums=1)
def _pad_slots(store: Any, slot_count: int) -> Any:
    def pad_array(values: Array) -> Array:
        return jnp.pad(values, [(0, 0), (0, slot_count - values.shape[1]), *[(0, 0)] * (values.ndim - 2)])

    return jax.tree.map(pad_array, store)


@jit_program
def _compute_shortlist_log_probs(
    unembedding: Unembedding, states: ResidualStream, shortlist: Array, layout: Layout
) -> Array:
    return layout.replicate(jax.nn.log_softmax(unembedding(states, layout, shortlist)))


@jit_program
def _compute_shortlist_mass(
    unembedding: Unembedding, states: ResidualStream, shortlist: Array, layout: Layout
) -> Array:
    logits = unembedding(states, layout)
    return layout.replicate(jax.nn.logsumexp(logits[..., shortlist], axis=-1) - jax.nn.logsumexp(logits, axis=-1))
