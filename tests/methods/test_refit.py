import numpy as np
import pytest

import t5peek
from t5peek import studies
from t5peek.methods.importance.redundancy import UNIQUE_CALIBRATION
from t5peek.methods.refit import apply_refit, refit_output_matrices
from t5peek.nn.sublayers import HEADS, SUBLAYERS, SublayerId
from tests import reference_t5, tiny

EXAMPLES = tiny.make_examples(40)
FORWARD_ORDER = [
    *((sublayer, layer) for layer in range(2) for sublayer in ("encoder", "encoder_ff")),
    *((sublayer, layer) for layer in range(3) for sublayer in ("decoder", "cross", "decoder_ff")),
]


def compute_streams(weights, sublayer, layer):
    """Returns, for all tokens, the residual stream after a sublayer, its output, and its units' features."""
    is_encoder = sublayer.startswith("encoder")
    rows = []
    for example in EXAMPLES:
        states = reference_t5.capture_states(weights, tiny.ONES, *example, tiny.CONFIG)
        stream = weights["embedding"][example.inputs if is_encoder else [0, *example.target[:-1]]]
        for earlier in FORWARD_ORDER[0 if is_encoder else 4 : FORWARD_ORDER.index((sublayer, layer)) + 1]:
            stream = stream + states[*earlier, "output"]
        features = states[sublayer, layer, "hidden" if sublayer.endswith("ff") else "head"]
        rows.append((stream, states[sublayer, layer, "output"], features.reshape(len(stream), -1)))
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def make_weights_with_duplicate_head():
    """In the first cross-attention, head 5 repeats head 2."""
    weights = tiny.make_weights()
    for matrix in "qkv":
        weights[f"decoder/0/cross_attention/{matrix}"][5] = weights[f"decoder/0/cross_attention/{matrix}"][2]
    return weights


@pytest.mark.parametrize(("unit", "refit_feed_forward"), [("heads", True), ("heads", False), ("neurons", True)])
def test_refit_is_sequential_weighted_ridge_regression(tiny_model, unit, refit_feed_forward):
    mask = tiny.make_head_mask() if unit == "heads" else tiny.make_neuron_mask()
    if unit == "heads":
        mask.decoder[1] = 0
    ridge = 0.03
    original = tiny.make_weights()
    weights = dict(original)
    for sublayer, layer in FORWARD_ORDER[0 if unit == "heads" else 1 :]:
        if sublayer.endswith("ff") and not refit_feed_forward:
            continue
        name = SublayerId(SUBLAYERS[sublayer], layer).output_matrix
        old = original[name].reshape(24, -1)
        factors = mask.factors[sublayer][layer] if sublayer in mask.factors else np.ones(1)
        is_active = np.repeat(factors > 0, old.shape[1] // len(factors))
        target = compute_streams(original, sublayer, layer)[0]
        stream, output, features = compute_streams(weights, sublayer, layer)
        scale = 1 / np.linalg.norm(target, axis=1, keepdims=True)
        rows = scale * features[:, is_active]
        penalty = np.diag(np.sqrt(ridge * np.square(rows).sum(axis=0)))
        right_side = np.vstack([scale * (target - stream + output), penalty @ old[:, is_active].T])
        new = np.zeros_like(old)
        new[:, is_active] = np.linalg.lstsq(np.vstack([rows, penalty]), right_side)[0].T
        weights[name] = new.reshape(original[name].shape)

    model = tiny.with_device_profile(tiny_model, batch_tokens=200)
    columns = refit_output_matrices(model, EXAMPLES, mask, ridge=ridge, refit_feed_forward=refit_feed_forward)
    actual = apply_refit(model, mask, columns)
    for name, expected in weights.items():
        if expected.any():  # a sublayer with no active unit is only masked
            np.testing.assert_allclose(actual.weights[name], expected, atol=2e-4, err_msg=name)


def test_refit_recovers_duplicate_head(tiny_model):
    model = tiny.with_weights(tiny_model, make_weights_with_duplicate_head())
    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    mask.cross[0, 5] = 0
    columns = refit_output_matrices(model, EXAMPLES, mask, ridge=1e-4, refit_feed_forward=True)
    held_out = np.random.default_rng(1).integers(2, 256, (3, 12))

    def compute_error(variant):
        return np.abs(variant.logits(held_out, held_out, mask=mask) - model.logits(held_out, held_out)).max()

    assert compute_error(apply_refit(model, mask, columns)) < compute_error(model) / 100


def test_unique_scores_only_residual_of_other_active_heads(tiny_model):
    weights = make_weights_with_duplicate_head()
    model, mask = tiny.with_weights(tiny_model, weights), t5peek.HeadMask.ones(tiny.CONFIG)
    questions = tiny.make_half_correct_questions(model)

    def compute_ratios():
        table = studies.importance(model, questions, methods=["unique", "fisher"], mask=mask, max_answer_tokens=4).table
        rows = table.query("attention == 'cross' and layer == 0")
        scores = rows.pivot(index="head", columns="method", values="score")
        return scores["unique"] / scores["fisher"]

    unmasked = compute_ratios()
    assert unmasked[[2, 5]].max() < 0.01 < unmasked.drop([2, 5]).min()
    mask.cross[0, 5] = 0
    assert compute_ratios()[2] > 30 * unmasked[2]

    # Against ridge regression of one head on the other active ones.
    features = compute_streams(weights, "cross", 0)[2].astype(float)
    grams = UNIQUE_CALIBRATION.compute_statistics(model, HEADS, EXAMPLES)
    _, hooks = UNIQUE_CALIBRATION.prepare(model, HEADS, mask, grams)
    own, others = features[:, 4:8], np.delete(features, np.r_[4:8, 20:24], axis=1)
    gram = others.T @ others
    predicted = others @ np.linalg.solve(gram + 0.03 * np.diag(np.diag(gram)), others.T @ own)
    actual = features @ hooks[SublayerId(SUBLAYERS["cross"], 0)].residual_projection
    np.testing.assert_allclose(actual[:, 4:8], own - predicted, atol=1e-3)
