"""The pruning loop (section 4.1 of the paper): score under the current mask, mask more units, and evaluate."""

import dataclasses
import functools
import hashlib
import itertools
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import NoCorrectAnswersError, UserError
from t5peek.common.progress import logger
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions
from t5peek.engine.model import Model
from t5peek.evaluation.evaluator import Evaluator
from t5peek.evaluation.metric_values import measure_answers
from t5peek.evaluation.metrics import EXACT_MATCH
from t5peek.methods.ablation import find_remaining_units
from t5peek.methods.importance.method_spec import SAVED_MAP, MethodSpec, is_random
from t5peek.methods.importance.ranking import (
    build_pruning_schedule,
    draw_random_scores,
    normalize_by_layer,
    prune_lowest_ranked,
)
from t5peek.methods.importance.unit_vectors import build_mask, get_sublayer_indices, get_unpruned_units
from t5peek.methods.refit import MAX_REFIT_FEATURES, RefitColumns, apply_refit, check_refittable, refit_output_matrices
from t5peek.nn.sublayers import HEADS, NEURONS, UnitKind
from t5peek.studies.pruning.config import PruneSettings
from t5peek.studies.pruning.curves import Curve, Trial

MANY_HEADS = 64  # from this many heads in a layer, the paper finds that least-important-first needs normalisation


def get_refit_step_name(unit_kind: UnitKind, is_active: np.ndarray) -> str:
    """Returns the name of the step that stores a refit, which depends only on `unit_kind` and `is_active`."""
    return f"refit-{unit_kind.name}-{hashlib.sha256(np.packbits(is_active).tobytes()).hexdigest()[:16]}"


def is_below_threshold(value: float, baseline: float, stop_below: float | None) -> bool:
    """Returns whether `value` is strictly below the fraction `stop_below` of `baseline`."""
    return value < (stop_below or 0) * baseline - 1e-12


