import dataclasses

import jax
import numpy as np
import pytest
from jaxtyping import Array

import t5peek
from t5peek import Hook, Noise, Scale, Shift, Site, UserError
from t5peek.engine.activations import CaptureActivation
from t5peek.engine.batching import TokenizedExample
from t5peek.nn.hooks import SITE_GROUPS
from t5peek.nn.sublayers import SUBLAYERS, SublayerId
from tests import reference_t5, tiny

EXAMPLES = tiny.make_examples(3)


def pad_rows(rows, length):
    return np.array([[*row, *[0] * (length - len(row))] for row in rows])


INPUTS = pad_rows([example.inputs for example in EXAMPLES], 16)
TARGETS = pad_rows([example.target for example in EXAMPLES], 8)
ONES = t5peek.HeadMask.ones(tiny.CONFIG)


def compute_logits(model, **options):
    return np.asarray(model.logits(INPUTS, TARGETS, **options))[TARGETS > 0]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_logits_match_reference_past_last_position_bucket(tiny_model, version):
    v1_0 = {"activation": "relu", "gated": False, "tied_output": True, "scaled_output": True}
    config = dataclasses.replace(tiny.CONFIG, **v1_0) if version == "1.0" else tiny.CONFIG
    weights, mask = tiny.make_weights(config), tiny.make_head_mask()
    inputs, target = np.random.default_rng(0).integers(2, 256, (2, 140))
    actual = tiny.with_weights(tiny_model, weights, config).logits([inputs], [target], mask=mask)
    expected, _ = reference_t5.run_forward(weights, mask.factors, inputs, target, config)
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)


def test_padding_does_not_change_logits(tiny_model):
    padded = tiny_model.logits(np.pad(INPUTS, [(0, 2), (0, 9)]), np.pad(TARGETS, [(0, 2), (0, 3)]))
    assert np.isfinite(padded).all()
    np.testing.assert_allclose(np.asarray(padded)[:3, :8][TARGETS > 0], compute_logits(tiny_model), atol=1e-5)


def test_mask_gradient_under_jit_matches_reference(tiny_model):
    inputs, target = EXAMPLES[0]

    def compute_loss(mask):
        log_probs = jax.nn.log_softmax(tiny_model.logits([inputs], [target], mask=mask)[0])
        return -log_probs[np.arange(len(target)), np.array(target)].mean()

    mask = tiny.make_head_mask()
    actual = jax.jit(jax.grad(compute_loss))(mask)
    _, expected = reference_t5.compute_gradients(tiny.make_weights(), mask.factors, inputs, target, tiny.CONFIG)
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(actual, name), values, atol=1e-5)


