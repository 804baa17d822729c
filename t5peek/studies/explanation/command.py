"""Runs `studies.explain_answer` from the command line."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs, QuestionSpec
from t5peek.common.hashing import digest_json
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.explanation.config import DEFAULT_EXAMPLE, ExplanationOptions
from t5peek.studies.explanation.pairs import check_pairs, read_pair_texts
from t5peek.studies.explanation.report import build_report
from t5peek.studies.explanation.study import explain_answer


class ExplanationCommand(Command[ExplanationOptions]):
    """`python -m t5peek.explain`."""

    needs_answers = False

    def __init__(self, options: ExplanationOptions) -> None:
        super().__init__(options if options.question or options.task else options.replace_values(**DEFAULT_EXAMPLE))

    def list_question_sources(self) -> list[QuestionSpec]:
        """Returns QUESTION if it is set, and otherwise TASK."""
        if self.options.question:
            return [QuestionSpec([self.options.model_dump(include=set(DEFAULT_EXAMPLE))])]
        return super().list_question_sources()

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Checks the pairs of `inputs`, and returns the digest of their corrupted questions and contrasts."""
        check_pairs(inputs.plan, inputs.questions, self.options)
        return {"pairs_digest": digest_json(list(read_pair_texts(inputs.questions)))}

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report that explains the answers of `model` to the questions of `inputs`."""
        return build_report(explain_answer(model, inputs.questions, step_cache=step_cache, settings=self.options))
