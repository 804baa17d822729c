import numpy as np
import pytest

from t5peek.methods.contrast_pairs import ContrastPair, align_tokens, compute_metric, normalize_metric


@pytest.mark.parametrize(
    ("source", "destination", "positions", "inserted"),
    [
        ([5, 6, 9, 1], [5, 7, 9, 1], [0, 1, 2, 3], []),
        ([5, 6, 7, 9, 1], [5, 8, 9, 1], [0, 2, 3, 4], []),
        ([5, 8, 9, 1], [5, 6, 7, 9, 1], [0, 1, 1, 2, 3], []),
        ([5, 9, 1], [5, 6, 9, 1], [0, 1, 1, 2], [1]),
        ([5, 5], [5, 5, 5], [0, 1, 1], [2]),
    ],
)
def test_alignment_examples(source, destination, positions, inserted):
    alignment = align_tokens(source, destination)
    assert alignment.positions.tolist() == positions
    assert np.flatnonzero(~alignment.has_counterpart).tolist() == inserted


def test_alignment_is_monotonic_and_matches_shared_tokens():
    rng = np.random.default_rng(0)
    for _ in range(300):
        source, destination = (rng.integers(2, size=rng.integers(1, 7)).tolist() for _ in range(2))
        positions, _, differing = align_tokens(source, destination)
        assert (np.diff(positions) >= 0).all()
        assert set(positions) <= set(range(len(source)))
        for index in set(range(len(destination))) - set(differing):
            assert source[positions[index]] == destination[index]
        if len(source) == len(destination):
            assert positions.tolist() == list(range(len(source)))


def test_metric_subtracts_contrast():
    assert len(ContrastPair([5, 1], [6, 1], [7, 1]).list_examples([5, 1])) == 1
    assert compute_metric([-1.0]) == -1
    assert compute_metric([-1.0, -4.0]) == 3
    assert normalize_metric(np.array([-5, 3, -1]), clean=3, corrupted=-5).tolist() == [0, 1, 0.5]