def test_sublayers_may_have_no_heads_or_fewer_neurons(tiny_model):
    weights = tiny.make_weights()
    cross, feed_forward = "decoder/1/cross_attention/", "encoder/0/feed_forward/"
    weights |= {cross + name: weights[cross + name][:0] for name in "qkv"} | {cross + "o": weights[cross + "o"][:, :0]}
    weights |= {feed_forward + name: weights[feed_forward + name][:10] for name in ("wi", "wi_linear")}
    weights[feed_forward + "wo"] = weights[feed_forward + "wo"][:, :10]
    scales = [
        (Site("cross", 1, "head"), Scale(np.zeros(8, np.float32))),
        (Site("encoder_ff", 0, "hidden"), Scale(np.float32(np.arange(40) < 10))),
    ]
    expected = compute_logits(tiny_model, interventions=scales)
    np.testing.assert_allclose(compute_logits(tiny.with_weights(tiny_model, weights)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "absent",
    [
        [("encoder", 0), ("encoder_ff", 1), ("decoder", 0), ("cross", 1), ("decoder_ff", 2)],
        [("decoder", 1), ("cross", 1), ("decoder_ff", 1)],
    ],
    ids=["one of each sublayer", "an entire block"],
)
def test_absent_sublayer_equals_fully_masked_one(tiny_model, absent):
    mask = t5peek.HeadMask.ones(tiny.CONFIG) * t5peek.NeuronMask.ones(tiny.CONFIG)
    for name, layer in absent:
        mask.factors[name][layer] = 0
    prefixes = {SublayerId(SUBLAYERS[name], layer).weight_prefix for name, layer in absent}
    weights = {name: value for name, value in tiny.make_weights().items() if name.rpartition("/")[0] not in prefixes}
    model = tiny.with_weights(tiny_model, weights)
    np.testing.assert_allclose(compute_logits(model), compute_logits(tiny_model, mask=mask), atol=1e-5)
    # With targets, decoding continues from the keys and values of the teacher-forced pass.
    for examples in (EXAMPLES, [TokenizedExample(example.inputs) for example in EXAMPLES]):
        expected = tiny_model.run(examples, mask=mask, max_answer_tokens=8).answers
        assert expected[:, 2].any(), "an answer must be long enough to read the cache"
        np.testing.assert_array_equal(model.run(examples, max_answer_tokens=8).answers, expected)


def test_every_site_affects_logits(tiny_model):
    sites = [Site(sublayer, 0, name) for sublayer, group in SITE_GROUPS.items() for name in group.names]

    def compute_edited_logits(edited):
        scales = [(site, Scale(np.float32([0.5 if site == edited else 1]))) for site in sites]
        shifts = [(site, Shift(np.float32(site == edited))) for site in sites]
        return compute_logits(tiny_model, interventions=scales + shifts)

    baseline = compute_edited_logits(None)
    np.testing.assert_allclose(baseline, compute_logits(tiny_model), atol=1e-5)
    assert [site for site in sites if np.abs(compute_edited_logits(site) - baseline).max() < 1e-3] == []


def test_custom_hook_needs_no_change_to_network(tiny_model):
    class Erase(Hook):
        direction: Array

        def edit(self, value, context):
            return value - (value @ self.direction)[..., None] * self.direction

    direction = np.full(24, 24**-0.5, np.float32)
    weights = tiny.make_weights()
    weights["output"] = weights["output"] @ (np.eye(24, dtype=np.float32) - np.outer(direction, direction))
    actual = compute_logits(tiny_model, interventions=[(Site("decoder_final", 0, "output"), Erase(direction))])
    np.testing.assert_allclose(actual, compute_logits(tiny.with_weights(tiny_model, weights)), atol=1e-5)


def capture_site(model, examples, site, interventions=()):
    activations = {}
    model.run(
        examples,
        interventions=interventions,
        measurement_hooks=[(site, CaptureActivation())],
        on_batch=lambda indices, values: activations.update(zip(indices, values[0], strict=True)),
    )
    return [activations[index] for index in range(len(examples))]


def test_captured_heads_match_reference(tiny_model):
    for example, z in zip(EXAMPLES, capture_site(tiny_model, EXAMPLES, Site("cross", 2, "head")), strict=True):
        expected = reference_t5.run_forward(tiny.make_weights(), tiny.ONES, *example, tiny.CONFIG)[1]["cross"][2]
        np.testing.assert_allclose(z[: len(expected)], expected, atol=1e-5)
        assert not z[len(expected) :].any()


def test_noise_is_normal_and_independent_between_examples_positions_and_seeds(tiny_model):
    examples, site = tiny.make_examples(40), Site("encoder", 1, "q")
    clean = capture_site(tiny_model, examples, site)

    def draw_noise(seed):
        noisy = capture_site(tiny_model, examples, site, [Noise.at(site, sigma=3.0, seed=seed)])
        return np.concatenate([(a - b)[: len(e.inputs)] for a, b, e in zip(noisy, clean, examples, strict=True)])

    first, second = draw_noise(0), draw_noise(1)
    assert abs(first.mean()) < 0.1 and first.std() == pytest.approx(3, rel=0.03)
    assert len(np.unique(first.reshape(len(first), -1).round(2), axis=0)) == len(first)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05


def test_noise_is_equal_in_decoding_and_teacher_forcing_in_any_batch(tiny_model):
    noise = [Noise.at(Site(sublayer, 1, "k"), sigma=2.0) for sublayer in ("encoder", "decoder", "cross")]
    examples = [example._replace(target=()) for example in tiny.make_examples(6)]
    answers = tiny_model.run(examples, interventions=noise, max_answer_tokens=8).answers
    assert not np.array_equal(answers, tiny_model.run(examples, max_answer_tokens=8).answers)
    inputs = pad_rows([example.inputs for example in examples], 20)
    greedy_ids = tiny_model.logits(inputs[::-1], answers[::-1], interventions=noise).argmax(axis=-1)[::-1]
    np.testing.assert_array_equal(np.where(answers > 0, greedy_ids, 0), answers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": dataclasses.replace(ONES, cross=np.ones((2, 8)))}, r"cross mask has shape \(2, 8\)"),
        ({"interventions": [(Site("encoder", 2, "q"), Hook())]}, "layer below 2"),
        ({"interventions": [(Site("encoder_ff", 0, "q"), Hook())]}, "not in this model"),
        ({"interventions": [(Site("mlp", 0, "q"), Hook())]}, "names no sublayer"),
    ],
)
def test_intervention_outside_model_is_rejected(tiny_model, options, message):
    with pytest.raises(UserError, match=message):
        tiny_model.logits(INPUTS, TARGETS, **options)


@pytest.mark.parametrize("inputs", [[[256, 1]], [[-1, 1]], [[2.0, 1.0]], [2, 1], [[2, 1], [3, 1]]])
def test_invalid_token_ids_are_rejected(tiny_model, inputs):
    with pytest.raises(UserError):
        tiny_model.logits(inputs, [[5, 1]])
