"""Searches for the mask of one sublayer type under which the task's metric is nearest to a target."""

import numpy as np
from jaxtyping import Bool, Float, Int

from t5peek.engine.model import Model
from t5peek.evaluation.evaluator import Evaluator
from t5peek.methods.ablation import find_remaining_units
from t5peek.methods.importance.ranking import build_pruning_schedule
from t5peek.methods.importance.unit_vectors import build_mask, get_sublayer_indices
from t5peek.methods.measurement import Measurement
from t5peek.nn.masks import Mask
from t5peek.nn.sublayers import Sublayer

_BISECTION_COUNT = 4

ActiveUnits = Bool[np.ndarray, " units"]  # of the one sublayer type, in all its layers


class MaskSearch:
    """Masks the least important units of one sublayer type in steps, and bisects the step that passes the target.

    Args:
        model: The unpruned model.
        sublayer: The sublayer type to prune.
        evaluator: Computes the task's metric.
        baseline: The unpruned model's metric, from 0 to 1.
        target: The value to reach.

    Attributes:
        metric_values: Of each mask that was tried, by the number of masked units.
    """

    def __init__(
        self, model: Model, sublayer: Sublayer, evaluator: Evaluator, *, baseline: float, target: float
    ) -> None:
        self._model = model
        self._sublayer = sublayer
        self._evaluator = evaluator
        self._target = target
        self._indices = get_sublayer_indices(model.config, sublayer)
        self._initially_active = find_remaining_units(model, sublayer.unit_kind)[self._indices]
        self.metric_values = {int((~self._initially_active).sum()): baseline}

    def build_mask(self, is_active: ActiveUnits) -> Mask:
        """Returns the mask that keeps `is_active` of this sublayer type, and all of the others."""
        all_units = find_remaining_units(self._model, self._sublayer.unit_kind)
        all_units[self._indices] = is_active
        return build_mask(self._model.config, self._sublayer.unit_kind, all_units)

    def find_active_units(
        self, scorer: Evaluator, measurement: Measurement, scores: Float[np.ndarray, " units"], step: float
    ) -> tuple[ActiveUnits, bool]:
        """Runs the search.

        Args:
            scorer: Scores the units again after each step.
            measurement: Of this sublayer type only.
            scores: `[units]`, in the unpruned model.
            step: The fraction of this sublayer type's units that a step masks.

        Returns:
            `[units]`, the units that remain, and whether the metric fell to the target.
        """
        name = self._sublayer.name
        is_active = self._initially_active
        for fraction in build_pruning_schedule(step, 1):
            masked_count = self._initially_active.sum() - is_active.sum()
            additional_count = min(round(fraction * len(is_active)) - masked_count, is_active.sum())
            if not additional_count:
                continue
            if masked_count:
                mask = self.build_mask(is_active)
                scores = scorer.compute_importance(f"{name}-{(~is_active).sum()}", {name: measurement}, mask)[name]
            candidates = np.flatnonzero(is_active)[np.argsort(scores[is_active], kind="stable")][:additional_count]
            remaining = _remove_units(is_active, candidates)
            if self._reaches_target(remaining):
                return self._bisect_step(is_active, candidates), True
            is_active = remaining
        return is_active, False

    def _bisect_step(self, is_active: ActiveUnits, candidates: Int[np.ndarray, " candidates"]) -> ActiveUnits:
        """Masks the prefix of `candidates` that brings the metric nearest to the target, and at least one unit."""
        low, high = 0, len(candidates)
        for _ in range(_BISECTION_COUNT):
            middle = (low + high) // 2
            if self._reaches_target(_remove_units(is_active, candidates[:middle])):
                high = middle
            else:
                low = middle
        bounds = [_remove_units(is_active, candidates[:count]) for count in (high, low)]
        pruned_bounds = [bound for bound in bounds if (bound != self._initially_active).any()]
        return min(pruned_bounds, key=lambda bound: abs(self._compute_metric(bound) - self._target))

    def _reaches_target(self, is_active: ActiveUnits) -> bool:
        return self._compute_metric(is_active) <= self._target + 1e-12

    def _compute_metric(self, is_active: ActiveUnits) -> float:
        count = int((~is_active).sum())
        if count not in self.metric_values:
            name = f"{self._sublayer.name}-{count}"
            self.metric_values[count] = self._evaluator.measure_model(name, self.build_mask(is_active)).value
        return self.metric_values[count]


def _remove_units(is_active: ActiveUnits, indices: np.ndarray) -> ActiveUnits:
    remaining = is_active.copy()
    remaining[indices] = False
    return remaining
