"""The settings of `studies.trace`, and the macros of its command."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t5peek.cli.options import CommonOptions, OptionalTask, SpacyPipeline
from t5peek.cli.spec import CommandSpec
from t5peek.common.errors import UserError
from t5peek.common.settings import UniqueItems
from t5peek.evaluation.settings import MAX_SEED_COUNT, EvaluationSettings

MAX_EXACT_TOKENS = 96  # the time of exact tracing grows with the square of a question's length


class TraceSettings(EvaluationSettings):
    """The keywords of `studies.trace`."""

    methods: UniqueItems[Literal["exact", "first_order"]] = Field(
        ("exact",),
        min_length=1,
        description="How the map is computed. exact: one forward pass for each restored state, for questions of at "
        f"most {MAX_EXACT_TOKENS} tokens. first_order: an estimate of all states from one backward pass.",
    )
    noise_scale: float = Field(
        3.0,
        ge=0.01,
        le=100,
        description="The standard deviation of the noise on the subject's embeddings, as a multiple of that of the "
        "embedding table.",
    )
    noise_seeds: int | None = Field(
        None,
        ge=1,
        le=MAX_SEED_COUNT,
        description="The number of noise draws for each restoration. None: chosen from the number of facts; for up "
        "to 3 facts, the strongest restorations get up to 256.",
    )
    spacy: SpacyPipeline = None


class TraceOptions(TraceSettings, CommonOptions):
    """The macros of `python -m t5peek.trace`."""

    task: OptionalTask = Field(  # type: ignore[assignment]
        None, description="A seqio Task's name, or a question file, which may have a subject column. None: QUESTION."
    )
    question: str | None = Field(
        None, description="One question to trace. None: those of TASK, or without TASK a built-in example."
    )
    subject: str | None = Field(
        None,
        description="The words of QUESTION that get noise. None: the longest name that spaCy finds, or without spaCy "
        "the longest capitalised one.",
    )
    answer: str | None = Field(
        None,
        description="The correct answer to QUESTION, which is not traced if the model gives another. None: any "
        "answer is traced.",
    )

    @model_validator(mode="after")
    def _check_question_source(self) -> Self:
        if self.question and self.task:
            raise UserError("QUESTION and TASK are both set. Give one question, or a file of them.")
        if not self.question and (self.subject or self.answer):
            raise UserError("SUBJECT and ANSWER go with a QUESTION. In a file, give columns named subject and answer.")
        return self


COMMAND = CommandSpec(
    name="trace",
    description="Trace where the model recalls a fact, by corrupting its subject and restoring one state at a time.",
    options=TraceOptions,
    implementation="t5peek.studies.causal_tracing.command:TraceCommand",
)
