"""The projection of packed tokens that the layers use, which can skip padding without a new program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from t5peek.nn.layout import Layout
from t5peek.nn.products import project_tokens


@jax.jit(inline=True)  # a block with a hook function runs without `jax.jit`, where reshaping would copy the kernel
def project_filled_tokens(x: Float[Array, "groups tokens *inputs"], kernel: Array, layout: Layout) -> Array:
    """Returns `project_tokens(x, kernel, layout)`, but with zeros past the first of `product_sizes` that suffices."""
    if not layout.product_sizes:
        return project_tokens(x, kernel, layout)

    def project_prefix(size: int) -> Array:
        product = project_tokens(x[:, :size], kernel, layout)
        return jnp.pad(product, [(0, 0), (0, x.shape[1] - size), *[(0, 0)] * (product.ndim - 2)])

    branches = [functools.partial(project_prefix, size) for size in (*layout.product_sizes, x.shape[1])]
    token_count = layout.token_mask.sum(axis=(1, 2)).max()
    return jax.lax.switch((token_count > np.array(layout.product_sizes)).sum(), branches)
