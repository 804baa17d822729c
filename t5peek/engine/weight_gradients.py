"""Reduces each example's gradient of a weight matrix, which is a sum of outer products, without storing them all."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from t5peek.common.constants import Reduction
from t5peek.nn.layout import Layout, is_cpu_mesh
from t5peek.nn.products import einsum_float32


class ReductionSpec(NamedTuple):
    """How a gradient is reduced.

    Attributes:
        reduction: Over a unit's weights.
        includes_scaled: Adds a second measurement, of the gradient times the weights.
        units_are_inputs: True for W_o, and false for W_q.
        max_chunk_elements: As in `DeviceProfile`.
    """

    reduction: Reduction
    includes_scaled: bool
    units_are_inputs: bool
    max_chunk_elements: int


def reduce_weight_gradient(
    unit_side: Float[Array, "groups tokens units features"],
    stream_side: Float[Array, "groups tokens d_model"],
    kernel: Float[Array, "units *features d_model"],
    layout: Layout,
    spec: ReductionSpec,
) -> Float[Array, "groups examples units measurements"]:
    """Reduces dL/dW, which for one example is the sum over its tokens of the outer product of the two sides.

    Args:
        unit_side: The projection's output gradient or, if `spec.units_are_inputs`, its input.
        stream_side: The other of the two.
        kernel: W, with the units first.
        layout: Of both sides.
        spec: The reduction.

    Returns:
        `[groups, examples, units, measurements]`.
    """
    unit_count, feature_count = unit_side.shape[2:]
    d_model = stream_side.shape[2]
    if spec.reduction in ("signed", "absolute_mean"):  # the mean of an outer product is the product of the means
        mean = layout.unpack_masked(unit_side.mean(axis=-1) * stream_side.mean(axis=-1, keepdims=True)).sum(axis=2)
        return (mean if spec.reduction == "signed" else jnp.abs(mean))[..., None]

    scales: list[Array | None] = [None]
    if spec.includes_scaled:  # the barrier stops XLA from taking the absolute value again for each example
        scales.append(jax.lax.optimization_barrier(jnp.abs(kernel.astype(jnp.float32)).reshape(-1, d_model)))
    # Accelerators are limited by the memory traffic of the products, and rounding errors cancel in their mean.
    is_rounded = not is_cpu_mesh(layout.mesh) and (spec.reduction != "max" or kernel.dtype == jnp.bfloat16)
    reduce = functools.partial(_reduce_products, scales, spec.reduction, kernel.dtype if is_rounded else None)
    if is_rounded:  # before they are padded
        unit_side = unit_side.astype(kernel.dtype)
        stream_side = stream_side.astype(kernel.dtype)

    padded_length = layout.token_mask.shape[-1]
    rows = layout.unpack_masked(unit_side.reshape(*unit_side.shape[:2], -1))
    by_example = rows.transpose(1, 0, 3, 2), layout.spread(stream_side).swapaxes(0, 1)
    gradient_elements = unit_count // layout.mesh.shape["model"] * feature_count * d_model
    max_chunk_size = max(spec.max_chunk_elements // max(gradient_elements, 1), 1)
    if max_chunk_size > 1 or layout.mesh.size > 1:
        # A remainder would cost a copy of both sides, and a second set of kernels.
        slot_count = layout.token_mask.shape[1]
        chunk_size = max(size for size in range(1, min(max_chunk_size, slot_count) + 1) if slot_count % size == 0)
        results = jax.lax.map(lambda pair: reduce(padded_length, *pair), by_example, batch_size=chunk_size)
    else:  # one example at a time, which can skip most of its padding
        lengths = sorted({math.ceil(padded_length * quarter / 4) for quarter in (1, 2, 3, 4)})
        branches = [functools.partial(reduce, length) for length in lengths]
        branch_indices = (layout.token_mask[0].sum(axis=-1, keepdims=True) > np.array(lengths)).sum(axis=-1)
        results = jax.lax.map(lambda item: jax.lax.switch(item[0], branches, *item[1]), (branch_indices, by_example))
    by_unit = results.reshape(*results.shape[:2], unit_count, feature_count, len(scales)).swapaxes(0, 1)
    return by_unit.max(axis=3) if spec.reduction == "max" else by_unit.mean(axis=3)


def _reduce_products(
    scales: list[Float[Array, "rows d_model"] | None],
    reduction: Reduction,
    rounded_weight_dtype: jnp.dtype | None,
    length: int,
    rows: Float[Array, "groups rows padded_length"],
    stream: Float[Array, "groups padded_length d_model"],
) -> Float[Array, "groups rows scales"]:
    """Reduces each row of one example's |dL/dW|, times each of `scales`. The example has at most `length` tokens."""
    operands = rows[..., :length], stream[:, :length]
    results: list[Array] = []
    for scale in scales:
        if rounded_weight_dtype is not None:
            product = _multiply_to_bfloat16(*operands, rounded_weight_dtype).astype(jnp.float32)
        else:  # a CPU forms the product again, fused with its reduction, faster than it stores it
            product = einsum_float32("grt,gtd->grd", *(jax.lax.optimization_barrier(operands) if results else operands))
        magnitudes = jnp.abs(product) if scale is None else jnp.abs(product) * scale
        results.append(magnitudes.max(axis=-1) if reduction == "max" else magnitudes.sum(axis=-1) / stream.shape[-1])
    return jnp.stack(results, axis=-1)


def _multiply_to_bfloat16(
    rows: Float[Array, "groups rows length"], stream: Float[Array, "groups length d_model"], weight_dtype: jnp.dtype
) -> Float[Array, "groups rows d_model"]:
    """For float32 weights, the operands are split in two, so that only the result is rounded to bfloat16."""
    if weight_dtype == jnp.float32:
        high_rows, high_stream = (jax.lax.reduce_precision(values, 8, 7) for values in (rows, stream))
        rows = jnp.concatenate([high_rows, rows - high_rows, high_rows], axis=2)
        stream = jnp.concatenate([high_stream, high_stream, stream - high_stream], axis=1)
    return jnp.einsum("grt,gtd->grd", rows.astype(jnp.bfloat16), stream.astype(jnp.bfloat16))
