import numpy as np
import pytest

from t5peek import UserError
from t5peek.engine.sharding import create_mesh
from t5peek.methods.gram import GramAccumulator, solve_ridge


@pytest.mark.parametrize("has_targets", [False, True])
@pytest.mark.parametrize(("is_on_device", "dtype"), [(False, np.float64), (False, np.float32), (True, np.float32)])
def test_sums_over_batches_match_numpy(is_on_device, dtype, has_targets):
    rows = np.random.default_rng(0).normal(size=(25, 8)).astype(dtype)
    accumulator = GramAccumulator(create_mesh(1) if is_on_device else None)
    for start, stop in [(0, 10), (10, 20), (20, 25)]:
        accumulator.add_rows(rows[start:stop, :5], rows[start:stop, 5:] if has_targets else None)
        sums = accumulator.get_sums()  # reading must not end the accumulation
        expected = (rows[:stop, :5].astype(float).T @ rows[:stop])[:, : 8 if has_targets else 5]
        assert all(isinstance(total, np.ndarray) and total.dtype == dtype for total in sums)
        np.testing.assert_allclose(np.hstack(sums), expected, atol=100 * np.finfo(dtype).eps, rtol=0)


def test_always_zero_feature_keeps_its_prior():
    solution = solve_ridge(np.diag([4.0, 0.0]), np.array([[8.0], [0.0]]), np.array([[0.0], [7.0]]), ridge=1)
    np.testing.assert_allclose(solution, [[1], [7]])


def test_non_finite_moments_are_rejected():
    with pytest.raises(UserError, match="not finite"):
        solve_ridge(np.eye(2), np.full((2, 1), np.nan), np.zeros((2, 1)), ridge=1)
