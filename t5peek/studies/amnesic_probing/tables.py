"""From stored measurements to table rows with intervals and verdicts. Rates are from 0 to 100.

`step` is always the result of a function in `measurements.py`, and `index` selects one of its erasers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from t5peek.common.step_cache import Arrays
from t5peek.evaluation.intervals import (
    MIN_SAMPLE_SIZE,
    Estimate,
    compute_cluster_interval,
    estimate_rate_difference,
    to_columns,
)
from t5peek.methods.erasure import INLP_TOLERANCE
from t5peek.studies.amnesic_probing.datasets import FIT, TEST, ProbingDataset
from t5peek.studies.amnesic_probing.measurements import Property, get_variant_indices

Row = dict[str, Any]
MIN_ACCURACY = {"masked": 20, "unmasked": 50, "questions": 5}  # of the clean model, for a verdict


def build_main_row(dataset: ProbingDataset, concept: Property, step: Arrays, index: int) -> Row:
    """Returns the measured columns of `AmnesicResult.table` for `concept` of `dataset`."""
    test_items = concept.splits[TEST]
    is_majority = concept.codes[test_items] == np.bincount(concept.codes[concept.splits[FIT]]).argmax()
    probe, probe_erased = step["probes"][[0, 1 + index]].astype(float)
    estimates = _estimate_percentages(
        rates={"probe": probe, "probe_erased": probe_erased},
        differences={"encoded": probe - is_majority, "left": probe_erased - is_majority},
        clusters=dataset.items["cluster"].to_numpy()[test_items],
    )
    is_labelled = concept.codes[dataset.is_evaluated] >= 0
    _, kl, kl_rand = step["divergences"][get_variant_indices(index)][:, is_labelled].mean(axis=1)
    selectivity, tuned_without_label = 100 * step["tuned"][index][:, is_labelled].mean(axis=1)
    row = {
        "labels": len(concept.label_names),
        "fitted": len(concept.splits[FIT]),
        "evaluated": int(is_labelled.sum()),
        "directions": step["directions"][index],
        "majority": 100 * is_majority.mean(),
        **to_columns(estimates | _estimate_effect(dataset, concept, step, index)),
        "kl": kl,
        "kl_rand": kl_rand,
        "selectivity": selectivity,
        "tuned_without_label": tuned_without_label,
        "variance_removed": step["variance"][2 * index],
        "variance_removed_rand": step["variance"][2 * index + 1],
    }
    return row | {"verdict": _decide_verdict(row, dataset.mode)}


def iterate_label_rows(dataset: ProbingDataset, concept: Property, step: Arrays, index: int) -> Iterator[Row]:
    """Yields the measured columns of `AmnesicResult.labels` for each evaluated label of `concept` in `dataset`."""
    codes = concept.codes[dataset.is_evaluated]
    is_correct = step["right"][get_variant_indices(index)].astype(float)
    for code in np.unique(codes[codes >= 0]):
        clean, erased, rand = is_correct[:, codes == code]
        rates = {"accuracy": 100 * clean.mean(), "erased": 100 * erased.mean(), "rand": 100 * rand.mean()}
        effect = to_columns({"effect": estimate_rate_difference(rand - erased).scale_by(100)})
        yield {"label": concept.label_names[code], "evaluated": len(clean)} | rates | effect


def build_layer_row(dataset: ProbingDataset, concept: Property, step: Arrays, index: int) -> Row:
    """Returns the measured columns of `AmnesicResult.layers` for `concept` of `dataset`."""
    return {"directions": step["directions"][index]} | to_columns(_estimate_effect(dataset, concept, step, index))


def mask_inconclusive_effects(table: pd.DataFrame) -> pd.DataFrame:
    """Returns `table` with NaN effects where accuracy is too low, nothing was erased, or Rand breaks the model."""
    is_accurate = table["accuracy"] >= table["mode"].map(MIN_ACCURACY)
    is_conclusive = is_accurate & (table["directions"] > 0) & _is_robust_to_rand(table)
    return table.assign(**{name: table[name].where(is_conclusive) for name in ("effect", "effect_low", "effect_high")})


def _estimate_effect(dataset: ProbingDataset, concept: Property, step: Arrays, index: int) -> dict[str, Estimate]:
    """The effect is the accuracy that erasing costs beyond removing as many random directions."""
    is_labelled = concept.codes[dataset.is_evaluated] >= 0
    clean, erased, rand = step["right"][get_variant_indices(index)][:, is_labelled].astype(float)
    return _estimate_percentages(
        rates={"accuracy": clean, "erased": erased, "rand": rand},
        differences={"effect": rand - erased},
        clusters=dataset.items["cluster"].to_numpy()[dataset.is_evaluated][is_labelled],
    )


def _estimate_percentages(rates: Arrays, differences: Arrays, clusters: np.ndarray) -> dict[str, Estimate]:
    estimates = {name: compute_cluster_interval(values, clusters) for name, values in rates.items()}
    for name, values in differences.items():
        estimates[name] = compute_cluster_interval(values, clusters, estimate_rate_difference)
    return {name: estimate.scale_by(100) for name, estimate in estimates.items()}


def _is_robust_to_rand(rows: Row | pd.DataFrame) -> Any:
    return rows["rand"] >= rows["accuracy"] / 2


def _decide_verdict(row: Row, mode: str) -> str:
    if row["accuracy"] < MIN_ACCURACY[mode]:
        return "no conclusion: accuracy is too low before erasure"
    if row["evaluated"] < MIN_SAMPLE_SIZE:
        return "no conclusion: too few items were evaluated"
    if not row["encoded_low"] > 0:
        return "not found by the probe"
    if not row["directions"]:
        return "no conclusion: nothing was erased"
    if not _is_robust_to_rand(row):
        return "no conclusion: random directions break the model too"
    if row["effect_low"] > 0:
        return "used"
    if row["left_low"] > 100 * INLP_TOLERANCE:
        return "no conclusion: not fully erased"
    return "encoded, with no sign of use"
