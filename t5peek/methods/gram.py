"""Streaming sums for least squares, and the ridge solution that refits use."""

import functools
from typing import Any

import jax
import numpy as np
import scipy.linalg
from jax.sharding import Mesh
from jaxtyping import Array, Float

from t5peek.common.errors import UserError
from t5peek.engine.sharding import gather_to_host, replicate
from t5peek.nn.layout import get_replicated_sharding
from t5peek.nn.products import einsum_float32


class GramAccumulator:
    """Sums `X^T X` and `X^T Y` over batches of rows.

    Args:
        mesh: Sums in float32 on these devices. None sums NumPy arrays on the host, in their own dtype.
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = mesh
        self._sums: list[Any] = []

    def add_rows(
        self, features: Float[Any, "rows features"], targets: Float[Any, "rows targets"] | None = None
    ) -> None:
        """Adds the rows X in `features` and, in every call or in none, the rows Y in `targets`."""
        right_operands = [features] if targets is None else [features, targets]
        if not self._sums:
            zeros = [np.zeros((features.shape[1], right.shape[1]), features.dtype) for right in right_operands]
            self._sums = zeros if self._mesh is None else replicate(zeros, self._mesh)
        if self._mesh is not None:
            self._sums = _add_products(self._sums, features, right_operands, self._mesh)
            return
        for total, right in zip(self._sums, right_operands, strict=True):
            total += features.T @ right

    def get_sums(self) -> list[np.ndarray]:
        """Returns `X^T X`, `[features, features]`, followed by `X^T Y`, `[features, targets]`, if there are targets."""
        return self._sums if self._mesh is None else gather_to_host(self._sums, self._mesh)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _add_products(sums: list[Array], features: Array, right_operands: list[Array], mesh: Mesh) -> list[Array]:
    pairs = zip(sums, right_operands, strict=True)
    updated = [total + einsum_float32("tf,tg->fg", features, right) for total, right in pairs]
    return jax.lax.with_sharding_constraint(updated, get_replicated_sharding(mesh))


def solve_ridge(
    gram: Float[np.ndarray, "features features"],
    moments: Float[np.ndarray, "features outputs"],
    prior: Float[np.ndarray, "features outputs"],
    ridge: float,
) -> Float[np.ndarray, "features outputs"]:
    """Solves least squares with a penalty on the distance from a prior solution.

    Args:
        gram: `X^T X`, `[features, features]`.
        moments: `X^T Y`, `[features, outputs]`.
        prior: `[features, outputs]`. A feature that is always zero keeps its row.
        ridge: The penalty, as a fraction of the diagonal of `gram`.

    Returns:
        `[features, outputs]`, in float64.
    """
    solution = prior.astype(np.float64)
    is_used = np.diag(gram) > 0
    scale = np.sqrt(np.diag(gram)[is_used].astype(np.float64))[:, None]
    system = gram[np.ix_(is_used, is_used)] / scale / scale.T + ridge * np.eye(len(scale))
    right_side = moments[is_used] / scale + ridge * scale * solution[is_used]
    if not (np.isfinite(system).all() and np.isfinite(right_side).all()):
        raise UserError("Some states are not finite, so nothing can be refitted. Check the weights.")
    if is_used.any():
        solution[is_used] = scipy.linalg.solve(system, right_side, assume_a="sym" if ridge < 1e-3 else "pos") / scale
    return solution
