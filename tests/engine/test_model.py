import copy
import dataclasses

import jax
import numpy as np
import pytest

import t5peek
from t5peek import UserError
from tests import reference_t5, tiny

INPUTS, TARGET = tiny.make_examples(1)[0]
NAME = "decoder/1/cross_attention/o"


def test_logits_keep_end_token_that_is_also_padding(tiny_model):
    tokenizer = copy.copy(tiny_model.text.tokenizer)
    tokenizer.special_ids = tokenizer.special_ids._replace(pad=tiny.EOS_ID)
    model = dataclasses.replace(tiny_model, text=dataclasses.replace(tiny_model.text, tokenizer=tokenizer))
    inputs, targets = [[5, 1], [7, 1, 9, 1], [8, 6]], [[4, 6, 1], [8, 1], [3]]
    padded_inputs = [[5, 1, 1, 1], *inputs[1:]]
    for actual, *example in zip(model.logits(padded_inputs, targets), inputs, targets, strict=True):
        expected, _ = reference_t5.run_forward(tiny.make_weights(), tiny.ONES, *example, tiny.CONFIG)
        np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-4)


def test_replace_params_changes_only_new_model(tiny_model):
    original_logits = tiny_model.logits([INPUTS], [TARGET])  # also caches `network`, which must not be inherited
    replacement = tiny.make_weights(seed=1)[NAME]
    model = tiny_model.replace_params({NAME: replacement})
    weights = tiny.make_weights() | {NAME: replacement}
    expected, _ = reference_t5.run_forward(weights, tiny.ONES, INPUTS, TARGET, tiny.CONFIG)
    np.testing.assert_allclose(model.logits([INPUTS], [TARGET])[0], expected, atol=1e-4)
    np.testing.assert_array_equal(tiny_model.logits([INPUTS], [TARGET]), original_logits)
    assert [name for name, weight in model.weights.items() if weight is not tiny_model.weights[name]] == [NAME]


def test_replace_params_converts_numpy_arrays_to_stored_dtype_and_sharding(tiny_directory):
    model = t5peek.load(tiny_directory, dtype="bfloat16")
    old = model.weights[NAME]
    new = model.replace_params({NAME: np.ones(old.shape, np.float64)}).weights[NAME]
    assert (new.dtype, new.sharding) == (old.dtype, old.sharding)


def test_replace_params_is_differentiable(tiny_model):
    def compute_loss(weight):
        logits = tiny_model.replace_params({NAME: weight}).logits([INPUTS], [TARGET])[0]
        return -jax.nn.log_softmax(logits)[np.arange(len(TARGET)), np.array(TARGET)].mean()

    expected, _ = reference_t5.compute_gradients(tiny.make_weights(), tiny.ONES, INPUTS, TARGET, tiny.CONFIG)
    np.testing.assert_allclose(jax.jit(jax.grad(compute_loss))(tiny_model.weights[NAME]), expected[NAME], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"), [("decoder/9/o", "no weight 'decoder/9/o'"), (NAME, r"shape \(24, 8, 4\).*\(24, 32\)")]
)
def test_replace_params_rejects_unknown_name_and_other_shape(tiny_model, name, message):
    with pytest.raises(UserError, match=message):
        tiny_model.replace_params({name: np.zeros((24, 32))})
