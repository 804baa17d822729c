"""The settings of `studies.prune`, and the macros of its command."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t5peek.cli.options import CommonOptions, MapPaths, ScoringOptions
from t5peek.cli.spec import CommandSpec
from t5peek.common.errors import UserError
from t5peek.common.settings import Items
from t5peek.evaluation.settings import MAX_SEED_COUNT, AblationSetting, OnlyKnown, PruningStep
from t5peek.methods.importance.method_spec import PRUNING_SUFFIXES, MethodSpec, parse_method_spec
from t5peek.methods.importance.registry import RANDOM
from t5peek.nn.sublayers import UNIT_KINDS
from t5peek.studies.role_ablation.config import RoleSettings
from t5peek.studies.unit_importance.config import ScoreSettings, describe_methods


class PruneSettings(ScoreSettings):
    """The keywords of `studies.prune`."""

    methods: Items[str] = Field(("grad_avg", RANDOM), min_length=1, description=describe_methods(PRUNING_SUFFIXES))
    order: Literal["most", "least"] = Field(
        "most", description="Whether the most or the least important units are masked first."
    )
    sorting: Literal["local", "global"] = Field(
        "local", description="local ranks each sublayer type separately, and global ranks all units together."
    )
    normalize: bool | None = Field(
        None,
        description="Divide scores by their layer's l2 norm. None: do not, but add a normalised curve when the least "
        "important heads go first and a layer has 64 or more.",
    )
    ablation: AblationSetting = "zero"
    step: PruningStep = 0.1
    substeps: int = Field(
        1, ge=1, le=100, description="The number of increments in a round. Units are scored again before each."
    )
    max_pruned: float = Field(0.5, ge=0.001, le=1, description="End a curve once this fraction of the units is masked.")
    stop_below: float | None = Field(
        None,
        ge=0,
        le=1,
        description="End a curve once the task's metric is below this fraction of the unpruned model's. None: never.",
    )
    random_seeds: int = Field(
        3, ge=1, le=MAX_SEED_COUNT, description="The number of random orders that a random curve is the mean of."
    )
    only_known: OnlyKnown = False
    ridge: float = Field(
        0.03,
        ge=1e-4,
        le=100,
        description="The penalty that pulls a refit toward the original weights, as a fraction of the Gram diagonal.",
    )
    refit_ff: bool = Field(False, description="Also refit the feed-forward sublayers that have lost no neurons.")
    refit_questions: int = Field(
        1536, ge=1, le=100_000, description="The maximum number of scoring questions that a refit uses."
    )

    @model_validator(mode="after")
    def _check_ablation(self) -> Self:
        self.check_ablation(self.ablation)
        return self

    def parse_method(self, name: str) -> MethodSpec:
        """Returns the spec of `name`, an item of `methods`."""
        return parse_method_spec(
            name, PRUNING_SUFFIXES, unit_kind=UNIT_KINDS[self.unit], sorting=self.sorting, normalize=self.normalize
        )


class PruneOptions(PruneSettings, RoleSettings, ScoringOptions, CommonOptions):
    """The macros of `python -m t5peek.prune`. prune.gin overrides `ROLES` with an empty list."""

    maps: MapPaths = ()

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if self.roles and self.maps:
            raise UserError("ROLES ranks by grad_avg, and uses no MAPS. Leave one of them out.")
        return self


COMMAND = CommandSpec(
    name="prune",
    description="Mask heads or neurons round by round, and show what the model forgets.",
    options=PruneOptions,
    implementation="t5peek.studies.pruning.command:PruneCommand",
)
