import dataclasses

import numpy as np
import pytest
from scipy import special

import t5peek
from t5peek.evaluation.settings import EvaluationSettings
from t5peek.methods.erasure import Eraser, create_random_eraser
from t5peek.studies.amnesic_probing.datasets import FIT, QuestionProbingDataset, WordProbingDataset
from tests import reference_t5, tiny

WIDTH = tiny.CONFIG.d_model
WEIGHTS = tiny.make_weights()


@pytest.mark.parametrize(("mode", "stack", "index"), [("masked", "encoder", 0), ("unmasked", "decoder", 1)])
def test_word_states_and_erased_predictions_match_reference(tiny_model, mode, stack, index):
    layer = f"{stack}/{index}"
    erased_site = (f"{stack}_ff", index, "after")
    (treebank,) = t5peek.treebanks(limit=4)
    dataset = WordProbingDataset(tiny_model, treebank, mode, [layer], max_words=30, seed=0)
    eraser = create_random_eraser(Eraser(np.ones(WIDTH), np.ones((WIDTH, 9)), np.ones((WIDTH, 9))), 0)

    def erase_site(site, value):
        return eraser(value) if site == erased_site else value

    expected_divergences = []
    for row, item in dataset.items.iterrows():
        example = dataset.examples[item["example"]]
        if mode == "masked":
            assert example.inputs[item["encoder"]] == example.target[0] == 255
        arguments = WEIGHTS, tiny.ONES, *example, tiny.CONFIG
        expected_state = reference_t5.capture_states(*arguments)[erased_site][item[stack]]
        np.testing.assert_allclose(dataset.get_states(layer)[row], expected_state, atol=1e-3)
        if dataset.is_evaluated[row]:
            clean = special.softmax(reference_t5.run_forward(*arguments)[0][item["decoder"]])
            erased = special.softmax(reference_t5.run_forward(*arguments, edit=erase_site)[0][item["decoder"]])
            expected_divergences.append(clean @ np.log(clean / erased))
    assert len(expected_divergences) > 2
    divergences = dataset.evaluate_erasers(layer, [eraser]).divergences[1]
    np.testing.assert_allclose(divergences, expected_divergences, rtol=2e-3, atol=1e-5)


def test_question_states_match_reference_and_erasure_applies_in_generation(tiny_model):
    questions = tiny.make_half_correct_questions(tiny_model)
    typed = [dataclasses.replace(example, type="AB"[len(example.question) % 2]) for example in questions]
    dataset = QuestionProbingDataset(tiny_model, t5peek.questions(typed), EvaluationSettings(max_answer_tokens=4))
    expected_states = [
        reference_t5.capture_states(WEIGHTS, tiny.ONES, ids, [1], tiny.CONFIG)["encoder_ff", 1, "after"].mean(axis=0)
        for ids in tiny_model.text.encode([example.question for example in dataset.questions])
    ]
    np.testing.assert_allclose(dataset.get_states("encoder/1"), expected_states, atol=1e-3)
    erasers = [Eraser(np.zeros(WIDTH), basis, basis) for basis in (np.zeros((WIDTH, 0)), np.eye(WIDTH))]
    clean, unchanged, zeroed = dataset.evaluate_erasers("encoder/1", erasers).is_correct
    is_known = np.array([example.target != "wrong" for example in dataset.questions])
    assert clean.tolist() == unchanged.tolist() == is_known[dataset.items["split"] != FIT].tolist()
    assert zeroed.sum() < clean.sum()
