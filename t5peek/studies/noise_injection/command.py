"""Runs `studies.noise` from the command line."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.noise_injection.config import NoiseOptions
from t5peek.studies.noise_injection.report import build_report
from t5peek.studies.noise_injection.study import noise


class NoiseCommand(Command[NoiseOptions]):
    """`python -m t5peek.noise`."""

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on how `model` answers the questions of `inputs` under noise."""
        return build_report(noise(model, inputs.questions, step_cache=step_cache, settings=self.options))
