"""A model from `Model.intervene` must behave on every path like one whose weights have the same effect."""

import dataclasses

import jax
import numpy as np
import pytest

import t5peek
from t5peek import Site, UserError
from t5peek.engine.activations import ActivationIndex, read_states
from t5peek.engine.candidate_search.search import find_best_candidates
from t5peek.engine.candidate_search.trie import Candidates
from t5peek.engine.training import Trainer
from t5peek.nn.sublayers import HEADS, list_sublayers
from tests import tiny

EXAMPLES = tiny.make_examples(9)
MASK = tiny.make_head_mask()
FACTOR = np.float32(0.5)
# These are the hooks of tests/studies/test_interventions.py, whose programs they share.
SITES = [Site("encoder_ff", layer, "hidden") for layer in range(tiny.CONFIG.encoder_layers)]
SCALES = [(site, t5peek.Scale(FACTOR)) for site in SITES]
CANDIDATES = Candidates([[5], [6, 7], [6], [9], [30], [41]], [255], [254, 1])


@pytest.fixture(scope="module")
def intervened_model(tiny_model):
    return tiny_model.intervene(mask=MASK).intervene(interventions=SCALES)


@pytest.fixture(scope="module")
def edited_model(tiny_model):
    """Has the same effect in its weights. Its hooks change nothing, and let it reuse the other model's programs."""
    weights = tiny.make_weights()
    for sublayer_id in list_sublayers(tiny.CONFIG, HEADS.sublayers):
        weights[sublayer_id.output_matrix] *= MASK.factors[sublayer_id.sublayer.name][sublayer_id.layer, :, None]
    for site in SITES:
        weights[f"encoder/{site.layer}/feed_forward/wo"] *= FACTOR
    identities = [(site, t5peek.Scale(np.float32(1))) for site in SITES]
    return tiny_model.replace_params(weights).intervene(
        mask=t5peek.HeadMask.ones(tiny.CONFIG), interventions=identities
    )


def decode_answers(model):
    return model.run(EXAMPLES, max_answer_tokens=4).answers


def read_final_states(model):
    index = ActivationIndex(Site("decoder_final", 0, "output"), np.arange(len(EXAMPLES)))
    return read_states(model, EXAMPLES, [index], [[]], "")[0][0]


def search_candidates(model):
    return find_best_candidates(model, [example.inputs for example in EXAMPLES], CANDIDATES)


def compute_training_loss(model):
    return Trainer(model, learning_rate=0.01, dropout=0, seed=0).compute_loss_and_gradients(EXAMPLES)[0]


@pytest.mark.parametrize(
    "compute",
    [decode_answers, read_final_states, search_candidates, compute_training_loss],
)
def test_every_path_applies_standing_interventions(intervened_model, edited_model, compute):
    np.testing.assert_allclose(compute(intervened_model), compute(edited_model), atol=1e-4)


def test_first_call_of_an_intervened_model_may_be_under_jit(tiny_model):
    config = dataclasses.replace(tiny.CONFIG, encoder_layers=0, decoder_layers=0)
    model = tiny.with_weights(tiny_model, tiny.make_weights(config), config)
    scaled = model.intervene(interventions=(Site("decoder_final", 0, "output"), t5peek.Scale(FACTOR)))
    ids = np.array([[5, 6, 1]])
    np.testing.assert_allclose(jax.jit(scaled.logits)(ids, ids), FACTOR * model.logits(ids, ids), atol=1e-5)
    np.testing.assert_allclose(scaled.logits(ids, ids), FACTOR * model.logits(ids, ids), atol=1e-5)


def test_standing_interventions_come_first_and_can_be_removed(tiny_model, intervened_model, tmp_path):
    shifts = [(site, t5peek.Shift(np.float32(1))) for site in SITES]
    expected = tiny_model.run(EXAMPLES, mask=MASK, interventions=SCALES + shifts).log_probs
    np.testing.assert_allclose(intervened_model.run(EXAMPLES, interventions=shifts).log_probs, expected, atol=1e-4)
    np.testing.assert_array_equal(intervened_model.standing_mask.cross, MASK.cross)
    with pytest.raises(UserError, match="remove_interventions"):
        t5peek.save(intervened_model, tmp_path)
    restored = intervened_model.remove_interventions()
    np.testing.assert_array_equal(restored.run(EXAMPLES).log_probs, tiny_model.run(EXAMPLES).log_probs)


def test_patch_with_several_sources_cannot_be_standing(tiny_model):
    patch = t5peek.ActivationPatch.at(Site("cross", 0, "output"), np.zeros((2, 3, tiny.CONFIG.d_model)))
    with pytest.raises(UserError, match="each of 2 questions"):
        tiny_model.intervene(interventions=patch)
