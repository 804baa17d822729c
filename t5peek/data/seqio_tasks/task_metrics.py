"""Calls a Task's metric functions as `seqio.Evaluator` does, but on text and on any subset of the examples."""

from collections.abc import Sequence

import numpy as np

from t5peek.common.errors import UserError
from t5peek.data.seqio_tasks.closed_book import Features
from t5peek.data.seqio_tasks.quiet_import import seqio


def check_metrics_supported(task: seqio.Task) -> None:
    """Raises `UserError` if a metric of `task` needs more than predictions or scores."""
    if task.predict_with_aux_metric_fns or len(task.metric_objs) > len(task.metric_fns):
        raise UserError(
            f"Task {task.name!r} has metric objects or metrics that take aux_values, which t5peek cannot supply."
            " Register it with only metric_fns of (targets, predictions) or (targets, scores)."
        )


class TaskMetrics:
    """The `TaskScorer` of one split of a Task.

    Attributes:
        targets: Each example's postprocessed target.
    """

    def __init__(self, task: seqio.Task, rows: Sequence[Features], target_texts: Sequence[str]) -> None:
        self._task = task
        self._rows = rows
        self.targets = [
            task.postprocess_fn(text, example=row, is_target=True) for text, row in zip(target_texts, rows, strict=True)
        ]

    def __call__(self, indices: Sequence[int], predictions: Sequence[str], scores: Sequence[float]) -> dict[str, float]:
        """Returns the scalar metrics of the examples at `indices`, from their `predictions` and target `scores`."""
        targets = [self.targets[index] for index in indices]
        postprocessed = [
            self._task.postprocess_fn(prediction, example=self._rows[index], is_target=False)
            for index, prediction in zip(indices, predictions, strict=True)
        ]
        results = [metric(targets=targets, predictions=postprocessed) for metric in self._task.predict_metric_fns]
        results += [metric(targets=targets, scores=np.asarray(scores)) for metric in self._task.score_metric_fns]

        values = {name: value for result in results for name, value in result.items()}
        if len(values) < sum(map(len, results)):
            raise UserError(f"Two metric functions of Task {self._task.name!r} report under one name. Rename one.")
        scalars = {}
        for name, value in values.items():
            if isinstance(value, seqio.metrics.Scalar):
                scalars[name] = float(value.value)
            elif not isinstance(value, seqio.metrics.MetricValue):  # text, images and histograms are for TensorBoard
                scalars[name] = float(value)
        return scalars
