"""The roles of encoder and decoder (section 3.2 of the paper): how answers change when one sublayer type is pruned."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from t5peek.common.arguments import spell_setting
from t5peek.common.constants import Ablation
from t5peek.common.errors import NoCorrectAnswersError, UserError
from t5peek.common.progress import logger
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import QuestionSource, load_questions
from t5peek.data.questions.metrics import Normalizer, split_words
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.evaluator import Evaluator
from t5peek.evaluation.intervals import compute_wilson_interval, to_columns
from t5peek.evaluation.metrics import get_task_metric
from t5peek.evaluation.splits import split_questions
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.importance.registry import build_grad_avg
from t5peek.nn.sublayers import SUBLAYERS
from t5peek.studies.role_ablation.config import RoleSettings
from t5peek.studies.role_ablation.search import MaskSearch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHANGES = ("same", "overlapping", "different")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class RolesResult:
    """The result of `roles`. The column `part` has the sublayer type.

    Under another metric than exact match, that metric's name replaces `exact_match` in the columns' names.

    Attributes:
        table: One row for each sublayer type (Table 2 of the paper). Columns: `part`, `reached` (whether exact match
            fell by `drop`), `pruned`, `fraction`, `whole_exact_match` (the unpruned model's), `known`, and the
            percentages `exact_match`, `same`, `overlapping` and `different`, with 95% intervals in `_low` and `_high`.
        search: One row for each mask that was tried. Columns: `part`, `pruned`, `fraction` and `exact_match`.
        predictions: One row for each `part` and `example`, with `question`, the predictions `before` and `after`
            pruning, their `change`, and whether the latter is `correct`.
        ablation: The setting `ablation`.
    """

    table: pd.DataFrame
    search: pd.DataFrame
    predictions: pd.DataFrame
    ablation: Ablation = "zero"

    def plot(self) -> "Figure":
        """Returns a stacked bar of the changes for each sublayer type."""
        from t5peek.studies.role_ablation.plots import plot_changes

        return plot_changes(self.table)

    def __repr__(self) -> str:
        return repr(self.table[["part", "reached", "fraction", get_task_metric(self.table.columns).name, *CHANGES]])


@expand_settings(RoleSettings)
def roles(
    model: Model,
    questions: QuestionSource,
    *,
    score_questions: QuestionSource = None,
    step_cache: StepCache | None = None,
    settings: RoleSettings,
) -> RolesResult:
    """Prunes each sublayer type alone, least important first by `grad_avg`, until the metric has fallen by `drop`.

    Args:
        model: The result of `t5peek.load`.
        questions: Anything that `t5peek.questions` accepts. Each needs an answer, unless the metric is agreement.
        score_questions: The questions to compute scores on. By default they are `questions`.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        How the predictions changed for each sublayer type.

    Raises:
        UserError: `roles` is empty, or the model answers no question correctly.
    """
    check_model(model)
    if not settings.roles:
        raise UserError(f"{spell_setting('roles')} must be a non-empty list.")
    step_cache = step_cache or StepCache()
    questions = load_questions(questions)
    score_questions = None if score_questions is None else load_questions(score_questions)
    settings = resolve_settings(settings, model.text, questions, score_questions)
    metric = settings.task_metric
    evaluated, scored, _ = split_questions(
        model, questions, score_questions, settings, step_cache, only_known=settings.only_known, is_disjoint=False
    )
    scorer = Evaluator(model, scored, settings, step_cache, "score", settings.ablation)
    evaluator = Evaluator(model, evaluated, settings, step_cache, "evaluate", scorer.ablator)
    before = evaluator.answer_questions("whole")
    original = evaluator.measure_grades(before)
    if not original.value:
        raise NoCorrectAnswersError(
            f"The unpruned model answers none of these {len(before):,} questions correctly, so {metric.phrase} cannot "
            f"fall. Use other questions or another {spell_setting('prompt')}."
        )
    measurements = {
        name: dataclasses.replace(
            build_grad_avg(SUBLAYERS[name].unit_kind, settings.reduction), sublayers=(SUBLAYERS[name],)
        )
        for name in settings.roles
    }
    initial_scores = scorer.compute_importance("whole", measurements, None)
    baseline = original.value
    examples = {"example": evaluated.source_indices, "question": [example.question for example in evaluated]}

    rows, search_rows, predictions = [], [], []
    for name, measurement in measurements.items():
        search = MaskSearch(model, SUBLAYERS[name], evaluator, baseline=baseline, target=(1 - settings.drop) * baseline)
        is_active, is_reached = search.find_active_units(scorer, measurement, initial_scores[name], settings.step)
        for count, value in sorted(search.metric_values.items()):
            search_rows.append((name, count, count / len(is_active), 100 * value))

        after = evaluator.answer_questions(f"{name}-answers", search.build_mask(is_active))
        values = evaluator.measure_grades(after)
        pairs = zip(before["prediction"], after["prediction"], strict=True)
        changes = np.array([classify_change(*pair, evaluated.normalize) for pair in pairs])
        columns = {"before": before["prediction"], "after": after["prediction"], "change": changes}
        predictions.append(pd.DataFrame({"part": name, **examples, **columns, "correct": after["correct"]}))

        estimates = {metric.name: values.estimate()}
        estimates |= {change: compute_wilson_interval(changes == change) for change in CHANGES}
        row = {
            "part": name,
            "reached": is_reached,
            "pruned": int((~is_active).sum()),
            "fraction": float((~is_active).mean()),
            f"whole_{metric.name}": 100 * baseline,
            **to_columns({key: estimate.scale_by(100) for key, estimate in estimates.items()}),
            "known": int(original.is_known.sum()),
        }
        rows.append(row)
        logger.info(f"{name}: {row['fraction']:.0%} masked, {values.describe_retained(original)}")
    return RolesResult(
        table=pd.DataFrame(rows),
        search=pd.DataFrame(search_rows, columns=["part", "pruned", "fraction", metric.name]),
        predictions=pd.concat(predictions, ignore_index=True),
        ablation=settings.ablation,
    )


def classify_change(before: str, after: str, normalize: Normalizer) -> str:
    """Returns which of `CHANGES` the words of `before` and `after` are, under `normalize`."""
    words_before = split_words(before, normalize)
    words_after = split_words(after, normalize)
    if words_before == words_after:
        return "same"
    return "different" if set(words_before).isdisjoint(words_after) else "overlapping"
