import numpy as np
import pandas as pd
import pytest

from t5peek.studies.corpus_effects.backdoor import estimate_effect


def make_confounded_rows(seed, count=3000):
    """The stratum raises the probability of both treatment and outcome, and the treatment adds 0.2."""
    generator = np.random.default_rng(seed)
    stratum = generator.integers(3, size=count)
    treated = generator.random(count) < 0.15 + 0.35 * stratum
    outcome = generator.random(count) < 0.05 + 0.3 * stratum + 0.2 * treated
    return pd.DataFrame({"subject": range(count), "stratum": stratum, "treated": treated, "outcome": outcome})


def test_adjustment_recovers_true_effect_where_naive_difference_does_not():
    effect = estimate_effect(make_confounded_rows(0))
    assert effect.ate.low < 0.2 < effect.ate.high < effect.naive.low
    assert effect.ate.high - effect.ate.low < 0.1
    assert effect.naive.value == pytest.approx(0.48, abs=0.04)


def test_effect_is_invariant_to_repeating_and_shuffling_rows():
    rows = make_confounded_rows(1, 200)
    repeated = pd.concat([rows] * 5).sample(frac=1, random_state=0)
    assert estimate_effect(repeated).ate == pytest.approx(estimate_effect(rows).ate)


def test_single_arm_strata_are_excluded_and_low_overlap_gives_no_estimate():
    rows = make_confounded_rows(2, 300)
    single_arm = rows.assign(stratum=9, treated=True, outcome=True)
    effect = estimate_effect(pd.concat([rows, single_arm]))
    assert (effect.ate.value, effect.excluded_fraction) == pytest.approx((estimate_effect(rows).ate.value, 0.5))
    cases = {"only 300 of": pd.concat([rows, *[single_arm] * 10]), "subjects": rows[:12], "no rows": rows[:0]}
    for reason, insufficient_rows in cases.items():
        effect = estimate_effect(insufficient_rows)
        assert np.isnan(effect.ate.value)
        assert reason in effect.failure_reason
