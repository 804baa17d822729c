"""Report sections with interactive head maps. `explorer.js` reads their data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from t5peek.data import Example
from t5peek.methods.importance.method_spec import format_method_label
from t5peek.nn.sublayers import SUBLAYERS
from t5peek.reporting.content import Section
from t5peek.reporting.formatting import format_answers

_MAX_CHANGES_PER_ROUND = 500
_CHANGE_ORDER = ("lost", "worse", "gained", "better", "still correct", "still incorrect", "same score")
_MAP_DESCRIPTION = "Layer 0 is at the bottom and head 0 is on the left. Darker is a higher rank by score"


def build_score_explorer(heads: pd.DataFrame) -> Section:
    """Builds the section that shows a head's score under the pointer.

    Args:
        heads: One row per method and head, sorted by attention type, layer and head within a method, with the columns
            `method`, `attention`, `layer`, `head` and `score`.

    Returns:
        The section.
    """
    methods = [_serialize_method(str(method), rows, []) for method, rows in heads.groupby("method", sort=False)]
    data = _serialize_shape(heads) | {"methods": methods}
    return Section("Interactive head maps", f"{_MAP_DESCRIPTION}.", explorer=data)


def build_pruning_explorer(
    curve: pd.DataFrame,
    heads: pd.DataFrame,
    predictions: pd.DataFrame,
    examples: Sequence[Example],
    score_column: str = "correct",
) -> Section:
    """Builds the section that shows each round's masked heads and changed answers, for each method's first seed.

    Args:
        curve: One row per method and round, from round 0, with the columns `method` and `fraction`.
        heads: As for `build_score_explorer`, for each seed, with the further columns `seed` and `pruned_round`.
        predictions: One row per method, seed, round and example, in that order, with the columns `method`, `seed`,
            `prediction` and `score_column`.
        examples: The evaluated examples.
        score_column: The column with each answer's score: `correct`, or a metric's name.

    Returns:
        The section.
    """
    methods = []
    questions = {}
    for method, points in curve.groupby("method", sort=False):
        rounds = _serialize_rounds(points["fraction"].tolist(), select_first_seed(predictions, method), score_column)
        methods.append(_serialize_method(str(method), select_first_seed(heads, method), rounds))
        for index in {row[0] for round_data in rounds for row in round_data["rows"]}:
            questions[index] = [examples[index].question, format_answers(examples[index].answers)]
    text = (
        f"{_MAP_DESCRIPTION} in the unpruned model, and grey heads are masked in the selected round. The table has up "
        f"to {_MAX_CHANGES_PER_ROUND} answers that differ from the previous round, the lost ones first."
    )
    data = _serialize_shape(heads) | {"methods": methods, "questions": questions}
    return Section("Interactive head maps and changed answers", text, explorer=data)


def select_first_seed(table: pd.DataFrame, method: object) -> pd.DataFrame:
    """Returns the rows of `table` for `method` under its first seed."""
    rows = table[table["method"] == method]
    return rows[rows["seed"] == rows["seed"].min()]


def _serialize_rounds(fractions: list[float], predictions: pd.DataFrame, score_column: str) -> list[dict[str, Any]]:
    texts = predictions["prediction"].to_numpy().reshape(len(fractions), -1)
    scores = predictions[score_column].to_numpy().reshape(len(fractions), -1)
    rounds = []
    for round_index in range(1, len(fractions)):
        rows: list[list[Any]] = []
        for index in np.flatnonzero(texts[round_index] != texts[round_index - 1]).tolist():
            change = _describe_change(scores[round_index - 1, index].item(), scores[round_index, index].item())
            rows.append([index, texts[round_index - 1, index], texts[round_index, index], change])
        rows.sort(key=lambda row: _CHANGE_ORDER.index(row[-1]))
        label = f"{round_index} ({fractions[round_index]:.0%} masked)"
        rounds.append({"label": label, "changedCount": len(rows), "rows": rows[:_MAX_CHANGES_PER_ROUND]})
    return rounds


def _describe_change(before: float, after: float) -> str:
    """The scores are of type `bool` under exact match."""
    is_exact = isinstance(before, bool)
    if after < before:
        return "lost" if is_exact else "worse"
    if after > before:
        return "gained" if is_exact else "better"
    if not is_exact:
        return "same score"
    return "still correct" if after else "still incorrect"


def _serialize_shape(heads: pd.DataFrame) -> dict[str, Any]:
    layer_counts = heads.groupby("attention", sort=False)["layer"].nunique()
    sublayers = [{"title": SUBLAYERS[str(name)].title, "layerCount": count} for name, count in layer_counts.items()]
    return {"sublayers": sublayers, "headCount": heads["head"].nunique()}


def _serialize_method(method: str, heads: pd.DataFrame, rounds: list[dict[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {"label": format_method_label(method), "rounds": rounds}
    for key, column in {"scores": "score", "prunedRounds": "pruned_round"}.items():
        if column in heads and not heads.empty:
            data[key] = [None if pd.isna(value) else float(f"{value:.4g}") for value in heads[column]]
    return data
