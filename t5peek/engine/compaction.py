"""Removes masked heads and neurons from a model's weights."""

import dataclasses
import functools

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Int

from t5peek.common.errors import UserError
from t5peek.engine.model import Model
from t5peek.engine.sharding import block_on_cpu_mesh, get_stored_units, replicate
from t5peek.nn.masks import Mask, check_mask
from t5peek.nn.parameters import get_unit_axis
from t5peek.nn.sublayers import SUBLAYERS, SublayerId, list_sublayers
from t5peek.nn.units import RetainedUnits, UnitIndexMap, get_unit_indices


def compact(model: Model, *masks: Mask) -> Model:
    """Creates a smaller model that answers as `model` does under some masks.

    Args:
        model: It is left unchanged, and may be compact already.
        *masks: Of only zeros and ones.

    Returns:
        A model without the masked units. The other units keep their indices in masks, sites and tables.
    """
    retained_units = dict(model.retained_units)
    for mask in masks:
        check_mask(mask)
        for site, _ in mask.to_interventions(model.config):
            factors = np.asarray(mask.factors[site.sublayer][site.layer])
            if not np.isin(factors, (0, 1)).all():
                raise UserError(f"compact needs a mask of 0s and 1s, and the {site.sublayer} mask has other values.")
            if not factors.all():
                sublayer_id = SublayerId(SUBLAYERS[site.sublayer], site.layer)
                indices = get_unit_indices(model.config, retained_units, sublayer_id)
                retained_units[sublayer_id.weight_prefix] = np.intersect1d(indices, np.flatnonzero(factors))
    return select_units(model, retained_units)


def select_units(model: Model, retained_units: RetainedUnits) -> Model:
    """Returns `model` with only `retained_units`. Units that it lacks are zeros, so `{}` gives the unpruned shapes."""
    config = model.config
    stored_units = get_stored_units(config, retained_units, model.mesh.shape["model"])
    weights = dict(model.weights)
    for sublayer_id in list_sublayers(config):
        prefix = sublayer_id.weight_prefix
        unit_kind = sublayer_id.sublayer.unit_kind
        if prefix not in model.retained_units and prefix not in retained_units:
            continue
        total = unit_kind.get_unit_count(config)
        old_indices = get_unit_indices(config, model.retained_units, sublayer_id)
        old_positions = np.full(total + 1, total, np.int32)  # out of range, for padding and for pruned units
        old_positions[old_indices] = np.arange(len(old_indices))
        positions = replicate(old_positions[get_unit_indices(config, stored_units, sublayer_id)], model.mesh)
        for matrix in unit_kind.list_matrices(config):
            weight = weights[f"{prefix}/{matrix}"]
            selected = _take_units(weight, positions, get_unit_axis(matrix), weight.sharding)
            weights[f"{prefix}/{matrix}"] = block_on_cpu_mesh(selected, model.mesh)
    planner = dataclasses.replace(model.memory_planner, retained_units=retained_units)
    return dataclasses.replace(model, weights=weights, memory_planner=planner)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _take_units(weight: Array, positions: Int[Array, " units"], axis: int, sharding: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(UnitIndexMap(positions).select(weight, axis), sharding)
