"""Each operand order of a projection, against NumPy."""

import jax
import numpy as np
import pytest

from t5peek.engine.sharding import create_mesh
from t5peek.nn import compilation, products
from t5peek.nn.layout import Layout

MANY_TOKENS = compilation.FEW_TOKENS + 1


@pytest.mark.parametrize(
    ("token_count", "is_avx2", "dtype"),
    [
        *((count, True, dtype) for count in (1, 3, MANY_TOKENS) for dtype in ("float32", "bfloat16")),
        (MANY_TOKENS, False, "float32"),
    ],
)
def test_projection_and_its_gradients_equal_numpy(token_count, is_avx2, dtype, monkeypatch):
    monkeypatch.setattr(products, "_MAX_CONVERTED_ELEMENTS", 12)
    monkeypatch.setattr(compilation, "_is_avx2_processor", lambda: is_avx2)
    generator = np.random.default_rng(0)
    shapes = (1, token_count, 2, 3), (8, 2, 3), (1, token_count, 8)
    # Small integers, whose sums of products are exact in bfloat16 too.
    x, kernel, cotangent = (generator.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
    layout = Layout(
        token_mask=np.ones((1, token_count, 1), bool),
        start_positions=np.zeros((1, token_count), np.int32),
        seeds=np.zeros((1, token_count, 2), np.uint32),
        mesh=create_mesh(1),
    )
    assert compilation.uses_eigen(layout) == (is_avx2 and token_count > compilation.FEW_TOKENS)

    def project_and_negate(x, kernel):
        projection = products.project_tokens(x, kernel.astype(dtype), layout)
        return products.map_projections(jax.numpy.negative, [projection], layout)

    actual, pull_back = jax.vjp(jax.jit(project_and_negate), x, kernel)
    x_gradient, kernel_gradient = pull_back(cotangent)
    np.testing.assert_array_equal(actual, -np.einsum("gthk,dhk->gtd", x, kernel))
    np.testing.assert_array_equal(x_gradient, -np.einsum("gtd,dhk->gthk", cotangent, kernel))
    np.testing.assert_array_equal(kernel_gradient, -np.einsum("gtd,gthk->dhk", cotangent, x))
