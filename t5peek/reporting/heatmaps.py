"""Heatmaps and their colour scales. A darker colour always means a more important or larger value."""

import dataclasses

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, LogNorm, Normalize, SymLogNorm
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

# Viridis from light to dark, without its yellow, which is too close to the white of a missing value.
IMPORTANCE_COLORMAP = ListedColormap(colormaps["viridis"](np.linspace(0.85, 0, 256)))
_MAX_LINEAR_RATIO = 20
_MAX_DECADES = 4  # A few scores near zero must not take up most of a logarithmic scale.


@dataclasses.dataclass(frozen=True)
class ColorScale:
    """A mapping from values to colours. Draw the panels that are compared with the same one.

    Attributes:
        norm: The mapping from values to [0, 1].
        colormap: The mapping from [0, 1] to colours.
    """

    norm: Normalize
    colormap: Colormap = dataclasses.field(default_factory=IMPORTANCE_COLORMAP.copy)


def build_linear_scale(values: ArrayLike, *, is_diverging: bool = False, min_limit: float = 0) -> ColorScale:
    """Builds a linear scale from zero to the largest magnitude.

    Args:
        values: The values of all panels that share the scale, or only its limit. Non-finite values are ignored.
        is_diverging: Whether the scale is symmetric: white at zero, red above and blue below.
        min_limit: A lower bound on the limit, so that negligible values stay light.

    Returns:
        The scale.
    """
    limit = np.abs(_select_finite(values)).max(initial=min_limit) or 1
    if is_diverging:
        return ColorScale(Normalize(-limit, limit), colormaps["RdBu_r"])
    return ColorScale(Normalize(0, limit))


def build_score_scale(scores: ArrayLike) -> ColorScale:
    """Builds a scale for importance scores, on which a higher score is darker.

    Args:
        scores: The scores of all panels that share the scale. Non-finite values are ignored.

    Returns:
        A symmetric logarithmic scale for signed scores, a logarithmic one for scores that span orders of magnitude,
        and otherwise a linear one.
    """
    values = _select_finite(scores)
    magnitudes = np.abs(values[values != 0])
    if not magnitudes.size:
        return ColorScale(Normalize(0, 1))
    largest = magnitudes.max()
    smallest = max(magnitudes.min(), largest / 10**_MAX_DECADES)
    median = np.median(magnitudes)
    if values.min() < 0:
        linear_threshold = 10 ** np.floor(np.log10(max(median, smallest)))
        return ColorScale(SymLogNorm(linear_threshold, vmin=-largest, vmax=largest))
    if median < largest / 4 and largest > _MAX_LINEAR_RATIO * smallest:
        return ColorScale(LogNorm(smallest, largest))
    return ColorScale(Normalize(values.min() if values.min() < largest else 0, largest))


def draw_heatmap(axes: Axes, grid: ArrayLike, scale: ColorScale) -> None:
    """Draws a heatmap with integer ticks and row 0 at the bottom. `set_row_labels` moves row 0 to the top.

    Args:
        axes: The panel.
        grid: The values, of shape [rows, columns]. NaN cells are hatched.
        scale: The colour scale.
    """
    # Without clipping, a zero would be a missing value on a logarithmic scale.
    values = np.clip(np.asarray(grid, float), scale.norm.vmin, None)
    axes.imshow(values, cmap=scale.colormap, norm=scale.norm, aspect="auto", origin="lower", interpolation="none")
    if np.isnan(values).any():
        axes.patch.set(hatch="////", edgecolor="0.75")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 4, 8, 10], integer=True, min_n_ticks=1))


def _select_finite(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values, float)
    return array[np.isfinite(array)]
