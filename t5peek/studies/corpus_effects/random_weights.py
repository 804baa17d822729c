"""A model with random weights, as a baseline."""

import dataclasses
import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from t5peek.engine.memory import MemoryPlanner
from t5peek.engine.model import Model
from t5peek.engine.sharding import block_on_cpu_mesh


def reserve_baseline_memory(planner: MemoryPlanner) -> MemoryPlanner:
    """Returns `planner` with memory for a second copy of the weights. Raises `UserError` if that does not fit."""
    planner = dataclasses.replace(planner, weight_copies=2)
    planner.check_fits_in_memory(gradients=False)
    return planner


def create_random_model(model: Model, seed: int) -> Model:
    """Returns `model` with weights drawn from `seed` as T5 initialises them: with a variance of 1 / fan-in."""
    planner = reserve_baseline_memory(model.memory_planner)
    config = model.config
    fan_ins = {
        "embedding": 1,
        "q": config.d_model * config.d_kv,
        "o": config.num_heads * config.d_kv,
        "wo": config.d_ff,
    }
    weights = {}
    for name, weight in model.weights.items():
        kind = name.rpartition("/")[2]
        key = np.array([seed, zlib.crc32(name.encode())], np.uint32)
        moments = (1, 0) if kind.endswith("norm") else (0, 1 / math.sqrt(fan_ins.get(kind, config.d_model)))
        values = _draw_normal(key, np.array(moments, np.float32), weight.shape, weight.dtype, weight.sharding)
        weights[name] = block_on_cpu_mesh(values, model.mesh)
    return dataclasses.replace(model.replace_params(weights), memory_planner=planner)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _draw_normal(
    key: Array, moments: Array, shape: tuple[int, ...], dtype: jnp.dtype, sharding: jax.sharding.Sharding
) -> Array:
    mean, deviation = moments
    draws = jax.random.normal(jax.random.wrap_key_data(key, impl="threefry2x32"), shape)
    return jax.lax.with_sharding_constraint((mean + deviation * draws).astype(dtype), sharding)
