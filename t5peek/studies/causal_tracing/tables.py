"""Converts a fact's stored arrays to the tables of `TraceResult`, which describes their columns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from t5peek.common.step_cache import Arrays
from t5peek.data.questions.metrics import Normalizer, is_exact_match
from t5peek.engine.batching import TokenizedExample
from t5peek.evaluation.intervals import compute_t_interval
from t5peek.methods.activation_patching import State
from t5peek.nn.config import STACKS
from t5peek.studies.causal_tracing.peaks import PEAK_STATES, find_tied_rows, summarize_gains
from t5peek.studies.causal_tracing.tracer import get_effects
from t5peek.tokenization.tokenizer import Tokenizer

SUBJECT_ROLES = ("subject, earlier tokens", "subject, last token")
_INPUT_ROLES = ("before the subject", *SUBJECT_ROLES, "after the subject", "end token")
_ANSWER_ROLES = ("first answer token", "later answer tokens")
ROLES = (*_INPUT_ROLES, *_ANSWER_ROLES)
CELL_COLUMNS = ["stack", "state", "layer", "place"]
_HEAD_PREFIX = "head "


@dataclasses.dataclass(frozen=True)
class TracedExample:
    """One fact with its maps.

    Attributes:
        index: Among the questions.
        tokens: The target is the model's own answer.
        subject_positions: The input tokens that got noise.
        maps: From `FactTracer.compute_maps`.
        tokenizer: The model's.
    """

    index: int
    tokens: TokenizedExample
    subject_positions: range
    maps: Arrays
    tokenizer: Tokenizer

    def build_effect_table(self, method: str, peaks: pd.DataFrame) -> pd.DataFrame:
        """Returns a row for each restoration by `method`. An exact one that has more draws in `peaks` is from there."""
        parts = []
        for state, gains in get_effects(self.maps, method).items():
            layer_count, draw_count, index_count = gains.shape
            cell_gains = gains.astype(float).swapaxes(1, 2).reshape(-1, draw_count)
            summary = summarize_gains(cell_gains, self.maps["corrupted"], float(self.maps["clean"]))
            parts.append(self._label_cells(state, *np.divmod(range(layer_count * index_count), index_count), summary))
        table = pd.concat(parts).set_index(CELL_COLUMNS)
        if method == "exact":
            refined = peaks[peaks["draws"] > draw_count].set_index(CELL_COLUMNS)
            table.loc[refined.index, list(summary)] = refined[list(summary)]
        return table.reset_index().assign(method=method)[
            ["example", "method", *CELL_COLUMNS, "token", "role", *summary]
        ]

    def build_peak_table(self, peaks: Arrays) -> pd.DataFrame:
        """Returns a row for each candidate in `peaks`, the result of `measure_peaks`."""
        cells = peaks["cells"]
        gains = peaks["gains"]
        is_tied, is_tied_across_stacks = np.zeros((2, len(cells)), bool)
        parts = []
        leaders = []
        for state_index, state in enumerate(PEAK_STATES):
            rows = np.flatnonzero(cells[:, 0] == state_index)
            summary = summarize_gains(gains[rows], peaks["corrupted"], float(self.maps["clean"]))
            parts.append(self._label_cells(state, cells[rows, 1], cells[rows, 2], summary))
            remaining_rows = rows[np.isfinite(gains[rows, -1])]
            tied_rows = remaining_rows[find_tied_rows(gains[remaining_rows])]
            is_tied[tied_rows] = True
            if not state.is_per_head:
                leaders.append(tied_rows[0])
        is_tied_across_stacks[np.array(leaders)[find_tied_rows(gains[leaders])]] = True
        return pd.concat(parts).assign(is_tied=is_tied, is_tied_across_stacks=is_tied_across_stacks)

    def list_lens_rows(self, normalize: Normalizer) -> list[dict[str, Any]]:
        """Returns a row for each stack and layer. `normalize` is for comparing its text with the model's answer."""
        answer = self.tokenizer.decode(self.tokens.target)
        rows = []
        for stack in STACKS:
            for layer, token_ids in enumerate(self.maps[f"{stack} lens tokens"]):
                text = self.tokenizer.decode(token_ids)
                row: dict[str, Any] = {"example": self.index, "stack": stack, "layer": layer, "text": text}
                row["same_answer"] = is_exact_match(text, [answer], normalize)
                row["probability"] = float(np.exp(self.maps[f"{stack} lens log_probs"][layer]))
                rows.append(row)
        return rows

    def _label_cells(self, state: State, layers: np.ndarray, indices: np.ndarray, summary: Arrays) -> pd.DataFrame:
        """A decoder position is labelled with the token that it predicts."""
        if state.is_per_head:
            tokens = roles = [f"{_HEAD_PREFIX}{index}" for index in indices]
        elif state.stack == "encoder":
            subject = self.subject_positions
            role_starts = [subject.start, subject.stop - 1, subject.stop, len(self.tokens.inputs) - 1]
            tokens = self._get_token_labels(self.tokens.inputs, indices)
            roles = [_INPUT_ROLES[role] for role in np.searchsorted(role_starts, indices, side="right")]
        else:
            tokens = self._get_token_labels(self.tokens.target, indices)
            roles = [_ANSWER_ROLES[min(index, 1)] for index in indices]
        cells = {"example": self.index, "stack": state.stack, "state": state.name, "layer": layers, "place": indices}
        return pd.DataFrame({**cells, "token": tokens, "role": roles, **summary})

    def _get_token_labels(self, token_ids: Sequence[int], indices: np.ndarray) -> list[str]:
        labels = self.tokenizer.get_token_labels(token_ids)
        return [labels[index] for index in indices]


def build_average_table(effects: pd.DataFrame) -> pd.DataFrame:
    """Averages `effects` by role: first within each question, so that every question has the same weight."""
    if effects.empty:
        return pd.DataFrame()
    keys = ["method", "stack", "state", "layer", "role"]
    by_question = effects.groupby([*keys, "example"], sort=False)[["probability", "recovered"]].mean()
    rows = [
        (*key, len(group), group["probability"].mean(), *compute_t_interval(group["recovered"].to_numpy()))
        for key, group in by_question.groupby(keys, sort=False)
    ]
    table = pd.DataFrame(rows, columns=[*keys, "count", "probability", "recovered", "recovered_low", "recovered_high"])
    indices = [ROLES.index(role) if role in ROLES else int(role.removeprefix(_HEAD_PREFIX)) for role in table["role"]]
    return table.assign(place=indices)
