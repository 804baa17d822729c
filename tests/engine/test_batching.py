import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.engine.batching import Batcher, TokenizedExample
from t5peek.engine.sharding import create_mesh
from t5peek.tokenization.tokenizer import T5_SPECIAL_IDS, SpecialIds
from tests import tiny

TOKEN_IDS = st.lists(st.integers(1, 99), min_size=1, max_size=70)


def unpack_rows(layout, packed):
    """Returns each slot's tokens, read through the index arrays of `layout`."""
    packed, token_mask = np.asarray(packed)[0], np.asarray(layout.token_mask)[0]
    packed_index, padded_index = np.asarray(layout.packed_index)[0], np.asarray(layout.padded_index)[0]
    np.testing.assert_array_equal(padded_index[packed_index[token_mask.ravel()]], np.flatnonzero(token_mask))
    assert (packed_index[~token_mask.ravel()] >= len(packed)).all()
    assert (padded_index < token_mask.size).sum() == token_mask.sum()
    rows = zip(packed_index.reshape(token_mask.shape), token_mask, strict=True)
    return [packed[indices[is_token]].tolist() for indices, is_token in rows]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    examples=st.lists(st.builds(TokenizedExample, TOKEN_IDS, TOKEN_IDS), min_size=1, max_size=40),
    budget=st.integers(1, 600),
    special_ids=st.sampled_from([T5_SPECIAL_IDS, SpecialIds(pad=101, eos=102, decoder_start=103, eos_ids=(102,))]),
)
def test_every_example_fills_exactly_one_slot(examples, budget, special_ids):
    indices = []
    for batch in Batcher(create_mesh(1), special_ids).iterate_batches(examples, lambda _: budget):
        inputs = unpack_rows(batch.inputs.layout, batch.inputs.ids)
        targets = unpack_rows(batch.decoder_layout, batch.targets)
        decoder_inputs = unpack_rows(batch.decoder_layout, batch.decoder_inputs.ids)
        for slot, index in enumerate(batch.indices[0]):
            assert (inputs[slot], targets[slot]) == (examples[index] if index >= 0 else ([], []))
            assert decoder_inputs[slot] == [special_ids.decoder_start, *targets[slot]][:-1]
            indices.append(index)
        assert (np.asarray(batch.inputs.ids)[0, sum(map(len, inputs)) :] == special_ids.pad).all()
    assert sorted(index for index in indices if index >= 0) == list(range(len(examples)))


def test_many_examples_give_few_shapes_and_little_padding():
    examples = tiny.make_examples(3000, longest_input=60, longest_target=12)
    batches = list(Batcher(create_mesh(1), T5_SPECIAL_IDS).iterate_batches(examples, lambda _: 1024))
    assert len({(batch.inputs.ids.shape, batch.targets.shape, batch.indices.shape) for batch in batches}) <= 3
    sizes = [batch.inputs.ids.size + batch.targets.size for batch in batches]
    assert max(sizes) <= 1.15 * 1024
    assert sum(sizes) <= 1.1 * sum(len(example.inputs) + len(example.target) for example in examples)
