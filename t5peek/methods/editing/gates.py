"""Linear discriminants that accept one token of a subject only under one relation.

A gate's score is 1 at the token in the edited question, 0 at the same token's mean under other relations, and far below
0 at the average token. Among such directions it is the one that rewording changes the least.
"""

from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from t5peek.methods.editing.states import States
from t5peek.methods.editing.statistics import InputStatistics

Vector = Float[np.ndarray, " d_model"]

RAMP_WIDTH = 0.04  # the range of scores over which an edit goes from off to on
_TOTAL_WEIGHT = 0.12  # of the covariance over all tokens, beside that between wordings
_SHRINKAGE = 0.01  # toward the identity, as a fraction of the mean variance
_RELATION_PRIOR = 2.0  # the factor on the built-in relations' covariance in the Wiener filter
_NEAREST_WEIGHT = 1.2  # of the most similar built-in relations
_NEAREST_SHARPNESS = 30.0  # the factor on their cosines in a softmax
_UNFILTERED_WEIGHT = 0.05  # keeps relations apart that resemble no built-in one
_SUBJECT_WEIGHTS = np.arange(1, 6, 0.125)  # minus the average token's score
_MIN_DEVIATIONS = 6.0  # from the average token's score up to that of the subject under other relations
_MAX_SPREAD_RATIO = 1.6
_MIN_KEY_SCORE = 0.1
_MAX_CONSTRAINTS = 32
_SCORE_TOLERANCE = 0.02


class Gate(NamedTuple):
    """Selects the tokens at which an edit applies. Its vectors are multiplied with a normalised state.

    Attributes:
        direction: Gives the score.
        constant: Gives about 1 for any state, which replaces the bias that T5 lacks.
        subject: Gives 1 for the subject's token under any relation, and about 0 for other tokens.
        anchors: The two states whose scores are 1 and 0.
    """

    direction: Vector
    constant: Vector
    subject: Vector
    anchors: Float[np.ndarray, "2 d_model"]

    def get_ramp_rows(self, threshold: float) -> Float[np.ndarray, "2 d_model"]:
        """Returns two rows whose rectified products with a state differ by 0 below `threshold`, and by 1 above it."""
        ends = threshold + RAMP_WIDTH * np.array([[-0.5], [0.5]])
        return (self.direction - ends * self.constant) / RAMP_WIDTH


class GateFitter:
    """Fits the gates of one layer, which has `statistics`."""

    def __init__(self, statistics: InputStatistics) -> None:
        total = statistics.total_covariance
        ridge = _SHRINKAGE * np.trace(total) / len(total) * np.eye(len(total))
        self._statistics = statistics
        self._precision = np.linalg.inv(statistics.wording_covariance + _TOTAL_WEIGHT * total + ridge)
        self._whitened_relations = statistics.relation_offsets @ self._precision
        self._relation_gram = self._whitened_relations @ statistics.relation_offsets.T
        self._constant = np.linalg.solve(total + ridge / 50, statistics.mean)

    @property
    def relation_separation(self) -> float:
        """The variance between the built-in relations, in units of that between wordings, summed over directions."""
        return float(np.diag(self._relation_gram).mean())

    def fit_gate(self, keys: States, references: States) -> Gate:
        """Chooses a token of a subject, and fits its gate.

        Args:
            keys: The states of the subject's tokens in the edited question.
            references: Their means over questions under other relations.

        Returns:
            The gate of the last token that is specific to the subject.
        """
        mean = self._statistics.mean
        offsets = keys.astype(np.float64) - references
        subject_rows = np.array(
            [self._solve_constraints(np.array([*pair, mean]), [1, 1, 0]) for pair in zip(keys, references, strict=True)]
        )
        # An attention sink's state says nothing of its token, so its gate would have to accept unrelated tokens.
        spreads = self._measure_spreads(subject_rows)
        is_specific = spreads <= _MAX_SPREAD_RATIO * spreads.min()
        index = int(np.flatnonzero(is_specific)[-1])
        key = keys[index]

        # The relation shifts all of a subject's tokens alike.
        offset = self._remove_wording(offsets[is_specific].mean(axis=0)) + _UNFILTERED_WEIGHT * offsets[index]
        rows = np.array([offset, references[index], mean])
        relation = self._solve_constraints(rows, [1, 0, 0])
        if relation @ key < _MIN_KEY_SCORE:  # this token's own offset disagrees
            rows[0] = offsets[index]
            relation = self._solve_constraints(rows, [1, 0, 0])
        relation /= relation @ key
        other_tokens = self._solve_constraints(rows, [0, 0, 1])
        other_tokens -= (other_tokens @ key) * relation

        # The subject's term adds noise to the relation's, so it gets the least weight that rejects other tokens.
        directions = relation - _SUBJECT_WEIGHTS[:, None] * other_tokens
        deviations = _SUBJECT_WEIGHTS / self._measure_spreads(directions)
        direction = directions[np.argmax(deviations >= min(_MIN_DEVIATIONS, 0.95 * deviations.max()))]
        anchors = np.array([key, references[index]])
        return Gate(direction, self._constant / (self._constant @ key), subject_rows[index], anchors)

    def exclude_states(self, gate: Gate, states: States, limits: Float[np.ndarray, " tokens"]) -> Gate:
        """Corrects a gate by as little as possible, adding the most violated constraint until none is.

        Args:
            gate: From `fit_gate`.
            states: States that the gate must reject.
            limits: The highest score for each of `states`.

        Returns:
            The corrected gate. It may still accept a state that is almost equal to its first anchor.
        """
        rows = [*gate.anchors, self._statistics.mean]
        corrections = [0.0] * len(rows)
        direction = gate.direction
        for _ in range(_MAX_CONSTRAINTS):
            excess = states @ direction.astype(np.float32) - limits
            worst = excess.argmax()
            if excess[worst] < _SCORE_TOLERANCE:
                break
            rows.append(states[worst])
            corrections.append(limits[worst] - states[worst] @ gate.direction)
            direction = gate.direction + self._solve_constraints(np.array(rows), corrections)
        return gate._replace(direction=direction / (direction @ gate.anchors[0]))

    def _remove_wording(self, offset: Vector) -> Vector:
        """Returns the part of `offset` that is due to the relation, as a combination of the built-in relations."""
        gram = self._relation_gram
        products = self._whitened_relations @ offset
        # The Wiener filter, for a signal with the relations' covariance and noise with that between wordings.
        coefficients = np.linalg.solve(gram + len(gram) / _RELATION_PRIOR * np.eye(len(gram)), products)
        cosines = products / np.sqrt(np.diag(gram) * (offset @ self._precision @ offset))
        nearest = scipy.special.softmax(_NEAREST_SHARPNESS * cosines)
        return (coefficients + _NEAREST_WEIGHT * nearest) @ self._statistics.relation_offsets

    def _measure_spreads(self, directions: Float[np.ndarray, "rows d_model"]) -> Float[np.ndarray, " rows"]:
        """Returns the standard deviation, over all tokens, of the product with each of `directions`."""
        return np.sqrt(np.sum((directions @ self._statistics.total_covariance) * directions, axis=1))

    def _solve_constraints(self, rows: Float[np.ndarray, "constraints d_model"], scores: list[float]) -> Vector:
        """Returns the direction of least variance whose products with `rows` are `scores`."""
        whitened = rows @ self._precision
        return np.linalg.lstsq(whitened @ rows.T, scores, rcond=1e-10)[0] @ whitened
