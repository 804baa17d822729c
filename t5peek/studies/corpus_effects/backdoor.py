"""The average treatment effect by back-door adjustment: ATE = sum over z of P(z) (P(Y | T=1, z) - P(Y | T=0, z))."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from t5peek.evaluation.intervals import Estimate, resample_rows
from t5peek.studies.corpus_effects.config import MIN_SUBJECTS_PER_ARM

_MIN_OVERLAP = 0.1  # the fraction of the rows that must be in strata with both arms


class Effect(NamedTuple):
    """The result of `estimate_effect`.

    Attributes:
        ate: The adjusted effect, from -1 to 1.
        naive: The unadjusted difference between the arms.
        row_count: The number of input rows.
        subject_count: The number of subjects in the strata that have both arms.
        excluded_fraction: Of the rows: those without a stratum, or in one that lacks an arm.
        failure_reason: Why `ate` and `naive` are NaN, or "" if they are not.
    """

    ate: Estimate
    naive: Estimate
    row_count: int
    subject_count: int
    excluded_fraction: float
    failure_reason: str


def estimate_effect(rows: pd.DataFrame) -> Effect:
    """Estimates the effect of a binary treatment on a binary outcome.

    Args:
        rows: With the columns `subject`, `treated`, `stratum` (which may be missing) and `outcome`.

    Returns:
        The effect. Its intervals resample the subjects.
    """
    overlap = rows[rows.groupby("stratum")["treated"].transform("nunique") == 2]
    arm_size = min(overlap.loc[overlap["treated"] == arm, "subject"].nunique() for arm in (False, True))
    ate = naive = Estimate()
    reason = ""
    if rows.empty:
        reason = "the corpus gives no rows"
    elif len(overlap) < _MIN_OVERLAP * len(rows):
        reason = f"only {len(overlap):,} of {len(rows):,} rows are in strata that have both arms"
    elif arm_size < MIN_SUBJECTS_PER_ARM:
        shortfall = f"only {arm_size} of the {MIN_SUBJECTS_PER_ARM} subjects it needs"
        reason = f"in the strata that have both arms, one has {shortfall}"
    else:
        ate = _estimate_stratified_difference(overlap)
        naive = _estimate_stratified_difference(rows.dropna(subset="stratum").assign(stratum=""))
    return Effect(ate, naive, len(rows), overlap["subject"].nunique(), 1 - len(overlap) / max(len(rows), 1), reason)


def _estimate_stratified_difference(rows: pd.DataFrame) -> Estimate:
    subject_indices, subjects = pd.factorize(rows["subject"], sort=True)
    stratum_indices, strata = pd.factorize(rows["stratum"], sort=True)
    cells = 4 * stratum_indices + 2 * rows["treated"].to_numpy(int) + rows["outcome"].to_numpy(int)
    by_subject = sparse.csr_array((np.ones(len(rows)), (subject_indices, cells)), (len(subjects), 4 * len(strata)))

    def compute_ate(cell_counts: np.ndarray) -> float:
        counts = cell_counts.reshape(-1, 2, 2)  # [stratum, treated, outcome]
        counts = counts[counts.sum(axis=2).all(axis=1)]  # a resample may lose an arm
        arm_sizes = counts.sum(axis=2)
        rates = counts[..., 1] / arm_sizes
        return (rates[:, 1] - rates[:, 0]) @ arm_sizes.sum(axis=1) / arm_sizes.sum()

    return resample_rows(compute_ate, by_subject)
