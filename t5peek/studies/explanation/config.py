"""The settings of `studies.explain_answer`, and the macros of its command."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t5peek.cli.options import CommonOptions, OptionalTask
from t5peek.cli.spec import CommandSpec
from t5peek.common.errors import UserError
from t5peek.common.settings import UniqueItems
from t5peek.evaluation.settings import DecodingSettings

MAX_PATCHED_TOKENS = 128  # the time of activation patching grows with the square of the length
DEFAULT_EXAMPLE = {
    "question": "What is the capital of Germany?",
    "answer": "Berlin",
    "corrupted_question": "What is the capital of Italy?",
    "contrast": "Rome",
}


class ExplanationSettings(DecodingSettings):
    """The keywords of `studies.explain_answer`."""

    target: Literal["auto", "first"] = Field(
        "auto",
        description="The wording of a given answer or contrast. auto: a target field, else the likeliest letter case "
        "of any accepted answer. first: the first answer, as written.",
    )
    position: int | None = Field(
        None,
        ge=0,
        description="The answer's key token, counted from 0, whose logit is also split by input token and by neuron. "
        "None: the first with text after any prefix that the contrast shares.",
    )
    top_k: int = Field(
        10, ge=1, le=100, description="The number of predictions, of neurons, and of tokens for each neuron to list."
    )
    methods: UniqueItems[Literal["activation", "attribution", "path"]] = Field(
        ("activation", "attribution", "path"),
        min_length=1,
        description="How a corrupted question is patched. activation: one forward pass for each component. "
        "attribution: an estimate of that from one backward pass. path: one pass for each sender to the receivers. "
        f"activation and path take at most {MAX_PATCHED_TOKENS} tokens of question and answer.",
    )
    receivers: UniqueItems[str] = Field(
        ("logits", "cross.*.*.v"),
        min_length=1,
        description="The receivers of path patching, each patched separately: logits, or SUBLAYER.LAYER.HEAD.INPUT "
        "as in cross.9.3.v or decoder_ff.10. * selects all layers or heads, and + joins several into one set.",
    )
    integration_tolerance: float = Field(
        0.05,
        ge=0.0001,
        le=1,
        description="The error that integrated gradients may have, as a fraction of the metric's difference from the "
        "baseline.",
    )
    max_integration_steps: int = Field(
        256, ge=15, le=10_000, description="The most gradients that integrated gradients evaluates for one question."
    )


class ExplanationOptions(ExplanationSettings, CommonOptions):
    """The macros of `python -m t5peek.explain`."""

    task: OptionalTask = Field(  # type: ignore[assignment]
        None,
        description="A seqio Task's name, or a question file, which may have contrast and corrupted_question columns. "
        "None: QUESTION.",
    )
    question: str | None = Field(
        None, description="One question to explain. None: those of TASK, or without TASK a built-in example."
    )
    answer: str | None = Field(None, description="The answer to QUESTION that is explained. None: the model's own.")
    contrast: str | None = Field(
        None, description="Another answer, whose log-probability is subtracted from that of ANSWER. None: no contrast."
    )
    corrupted_question: str | None = Field(
        None, description="A variant of QUESTION that has another answer, to patch into. None: no patching."
    )

    @model_validator(mode="after")
    def _check_question_source(self) -> Self:
        if self.question and self.task:
            raise UserError("QUESTION and TASK are both set. Give one question, or a file of them.")
        if not self.question and (self.answer or self.contrast or self.corrupted_question):
            raise UserError(
                "ANSWER, CONTRAST and CORRUPTED_QUESTION go with a QUESTION. In a file, give columns of those names."
            )
        return self


COMMAND = CommandSpec(
    name="explain",
    description="Explain an answer by attribution to heads, neurons and input tokens, and by patching.",
    options=ExplanationOptions,
    implementation="t5peek.studies.explanation.command:ExplanationCommand",
)
