"""Mean and resample ablation of a mask's units: measures their replacements, and turns a mask into hooks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from t5peek.common.arguments import check_choice, spell_setting
from t5peek.common.constants import Ablation
from t5peek.common.errors import UserError
from t5peek.common.hashing import hash_content
from t5peek.common.step_cache import Arrays
from t5peek.engine.batching import TokenizedExample, get_lengths
from t5peek.engine.exploration.replacement import MeanAblation, Replacement, ResampleAblation
from t5peek.engine.model import Model
from t5peek.engine.sharding import replicate
from t5peek.methods.importance.unit_vectors import get_unpruned_units
from t5peek.nn.config import STACKS, T5Config
from t5peek.nn.hooks import Hook, HookContext, Interventions, Site
from t5peek.nn.masks import Mask, collect_interventions
from t5peek.nn.sublayers import HEADS, UnitKind, list_sublayers

_MAX_DONORS = 32
_MAX_DONOR_BYTES = 2**28  # of one unit kind's activations, which every device holds


class _ReadUnits(Hook):
    """Outputs the units' activations with the indices of the unpruned model, and zeros at padding."""

    sums_tokens: bool = dataclasses.field(metadata={"static": True})

    def read(self, value: Array, context: HookContext) -> Float[Array, "groups examples length units *features"]:
        padded = context.layout.unpack_masked(value)
        if self.sums_tokens:
            padded = padded.sum(axis=2, keepdims=True)
        return jnp.moveaxis(context.units.scatter(jnp.moveaxis(padded, 3, -1)), -1, 3)


def check_ablation_argument(ablation: object, mask: Mask | None) -> None:
    """Raises `UserError` unless `ablation` is a kind of ablation, and there is a `mask` for it to apply to."""
    check_choice("ablation", ablation, get_args(Ablation))
    if ablation != "zero" and mask is None:
        raise UserError(f"ablation={ablation!r} applies to the units that mask removes. Give mask= in the same call.")


def get_replacement_step_name(unit_kind: UnitKind) -> str:
    """Returns the name of the step that stores a run's `measure_replacements` for `unit_kind`."""
    return f"ablation-{unit_kind.name}"


def find_remaining_units(model: Model, unit_kind: UnitKind) -> Bool[np.ndarray, " units"]:
    """Returns which units of `unit_kind` neither compaction nor the standing mask of `model` has removed."""
    is_stored = get_unpruned_units(model, unit_kind)
    if model.standing_mask is None or unit_kind not in model.standing_mask.unit_kinds:
        return is_stored
    factors = [np.ravel(model.standing_mask.factors[sublayer.name]) for sublayer in unit_kind.sublayers]
    return is_stored & (np.concatenate(factors) != 0)


def measure_replacements(
    model: Model, ablation: Ablation, unit_kind: UnitKind, examples: Sequence[TokenizedExample], seed: int
) -> Arrays:
    """Measures the values that replace masked units.

    Args:
        model: Without the mask.
        ablation: `mean` or `resample`.
        unit_kind: What is masked.
        examples: Teacher-forced on their targets.
        seed: Selects the donors of `resample`, and which one each question gets.

    Returns:
        The fields of each site's hook other than `keep`, under the keys `SUBLAYER LAYER FIELD`.
    """
    sites = _list_unit_sites(model.config, unit_kind)
    if ablation == "mean":
        fields = _measure_means(model, sites, examples)
    else:
        fields = _record_donors(model, sites, _choose_donors(model.config, unit_kind, examples, seed), seed)
    arrays = {_get_key_prefix(site) + name: value for site in sites for name, value in fields[site].items()}
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise UserError(f"Some outputs of the model's {unit_kind.name} are not finite. Check the weights.")
    return arrays


