"""The part of a unit's output that the other units of its sublayer cannot predict by linear regression."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from t5peek.common.errors import UserError
from t5peek.common.step_cache import Arrays
from t5peek.engine.activations import capture_activations
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.measurement_hooks import GradientHook
from t5peek.engine.model import Model
from t5peek.engine.sharding import block_on_cpu_mesh, gather_to_host, replicate
from t5peek.engine.teacher_forcing import run_forward
from t5peek.methods.gram import GramAccumulator, solve_ridge
from t5peek.methods.measurement import Calibration
from t5peek.methods.refit import apply_refit, find_active_features
from t5peek.nn.config import T5Config
from t5peek.nn.hooks import Hook, HookContext, Site
from t5peek.nn.layout import Layout
from t5peek.nn.masks import Mask
from t5peek.nn.products import einsum_float32
from t5peek.nn.sublayers import SublayerId, UnitKind, list_sublayers

_RIDGE = 0.03
_MAX_GRAM_BYTES = 2 * 10**9


class UniqueGradient(GradientHook):
    """Measures dL/dxi along the part of each unit's output that the other active units do not predict.

    Attributes:
        residual_projection: `[features, features]`, from all features to that part.
    """

    residual_projection: Float[ArrayLike, "features features"] | None = None

    def edit(self, value: Array, context: HookContext) -> Array:
        features = jax.lax.stop_gradient(context.unedited).reshape(*value.shape[:2], -1)
        residuals = einsum_float32("gtf,fh->gth", features, jnp.asarray(self.residual_projection))
        return self.add_direction(value, residuals.reshape(value.shape), context)


def check_gram_size(config: T5Config, unit_kind: UnitKind) -> None:
    """Raises `UserError` if the Gram matrices of all sublayers of `unit_kind` under `config` are too large."""
    feature_count = unit_kind.get_unit_count(config) * unit_kind.get_unit_width(config)
    size = 4 * feature_count**2 * len(list_sublayers(config, unit_kind.sublayers))
    if size > _MAX_GRAM_BYTES:
        raise UserError(
            f"unique would store {size / 1e9:.1f} GB of statistics on this model's {unit_kind.name}, and the limit is "
            f"{_MAX_GRAM_BYTES / 1e9:.0f} GB. Use fisher."
        )


def compute_gram_matrices(model: Model, unit_kind: UnitKind, examples: Sequence[TokenizedExample]) -> Arrays:
    """Returns the Gram matrix of each sublayer of `unit_kind` in `model` over `examples`, by output matrix name."""
    sublayer_ids = list_sublayers(model.config, unit_kind.sublayers)
    sites = {Site.in_sublayer(sublayer_id, unit_kind.site): sublayer_id.output_matrix for sublayer_id in sublayer_ids}
    accumulators = {name: GramAccumulator(model.mesh) for name in sites.values()}
    for batch in model.iterate_batches(examples):
        run = functools.partial(run_forward, model.network, batch)
        activations = capture_activations(run, model.config, sites, packed=True)[1]
        for site, name in sites.items():
            layout = batch.get_layout(site.stack)
            accumulators[name].add_rows(block_on_cpu_mesh(_flatten_tokens(activations.pop(site), layout), model.mesh))
    return {name: accumulator.get_sums()[0] for name, accumulator in accumulators.items()}


@jax.jit
def _flatten_tokens(features: Array, layout: Layout) -> Float[Array, "rows features"]:
    flat = features.reshape(*features.shape[:2], -1)
    return jnp.where(layout.pack(layout.token_mask)[..., None], flat, 0).reshape(-1, flat.shape[-1])


def refit_from_gram_matrices(model: Model, unit_kind: UnitKind, mask: Mask | None, grams: Arrays) -> Model:
    """Returns `model` with each sublayer of `unit_kind` refitted on its own, by ridge regression on `grams`.

    The units that `mask` keeps then approximate the unpruned sublayer's output.
    """
    columns = {}
    for sublayer_id in list_sublayers(model.config, unit_kind.sublayers):
        name = sublayer_id.output_matrix
        is_active = find_active_features(model, mask, sublayer_id)
        if is_active.any() and not is_active.all():
            kernel = gather_to_host(model.weights[name], model.mesh).reshape(-1, len(is_active)).T.astype(float)
            active_gram = grams[name][np.ix_(is_active, is_active)]
            columns[name] = solve_ridge(active_gram, grams[name][is_active] @ kernel, kernel[is_active], _RIDGE).T
    return apply_refit(model, mask, columns)


def _build_unique_hook(model: Model, mask: Mask | None, sublayer_id: SublayerId, grams: Arrays) -> Hook:
    """With P the inverse Gram matrix, a unit's residual is `features @ P[:, unit] @ inv(P[unit, unit])`."""
    is_active = find_active_features(model, mask, sublayer_id)
    active_block = np.ix_(is_active, is_active)
    gram = grams[sublayer_id.output_matrix][active_block].astype(float)
    width = sublayer_id.sublayer.unit_kind.get_unit_width(model.config)
    count = len(gram) // width
    penalty = _RIDGE * np.diag(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    precision = np.linalg.inv(gram + penalty).reshape(count, width, count, width)
    inverse_blocks = np.linalg.inv(precision[range(count), :, range(count)])
    projection = np.zeros((len(is_active), len(is_active)), np.float32)
    projection[active_block] = np.einsum("akul,ulm->akum", precision, inverse_blocks, optimize=True).reshape(gram.shape)
    return UniqueGradient(residual_projection=replicate(projection, model.mesh))


def _prepare_unique_scores(
    model: Model, unit_kind: UnitKind, mask: Mask | None, grams: Arrays
) -> tuple[Model, dict[SublayerId, Hook]]:
    sublayer_ids = list_sublayers(model.config, unit_kind.sublayers)
    hooks = {sublayer_id: _build_unique_hook(model, mask, sublayer_id, grams) for sublayer_id in sublayer_ids}
    return refit_from_gram_matrices(model, unit_kind, mask, grams), hooks


UNIQUE_CALIBRATION = Calibration("grams", check_gram_size, compute_gram_matrices, _prepare_unique_scores)
