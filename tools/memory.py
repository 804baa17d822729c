"""Reports the memory per device for scoring and decoding, from the compiler, without allocating any weights.

    python tools/memory.py 11b xxl_1.1 --devices=8 --gigabytes=16 --dtype=bfloat16

The engine's passes are traced on abstract weights, at the sizes that it would choose for such devices. Each call in
the trace is compiled ahead of time for a mesh of virtual CPU devices, and the arrays that are live at each call are
added to its scratch space. It fails if a model does not fit, or if a device would gather an entire weight matrix.
"""

import argparse
import dataclasses
import functools
import math
import re
import sys
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from t5peek.engine.batching import Batcher, TokenizedExample
from t5peek.engine.decoding.state import DecodingState
from t5peek.engine.decoding.step import decode_step
from t5peek.engine.memory import DeviceProfile, MemoryPlanner
from t5peek.engine.sharding import build_abstract_weights, create_mesh, shard_batch
from t5peek.engine.teacher_forcing import run_batch
from t5peek.evaluation.passes import list_measurement_hooks
from t5peek.methods.importance.registry import build_attn, build_grad_avg, build_norm
from t5peek.nn.hooks import HookSchedule
from t5peek.nn.layers import KVCache
from t5peek.nn.layout import Layout, get_batch_sharding
from t5peek.nn.masks import HeadMask
from t5peek.nn.network import T5, CrossAttentionCache
from t5peek.nn.shapes import SHAPES
from t5peek.nn.sublayers import HEADS
from t5peek.tokenization.limits import DEFAULT_MAX_ANSWER_TOKENS
from t5peek.tokenization.tokenizer import T5_SPECIAL_IDS


class MemoryUsage(NamedTuple):
    """Of one device.

    Attributes:
        peak_bytes: Without the weights.
        max_gather_size: The entries in the largest result of an all-gather or all-to-all.
    """

    peak_bytes: int
    max_gather_size: int


def count_device_bytes(array):
    """Returns the size of one device's shard of `array`."""
    shape = array.sharding.shard_shape(array.shape) if getattr(array, "sharding", None) else array.shape
    return math.prod(shape) * array.dtype.itemsize


def simulate_calls(function, network, *arguments):
    """Returns the `MemoryUsage` of `function(network, *arguments)` when it runs one compiled program at a time."""
    traced = jax.make_jaxpr(function)(network, *arguments)
    jaxpr = traced.jaxpr
    initial_values = [*traced.consts, *jax.tree.leaves((network, arguments))]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], initial_values, strict=True))
    weights = set(jaxpr.invars[: len(jax.tree.leaves(network))])

    def list_variables(atoms):
        return [atom for atom in atoms if not isinstance(atom, Literal)]

    last_use = {var: index for index, call in enumerate(jaxpr.eqns) for var in list_variables(call.invars)}
    last_use |= dict.fromkeys(list_variables(jaxpr.outvars), len(jaxpr.eqns))
    # JAX holds all residuals of the forward pass until the backward pass ends.
    forward_end = next((i for i, call in enumerate(jaxpr.eqns) if call.params.get("name") == "_score_targets"), None)

    peak_bytes = 0
    programs = {}
    for index, call in enumerate(jaxpr.eqns):
        inputs = [atom.val if isinstance(atom, Literal) else values[atom] for atom in call.invars]
        signature = str(list(map(_get_array_type, inputs)))
        key = call.primitive, str(call.params.get("name")), id(call.params.get("jaxpr", call)), signature
        if key not in programs:
            programs[key] = _compile_call(call, inputs)
        outputs, usage = programs[key]
        values |= dict(zip(call.outvars, outputs, strict=True))
        live_bytes = sum(count_device_bytes(value) for var, value in values.items() if var not in weights)
        peak_bytes = max(peak_bytes, live_bytes + usage.peak_bytes)
        values = {var: value for var, value in values.items() if last_use.get(var, -1) > index}
        if index == forward_end:
            last_use |= dict.fromkeys(values, len(jaxpr.eqns))
    return MemoryUsage(peak_bytes, max(usage.max_gather_size for _, usage in programs.values()))


def _get_array_type(value):
    return np.shape(value), getattr(value, "dtype", None), getattr(value, "sharding", None)


def _compile_call(call, inputs):
    """Returns the abstract outputs of `call`, and the `MemoryUsage` of its scratch space."""

    def bind_primitive(*values):
        results = call.primitive.bind(*values, **call.params)
        return list(results) if call.primitive.multiple_results else [results]

    compiled = jax.jit(bind_primitive).lower(*inputs).compile()
    outputs = [
        jax.ShapeDtypeStruct(
            var.aval.shape, var.aval.dtype, sharding=sharding if len(sharding.device_set) > 1 else None
        )
        for var, sharding in zip(call.outvars, compiled.output_shardings, strict=True)
    ]
    shapes = re.findall(r"= \(?\w+\[([\d,]+)\][^=]* all-(?:gather|to-all)[\w-]*\(", compiled.as_text())
    max_gather_size = max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)
    return outputs, MemoryUsage(compiled.memory_analysis().temp_size_in_bytes, max_gather_size)


