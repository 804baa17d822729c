"""The magnitude of the loss's gradient in each weight matrix (the paper's Figure 1), raw and times the weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from t5peek.common.step_cache import StepCache
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.measurement_hooks import GradientMap
from t5peek.engine.model import Model
from t5peek.evaluation.intervals import compute_bootstrap_interval, compute_t_interval, to_columns
from t5peek.evaluation.passes import run_cached_pass
from t5peek.methods.importance.unit_vectors import get_unpruned_units
from t5peek.methods.measurement import Measurement
from t5peek.nn.config import STACKS
from t5peek.nn.sublayers import HEADS, NEURONS, UNIT_KINDS, list_sublayers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEASURES = ["gradient", "scaled"]  # the last axis of the output of `GradientMap`


@dataclasses.dataclass(frozen=True, repr=False)
class GradientMaps:
    """The measures `gradient`, the mean of |dL/dW|, and `scaled`, the mean of |W dL/dW|.

    Attributes:
        table: One row for each head of q, k, v and o, and for each layer of a feed-forward matrix. Columns: `matrix`,
            `sublayer`, `layer`, `head`, and the two measures, which are missing for pruned units.
        questions: One row for each `measure` and `example`, with the mean over all layers of each kind of matrix.
            `encoder_q` and `decoder_q` are the means over one stack's W_q.
    """

    table: pd.DataFrame
    questions: pd.DataFrame

    @property
    def means(self) -> pd.DataFrame:
        """One row for each `measure` and `matrix`: its `mean`, and `q_ratio`, W_q's mean over it, with intervals."""
        rows = []
        for measure, values in self.questions.groupby("measure", sort=False):
            for matrix in self.table["matrix"].unique():
                ratio = compute_bootstrap_interval(lambda means: means[0] / means[1], values[["q", matrix]].to_numpy())
                estimates = {"mean": compute_t_interval(values[matrix].to_numpy()), "q_ratio": ratio}
                rows.append({"measure": measure, "matrix": matrix, **to_columns(estimates)})
        return pd.DataFrame(rows)

    def plot(self) -> "Figure":
        """Returns a heatmap of each matrix under both measures."""
        from t5peek.studies.gradient_maps.plots import plot_gradient_maps

        return plot_gradient_maps(self.table)

    def __repr__(self) -> str:
        return repr(self.means)


@np.errstate(invalid="ignore")  # a compact model may have no units left to take a mean over
def compute_gradient_maps(
    model: Model, examples: Sequence[TokenizedExample], *, name: str, step_cache: StepCache
) -> GradientMaps:
    """Computes both measures of all matrices from one backward pass.

    Args:
        model: The model.
        examples: With the targets that the loss is computed on.
        name: The start of the steps' names.
        step_cache: Stores the steps.

    Returns:
        The maps.
    """
    measurements = {}
    for unit_kind in UNIT_KINDS.values():
        for matrix in unit_kind.list_matrices(model.config):
            site = "output" if matrix == unit_kind.output_matrix else matrix
            hook = GradientMap(sums_units=unit_kind is NEURONS)
            measurements[matrix] = Measurement(unit_kind.sublayers, {site: hook})
    result = run_cached_pass(model, examples, name=name, step_cache=step_cache, measurements=measurements)

    tables = []
    question_means = {}
    for matrix, means in result.means.items():
        unit_kind = measurements[matrix].unit_kind
        layers = list_sublayers(model.config, unit_kind.sublayers)
        # The number of unpruned units that each cell of the map sums over.
        unit_counts = get_unpruned_units(model, unit_kind).reshape(*means.shape[:2], -1).sum(axis=2, keepdims=True)
        heads = range(model.config.num_heads) if unit_kind is HEADS else [None]
        cells = [(matrix, sublayer.name, layer, head) for sublayer, layer in layers for head in heads]
        table = pd.DataFrame(cells, columns=["matrix", "sublayer", "layer", "head"]).astype({"head": "Int64"})
        table[_MEASURES] = (np.where(unit_counts, means, 0) / unit_counts).reshape(len(cells), -1)
        tables.append(table)

        layer_selections = {matrix: np.ones(len(layers), bool)}
        if matrix == "q":
            layer_stacks = np.array([sublayer.stack for sublayer, _ in layers])
            layer_selections |= {f"{stack}_q": layer_stacks == stack for stack in STACKS}
        for column, is_selected in layer_selections.items():
            sums = result.by_example[matrix][:, is_selected].sum(axis=1, dtype=float)
            question_means[column] = sums.T.ravel() / unit_counts[is_selected].sum()
    index = pd.MultiIndex.from_product([_MEASURES, range(len(examples))], names=["measure", "example"])
    return GradientMaps(pd.concat(tables, ignore_index=True), pd.DataFrame(question_means, index=index).reset_index())


def concatenate_tables(tables_by_key: Mapping[Any, pd.DataFrame], column: str) -> pd.DataFrame:
    """Returns all rows of `tables_by_key` as one table, whose first column, `column`, has each row's key."""
    return pd.concat(tables_by_key, names=[column]).reset_index(column).reset_index(drop=True)
