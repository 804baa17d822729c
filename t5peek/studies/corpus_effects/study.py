"""Estimates which statistics of a corpus explain a model's predictions (Elazar et al. 2022)."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from t5peek.common.errors import UserError
from t5peek.common.hashing import hash_content
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data.corpus.counting import Counts, count_corpus
from t5peek.data.corpus.reader import DEMO_CORPUS, Location, list_corpus_files
from t5peek.data.relations import Relation, list_relations, load_relations
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.cloze import Query, check_relations, predict_objects
from t5peek.evaluation.intervals import compute_cluster_interval, to_columns
from t5peek.studies.corpus_effects.backdoor import estimate_effect
from t5peek.studies.corpus_effects.config import CausalSettings
from t5peek.studies.corpus_effects.random_weights import create_random_model, reserve_baseline_memory
from t5peek.studies.corpus_effects.shortcuts import SHORTCUTS, build_shortcut_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PREDICTORS = ("model", "random_weights", "always_right")
_BEHAVIORAL_TESTS = ("drop_subject", "swap_pattern", "paraphrase")
_Predictions = list[dict[Query, str]]  # for each relation


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CausalResult:
    """The result of `causal`. The predictors are `model`, `random_weights` and `always_right`.

    Attributes:
        table: One row for each `shortcut` and `predictor`. Columns: `ate` and `naive` in points, each with its 95%
            interval in `NAME_low` and `NAME_high`; the counts `rows` and `subjects`; `left_out`, the fraction of rows
            outside the strata that have both arms; and `no_estimate`, the reason if `ate` is missing.
        tests: One row for each behavioural `test` and set of `facts` (`all`, or the `right` predictions). Columns:
            `pairs`, and the percentage `unchanged` with its interval.
        rows: The treated and control rows. Columns: `relation`, `shortcut`, `subject`, `pattern`, `object`, `treated`,
            `stratum`, and each predictor's prediction.
        counts: The corpus's counts, in `counts.table`, and its files, in `counts.files`.
    """

    table: pd.DataFrame
    tests: pd.DataFrame
    rows: pd.DataFrame
    counts: Counts

    def plot(self) -> "Figure":
        """Returns a plot of the adjusted and the naive effects."""
        from t5peek.studies.corpus_effects.plots import plot_treatment_effects

        return plot_treatment_effects(self.table)

    def __repr__(self) -> str:
        return repr(self.table[["shortcut", "predictor", "ate", "ate_low", "ate_high", "naive", "no_estimate"]])


@expand_settings(CausalSettings)
def causal(
    model: Model,
    relations: Sequence[Relation] | None = None,
    corpus: Location | Sequence[Location] | Counts | None = None,
    *,
    step_cache: StepCache | None = None,
    settings: CausalSettings,
) -> CausalResult:
    """Estimates the effects of co-occurrence, pattern preference and memorisation on a model's predictions.

    An effect is causal only if the model was trained on the corpus.

    Args:
        model: The result of `t5peek.load`.
        relations: The result of `t5peek.relations`. By default the built-in ones.
        corpus: Files, directories or paths with `*`; or an earlier result's `counts`. By default the built-in corpus.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The effects for the model and two baselines, the behavioural tests and the counts.

    Raises:
        UserError: Only one of `relations` and `corpus` is set, or a second model does not fit in memory.
    """
    check_model(model)
    if (relations is None) != (corpus is None):
        raise UserError("Give both the relations and a corpus, or neither for the built-in example.")
    relations = load_relations() if relations is None else list_relations(relations)
    corpus = corpus or DEMO_CORPUS
    step_cache = step_cache or StepCache()
    check_relations(model.text, relations)
    reserve_baseline_memory(model.memory_planner)
    if not isinstance(corpus, Counts):
        files = list_corpus_files([corpus] if isinstance(corpus, str | os.PathLike) else corpus)
        corpus = count_corpus(files, relations, text_field=settings.text_field, step_cache=step_cache)
    rows = build_shortcut_rows(relations, corpus.table, settings.seed)

    queries = [
        (relation, list(itertools.product((*relation.subjects, ""), relation.patterns + relation.anti_patterns)))
        for relation in relations
    ]
    predictions = predict_objects(model, queries, name="model", step_cache=step_cache)
    rows["model"] = _look_up_predictions(rows, relations, predictions)
    rows["random_weights"] = _predict_with_random_weights(model, rows, relations, settings, step_cache)
    rows["always_right"] = _look_up_true_objects(rows, relations, settings.seed)
    table = pd.DataFrame([_estimate_row(rows, *key) for key in itertools.product(SHORTCUTS, _PREDICTORS)])
    return CausalResult(table=table, tests=_run_behavioral_tests(relations, predictions), rows=rows, counts=corpus)


def _look_up_predictions(rows: pd.DataFrame, relations: Sequence[Relation], predictions: _Predictions) -> pd.Series:
    by_name = {relation.name: objects for relation, objects in zip(relations, predictions, strict=True)}
    keys = rows[["relation", "subject", "pattern"]].to_numpy()
    return pd.Series([by_name[name][subject, pattern] for name, subject, pattern in keys], rows.index, object)


def _predict_with_random_weights(
    model: Model, rows: pd.DataFrame, relations: Sequence[Relation], settings: CausalSettings, step_cache: StepCache
) -> pd.Series:
    """Returns predictions for a sample of each shortcut's subjects: the search is slow on flat distributions."""
    is_sampled = pd.Series(False, rows.index)
    for _, subjects in rows.groupby("shortcut")["subject"]:
        shuffled = sorted(set(subjects), key=lambda subject: hash_content(settings.seed, subject))
        is_sampled[subjects.index] = subjects.isin(shuffled[: settings.baseline_subjects])
    sample = rows[is_sampled]
    queries = []
    for relation in relations:
        relation_rows = sample[sample["relation"] == relation.name]
        queries.append((relation, list(zip(relation_rows["subject"], relation_rows["pattern"], strict=True))))
    random_model = create_random_model(model, settings.seed)
    predictions = predict_objects(random_model, queries, name="random-weights", step_cache=step_cache)
    return _look_up_predictions(sample, relations, predictions)