def simulate_scoring(network, mesh, planner, input_length, target_length):
    """Returns the examples in one full batch, and its `MemoryUsage` under attn, grad_avg and norm together."""
    config = network.config
    examples = [TokenizedExample([2] * input_length, [2] * target_length)] * 20_000
    get_token_budget = functools.partial(planner.choose_batch_tokens, gradients=True)
    batcher = Batcher(mesh, T5_SPECIAL_IDS, planner.device.short_length, has_coarse_shapes=True)
    batch = next(batcher.iterate_batches(examples, get_token_budget))
    mask_hooks = HeadMask.ones(config).to_interventions(config)
    measurement_hooks = []
    for build_measurement in (build_attn, build_grad_avg, build_norm):
        for layer_hooks in list_measurement_hooks(config, build_measurement(HEADS, "absolute")):
            measurement_hooks += layer_hooks

    def score_batch(network):
        return run_batch(network, batch, mask_hooks, measurement_hooks, planner.device)

    return int((batch.indices >= 0).sum()), simulate_calls(score_batch, network)


def simulate_decoding(network, mesh, planner, input_length, answer_length):
    """Returns the rows in a full pool, the bytes of their caches per device, and the `MemoryUsage` of one step."""
    config = network.config
    pool_shape = mesh.shape["data"], planner.choose_decode_rows(input_length + answer_length)

    def build_abstract_caches(length):
        shape = (*pool_shape, config.num_heads, length, config.d_kv)
        array = jax.ShapeDtypeStruct(shape, planner.dtype, sharding=get_batch_sharding(mesh, model_axis=2))
        return [KVCache(array, array)] * config.decoder_layers

    zeros = np.zeros(pool_shape, np.int32)
    seeds = np.zeros((*pool_shape, 2), np.uint32)
    layout = Layout(token_mask=np.ones((*pool_shape, 1), bool), start_positions=zeros, seeds=seeds, mesh=mesh)
    tokens, layout, input_mask = shard_batch((zeros, layout, np.ones((*pool_shape, input_length), bool)), mesh)
    cross_cache = CrossAttentionCache(build_abstract_caches(input_length), input_mask)
    state = DecodingState(tokens, layout, cross_cache, build_abstract_caches(answer_length))
    schedule = HookSchedule(config, HeadMask.ones(config).to_interventions(config))
    usage = simulate_calls(lambda network, state: decode_step(network, schedule, state), network, state)
    pool_bytes = sum(map(count_device_bytes, jax.tree.leaves((cross_cache.layers, state.caches))))
    return math.prod(pool_shape), pool_bytes, usage


def check_shape(name, flags):
    """Prints the memory of the model `name` under `flags`. Returns whether it fits and gathers no weight matrix."""
    config, mesh = SHAPES[name], create_mesh(flags.model_parallel or flags.devices)
    # Given all layers at once, the CPU compiler would keep float32 copies of the weights that no accelerator needs.
    device = dataclasses.replace(DeviceProfile.for_accelerator(int(flags.gigabytes * 1e9)), fuses_layers=False)
    planner = MemoryPlanner(config, flags.dtype, mesh.shape["model"], device)
    weights = build_abstract_weights(config, mesh, flags.dtype)
    weight_bytes = sum(map(count_device_bytes, weights.values()))
    arguments = T5(config, weights), mesh, planner, flags.question_tokens
    batch_size, scoring = simulate_scoring(*arguments, flags.target_tokens)
    row_count, pool_bytes, decoding = simulate_decoding(*arguments, DEFAULT_MAX_ANSWER_TOKENS)
    # Pruning scores each batch while the pool holds earlier ones.
    pruning_bytes = weight_bytes + max(pool_bytes + scoring.peak_bytes, decoding.peak_bytes)
    gather_size = max(scoring.max_gather_size, decoding.max_gather_size)
    matrix_size = config.d_model * config.num_heads * config.d_kv
    print(
        f"{name} in {flags.dtype} on a {'x'.join(map(str, mesh.devices.shape))} mesh, GB per device: "
        f"weights {weight_bytes / 1e9:.2f}, "
        f"scoring {batch_size} questions at once {(weight_bytes + scoring.peak_bytes) / 1e9:.2f}, "
        f"decoding {row_count} rows {(weight_bytes + decoding.peak_bytes) / 1e9:.2f}, "
        f"pruning {pruning_bytes / 1e9:.2f}. "
        f"The largest gather has {gather_size:,} entries, and an attention matrix {matrix_size:,}."
    )
    return pruning_bytes <= device.memory and gather_size < matrix_size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--model_parallel", type=int, help="by default all the devices")
    parser.add_argument("--gigabytes", type=float, default=16, help="of each device")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16"])
    parser.add_argument("--question_tokens", type=int, default=24)
    parser.add_argument("--target_tokens", type=int, default=8)
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", flags.devices)

    failed_names = [name for name in flags.shapes if not check_shape(name, flags)]
    if failed_names:
        sys.exit(f"Over --gigabytes={flags.gigabytes:g}, or gathering a weight matrix: {', '.join(failed_names)}.")


if __name__ == "__main__":
    main()