class Pruner:
    """Computes the pruning curves of one model.

    Args:
        model: The unpruned model.
        evaluated: The questions that each round answers.
        scored: Those that scores and refits use. If it is `evaluated` itself, one pass answers and scores.
        settings: The methods and the schedule.
        step_cache: Stores the passes and the refits.

    Raises:
        UserError: A method's statistics or refit would be too large for `model`, or its interventions prevent a
            refit.
    """

    def __init__(
        self, model: Model, evaluated: Questions, scored: Questions, settings: PruneSettings, step_cache: StepCache
    ) -> None:
        self.model = model
        self._settings = settings
        self._step_cache = step_cache
        self._shares_pass = scored is evaluated
        scorer_name = "evaluate" if self._shares_pass else "score"
        self._scorer = Evaluator(model, scored, settings, step_cache, scorer_name, settings.ablation)
        self.ablator = self._scorer.ablator
        self._evaluator = self._scorer
        if not self._shares_pass:
            self._evaluator = Evaluator(model, evaluated, settings, step_cache, "evaluate", self.ablator)
        self._last_refit: dict[str, RefitColumns] = {}  # by step name
        self._specs = list(self._iterate_specs())
        for spec in self._specs:
            self._check_size(spec)
            if spec.refit:
                check_refittable(model)

    def compute_curves(self, saved_scores: Mapping[str, np.ndarray]) -> list[Curve]:
        """Returns a curve for each method, and one for each of `saved_scores`, which are `[heads]` by curve name."""
        settings = self._settings
        measurements = settings.build_measurements()
        grades, scores = self._evaluator.answer_and_score("round0", measurements if self._shares_pass else {}, None)
        metric_values = measure_answers(settings.selected_metrics, self._evaluator.questions, grades, grades)
        original = metric_values[settings.task_metric.name]
        counts = f"{len(grades):,} questions"
        if original.metric is EXACT_MATCH:
            counts = f"{original.is_known.sum():,} of {len(grades):,} correct"
        logger.info(f"unpruned model: {counts}, {original.metric.phrase} {100 * original.value:.1f}")
        if settings.stop_below and not original.value:
            raise NoCorrectAnswersError(
                f"The unpruned model answers none of these {len(grades):,} questions correctly, so "
                f"{original.metric.phrase} cannot fall. Use other questions or another {spell_setting('prompt')}, "
                f"or set {spell_setting('stop_below')}=None."
            )
        if not self._shares_pass:
            scores = self._scorer.compute_importance("round0", measurements, None)

        specs = self._specs + [
            MethodSpec(name=name, method=SAVED_MAP, sorting=settings.sorting, normalize=settings.normalize)
            for name in saved_scores
        ]
        has_head_curve = any(spec.unit_kind is HEADS for spec in specs)
        curves = []
        for spec in specs:
            is_active = find_remaining_units(self.model, spec.unit_kind)
            if is_random(spec.name):
                seeds = settings.derive_seeds(settings.random_seeds)
                scores_by_seed = {seed: draw_random_scores(len(is_active), seed) for seed in seeds}
            else:
                initial_scores = saved_scores[spec.name] if spec.method == SAVED_MAP else scores[spec.score_name]
                scores_by_seed = {settings.derive_seeds(1)[0]: initial_scores}
            trials = [
                Trial(seed, values, [is_active], [grades], [metric_values]) for seed, values in scores_by_seed.items()
            ]
            curves.append(Curve(spec, trials, spec.unit_kind.count_unit_parameters(self.model.config)))
            self._extend_curve(curves[-1], has_head_curve=has_head_curve)
        return curves

    def count_scored_questions(self) -> dict[str, int]:
        """Returns, by curve name, the number of questions that its scores are a mean over."""
        return {
            spec.name: self._scorer.count_scored_questions(measurement)
            for spec in self._specs
            for measurement in spec.build_measurements(self._settings.reduction).values()
        }

    def refit_model(self, spec: MethodSpec, is_active: np.ndarray) -> Model:
        """Returns the unpruned model, refitted for the units `is_active` if `spec` asks for a refit."""
        if not spec.refit or (is_active == find_remaining_units(self.model, spec.unit_kind)).all():
            return self.model
        settings = self._settings
        name = get_refit_step_name(spec.unit_kind, is_active)
        mask = build_mask(self.model.config, spec.unit_kind, is_active)
        if name not in self._last_refit:
            self._last_refit.clear()
            examples = self._scorer.shuffled_own_answers[: settings.refit_questions]
            compute = functools.partial(
                refit_output_matrices,
                self.model,
                examples,
                mask,
                ridge=settings.ridge,
                refit_feed_forward=settings.refit_ff,
            )
            self._last_refit[name] = self._step_cache.get_or_compute(name, compute, phase="refitting")
        return apply_refit(self.model, mask, self._last_refit[name])

    def _iterate_specs(self) -> Iterator[MethodSpec]:
        settings = self._settings
        adds_normalized = settings.order == "least" and self.model.config.num_heads >= MANY_HEADS
        for spec in settings.list_method_specs():
            if is_random(spec.name):
                yield dataclasses.replace(spec, normalize=False)
                continue
            yield spec
            name = f"{spec.name}_ln"
            if adds_normalized and spec.normalize is None and spec.unit_kind is HEADS and name not in settings.methods:
                yield dataclasses.replace(spec, name=name, normalize=True)

    def _check_size(self, spec: MethodSpec) -> None:
        config = self.model.config
        for measurement in spec.build_measurements(self._settings.reduction).values():
            if measurement.calibration:
                measurement.calibration.check_size(config, spec.unit_kind)
        feature_count = config.num_heads * config.d_kv
        if self._settings.refit_ff or spec.unit_kind is NEURONS:
            feature_count = max(feature_count, config.d_ff)
        if spec.refit and feature_count > MAX_REFIT_FEATURES:
            raise UserError(
                f"{spec.name} would refit {feature_count:,} features at once, and the limit is {MAX_REFIT_FEATURES:,}. "
                f"Prune heads with {spell_setting('refit_ff')}=False, or leave out _refit."
            )

    def _extend_curve(self, curve: Curve, *, has_head_curve: bool) -> None:
        settings = self._settings
        spec = curve.spec
        fractions = np.array(build_pruning_schedule(settings.step, settings.max_pruned))
        if has_head_curve:  # neurons then lose as many parameters per round as heads do
            ratio = self._count_parameters(HEADS) / self._count_parameters(spec.unit_kind)
            fractions = np.minimum(fractions * ratio, 1)
        trial_rounds = [self._iterate_rounds(spec, trial, fractions) for trial in curve.trials]
        for round_index, _ in enumerate(zip(*trial_rounds, strict=True), start=1):
            mean = curve.average_metric(round_index)
            logger.info(
                f"{spec.name}, round {round_index}: {curve.get_masked_units(round_index).mean():.0%} of "
                f"{spec.unit_kind.name} masked, {mean.describe_retained(curve.original)}"
            )
            if is_below_threshold(mean.value, curve.original.value, settings.stop_below):
                return

    def _count_parameters(self, unit_kind: UnitKind) -> int:
        return len(get_unpruned_units(self.model, unit_kind)) * unit_kind.count_unit_parameters(self.model.config)

    def _iterate_rounds(self, spec: MethodSpec, trial: Trial, fractions: np.ndarray) -> Iterator[None]:
        """Appends one round to `trial` before each yield. `fractions` has each round's masked fraction."""
        settings = self._settings
        to_mask = functools.partial(build_mask, self.model.config, spec.unit_kind)
        measurements = {} if spec.fixed else spec.build_measurements(settings.reduction)
        # A saved map's name is the user's text, which may not be a valid file name.
        label = f"map{zlib.crc32(spec.name.encode())}" if spec.method == SAVED_MAP else spec.name
        model = self.model
        is_active = trial.is_active[0]
        grades = trial.grades[0]
        scores: np.ndarray | None = trial.initial_scores  # None once the mask has changed
        for round_index, (start, stop) in enumerate(itertools.pairwise([0, *fractions]), start=1):
            name = f"{label}-seed{trial.seed}-round{round_index}"
            for substep, fraction in enumerate(np.linspace(start, stop, settings.substeps + 1)[1:]):
                if scores is None:
                    step_name = f"{name}-{substep}"
                    (scores,) = self._scorer.compute_importance(
                        step_name, measurements, to_mask(is_active), model
                    ).values()
                remaining = self._mask_units(spec, scores, is_active, trial.is_active[0], fraction)
                if measurements and (remaining != is_active).any():
                    scores = None
                is_active = remaining
            if (is_active != trial.is_active[-1]).any():  # a small step may mask no further unit
                del model  # frees the previous refit's weights before the next is computed
                model = self.refit_model(spec, is_active)
                shared = measurements if self._shares_pass and round_index < len(fractions) else {}
                grades, new_scores = self._evaluator.answer_and_score(name, shared, to_mask(is_active), model)
                if measurements:
                    scores = new_scores.get(spec.score_name)
            trial.is_active.append(is_active)
            trial.grades.append(grades)
            trial.metric_values.append(
                measure_answers(settings.selected_metrics, self._evaluator.questions, grades, trial.grades[0])
            )
            yield

    def _mask_units(
        self, spec: MethodSpec, scores: np.ndarray, is_active: np.ndarray, initially_active: np.ndarray, fraction: float
    ) -> np.ndarray:
        """Returns the units that remain once `fraction` of them is masked, in the order of `scores`."""
        config = self.model.config
        pools = [get_sublayer_indices(config, sublayer) for sublayer in spec.unit_kind.sublayers]
        if spec.sorting == "global":
            pools = [np.concatenate(pools)]
        if spec.normalize:
            scores = normalize_by_layer(scores, is_active, spec.unit_kind.get_unit_count(config))
        keys = -scores if self._settings.order == "most" else scores
        return prune_lowest_ranked(keys, is_active, initially_active, pools, fraction)
