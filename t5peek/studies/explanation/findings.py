"""States the result of `explain_answer` in words."""

from typing import Any

import pandas as pd

from t5peek.reporting.formatting import describe_small_sample, format_interval

METHOD_TITLES = {"activation": "Activation patching", "attribution": "Attribution patching", "path": "Path patching"}


def format_component(row: Any) -> str:
    """Returns the name of the table row `row`, such as `cross.9.3`, in the form that `receivers` accepts."""
    if row["sublayer"].endswith("_embedding"):
        return row["sublayer"]
    return ".".join(str(row[column]) for column in ("sublayer", "layer", "head") if not pd.isna(row[column]))


def select_outputs(patching: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of `patching` that are not of a residual stream."""
    return patching[~patching["sublayer"].str.endswith("_residual")]


def describe_result(
    questions: pd.DataFrame, key_attribution: pd.DataFrame, inputs: pd.DataFrame, patching: pd.DataFrame
) -> str:
    """Names the strongest component, input and patch.

    Args:
        questions: As in `ExplanationResult`.
        key_attribution: Likewise.
        inputs: Its `token_attribution` for one question, and otherwise its `role_attribution`.
        patching: Likewise.

    Returns:
        A few sentences. For several questions, they have 95% intervals.
    """
    first = questions.iloc[0]
    component = _select_largest(key_attribution, "attribution")
    strongest_input = _select_largest(inputs, "integrated_gradients")
    share = f"{format_component(component)} adds most, {_format_estimate(component, 'attribution', digits='.2f')}"
    gradient = _format_estimate(strongest_input, "integrated_gradients", digits=".2f")
    if len(questions) == 1:
        sentences = [f"{first['answer']!r} has probability {first['probability']:.2g}."]
        if first["prediction"] != first["answer"]:
            sentences.append(f"The model itself answers {first['prediction']!r}.")
        contrast = "" if pd.isna(first["contrast_token"]) else f" minus that of {first['contrast_token']!r}"
        sentences += [
            f"The logit of {first['key_token']!r}{contrast} is {first['key_logit']:.2f}, to which {share}.",
            f"By integrated gradients, the input token {strongest_input['token']!r} adds most, {gradient} nats.",
        ]
    else:
        sentences = [
            f"On average over {len(questions):,} questions, with 95% intervals: to the key token's logit, {share}.",
            f"By integrated gradients, the role {strongest_input['role']!r} adds most, {gradient} nats.",
        ]
    patched_count = int(questions["is_patched"].sum())
    for method in ("activation", "attribution"):
        if (patching["method"] == method).any():
            patch = _select_largest(select_outputs(patching[patching["method"] == method]), "recovered")
            recovered = _format_estimate(patch, "recovered", scale=100)
            sample = "" if patched_count == len(questions) else f" of {patched_count:,} questions"
            sentences.append(
                f"In {method} patching{sample}, {format_component(patch)} recovers most of any head or feed-forward "
                f"sublayer: {recovered} percent."
            )
            break
    if len(questions) > 1:
        sentences.append(describe_small_sample(patched_count or len(questions), "questions"))
    return " ".join(sentences).strip()


def _select_largest(table: pd.DataFrame, column: str) -> pd.Series:
    return table.iloc[int(table[column].argmax())]


def _format_estimate(row: pd.Series, column: str, **options: Any) -> str:
    return format_interval(row[column], row.get(f"{column}_low"), row.get(f"{column}_high"), **options)
