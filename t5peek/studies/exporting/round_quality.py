"""The quality of a pruning run's rounds, and the choice of the round to export."""

import math

from t5peek.common.errors import UserError
from t5peek.data import Questions
from t5peek.evaluation.intervals import Estimate, compute_wilson_interval
from t5peek.evaluation.metrics import EXACT_MATCH
from t5peek.evaluation.splits import find_unfitted
from t5peek.methods.importance.method_spec import is_random
from t5peek.studies.pruning.finding import describe_retained_total
from t5peek.studies.pruning.pruner import is_below_threshold
from t5peek.studies.pruning.stored_run import PruningRun
from t5peek.tokenization.prompts import TextCodec

MIN_RETAINED = 0.5  # of the known answers or of a graded metric, in a round that is exported by default


class RoundQuality:
    """Reads the grades of a stored curve.

    Args:
        run: The curve.

    Attributes:
        known_count: The number of evaluated questions that the unpruned model knew, by the run's metric.
    """

    def __init__(self, run: PruningRun) -> None:
        self._run = run
        self._grades = run.read_grades()
        # By round, from 0 to 1. A graded metric may not be a mean over questions, so it is read from the curve.
        self._values = self._grades.mean() if run.metric.is_binary else run.rounds[run.metric.name] / 100
        self.known_count = int((self._grades[0] > 0).sum()) if self._values[0] else 0

    def describe_round(self, index: int) -> str:
        """Returns a predicate on the quality of the round `index`, such as "keeps 80% of the 121 answers ..."."""
        if not self.known_count:
            return (
                f"has unknown quality: the original model answered none of the run's {len(self._grades):,} questions "
                "correctly"
            )
        metric = self._run.metric
        value, low, high = self._estimate_retained(index)
        total = describe_retained_total(metric)
        if metric is EXACT_MATCH:
            total = f"the {self.known_count:,} answers that the original model knew"
        interval = "" if math.isnan(low) else f"95% interval {100 * low:.0f} to {100 * high:.0f}; "
        seed_note = ", on average over its seeds" if is_random(self._run.method) and not metric.is_binary else ""
        return (
            f"keeps {value:.0%} of {total} in the pruning run{seed_note} ({interval}{metric.phrase} "
            f"{100 * self._values[0]:.1f} to {100 * self._values[index]:.1f})"
        )

    def choose_round(self) -> int:
        """Returns the most pruned round that retains `MIN_RETAINED` and meets STOP_BELOW, or raises `UserError`."""
        run = self._run
        remedy = f"set ROUND to one from 0 to {run.last_round}"
        if not self.known_count:
            raise UserError(
                f"The original model answered none of the questions of {run.directory.path} correctly, so no round's "
                f"quality is known. Prune on questions that it can answer, or {remedy}."
            )
        stop_below = run.macros["STOP_BELOW"]
        pruned_rounds = run.rounds.index[run.rounds["pruned"] > run.rounds["pruned"].iloc[0]]
        for index in reversed(pruned_rounds):
            is_below = is_below_threshold(self._values[index], self._values[0], stop_below)
            if not is_below and self._estimate_retained(index).value >= MIN_RETAINED:
                return int(index)
        total = "the known answers" if run.metric is EXACT_MATCH else describe_retained_total(run.metric)
        rule = f"keeps {MIN_RETAINED:.0%} of {total}"
        if stop_below:
            rule += f" and meets STOP_BELOW={stop_below}"
        index = min(pruned_rounds, default=run.last_round)
        raise UserError(
            f"No pruned round of {run.method} in {run.directory.path} {rule}: round {index} "
            f"{self.describe_round(index)}. Prune least important first and in smaller steps, as lif.gin and "
            f"compress.gin do; or, to export a round regardless, {remedy}."
        )

    def find_held_out(self, questions: Questions, task: str | None, text: TextCodec) -> list[bool]:
        """Returns which `questions` of `task` are outside the half that the run fitted on. `text` has its prompt."""
        macros = self._run.macros
        was_split = "retained_seen" in self._run.rounds and not (macros["SCORE_TASK"] or macros["SCORE_SPLIT"])
        evaluated_texts = set(map(questions.normalize, self._grades.index.get_level_values("question")))
        texts = [questions.normalize(example.question) for example in questions]
        is_same_source = task == macros["TASK"] or not evaluated_texts.isdisjoint(texts)
        if not (was_split and is_same_source):
            return [True] * len(texts)
        if questions.digest_prompt_columns(text) is None:
            return find_unfitted(texts, evaluated_texts, seed=macros["SEED"])
        # The run stores no other column than the question, so its rows are identified by their source index too.
        keys = questions.list_keys(text)
        rows = zip(questions.source_indices, questions, keys, strict=True)
        evaluated_keys = {key for index, example, key in rows if (index, example.question) in self._grades.index}
        return find_unfitted(keys, evaluated_keys, seed=macros["SEED"]) if evaluated_keys else [False] * len(keys)

    def _estimate_retained(self, index: int) -> Estimate:
        if not self._run.metric.is_binary:
            return Estimate(*self._run.rounds.loc[index][["retained", "retained_low", "retained_high"]])
        return compute_wilson_interval(self._grades.loc[self._grades[0] > 0, index].to_numpy())
