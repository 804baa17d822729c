"""Measures whether a model knows a fact or only one phrasing of it (Elazar et al. 2021, ParaRel)."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from t5peek.common.errors import UserError
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data.relations import PREDICTION_COLUMNS, Relation, list_relations, load_relations
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.cloze import check_relations, predict_objects
from t5peek.evaluation.intervals import compute_wilson_interval, to_columns
from t5peek.studies.paraphrase_consistency.config import ConsistencySettings
from t5peek.studies.paraphrase_consistency.metrics import METRICS, estimate_mean, score_facts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ConsistencyResult:
    """The result of `consistency` and `score_predictions`.

    The metrics are `accuracy`, `consistency`, `consistent_accuracy`, `known_consistency`, `unknown_consistency`,
    `baseline_accuracy` and `commonest_prediction`.

    Attributes:
        table: One row for each relation. Columns: `relation`, the counts `facts` and `patterns`, `in_means`, and each
            metric from 0 to 100, with its 95% interval in `METRIC_low` and `METRIC_high`.
        means: One row for each metric, over the relations that are `in_means`. Columns: `metric`, `value`, `low`,
            `high`, and the standard `deviation` over relations.
        facts: One row for each fact. Columns: `subject`, `object`, `relation`, each metric from 0 to 1, and `in_means`.
        predictions: One row for each fact and pattern. Columns: `relation`, `subject`, `object`, `pattern` and
            `prediction`.
    """

    table: pd.DataFrame
    means: pd.DataFrame
    facts: pd.DataFrame
    predictions: pd.DataFrame

    def plot(self) -> "Figure":
        """Returns a plot of each relation's accuracy, consistency and consistent accuracy."""
        from t5peek.studies.paraphrase_consistency.plots import plot_relation_scores

        return plot_relation_scores(self.table)

    def __repr__(self) -> str:
        return repr(self.means)


@expand_settings(ConsistencySettings)
def consistency(
    model: Model,
    relations: Sequence[Relation] | None = None,
    *,
    step_cache: StepCache | None = None,
    name: str = "consistency",
    settings: ConsistencySettings,
) -> ConsistencyResult:
    """Queries every fact through every pattern of its relation, and measures how often the predictions agree.

    Args:
        model: The result of `t5peek.load`.
        relations: The result of `t5peek.relations`. By default the built-in ones.
        step_cache: Stores finished steps. By default nothing is stored.
        name: The start of the steps' names.

    Returns:
        The predictions and their metrics.
    """
    check_model(model)
    relations = load_relations() if relations is None else list_relations(relations)
    check_relations(model.text, relations)
    queries = [(relation, list(itertools.product(relation.subjects, relation.patterns))) for relation in relations]
    predictions = predict_objects(model, queries, name=name, step_cache=step_cache or StepCache())
    rows = [
        (relation.name, *fact, pattern, objects[fact.subject, pattern])
        for relation, objects in zip(relations, predictions, strict=True)
        for fact, pattern in itertools.product(relation.facts, relation.patterns)
    ]
    return score_predictions(pd.DataFrame(rows, columns=PREDICTION_COLUMNS), settings=settings)


@expand_settings(ConsistencySettings)
def score_predictions(predictions: pd.DataFrame, *, settings: ConsistencySettings) -> ConsistencyResult:
    """Computes the metrics of `consistency` from any model's predictions.

    Args:
        predictions: One row for each fact and pattern, with the columns `relation`, `subject`, `object`, `pattern`
            and `prediction`. Accuracy is measured under the pattern in a relation's first row.

    Returns:
        The predictions and their metrics.

    Raises:
        UserError: A column or a prediction is missing, or two predictions conflict.
    """
    if missing_columns := [name for name in PREDICTION_COLUMNS if name not in getattr(predictions, "columns", ())]:
        raise UserError(f"predictions must be a DataFrame, and lacks the columns {', '.join(missing_columns)}.")
    if predictions.empty:
        raise UserError("There are no facts to score. Give at least one relation.")
    excluded_names = {name.casefold() for name in settings.many_to_many}
    rows, fact_tables = [], []
    for relation, relation_rows in predictions.groupby("relation", sort=False):
        facts = score_facts(str(relation), relation_rows)
        pattern_count = relation_rows["pattern"].nunique()
        is_in_means = pattern_count > 1 and str(relation).casefold() not in excluded_names
        fact_tables.append(facts.assign(in_means=is_in_means))
        rates = {metric: compute_wilson_interval(facts[metric].dropna().to_numpy()).scale_by(100) for metric in METRICS}
        sizes = {"relation": relation, "facts": len(facts), "patterns": pattern_count, "in_means": is_in_means}
        rows.append(sizes | to_columns(rates))
    table = pd.DataFrame(rows)
    facts = pd.concat(fact_tables, ignore_index=True)
    means = [(metric, *estimate_mean(facts, metric), table.loc[table["in_means"], metric].std()) for metric in METRICS]
    return ConsistencyResult(
        table=table,
        means=pd.DataFrame(means, columns=["metric", "value", "low", "high", "deviation"]),
        facts=facts,
        predictions=predictions[PREDICTION_COLUMNS],
    )
