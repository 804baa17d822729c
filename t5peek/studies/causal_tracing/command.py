"""Runs `studies.trace` from the command line."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs, QuestionSpec
from t5peek.cli.shared_inputs import compute_spacy_identity
from t5peek.data.entities import is_pipeline_available
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.causal_tracing.config import TraceOptions
from t5peek.studies.causal_tracing.report import build_report
from t5peek.studies.causal_tracing.study import trace
from t5peek.studies.causal_tracing.subjects import locate_subjects

_EXAMPLE = {"question": "What is the capital of Germany?", "subject": "Germany", "answer": "Berlin"}


class TraceCommand(Command[TraceOptions]):
    """`python -m t5peek.trace`."""

    needs_answers = False

    def __init__(self, options: TraceOptions) -> None:
        super().__init__(options if options.question or options.task else options.replace_values(**_EXAMPLE))

    def list_question_sources(self) -> list[QuestionSpec]:
        """Returns QUESTION if it is set, and otherwise TASK."""
        if self.options.question:
            return [QuestionSpec([self.options.model_dump(include=set(_EXAMPLE))])]
        return super().list_question_sources()

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Checks that a question of `inputs` has a subject, and returns the spaCy pipeline's identity entry."""
        pipeline = self.options.spacy
        lacks_subjects = not all(example.subject for example in inputs.questions)
        identity = compute_spacy_identity(pipeline, is_needed=lacks_subjects and is_pipeline_available(pipeline))
        locate_subjects(inputs.plan, inputs.questions, self.options)
        return identity

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on the traces of the questions of `inputs` in `model`."""
        return build_report(trace(model, inputs.questions, step_cache=step_cache, settings=self.options))
