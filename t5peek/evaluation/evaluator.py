"""Runs one set of questions on a model, under one intervention after another."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from t5peek.common.arguments import spell_setting
from t5peek.common.constants import Ablation
from t5peek.common.errors import NoCorrectAnswersError
from t5peek.common.hashing import hash_content
from t5peek.common.progress import logger
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.data import Questions
from t5peek.data.questions.metrics import can_still_match
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.exploration.replacement import Replacement
from t5peek.engine.inference import ModelOutputs
from t5peek.engine.model import Model
from t5peek.evaluation.examples import check_examples_fit, tokenize_questions
from t5peek.evaluation.grading import grade_predictions, locate_prediction, warn_if_capped
from t5peek.evaluation.metric_values import MetricValues, measure_answers
from t5peek.evaluation.metrics import EXACT_MATCH
from t5peek.evaluation.passes import PassResult, run_cached_pass
from t5peek.evaluation.settings import EvaluationSettings, LossSettings
from t5peek.evaluation.targets import choose_likeliest_aliases, choose_likeliest_targets
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.ablation import Ablator, get_replacement_step_name, measure_replacements
from t5peek.methods.measurement import Calibration, Measurement
from t5peek.nn.hooks import Interventions, Site
from t5peek.nn.masks import Mask
from t5peek.nn.sublayers import UnitKind
from t5peek.tokenization.sentinels import decode_answer, find_cloze_sentinel

Scores = dict[str, Float[np.ndarray, " units"]]  # keyed like the measurements

_EXTRA_CALIBRATION_EXAMPLES = 200  # besides the known ones, which may be too few for a regression

# Successive studies on one model ask which of the same questions it knows.
_BASELINE_CACHE: weakref.WeakKeyDictionary[Model, dict[tuple, np.ndarray]] = weakref.WeakKeyDictionary()


class Evaluator:
    """Answers, grades and scores on fixed questions, in stored steps.

    In the methods, `name` identifies the step and `mask` is applied to the model. `model`, such as a refitted one,
    runs in place of the original, which still chooses the targets.

    Args:
        model: The original model.
        questions: With accepted answers, if a metric needs them.
        settings: The answer length, the metrics, the seed and, for a loss, the kind of target.
        step_cache: Stores the passes.
        name: The start of the steps' names. Only with `score` may the model have been trained on the questions.
        ablation: What replaces the output of a masked unit, measured on these questions; or the `ablator` of another
            evaluator, whose questions it is then measured on.
    """

    def __init__(
        self,
        model: Model,
        questions: Questions,
        settings: EvaluationSettings,
        step_cache: StepCache,
        name: str,
        ablation: Ablation | Ablator = "zero",
    ) -> None:
        self.questions = questions
        self._model = model
        self._settings = resolve_settings(settings, model.text, questions)
        self.metric = self._settings.task_metric
        self._step_cache = step_cache
        self._name = name
        self._tokenized = tokenize_questions(
            model, questions, needs_answers=settings.needs_answers, is_evaluated=name != "score"
        )
        self._inputs = [TokenizedExample(example.inputs) for example in self._tokenized]
        self._statistics: dict[str, Arrays] = {}
        self._ablation = ablation
        self._ablation_hooks: dict[Site, Replacement] = {}

    @property
    def ablator(self) -> Ablator:
        """Applies the masks. It is not stored, since a reference cycle would delay freeing the model's weights."""
        if isinstance(self._ablation, Ablator):
            return self._ablation
        return Ablator(self._model, self._ablation, self._get_replacements, self._ablation_hooks)

    @functools.cached_property
    def examples(self) -> list[TokenizedExample]:
        """The tokenised questions, with the targets that `settings.target` selects."""
        if not self.metric.needs_answers:
            check_examples_fit(self._model, self._own_answers[0], gradients=True)
            return self._own_answers[0]
        target = self._settings.target if isinstance(self._settings, LossSettings) else "auto"
        if target == "first" or (target == "auto" and not self.metric.is_normalized):
            return self._tokenized
        choose = choose_likeliest_targets if target == "auto" else choose_likeliest_aliases
        name = f"{self._name}-targets" if target == "auto" else f"{self._name}-aliases"
        return choose(self._model, self.questions, self._tokenized, name=name, step_cache=self._step_cache)

    @property
    def shuffled_own_answers(self) -> list[TokenizedExample]:
        """The questions with the original model's answers as targets, in an order that depends on the seed."""
        return sorted(self._own_answers[0], key=lambda example: hash_content(self._settings.seed, *example.inputs))

    def run_pass(
        self,
        name: str,
        examples: list[TokenizedExample],
        model: Model | None = None,
        *,
        decode: bool = False,
        mask: Mask | None = None,
        interventions: Interventions = (),
        **options: Any,
    ) -> PassResult:
        """Returns `run_cached_pass` on `examples` with `options`. It generates answers if `decode` is true."""
        mask, interventions = self.ablator.convert_mask(mask, interventions)
        return run_cached_pass(
            model or self._model,
            examples,
            name=f"{self._name}-{name}",
            step_cache=self._step_cache,
            max_answer_tokens=self._settings.answer_limit if decode else 0,
            mask=mask,
            interventions=interventions,
            **options,
        )

    def answer_questions(self, name: str, mask: Mask | None = None) -> pd.DataFrame:
        """Returns the grades of the model's answers."""
        outputs = self.run_pass(name, self._inputs, decode=True, mask=mask).outputs
        return self._grade(outputs, is_baseline=mask is None)

    def answer_and_score(
        self, name: str, measurements: Mapping[str, Measurement], mask: Mask | None, model: Model | None = None
    ) -> tuple[pd.DataFrame, Scores]:
        """Returns the grades and, from the same pass, the scores of `measurements`, which use the usual targets."""
        result = self.run_pass(name, self.examples, model, decode=True, mask=mask, measurements=measurements)
        return self._grade(result.outputs, is_baseline=mask is None and model is None), result.scores

    def measure_model(self, name: str, mask: Mask | None = None, interventions: Interventions = ()) -> MetricValues:
        """Returns the task's metric of the model's answers."""
        if self.metric is EXACT_MATCH:
            return MetricValues.from_exact_matches(self.compute_exact_match(name, mask, interventions))
        outputs = self.run_pass(name, self._inputs, decode=True, mask=mask, interventions=interventions).outputs
        return self.measure_grades(self._grade(outputs, is_baseline=False))

    def measure_baseline(self) -> MetricValues:
        """Returns the task's metric of the original model's answers."""
        if self.metric is EXACT_MATCH:
            return MetricValues.from_exact_matches(self.get_baseline_correct())
        return self._own_values

    def measure_grades(self, grades: pd.DataFrame) -> MetricValues:
        """Returns the task's metric of `grades`."""
        original_grades = grades if self.metric.needs_answers else self._own_answers[1]
        return measure_answers([self.metric], self.questions, grades, original_grades)[self.metric.name]

    def compute_exact_match(
        self, name: str, mask: Mask | None = None, interventions: Interventions = ()
    ) -> Bool[np.ndarray, " questions"]:
        """Returns which answers are correct. This is faster, because decoding stops once an answer cannot be."""
        tokenizer, questions = self._model.text.required_tokenizer, self.questions
        is_cloze = [find_cloze_sentinel(tokenizer, example.inputs) is not None for example in self._inputs]

        def should_stop(index: int, token_ids: list[int]) -> bool:
            span = locate_prediction(self._model, questions[index], self._inputs[index], token_ids)
            if is_cloze[index] and span.ids == token_ids:  # the sentinel that starts the answer may still come
                return False
            text = decode_answer(tokenizer, span.ids, self._inputs[index].inputs, questions[index].answers)
            return span.is_complete or not can_still_match(text, questions[index].answers, questions.normalize)

        options: dict[str, Any] = {"mask": mask, "interventions": interventions, "should_stop": should_stop}
        outputs = self.run_pass(name, self._inputs, None, decode=True, **options).outputs
        return self._grade(outputs, is_baseline=False)["correct"].to_numpy()

    def get_baseline_correct(self) -> Bool[np.ndarray, " questions"]:
        """Returns which questions the original model answers correctly."""
        questions = self.questions
        cache = _BASELINE_CACHE.setdefault(self._model, {})
        digests = questions.digest, questions.digest_prompt_columns(self._model.text)
        key = digests, questions.prompt, questions.normalize, self._settings.answer_limit

        def compute_step() -> Arrays:
            if key not in cache:
                uncached = Evaluator(self._model, questions, self._settings, StepCache(), self._name)
                cache[key] = uncached.compute_exact_match("known")
            return {"correct": cache[key]}

        return self._step_cache.get_or_compute(f"{self._name}-known", compute_step, phase="answering")["correct"]

    def compute_importance(
        self,
        name: str,
        measurements: Mapping[str, Measurement],
        mask: Mask | None,
        model: Model | None = None,
        interventions: Interventions = (),
    ) -> Scores:
        """Returns the scores of `measurements`. Those that use the same examples and model share a pass."""
        scores: Scores = {}
        for uses_known_answers, suffix in ((False, ""), (True, "-known")):
            shared = {
                key: measurement
                for key, measurement in measurements.items()
                if measurement.uses_known_answers == uses_known_answers and measurement.calibration is None
            }
            if shared:
                examples = self._get_scoring_examples(uses_known_answers)
                options: dict[str, Any] = {"mask": mask, "interventions": interventions, "measurements": shared}
                scores |= self.run_pass(name + suffix, examples, model, **options).scores
        for key, measurement in measurements.items():
            if measurement.calibration is not None:
                statistics = self._get_statistics(measurement.calibration, measurement.unit_kind)
                compute = functools.partial(
                    self._compute_calibrated_scores, measurement, mask, interventions, statistics
                )
                step = self._step_cache.get_or_compute(f"{self._name}-{name}-{key}", compute, phase="scoring")
                scores[key] = step["scores"]
        return scores

    def count_scored_questions(self, measurement: Measurement) -> int:
        """Returns the number of questions that the scores of `measurement` are a mean over."""
        return int(self._own_values.is_known.sum()) if measurement.uses_known_answers else len(self.questions)

    def _grade(self, outputs: ModelOutputs, *, is_baseline: bool) -> pd.DataFrame:
        grades = grade_predictions(self._model, self.questions, self._inputs, outputs)
        if is_baseline:  # under an intervention, truncated answers are a result and get no warning
            warn_if_capped(self.questions, grades, self._settings.answer_limit)
        return grades

    @functools.cached_property
    def _own_answers(self) -> tuple[list[TokenizedExample], pd.DataFrame]:
        outputs = self.run_pass("whole-model", self._inputs, decode=True).outputs
        examples = [
            TokenizedExample(example.inputs, locate_prediction(self._model, question, example, token_ids).output_ids)
            for question, example, token_ids in zip(self.questions, self._inputs, outputs.answers, strict=True)
        ]
        return examples, self._grade(outputs, is_baseline=True)

    @functools.cached_property
    def _own_values(self) -> MetricValues:
        return self.measure_grades(self._own_answers[1])

    def _get_scoring_examples(self, uses_known_answers: bool) -> list[TokenizedExample]:
        if not uses_known_answers:
            return self.examples
        examples, is_known = self._own_answers[0], self._own_values.is_known
        if not is_known.any():
            raise NoCorrectAnswersError(
                f"The model answers none of the {len(examples):,} scoring questions correctly, and this method scores "
                "only correct answers. Use other questions, or another method."
            )
        return [examples[index] for index in np.flatnonzero(is_known)]

    def _get_replacements(self, unit_kind: UnitKind) -> Arrays:
        arguments = self._model, self.ablator.ablation, unit_kind, self.examples, self._settings.seed
        compute = functools.partial(measure_replacements, *arguments)
        return self._step_cache.get_or_compute(get_replacement_step_name(unit_kind), compute, phase="scoring")

    def _get_statistics(self, calibration: Calibration, unit_kind: UnitKind) -> Arrays:
        name = f"{self._name}-{calibration.name}-{unit_kind.name}"
        if name not in self._statistics:
            calibration.check_size(self._model.config, unit_kind)
            examples = self._get_scoring_examples(True) + self.shuffled_own_answers[:_EXTRA_CALIBRATION_EXAMPLES]
            compute = functools.partial(calibration.compute_statistics, self._model, unit_kind, examples)
            self._statistics[name] = self._step_cache.get_or_compute(name, compute, phase="scoring")
        return self._statistics[name]

    def _compute_calibrated_scores(
        self, measurement: Measurement, mask: Mask | None, interventions: Interventions, statistics: Arrays
    ) -> Scores:
        assert measurement.calibration is not None
        model, hooks = measurement.calibration.prepare(self._model, measurement.unit_kind, mask, statistics)
        measurements = {"scores": dataclasses.replace(measurement, hooks_by_layer=hooks)}
        examples = self._get_scoring_examples(measurement.uses_known_answers)
        return run_cached_pass(
            model,
            examples,
            name="calibrated",
            step_cache=StepCache(),
            mask=mask,
            interventions=interventions,
            measurements=measurements,
        ).scores


def select_known_questions(
    model: Model, questions: Questions, settings: EvaluationSettings, step_cache: StepCache
) -> Questions:
    """Returns the `questions` that `model` knows, by the task's metric. Raises `NoCorrectAnswersError` if none."""
    evaluator = Evaluator(model, questions, settings, step_cache, "select")
    is_known = evaluator.measure_baseline().is_known
    known = questions.select(np.flatnonzero(is_known))
    if not known:
        raise NoCorrectAnswersError(
            f"The model answers none of these {len(questions):,} questions correctly, so {spell_setting('only_known')} "
            f"leaves none. Use other questions or another {spell_setting('prompt')}."
        )
    rule = "that the model answers correctly" if evaluator.metric is EXACT_MATCH else "that score above 0"
    logger.info(f"Evaluating on the {len(known):,} of {len(questions):,} questions {rule}.")
    return known
