"""Gradient maps, with the type shuffle and type agreement (the paper's Figures 1 and 3)."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import QuestionSource, load_questions
from t5peek.data.entities import assign_types, can_assign_types, find_entity_types, warn_about_missing_types
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.evaluator import Evaluator
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.studies.gradient_maps import type_controls
from t5peek.studies.gradient_maps.config import GradientSettings
from t5peek.studies.gradient_maps.maps import GradientMaps, compute_gradient_maps, concatenate_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GradientResult:
    """The result of `gradients`. What was not computed is None.

    Attributes:
        maps: With the correct answers as targets.
        shuffled: Over the questions that have a type, with targets of another type. It needs at least two types.
        predictions: One row for each question. Columns: `question`, `target`, `prediction`, `correct`, `target_type`
            and `prediction_type`.
        agreement: Among the questions whose target has a type, one row for `all` and one for the `wrong` predictions.
            Columns: `answers`, `count`, the percentage `same_type` with its interval, and `chance`, the percentage if
            targets and predictions were paired at random.
    """

    maps: GradientMaps
    shuffled: GradientMaps | None
    predictions: pd.DataFrame | None
    agreement: pd.DataFrame | None

    @property
    def table(self) -> pd.DataFrame:
        """`maps.table`."""
        return self.maps.table

    @property
    def means(self) -> pd.DataFrame:
        """`GradientMaps.means` by `targets`: `gold`, `shuffled`, and `typed`, the gold ones that were shuffled."""
        means = {"gold": self.maps.means}
        if self.shuffled:
            is_typed = self.maps.questions["example"].isin(self.shuffled.questions["example"])
            means["typed"] = GradientMaps(self.table, self.maps.questions[is_typed]).means
            means["shuffled"] = self.shuffled.means
        return concatenate_tables(means, "targets")

    def plot(self) -> "Figure":
        """Returns the heatmaps of `maps`."""
        return self.maps.plot()

    def __repr__(self) -> str:
        return repr(self.maps)


@expand_settings(GradientSettings)
def gradients(
    model: Model, questions: QuestionSource, *, step_cache: StepCache | None = None, settings: GradientSettings
) -> GradientResult:
    """Measures the mean absolute gradient of the loss in each weight matrix, raw and times the weights.

    Args:
        model: The result of `t5peek.load`.
        questions: Anything that `t5peek.questions` accepts, with answers.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The maps, and the results of the entity type controls.
    """
    check_model(model)
    questions = load_questions(questions)
    step_cache = step_cache or StepCache()
    settings = resolve_settings(settings, model.text, questions)
    check_coverage(model.text, questions, settings, needs_answers=True)
    if None in (settings.type_shuffle, settings.type_agreement) and not can_assign_types(questions, settings.spacy):
        warn_about_missing_types("The type shuffle and type agreement were")
    # spaCy runs first, so that a missing pipeline is reported before the slow work.
    replacements = {}
    if type_controls.should_shuffle_types(questions, settings):
        replacements = type_controls.shuffle_types(assign_types(questions, settings.spacy), settings.seed)
    targets = [example.target for example in questions]
    compares_types = type_controls.should_compare_types(questions, settings)
    target_types = find_entity_types(targets, settings.spacy) if compares_types else None

    evaluator = Evaluator(model, questions, settings, step_cache, "score")
    examples = evaluator.examples
    maps = compute_gradient_maps(model, examples, name="gold", step_cache=step_cache)
    shuffled = predictions = agreement = None
    if replacements:
        swapped = [
            TokenizedExample(examples[own].inputs, examples[other].target) for own, other in replacements.items()
        ]
        shuffled = compute_gradient_maps(model, swapped, name="shuffled", step_cache=step_cache)
        shuffled.questions["example"] = np.array(list(replacements))[shuffled.questions["example"]]
    if compares_types:
        grades = evaluator.answer_questions("answers")
        predictions = pd.DataFrame(
            {
                "question": [example.question for example in questions],
                "target": targets,
                "prediction": grades["prediction"],
                "correct": grades["correct"],
                "target_type": target_types,
                "prediction_type": find_entity_types(grades["prediction"].tolist(), settings.spacy),
            }
        )
        agreement = type_controls.compute_type_agreement(predictions)
    return GradientResult(maps=maps, shuffled=shuffled, predictions=predictions, agreement=agreement)
