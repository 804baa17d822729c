"""Grades a model's answers. `grades` is always the table that `grade_predictions` returns."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from t5peek.data import Example, Questions
from t5peek.data.questions.metrics import compute_f1, is_exact_match
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.inference import ModelOutputs
from t5peek.engine.model import Model
from t5peek.tokenization.limits import warn_about_truncated_answers
from t5peek.tokenization.sentinels import SENTINEL_PREFIX, AnswerSpan, decode_answer, locate_answer


def locate_prediction(
    model: Model, question: Example, example: TokenizedExample, output_ids: Iterable[int]
) -> AnswerSpan:
    """Returns the graded part of `output_ids`, which is all of it if the answers of `question` have sentinels."""
    has_sentinels = any(SENTINEL_PREFIX in answer for answer in question.answers)
    return locate_answer(model.text.required_tokenizer, () if has_sentinels else example.inputs, output_ids)


def grade_predictions(
    model: Model, questions: Questions, examples: Sequence[TokenizedExample], outputs: ModelOutputs
) -> pd.DataFrame:
    """Compares a model's answers with the accepted ones.

    Args:
        model: Gives the tokenizer.
        questions: With their accepted answers.
        examples: Their token ids.
        outputs: The model's outputs on `examples`.

    Returns:
        One row for each question, with `prediction`, `correct`, `f1`, `empty`, `capped` (it reached the length limit
        without ending) and `target_log_prob`.
    """
    spans = [locate_prediction(model, *row) for row in zip(questions, examples, outputs.answers.tolist(), strict=True)]
    predictions = [
        decode_answer(model.text.required_tokenizer, span.ids, example.inputs, question.answers)
        for span, example, question in zip(spans, examples, questions, strict=True)
    ]
    pairs = [(prediction, example.answers) for prediction, example in zip(predictions, questions, strict=True)]
    return pd.DataFrame(
        {
            "prediction": predictions,
            "correct": [is_exact_match(*pair, questions.normalize) for pair in pairs],
            "f1": [compute_f1(*pair, questions.normalize) for pair in pairs],
            "empty": [not prediction.strip() for prediction in predictions],
            "capped": [not span.is_complete for span in spans],
            "target_log_prob": outputs.log_probs.astype(np.float64),
        }
    )


def warn_if_capped(questions: Questions, grades: pd.DataFrame, max_answer_tokens: int) -> None:
    """Warns about the `questions` whose answers in `grades` were truncated at `max_answer_tokens`."""
    origins = questions.origins
    capped_origins = [origins[index] for index in grades.index[grades["capped"]]]
    warn_about_truncated_answers(capped_origins, len(grades), max_answer_tokens)


def compute_task_metrics(questions: Questions, grades: pd.DataFrame) -> dict[str, float]:
    """Returns the seqio Task's own metrics of `grades` on `questions`, each named `task/METRIC`."""
    metrics = questions.compute_task_metrics(grades["prediction"].tolist(), grades["target_log_prob"].tolist())
    return {f"task/{name}": value for name, value in metrics.items()}
