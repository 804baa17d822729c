"""Activation patching, against the NumPy reference network."""

import dataclasses

import numpy as np
import pytest

from t5peek import Noise, Site
from t5peek.engine.batching import TokenizedExample
from t5peek.methods.activation_patching import STATES, Patcher
from tests import reference_t5, tiny

EXAMPLE = TokenizedExample([30, 41, 52, 63, 1], [70, 81, 1])
WEIGHTS = {name: value.astype(float) for name, value in tiny.make_weights().items()}
CLEAN = reference_t5.capture_states(WEIGHTS, tiny.ONES, *EXAMPLE, tiny.CONFIG)
EMBEDDING = Site("encoder_embedding", 0, "output")


@pytest.fixture(scope="module")
def patcher(tiny_model):
    model = tiny.with_device_profile(tiny_model, batch_tokens=100)  # a layer's restorations then take several batches
    return Patcher(model, EXAMPLE, range(1, 3), sigma=3, draw_count=2, seed=0)


@pytest.fixture(scope="module")
def exact_effects(patcher):
    return patcher.compute_exact_effects(2)


def get_corrupted_embeddings(patcher, draw):
    return patcher._activations[Site("encoder", 0, "residual")][1 + draw, :5]


def compute_reference_log_prob(embeddings, restored_site=None, index=None, weight=1):
    def edit_activation(site, value):
        value = embeddings if site == EMBEDDING else value.copy()
        if site == restored_site:
            selection = np.s_[:, index] if restored_site.name == "head" else index
            value[selection] += weight * (CLEAN[site] - value)[selection]
        return value

    return reference_t5.compute_log_prob(WEIGHTS, tiny.ONES, *EXAMPLE, tiny.CONFIG, edit=edit_activation)


def test_only_the_subject_gets_noise_and_draws_are_independent(patcher):
    noise = np.array([get_corrupted_embeddings(patcher, draw) - CLEAN[EMBEDDING] for draw in (0, 1)])
    assert not noise[:, [0, 3, 4]].any()
    assert noise[:, 1:3].std() == pytest.approx(3, rel=0.25)
    assert abs(np.corrcoef(noise.reshape(2, -1))[0, 1]) < 0.4
    assert patcher.clean_log_prob == pytest.approx(compute_reference_log_prob(CLEAN[EMBEDDING]), rel=1e-5)


def test_exact_and_first_order_gains_match_reference(patcher, exact_effects):
    estimated_effects = patcher.estimate_effects()
    embeddings = get_corrupted_embeddings(patcher, 1)
    corrupted = compute_reference_log_prob(embeddings)
    assert sum(map(len, exact_effects.values())) == sum(map(len, estimated_effects.values())) == 2 * 3 + 3 * 5
    for state, gains in exact_effects.items():
        for layer in range(len(gains)):
            site = state.get_site(layer)
            for actual, weight, tolerance in ((gains, 1, 1e-4), (estimated_effects[state], 1e-6, 1e-3)):
                restored = [compute_reference_log_prob(embeddings, site, i, weight) for i in range(gains.shape[2])]
                expected = (np.array(restored) - corrupted) / weight
                np.testing.assert_allclose(actual[layer, 1], expected, atol=tolerance, err_msg=str(site))


def test_single_restorations_and_later_draws_match_the_map(patcher, exact_effects, tiny_model):
    later_patcher = Patcher(tiny_model, EXAMPLE, range(1, 3), sigma=3, draw_count=2, seed=0, first_draw=1)
    for state, gains in exact_effects.items():
        if state.name != "residual":
            np.testing.assert_allclose(patcher.restore_state(state, 1, 2), gains[1, :, 2], atol=1e-4)
            np.testing.assert_allclose(later_patcher.restore_state(state, 1, 2)[0], gains[1, 1, 2], atol=1e-4)


def test_many_draws_under_standing_noise_agree_with_single_restorations(tiny_model):
    # Standing noise is keyed on the example, so every run and restoration must get the same draw of it.
    sites = [Site("encoder", 1, "residual"), Site("encoder_ff", 0, "after"), Site("encoder_final", 0, "residual")]
    model = tiny_model.intervene(interventions=[Noise.at(site, sigma=0.5) for site in sites])
    patcher = Patcher(model, EXAMPLE, range(1, 3), sigma=3, draw_count=16, seed=0)
    assert patcher.clean_log_prob == pytest.approx(model.run([EXAMPLE]).log_probs[0], rel=1e-5)
    assert patcher.apply_lens("encoder", 1).log_probs[-1] == pytest.approx(patcher.clean_log_prob, rel=1e-5)
    state = STATES["encoder", "feed_forward"]
    gains = patcher._restore_stack("encoder", 2)[state]
    for layer in (0, 1):
        np.testing.assert_allclose(patcher.restore_state(state, layer, 2)[:2], gains[layer, :, 2], atol=1e-4)


def test_restoring_all_states_gives_clean_log_prob_and_none_the_corrupted(patcher, exact_effects):
    assert np.abs(patcher.corrupted_log_probs - patcher.clean_log_prob).min() > 0.01
    for weight, expected in ((1, patcher.clean_log_prob), (0, patcher.corrupted_log_probs)):
        patches = [patcher._noise]
        for state, gains in exact_effects.items():
            weights = patcher._broadcast_to_runs(state, np.full(gains.shape[2], weight))
            patches += [patcher._build_restoration(state.get_site(layer), weights) for layer in range(len(gains))]
        log_probs = patcher._score(patcher._runs, patcher._run(patcher._runs, patches))
        np.testing.assert_allclose(log_probs[0, 1:], expected, rtol=1e-5)


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_lens_equals_model_truncated_after_that_layer(patcher, stack):
    lens = patcher.apply_lens(stack, 4)
    for layer in range(tiny.CONFIG.get_layer_count(stack)):
        config = dataclasses.replace(tiny.CONFIG, **{f"{stack}_layers": layer + 1})
        expected_log_prob = reference_t5.compute_log_prob(WEIGHTS, tiny.ONES, *EXAMPLE, config)
        assert lens.log_probs[layer] == pytest.approx(expected_log_prob, rel=1e-4)
        if stack == "encoder":
            expected_tokens = reference_t5.decode_greedily(WEIGHTS, tiny.ONES, EXAMPLE.inputs, config, 4)
        else:
            expected_tokens = reference_t5.run_forward(WEIGHTS, tiny.ONES, *EXAMPLE, config)[0].argmax(axis=-1).tolist()
        assert lens.tokens[layer].tolist() == expected_tokens
