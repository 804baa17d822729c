"""Chooses the units to mask next (sections 4.1 and 4.3 of the paper)."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int


def build_pruning_schedule(step: float, max_fraction: float) -> list[float]:
    """Returns the masked fraction after each round from round 1: multiples of `step`, up to `max_fraction`."""
    round_count = math.ceil(round(max_fraction / step, 9))
    return [min(round_index * step, max_fraction) for round_index in range(1, round_count + 1)]


def draw_random_scores(unit_count: int, seed: int) -> Float[np.ndarray, " units"]:
    """Returns `unit_count` uniform scores for `seed`."""
    return np.random.default_rng(seed).random(unit_count)


def normalize_by_layer(
    scores: Float[np.ndarray, " units"], is_active: Bool[np.ndarray, " units"], units_per_layer: int
) -> Float[np.ndarray, " units"]:
    """Returns `scores` over the l2 norm of the active units in their layer of `units_per_layer`, or 0 if inactive."""
    by_layer = np.where(is_active, scores, 0).reshape(-1, units_per_layer)
    norms = np.linalg.norm(by_layer, axis=1, keepdims=True)
    return (by_layer / np.where(norms > 0, norms, 1)).ravel()


def prune_lowest_ranked(
    keys: Float[np.ndarray, " units"],
    is_active: Bool[np.ndarray, " units"],
    initially_active: Bool[np.ndarray, " units"],
    pools: Sequence[Int[np.ndarray, " members"]],
    fraction: float,
) -> Bool[np.ndarray, " units"]:
    """Masks further units. A masked unit is never restored.

    Args:
        keys: `[units]`. The lowest are masked first, and ties go by index.
        is_active: `[units]`, the units that are not masked yet.
        initially_active: `[units]`, those of round 0.
        pools: The indices of each set of units that is ranked separately.
        fraction: The fraction of each pool's unpruned size that must be masked since round 0.

    Returns:
        `[units]`, the units that remain active.
    """
    remains_active = is_active.copy()
    for pool in pools:
        candidates = pool[is_active[pool]]
        masked_count = initially_active[pool].sum() - len(candidates)
        additional_count = round(fraction * len(pool)) - masked_count
        remains_active[candidates[np.argsort(keys[candidates], kind="stable")[:additional_count]]] = False
    return remains_active
