"""Means and rates with 95% confidence intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse, special

MIN_SAMPLE_SIZE = 20  # no finding draws a conclusion from fewer questions or facts

_Z = float(special.ndtri(0.975))
_RESAMPLE_COUNT = 2000

Samples = Float[np.ndarray, " questions"]
Statistic = Callable[[np.ndarray], float]  # of the column means


class Estimate(NamedTuple):
    """A value and the bounds of its 95% interval. What is undefined is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def scale_by(self, factor: float) -> "Estimate":
        """Returns the value and the bounds times `factor`."""
        return Estimate(*(factor * value for value in self))


def compute_wilson_interval(values: Samples) -> Estimate:
    """Returns the mean of `values`, which are from 0 to 1. For fractional values, such as F1, it is conservative."""
    if not len(values):
        return Estimate()
    proportion = float(np.mean(values, dtype=np.float64))
    weight = _Z**2 / len(values)
    centre = (proportion + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    low, high = max(centre - half_width, 0.0), min(centre + half_width, 1.0)
    return Estimate(proportion, min(proportion, low), max(proportion, high))


def estimate_retained(values: Samples, *, is_baseline: bool) -> Estimate:
    """Returns the rate of `values`. If `is_baseline`, it is 1 by definition and has no interval."""
    estimate = compute_wilson_interval(values)
    return Estimate(estimate.value) if is_baseline else estimate


def compute_t_interval(values: Samples) -> Estimate:
    """Returns the mean of `values` with Student's interval."""
    count = len(values)
    if count < 2:
        return Estimate(*map(float, values))
    mean = float(np.mean(values, dtype=np.float64))
    half_width = float(special.stdtrit(count - 1, 0.975) * np.std(values, ddof=1, dtype=np.float64)) / math.sqrt(count)
    return Estimate(mean, mean - half_width, mean + half_width)


def estimate_mean_of_rates(groups: Sequence[Samples]) -> Estimate:
    """Returns the mean rate of fixed `groups`, which share two added successes and failures (Price and Bonett 2004)."""
    return _compute_adjusted_wald(groups, added_values=(0, 0, 1, 1), added_weight=1)


def estimate_mean_of_differences(groups: Sequence[Samples]) -> Estimate:
    """Returns the mean paired difference of `groups`, which share an added gain and loss (Bonett and Price 2012)."""
    return _compute_adjusted_wald(groups, added_values=(-1, 1), added_weight=1)


def estimate_rate_difference(differences: Samples) -> Estimate:
    """Returns the mean of paired `differences`, with half a pair added to each outcome (Agresti and Min 2005)."""
    groups = [differences] if len(differences) else []
    return _compute_adjusted_wald(groups, added_values=(-1, 0, 0, 1), added_weight=0.5)


def _compute_adjusted_wald(groups: Sequence[Samples], *, added_values: Sequence[int], added_weight: float) -> Estimate:
    """The added values keep a small or unanimous sample from getting an interval of zero width."""
    if not groups:
        return Estimate()
    centres, variances = [], []
    for group in groups:
        values = np.append(group, added_values)
        weights = np.repeat([1, added_weight / len(groups)], [len(group), len(added_values)])
        centres.append(np.average(values, weights=weights))
        # Shared among many groups, the added values no longer correct a small group's understated variance.
        degrees_of_freedom = weights.sum() - (1 - 1 / len(groups))
        variances.append(np.average(np.square(values - centres[-1]), weights=weights) / degrees_of_freedom)
    mean = float(np.mean([np.mean(group, dtype=np.float64) for group in groups]))
    centre = float(np.mean(centres))
    half_width = _Z * math.sqrt(sum(variances)) / len(groups)
    low, high = max(centre - half_width, float(min(added_values))), min(centre + half_width, 1.0)
    return Estimate(mean, min(mean, low), max(mean, high))


def compute_bootstrap_interval(statistic: Statistic, rows: Float[np.ndarray, "questions columns"]) -> Estimate:
    """Returns `statistic` of the column means of `rows`, with a percentile interval that ignores the rows' order."""
    if not len(rows):
        return Estimate()
    rows = np.asarray(rows, np.float64)
    return resample_rows(statistic, rows[np.lexsort(rows.T)])


def compute_cluster_interval(
    values: Samples,
    clusters: np.ndarray,
    estimate_independent: Callable[[np.ndarray], Estimate] = compute_wilson_interval,
) -> Estimate:
    """Estimates a mean over items that come in clusters, such as words in sentences, by resampling the clusters.

    Args:
        values: `[items]`.
        clusters: `[items]`, each item's cluster.
        estimate_independent: The interval for independent items. The result is never narrower, because a bootstrap
            is overconfident about rare events.

    Returns:
        The mean of `values`.
    """
    _, cluster_indices, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    sums_and_sizes = np.column_stack([np.bincount(cluster_indices, values), sizes])
    resampled = compute_bootstrap_interval(lambda means: means[0] / means[1], sums_and_sizes)
    value, low, high = estimate_independent(values)
    return Estimate(value, float(np.minimum(low, resampled.low)), float(np.maximum(high, resampled.high)))


def resample_rows(statistic: Statistic, rows: np.ndarray | sparse.sparray) -> Estimate:
    """Returns `compute_bootstrap_interval(statistic, rows)` for dense or sparse rows that are sorted by content."""
    count, columns = rows.shape[0], rows.T
    generator = np.random.default_rng(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(columns @ np.ones(count) / count))
        draws = np.zeros(_RESAMPLE_COUNT)
        for index in range(_RESAMPLE_COUNT):
            weights = np.bincount(generator.integers(count, size=count), minlength=count)
            draws[index] = statistic(columns @ weights / count)
    if count < 2 or np.isnan(draws).mean() > 0.025:  # too often undefined to bound
        return Estimate(value)
    return Estimate(value, *map(float, np.nanquantile(draws, [0.025, 0.975], method="nearest")))


def to_columns(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Returns `estimates` as a table row: every `NAME`, followed by every `NAME_low` and `NAME_high`."""
    row = {name: estimate.value for name, estimate in estimates.items()}
    for name, estimate in estimates.items():
        row |= {f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row
