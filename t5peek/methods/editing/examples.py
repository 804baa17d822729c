"""Token ids with a marked subject, and batches of them in a few fixed shapes."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from t5peek.engine.batching import Batch, Buckets, TokenizedExample, get_lengths, round_up_to_power_of_two
from t5peek.engine.model import Model

MAX_GRADIENT_SLOTS = 32  # in one group of a batch that runs backward
_MIN_LENGTH = 32
_MIN_TOKEN_COUNT = 16


class SubjectExample(NamedTuple):
    """A question about a subject.

    Attributes:
        inputs: The token ids of the question in its prompt.
        subject: The positions of the subject's tokens.
        target: The token ids of the new answer, if the question is edited.
    """

    inputs: tuple[int, ...]
    subject: range
    target: tuple[int, ...] = ()

    @property
    def subject_ids(self) -> tuple[int, ...]:
        """The subject's token ids."""
        return self.inputs[self.subject.start : self.subject.stop]

    def replace_subject(self, subject_ids: Sequence[int]) -> "SubjectExample":
        """Returns the same question about the subject `subject_ids`, without a target."""
        start = self.subject.start
        inputs = (*self.inputs[:start], *subject_ids, *self.inputs[self.subject.stop :])
        return SubjectExample(inputs, range(start, start + len(subject_ids)))


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """The sizes of one group of a batch. Editing runs many different subsets, which must not each be compiled.

    Attributes:
        slot_count: The most examples.
        length: Of a padded input or target.
        token_counts: The most packed input tokens and target tokens.
    """

    slot_count: int
    length: int
    token_counts: tuple[int, int]

    @classmethod
    def choose(cls, model: Model, examples: Sequence[TokenizedExample], max_slots: int) -> Self:
        """Returns a shape for up to `max_slots` typical `examples`, in which any one of them fits."""
        lengths = get_lengths(examples)
        longest = lengths.max(axis=0)
        length = max(round_up_to_power_of_two(int(longest.max())), _MIN_LENGTH)
        budget = model.memory_planner.choose_batch_tokens(int(longest.sum()), gradients=bool(longest[1]))
        slot_count = round_up_to_power_of_two(-(-min(len(examples), max_slots) // model.batcher.group_count))
        while slot_count > 1 and slot_count * length > 2 * budget:
            slot_count //= 2
        # Powers of two keep the shapes few. `take_batch` leaves out what does not fit, so with more examples than
        # slots, rounding down gives batches without padding.
        factor = 0.5 if len(examples) > slot_count * model.batcher.group_count else 0.9
        typical = [round_up_to_power_of_two(int(factor * slot_count * mean)) for mean in lengths.mean(axis=0)]
        inputs, targets = (
            max(count, round_up_to_power_of_two(int(size)), _MIN_TOKEN_COUNT)
            for count, size in zip(typical, longest, strict=True)
        )
        return cls(slot_count, length, (inputs, targets))

    def take_batch(self, model: Model, examples: Sequence[TokenizedExample], queue: collections.deque[int]) -> Batch:
        """Removes as many indices of `examples` from the front of `queue` as fit, and returns their batch."""
        assignment = np.full((1, model.batcher.group_count, self.slot_count), -1)
        for slots in assignment[0]:
            free_tokens = np.array(self.token_counts)
            for slot in range(self.slot_count):
                if not queue:
                    break
                free_tokens -= list(map(len, examples[queue[0]]))
                if free_tokens.min() < 0:
                    break
                slots[slot] = queue.popleft()
        token_counts = iter(self.token_counts)  # the batcher asks for the inputs' count, and then for the targets'
        buckets = Buckets(lambda _: self.length, lambda _: next(token_counts))
        return next(model.batcher.build_batches(examples, assignment, buckets))


def iterate_fixed_batches(model: Model, examples: Sequence[TokenizedExample], group_slots: int) -> Iterator[Batch]:
    """Yields `examples` in order, in batches of one shape that have up to `group_slots` slots in each group."""
    shape = BatchShape.choose(model, examples, group_slots * model.batcher.group_count)
    queue = collections.deque(range(len(examples)))
    while queue:
        yield shape.take_batch(model, examples, queue)


class Slot(NamedTuple):
    """The location of one example in a batch.

    Attributes:
        example_index: Into the caller's examples.
        group: Its group.
        slot: Its index in that group.
        tokens: Its packed input tokens in that group.
    """

    example_index: int
    group: int
    slot: int
    tokens: slice


def list_slots(batch: Batch, examples: Sequence[TokenizedExample]) -> list[Slot]:
    """Returns the filled slots of `batch`, which `BatchShape.take_batch` built from `examples`."""
    slots = []
    for group, indices in enumerate(batch.indices):
        start = 0
        for slot, index in enumerate(indices[indices >= 0].tolist()):
            stop = start + len(examples[index].inputs)
            slots.append(Slot(index, group, slot, slice(start, stop)))
            start = stop
    return slots
