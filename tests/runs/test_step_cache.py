import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.runs.run_directory import RunDirectory
from t5peek.runs.step_cache import DiskStepCache

ARRAYS = {"scores": np.float32([[0.1, np.pi]]), "correct": np.array([True, False]), "empty": np.zeros((0, 3), np.int32)}


def assert_expected_arrays(actual):
    assert actual.keys() == ARRAYS.keys()
    for name, array in actual.items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)


def test_finished_step_is_not_computed_again(tmp_path):
    first, second = (DiskStepCache(RunDirectory(str(tmp_path))) for _ in range(2))
    assert not second.contains("a")
    assert_expected_arrays(first.get_or_compute("a", lambda: ARRAYS, phase="scoring"))
    assert second.contains("a")
    assert_expected_arrays(second.get_or_compute("a", pytest.fail, phase="scoring"))
    assert (first.reused_count, second.reused_count) == (0, 1)
    assert first.seconds == second.seconds


@settings(derandomize=True, max_examples=150, deadline=None)
@given(relative_offset=st.floats(0, 1, exclude_max=True), flipped_bits=st.integers(0, 255))
def test_damaged_step_never_gives_other_numbers(tmp_path_factory, relative_offset, flipped_bits):
    directory = tmp_path_factory.mktemp("run")
    step_cache = DiskStepCache(RunDirectory(str(directory)))
    step_cache.get_or_compute("a", lambda: ARRAYS, phase="scoring")
    content = bytearray((directory / "steps/a.npz").read_bytes())
    offset = int(relative_offset * len(content))
    content[offset] ^= flipped_bits
    (directory / "steps/a.npz").write_bytes(content if flipped_bits else content[:offset])
    assert_expected_arrays(step_cache.get_or_compute("a", lambda: ARRAYS, phase="scoring"))