@dataclasses.dataclass(frozen=True)
class Ablator:
    """Applies masks under one kind of ablation.

    Attributes:
        model: Without the masks.
        ablation: What replaces a masked unit's output.
        get_replacements: Returns `measure_replacements` of a unit kind. It is called when that kind is first masked.
        hooks: The hooks that have been built so far, on the devices.
    """

    model: Model
    ablation: Ablation
    get_replacements: Callable[[UnitKind], Arrays]
    hooks: dict[Site, Replacement] = dataclasses.field(default_factory=dict)

    def convert_mask(self, mask: Mask | None, interventions: Interventions = ()) -> tuple[Mask | None, Interventions]:
        """Returns the mask and the interventions for `Model.run` that ablate `mask` and then apply `interventions`."""
        if mask is None or self.ablation == "zero":
            return mask, interventions
        config = self.model.config
        hooks = [
            (site, dataclasses.replace(self._get_hook(site), keep=scale.factors))  # type: ignore[attr-defined]
            for site, scale in collect_interventions(config, mask, ())
        ]
        return None, [*hooks, *collect_interventions(config, None, interventions)]

    def _get_hook(self, site: Site) -> Replacement:
        if site not in self.hooks:
            assert site.unit_kind is not None
            arrays = self.get_replacements(site.unit_kind)
            hook_class = MeanAblation if self.ablation == "mean" else ResampleAblation
            for unit_site in _list_unit_sites(self.model.config, site.unit_kind):
                prefix = _get_key_prefix(unit_site)
                fields = {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
                self.hooks[unit_site] = hook_class(np.float32(1), **replicate(fields, self.model.mesh))
        return self.hooks[site]


def _list_unit_sites(config: T5Config, unit_kind: UnitKind) -> list[Site]:
    sublayer_ids = list_sublayers(config, unit_kind.sublayers)
    return [Site.in_sublayer(sublayer_id, unit_kind.site) for sublayer_id in sublayer_ids]


def _get_key_prefix(site: Site) -> str:
    return f"{site.sublayer} {site.layer} "


def _get_unit_shape(config: T5Config, site: Site) -> tuple[int, ...]:
    return (config.num_heads, config.d_kv) if site.unit_kind is HEADS else (config.d_ff,)


def _measure_means(model: Model, sites: Sequence[Site], examples: Sequence[TokenizedExample]) -> dict[Site, Arrays]:
    sums = {site: np.zeros(_get_unit_shape(model.config, site)) for site in sites}

    def add_batch(_indices: np.ndarray, outputs: list[np.ndarray]) -> None:
        for site, values in zip(sites, outputs, strict=True):
            sums[site] += values.sum(axis=(0, 1), dtype=float)

    hooks = [(site, _ReadUnits(sums_tokens=True)) for site in sites]
    model.run(examples, measurement_hooks=hooks, on_batch=add_batch, description="measuring means")
    token_counts = dict(zip(STACKS, get_lengths(examples).sum(axis=0), strict=True))
    return {site: {"mean": (sums[site] / token_counts[site.stack]).astype(np.float32)} for site in sites}


def _choose_donors(
    config: T5Config, unit_kind: UnitKind, examples: Sequence[TokenizedExample], seed: int
) -> list[TokenizedExample]:
    """Returns a sample of distinct questions that does not depend on their order, and that fits in memory."""
    shuffled = sorted(examples, key=lambda example: (hash_content(seed, *example.inputs), tuple(example.target)))
    donors = list({tuple(example.inputs): example for example in shuffled}.values())[:_MAX_DONORS]
    if len(donors) < 2:
        raise UserError(
            f"{spell_setting('ablation')}=resample takes a unit's output from another question, so it needs at least "
            "two different scoring questions. Give more questions, or use mean."
        )
    stacks = [site.stack for site in _list_unit_sites(config, unit_kind)]
    site_bytes = 4 * unit_kind.get_unit_count(config) * unit_kind.get_unit_width(config)
    token_bytes = [stacks.count(stack) * site_bytes for stack in STACKS]
    prefix_bytes = np.maximum.accumulate(get_lengths(donors)) @ token_bytes * np.arange(1, len(donors) + 1)
    return donors[: max(int((prefix_bytes <= _MAX_DONOR_BYTES).sum()), 2)]


def _record_donors(
    model: Model, sites: Sequence[Site], donors: Sequence[TokenizedExample], seed: int
) -> dict[Site, Arrays]:
    lengths = dict(zip(STACKS, get_lengths(donors).T.astype(np.int32), strict=True))
    recorded = {
        site: np.zeros((len(donors), lengths[site.stack].max(), *_get_unit_shape(model.config, site)), np.float32)
        for site in sites
    }

    def add_batch(indices: np.ndarray, outputs: list[np.ndarray]) -> None:
        for site, values in zip(sites, outputs, strict=True):
            length = min(values.shape[1], recorded[site].shape[1])
            recorded[site][indices, :length] = values[:, :length]

    hooks = [(site, _ReadUnits(sums_tokens=False)) for site in sites]
    model.run(donors, measurement_hooks=hooks, on_batch=add_batch, description="recording donors")
    keys = {"donor_seeds": np.array([donor.seed for donor in donors]), "seed": np.array(seed, np.uint32)}
    return {site: {"values": recorded[site], "lengths": lengths[site.stack], **keys} for site in sites}
