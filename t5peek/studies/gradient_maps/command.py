"""Runs `studies.gradients` from the command line."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.cli.shared_inputs import compute_spacy_identity
from t5peek.data.entities import has_types
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.gradient_maps.config import GradientOptions
from t5peek.studies.gradient_maps.report import build_report
from t5peek.studies.gradient_maps.study import gradients
from t5peek.studies.gradient_maps.type_controls import should_compare_types, should_shuffle_types


class GradientCommand(Command[GradientOptions]):
    """`python -m t5peek.gradients`."""

    evaluates = False

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Returns the identity of the spaCy pipeline, if the questions of `inputs` need one."""
        questions = inputs.questions
        options = self.options
        assigns_types = should_shuffle_types(questions, options) and not has_types(questions)
        return compute_spacy_identity(
            options.spacy, is_needed=assigns_types or should_compare_types(questions, options)
        )

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on the gradients of `model` on the questions of `inputs`."""
        return build_report(gradients(model, inputs.questions, step_cache=step_cache, settings=self.options))
