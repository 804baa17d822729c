"""Describes what a pass measures in each layer. This module does not import JAX, so settings can use it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from t5peek.nn.config import T5Config
from t5peek.nn.sublayers import Sublayer, SublayerId, UnitKind

if TYPE_CHECKING:
    import numpy as np

    from t5peek.common.step_cache import Arrays
    from t5peek.engine.batching import TokenizedExample
    from t5peek.engine.model import Model
    from t5peek.nn.hooks import Hook
    from t5peek.nn.masks import Mask


class Calibration(NamedTuple):
    """For a measurement that depends on statistics of the unmasked model, and on the current mask.

    Attributes:
        name: Part of the name of the step that stores the statistics.
        check_size: Raises `UserError` if the statistics would be too large.
        compute_statistics: Runs once, on examples whose targets are the model's own answers.
        prepare: From the statistics and a mask, to the model to measure and each sublayer's hook.
    """

    name: str
    check_size: Callable[[T5Config, UnitKind], None]
    compute_statistics: Callable[[Model, UnitKind, Sequence[TokenizedExample]], Arrays]
    prepare: Callable[[Model, UnitKind, Mask | None, Arrays], tuple[Model, Mapping[SublayerId, Hook]]]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A value for each example and unit, in every layer of some sublayers.

    Attributes:
        sublayers: All of one unit kind.
        hooks: By site name. A site that the model lacks is skipped.
        combine: From one layer's hook outputs, `[hooks, examples, units, ...]`, to `[examples, units, ...]`.
        uses_known_answers: Measure only the questions that the unmodified model answers correctly, with its own
            answers as the targets.
        calibration: Supplies `hooks_by_layer`, and needs a pass of its own.
        hooks_by_layer: Replaces `hooks` in those layers.
    """

    sublayers: tuple[Sublayer, ...]
    hooks: Mapping[str, Hook]
    combine: Callable[[np.ndarray], Any] = lambda outputs: outputs[0]
    uses_known_answers: bool = False
    calibration: Calibration | None = None
    hooks_by_layer: Mapping[SublayerId, Hook] = dataclasses.field(default_factory=dict)

    @property
    def unit_kind(self) -> UnitKind:
        """The unit kind of `sublayers`."""
        return self.sublayers[0].unit_kind
