"""The importance methods (section 4.2 of the paper). A unit's score is the mean of its measurement over examples.

To add a method, write its builder here and add it to `IMPORTANCE_METHODS`. `--help` reads this module, so the builders
import JAX code when they are called.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from t5peek.common.constants import Reduction
from t5peek.methods.measurement import Measurement
from t5peek.nn.sublayers import HEADS, UnitKind

RANDOM = "random"


class ImportanceMethod(NamedTuple):
    """An entry of `IMPORTANCE_METHODS`.

    Attributes:
        label: For figures.
        build_measurement: None if the scores are random draws.
    """

    label: str
    build_measurement: Callable[[UnitKind, Reduction], Measurement] | None


def build_attn(unit_kind: UnitKind, reduction: Reduction) -> Measurement:
    """Returns |dL/dxi|, the gradient of each unit's mask. It keeps its sign if `reduction` is `signed`."""
    from t5peek.engine.measurement_hooks import MaskGradient

    gradient = Measurement(unit_kind.sublayers, {unit_kind.site: MaskGradient()})
    return gradient if reduction == "signed" else dataclasses.replace(gradient, combine=lambda values: abs(values[0]))


def build_grad_avg(unit_kind: UnitKind, reduction: Reduction) -> Measurement:
    """Returns avg(g(W_q)) + avg(g(W_k)) + avg(g(W_v)) under `reduction`; for a neuron, over all its weights."""
    from t5peek.engine.measurement_hooks import WeightGradient

    sites = unit_kind.input_matrices if unit_kind is HEADS else (*unit_kind.input_matrices, "output")
    hooks = dict.fromkeys(sites, WeightGradient(reduction=reduction))
    return Measurement(unit_kind.sublayers, hooks, lambda values: values.sum(axis=0))


def build_norm(unit_kind: UnitKind, _reduction: Reduction) -> Measurement:
    """Returns the sum over tokens of ||z||, the norm of each unit's output."""
    from t5peek.engine.measurement_hooks import UnitNorm

    return Measurement(unit_kind.sublayers, {unit_kind.site: UnitNorm()})


def build_fisher(unit_kind: UnitKind, _reduction: Reduction) -> Measurement:
    """Returns (dL/dxi)^2 on the answers that the model knows."""
    gradient = build_attn(unit_kind, "signed")
    return dataclasses.replace(gradient, combine=lambda values: values[0] ** 2, uses_known_answers=True)


def build_unique(unit_kind: UnitKind, reduction: Reduction) -> Measurement:
    """Returns `fisher` of the part of each unit's output that a refit could not recover from the other units."""
    from t5peek.methods.importance.redundancy import UNIQUE_CALIBRATION

    return dataclasses.replace(build_fisher(unit_kind, reduction), calibration=UNIQUE_CALIBRATION)


IMPORTANCE_METHODS = {
    "attn": ImportanceMethod("Mask gradient", build_attn),
    "grad_avg": ImportanceMethod("Weight gradient", build_grad_avg),
    "norm": ImportanceMethod("Output norm", build_norm),
    "fisher": ImportanceMethod("Fisher information", build_fisher),
    "unique": ImportanceMethod("Unique Fisher information", build_unique),
    RANDOM: ImportanceMethod("Random", None),
}
