"""The names, shapes and axes of a T5's weights. Every checkpoint format is translated to these."""

from t5peek.nn.config import STACKS, T5Config
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, SublayerId
from t5peek.nn.units import RetainedUnits

Axes = tuple[str, ...]

# Output axes come first, which is the fastest layout for a CPU when it multiplies few rows.
# A gated feed-forward sublayer computes `wo(activation(wi(x)) * wi_linear(x))`.
_MATRIX_AXES: dict[str, Axes] = {
    "q": ("heads", "kv", "embed"),
    "k": ("heads", "kv", "embed"),
    "v": ("heads", "kv", "embed"),
    "o": ("embed", "heads", "kv"),
    "wi": ("mlp", "embed"),
    "wo": ("embed", "mlp"),
    "wi_linear": ("mlp", "embed"),
}
_UNIT_AXES = ("heads", "mlp")


def get_parameter_axes(config: T5Config) -> dict[str, Axes]:
    """Returns the axis names of each weight under `config`, by a name such as `decoder/3/cross_attention/q`."""
    axes: dict[str, Axes] = {"embedding": ("vocab", "embed")}
    if not config.shared_embedding:
        axes["decoder_embedding"] = ("vocab", "embed")
    if not config.tied_output:
        axes["output"] = ("vocab", "embed")
    for stack in STACKS:
        axes[f"{stack}/final_norm"] = ("embed",)
        for layer in range(config.get_layer_count(stack)):
            if layer == 0 or not config.shared_position_bias:
                axes[f"{stack}/{layer}/position_bias"] = ("heads", "buckets")
            for sublayer in BLOCK_SUBLAYERS[stack]:
                prefix = SublayerId(sublayer, layer).weight_prefix
                matrices = sublayer.unit_kind.list_matrices(config)
                axes[f"{prefix}/norm"] = ("embed",)
                # Stored optimiser states follow the order of `_MATRIX_AXES`.
                axes |= {f"{prefix}/{matrix}": names for matrix, names in _MATRIX_AXES.items() if matrix in matrices}
    return axes


def get_parameter_shapes(config: T5Config, retained_units: RetainedUnits | None = None) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each weight, by name.

    Args:
        config: The architecture.
        retained_units: Of a compact model. Position tables always keep all heads.
    """
    unpruned_sizes = {
        "vocab": config.vocab_size,
        "embed": config.d_model,
        "heads": config.num_heads,
        "kv": config.d_kv,
        "mlp": config.d_ff,
        "buckets": config.position_buckets,
    }
    pruned_sizes = {
        prefix: unpruned_sizes | dict.fromkeys(_UNIT_AXES, len(indices))
        for prefix, indices in (retained_units or {}).items()
    }
    return {
        name: tuple(pruned_sizes.get(name.rpartition("/")[0], unpruned_sizes)[axis] for axis in axes)
        for name, axes in get_parameter_axes(config).items()
    }


def get_unit_axis(matrix: str) -> int:
    """Returns the axis of heads or neurons in the matrix named `matrix`, such as "q"."""
    return next(index for index, axis in enumerate(_MATRIX_AXES[matrix]) if axis in _UNIT_AXES)


def fold_head_axes(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """Returns `shape` with the `heads` and `kv` of its `axes` merged, as T5 checkpoints store the matrix."""
    if "kv" not in axes:
        return shape
    axis = axes.index("heads")
    return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
