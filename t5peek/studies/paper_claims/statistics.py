"""The statistics of the claims. Rates and their differences have closed-form intervals, and the others a bootstrap.

Every public function takes `tables`, the result tables of one study by file name. It returns None if the study was
run without what the statistic needs.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from t5peek.evaluation.intervals import (
    Estimate,
    Statistic,
    compute_bootstrap_interval,
    compute_wilson_interval,
    estimate_rate_difference,
)
from t5peek.nn.sublayers import HEADS
from t5peek.studies.causal_tracing.findings import get_stack_peaks
from t5peek.studies.pruning.pruner import MANY_HEADS
from t5peek.studies.unit_importance.entity_types import compute_kl_divergences

Tables = Mapping[str, pd.DataFrame]

_MATRICES = ["q", "k", "v", "o", "wi", "wi_linear", "wo"]
_TYPE_FAMILIES = {
    **dict.fromkeys(["GPE", "LOC", "FAC"], "place"),
    **dict.fromkeys(["CARDINAL", "QUANTITY", "ORDINAL"], "number"),
    **dict.fromkeys(["DATE", "TIME"], "time"),
}


class Evidence(NamedTuple):
    """A statistic's estimate, and the number of questions that it is computed from."""

    question_count: int
    estimate: Estimate


def estimate_q_dominance(tables: Tables, targets: str, measure: str) -> Evidence | None:
    """Returns the mean `measure` of W_q over the largest of the other matrices, for the loss on `targets`."""
    table = tables["questions.csv"]
    rows = table[(table["targets"] == targets) & (table["measure"] == measure)].filter(_MATRICES)
    return None if rows.empty else _bootstrap(rows, lambda means: means[0] / means[1:].max())


def estimate_type_agreement(tables: Tables) -> Evidence | None:
    """Returns the fraction of the answers with an entity type whose prediction has the same type."""
    if "predictions.jsonl" not in tables:
        return None
    rows = tables["predictions.jsonl"].dropna(subset="target_type")
    return _estimate_rate(rows["target_type"] == rows["prediction_type"])


def estimate_q_fragility(tables: Tables, scale: str) -> Evidence | None:
    """Returns the lowest retained fraction under noise at k, v or ff minus that at q, for the sigmas of `scale`."""
    return _bootstrap_noise(tables, scale, ["q", "k", "v", "ff"], lambda means: means[1:].min() - means[0])


def estimate_ff_resilience(tables: Tables, scale: str) -> Evidence | None:
    """Returns the retained fraction under noise at ff minus the highest at q, k or v, for the sigmas of `scale`."""
    return _bootstrap_noise(tables, scale, ["ff", "q", "k", "v"], _subtract_largest_other)


def estimate_q_dominance_in_training(tables: Tables) -> Evidence | None:
    """Returns the minimum over fine-tuning steps of W_q's mean gradient over the largest of the other matrices."""
    rows = _get_gradients_by_step(tables, _MATRICES)
    if rows.empty:
        return None
    step_count = rows["q"].shape[1]

    def compute_ratio(means: np.ndarray) -> float:
        by_matrix = means.reshape(-1, step_count)
        return (by_matrix[0] / by_matrix[1:].max(axis=0)).min()

    return _bootstrap(rows, compute_ratio)


def estimate_gradient_shift(tables: Tables) -> Evidence | None:
    """Returns the smaller of decoder over encoder W_q gradient at the first step, and the inverse at the last."""
    rows = _get_gradients_by_step(tables, ["encoder_q", "decoder_q"])
    if rows.shape[1] < 4:  # fewer than two steps
        return None

    def compute_ratio(means: np.ndarray) -> float:
        encoder, decoder = means.reshape(2, -1)
        return min(decoder[0] / encoder[0], encoder[-1] / decoder[-1])

    return _bootstrap(rows, compute_ratio)


def estimate_overlap_gap(tables: Tables, higher: str, lower: str) -> Evidence | None:
    """Returns the fraction of changed predictions that keep a word, for the sublayer `higher` minus for `lower`.

    Both must have reached the same drop in exact match.
    """
    if not {higher, lower} <= set(tables["roles.csv"].query("reached")["part"]):
        return None
    changes = tables["predictions.jsonl"].pivot(index="example", columns="part", values="change")[[higher, lower]]
    rows = pd.concat([changes == "overlapping", changes != "same"], axis=1)
    return _bootstrap(rows, lambda means: means[0] / means[2] - means[1] / means[3])


def estimate_encoder_recall(tables: Tables) -> Evidence | None:
    """Returns the fraction that the encoder's best feed-forward output recovers minus that of the decoder's."""
    if "peaks.csv" in tables:
        peaks = tables["peaks.csv"]
    elif "effects.csv" in tables:  # a finished run of format 1 has no peaks
        effects = tables["effects.csv"]
        peaks = effects[effects["method"] == effects["method"].iloc[0]].assign(is_tied=True)
    else:
        return None
    return _bootstrap(get_stack_peaks(peaks), _subtract_largest_other)


