import numpy as np
import pytest
from scipy import linalg

from t5peek.methods.erasure import compute_moments, create_random_eraser, fit_inlp, fit_leace
from t5peek.studies.amnesic_probing.probes import predict_with_probe


def make_labelled_states(seed, count, width=12):
    """Unequal classes, with variances that span four orders of magnitude, far from the origin."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=[0.6, 0.3, 0.1])
    states = (rng.normal(size=(count, width)) + rng.normal(size=(3, width))[labels]) * np.logspace(-1, 1, width)
    return (states @ linalg.orth(rng.normal(size=(width, width))) + 50).astype(np.float32), labels


@pytest.mark.parametrize("seed", range(3))
def test_leace_matches_closed_form_and_equalizes_class_means(seed):
    states, labels = make_labelled_states(seed, 100_000)
    mean = states.mean(axis=0, dtype=float)
    erased = fit_leace(compute_moments(states, labels))(states).astype(np.float64)
    np.testing.assert_allclose([erased[labels == label].mean(axis=0) for label in range(3)], [mean] * 3, atol=1e-3)
    centered = states - mean
    root = linalg.sqrtm(np.cov(states.T))
    cross_covariance = np.linalg.solve(root, centered.T @ np.eye(3)[labels][:, :2])
    expected = states - centered @ (root @ cross_covariance @ np.linalg.pinv(cross_covariance) @ np.linalg.inv(root)).T
    assert np.linalg.norm(erased - expected) < 0.02 * np.linalg.norm(states - expected)  # the shrinkage


@pytest.mark.parametrize("seed", range(3))
def test_inlp_is_orthogonal_projection_that_defeats_new_probe(seed):
    states, labels = make_labelled_states(seed, 30_000, 48)
    fit, held_out, test = np.split(states, 3)
    fit_labels, held_out_labels, test_labels = np.split(labels, 3)
    moments = compute_moments(fit, fit_labels)
    eraser = fit_inlp(moments, held_out, held_out_labels)
    np.testing.assert_allclose(eraser.read.T @ eraser.write, np.eye(eraser.direction_count), atol=1e-9)
    assert 0 < eraser.direction_count < 48
    assert np.mean(predict_with_probe(held_out, held_out_labels, test) == test_labels) > 0.9
    erased_predictions = predict_with_probe(eraser(held_out), held_out_labels, eraser(test))
    assert np.mean(erased_predictions == test_labels) < np.mean(test_labels == 0) + 0.03
    assert create_random_eraser(eraser, 0).direction_count == eraser.direction_count
    expected_variance = np.square(fit - eraser(fit)).mean() / fit.var(axis=0).mean()
    assert moments.compute_removed_variance(eraser) == pytest.approx(expected_variance, rel=1e-3)
    assert fit_inlp(compute_moments(fit, fit_labels[::-1]), held_out, held_out_labels[::-1]).direction_count == 0
