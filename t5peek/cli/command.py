"""The base class through which a study tells the runner what to read, check and run."""

import abc
from typing import Any

from t5peek.cli.inputs import Inputs, QuestionSpec
from t5peek.cli.options import Macros, ScoringOptions, to_macros
from t5peek.common.settings import Settings
from t5peek.reporting.content import ReportContent
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache


class Command[OptionsT: Settings](abc.ABC):
    """One run of a study. The runner calls the methods in the order in which they are defined here.

    A subclass's `__init__` resolves the defaults that depend on other options, and reads any inputs besides the model
    and the questions. It runs on every host, and must not call a collective.

    Attributes:
        options: The resolved options, which the run's identity and `config.gin` record.
        needs_answers: Whether every question must have an answer, unless the metrics need none.
        evaluates: If False, the command only computes scores, which it may do on a model's training questions. The
            secondary questions then replace the primary ones.
        trains: Whether the command updates the weights.
        writes_model: Whether `run` writes a model into the run directory.
    """

    needs_answers = True
    evaluates = True
    trains = False
    writes_model = False

    def __init__(self, options: OptionsT) -> None:
        self.options = options

    def get_macros(self) -> Macros:
        """Returns the settings that the identity and `summary.json` record, by macro name."""
        return to_macros(self.options)

    def get_secondary_questions(self) -> QuestionSpec:
        """Returns the options that select the questions to score or train on. Unset ones follow the primary set's."""
        if isinstance(self.options, ScoringOptions):
            return QuestionSpec(self.options.score_task, self.options.score_split, self.options.score_limit)
        return QuestionSpec(None)

    def list_question_sources(self) -> list[QuestionSpec]:
        """Returns the primary questions, if there are any, followed by the secondary ones if those differ."""
        macros = self.get_macros()
        if not macros.get("TASK"):
            return []
        primary = QuestionSpec(macros["TASK"], macros["SPLIT"], macros["LIMIT"])
        source, split, limit = self.get_secondary_questions()
        if not (source or split or limit):
            return [primary]
        if not (source or split):
            split = primary.split
        secondary = QuestionSpec(source or primary.source, split, limit or primary.limit)
        return [primary, secondary] if self.evaluates else [secondary]

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Makes the study's own checks before the weights are needed.

        Args:
            inputs: The model plan and the questions.

        Returns:
            The identity entries of the study's further inputs.
        """
        return {}

    @abc.abstractmethod
    def run(self, model: Any, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Runs the study on every host.

        Args:
            model: The loaded `Model`, or None if the option `model` is None.
            inputs: The model plan and the questions.
            step_cache: Stores steps in the run directory, which is `step_cache.directory`.

        Returns:
            The tables, figures and text of the results.
        """

    def get_report_metadata(self) -> dict[str, str]:
        """Returns the report's lines on the study's further inputs, by label."""
        return {}
