import dataclasses

import jax
import numpy as np
import pytest

import t5peek
from t5peek import UserError
from t5peek.common.step_cache import StepCache
from t5peek.evaluation.passes import run_cached_pass
from t5peek.methods.importance.registry import build_attn
from t5peek.nn.sublayers import HEADS, NEURONS
from tests import reference_t5, tiny

EXAMPLES = tiny.make_examples(3)
INPUTS, TARGET = EXAMPLES[0]
HEAD_MASK, NEURON_MASK = tiny.make_head_mask(), tiny.make_neuron_mask()
SOFT_HEAD_MASK = jax.tree.map(lambda factors: 0.25 + factors / 2, tiny.make_head_mask(seed=1))


def fold_masks_into_weights(*masks):
    """Returns the weights under which the unmasked reference computes what the model does under `masks`."""
    weights = tiny.make_weights()
    matrices = {
        "encoder": "encoder/{}/self_attention/o",
        "decoder": "decoder/{}/self_attention/o",
        "cross": "decoder/{}/cross_attention/o",
        "encoder_ff": "encoder/{}/feed_forward/wo",
        "decoder_ff": "decoder/{}/feed_forward/wo",
    }
    for mask in masks:
        for sublayer, factors in mask.factors.items():
            for layer, row in enumerate(factors):
                weights[matrices[sublayer].format(layer)] *= row if sublayer.endswith("_ff") else row[:, None]
    return weights


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (HEAD_MASK, SOFT_HEAD_MASK),
        (HEAD_MASK, NEURON_MASK),
        (NEURON_MASK, HEAD_MASK),
        (NEURON_MASK, tiny.make_neuron_mask(seed=1)),
        (HEAD_MASK * NEURON_MASK, SOFT_HEAD_MASK),
    ],
)
def test_product_applies_both_masks(tiny_model, first, second):
    weights = fold_masks_into_weights(first, second)
    expected, _ = reference_t5.run_forward(weights, tiny.ONES, INPUTS, TARGET, tiny.CONFIG)
    np.testing.assert_allclose(tiny_model.logits([INPUTS], [TARGET], mask=first * second)[0], expected, atol=1e-4)
    assert isinstance(first * second, type(first)) and isinstance(first * second, type(second))


def test_editing_product_leaves_operands_unchanged():
    heads, neurons = t5peek.HeadMask.ones(tiny.CONFIG), t5peek.NeuronMask.ones(tiny.CONFIG)
    product = heads * neurons
    product.cross[0, 0] = product.encoder_ff[0, 0] = 0
    assert heads.cross.all() and neurons.encoder_ff.all()


def test_gradient_through_product_follows_chain_rule(tiny_model):
    def compute_loss(heads, neurons):
        logits = tiny_model.logits([INPUTS], [TARGET], mask=heads * neurons * SOFT_HEAD_MASK)
        return -jax.nn.log_softmax(logits[0])[np.arange(len(TARGET)), np.array(TARGET)].mean()

    head_gradient, neuron_gradient = jax.grad(compute_loss, argnums=(0, 1))(HEAD_MASK, NEURON_MASK)
    head_factors = {name: factors * SOFT_HEAD_MASK.factors[name] for name, factors in HEAD_MASK.factors.items()}
    weight_gradients, factor_gradients = reference_t5.compute_gradients(
        fold_masks_into_weights(NEURON_MASK), head_factors, INPUTS, TARGET, tiny.CONFIG
    )
    for name, gradient in factor_gradients.items():
        np.testing.assert_allclose(head_gradient.factors[name], gradient * SOFT_HEAD_MASK.factors[name], atol=1e-5)
    name = "decoder/1/feed_forward/wo"
    expected = (weight_gradients[name] * tiny.make_weights()[name]).sum(axis=0)
    np.testing.assert_allclose(neuron_gradient.decoder_ff[1], expected, atol=1e-5)


def test_compact_by_product_equals_compact_by_each(tiny_model):
    actual = t5peek.compact(tiny_model, HEAD_MASK * NEURON_MASK)
    expected = t5peek.compact(t5peek.compact(tiny_model, HEAD_MASK), NEURON_MASK)
    jax.tree.map(np.testing.assert_array_equal, actual.retained_units, expected.retained_units)
    jax.tree.map(np.testing.assert_array_equal, actual.weights, expected.weights)


def test_cached_pass_applies_product(tiny_model):
    def run_pass(model, mask):
        measurements = {kind.name: build_attn(kind, "signed") for kind in (HEADS, NEURONS)}
        options = {"measurements": measurements, "max_answer_tokens": 8}
        return run_cached_pass(model, EXAMPLES, name="pass", step_cache=StepCache(), mask=mask, **options)

    actual = run_pass(tiny_model, HEAD_MASK * NEURON_MASK)
    expected = run_pass(tiny.with_weights(tiny_model, fold_masks_into_weights(HEAD_MASK, NEURON_MASK)), None)
    np.testing.assert_array_equal(actual.outputs.answers, expected.outputs.answers)
    np.testing.assert_allclose(actual.outputs.log_probs, expected.outputs.log_probs, atol=1e-4)
    for name, mask in {"heads": HEAD_MASK, "neurons": NEURON_MASK}.items():
        factors = np.concatenate(list(mask.factors.values()))
        np.testing.assert_allclose(actual.means[name] * factors, expected.means[name], atol=1e-5)


def test_invalid_operand_is_rejected():
    with pytest.raises(UserError, match=r"cross masks have the different shapes \(3, 8\) and \(1, 8\)"):
        HEAD_MASK * dataclasses.replace(HEAD_MASK, cross=np.ones((1, 8)))
    with pytest.raises(TypeError):
        HEAD_MASK * 2
