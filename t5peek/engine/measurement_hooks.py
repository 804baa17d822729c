"""Hooks that reduce activations or gradients on the device, usually to one number for each example and unit.

A gradient hook leaves the activation unchanged and carries a placeholder of zeros. The backward pass returns the
measurement as the placeholder's gradient, so no gradient of the size of a weight matrix outlives its layer.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from t5peek.common.constants import Reduction
from t5peek.engine.weight_gradients import ReductionSpec, reduce_weight_gradient
from t5peek.nn.hooks import Hook, HookContext
from t5peek.nn.layout import Layout


class UnitNorm(Hook):
    """Measures the sum over an example's tokens of the norm of each unit's output."""

    def read(self, value: Array, context: HookContext) -> Float[Array, "groups examples units"]:
        norms = jnp.linalg.norm(_split_by_unit(jax.lax.stop_gradient(value)), axis=-1)
        return context.units.scatter(context.layout.unpack_masked(norms).sum(axis=2))


class SquareSum(Hook):
    """Measures the sum of squares over an example's tokens and features."""

    def read(self, value: Array, context: HookContext) -> Float[Array, "groups examples"]:
        return context.layout.unpack_masked(jnp.square(_split_by_unit(value)).sum(axis=(2, 3))).sum(axis=2)


class GradientHook(Hook):
    """The base class of hooks that measure gradients. `run_batch` sets both fields.

    Attributes:
        gradient_placeholder: Zeros, `[groups, examples, *get_placeholder_shape()]`.
        max_chunk_elements: As in `DeviceProfile`.
    """

    gradient_placeholder: Float[Array, "groups examples *measurement"] | None = None
    max_chunk_elements: int = dataclasses.field(default=0, metadata={"static": True})

    def get_placeholder_shape(self, unit_count: int) -> tuple[int, ...]:
        """Returns the shape of one example's measurement, in a sublayer of `unit_count` units."""
        return (unit_count,)

    def add_direction(self, value: Array, direction: Array, context: HookContext) -> Array:
        """Returns `value`, such that the measurement is the derivative of the loss along each unit's `direction`."""
        assert self.gradient_placeholder is not None
        by_token = context.layout.broadcast_to_tokens(context.units.select(self.gradient_placeholder, axis=2))
        return value + jnp.expand_dims(by_token, range(3, value.ndim)) * direction


class MaskGradient(GradientHook):
    """Measures dL/dxi at a `head` or `hidden` site, also for units that are masked."""

    def edit(self, value: Array, context: HookContext) -> Array:
        return self.add_direction(value, context.unedited, context)


class WeightGradient(GradientHook):
    """Measures dL/dW of the projection that ends at a site, reduced over each unit's weights by `reduction`."""

    reduction: Reduction = dataclasses.field(default="absolute", metadata={"static": True})

    def edit(self, value: Array, context: HookContext) -> Array:
        assert self.gradient_placeholder is not None
        placeholder = self.gradient_placeholder[..., None]
        return _attach_weight_gradient(value, placeholder, context, self.reduction, self.max_chunk_elements)


class GradientMap(GradientHook):
    """Measures the means of |dL/dW| and of |W dL/dW| over each unit's weights. `sums_units` adds up the units."""

    sums_units: bool = dataclasses.field(default=False, metadata={"static": True})

    def get_placeholder_shape(self, unit_count: int) -> tuple[int, ...]:
        return (1 if self.sums_units else unit_count, 2)

    def edit(self, value: Array, context: HookContext) -> Array:
        assert self.gradient_placeholder is not None
        return _attach_weight_gradient(value, self.gradient_placeholder, context, "absolute", self.max_chunk_elements)


def _split_by_unit(
    value: Float[Array, "groups tokens units *features"],
) -> Float[Array, "groups tokens units features"]:
    return value.reshape(*value.shape[:3], -1)


def _attach_weight_gradient(
    value: Array, placeholder: Array, context: HookContext, reduction: Reduction, max_chunk_elements: int
) -> Array:
    assert context.projection is not None
    inputs, kernel, units = context.projection
    spec = ReductionSpec(
        reduction,
        includes_scaled=placeholder.shape[3] == 2,
        units_are_inputs=context.name == "output",
        max_chunk_elements=max_chunk_elements,
    )
    if placeholder.shape[2] == 1:
        stored_count = (inputs if spec.units_are_inputs else value).shape[2]
        placeholder = jnp.broadcast_to(placeholder, (*placeholder.shape[:2], stored_count, placeholder.shape[3]))
    else:
        placeholder = units.select(placeholder, axis=2)
    return _identity(spec, value, placeholder, inputs, kernel, context.layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _identity(
    spec: ReductionSpec, value: Array, placeholder: Array, inputs: Array, kernel: Array, layout: Layout
) -> Array:
    return value


def _identity_forward(_spec: ReductionSpec, value: Array, _placeholder: Array, *residuals: object) -> tuple:
    return value, residuals


def _identity_backward(spec: ReductionSpec, residuals: tuple[Array, Array, Layout], gradient: Array) -> tuple:
    inputs, kernel, layout = residuals
    if spec.units_are_inputs:
        measurement = reduce_weight_gradient(
            _split_by_unit(inputs), gradient, jnp.moveaxis(kernel, 0, -1), layout, spec
        )
    else:
        measurement = reduce_weight_gradient(_split_by_unit(gradient), inputs, kernel, layout, spec)
    return gradient, measurement, None, None, None


_identity.defvjp(_identity_forward, _identity_backward)
