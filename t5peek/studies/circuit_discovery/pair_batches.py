"""Divides pairs into stored steps and batches, within the memory that per-edge activations need."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.engine.batching import (
    Batch,
    Buckets,
    TokenizedExample,
    assign_round_robin,
    round_up_length,
    round_up_to_bucket,
    round_up_to_power_of_two,
)
from t5peek.engine.model_spec import ModelSpec
from t5peek.engine.sharding import shard_batch
from t5peek.methods.contrast_pairs import ContrastPair, align_tokens
from t5peek.nn.config import STACKS
from t5peek.studies.circuit_discovery.graph import Graph

PAIRS_PER_STEP = 40
_SHORT_PAIR_TOKENS = 48  # shorter pairs share one length class
_BUCKETS = Buckets(round_up_length, lambda count: round_up_to_bucket(count, per_doubling=8, multiple_of=8))


class PairBatch(NamedTuple):
    """Pairs on the devices.

    A pair has one slot in the encoder and two in the decoder. A group's answers precede its contrasts.

    Attributes:
        clean: With the clean questions. Its `indices` are those of the pairs, in the encoder's slots.
        corrupted: With the corrupted questions, and the same targets.
        alignment: For each packed token of the clean questions, the packed index of its corrupted counterpart.
    """

    clean: Batch
    corrupted: Batch
    alignment: Int[Array, "groups tokens"]


def count_tokens(pair: ContrastPair) -> int:
    """Returns the number of tokens that `pair` has in both stacks."""
    return max(len(pair.clean), len(pair.corrupted)) + len(pair.answer) + len(pair.contrast)


def split_into_steps(pairs: Sequence[ContrastPair]) -> list[list[int]]:
    """Returns the indices into `pairs` of each stored step. They depend on neither the devices nor the order."""

    def get_length_class(index: int) -> int:
        return round_up_to_power_of_two(math.ceil(count_tokens(pairs[index]) / _SHORT_PAIR_TOKENS))

    order = sorted(range(len(pairs)), key=lambda index: (count_tokens(pairs[index]), pairs[index]))
    steps = []
    for _, group in itertools.groupby(order, key=get_length_class):
        members = list(group)
        step_count = math.ceil(len(members) / PAIRS_PER_STEP)
        steps += [members[offset::step_count] for offset in range(step_count)]  # similar totals share a batch shape
    return steps


def check_pair_fits(model: ModelSpec, graph: Graph, pair: ContrastPair, origin: str) -> None:
    """Raises `UserError`, for `origin`, unless the edges of `graph` can be scored on `pair` on a device of `model`."""
    length = count_tokens(pair)
    required_bytes = length * _estimate_token_bytes(model, graph, length, gradients=True)
    free_bytes = _get_batch_bytes(model)
    if required_bytes > free_bytes:
        raise UserError(
            f"{origin}: scoring {graph.edge_count:,} edges on this pair's {length:,} tokens needs "
            f"{required_bytes / 1e9:.3g} GB a device, and {free_bytes / 1e9:.3g} GB are free. Shorten the pair, or set "
            f"{spell_setting('model')} to a smaller or compact model."
        )


def iterate_pair_batches(
    model: ModelSpec, graph: Graph, pairs: Sequence[ContrastPair], *, gradients: bool
) -> Iterator[PairBatch]:
    """Batches the pairs of one step.

    Args:
        model: The devices and their memory.
        graph: Its size limits the tokens in a batch.
        pairs: Of one length class, sorted by length.
        gradients: Whether edges are scored, rather than circuits run.

    Yields:
        Batches of one shape.
    """
    lengths = list(map(count_tokens, pairs))
    planner = model.memory_planner
    usable_bytes = min(planner.device.cache_bytes, _get_batch_bytes(model))
    token_bytes = _estimate_token_bytes(model, graph, max(lengths), gradients=gradients)
    token_budget = min(planner.device.batch_tokens, usable_bytes // token_bytes)
    max_slots = max(token_budget * len(pairs) // sum(lengths), 1)
    group_count = model.batcher.group_count
    batch_count = math.ceil(len(pairs) / (max_slots * group_count))
    shape = (batch_count, group_count, math.ceil(len(pairs) / (batch_count * group_count)))
    assignment = assign_round_robin(np.arange(len(pairs)), shape, alternate_direction=True)

    def build_batches(questions: list[Sequence[int]]) -> Iterator[Batch]:
        examples = [example for pair, ids in zip(pairs, questions, strict=True) for example in pair.list_examples(ids)]
        target_assignment = np.concatenate([2 * assignment, 2 * assignment + 1], axis=-1).clip(min=-1)
        encoder_batches = model.batcher.build_batches(list(map(TokenizedExample, questions)), assignment, _BUCKETS)
        decoder_batches = model.batcher.build_batches(examples, target_assignment, _BUCKETS)
        for encoder_batch, decoder_batch in zip(encoder_batches, decoder_batches, strict=True):
            yield dataclasses.replace(decoder_batch, indices=encoder_batch.indices, inputs=encoder_batch.inputs)

    clean_batches = build_batches([pair.clean for pair in pairs])
    corrupted_batches = build_batches([pair.corrupted for pair in pairs])
    for clean, corrupted in zip(clean_batches, corrupted_batches, strict=True):
        yield PairBatch(clean, corrupted, shard_batch(_align_packed_tokens(pairs, clean), model.mesh))


def _get_batch_bytes(model: ModelSpec) -> int:
    return model.memory_planner.free_bytes * 2 // 3  # as in `MemoryPlanner.count_fitting_tokens`


def _estimate_token_bytes(model: ModelSpec, graph: Graph, length: int, *, gradients: bool) -> int:
    """A token has a vector for each source and, while edges are scored, a gradient for each input."""
    vector_count = max(graph.count_sources(stack) + (graph.count_inputs(stack) if gradients else 0) for stack in STACKS)
    network_bytes = model.memory_planner.estimate_token_bytes(length, gradients=gradients)
    return 4 * model.config.d_model * vector_count + network_bytes


def _align_packed_tokens(pairs: Sequence[ContrastPair], clean: Batch) -> Int[np.ndarray, "groups tokens"]:
    alignment = np.zeros(clean.inputs.ids.shape, np.int32)
    for group_alignment, indices in zip(alignment, clean.indices, strict=True):
        clean_start = 0
        corrupted_start = 0
        for index in indices[indices >= 0]:
            pair = pairs[index]
            positions = align_tokens(pair.corrupted, pair.clean).positions
            group_alignment[clean_start : clean_start + len(pair.clean)] = corrupted_start + positions
            clean_start += len(pair.clean)
            corrupted_start += len(pair.corrupted)
    return alignment
