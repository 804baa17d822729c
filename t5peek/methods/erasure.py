"""Linear concept erasers. Each is fitted from moments, so the states are read once, and preserves their mean."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg

from t5peek.methods.gram import GramAccumulator
from t5peek.nn.interventions import Affine

States = Float[np.ndarray, "states width"]
Labels = Int[np.ndarray, " states"]  # from 0

INLP_TOLERANCE = 0.01  # INLP stops this close to the accuracy of the majority class
_RIDGES = (0.1, 0.001)  # as fractions of the mean variance
_LOGIT_SCALES = (2, 1, 0.5, 0.25, 0.125)
_CHUNK_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class Eraser:
    """The map `x - (x - mean) @ read @ write.T`.

    Attributes:
        mean: `[width]`, the state that is left unchanged.
        read: `[width, directions]`, extracts the components to remove.
        write: `[width, directions]`, the directions along which they are removed.
    """

    mean: Float[np.ndarray, " width"]
    read: Float[np.ndarray, "width directions"]
    write: Float[np.ndarray, "width directions"]

    @property
    def direction_count(self) -> int:
        """The rank of the removed subspace."""
        return self.read.shape[1]

    def __call__(self, states: States) -> States:
        """Returns the erased `states`, `[states, width]`, in their dtype."""
        read, write, mean = (array.astype(states.dtype) for array in (self.read, self.write, self.mean))
        return states - (states - mean) @ read @ write.T

    def to_hook(self) -> Affine:
        """Returns the same map as a hook."""
        removed = self.read @ self.write.T
        return Affine((np.eye(len(removed)) - removed).astype(np.float32), (self.mean @ removed).astype(np.float32))


class Moments(NamedTuple):
    """The first and second moments of labelled states.

    Attributes:
        sample_size: The number of states.
        mean: `[width]`.
        covariance: `[width, width]`.
        classes: `[classes]`, the labels that occur.
        priors: `[classes]`, the fraction of the states in each.
        offsets: `[classes, width]`, each class's mean minus `mean`.
    """

    sample_size: int
    mean: Float[np.ndarray, " width"]
    covariance: Float[np.ndarray, "width width"]
    classes: Int[np.ndarray, " classes"]
    priors: Float[np.ndarray, " classes"]
    offsets: Float[np.ndarray, "classes width"]

    def compute_removed_variance(self, eraser: Eraser) -> float:
        """Returns the mean squared change that `eraser` makes to a state, as a fraction of the states' variance."""
        change = np.trace(eraser.read.T @ self.covariance @ eraser.read @ (eraser.write.T @ eraser.write))
        return float(change / np.trace(self.covariance))


def compute_moments(states: States, labels: Labels) -> Moments:
    """Returns the moments of `states`, `[states, width]`, whose classes are `labels`, `[states]`."""
    count = len(states)
    mean = states.mean(axis=0, dtype=np.float64)  # T5's variances span more orders of magnitude than float32 sums keep
    classes, class_indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    accumulator = GramAccumulator()
    for start in range(0, count, _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        accumulator.add_rows(states[rows] - mean, np.eye(len(classes))[class_indices[rows]])
    gram, class_sums = accumulator.get_sums()
    return Moments(count, mean, gram / count, classes, sizes / count, class_sums.T / sizes[:, None])


def fit_inlp(moments: Moments, held_out_states: States, held_out_labels: Labels) -> Eraser:
    """Iterative null-space projection (Ravfogel et al. 2020), until held-out accuracy is near the majority class's.

    The classifier is linear discriminant analysis, which follows from the moments, as do the projected moments.

    Args:
        moments: Of the states to fit on.
        held_out_states: `[states, width]`, other states.
        held_out_labels: `[states]`, their classes.

    Returns:
        An orthogonal projection.
    """
    width = len(moments.mean)
    centered = held_out_states - moments.mean.astype(held_out_states.dtype)
    majority_accuracy = np.mean(held_out_labels == moments.classes[moments.priors.argmax()])
    min_ridge = 1e-9 * np.trace(moments.covariance) / width + 1e-30
    basis = np.zeros((width, 0))
    offsets = moments.offsets
    within_covariance = moments.covariance - offsets.T * moments.priors @ offsets

    def fit_classifier() -> np.ndarray | None:
        """Returns weights that beat the majority, from the strongest ridge that does: a weak one removes more."""
        for fraction in _RIDGES:
            ridge = fraction * max(np.trace(within_covariance), 0) / (width - basis.shape[1]) + min_ridge
            weights = linalg.cho_solve(linalg.cho_factor(within_covariance + ridge * np.eye(width)), offsets.T)
            weights -= basis @ (basis.T @ weights)
            logits = centered @ weights.astype(centered.dtype) - np.einsum("kd,dk->k", offsets, weights) / 2
            # A miscalibrated classifier can fall below the majority while the property is still present.
            for logit_scale in _LOGIT_SCALES:
                predictions = moments.classes[(logit_scale * logits + np.log(moments.priors)).argmax(axis=1)]
                if np.mean(predictions == held_out_labels) > majority_accuracy + INLP_TOLERANCE:
                    return weights
        return None

    while basis.shape[1] < width and (weights := fit_classifier()) is not None:
        directions = linalg.orth(weights, rcond=1e-7)[:, : min(len(moments.classes) - 1, width - basis.shape[1])]
        basis = np.hstack([basis, directions])
        offsets = offsets - offsets @ directions @ directions.T
        within_covariance -= directions @ (directions.T @ within_covariance)
        within_covariance -= within_covariance @ directions @ directions.T
    return Eraser(moments.mean, basis, basis)


def fit_leace(moments: Moments) -> Eraser:
    """Returns LEACE (Belrose et al. 2023): the least-squares change that gives all classes of `moments` one mean.

    With few states the covariance is shrunk (Chen et al. 2010), or unseen states would be changed without bound.
    """
    width = len(moments.mean)
    trace = np.trace(moments.covariance)
    square_sum = np.square(moments.covariance).sum()
    denominator = max((moments.sample_size + 1) * (square_sum - trace**2 / width), 1e-300)
    shrinkage = min((square_sum + trace**2) / denominator, 1)
    covariance = (1 - shrinkage) * moments.covariance + (shrinkage * trace / width + 1e-30) * np.eye(width)
    write = linalg.orth(moments.offsets.T, rcond=1e-7)[:, : len(moments.classes) - 1]
    whitened = linalg.solve(covariance, write, assume_a="pos")
    return Eraser(moments.mean, whitened @ np.linalg.inv(write.T @ whitened), write)


def create_random_eraser(eraser: Eraser, seed: int) -> Eraser:
    """Returns the Rand control of `eraser`, which projects out as many directions, drawn from `seed`."""
    basis, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=eraser.read.shape))
    return Eraser(eraser.mean, basis, basis)
