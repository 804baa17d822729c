"""Grades greedy answers before and after editing."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from t5peek.common.step_cache import StepCache
from t5peek.data.questions.metrics import is_exact_match, normalize_squad, split_words
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model
from t5peek.evaluation.intervals import compute_cluster_interval, compute_wilson_interval, to_columns
from t5peek.evaluation.passes import run_cached_pass
from t5peek.studies.knowledge_editing.edit_log import EditLog
from t5peek.studies.knowledge_editing.plan import EditPlan
from t5peek.studies.knowledge_editing.probes import LOCALITY_KINDS
from t5peek.tokenization.limits import round_up_answer_limit
from t5peek.tokenization.sentinels import decode_answer, locate_answer

METRIC_TITLES = {
    "efficacy": "Efficacy",
    "paraphrase": "Paraphrase",
    "erasure": "Erasure",
    "erasure_paraphrase": "Erasure under a paraphrase",
    "earlier_edits": "Earlier edits hold",
    "same_subject": "Same subject unchanged",
    "other_subject": "Other subjects unchanged",
    "unrelated": "Unrelated unchanged",
}
_EDIT_METRICS = {"edited": "efficacy", "paraphrase": "paraphrase", "earlier": "earlier_edits"}
_ERASURE_METRICS = {"edited": "erasure", "paraphrase": "erasure_paraphrase"}


class Answer(NamedTuple):
    """A greedy answer, as `text` and as the model's whole output in `output_ids`."""

    text: str
    output_ids: Sequence[int]


def answer_probes(
    model: Model, plan: EditPlan, name: str, step_cache: StepCache, before: Sequence[Answer] | None = None
) -> list[Answer]:
    """Decodes each probe greedily.

    Args:
        model: The source model or an edited one.
        plan: Has the probes.
        name: Of the stored steps.
        step_cache: Stores the answers.
        before: The source model's answers. Decoding is faster where it can verify an expected answer in one pass.

    Returns:
        The answer to each probe.
    """
    examples = [TokenizedExample(probe.inputs) for probe in plan.probes]
    for index, answer in enumerate(before or ()):
        probe = plan.probes[index]
        expected_ids = plan.examples[probe.edit_id].target if probe.kind in _EDIT_METRICS else answer.output_ids
        examples[index] = TokenizedExample(probe.inputs, expected_ids)
    limit = round_up_answer_limit(max((len(example.target) for example in plan.examples.values()), default=0))
    model = _halve_decoding_memory(model)
    outputs = run_cached_pass(model, examples, name=name, step_cache=step_cache, max_answer_tokens=limit).outputs
    tokenizer = model.text.required_tokenizer
    answers = []
    for probe, output_ids in zip(plan.probes, outputs.answers.tolist(), strict=True):
        span = locate_answer(tokenizer, probe.inputs, output_ids)
        answers.append(Answer(decode_answer(tokenizer, span.ids, probe.inputs), span.output_ids))
    return answers


def grade_answers(plan: EditPlan, log: EditLog, before: Sequence[Answer], after: Sequence[Answer]) -> pd.DataFrame:
    """Returns a row for each probe of `plan`, with its answers `before` and `after` the edits in `log`."""
    entries = {entry.id: entry for entry in log.entries}
    own_answers = {
        probe.edit_id: answer.text for probe, answer in zip(plan.probes, before, strict=True) if probe.kind == "edited"
    }
    rows = []
    for probe, (old, _), (new, _) in zip(plan.probes, before, after, strict=True):
        metric: str | None = None
        expected, success = None, None
        if probe.kind in LOCALITY_KINDS:
            metric, expected, success = probe.kind, old, new == old
        elif probe.kind in _ERASURE_METRICS and entries[probe.edit_id].erased:
            old_answers = plan.edits[probe.edit_id].old_answers or (own_answers[probe.edit_id],)
            if _contains_answer(old, old_answers):  # otherwise there was nothing to erase
                metric = _ERASURE_METRICS[probe.kind]
                success = not _contains_answer(new, old_answers)
        elif probe.kind in _EDIT_METRICS:
            metric = _EDIT_METRICS[probe.kind]
            expected = entries[probe.edit_id].new_answer
            success = is_exact_match(new, [expected], normalize_squad)
        rows.append((probe.edit_id, probe.kind, probe.is_built_in, probe.question, old, new, expected, metric, success))
    columns = ["edit", "kind", "built_in", "question", "before", "after", "expected", "metric", "success"]
    return pd.DataFrame(rows, columns=columns).astype({"success": "boolean"})


def tabulate_metrics(answers: pd.DataFrame) -> pd.DataFrame:
    """Returns each method's metrics in `answers`, from 0 to 100. The questions of one edit count as a cluster."""
    rows = []
    for method, method_answers in answers.groupby("method", sort=False):
        for metric in METRIC_TITLES:
            graded = method_answers[method_answers["metric"] == metric]
            if graded.empty:
                continue
            successes = graded["success"].to_numpy(float)
            if 1 < graded["edit"].nunique() < len(graded):
                estimate = compute_cluster_interval(successes, graded["edit"].to_numpy())
            else:
                estimate = compute_wilson_interval(successes)
            row = {"method": method, "metric": metric, "count": len(graded), "successes": int(np.sum(successes))}
            rows.append(row | to_columns({"value": estimate.scale_by(100)}))
    return pd.DataFrame(rows, columns=["method", "metric", "count", "successes", "value", "value_low", "value_high"])


def _halve_decoding_memory(model: Model) -> Model:
    """The planner's sizes are for one model, and the edited model's weights are in memory beside the source's."""
    planner = model.memory_planner
    device = dataclasses.replace(planner.device, cache_bytes=planner.device.cache_bytes // 2)
    return dataclasses.replace(model, memory_planner=dataclasses.replace(planner, device=device))


def _contains_answer(prediction: str, answers: Sequence[str]) -> bool:
    text = f" {' '.join(split_words(prediction, normalize_squad))} "
    phrases = [" ".join(split_words(answer, normalize_squad)) for answer in answers]
    return any(f" {phrase} " in text for phrase in phrases if phrase)
