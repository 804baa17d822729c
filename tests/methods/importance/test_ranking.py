import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.methods.importance.ranking import build_pruning_schedule, normalize_by_layer, prune_lowest_ranked

POOLS = {"local": [slice(0, 16), slice(16, 40), slice(40, 64)], "global": [slice(0, 64)]}


@pytest.mark.parametrize(
    ("step", "max_fraction", "expected"),
    [(0.1, 0.3, [0.1, 0.2, 0.3]), (0.2, 0.5, [0.2, 0.4, 0.5]), (0.7, 0.1, [0.1]), (0.01, 0.07, np.arange(1, 8) / 100)],
)
def test_schedule_ends_at_max_fraction(step, max_fraction, expected):
    assert build_pruning_schedule(step, max_fraction) == pytest.approx(expected)


@settings(derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    step=st.sampled_from([0.03, 0.1, 0.25, 1 / 3]),
    order=st.sampled_from(["most", "least"]),
    sorting=st.sampled_from(["local", "global"]),
)
def test_each_round_masks_the_scheduled_count_of_lowest_ranked_active_heads(seed, step, order, sorting):
    pools = [np.arange(64)[pool] for pool in POOLS[sorting]]
    rng, is_active = np.random.default_rng(seed), np.ones(64, bool)
    for round_index, fraction in enumerate(build_pruning_schedule(step, 1.0), start=1):
        scores = rng.integers(-3, 4, 64).astype(float)  # with many ties
        remains_active = prune_lowest_ranked(
            -scores if order == "most" else scores, is_active, np.ones(64, bool), pools, fraction
        )
        assert not (remains_active & ~is_active).any()
        for pool in POOLS[sorting]:
            heads = range(64)[pool]
            assert (~remains_active[pool]).sum() == min(round(round_index * step * len(heads)), len(heads))
            ranks = {head: (-scores[head] if order == "most" else scores[head], head) for head in heads}
            pruned, retained = (
                [ranks[head] for head in heads if selection[head]]
                for selection in (is_active & ~remains_active, remains_active)
            )
            assert not pruned or not retained or max(pruned) < min(retained)
        is_active = remains_active
    assert not is_active.any()


def test_layer_normalisation_counts_only_active_heads():
    scores, is_active = np.full(64, 100.0), np.zeros(64, bool)
    scores[8:10], is_active[8:10] = (3, 4), True
    expected = np.zeros(64)
    expected[8:10] = 0.6, 0.8
    np.testing.assert_allclose(normalize_by_layer(scores, is_active, 8), expected)
