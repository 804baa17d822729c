"""Packs examples into batches with little padding and few distinct shapes, since each shape is compiled."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from t5peek.engine.memory import MAX_PADDING_RATIO
from t5peek.engine.sharding import shard_batch
from t5peek.nn.config import Stack
from t5peek.nn.layout import Layout, derive_example_seeds
from t5peek.nn.network import PackedSequences
from t5peek.tokenization.tokenizer import SpecialIds

Assignment = Int[np.ndarray, "batches groups examples"]  # indices into a list of examples; -1 is an empty slot


class TokenizedExample(NamedTuple):
    """One example's input and target token ids, each with its end token."""

    inputs: Sequence[int]
    target: Sequence[int] = ()

    @property
    def seed(self) -> UInt32[np.ndarray, " 2"]:
        """The key of the example's random draws, which depends only on `inputs`."""
        return derive_example_seeds(np.array(self.inputs, np.uint32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Examples on the devices.

    Attributes:
        indices: `[groups, examples]`, into the caller's examples; -1 is an empty slot.
        inputs: Of the encoder.
        decoder_inputs: The targets shifted right by one token, or None without targets.
        targets: `[groups, tokens]`, in the layout of `decoder_inputs`.
    """

    indices: Int[np.ndarray, "groups examples"]
    inputs: PackedSequences
    decoder_inputs: PackedSequences | None = None
    targets: Int[Array, "groups tokens"] | None = None

    @property
    def decoder_layout(self) -> Layout:
        """The layout of `decoder_inputs`, which the batch must have."""
        assert self.decoder_inputs is not None
        return self.decoder_inputs.layout

    def get_layout(self, stack: Stack) -> Layout:
        """Returns the layout of the tokens that enter `stack`."""
        return self.inputs.layout if stack == "encoder" else self.decoder_layout


class Buckets(NamedTuple):
    """Rounds a batch's sizes up. Coarser buckets mean fewer compilations and more padding.

    Attributes:
        round_length: From the longest sequence's length to the padded length.
        round_token_count: From the most tokens in a group to the packed size. None makes room for all padded tokens.
    """

    round_length: Callable[[int], int]
    round_token_count: Callable[[int], int] | None = None

    @classmethod
    def fix_sizes(cls, length: int, token_count: int) -> "Buckets":
        """Returns buckets that always give `length` and `token_count`."""
        return cls(lambda _: length, lambda _: token_count)


def round_up_to_power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def round_up_to_bucket(size: int, *, per_doubling: int, multiple_of: int) -> int:
    """Rounds `size` up to one of `per_doubling` evenly spaced sizes between two powers of two, or to `multiple_of`."""
    spacing = max(multiple_of, round_up_to_power_of_two(size) // (2 * per_doubling))
    return math.ceil(size / spacing) * spacing


def round_up_length(length: int) -> int:
    """Returns the padded length of a sequence of `length` tokens in inference."""
    return round_up_to_bucket(length, per_doubling=2, multiple_of=4)


_INFERENCE_BUCKETS = Buckets(round_up_length, lambda count: round_up_to_bucket(count, per_doubling=16, multiple_of=8))


def _choose_coarse_sizes(slot_count: int, max_slots: int, token_budget: int) -> tuple[int, Buckets]:
    """Returns a slot count and buckets that many calls share. Padding to them is cheap on an accelerator."""
    token_multiple = max(min(round_up_to_power_of_two(token_budget) // 16, 512), 8)
    slot_multiple = max(min(round_up_to_power_of_two(max_slots) // 8, 32), 1)
    return round_up_to_bucket(slot_count, per_doubling=4, multiple_of=slot_multiple), Buckets(
        lambda length: round_up_to_bucket(length, per_doubling=2, multiple_of=16),
        lambda count: round_up_to_bucket(count, per_doubling=4, multiple_of=token_multiple),
    )


def get_lengths(examples: Sequence[TokenizedExample]) -> Int[np.ndarray, "examples 2"]:
    """Returns the input and target length of each of `examples`."""
    return np.fromiter(map(len, itertools.chain.from_iterable(examples)), int, 2 * len(examples)).reshape(-1, 2)


def pad_sequences(sequences: Sequence[Sequence[int]], length: int) -> Int[np.ndarray, "sequences length"]:
    """Returns `sequences` as rows of `length` tokens, followed by zeros."""
    lengths = np.fromiter(map(len, sequences), int, len(sequences))
    padded = np.zeros((len(sequences), length), np.int32)
    padded[np.arange(length) < lengths[:, None]] = np.fromiter(itertools.chain.from_iterable(sequences), np.int32)
    return padded


def assign_round_robin(
    indices: np.ndarray, shape: tuple[int, int, int], *, alternate_direction: bool = False
) -> Assignment:
    """Distributes examples so that all groups of all batches get similar lengths.

    Args:
        indices: The examples, sorted by length.
        shape: `(batches, groups, examples)`.
        alternate_direction: Reverses every second round, so that no group always gets the longer example.

    Returns:
        An assignment of `shape`.
    """
    batch_count, group_count, slot_count = shape
    rounds = np.full((slot_count, batch_count * group_count), -1)
    rounds.flat[: len(indices)] = indices
    if alternate_direction:
        rounds[1::2] = rounds[1::2, ::-1]
    return rounds.T.reshape(shape)


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Builds batches for one model.

    Attributes:
        mesh: The devices.
        special_ids: The padding and decoder start ids.
        short_length: The longest input of the first length class, and twice its longest target. The limits double
            with each further class.
        has_coarse_shapes: Whether inference pads more to compile less, because each shape compiles the whole network.
    """

    mesh: Mesh
    special_ids: SpecialIds
    short_length: int = 16
    has_coarse_shapes: bool = False

    @property
    def group_count(self) -> int:
        """The size of the mesh's `data` axis."""
        return self.mesh.shape["data"]

    def build_batches(
        self, examples: Sequence[TokenizedExample], assignment: Assignment, buckets: Buckets
    ) -> Iterator[Batch]:
        """Packs examples and transfers them to the devices. Every batch is built here.

        Args:
            examples: With or without targets.
            assignment: `[batches, groups, examples]`, indices into `examples`.
            buckets: Rounds the sizes.

        Yields:
            One batch for each row of `assignment`, all of one shape.
        """
        empty = TokenizedExample(())
        slots = [examples[index] if index >= 0 else empty for index in assignment.ravel().tolist()]
        lengths = get_lengths(slots).reshape(*assignment.shape, 2)

        def choose_sizes(side_lengths: np.ndarray) -> tuple[int, int]:
            length = buckets.round_length(int(side_lengths.max()))
            if buckets.round_token_count is None:
                return length, length * assignment.shape[-1]
            return length, buckets.round_token_count(int(side_lengths.sum(axis=-1).max()))

        input_length, input_token_count = choose_sizes(lengths[..., 0])
        has_targets = lengths[..., 1].any()
        target_length, target_token_count = choose_sizes(lengths[..., 1]) if has_targets else (0, 0)
        batches = zip(assignment, lengths, itertools.batched(slots, assignment[0].size), strict=True)
        for indices, batch_lengths, members in batches:
            input_ids = pad_sequences([example.inputs for example in members], input_length).reshape(*indices.shape, -1)
            seeds = derive_example_seeds(input_ids)
            inputs = self._pack(input_ids, batch_lengths[..., 0], seeds, input_token_count)
            if not has_targets:
                yield Batch(indices, *shard_batch([inputs], self.mesh))
                continue
            target_ids = pad_sequences([example.target for example in members], target_length)
            target_ids = target_ids.reshape(*indices.shape, -1)
            shifted_ids = np.insert(target_ids[..., :-1], 0, self.special_ids.decoder_start, axis=-1)
            decoder_inputs = self._pack(shifted_ids, batch_lengths[..., 1], seeds, target_token_count)
            targets = self._pack(target_ids, batch_lengths[..., 1], seeds, target_token_count).ids
            yield Batch(indices, *shard_batch([inputs, decoder_inputs, targets], self.mesh))

    def iterate_batches(
        self, examples: Sequence[TokenizedExample], get_token_budget: Callable[[int], int]
    ) -> Iterator[Batch]:
        """Batches examples for inference. The batches depend on the examples' content, and not on their order.

        Args:
            examples: With or without targets.
            get_token_budget: From an example length to the tokens that a group may hold.

        Yields:
            Batches from the shortest examples to the longest. Those of one length class share a shape.
        """
        lengths = get_lengths(examples)
        for members in self._group_by_length(examples, lengths, get_token_budget):
            length = sum(round_up_length(int(longest)) for longest in lengths[members].max(axis=0))
            budget = get_token_budget(length)
            max_slots = min(budget * len(members) // lengths[members].sum(), MAX_PADDING_RATIO * budget // length)
            batch_count = math.ceil(len(members) / (max(max_slots, 1) * self.group_count))
            slot_count = math.ceil(len(members) / (batch_count * self.group_count))
            if self.has_coarse_shapes:
                slot_count, buckets = _choose_coarse_sizes(slot_count, int(max_slots), budget)
            else:
                slot_count = min(
                    round_up_to_bucket(slot_count, per_doubling=8, multiple_of=4), round_up_to_power_of_two(slot_count)
                )
                buckets = _INFERENCE_BUCKETS
            shape = (batch_count, self.group_count, slot_count)
            assignment = assign_round_robin(np.array(members), shape, alternate_direction=True)
            yield from self.build_batches(examples, assignment, buckets)

    def _group_by_length(
        self, examples: Sequence[TokenizedExample], lengths: np.ndarray, get_token_budget: Callable[[int], int]
    ) -> list[list[int]]:
        ratios = np.ceil(np.maximum(lengths[:, 0], 2 * lengths[:, 1]) / self.short_length)
        length_classes = np.ceil(np.log2(np.maximum(ratios, 1))).tolist()
        sort_keys = [
            (length_class, len(inputs), len(target), tuple(inputs), tuple(target))
            for length_class, (inputs, target) in zip(length_classes, examples, strict=True)
        ]

        def fits_one_batch(members: list[int]) -> bool:
            length = int(lengths[members].max(axis=0).sum())
            budget = get_token_budget(length) * self.group_count
            return lengths[members].sum() <= budget and len(members) * length <= MAX_PADDING_RATIO * budget

        classes: list[list[int]] = []
        order = sorted(range(len(examples)), key=sort_keys.__getitem__)
        for _, group in itertools.groupby(order, key=length_classes.__getitem__):
            members = list(group)
            if classes and fits_one_batch(classes[-1] + members):  # one shape fewer to compile
                classes[-1] += members
            else:
                classes.append(members)
        return classes

    def _pack(
        self, padded_ids: Int[np.ndarray, "groups examples length"], lengths: np.ndarray, seeds: Any, token_count: int
    ) -> PackedSequences:
        """Returns NumPy arrays."""
        group_count, slot_count, length = padded_ids.shape
        token_mask = np.arange(length) < lengths[..., None]
        flat_mask = token_mask.reshape(group_count, -1)
        packed_index = np.where(flat_mask, flat_mask.cumsum(axis=1) - 1, token_count).astype(np.int32)
        groups, padded_positions = np.nonzero(flat_mask)
        padded_index = np.full((group_count, token_count), slot_count * length, np.int32)
        padded_index[groups, packed_index[flat_mask]] = padded_positions
        token_ids: Any = np.full((group_count, token_count), self.special_ids.pad, np.int32)
        token_ids[groups, packed_index[flat_mask]] = padded_ids[token_mask]
        arrays = {
            "token_mask": token_mask,
            "start_positions": np.zeros((group_count, slot_count), np.int32),
            "seeds": seeds,
            "packed_index": packed_index,
            "padded_index": padded_index,
        }
        return PackedSequences(token_ids, Layout(**arrays, mesh=self.mesh))
