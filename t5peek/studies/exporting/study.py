"""Compares an exported model's size, speed and answers with those of the masked and the original model."""

import dataclasses
import functools
import time
from collections.abc import Sequence

import numpy as np
import pandas as pd

from t5peek.common.step_cache import Arrays, StepCache
from t5peek.data import Questions
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.inference import ModelOutputs
from t5peek.engine.model import Model
from t5peek.evaluation.examples import tokenize_questions
from t5peek.evaluation.grading import grade_predictions, warn_if_capped
from t5peek.evaluation.intervals import compute_wilson_interval, to_columns
from t5peek.evaluation.metric_values import MetricValues, estimate_metrics, measure_answers
from t5peek.evaluation.metrics import EXACT_MATCH, SHORT_ANSWER_METRICS
from t5peek.evaluation.passes import run_cached_pass
from t5peek.evaluation.settings import MetricSettings
from t5peek.nn.masks import Mask


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare_models`.

    Attributes:
        table: One row for each `model`, `masked` and `exported`. Columns: `parameters`, `questions_per_second`,
            `same` (the percentage of answers that equal the masked model's), the counts `compared` and `known`, and
            `same_as_original`, each metric as `NAME` and `original_NAME`, and `retained`, with `_low` and `_high`.
        predictions: One row for each `question`, with the answers `masked`, `exported` and `original`.
    """

    table: pd.DataFrame
    predictions: pd.DataFrame


def compare_models(
    questions: Questions,
    *,
    original: Model,
    refitted: Model,
    mask: Mask,
    exported: Model,
    is_held_out: Sequence[bool],
    settings: MetricSettings,
    step_cache: StepCache,
) -> Comparison:
    """Times the masked and the exported model, and grades both against the original.

    The masked model is the baseline for speed: it costs as much per token as the original, and its answers are as long
    as the exported model's.

    Args:
        questions: With or without answers.
        original: The unpruned model.
        refitted: `original` with the round's refit, if it has one.
        mask: The round's mask. The masked model is `refitted` under it.
        exported: The model that was read back from its files.
        is_held_out: Which `questions` quality is measured on.
        settings: The resolved metrics and answer length.
        step_cache: Stores the answers and the timings.

    Returns:
        The comparison.
    """
    max_answer_tokens = settings.answer_limit
    tokenized = tokenize_questions(original, questions, needs_answers=False)
    examples = [TokenizedExample(example.inputs) for example in tokenized]

    def time_answers(model: Model, model_mask: Mask | None) -> Arrays:
        model.run(examples, mask=model_mask, max_answer_tokens=max_answer_tokens)  # compiles
        start_time = time.perf_counter()
        answers = model.run(examples, mask=model_mask, max_answer_tokens=max_answer_tokens).answers
        return {"answers": answers, "seconds": np.array(time.perf_counter() - start_time)}

    outputs = run_cached_pass(
        original, examples, name="original", step_cache=step_cache, max_answer_tokens=max_answer_tokens
    ).outputs
    original_grades = grade_predictions(original, questions, examples, outputs)
    warn_if_capped(questions, original_grades, max_answer_tokens)
    is_compared = np.array(is_held_out)
    has_answers = np.array([bool(example.answers) for example in questions])
    metrics = [EXACT_MATCH] if settings.metrics == SHORT_ANSWER_METRICS else settings.selected_metrics

    def measure_held_out(grades: pd.DataFrame) -> dict[str, MetricValues]:
        values: dict[str, MetricValues] = {}
        for metric in metrics:
            indices = np.flatnonzero(is_compared & (has_answers | (not metric.needs_answers)))
            subset = questions.select(indices)
            values |= measure_answers([metric], subset, grades.iloc[indices], original_grades.iloc[indices])
        return values

    original_values = measure_held_out(original_grades)
    original_estimates = {f"original_{name}": value for name, value in estimate_metrics(original_values).items()}
    baseline = original_values[metrics[0].name]

    rows = []
    predictions = pd.DataFrame({"question": [example.question for example in questions]})
    for name, model, model_mask in (("masked", refitted, mask), ("exported", exported, None)):
        step = step_cache.get_or_compute(name, functools.partial(time_answers, model, model_mask), phase="answering")
        grades = grade_predictions(model, questions, examples, ModelOutputs(step["answers"], outputs.log_probs))
        predictions[name] = grades["prediction"]
        is_same = (grades["prediction"] == original_grades["prediction"]).to_numpy()
        values = measure_held_out(grades)
        estimates = {
            "same_as_original": compute_wilson_interval(is_same[is_compared]).scale_by(100),
            **estimate_metrics(values),
            **original_estimates,
            "retained": values[metrics[0].name].estimate_retained(baseline),
        }
        row = {
            "model": name,
            "parameters": model.parameters,
            "questions_per_second": len(examples) / float(step["seconds"]),
            "same": 100 * (predictions[name] == predictions["masked"]).mean(),
            "compared": int(is_compared.sum()),
            "known": int(baseline.is_known.sum()),
        }
        rows.append(row | to_columns(estimates))
    return Comparison(pd.DataFrame(rows), predictions.assign(original=original_grades["prediction"]))
