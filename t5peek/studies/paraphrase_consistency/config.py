"""The settings of `studies.consistency` and `studies.score_predictions`, and the macros of their command."""

from typing import Self

from pydantic import Field, model_validator

from t5peek.cli.options import FactLimit, ModelOptions, OptionalInput, OptionalPath, OutputOptions, RelationOptions
from t5peek.cli.spec import CommandSpec
from t5peek.common.constants import DEFAULT_MODEL, MANY_TO_MANY_RELATIONS
from t5peek.common.errors import UserError
from t5peek.common.settings import Items, Settings


class ConsistencySettings(Settings):
    """The keywords of `studies.consistency` and `studies.score_predictions`."""

    many_to_many: Items[str] = Field(
        MANY_TO_MANY_RELATIONS,
        description="Relations in which a subject has several correct objects. They are scored, but excluded from the "
        "means over relations.",
    )


class ConsistencyOptions(ConsistencySettings, OutputOptions, RelationOptions, ModelOptions):
    """The macros of `python -m t5peek.consistency`."""

    model: OptionalInput = Field(  # type: ignore[assignment]
        None,
        description=f"A hub name, a directory, a checkpoint path or a gs:// path. None: RUN's, else {DEFAULT_MODEL}.",
    )
    limit: FactLimit = None
    predictions: OptionalPath = Field(
        None,
        description="A file of any model's predictions, with the columns of predictions.jsonl, to score without "
        "loading a model. None: MODEL makes the predictions.",
    )
    run: OptionalPath = Field(
        None, description="The directory of a prune run, whose rounds are evaluated. None: the unpruned model only."
    )
    method: str | None = Field(None, description="The curve of RUN to evaluate. None: the first that is not random.")
    rounds: Items[int] | None = Field(
        None, description="The rounds of that curve to evaluate, besides round 0. None: all."
    )

    @model_validator(mode="after")
    def _check_input_kinds(self) -> Self:
        if self.predictions:
            unused = [name for name in ("patterns", "facts", "relations", "limit", "run") if getattr(self, name)]
            if unused:
                raise UserError(f"PREDICTIONS is scored as it is, with no model. Leave {unused[0].upper()} unset.")
        elif not self.run and (self.method or self.rounds):
            raise UserError("METHOD and ROUNDS select from a prune run. Set RUN to its directory.")
        return self


COMMAND = CommandSpec(
    name="consistency",
    description="Query each fact through several paraphrases, and measure how often the answers agree.",
    options=ConsistencyOptions,
    implementation="t5peek.studies.paraphrase_consistency.command:ConsistencyCommand",
)
