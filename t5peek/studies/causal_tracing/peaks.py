"""Finds a trace's strongest restorations by successive elimination, on exact restorations under new noise.

One draw of noise changes a restoration's effect by about as much as the effect itself, so a few draws rank layers by
chance. Only the leading candidates get many draws, which keeps the cost near that of the map.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from scipy import special

from t5peek.common.step_cache import Arrays
from t5peek.methods.activation_patching import STATES, Patcher, PatchingEffects

# The states that a finding is about. Stored steps refer to them by index.
PEAK_STATES = (STATES["encoder", "feed_forward"], STATES["decoder", "feed_forward"], STATES["decoder", "cross_heads"])
TIE_CONFIDENCE = 0.99
_ELIMINATION_CONFIDENCE = 0.999  # stricter, because the test is repeated after every round of draws
_TARGET_HALF_WIDTH = 0.05

Cell = tuple[int, ...]  # an index into PEAK_STATES, a layer, and a token or head


def summarize_gains(
    gains: Float[np.ndarray, "cells draws"], corrupted_log_probs: np.ndarray, clean_log_prob: float
) -> dict[str, np.ndarray]:
    """Estimates the fraction of the lost log-probability that each restoration recovers.

    Args:
        gains: In log-probability. NaN after a cell's last draw.
        corrupted_log_probs: Of the answer, for at least as many draws.
        clean_log_prob: Of the answer, without noise.

    Returns:
        Arrays of shape `[cells]`: the answer's mean `probability`; `recovered`, a ratio of two means; its 95% interval
        by the delta method, `recovered_low` and `recovered_high`; and the number of `draws`.
    """
    corrupted = np.where(np.isnan(gains), np.nan, corrupted_log_probs[: gains.shape[-1]].astype(float))
    losses = clean_log_prob - corrupted
    counts = np.isfinite(gains).sum(axis=-1)
    mean_losses = np.nanmean(losses, axis=-1)
    recovered = np.nanmean(gains, axis=-1) / mean_losses
    squared_errors = np.nansum(np.square(gains - recovered[..., None] * losses), axis=-1)
    standard_errors = np.sqrt(squared_errors / np.maximum(counts - 1, 1) / counts) / np.abs(mean_losses)
    half_widths = special.stdtrit(counts - 1, 0.975) * standard_errors
    return {
        "probability": np.nanmean(np.exp(np.minimum(gains + corrupted, 0)), axis=-1),
        "recovered": recovered,
        "recovered_low": recovered - half_widths,
        "recovered_high": recovered + half_widths,
        "draws": counts,
    }


def find_tied_rows(samples: Float[np.ndarray, "rows samples"], confidence: float = TIE_CONFIDENCE) -> np.ndarray:
    """Returns the rows of `samples` that a paired t-test at `confidence` does not rank below the best, best first."""
    order = np.argsort(-samples.mean(axis=1), kind="stable")
    count = samples.shape[1]
    if count < 2:
        return order
    gaps = samples[order[0]] - samples[order]
    margins = special.stdtrit(count - 1, (1 + confidence) / 2) * gaps.std(axis=1, ddof=1) / np.sqrt(count)
    return order[gaps.mean(axis=1) <= margins]


def select_candidates(maps: Sequence[PatchingEffects], count: int) -> list[Cell]:
    """Returns the `count` strongest cells of each of `PEAK_STATES` in each of `maps`, sorted and without duplicates."""
    candidates = set()
    for effects in maps:
        for state_index, state in enumerate(PEAK_STATES):
            means = effects[state].mean(axis=1)
            for flat_index in np.argsort(-means, axis=None, kind="stable")[:count].tolist():
                candidates.add((state_index, *divmod(flat_index, means.shape[1])))
    return sorted(candidates)


def measure_peaks(create_patcher: Callable[[int], Patcher], candidates: Sequence[Cell], max_draws: int) -> Arrays:
    """Draws noise until each state has one precisely measured leader.

    Args:
        create_patcher: Returns the patcher of one round, from the index of its first draw.
        candidates: The restorations to compare.
        max_draws: No round starts after this many draws.

    Returns:
        `cells`, `[cells, 3]`; `gains`, `[cells, draws]`, with NaN after a cell's elimination; and the answer's
        `corrupted` log-probabilities, `[draws]`.
    """
    cells = np.array(candidates)
    is_active = np.ones(len(cells), bool)
    gains = np.zeros((len(cells), 0))
    corrupted = np.zeros(0)
    while len(corrupted) < max_draws:
        patcher = create_patcher(len(corrupted))
        new_gains = np.full((len(cells), len(patcher.corrupted_log_probs)), np.nan)
        for row in np.flatnonzero(is_active).tolist():
            state_index, layer, index = candidates[row]
            new_gains[row] = patcher.restore_state(PEAK_STATES[state_index], layer, index)
        gains = np.hstack([gains, new_gains])
        corrupted = np.append(corrupted, patcher.corrupted_log_probs)

        for state_index in range(len(PEAK_STATES)):
            rows = np.flatnonzero(is_active & (cells[:, 0] == state_index))
            is_active[rows] = np.isin(rows, rows[find_tied_rows(gains[rows], _ELIMINATION_CONFIDENCE)])
        summary = summarize_gains(gains[is_active], corrupted, patcher.clean_log_prob)
        is_precise = (summary["recovered_high"] - summary["recovered"] <= _TARGET_HALF_WIDTH).all()
        if is_precise and is_active.sum() == len(PEAK_STATES):
            break
    return {"cells": cells, "gains": gains, "corrupted": corrupted}
