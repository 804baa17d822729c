"""The settings of `studies.answer`, and the macros of its command."""

from t5peek.cli.options import CommonOptions
from t5peek.cli.spec import CommandSpec
from t5peek.evaluation.settings import MetricSettings


class AnswerSettings(MetricSettings):
    """The keywords of `studies.answer`."""


class AnswerOptions(AnswerSettings, CommonOptions):
    """The macros of `python -m t5peek.answer`."""


COMMAND = CommandSpec(
    name="answer",
    description="Answer questions, and grade the answers.",
    options=AnswerOptions,
    implementation="t5peek.studies.answering.command:AnswerCommand",
)
