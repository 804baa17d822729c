"""The examples of each training step, which depend only on the data, the seed and the step number."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from t5peek.engine.batching import TokenizedExample
from t5peek.engine.training import Objective, build_cross_entropy_losses


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSampler:
    """Iterates over the training data in a new random order each epoch.

    Attributes:
        items: The questions, sequences, sentences or facts of one epoch.
        create_example: From an item and a random generator to an example for `objective`.
        seed: Of the orders and the generators.
        objective: Turns a step's examples into its loss.
    """

    items: Sequence[Any]
    create_example: Callable[[Any, np.random.Generator], Any]
    seed: int
    objective: Objective = build_cross_entropy_losses

    def sample_batch(self, step: int, batch_size: int) -> list[Any]:
        """Returns the `batch_size` examples of `step`, which counts from 0."""
        examples = []
        for index in range(step * batch_size, (step + 1) * batch_size):
            epoch, position = divmod(index, len(self.items))
            item = self.items[_draw_order(len(self.items), self.seed, epoch)[position]]
            examples.append(self.create_example(item, np.random.default_rng([self.seed, epoch, position])))
        return examples


def create_text_to_text_sampler(examples: Sequence[TokenizedExample], seed: int) -> TrainingSampler:
    """Returns a sampler of `examples` with `seed`, whose batches do not depend on the order of `examples`."""
    items = sorted(examples, key=lambda example: (tuple(example.inputs), tuple(example.target)))
    return TrainingSampler(items, lambda example, _: example, seed)


@functools.lru_cache(maxsize=2)
def _draw_order(item_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(item_count)
