"""The settings of `studies.gradients`, and the macros of its command."""

from pydantic import Field

from t5peek.cli.options import CommonOptions, SpacyPipeline
from t5peek.cli.spec import CommandSpec
from t5peek.evaluation.settings import LossSettings


class GradientSettings(LossSettings):
    """The keywords of `studies.gradients`."""

    type_shuffle: bool | None = Field(
        None,
        description="Map again with each answer replaced by one of another entity type. None: if the questions have "
        "types or a spaCy pipeline is available.",
    )
    type_agreement: bool | None = Field(
        None,
        description="Count how often prediction and answer share an entity type. Questions that have their own types "
        "need a named spaCy pipeline for this. None: if a pipeline is available.",
    )
    spacy: SpacyPipeline = None


class GradientOptions(GradientSettings, CommonOptions):
    """The macros of `python -m t5peek.gradients`."""


COMMAND = CommandSpec(
    name="gradients",
    description="Map the loss's gradient in every weight matrix, raw and scaled by the weights.",
    options=GradientOptions,
    implementation="t5peek.studies.gradient_maps.command:GradientCommand",
)
