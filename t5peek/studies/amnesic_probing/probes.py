"""A linear probe. It is logistic regression, and so differs from the classifier that INLP erases for."""

import warnings

import numpy as np

from t5peek.methods.erasure import Labels, States

_INVERSE_PENALTIES = (1e-3, 1e-2, 1e-1)
_RIDGE = 0.1  # of the mean variance, so that whitening does not amplify rounding errors in erased directions


def predict_with_probe(states: States, labels: Labels, test_states: States) -> Labels:
    """Trains a probe and applies it to other states.

    Args:
        states: `[states, width]`. The last fifth selects the regularisation, and the others are trained on.
        labels: `[states]`.
        test_states: `[test_states, width]`.

    Returns:
        `[test_states]`, the predicted labels. They are the majority class if no probe beats that in validation.
    """
    from sklearn.exceptions import ConvergenceWarning  # takes a second
    from sklearn.linear_model import LogisticRegression

    train_count = len(states) * 4 // 5
    majority = np.bincount(labels).argmax()
    best_accuracy = np.mean(labels[train_count:] == majority)
    predictions = np.full(len(test_states), majority)
    mean = states.mean(axis=0, dtype=np.float64)
    variances, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(states.T)))
    if len(set(labels[:train_count])) < 2 or variances.max() < 1e-10 * np.square(mean).sum():
        return predictions
    whitening = (eigenvectors / np.sqrt(variances.clip(0) + _RIDGE * variances.mean())).astype(np.float32)
    states, test_states = ((array - mean).astype(np.float32) @ whitening for array in (states, test_states))
    classifier = LogisticRegression(warm_start=True, tol=1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # stopping early only regularises more
        warnings.filterwarnings("ignore", "The number of unique classes")
        for inverse_penalty in _INVERSE_PENALTIES:
            classifier.set_params(alpha=1 / (inverse_penalty * max(1, 2000 / train_count)))
            classifier.fit(states[:train_count], labels[:train_count])
            accuracy = classifier.score(states[train_count:], labels[train_count:])
            if accuracy > best_accuracy:
                best_accuracy = accuracy
                predictions = classifier.predict(test_states)
    return predictions
