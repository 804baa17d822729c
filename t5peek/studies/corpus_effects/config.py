"""The settings of `studies.causal`, and the macros of its command."""

from typing import Self

from pydantic import Field, model_validator

from t5peek.cli.options import (
    FactLimit,
    ModelOptions,
    OptionalInput,
    OptionalPath,
    OptionalPaths,
    OutputOptions,
    RelationOptions,
    TextField,
)
from t5peek.cli.spec import CommandSpec
from t5peek.common.constants import DEFAULT_MODEL
from t5peek.common.errors import UserError
from t5peek.evaluation.settings import SeedSettings

MIN_SUBJECTS_PER_ARM = 10


class CausalSettings(SeedSettings):
    """The keywords of `studies.causal`."""

    text_field: TextField = "text"
    baseline_subjects: int | None = Field(
        100,
        ge=MIN_SUBJECTS_PER_ARM,
        le=10**7,
        description="The number of subjects per shortcut on which the random-weights baseline is evaluated, which is "
        "slow. None: all.",
    )


class CausalOptions(CausalSettings, OutputOptions, RelationOptions, ModelOptions):
    """The macros of `python -m t5peek.causal`."""

    model: OptionalInput = Field(  # type: ignore[assignment]
        DEFAULT_MODEL,
        description="A hub name, a directory, a checkpoint path or a gs:// path. None: only count the corpus.",
    )
    anti_patterns: OptionalPath = Field(
        None,
        description="A directory like PATTERNS, of patterns with a different meaning. None: the built-in ones for the "
        "built-in facts, else none.",
    )
    limit: FactLimit = None
    corpus: OptionalPaths = Field(
        None,
        description="Text or JSONL files, gzipped or not, directories of them, or paths with *. None: the built-in "
        "corpus, unless COUNTS is set.",
    )
    counts: OptionalPaths = Field(
        None, description="Directories of causal runs on other corpus files, whose counts are added. None: no others."
    )

    @model_validator(mode="after")
    def _check_has_corpus(self) -> Self:
        if self.facts and not (self.corpus or self.counts):
            raise UserError("Your own facts need a corpus. Set CORPUS to its files, or COUNTS to runs that counted it.")
        return self


COMMAND = CommandSpec(
    name="causal",
    description="Count facts in a corpus, and estimate which of its statistics explain the model's answers.",
    options=CausalOptions,
    implementation="t5peek.studies.corpus_effects.command:CausalCommand",
)
