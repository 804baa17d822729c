"""The settings of `studies.noise`, and the macros of its command."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from t5peek.cli.options import CommonOptions
from t5peek.cli.spec import CommandSpec
from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.settings import UniqueItems
from t5peek.evaluation.settings import MAX_SEED_COUNT, LossSettings, OnlyKnown

_Sigma = Annotated[float, Field(ge=1e-9, le=10**6)]


class NoiseSettings(LossSettings):
    """The keywords of `studies.noise`."""

    sites: UniqueItems[Literal["q", "k", "v", "ff"]] = Field(
        ("q", "k", "v", "ff"),
        min_length=1,
        description="Where noise is added, to one site at a time in all layers: the queries, keys or values of every "
        "attention sublayer, or the feed-forward output.",
    )
    absolute_sigmas: UniqueItems[_Sigma] = Field(
        (0.03, 0.1, 0.3, 1.0), description="Standard deviations of the noise, equal in all layers, as in the paper."
    )
    relative_sigmas: UniqueItems[_Sigma] = Field(
        (0.1, 0.25, 0.5, 1.0), description="Standard deviations as multiples of the site's clean RMS in each layer."
    )
    noise_seeds: int = Field(
        3, ge=1, le=MAX_SEED_COUNT, description="The number of random draws that each result is the mean of."
    )
    only_known: OnlyKnown = False

    @model_validator(mode="after")
    def _check_sigmas(self) -> Self:
        if not self.absolute_sigmas and not self.relative_sigmas:
            names = f"{spell_setting('absolute_sigmas')} and {spell_setting('relative_sigmas')}"
            raise UserError(f"{names} are both empty. Give at least one sigma.")
        return self


class NoiseOptions(NoiseSettings, CommonOptions):
    """The macros of `python -m t5peek.noise`."""


COMMAND = CommandSpec(
    name="noise",
    description="Add noise to q, k, v or the feed-forward output, and show what the model forgets.",
    options=NoiseOptions,
    implementation="t5peek.studies.noise_injection.command:NoiseCommand",
)
