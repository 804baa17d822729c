"""Matrix products, with the precision and the operand order that suit each device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from t5peek.nn.compilation import FEW_TOKENS, uses_eigen
from t5peek.nn.layout import Layout, is_cpu_mesh

_PROJECTION_NAME = "projection"
# A policy for `jax.checkpoint`.
SAVED_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.save_only_these_names(_PROJECTION_NAME)
)
_MAX_CONVERTED_ELEMENTS = 2**21  # a larger float32 copy of a kernel would not stay in a processor's cache
_MIN_EMULATED_ROWS = 512  # below this, splitting a float32 kernel costs more than tensor cores gain


def _get_precision(operand: Array) -> jax.lax.Precision:
    """By default, TPUs and GPUs round the inputs of float32 products."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def _choose_projection_precision(kernel: Array, token_count: int, layout: Layout) -> jax.lax.PrecisionLike:
    device = layout.mesh.devices.flat[0]
    if device.platform != "gpu" or float(getattr(device, "compute_capability", 0)) < 8:  # no bfloat16 tensor cores
        return _get_precision(kernel)
    if kernel.dtype == jnp.bfloat16:  # also rounds the float32 cotangent, or the backward pass would be in float32
        return jax.lax.DotAlgorithmPreset.BF16_BF16_F32
    # Six bfloat16 products are as exact as one in float32.
    is_emulated = token_count >= _MIN_EMULATED_ROWS
    return jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6 if is_emulated else jax.lax.Precision.HIGHEST


def einsum_float32(subscripts: str, left: Array, right: Array) -> Array:
    """Returns the einsum `subscripts` of `left` and `right`, multiplied in the dtype of `right`, summed in float32."""
    left = left.astype(right.dtype)
    return jnp.einsum(subscripts, left, right, precision=_get_precision(right), preferred_element_type=jnp.float32)


def multiply_batches(
    left: Float[Array, "*batch rows inner"], right: Array, inner_axis: int
) -> Float[Array, "*batch rows columns"]:
    """Returns `left` times `right`, contracted over `inner_axis` of `right`, -1 or -2. Rounds like `einsum_float32`."""
    if left.shape[-2] > 1:
        return einsum_float32("...ri,...ci->...rc" if inner_axis == -1 else "...ri,...ic->...rc", left, right)
    # In a decoding step `right` is a cache, which a fused reduction reads once and without converting a copy.
    vector = left.astype(right.dtype).astype(jnp.float32)
    products = right.astype(jnp.float32) * (vector if inner_axis == -1 else vector.swapaxes(-1, -2))
    return products.sum(axis=inner_axis)[..., None, :]


def project_tokens(x: Float[Array, "groups tokens *inputs"], kernel: Array, layout: Layout) -> Array:
    """Multiplies each token by a kernel.

    Args:
        x: `[groups, tokens, *inputs]`.
        kernel: `[*outputs, *inputs]`.
        layout: Of `x`.

    Returns:
        `[groups, tokens, *outputs]`, in float32.
    """
    groups, tokens, *input_shape = x.shape
    output_shape = kernel.shape[: kernel.ndim - len(input_shape)]
    # Given a kernel of more than two axes, XLA would transpose it on every call.
    rows = x.reshape(groups, tokens, math.prod(input_shape)).astype(kernel.dtype)
    matrix = kernel.reshape(math.prod(output_shape), math.prod(input_shape))
    if uses_eigen(layout) or (tokens <= FEW_TOKENS and is_cpu_mesh(layout.mesh)):
        product = _multiply_on_cpu(layout.mesh.size > 1, rows, matrix)
    else:
        product = _multiply(rows, matrix, _choose_projection_precision(kernel, tokens, layout))
    return checkpoint_name(product, _PROJECTION_NAME).reshape(groups, tokens, *output_shape)


def map_projections(
    function: Callable[..., Array], projections: list[Float[Array, "groups tokens features"]], layout: Layout
) -> Float[Array, "groups tokens features"]:
    """Applies the element-wise `function` to `projections`, which are results of `project_tokens` with `layout`."""
    if not uses_eigen(layout):
        return function(*projections)
    # These transpositions cancel those of the products before and after. XLA would not vectorise across them.
    return jnp.moveaxis(function(*(jnp.moveaxis(values, 2, 0) for values in projections)), 0, 2)


def _multiply(
    rows: Float[Array, "groups tokens inputs"],
    matrix: Float[Array, "outputs inputs"],
    precision: jax.lax.PrecisionLike = "highest",
) -> Float[Array, "groups tokens outputs"]:
    product = jax.lax.dot(
        jax.lax.collapse(rows, 0, 2),
        matrix,
        dimension_numbers=(((1,), (1,)), ((), ())),
        precision=precision,
        preferred_element_type=jnp.float32,
    )
    return product.reshape(*rows.shape[:2], len(matrix))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply_on_cpu(
    is_sharded: bool, rows: Float[Array, "groups tokens inputs"], matrix: Float[Array, "outputs inputs"]
) -> Float[Array, "groups tokens outputs"]:
    """Avoids the slow cases of XLA's CPU products, which convert a whole bfloat16 kernel to float32 on each call."""
    is_converted = matrix.dtype != jnp.float32 and not is_sharded
    if rows.shape[1] <= (FEW_TOKENS if is_converted else 1):  # a fused reduction reads the kernel once, as it is stored
        products = matrix.astype(jnp.float32)[:, None, None, :] * rows.astype(jnp.float32)
        return jnp.moveaxis(products.sum(axis=-1), 0, 2)

    # XLA repacks the right operand, which is much slower for a kernel. The barriers stop it from swapping them back.
    columns = jax.lax.collapse(jax.lax.optimization_barrier(jnp.moveaxis(rows, 2, 0)), 1)

    def multiply_chunk(chunk: Float[Array, "outputs inputs"]) -> Float[Array, "outputs tokens"]:
        return jnp.matmul(chunk, columns, precision="highest", preferred_element_type=jnp.float32)

    if is_converted and matrix.size > _MAX_CONVERTED_ELEMENTS:
        chunk_count = math.gcd(len(matrix), 2 ** (matrix.size // _MAX_CONVERTED_ELEMENTS).bit_length())
        product = jax.lax.map(multiply_chunk, matrix.reshape(chunk_count, -1, matrix.shape[1]))
    else:
        product = multiply_chunk(matrix)
    return jnp.moveaxis(jax.lax.optimization_barrier(product.reshape(len(matrix), *rows.shape[:2])), 0, 2)


@functools.partial(_multiply_on_cpu.defjvp, symbolic_zeros=True)
def _differentiate_product(
    is_sharded: bool, operands: tuple[Array, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    """The backward pass contracts the kernel's other axis, and is faster with the kernel on the right."""
    rows, matrix = operands
    pairs = [(tangents[0], matrix), (rows, tangents[1])]
    terms = [_multiply(*pair) for pair in pairs if not any(isinstance(factor, SymbolicZero) for factor in pair)]
    return _multiply_on_cpu(is_sharded, rows, matrix), functools.reduce(jnp.add, terms)
