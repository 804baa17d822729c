"""The search for a trace's strongest restorations, on simulated gains with known means."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from t5peek.studies.causal_tracing.findings import describe_facts
from t5peek.studies.causal_tracing.peaks import find_tied_rows, measure_peaks, summarize_gains

MEANS = {0: 0.45, 1: 0.44, 2: 0.25, 3: 0.0}  # by layer
CANDIDATES = [(state_index, layer, 0) for state_index in range(3) for layer in MEANS]


class SimulatedPatcher:
    clean_log_prob = 0.0

    def __init__(self, seed, first_draw):
        self.random = np.random.default_rng([seed, first_draw])
        self.corrupted_log_probs = self.random.normal(-1, 0.2, 32)

    def restore_state(self, state, layer, index):
        return self.random.normal(MEANS[layer], 0.3, 32)


@pytest.mark.parametrize("seed", range(5))
def test_elimination_keeps_the_strongest_and_drops_the_clearly_weaker(seed):
    peaks = measure_peaks(lambda first_draw: SimulatedPatcher(seed, first_draw), CANDIDATES, max_draws=256)
    draw_counts = np.isfinite(peaks["gains"]).sum(axis=1).reshape(3, 4)
    assert (draw_counts[:, :2] == 256).all() and (draw_counts[:, 2:] < 256).all()


def test_interval_covers_the_true_ratio():
    random = np.random.default_rng(0)
    losses = random.gamma(8, 0.5, (2000, 32))
    summaries = [summarize_gains(0.4 * row + random.normal(0, 1, 32), -row, 0.0) for row in losses]
    coverage = np.mean([summary["recovered_low"] <= 0.4 <= summary["recovered_high"] for summary in summaries])
    assert coverage == pytest.approx(0.95, abs=0.015)


def test_ties_follow_scipys_paired_test():
    samples = np.random.default_rng(0).normal(np.linspace(0, 2, 12)[:, None], 1, (12, 15))
    leader = samples.mean(axis=1).argmax()
    expected = {
        row for row in range(12) if row == leader or stats.ttest_rel(samples[leader], samples[row]).pvalue > 0.01
    }
    assert set(find_tied_rows(samples, 0.99)) == expected and 1 < len(expected) < 12


def test_stronger_stack_is_determined_from_exact_restorations():
    random = np.random.default_rng(0)
    cells = pd.MultiIndex.from_product(
        [range(30), ["encoder", "decoder"], range(3)], names=["example", "stack", "layer"]
    )
    rows = cells.to_frame(index=False).assign(
        state="feed_forward", role="end token", is_tied=True, method="first_order"
    )
    is_encoder = rows["stack"] == "encoder"
    noise = random.normal(0, 0.05, len(rows))
    peaks = rows.assign(recovered=0.2 + 0.2 * is_encoder + noise)
    estimates = rows.assign(recovered=1.0 * ~is_encoder + 0.3 * (rows["layer"] == 2) + noise)
    assert "is in the encoder. On average it is in layer 2 " in describe_facts(peaks, estimates, draws_conclusion=True)
    assert "matters most" not in describe_facts(peaks, estimates, draws_conclusion=False)
