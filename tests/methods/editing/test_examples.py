"""Batches of a fixed shape."""

import numpy as np
import pytest

from t5peek.engine.batching import TokenizedExample
from t5peek.methods.editing.examples import iterate_fixed_batches, list_slots


@pytest.mark.parametrize("example_count", [1, 5, 70])
def test_each_example_is_batched_once_at_the_listed_tokens(tiny_model, example_count):
    rng = np.random.default_rng(example_count)
    lengths = rng.geometric([0.08, 0.3], size=(example_count, 2))
    examples = [TokenizedExample(*(rng.integers(2, 50, length).tolist() for length in pair)) for pair in lengths]
    indices, shapes = [], set()
    for batch in iterate_fixed_batches(tiny_model, examples, 16):
        token_ids = np.asarray(batch.inputs.ids)
        shapes.add((token_ids.shape, batch.targets.shape, batch.indices.shape))
        slots = list_slots(batch, examples)
        assert slots
        for slot in slots:
            assert token_ids[slot.group, slot.tokens].tolist() == examples[slot.example_index].inputs
            indices.append(slot.example_index)
    assert len(shapes) == 1
    assert indices == list(range(example_count))