def estimate_retained_gap(tables: Tables, higher: str, lower: str) -> Evidence | None:
    """Returns the retained fraction of the pruning method `higher` minus that of `lower`, averaged over rounds."""
    rows = _average_over_rounds(tables, [higher, lower])
    if rows is None:
        return None
    return Evidence(len(rows), estimate_rate_difference((rows[higher] - rows[lower]).to_numpy()))


def estimate_normalization_gap(tables: Tables) -> Evidence | None:
    """Returns the retained gap of `grad_avg` over `grad_avg_ln`, or the reverse with `MANY_HEADS` heads in a layer."""
    if "heads.csv" in tables and tables["heads.csv"]["head"].nunique() >= MANY_HEADS:
        return estimate_retained_gap(tables, "grad_avg_ln", "grad_avg")
    return estimate_retained_gap(tables, "grad_avg", "grad_avg_ln")


def estimate_transfer_gap(tables: Tables) -> Evidence | None:
    """Returns the retained fraction of random pruning minus the highest of any saved map."""
    maps = [name for name in tables["curve.csv"]["method"].unique() if name.startswith("map_")]
    rows = _average_over_rounds(tables, ["random", *maps])
    return None if rows is None or not maps else _bootstrap(rows, _subtract_largest_other)


def estimate_final_retained(tables: Tables, method: str) -> Evidence | None:
    """Returns the fraction of known answers that the pruning `method` retains after its last round."""
    is_correct = _get_known_questions(tables)
    return _estimate_rate(is_correct[method].iloc[:, -1]) if method in is_correct else None


def estimate_type_separation(tables: Tables) -> Evidence | None:
    """Returns the mean KL divergence between entity types of different families over that within a family."""
    if "types.csv" not in tables:
        return None
    types = [name for name in tables["types.csv"].dropna()["type"] if name in _TYPE_FAMILIES]
    families = np.array([_TYPE_FAMILIES[name] for name in types])
    is_between = families[:, None] != families
    is_within = ~is_between & ~np.eye(len(types), dtype=bool)
    if not (is_between.any() and is_within.any()):
        return None
    rows = tables["questions.csv"][tables["questions.csv"]["type"].isin(types)]
    scores = rows[[sublayer.name for sublayer in HEADS.sublayers]]
    scores_by_type = pd.concat([scores.mul(rows["type"] == name, axis=0) for name in types], axis=1)

    def compute_ratio(means: np.ndarray) -> float:
        divergences = compute_kl_divergences(means.reshape(len(types), -1))
        return divergences[is_between].mean() / divergences[is_within].mean()

    return _bootstrap(scores_by_type, compute_ratio)


def _bootstrap(rows: pd.DataFrame, statistic: Statistic) -> Evidence:
    """`rows` has one row for each question, and `statistic` takes the columns' means."""
    return Evidence(len(rows), compute_bootstrap_interval(statistic, rows.to_numpy(float)))


def _estimate_rate(values: pd.Series) -> Evidence:
    return Evidence(len(values), compute_wilson_interval(values.to_numpy(float)))


def _subtract_largest_other(means: np.ndarray) -> float:
    return means[0] - means[1:].max()


def _bootstrap_noise(tables: Tables, scale: str, sites: list[str], statistic: Statistic) -> Evidence | None:
    table = tables["questions.csv"]
    rows = table[(table["scale"] == scale) & (table["sigma"] > 0)]
    by_site = rows.pivot_table(index="example", columns="site", values="correct")
    if not set(sites) <= set(by_site.columns):
        return None
    return _bootstrap(by_site.loc[rows.loc[rows["known"], "example"].unique(), sites], statistic)


def _get_gradients_by_step(tables: Tables, columns: list[str]) -> pd.DataFrame:
    """The result's columns are by name, then by step. Step 0 is omitted, since it precedes fine-tuning."""
    if "questions.csv" not in tables:
        return pd.DataFrame()
    rows = tables["questions.csv"].query("measure == 'gradient' and step > 0")
    return rows.pivot(index="example", columns="step", values=[name for name in columns if name in rows])


def _get_known_questions(tables: Tables) -> pd.DataFrame:
    """Returns whether each known question is correct, by method and round; for `random`, the mean over its seeds."""
    table = tables["predictions.jsonl"]
    is_correct = table.pivot_table(index="example", columns=["method", "round"], values="correct").astype(float)
    return is_correct[is_correct.iloc[:, 0] > 0]


def _average_over_rounds(tables: Tables, methods: list[str]) -> pd.DataFrame | None:
    """Returns a column for each of `methods`, with the mean over the rounds that all of them reached."""
    is_correct = _get_known_questions(tables)
    if not set(methods) <= set(is_correct.columns.get_level_values("method")):
        return None
    rounds = list(range(1, min(is_correct[method].shape[1] for method in methods)))
    return pd.DataFrame({method: is_correct[method][rounds].mean(axis=1) for method in methods})
