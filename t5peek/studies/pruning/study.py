"""Pruning curves (Figures 6 to 10 of the paper), and the mask and model of each round."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from t5peek.common.errors import UserError
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions, QuestionSource, load_questions
from t5peek.engine.compaction import compact
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.splits import find_shared_questions, split_questions
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.importance.method_spec import MethodSpec
from t5peek.methods.importance.unit_vectors import align_saved_maps, build_mask
from t5peek.nn.hooks import Interventions
from t5peek.nn.masks import Mask, collect_interventions
from t5peek.nn.sublayers import HEADS, NEURONS
from t5peek.studies.pruning.config import PruneSettings
from t5peek.studies.pruning.curves import (
    Curve,
    build_curve_table,
    build_difference_table,
    build_prediction_table,
    build_pruned_round_table,
)
from t5peek.studies.pruning.pruner import Pruner
from t5peek.studies.unit_importance.config import needs_own_pass

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PruneResult:
    """The result of `prune`. Round 0 is the unpruned model.

    Attributes:
        table: One row for each method and round. Columns: `method`, `unit`, `round`, `refit`, `known`; what is masked,
            as `pruned`, `fraction` and `parameters`; and each of `metrics`, `retained`, `target_log_prob`, `empty`
            and `capped`, each with a 95% interval in `_low` and `_high`. A random curve is the mean over its seeds.
        differences: One row for each pair of methods, common round and `metric`. Columns: `method`, `baseline`,
            `round`, `fraction`, `metric`, and the paired `difference` with `low` and `high`.
        heads: One row for each method, seed and head. Columns: `method`, `seed`, `attention`, `layer`, `head`, the
            unpruned model's `score`, and `pruned_round`, which is missing if the head was never masked.
        neurons: The same for the methods on neurons, with the columns `sublayer`, `layer` and `neuron`.
        predictions: One row for each `method`, `seed`, `round` and `example`, with `question`, `prediction` and
            `correct`, which agreement omits. Another task metric than exact match adds its column, from 0 to 1.
        evaluated: The questions that each round answered.
        scored: The questions that scores and refits were computed on.
        overlap_count: The number of `score_questions` that were removed because they are evaluated.
        scored_counts: By method, the number of questions that its scores are a mean over.
        settings: The settings, with the metrics and the answer length that were used.
    """

    table: pd.DataFrame
    differences: pd.DataFrame
    heads: pd.DataFrame
    neurons: pd.DataFrame
    predictions: pd.DataFrame
    evaluated: Questions
    scored: Questions
    overlap_count: int
    scored_counts: dict[str, int]
    settings: PruneSettings
    _curves: list[Curve]
    _pruner: Pruner

    @property
    def is_held_out(self) -> bool:
        """Whether no evaluated question was scored on."""
        return not any(find_shared_questions(self._pruner.model.text, self.evaluated, self.scored))

    @property
    def prompt_values(self) -> pd.DataFrame:
        """One row for each evaluated question, with a column for each placeholder of the prompt."""
        return pd.DataFrame(self.evaluated.list_prompt_values(self._pruner.model.text))

    def plot(self) -> "Figure":
        """Returns the curves: a panel for each metric, and a line for each method."""
        from t5peek.studies.pruning.plots import plot_pruning_curves

        return plot_pruning_curves(self.table)

    def mask(self, method: str, round: int, *, seed: int | None = None) -> Mask:
        """Builds the mask of a round.

        Args:
            method: A `method` of `table`.
            round: One of its rounds.
            seed: One of a random method's seeds. By default the first.

        Returns:
            A `HeadMask` or a `NeuronMask`. As `mask=`, it sets its units to zero whatever `ablation` was.
        """
        spec, is_active = self._find_round(method, round, seed)
        return build_mask(self._pruner.model.config, spec.unit_kind, is_active)

    def build_interventions(self, method: str, round: int, *, seed: int | None = None) -> Interventions:
        """Builds the hooks that ablate the masked units of a round, as the setting `ablation` did.

        Args:
            method: A `method` of `table`.
            round: One of its rounds.
            seed: One of a random method's seeds. By default the first.

        Returns:
            A list for `interventions=`, to use in place of the round's mask.
        """
        mask, interventions = self._pruner.ablator.convert_mask(self.mask(method, round, seed=seed))
        return collect_interventions(self._pruner.model.config, mask, interventions)

    def model(self, method: str, round: int, *, seed: int | None = None) -> Model:
        """Builds the compact model of a round.

        Args:
            method: A `method` of `table`.
            round: One of its rounds.
            seed: One of a random method's seeds. By default the first.

        Returns:
            The model without the masked units, refitted if the method has the suffix `_refit`.

        Raises:
            UserError: `ablation` was not `zero`.
        """
        if self.settings.ablation != "zero":
            raise UserError(
                f"A compact model lacks the masked units, so it cannot apply ablation={self.settings.ablation!r}. Use "
                "model.intervene(interventions=result.build_interventions(method, round)), or prune with zero."
            )
        refitted = self._pruner.refit_model(*self._find_round(method, round, seed))
        return compact(refitted, self.mask(method, round, seed=seed))

    def _find_round(self, method: str, index: int, seed: int | None) -> tuple[MethodSpec, np.ndarray]:
        if seed is None:
            seed = self.settings.derive_seeds(1)[0]
        for curve in self._curves:
            for trial in curve.trials:
                if curve.spec.name == method and trial.seed == seed and index in range(curve.round_count):
                    return curve.spec, trial.is_active[index]
        raise UserError(f"This result has no round {index} of {method!r} with seed {seed}. See its table.")

    def __repr__(self) -> str:
        names = [metric.name for metric in self.settings.selected_metrics]
        return repr(self.table[["method", "round", "pruned", "fraction", *names, "retained", "known"]])


@expand_settings(PruneSettings)
def prune(
    model: Model,
    questions: QuestionSource,
    *,
    score_questions: QuestionSource = None,
    maps: Mapping[str, pd.DataFrame] = {},
    step_cache: StepCache | None = None,
    settings: PruneSettings,
) -> PruneResult:
    """Masks units round by round in the order of each method's scores, and grades the answers after each round.

    Args:
        model: The result of `t5peek.load`.
        questions: Anything that `t5peek.questions` accepts. Each needs an answer, unless the metric is agreement.
        score_questions: The questions to compute scores and refits on. By default they are `questions`, which are
            split in half if a method refits or scores only known answers.
        maps: The `table` of `importance` results, by label. Each adds a curve that ranks heads by those fixed scores.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The curves, masks and predictions.

    Raises:
        UserError: `stop_below` or `only_known` is set, and the model answers no question correctly.
    """
    check_model(model)
    step_cache = step_cache or StepCache()
    saved_scores = align_saved_maps(model, maps)
    questions = load_questions(questions)
    score_questions = None if score_questions is None else load_questions(score_questions)
    settings = resolve_settings(settings, model.text, questions, score_questions)
    has_refit = any(spec.refit for spec in settings.list_method_specs())
    is_disjoint = has_refit or any(map(needs_own_pass, settings.build_measurements().values()))
    evaluated, scored, overlap_count = split_questions(
        model, questions, score_questions, settings, step_cache, only_known=settings.only_known, is_disjoint=is_disjoint
    )
    pruner = Pruner(model, evaluated, scored, settings, step_cache)
    curves = pruner.compute_curves(saved_scores)
    return PruneResult(
        table=build_curve_table(curves, evaluated, scored),
        differences=build_difference_table(curves),
        heads=build_pruned_round_table(curves, model.config, HEADS),
        neurons=build_pruned_round_table(curves, model.config, NEURONS),
        predictions=build_prediction_table(curves, evaluated),
        evaluated=evaluated,
        scored=scored,
        overlap_count=overlap_count,
        scored_counts=pruner.count_scored_questions(),
        settings=settings,
        _curves=curves,
        _pruner=pruner,
    )
