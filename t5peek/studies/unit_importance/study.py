"""Scores the importance of every head or neuron (Figures 4, 5, 11 and 12 of the paper)."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from t5peek.common.constants import Ablation
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions, QuestionSource, load_questions
from t5peek.data.entities import assign_types, can_assign_types, warn_about_missing_types
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.evaluator import Evaluator, Scores
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.ablation import check_ablation_argument
from t5peek.methods.importance.method_spec import is_random
from t5peek.methods.importance.ranking import draw_random_scores, normalize_by_layer
from t5peek.methods.importance.unit_vectors import align_saved_maps, build_unit_table, get_unpruned_units
from t5peek.nn.hooks import Interventions
from t5peek.nn.masks import Mask, collect_interventions
from t5peek.nn.sublayers import HEADS, NEURONS, UnitKind
from t5peek.studies.unit_importance.config import ImportanceSettings, needs_own_pass
from t5peek.studies.unit_importance.entity_types import TypeMaps, build_type_maps, group_by_type

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ImportanceResult:
    """The result of `importance`. A unit that a compact model lacks has no score.

    Attributes:
        table: One row for each method and head. Columns: `method` (`map_LABEL` for a saved map), `attention`,
            `layer`, `head`, `score`, and `normalized`, the score divided by its layer's l2 norm.
        neurons: The same for the methods on neurons, with the columns `sublayer`, `layer` and `neuron`.
        types: The maps by entity type, or None without `by_type`.
        scored_counts: By method, the number of questions that its scores are a mean over.
    """

    table: pd.DataFrame
    neurons: pd.DataFrame
    types: TypeMaps | None
    scored_counts: dict[str, int]

    @property
    def primary_table(self) -> pd.DataFrame:
        """`table`, or `neurons` if no method scored heads."""
        return self.neurons if self.table.empty else self.table

    def plot(self) -> "Figure":
        """Returns a heatmap of the scores in `primary_table` for each method and sublayer type."""
        from t5peek.reporting.unit_maps import plot_unit_maps

        return plot_unit_maps(self.primary_table)

    def __repr__(self) -> str:
        return repr(self.primary_table)


@expand_settings(ImportanceSettings)
def importance(
    model: Model,
    questions: QuestionSource,
    *,
    mask: Mask | None = None,
    interventions: Interventions = (),
    ablation: Ablation = "zero",
    maps: Mapping[str, pd.DataFrame] = {},
    step_cache: StepCache | None = None,
    settings: ImportanceSettings,
) -> ImportanceResult:
    """Scores every head or neuron by each method.

    Args:
        model: The result of `t5peek.load`.
        questions: Anything that `t5peek.questions` accepts. Each needs an answer, unless the metric is agreement.
        mask: The heads or neurons to mask while scoring. The unmasked model chooses the targets.
        interventions: A `(Site, Hook)` pair or a list of them, applied likewise after `mask`.
        ablation: What replaces the output of a masked unit: `zero`, its `mean` over the tokens of `questions`, or with
            `resample` its output on another of them.
        maps: The `table` of earlier results, by label, to list beside these scores.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The scores.
    """
    check_model(model)
    check_ablation_argument(ablation, mask)
    interventions = collect_interventions(model.config, None, interventions)
    settings.check_ablation(ablation)
    questions = load_questions(questions)
    saved_scores = align_saved_maps(model, maps)
    settings = resolve_settings(settings, model.text, questions)
    check_coverage(model.text, questions, settings, needs_answers=True)
    by_type = should_map_types(questions, settings)
    if by_type:
        questions = assign_types(questions, settings.spacy)
    elif settings.by_type is None:
        warn_about_missing_types("The maps by entity type were")
    evaluator = Evaluator(model, questions, settings, step_cache or StepCache(), "score", ablation)
    specs = settings.list_method_specs()
    measurements = settings.build_measurements()

    scores: Scores = {}
    types = None
    if by_type:
        groups = group_by_type(questions, settings.min_type_count)
        shared = {name: value for name, value in measurements.items() if not needs_own_pass(value)}
        result = evaluator.run_pass(
            "types",
            evaluator.examples,
            mask=mask,
            interventions=interventions,
            measurements=shared,
            groups=groups.indices,
        )
        scores = result.scores
        types = build_type_maps(model, groups, result, specs[0].score_name)
    remaining = {name: value for name, value in measurements.items() if name not in scores}
    scores |= evaluator.compute_importance("units", remaining, mask, interventions=interventions)

    scores_by_kind: dict[UnitKind, Scores] = {HEADS: {}, NEURONS: {}}
    scored_counts = {}
    for spec in specs:
        if is_random(spec.name):
            unit_count = len(get_unpruned_units(model, spec.unit_kind))
            scores_by_kind[spec.unit_kind][spec.name] = draw_random_scores(unit_count, settings.derive_seeds(1)[0])
        else:
            scores_by_kind[spec.unit_kind][spec.name] = scores[spec.score_name]
            scored_counts[spec.name] = evaluator.count_scored_questions(measurements[spec.score_name])
    return ImportanceResult(
        table=_build_score_table(model, HEADS, scores_by_kind[HEADS] | saved_scores),
        neurons=_build_score_table(model, NEURONS, scores_by_kind[NEURONS]),
        types=types,
        scored_counts=scored_counts,
    )


def should_map_types(questions: Questions, settings: ImportanceSettings) -> bool:
    """Returns `settings.by_type` or, if that is None, whether `questions` have or can be assigned entity types."""
    return can_assign_types(questions, settings.spacy) if settings.by_type is None else settings.by_type


def _build_score_table(model: Model, unit_kind: UnitKind, scores_by_method: Scores) -> pd.DataFrame:
    columns = ["method", *unit_kind.columns, "score", "normalized"]
    if not scores_by_method:
        return pd.DataFrame(columns=columns)
    units = build_unit_table(model.config, unit_kind)
    is_active = get_unpruned_units(model, unit_kind)
    units_per_layer = unit_kind.get_unit_count(model.config)
    tables = [
        units.assign(
            method=method,
            score=np.where(is_active, scores, np.nan),
            normalized=np.where(is_active, normalize_by_layer(scores, is_active, units_per_layer), np.nan),
        )
        for method, scores in scores_by_method.items()
    ]
    return pd.concat(tables, ignore_index=True)[columns]
