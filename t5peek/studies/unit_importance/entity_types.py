"""Head importance for each entity type of the answer (section 4.6 of the paper)."""

import collections
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import special

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.data import Questions
from t5peek.engine.model import Model
from t5peek.evaluation.passes import PassResult
from t5peek.methods.importance.unit_vectors import build_unit_table, get_unpruned_units
from t5peek.nn.sublayers import HEADS, list_sublayers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_TYPE = "(none)"
MAX_TYPES = 50


class TypeGroups(NamedTuple):
    """Questions grouped by entity type.

    Attributes:
        types: Each question's type.
        mapped_types: The types with enough questions for a map, the most frequent first.
        indices: `[questions]`, into `mapped_types`. Questions of other types have `len(mapped_types)`.
    """

    types: list[str]
    mapped_types: list[str]
    indices: Int[np.ndarray, " questions"]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TypeMaps:
    """The head scores of each entity type.

    Attributes:
        table: One row for each mapped type and head. Columns: `type`, `attention`, `layer`, `head` and `score`.
        counts: One row for each type. Columns: `type`, `count` and, for a mapped type, its fractions of the total
            score in `encoder`, `decoder` and `cross`.
        divergences: One row for each pair of mapped types. Columns: `type`, `other`, and `kl`, the KL divergence
            between those fractions.
        questions: One row for each question. Columns: `type`, and its total score in `encoder`, `decoder` and `cross`.
    """

    table: pd.DataFrame
    counts: pd.DataFrame
    divergences: pd.DataFrame
    questions: pd.DataFrame

    def plot(self) -> "Figure":
        """Returns a heatmap of the divergences."""
        from t5peek.studies.unit_importance.plots import plot_divergences

        return plot_divergences(self.divergences)

    def __repr__(self) -> str:
        return repr(self.counts)


def group_by_type(questions: Questions, min_count: int) -> TypeGroups:
    """Returns a group for each type with `min_count` `questions`. Raises `UserError` above `MAX_TYPES` groups."""
    types = [example.type or NO_TYPE for example in questions]
    counts = collections.Counter(sorted(types))
    mapped = [name for name, count in counts.most_common() if count >= min_count and name != NO_TYPE]
    if len(mapped) > MAX_TYPES:
        raise UserError(
            f"These questions have {len(mapped):,} types, over {MAX_TYPES}. Raise {spell_setting('min_type_count')}."
        )
    return TypeGroups(
        types, mapped, np.array([mapped.index(name) if name in mapped else len(mapped) for name in types])
    )


def compute_kl_divergences(sums: Float[np.ndarray, "types sublayers"]) -> Float[np.ndarray, "types types"]:
    """Returns KL(row || column) in nats between the rows of `sums`, each normalised to a distribution."""
    distributions = sums / sums.sum(axis=1, keepdims=True)
    return special.rel_entr(distributions[:, None], distributions[None]).sum(axis=-1)


def build_type_maps(model: Model, groups: TypeGroups, result: PassResult, score_name: str) -> TypeMaps:
    """Builds the tables by entity type.

    Args:
        model: The scored model.
        groups: The questions' groups.
        result: Of a pass that was summed by `groups.indices`.
        score_name: The key of a measurement on heads in `result`.

    Returns:
        The tables.
    """
    layer_sublayers = np.array([sublayer.name for sublayer, _ in list_sublayers(model.config, HEADS.sublayers)])
    by_question = pd.DataFrame({"type": groups.types})
    for sublayer in HEADS.sublayers:
        by_question[sublayer.name] = result.by_example[score_name][:, layer_sublayers == sublayer.name].sum(axis=1)
    counts = by_question.groupby("type").size().sort_values(ascending=False, kind="stable").rename("count")
    totals = by_question.groupby("type").sum().loc[groups.mapped_types]

    heads = build_unit_table(model.config, HEADS)
    is_active = get_unpruned_units(model, HEADS)
    maps = [
        heads.assign(type=name, score=np.where(is_active, sums.ravel() / counts[name], np.nan))
        for name, sums in zip(groups.mapped_types, result.sums[score_name], strict=False)
    ]
    columns = ["type", *heads.columns, "score"]
    pairs = pd.MultiIndex.from_product([groups.mapped_types] * 2, names=["type", "other"])
    divergences = pd.DataFrame({"kl": compute_kl_divergences(totals.to_numpy(float)).ravel()}, index=pairs)
    return TypeMaps(
        table=pd.concat(maps, ignore_index=True)[columns] if maps else pd.DataFrame(columns=columns),
        counts=counts.to_frame().join(totals.div(totals.sum(axis=1), axis=0)).reset_index(),
        divergences=divergences.reset_index(),
        questions=by_question,
    )
