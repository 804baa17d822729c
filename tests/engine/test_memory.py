import pytest

import t5peek
from t5peek import UserError
from t5peek.engine import memory
from t5peek.engine.memory import DeviceProfile, MemoryPlanner, plan_memory
from t5peek.evaluation.examples import tokenize_questions
from t5peek.nn.shapes import SHAPES
from tests import tiny

GB = 10**9


@pytest.fixture
def eight_devices(monkeypatch):
    monkeypatch.setattr(memory.jax, "device_count", lambda: 8)


def test_weight_bytes_match_the_published_size():
    assert MemoryPlanner(SHAPES["11b"], "bfloat16", 1, DeviceProfile.for_cpu(GB)).weight_bytes == pytest.approx(
        2 * 11.3e9, rel=0.01
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "size"), [("large", "float32", 1), ("11b", "bfloat16", 2), ("xxl_1.1", "float32", 4)]
)
def test_smallest_model_axis_that_fits_is_chosen(eight_devices, shape, dtype, size):
    assert plan_memory(SHAPES[shape], dtype, None, DeviceProfile.for_accelerator(16 * GB)).model_parallel == size


def test_model_that_cannot_fit_is_rejected_with_remedies():
    with pytest.raises(UserError, match=r"has 32 GB.*float32 with model_parallel=2.*bfloat16 with model_parallel=1"):
        plan_memory(SHAPES["xxl_1.1"], "float32", None, DeviceProfile.for_accelerator(32 * GB))


def test_question_that_cannot_fit_is_rejected(tiny_model):
    model = tiny.with_device_profile(
        tiny_model, memory=tiny_model.memory_planner.estimate_required_bytes(64, gradients=True)
    )
    tokenize_questions(model, t5peek.questions([("Why?", "No")]), needs_answers=True)
    with pytest.raises(UserError, match="What would fit"):
        tokenize_questions(model, t5peek.questions([("why " * 100, "No")]), needs_answers=True)


def test_batch_sizes_grow_with_memory():
    small, large = (
        MemoryPlanner(SHAPES["11b"], "bfloat16", 8, DeviceProfile.for_accelerator(size * GB)) for size in (16, 32)
    )
    assert 0 < 2 * small.choose_batch_tokens(32, gradients=True) < large.choose_batch_tokens(32, gradients=True)
    assert small.choose_batch_tokens(32, gradients=True) < small.choose_batch_tokens(32, gradients=False)
    assert small.choose_decode_rows(512) < small.choose_decode_rows(48) < large.choose_decode_rows(48)


@pytest.mark.parametrize("size", [3, 16, 0, "2", True])
def test_model_axis_that_does_not_divide_is_rejected(eight_devices, size):
    with pytest.raises(UserError, match=r"Use one of \[1, 2, 4, 8\]"):
        plan_memory(SHAPES["large"], "float32", size, DeviceProfile.for_accelerator(16 * GB))


def test_container_limit_bounds_memory(tmp_path, monkeypatch):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text("123456789\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / name for name in ("unlimited", "absent", "limited")])
    assert DeviceProfile.detect().memory == 123456789
