"""Runs `studies.answer` from the command line."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.answering.config import AnswerOptions
from t5peek.studies.answering.report import build_report
from t5peek.studies.answering.study import answer


class AnswerCommand(Command[AnswerOptions]):
    """`python -m t5peek.answer`."""

    needs_answers = False

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on the answers of `model` to the questions of `inputs`."""
        return build_report(answer(model, inputs.questions, step_cache=step_cache, settings=self.options))
