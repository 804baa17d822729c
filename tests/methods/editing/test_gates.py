"""Gates and their statistics, on synthetic states: a constant, a subject, a relation and a wording."""

import numpy as np
import pytest

from t5peek.methods.editing.gates import RAMP_WIDTH, GateFitter
from t5peek.methods.editing.statistics import InputStatisticsFitter

WIDTH = 192
THRESHOLD = 0.38


class StateGenerator:
    """Wordings vary along a few directions, and by more than relations do, so an unwhitened gate would fail."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.constant = 2 * self.rng.normal(size=WIDTH)
        self.relations = 0.3 * self.rng.normal(size=(20, WIDTH))
        self.wording_basis = 0.5 * self.rng.normal(size=(6, WIDTH))

    def draw_subject(self):
        subject = self.rng.normal(size=(2, WIDTH))
        return subject - np.outer(subject @ self.constant, self.constant) / (self.constant @ self.constant)

    def draw_states(self, subject, relation):
        wording = self.rng.normal(size=6) @ self.wording_basis + 0.05 * self.rng.normal(size=subject.shape)
        return (self.constant + subject + self.relations[relation] + wording).astype(np.float32)

    def fit_statistics(self):
        fitter = InputStatisticsFitter(1)
        all_states = []
        for _ in range(400):
            subject = self.draw_subject()
            relations = self.rng.choice(20, 4, replace=False).tolist()
            states = np.array([[self.draw_states(subject, relation) for _ in range(2)] for relation in relations])
            all_states.append(states)
            fitter.add_subject(states, relations)
        fitter.add_tokens(np.reshape(all_states, (-1, WIDTH)))
        return fitter.get_statistics()


@pytest.fixture(scope="module")
def case():
    generator = StateGenerator(0)
    fitter = GateFitter(generator.fit_statistics())
    subject = generator.draw_subject()
    keys = generator.draw_states(subject, 0)
    references = np.mean([generator.draw_states(subject, relation) for relation in range(1, 7)], axis=0)
    gate = fitter.fit_gate(keys, references)
    [index] = np.flatnonzero((keys == gate.anchors[0]).all(axis=1))
    return generator, fitter, subject, keys[index], references[index], index, gate


def test_gate_accepts_only_its_subject_under_its_relation(case):
    generator, _, subject, key, reference, index, gate = case

    def score(subject, relation):
        return generator.draw_states(subject, relation)[index] @ gate.direction

    np.testing.assert_allclose([key @ gate.direction, reference @ gate.direction], [1, 0], atol=1e-4)
    assert min(score(subject, 0) for _ in range(50)) > THRESHOLD
    assert max(score(subject, relation) for relation in range(7, 20)) < THRESHOLD
    assert max(score(generator.draw_subject(), 0) for _ in range(200)) < THRESHOLD


def test_ramp_is_a_step_function_of_the_score(case):
    *_, key, reference, _, gate = case
    scores = np.linspace(-0.5, 1.5, 41)
    rectified = np.maximum((reference + scores[:, None] * (key - reference)) @ gate.get_ramp_rows(THRESHOLD).T, 0)
    activations = rectified[:, 0] - rectified[:, 1]
    assert not activations[scores < THRESHOLD - RAMP_WIDTH].any()
    np.testing.assert_allclose(activations[scores > THRESHOLD + RAMP_WIDTH], 1, atol=0.1)


def test_excluded_states_are_rejected_and_the_key_is_not(case):
    generator, fitter, subject, key, reference, index, gate = case
    states = np.array([generator.draw_states(subject, 0)[index] for _ in range(5)])
    limits = np.array([0.2, 0.2, 0.0, 0.2, np.inf])
    corrected = fitter.exclude_states(gate, states, limits)
    assert (states @ gate.direction > 0.5).all()
    assert (states @ corrected.direction < limits + 0.021).all()
    np.testing.assert_allclose([key @ corrected.direction, reference @ corrected.direction], [1, 0], atol=1e-4)


def test_streamed_statistics_equal_those_of_all_rows():
    states = np.random.default_rng(0).normal(3, 1, size=(6, 2, 3, 2, 5))  # subjects, relations, wordings, tokens
    fitter = InputStatisticsFitter(5)
    for subject_states in states:
        fitter.add_tokens(subject_states.reshape(-1, 5))
        fitter.add_subject(subject_states, [7, 3])
    actual = fitter.get_statistics()
    rows = states.reshape(-1, 5)
    groups = states.swapaxes(2, 3).reshape(-1, 3, 5)
    np.testing.assert_allclose(actual.total_covariance, np.cov(rows.T, bias=True), atol=1e-10)
    np.testing.assert_allclose(actual.wording_covariance, np.mean([np.cov(group.T) for group in groups], axis=0))
    np.testing.assert_allclose(actual.relation_offsets, states.mean(axis=(0, 2, 3)) - rows.mean(axis=0))
    np.testing.assert_array_equal(actual.background, rows[::5])
