"""The accelerators' configuration, in which a batch's pass and the decoding loop are one program each."""

import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import pxla

import t5peek
from t5peek.engine import teacher_forcing, weight_gradients
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.decoding import scheduler
from t5peek.engine.memory import DeviceProfile
from t5peek.evaluation.passes import list_measurement_hooks
from t5peek.methods.importance.registry import build_attn, build_grad_avg
from t5peek.nn import compilation, products
from t5peek.nn.sublayers import HEADS
from tests import tiny

EXAMPLES = tiny.make_examples(21)
INPUTS = [TokenizedExample(example.inputs) for example in EXAMPLES]
ACCELERATOR = vars(DeviceProfile.for_accelerator(2**34))


def run_with_gradients(model, **options):
    measurements = []
    builders = (build_grad_avg, build_attn)
    layers = [layer for build in builders for layer in list_measurement_hooks(model.config, build(HEADS, "absolute"))]
    outputs = model.run(
        EXAMPLES,
        max_answer_tokens=6,
        measurement_hooks=[hook for layer in layers for hook in layer],
        on_batch=lambda indices, values: measurements.append(np.array(values)[:, np.argsort(indices)]),
        **options,
    )
    return outputs, np.concatenate(measurements, axis=1)


@pytest.mark.parametrize("is_compact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_both_configurations_give_equal_results(tiny_model, is_compact):
    model = t5peek.compact(tiny_model, tiny.make_head_mask(3)) if is_compact else tiny_model
    options = {"mask": tiny.make_head_mask(), "interventions": t5peek.Noise.at(t5peek.Site("cross", 1, "q"), sigma=0.5)}
    expected, expected_measurements = run_with_gradients(model, **options)
    actual, measurements = run_with_gradients(tiny.with_device_profile(model, **ACCELERATOR), **options)
    np.testing.assert_array_equal(actual.answers, expected.answers)
    np.testing.assert_allclose(actual.log_probs, expected.log_probs, rtol=1e-5)
    np.testing.assert_allclose(measurements, expected_measurements, rtol=1e-3, atol=1e-6)


def test_stopping_criterion_gives_equal_answers(tiny_model, monkeypatch):
    monkeypatch.setattr(scheduler, "_STEPS_BETWEEN_CHECKS", 3)

    def should_stop(index, token_ids):
        return len(token_ids) > index % 4

    fused = tiny.with_device_profile(tiny_model, **ACCELERATOR)
    actual, expected = (
        m.run(INPUTS, max_answer_tokens=6, should_stop=should_stop).answers for m in (fused, tiny_model)
    )
    np.testing.assert_array_equal(actual, expected)
    assert set((actual > 0).sum(axis=1)) == {1, 2, 3, 4}


def test_similar_calls_share_batch_shapes(tiny_model):
    model = tiny.with_device_profile(tiny_model, **ACCELERATOR)
    generator = np.random.default_rng(0)
    shapes = set()
    for _ in range(20):
        lengths = 2 + generator.poisson([12, 3], (generator.integers(5, 20), 2))
        examples = [TokenizedExample([2] * inputs, [2] * target) for inputs, target in lengths]
        shapes |= {tuple(map(np.shape, jax.tree.leaves(batch))) for batch in model.iterate_batches(examples)}
    assert len(shapes) <= 2


def count_device_operations(model, max_answer_tokens, monkeypatch):
    """Counts a cold run's compilations, program executions and blocking reads of decoded tokens."""
    counts = collections.Counter()

    def count_calls(name, function):
        return lambda *arguments: counts.update([name]) or function(*arguments)

    def count_compilation(event, _seconds, **_):
        counts["compilations"] += event.endswith("backend_compile_duration")

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    with monkeypatch.context() as patch:
        patch.setattr("jax._src.pjit._get_fastpath_data", lambda *_, **__: None)  # or C++ would hide later calls
        patch.setattr(pxla.ExecuteReplicated, "__call__", count_calls("dispatches", pxla.ExecuteReplicated.__call__))
        synchronizing = count_calls("synchronizations", scheduler.DecodingScheduler._decode)
        patch.setattr(scheduler.DecodingScheduler, "_decode", synchronizing)
        answers = model.run(INPUTS, max_answer_tokens=max_answer_tokens).answers
    jax.monitoring.unregister_event_duration_listener(count_compilation)
    jax.clear_caches()
    assert answers[:, -1].any(), "an answer must reach the limit"
    return counts


@pytest.mark.slow
def test_host_work_does_not_grow_with_layers_or_tokens(tiny_model, monkeypatch):
    config = dataclasses.replace(tiny.CONFIG, encoder_layers=4, decoder_layers=6)
    deep_model = tiny.with_weights(tiny_model, tiny.make_weights(config), config)
    small = count_device_operations(tiny.with_device_profile(tiny_model, **ACCELERATOR), 3, monkeypatch)
    large = count_device_operations(tiny.with_device_profile(deep_model, **ACCELERATOR), 12, monkeypatch)
    assert large == small
    assert small["synchronizations"] == 1
    assert small["dispatches"] <= 6
    assert count_device_operations(deep_model, 12, monkeypatch)["dispatches"] > 6 * 12


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_programs_lower_for_gpus_and_tpus(tiny_directory, tiny_model, dtype, monkeypatch):
    expected, expected_measurements = run_with_gradients(tiny_model)
    modules = []

    def export_and_run(program, static_count, *arguments):
        dynamic, static = arguments[:-static_count], arguments[-static_count:]
        leaves, structure = jax.tree.flatten(dynamic)

        def call_with_leaves(*values):
            return jax.tree.leaves(program(*jax.tree.unflatten(structure, values), *static))

        modules.append(jax.export.export(jax.jit(call_with_leaves), platforms=["cuda", "tpu"])(*leaves).mlir_module())
        return program(*arguments)

    for module in ("nn.compilation", "nn.products", "nn.network", "engine.teacher_forcing", "engine.weight_gradients"):
        monkeypatch.setattr(f"t5peek.{module}.is_cpu_mesh", lambda _: False)
    batch_program = functools.partial(export_and_run, teacher_forcing._run_batch_program, 1)
    monkeypatch.setattr(teacher_forcing, "_run_batch_program", batch_program)
    monkeypatch.setattr(
        scheduler, "run_decoding_loop", functools.partial(export_and_run, scheduler.run_decoding_loop, 2)
    )
    jax.clear_caches()
    model = tiny.with_device_profile(t5peek.load(tiny_directory, dtype=dtype), **ACCELERATOR)
    actual, measurements = run_with_gradients(model)
    jax.clear_caches()
    assert len(modules) == 2
    assert "stablehlo.while" in modules[1]
    tolerance = 1e-3 if dtype == "float32" else 0.2
    np.testing.assert_allclose(actual.log_probs, expected.log_probs, rtol=tolerance)
    scores, expected_scores = (np.abs(values).mean(axis=1) for values in (measurements, expected_measurements))
    np.testing.assert_allclose(scores, expected_scores, rtol=tolerance)


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ("9.0", "float32", jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6),
        ("10.0", "bfloat16", jax.lax.DotAlgorithmPreset.BF16_BF16_F32),
        ("7.5", "float32", jax.lax.Precision.HIGHEST),
        ("gfx942", "float32", jax.lax.Precision.HIGHEST),
    ],
)
def test_only_gpus_with_bfloat16_tensor_cores_get_presets(capability, dtype, expected):
    mesh = types.SimpleNamespace(devices=np.array([types.SimpleNamespace(compute_capability=capability)]))
    assert products._choose_projection_precision(np.zeros(1, dtype), 512, types.SimpleNamespace(mesh=mesh)) == expected


def test_compiler_accepts_the_gpu_options(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert compilation.jit_program(jnp.square)(np.float32(3)) == 9


def test_products_in_bfloat16_keep_their_mean_magnitude():
    generator = np.random.default_rng(0)
    rows, stream = generator.normal(size=(1, 64, 8)), generator.normal(size=(1, 8, 512))
    actual = weight_gradients._multiply_to_bfloat16(jnp.asarray(rows), jnp.asarray(stream), jnp.dtype("float32"))
    assert np.abs(np.asarray(actual, float)).mean() == pytest.approx(np.abs(rows @ stream).mean(), rel=5e-5)
