"""Answers questions by greedy decoding, and grades the answers."""

import dataclasses
from typing import TYPE_CHECKING, Any

import pandas as pd

from t5peek.common.arguments import spell_setting
from t5peek.common.constants import Ablation
from t5peek.common.errors import UserError
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions, QuestionSource, load_questions
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.evaluator import Evaluator
from t5peek.evaluation.examples import tokenize_questions
from t5peek.evaluation.grading import compute_task_metrics, grade_predictions, warn_if_capped
from t5peek.evaluation.intervals import Estimate, compute_wilson_interval
from t5peek.evaluation.metric_values import estimate_metrics, measure_answers
from t5peek.evaluation.metrics import EXACT_MATCH
from t5peek.evaluation.passes import run_cached_pass
from t5peek.evaluation.settings import LossSettings
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.ablation import Ablator, check_ablation_argument
from t5peek.nn.hooks import Interventions
from t5peek.nn.masks import Mask, collect_interventions
from t5peek.studies.answering.config import AnswerSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class AnswerResult:
    """The result of `answer`.

    Attributes:
        table: One row for each question, in input order. Columns: `question`, `answers`, `prediction`, `correct` and
            `f1` (both missing if the question has no accepted answer), `capped` (the prediction was truncated), and
            each further metric of that answer alone, from 0 to 1.
        metrics: One row for each of the setting `metrics` (from 0 to 100), `empty` and `capped` (fractions), and a
            Task's own `task/...` metrics. Columns: `metric`, `value`, and the 95% interval `low` and `high`.
        settings: The settings, with the metrics and the answer length that were used.
    """

    table: pd.DataFrame
    metrics: pd.DataFrame
    settings: AnswerSettings

    def plot(self) -> "Figure":
        """Returns a bar chart of the metrics."""
        from t5peek.studies.answering.plots import plot_metrics

        return plot_metrics(self.metrics)

    def __repr__(self) -> str:
        return repr(self.metrics)


@expand_settings(AnswerSettings)
def answer(
    model: Model,
    questions: QuestionSource,
    *,
    mask: Mask | None = None,
    interventions: Interventions = (),
    ablation: Ablation = "zero",
    step_cache: StepCache | None = None,
    settings: AnswerSettings,
) -> AnswerResult:
    """Answers questions by greedy decoding, and grades those that have accepted answers.

    Args:
        model: The result of `t5peek.load`.
        questions: Anything that `t5peek.questions` accepts.
        mask: The heads or neurons to mask. Agreement compares with the answers without it.
        interventions: A `(Site, Hook)` pair or a list of them, applied likewise after `mask`.
        ablation: What replaces the output of a masked unit: `zero`, its `mean` over the tokens of `questions`, or with
            `resample` its output on another of them.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The predictions and the metrics.
    """
    check_model(model)
    check_ablation_argument(ablation, mask)
    interventions = collect_interventions(model.config, None, interventions)
    questions = load_questions(questions)
    examples = tokenize_questions(model, questions, needs_answers=False)
    settings = resolve_settings(settings, model.text, questions)
    check_coverage(model.text, questions, settings, needs_answers=False)
    has_agreement = not all(metric.needs_answers for metric in settings.selected_metrics)
    if has_agreement and mask is None and not interventions:
        raise UserError(
            f"{spell_setting('metrics')} has an agreement metric, which would compare this model with itself. Use it "
            "with prune, noise or export, or with the mask or interventions of studies.answer."
        )

    step_cache = step_cache or StepCache()
    if ablation != "zero":
        ablator = _create_ablator(model, questions, settings, step_cache, ablation)
        mask, interventions = ablator.convert_mask(mask, interventions)

    def grade_answers(name: str, **hooks: Any) -> pd.DataFrame:
        limit = settings.answer_limit
        result = run_cached_pass(model, examples, name=name, step_cache=step_cache, max_answer_tokens=limit, **hooks)
        return grade_predictions(model, questions, examples, result.outputs)

    grades = grade_answers("answers", mask=mask, interventions=interventions)
    original_grades = grade_answers("original") if has_agreement else grades
    warn_if_capped(questions, grades, settings.answer_limit)
    has_answers = pd.Series([bool(example.answers) for example in questions])
    table = pd.DataFrame(
        {
            "question": [example.question for example in questions],
            "answers": [list(example.answers) for example in questions],
            "prediction": grades["prediction"],
            "correct": grades["correct"].astype("boolean").where(has_answers),
            "f1": grades["f1"].where(has_answers),
            "capped": grades["capped"],
        }
    )
    estimates: dict[str, Estimate] = {}
    for metric in settings.selected_metrics:
        rows = grades.index[has_answers | (not metric.needs_answers)]
        values = measure_answers([metric], questions.select(rows), grades.loc[rows], original_grades.loc[rows])
        estimates |= estimate_metrics(values)
        if metric is not EXACT_MATCH:
            table[metric.name] = pd.Series(values[metric.name].by_question, rows)
    return AnswerResult(table, _build_metric_table(estimates, questions, grades, has_answers), settings)


def _create_ablator(
    model: Model, questions: Questions, settings: AnswerSettings, step_cache: StepCache, ablation: Ablation
) -> Ablator:
    """Measures on the targets that `prune` would use or, if a question has no answer, on the model's own answers."""
    metrics = settings.metrics if all(question.answers for question in questions) else ("agreement",)
    scoring_settings = LossSettings.parse_values({"metrics": metrics, "max_answer_tokens": settings.max_answer_tokens})
    return Evaluator(model, questions, scoring_settings, step_cache, "score", ablation).ablator


def _build_metric_table(
    estimates: dict[str, Estimate], questions: Questions, grades: pd.DataFrame, has_answers: pd.Series
) -> pd.DataFrame:
    labeled_grades = grades[has_answers]
    task_metrics = compute_task_metrics(questions.select(labeled_grades.index), labeled_grades)
    estimates = estimates | {name: compute_wilson_interval(grades[name].to_numpy()) for name in ("empty", "capped")}
    estimates |= {name: Estimate(value) for name, value in task_metrics.items()}
    rows = [(name, *estimate) for name, estimate in estimates.items()]
    return pd.DataFrame(rows, columns=["metric", "value", "low", "high"])
