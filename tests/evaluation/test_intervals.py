import numpy as np
import pytest
from scipy import stats

from t5peek.evaluation import intervals


@pytest.mark.parametrize(("success_count", "count"), [(0, 5), (5, 5), (1, 1), (37, 200)])
def test_wilson_interval_matches_scipy(success_count, count):
    expected = stats.binomtest(success_count, count).proportion_ci(method="wilson")
    assert intervals.compute_wilson_interval(np.arange(count) < success_count) == pytest.approx(
        (success_count / count, *expected)
    )


def test_t_interval_matches_scipy():
    values = np.random.default_rng(0).normal(size=9)
    assert intervals.compute_t_interval(values) == pytest.approx(
        (values.mean(), *stats.ttest_1samp(values, 0).confidence_interval())
    )


@pytest.mark.parametrize(("count", "gains", "losses"), [(30, 0.02, 0.1), (400, 0.1, 0.15)])
def test_paired_intervals_cover_the_true_difference(count, gains, losses):
    draws = np.random.default_rng(0).choice([1.0, -1.0, 0.0], (3000, count), p=[gains, losses, 1 - gains - losses])
    covered = [low <= gains - losses <= high for _, low, high in map(intervals.estimate_rate_difference, draws)]
    assert 0.935 < np.mean(covered) < 0.995


@pytest.mark.parametrize(
    ("estimate", "outcomes", "probabilities"),
    [
        (intervals.estimate_mean_of_rates, [0, 1], [0.99, 0.01]),
        (intervals.estimate_mean_of_rates, [0, 1], [0.6, 0.4]),
        (intervals.estimate_mean_of_differences, [-1, 0, 1], [0.015, 0.985, 0]),
        (intervals.estimate_mean_of_differences, [-1, 0, 1], [0.2, 0.7, 0.1]),
    ],
)
def test_means_over_groups_cover_the_true_mean_of_rare_outcomes(estimate, outcomes, probabilities):
    draws = np.random.default_rng(0).choice(np.array(outcomes, float), (1000, 160), p=probabilities)
    actual = np.array([estimate(np.split(sample, [30, 60, 100])) for sample in draws])
    true_mean = np.dot(outcomes, probabilities)
    assert np.mean((actual[:, 1] <= true_mean) & (true_mean <= actual[:, 2])) > 0.935
    assert np.mean(actual[:, 2] - actual[:, 1]) < 2 * 1.96 * actual[:, 0].std() + 0.03  # and the intervals are narrow


@pytest.mark.parametrize("size", [1, 2, 5])
def test_means_over_many_small_groups_cover_the_true_mean(size):
    first, second = np.random.default_rng(0).random((2, 400, 27, size)) < 0.4
    for estimate, draws, true_mean in [
        (intervals.estimate_mean_of_rates, 1.0 * first, 0.4),
        (intervals.estimate_mean_of_differences, 1.0 * first - second, 0),
    ]:
        assert (
            np.mean([low <= true_mean <= high for _, low, high in (estimate(list(sample)) for sample in draws)]) > 0.93
        )


def test_clusters_widen_an_interval_and_never_narrow_it():
    values = np.arange(100) % 2.0
    copied = intervals.compute_cluster_interval(values.repeat(9), np.arange(100).repeat(9))
    assert copied == pytest.approx(intervals.compute_wilson_interval(values), abs=0.015)
    # Four gains and no losses are not significant: p is 1/8.
    rare = (np.arange(400) < 4).astype(float)
    assert intervals.compute_cluster_interval(rare, np.arange(400), intervals.estimate_rate_difference).low < 0
    assert np.isnan(intervals.compute_cluster_interval(np.array([]), np.array([], int))).all()


def test_empty_sample_gives_nan():
    for estimate in (
        intervals.compute_wilson_interval,
        intervals.compute_t_interval,
        intervals.estimate_rate_difference,
    ):
        assert np.isnan(estimate(np.array([]))).all()


def test_bootstrap_of_mean_is_near_t_interval_in_any_order():
    values = np.random.default_rng(0).normal(3, 2, (400, 1))
    actual = intervals.compute_bootstrap_interval(lambda means: means[0], values)
    assert actual == pytest.approx(intervals.compute_t_interval(values[:, 0]), abs=0.02)
    assert actual == intervals.compute_bootstrap_interval(lambda means: means[0], values[::-1])
