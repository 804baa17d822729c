"""The units that a compact model retains. A unit always has its index in the unpruned model."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from t5peek.nn.config import T5Config
from t5peek.nn.sublayers import SublayerId

RetainedUnits = Mapping[str, Int[np.ndarray, " units"]]  # by weight prefix, for the sublayers that have lost units
NO_PRUNED_UNITS: RetainedUnits = {}


def get_unit_indices(
    config: T5Config, retained_units: RetainedUnits, sublayer_id: SublayerId
) -> Int[np.ndarray, " units"]:
    """Returns the indices of the units that `sublayer_id` has in a model with `config` and `retained_units`."""
    all_indices = np.arange(sublayer_id.sublayer.unit_kind.get_unit_count(config))
    return retained_units.get(sublayer_id.weight_prefix, all_indices)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnitIndexMap:
    """Translates between the units that a sublayer stores and those of the unpruned model.

    Attributes:
        indices: `[stored]`, the unpruned index of each stored unit, or `total` for padding. None is the identity.
        total: The number of units in the unpruned sublayer.
    """

    indices: Int[ArrayLike, " stored"] | None = None
    total: int = dataclasses.field(default=0, metadata={"static": True})

    def select(self, values: ArrayLike, axis: int = 0) -> Array:
        """Returns the stored units' entries of `values`, which has an entry for every unpruned unit along `axis`."""
        if self.indices is None:
            return jnp.asarray(values)
        return jnp.take(jnp.asarray(values), self.indices, axis=axis, mode="fill", fill_value=0)

    def scatter(self, values: Array) -> Array:
        """Returns `values`, `[..., stored]`, as `[..., total]` with zeros for the pruned units."""
        if self.indices is None:
            return values
        zeros = jnp.zeros((*values.shape[:-1], self.total), values.dtype)
        return zeros.at[..., self.indices].set(values, mode="drop")


IDENTITY_INDEX_MAP = UnitIndexMap()
