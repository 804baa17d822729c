"""Builds the result tables from the questions' steps. Input tokens of several questions are grouped by role."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from t5peek.engine.model import Model
from t5peek.evaluation.intervals import compute_t_interval, to_columns
from t5peek.methods.attribution.components import Component
from t5peek.methods.attribution.direct import find_promoted_tokens, list_direct_components
from t5peek.methods.contrast_pairs import normalize_metric
from t5peek.studies.explanation.config import ExplanationSettings
from t5peek.studies.explanation.pairs import ROLES
from t5peek.studies.explanation.steps import Explanation, list_sweeps
from t5peek.tokenization.sentinels import decode_answer, locate_answer

COMPONENT_COLUMNS = ["sublayer", "layer", "head"]
TOKEN_MEASURES = {  # titles, by column
    "integrated_gradients": "Integrated gradients",
    "gradient_x_input": "Gradient times input",
    "cross_attention": "Direct, through cross-attention",
}
INTERVENTIONS = "interventions"  # the `sublayer` of the share that a model's standing interventions add to the stream
_INDEX_TYPES = {"layer": "Int64", "head": "Int64", "position": "Int64"}


def average_rows(rows: pd.DataFrame, keys: list[str], columns: list[str]) -> pd.DataFrame:
    """Averages over questions.

    Args:
        rows: At most one for each question and value of `keys`. A column `weight` makes the means weighted.
        keys: The columns that identify a group, and may have missing values.
        columns: Those to average.

    Returns:
        One row for each group in order of appearance, with `count`, and each of `columns` with its 95% interval.
    """
    groups = rows.groupby(keys, dropna=False, sort=False).ngroup().to_numpy()
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    values = rows[columns].to_numpy(float)
    weights = rows["weight"].to_numpy() if "weight" in rows else np.ones(len(rows))
    means = []
    for indices in members:
        relative_weights = weights[indices, None] / weights[indices].mean()
        mean = (relative_weights * values[indices]).mean(axis=0)
        linearized = mean + relative_weights * (values[indices] - mean)  # the delta method for a ratio of means
        estimates = dict(zip(columns, map(compute_t_interval, linearized.T), strict=True))
        means.append({"count": len(indices)} | to_columns(estimates))
    first_rows = rows[keys].iloc[[indices[0] for indices in members]]
    return pd.concat([first_rows.reset_index(drop=True), pd.DataFrame(means)], axis=1)


class TableBuilder:
    """Each method returns the table of `ExplanationResult` that it is named after.

    Args:
        model: The explained model.
        explanations: One for each question.
        settings: Those that the steps were computed with.
    """

    def __init__(self, model: Model, explanations: Sequence[Explanation], settings: ExplanationSettings) -> None:
        self._model = model
        self._explanations = explanations
        self._settings = settings
        self._tokenizer = model.text.required_tokenizer
        self._is_single = len(explanations) == 1
        self._input_keys = ["position", "token", "role"] if self._is_single else ["role"]

    def build_questions(self) -> pd.DataFrame:
        """Returns one row for each question."""
        rows = []
        for explanation in self._explanations:
            question, direct, tokens, patching = explanation
            pair = question.pair
            contrast_id = question.contrast_ids.get(question.key_position)
            metric_change = float(tokens["metric"] - tokens["baseline_metric"])
            row = {
                "example": question.index,
                "question": question.question,
                "prediction": question.prediction,
                "answer": self._decode_target(pair.clean, pair.answer),
                "contrast": self._decode_target(pair.clean, pair.contrast) if pair.contrast else None,
                "probability": np.exp(direct["answer_log_probs"].sum()),
                "metric": float(tokens["metric"]),
                "key_position": question.key_position,
                "key_token": self._tokenizer.get_token_labels(pair.answer)[question.key_position],
                "contrast_token": None if contrast_id is None else self._tokenizer.get_token_labels([contrast_id])[0],
                "key_logit": float(direct["explained_logits"][question.key_position]),
                "baseline_metric": float(tokens["baseline_metric"]),
                "integration_error": float(tokens["integrated_gradients"].sum()) - metric_change,
                "integration_steps": int(tokens["step_count"]),
                "corrupted_question": question.corrupted_question,
                "corrupted_metric": float(patching["corrupted"]) if patching else np.nan,
                "is_patched": explanation.is_patched,
            }
            rows.append(row)
        return pd.DataFrame(rows)

    def build_predictions(self) -> pd.DataFrame:
        """Returns one row for each question, answer token and rank."""
        tables = []
        for question, direct, *_ in self._explanations:
            positions, ranks = np.indices(direct["top_ids"].shape).reshape(2, -1)
            table = {
                "example": question.index,
                "position": positions,
                "answer_token": np.array(self._tokenizer.get_token_labels(question.pair.answer))[positions],
                "answer_probability": np.exp(direct["answer_log_probs"])[positions],
                "explained_logit": direct["explained_logits"][positions],
                "rank": ranks + 1,
                "token": self._tokenizer.get_token_labels(direct["top_ids"].ravel().tolist()),
                "token_id": direct["top_ids"].ravel(),
                "probability": np.exp(direct["top_log_probs"]).ravel(),
            }
            tables.append(pd.DataFrame(table))
        return pd.concat(tables, ignore_index=True)

    def build_logit_attribution(self, *, is_key_only: bool = False) -> pd.DataFrame:
        """Returns one row for each component and answer position, or with `is_key_only` for each component."""
        components = _describe_components(list_direct_components(self._model.config))[COMPONENT_COLUMNS]
        has_interventions = bool(self._model.standing_interventions)
        if has_interventions:
            components = components.reindex(range(len(components) + 1)).fillna({"sublayer": INTERVENTIONS})
        tables = []
        for question, direct, *_ in self._explanations:
            shares = direct["components"]
            if has_interventions:
                shares = np.vstack([shares, direct["explained_logits"] - shares.sum(axis=0)])
            positions = [question.key_position] if is_key_only else range(shares.shape[1])
            tables += [components.assign(position=position, attribution=shares[:, position]) for position in positions]
        keys = COMPONENT_COLUMNS if is_key_only else [*COMPONENT_COLUMNS, "position"]
        return average_rows(pd.concat(tables), keys, ["attribution"])

    def build_token_attribution(self) -> pd.DataFrame:
        """Returns one row for each question and input token."""
        tables = [
            self._describe_inputs(explanation).assign(
                integrated_gradients=explanation.tokens["integrated_gradients"],
                gradient_x_input=explanation.tokens["gradient_x_input"],
                cross_attention=explanation.direct["input_tokens"].sum(axis=(0, 1)),
            )
            for explanation in self._explanations
        ]
        return pd.concat(tables, ignore_index=True)

    def build_role_attribution(self, token_attribution: pd.DataFrame) -> pd.DataFrame:
        """Returns one row for each role in `token_attribution`."""
        sums = token_attribution.groupby(["example", "role"], as_index=False)[list(TOKEN_MEASURES)].sum()
        return average_rows(_sort_by_role(sums), ["role"], list(TOKEN_MEASURES))

    def build_cross_attribution(self) -> pd.DataFrame:
        """Returns one row for each cross-attention head and input token or role."""
        keys = ["layer", "head", *self._input_keys]
        tables = []
        for explanation in self._explanations:
            shares = explanation.direct["input_tokens"]
            layers, heads, positions = np.indices(shares.shape).reshape(3, -1)
            table = self._describe_inputs(explanation).iloc[positions]
            attention = explanation.direct["attention"].ravel()
            table = table.assign(layer=layers, head=heads, attribution=shares.ravel(), attention=attention)
            tables.append(table.groupby(keys, as_index=False, sort=False)[["attribution", "attention"]].sum())
        rows = pd.concat(tables)
        return average_rows(rows if self._is_single else _sort_by_role(rows), keys, ["attribution", "attention"])

    def build_neurons(self) -> pd.DataFrame:
        """Returns one row for each of the neurons with the largest mean share."""
        top_k = self._settings.top_k
        means = sum(explanation.direct["neurons"].astype(float) for explanation in self._explanations)
        order = np.argsort(-np.ravel(means), kind="stable")
        order = order[np.ravel(means)[order] != 0][:top_k]  # a masked or pruned neuron has no share
        if not order.size:
            return pd.DataFrame(columns=["layer", "neuron", "attribution"])
        layers, neurons = np.divmod(order, self._model.config.d_ff)
        tables = [
            pd.DataFrame({"layer": layers, "neuron": neurons}).assign(
                attribution=explanation.direct["neurons"][layers, neurons],
                activation=explanation.direct["neuron_activations"][layers, neurons],
            )
            for explanation in self._explanations
        ]
        table = average_rows(pd.concat(tables), ["layer", "neuron"], ["attribution", "activation"])
        signs = np.where(table["activation"] < 0, -1.0, 1.0)
        token_ids = find_promoted_tokens(self._model, layers, neurons, signs, top_k).tolist()
        return table.assign(promoted_tokens=[" ".join(self._tokenizer.get_token_labels(row)) for row in token_ids])

    def build_patching(self) -> pd.DataFrame:
        """Returns one row for each method, receiver and patched component. It is empty if nothing was patched."""
        keys = ["method", "receiver", *COMPONENT_COLUMNS, "position", *(["token"] if self._is_single else []), "role"]
        tables = []
        for explanation in self._explanations:
            if explanation.is_patched:
                rows = self._list_patching_rows(explanation)
                groups = rows.groupby(keys, as_index=False, sort=False, dropna=False)
                tables.append(groups[["recovered", "weight"]].mean())
        if not tables:
            return pd.DataFrame(columns=[*keys, "count", "recovered", "recovered_low", "recovered_high"])
        return average_rows(pd.concat(tables), keys, ["recovered"])

    def _list_patching_rows(self, explanation: Explanation) -> pd.DataFrame:
        question, _, _, patching = explanation
        pair = question.pair
        target_ids = [*pair.answer, *pair.contrast[len(pair.answer) :]]
        rows = pd.concat(
            [
                _describe_components(sweep.components).assign(
                    method=sweep.method, receiver=sweep.receiver or "", metric=patching[sweep.key]
                )
                for sweep in list_sweeps(self._model.config, pair, self._settings)
            ],
            ignore_index=True,
        )
        rows = rows.assign(token="", role="", weight=float(abs(patching["clean"] - patching["corrupted"])))
        is_input = rows["sublayer"] == "encoder_residual"
        is_target = rows["sublayer"] == "decoder_residual"
        for is_selected, column, labels in (
            (is_input, "token", self._tokenizer.get_token_labels(pair.corrupted)),
            (is_input, "role", question.corrupted_roles),
            (is_target, "token", self._tokenizer.get_token_labels(target_ids)),
        ):
            rows.loc[is_selected, column] = [labels[position] for position in rows.loc[is_selected, "position"]]
        if not self._is_single:
            rows["position"] = rows["position"].mask(is_input)
        recovered = normalize_metric(rows["metric"], clean=patching["clean"], corrupted=patching["corrupted"])
        return rows.assign(recovered=recovered)

    def _decode_target(self, input_ids: Sequence[int], target: Sequence[int]) -> str:
        return decode_answer(self._tokenizer, locate_answer(self._tokenizer, input_ids, target).ids, input_ids)

    def _describe_inputs(self, explanation: Explanation) -> pd.DataFrame:
        question = explanation.question
        labels = self._tokenizer.get_token_labels(question.pair.clean)
        columns: dict[str, Any] = {"example": question.index, "position": range(len(labels))}
        return pd.DataFrame(columns | {"token": labels, "role": question.roles})


def _describe_components(components: Sequence[Component]) -> pd.DataFrame:
    rows = [
        (site.sublayer if position is None else f"{site.stack}_residual", site.layer, head, position)
        for site, head, position in components
    ]
    return pd.DataFrame(rows, columns=[*COMPONENT_COLUMNS, "position"]).astype(_INDEX_TYPES)


def _sort_by_role(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("role", key=lambda roles: roles.map(ROLES.index), kind="stable")
