"""The settings of `studies.roles`. They are macros of `python -m t5peek.prune`."""

from typing import Literal

from pydantic import Field

from t5peek.common.settings import Items
from t5peek.evaluation.settings import AblationSetting, GradientReduction, LossSettings, OnlyKnown, PruningStep
from t5peek.nn.sublayers import HEADS, NEURONS

_SUBLAYER_NAMES = tuple(sublayer.name for sublayer in (*HEADS.sublayers, *NEURONS.sublayers))


class RoleSettings(LossSettings):
    """The keywords of `studies.roles`."""

    reduction: GradientReduction = "absolute"
    ablation: AblationSetting = "zero"
    step: PruningStep = 0.1
    only_known: OnlyKnown = False
    roles: Items[Literal[_SUBLAYER_NAMES]] = Field(  # type: ignore[valid-type]
        _SUBLAYER_NAMES,
        description="The sublayer types to prune one at a time, least important first by grad_avg, in order to "
        "classify the changed predictions. If it is not empty, the prune command does this instead of its curves.",
    )
    drop: float = Field(
        0.3333,
        ge=0.01,
        le=1,
        description="With roles, the fraction of the unpruned model's metric that each sublayer type must lose. "
        "The paper's is 10 points of 29.",
    )
