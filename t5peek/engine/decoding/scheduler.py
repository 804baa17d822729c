"""Continuous batching: assigns examples to the rows of a `DecodingState`, and applies the stopping rules.

A finished row goes to the next example, so the pool stays full and keeps its shape. On a CPU the host runs each
step, and the pool shrinks once no examples are left. On an accelerator the loop runs on the devices, and returns only
when rows are needed for waiting examples. Every host sees the same tokens, and so makes the same decisions.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from t5peek.common.errors import UserError
from t5peek.engine.batching import (
    Batch,
    TokenizedExample,
    get_lengths,
    pad_sequences,
    round_up_length,
    round_up_to_power_of_two,
)
from t5peek.engine.decoding.state import DecodingState, allocate_caches, resize_caches, write_cache_rows
from t5peek.engine.decoding.step import decode_step, run_decoding_loop
from t5peek.engine.model_spec import ModelSpec
from t5peek.engine.sharding import shard_batch
from t5peek.engine.single_example import USUAL_INPUT_LENGTH
from t5peek.engine.teacher_forcing import BatchOutput, ForwardOutput
from t5peek.nn.hooks import HookList, HookSchedule, Interventions
from t5peek.nn.layers import KVCache
from t5peek.nn.layout import Layout, derive_example_seeds
from t5peek.nn.network import T5, CrossAttentionCache

_INITIAL_CACHE_LENGTH = 32  # caches double from this when they must
_MANY_EXAMPLES = 512  # above this, reading a longer cache at each step costs more than copying it once
_STEPS_BETWEEN_CHECKS = 4  # of a `StoppingCriterion`, which runs on the host, while the loop is on the devices
_MIN_FUSED_ROWS = 64  # an accelerator decodes these as fast as one, and each pool size is a compilation

_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_COARSE_ROW_BUCKETS = (16, 64, 256, 1024)  # for compact models, which compile each shape for every layer width
_MIN_ROWS = 4  # below this a step only reads weights, and a smaller pool would cost a compilation

# From an example's index and its answer so far, whether to stop decoding it.
StoppingCriterion = Callable[[int, list[int]], bool]


class _PoolShape(NamedTuple):
    rows: int  # in each group
    input_length: int
    answer_length: int


def _round_up_rows(row_count: int, buckets: Sequence[int] = _ROW_BUCKETS) -> int:
    return next((size for size in buckets if size >= row_count), buckets[-1])


class DecodingScheduler:
    """Decodes examples greedily. Call `add_batch` for each encoded batch, from short inputs to long, then `finish`.

    Args:
        spec: The model's mesh, memory and special ids.
        network: Its weights.
        examples: All examples, which the batches' indices refer to.
        max_tokens: The longest answer.
        interventions: Applied at every step.
        should_stop: Ends an answer before its end token.
        on_finished: Called with the number of newly finished answers.
    """

    def __init__(
        self,
        spec: ModelSpec,
        network: T5,
        examples: Sequence[TokenizedExample],
        *,
        max_tokens: int,
        interventions: Interventions = (),
        should_stop: StoppingCriterion | None = None,
        on_finished: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._mesh = spec.mesh
        self._planner = spec.memory_planner
        self._special_ids = spec.text.special_ids
        self._network = network
        self._interventions = HookList.from_pairs(interventions)
        self._schedule = HookSchedule(network.config, interventions)
        self._is_fused = spec.memory_planner.device.fuses_layers
        # Fused, one call handles the caches of all layers. Otherwise the layers share a smaller program.
        layer_count = network.config.decoder_layers
        self._layer_groups = (
            [slice(0, layer_count)] if self._is_fused else [slice(i, i + 1) for i in range(layer_count)]
        )
        self._examples = examples
        self._max_tokens = max_tokens
        self._should_stop = should_stop
        self._on_finished = on_finished

        # These have an extra last entry for the empty rows, whose example index is -1.
        self._answers = np.full((len(examples) + 1, max_tokens), self._special_ids.pad, np.int32)
        self._answer_lengths = np.zeros(len(examples) + 1, np.int32)
        self._input_lengths = np.append(get_lengths(examples)[:, 0], 0)
        self._seeds = np.zeros((len(examples) + 1, 2), np.uint32)

        shares_shape = len(examples) <= (_MANY_EXAMPLES if self._is_fused else 1)  # with other small calls
        min_input_length = USUAL_INPUT_LENGTH if shares_shape else 16
        self._max_input_length = max(min_input_length, round_up_length(int(self._input_lengths.max())))
        input_length = _INITIAL_CACHE_LENGTH // 2 if len(examples) > _MANY_EXAMPLES else _INITIAL_CACHE_LENGTH
        if self._is_fused:  # each shape costs a compilation of the whole decoder
            input_length = self._planner.device.short_length
        self._shape = _PoolShape(0, min(input_length, self._max_input_length), min(max_tokens, _INITIAL_CACHE_LENGTH))
        self._row_examples = np.full((spec.mesh.shape["data"], 0), -1)
        self._cross_caches: list[KVCache | None] = []
        self._self_caches: list[KVCache | None] = []

    def add_batch(self, batch: Batch, output: BatchOutput) -> None:
        """Gives each example of `batch` a row, with its keys and values from `output`. Decodes until rows are free."""
        is_waiting = batch.indices >= 0
        members = batch.indices[is_waiting]
        inputs = [self._examples[index].inputs for index in members.tolist()]
        self._seeds[members] = derive_example_seeds(pad_sequences(inputs, self._max_input_length))
        if output.scores is not None:
            greedy_ids = np.asarray(output.scores.greedy_ids)[is_waiting]
            is_waiting[batch.indices >= 0] = ~self._accept_forced_tokens(members, greedy_ids)
        if not is_waiting.any():
            return
        batch_length = round_up_to_power_of_two(batch.inputs.layout.token_mask.shape[-1])
        input_length = max(self._shape.input_length, min(batch_length, self._max_input_length))
        useful_rows = _round_up_rows(math.ceil(len(self._examples) / len(self._row_examples)))
        if self._is_fused:
            useful_rows = max(useful_rows, _MIN_FUSED_ROWS)
        cache_length = input_length + self._max_tokens
        fitting_rows = self._planner.choose_decode_rows(cache_length, gradients=bool(output.measurements))
        row_count = max(size for size in _ROW_BUCKETS if size <= min(useful_rows, fitting_rows))
        while self._count_active_rows() > row_count:
            self._decode(row_count)
        self._resize(_PoolShape(row_count, input_length, self._choose_answer_length(batch.indices[is_waiting])))

        self._admit(batch.indices, is_waiting, output.forward)
        while is_waiting.any():
            required_rows = min(int(is_waiting.sum(axis=1).max()), math.ceil(row_count / 2))
            self._decode(row_count - required_rows)
            self._admit(batch.indices, is_waiting, output.forward)

    def finish(self) -> Int[np.ndarray, "examples max_tokens"]:
        """Decodes the remaining rows, and returns each answer, padded. It lacks an end token if it was stopped."""
        buckets = _COARSE_ROW_BUCKETS if self._planner.retained_units else _ROW_BUCKETS
        idle_row_steps = 0
        while active_count := self._count_active_rows():
            row_count = min(_round_up_rows(max(active_count, _MIN_ROWS), buckets), self._shape.rows)
            # Copying a row costs about as much as decoding it once, so this waits until idle rows have cost as much.
            idle_row_steps += self._shape.rows - row_count
            if idle_row_steps >= row_count and not self._is_fused:
                self._resize(self._shape._replace(rows=row_count))
                idle_row_steps = 0
            self._decode(0)
        return self._answers[:-1]

    def _admit(self, indices: np.ndarray, is_waiting: np.ndarray, forward: ForwardOutput) -> None:
        """Moves waiting examples into the empty rows of their groups, and clears their entries of `is_waiting`."""
        destinations = np.full(is_waiting.shape, self._shape.rows, np.int32)
        for group, row_examples in enumerate(self._row_examples):
            free_rows = np.flatnonzero(row_examples < 0)
            slots = np.flatnonzero(is_waiting[group])[: len(free_rows)]
            row_examples[free_rows[: len(slots)]] = indices[group, slots]
            destinations[group, slots] = free_rows[: len(slots)]
        is_admitted = destinations < self._shape.rows
        if not is_admitted.any():
            return
        is_waiting &= ~is_admitted
        rows = shard_batch(destinations, self._mesh)
        for pool, source in ((self._cross_caches, forward.cross_cache.layers), (self._self_caches, forward.caches)):
            if isinstance(source, Sequence):  # a batch without targets has no self-attention caches
                for layers in self._layer_groups:
                    pool[layers] = write_cache_rows(pool[layers], source[layers], rows)

    def _accept_forced_tokens(self, examples: np.ndarray, greedy_ids: np.ndarray) -> np.ndarray:
        """Teacher forcing equals greedy decoding up to and including the first token that differs from the target."""
        targets = [self._examples[index].target for index in examples.tolist()]
        matching_counts = (greedy_ids == pad_sequences(targets, greedy_ids.shape[1])).cumprod(axis=1).sum(axis=1)
        return self._extend_answers(examples, greedy_ids, np.minimum(matching_counts + 1, list(map(len, targets))))

    def _extend_answers(self, examples: np.ndarray, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Copies new `tokens`, `[examples, positions]`, up to `lengths` or an answer's end. Returns which ended."""
        tokens = tokens[:, : self._max_tokens]
        positions = np.arange(tokens.shape[1])
        is_new = (positions >= self._answer_lengths[examples, None]) & (positions < lengths[:, None])
        is_last = is_new & (self._special_ids.is_eos(tokens) | (positions == self._max_tokens - 1))
        if self._should_stop is not None:
            answers = np.where(is_new, tokens, self._answers[examples, : len(positions)])
            for row, position in zip(*np.nonzero(is_new & (tokens < self._network.config.vocab_size)), strict=True):
                if not is_last[row, : position + 1].any():
                    is_last[row, position] = self._should_stop(examples[row], answers[row, : position + 1].tolist())
        is_new &= is_last.cumsum(axis=1) - is_last == 0
        if (tokens[is_new] >= self._network.config.vocab_size).any():
            raise UserError("The model's logits are not finite. Check the weights, the mask and any interventions.")
        rows, columns = np.nonzero(is_new)
        self._answers[examples[rows], columns] = tokens[rows, columns]
        self._answer_lengths[examples] += is_new.sum(axis=1)
        is_finished = is_last.any(axis=1)
        self._on_finished(int(is_finished.sum()))
        return is_finished

    def _count_active_rows(self) -> int:
        """Returns the count in the fullest group."""
        return int((self._row_examples >= 0).sum(axis=1).max())

    def _choose_answer_length(self, examples: np.ndarray) -> int:
        """Returns a cache length with room for the next token of `examples`."""
        required_length = int(self._answer_lengths[examples].max()) + 1
        if required_length <= self._shape.answer_length:
            return self._shape.answer_length
        growth = 2 if self._is_fused else 1  # each length is a compilation of the whole decoder
        return min(growth * round_up_to_power_of_two(required_length), self._max_tokens)

    def _resize(self, shape: _PoolShape) -> None:
        if shape == self._shape:
            return
        added_rows = max(shape.rows - self._shape.rows, 0)
        row_examples = np.pad(self._row_examples, [(0, 0), (0, added_rows)], constant_values=-1)
        source_rows = np.argsort(row_examples < 0, axis=1, kind="stable")[:, : shape.rows]
        self._row_examples = np.take_along_axis(row_examples, source_rows, axis=1)
        self._shape = shape
        rows = shard_batch(source_rows.astype(np.int32), self._mesh)
        for pool, length, module in (
            (self._cross_caches, shape.input_length, "cross_attention"),
            (self._self_caches, shape.answer_length, "self_attention"),
        ):
            attentions = [getattr(block, module) for block in self._network.blocks["decoder"]]
            for layers in self._layer_groups:  # in place, so that the old pool is freed as the new one grows
                if pool[layers]:
                    pool[layers] = resize_caches(pool[layers], rows, length=length, mesh=self._mesh)
                else:
                    pool += allocate_caches(attentions[layers], shape.rows, length, self._mesh)

    def _build_state(self) -> DecodingState:
        examples = self._row_examples
        lengths = self._answer_lengths[examples]
        last_tokens = np.where(lengths > 0, self._answers[examples, lengths - 1], self._special_ids.decoder_start)
        input_mask = np.arange(self._shape.input_length) < self._input_lengths[examples][..., None]
        tokens, positions, seeds, token_mask, input_mask = shard_batch(
            (last_tokens.astype(np.int32), lengths, self._seeds[examples], (examples >= 0)[..., None], input_mask),
            self._mesh,
        )
        layout = Layout(token_mask=token_mask, start_positions=positions, seeds=seeds, mesh=self._mesh)
        return DecodingState(tokens, layout, CrossAttentionCache(self._cross_caches, input_mask), self._self_caches)

    def _decode(self, max_active_rows: int) -> None:
        """Runs one step or, fused, as many as leave at most `max_active_rows` unfinished rows in each group."""
        self._resize(self._shape._replace(answer_length=self._choose_answer_length(self._row_examples)))
        state = self._build_state()
        if self._is_fused:
            self._self_caches, *outputs = run_decoding_loop(
                state.caches,
                state._replace(caches=[]),
                self._network,
                self._interventions,
                np.int32(max_active_rows),
                np.int32(self._max_tokens),
                np.int32(self._max_tokens if self._should_stop is None else _STEPS_BETWEEN_CHECKS),
                self._shape.answer_length,
                self._special_ids,
            )
            tokens, lengths = jax.device_get(outputs)
        else:
            state, next_tokens = decode_step(self._network, self._schedule, state)
            self._self_caches = state.caches
            lengths = self._answer_lengths[self._row_examples] + 1
            tokens = np.broadcast_to(np.asarray(next_tokens)[..., None], (*lengths.shape, int(lengths.max())))
        is_occupied = self._row_examples >= 0
        examples = self._row_examples[is_occupied]
        is_finished = self._extend_answers(examples, tokens[is_occupied], lengths[is_occupied])
        self._row_examples[is_occupied] = np.where(is_finished, -1, examples)
