"""All heads or all neurons of a model as one `[units]` vector: by sublayer type, then by layer."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from t5peek.common.errors import UserError
from t5peek.data.head_maps import select_one_method
from t5peek.engine.model_spec import ModelSpec
from t5peek.methods.importance.method_spec import SAVED_MAP
from t5peek.nn.config import T5Config
from t5peek.nn.masks import Mask, create_mask
from t5peek.nn.sublayers import HEADS, Sublayer, UnitKind, list_sublayers
from t5peek.nn.units import get_unit_indices


def build_unit_table(config: T5Config, unit_kind: UnitKind) -> pd.DataFrame:
    """Returns one row for each unit under `config`, in vector order, with the columns `unit_kind.columns`."""
    *layer_columns, unit_column = unit_kind.columns
    layers = [(sublayer.name, layer) for sublayer, layer in list_sublayers(config, unit_kind.sublayers)]
    units = pd.DataFrame({unit_column: range(unit_kind.get_unit_count(config))})
    return pd.DataFrame(layers, columns=layer_columns).merge(units, how="cross")


def get_unpruned_units(model: ModelSpec, unit_kind: UnitKind) -> Bool[np.ndarray, " units"]:
    """Returns which units of `unit_kind` the model has. All are true unless `model` is compact."""
    all_indices = np.arange(unit_kind.get_unit_count(model.config))
    return np.concatenate(
        [
            np.isin(all_indices, get_unit_indices(model.config, model.retained_units, sublayer_id))
            for sublayer_id in list_sublayers(model.config, unit_kind.sublayers)
        ]
    )


def get_sublayer_indices(config: T5Config, sublayer: Sublayer) -> Int[np.ndarray, " units"]:
    """Returns the vector indices of the units in all layers of `sublayer` under `config`."""
    unit_kind = sublayer.unit_kind
    is_member = [other is sublayer for other, _ in list_sublayers(config, unit_kind.sublayers)]
    return np.flatnonzero(np.repeat(is_member, unit_kind.get_unit_count(config)))


def build_mask(config: T5Config, unit_kind: UnitKind, is_active: Bool[np.ndarray, " units"]) -> Mask:
    """Returns the mask under `config` that keeps the units of `unit_kind` at which `is_active` is true."""
    factors = is_active.astype(np.float32)
    width = unit_kind.get_unit_count(config)
    return create_mask(
        {
            sublayer.name: factors[get_sublayer_indices(config, sublayer)].reshape(-1, width)
            for sublayer in unit_kind.sublayers
        }
    )


def align_saved_maps(model: ModelSpec, maps: Mapping[str, pd.DataFrame]) -> dict[str, Float[np.ndarray, " heads"]]:
    """Puts saved head scores into vector order.

    Args:
        model: Of the same shape as the models that the maps are from.
        maps: Importance tables, by label.

    Returns:
        `[heads]` scores, under the method name `map_LABEL`.

    Raises:
        UserError: A map does not score each head of `model` once.
    """
    if not (isinstance(maps, Mapping) and all(isinstance(table, pd.DataFrame) for table in maps.values())):
        raise UserError('maps must be a dictionary of importance tables, such as {"nq": result.table}.')
    config = model.config
    columns = list(HEADS.columns)
    aligned = {}
    for label, all_rows in maps.items():
        rows = select_one_method(all_rows, f"The map {label!r}")
        scores = build_unit_table(config, HEADS).merge(rows.drop_duplicates(columns), how="left", on=columns)["score"]
        if len(rows) != len(scores) or not np.isfinite(scores[get_unpruned_units(model, HEADS)]).all():
            raise UserError(
                f"The map {label!r} does not give one score to each head of this model, which has "
                f"{config.encoder_layers} encoder and {config.decoder_layers} decoder layers of {config.num_heads} "
                "heads. Use a map from a model of the same shape."
            )
        aligned[f"{SAVED_MAP}_{label}"] = scores.to_numpy(float)
    return aligned
