"""The settings of `studies.importance`, and the macros of its command."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field, model_validator

from t5peek.cli.options import CommonOptions, MapPaths, ScoringOptions, SpacyPipeline
from t5peek.cli.spec import CommandSpec
from t5peek.common.arguments import spell_setting
from t5peek.common.constants import Ablation
from t5peek.common.errors import UserError
from t5peek.common.settings import Items
from t5peek.evaluation.settings import GradientReduction, LossSettings
from t5peek.methods.importance.method_spec import UNIT_SUFFIXES, MethodSpec, Suffix, parse_method_spec
from t5peek.methods.importance.registry import IMPORTANCE_METHODS
from t5peek.methods.measurement import Measurement
from t5peek.nn.sublayers import HEADS, UNIT_KINDS, UnitName


def describe_methods(suffixes: Mapping[str, Suffix]) -> str:
    """Returns the description of a `methods` setting that accepts `suffixes`."""
    endings = ", ".join(
        f"_{name}" if name == suffix.label else f"_{name} ({suffix.label})" for name, suffix in suffixes.items()
    )
    return f"Any of {', '.join(IMPORTANCE_METHODS)}. Suffixes override the settings for one method: {endings}."


def needs_own_pass(measurement: Measurement) -> bool:
    """Returns whether `measurement` adapts to the scoring questions, so that it cannot share a pass over them."""
    return measurement.uses_known_answers or measurement.calibration is not None


class ScoreSettings(LossSettings):
    """How units are scored, in `studies.importance` and `studies.prune`."""

    methods: Items[str] = Field(("grad_avg",), min_length=1, description=describe_methods(UNIT_SUFFIXES))
    unit: UnitName = Field("heads", description="What is scored: attention heads or feed-forward neurons.")
    reduction: GradientReduction = "absolute"

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        self.list_method_specs()
        return self

    def parse_method(self, name: str) -> MethodSpec:
        """Returns the spec of `name`, an item of `methods`."""
        return parse_method_spec(name, UNIT_SUFFIXES, unit_kind=UNIT_KINDS[self.unit])

    def list_method_specs(self) -> list[MethodSpec]:
        """Returns the spec of each distinct item of `methods`."""
        return [self.parse_method(name) for name in dict.fromkeys(self.methods)]

    def build_measurements(self) -> dict[str, Measurement]:
        """Returns the measurements of `methods`, by `MethodSpec.score_name`."""
        measurements: dict[str, Measurement] = {}
        for spec in self.list_method_specs():
            measurements |= spec.build_measurements(self.reduction)
        return measurements

    def check_ablation(self, ablation: Ablation) -> None:
        """Raises `UserError` if one of `methods` fits weights to replace masked units, and `ablation` does too."""
        if ablation == "zero":
            return
        for spec in self.list_method_specs():
            measurements = spec.build_measurements(self.reduction).values()
            if spec.refit or any(measurement.calibration for measurement in measurements):
                raise UserError(
                    f"{spec.name} refits the remaining units to replace the masked ones, so it needs "
                    f"{spell_setting('ablation')}=zero, not {ablation}. Use fisher, and no _refit suffix."
                )


class ImportanceSettings(ScoreSettings):
    """The keywords of `studies.importance`."""

    by_type: bool | None = Field(
        False,
        description="Also map the first method for each entity type of the answer. None: only if the questions have "
        "types or a spaCy pipeline is installed.",
    )
    min_type_count: int = Field(10, ge=1, le=10**6, description="Types with fewer questions than this get no map.")
    spacy: SpacyPipeline = None

    @model_validator(mode="after")
    def _check_by_type(self) -> Self:
        if self.by_type is False:
            return self
        eligible = [
            name
            for name, method in IMPORTANCE_METHODS.items()
            if method.build_measurement and not needs_own_pass(method.build_measurement(HEADS, self.reduction))
        ]
        first = self.parse_method(self.methods[0])
        if first.method not in eligible or first.unit_kind is not HEADS or self.reduction == "signed":
            raise UserError(
                f"{spell_setting('by_type')} maps the first of {spell_setting('methods')}, which must be one of "
                f"{', '.join(eligible)}, on heads and with an unsigned {spell_setting('reduction')}."
            )
        return self


class ImportanceOptions(ImportanceSettings, ScoringOptions, CommonOptions):
    """The macros of `python -m t5peek.importance`."""

    maps: MapPaths = ()


COMMAND = CommandSpec(
    name="importance",
    description="Score how much each attention head or neuron matters to the answers.",
    options=ImportanceOptions,
    implementation="t5peek.studies.unit_importance.command:ImportanceCommand",
)