def _look_up_true_objects(rows: pd.DataFrame, relations: Sequence[Relation], seed: int) -> pd.Series:
    """Returns each row's true object. If a subject has several, `seed` selects one."""
    objects = {
        (relation.name, fact.subject): fact.object
        for relation in relations
        for fact in sorted(relation.facts, key=lambda fact: hash_content(seed, *fact))
    }
    return pd.Series([objects[key] for key in zip(rows["relation"], rows["subject"], strict=True)], dtype=object)


def _estimate_row(rows: pd.DataFrame, shortcut: str, predictor: str) -> dict[str, Any]:
    rows = rows[(rows["shortcut"] == shortcut) & rows[predictor].notna()]
    effect = estimate_effect(rows.assign(outcome=rows[predictor] == rows["object"]))
    return {
        "shortcut": shortcut,
        "predictor": predictor,
        **to_columns({"ate": effect.ate.scale_by(100), "naive": effect.naive.scale_by(100)}),
        "rows": effect.row_count,
        "subjects": effect.subject_count,
        "left_out": effect.excluded_fraction,
        "no_estimate": effect.failure_reason,
    }


def _run_behavioral_tests(relations: Sequence[Relation], predictions: _Predictions) -> pd.DataFrame:
    """Returns how often each change to the query leaves the prediction under a relation's first pattern unchanged."""
    records = []
    for relation, objects in zip(relations, predictions, strict=True):
        first_pattern, *paraphrases = relation.patterns
        facts = set(relation.facts)
        for subject in relation.subjects:
            original = objects[subject, first_pattern]
            is_correct = (subject, original) in facts
            changed_queries = [("drop_subject", ("", first_pattern))]
            changed_queries += [("swap_pattern", (subject, pattern)) for pattern in relation.anti_patterns]
            changed_queries += [("paraphrase", (subject, pattern)) for pattern in paraphrases]
            records += [(test, subject, is_correct, objects[query] == original) for test, query in changed_queries]
    all_pairs = pd.DataFrame(records, columns=["test", "subject", "is_correct", "is_unchanged"])
    rows = []
    for test, subset in itertools.product(_BEHAVIORAL_TESTS, ("all", "right")):
        pairs = all_pairs[(all_pairs["test"] == test) & (all_pairs["is_correct"] | (subset == "all"))]
        rate = compute_cluster_interval(pairs["is_unchanged"].to_numpy(float), pd.factorize(pairs["subject"])[0])
        rows.append(
            {"test": test, "facts": subset, "pairs": len(pairs)} | to_columns({"unchanged": rate.scale_by(100)})
        )
    return pd.DataFrame(rows)
