"""Reads the masks, refits and grades of a finished pruning run."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool

from t5peek.cli.options import Macros
from t5peek.common.constants import Ablation
from t5peek.common.errors import UserError
from t5peek.common.settings import Settings
from t5peek.common.step_cache import Arrays
from t5peek.engine.loading import ModelPlan
from t5peek.engine.model import Model
from t5peek.evaluation.metrics import Metric, get_task_metric
from t5peek.methods.ablation import Ablator, get_replacement_step_name
from t5peek.methods.importance.unit_vectors import build_mask
from t5peek.methods.refit import apply_refit
from t5peek.nn.masks import Mask
from t5peek.nn.sublayers import UNIT_KINDS, UnitKind
from t5peek.reporting.explorer import select_first_seed
from t5peek.reporting.tables import read_table
from t5peek.runs.digests import digest_checkpoint
from t5peek.runs.identity import Identity
from t5peek.runs.run_directory import RERUN_HINT, SUMMARY_FILE, RunDirectory
from t5peek.runs.step_cache import get_step_file, parse_step
from t5peek.studies.pruning.curves import get_primary_method, get_score_column
from t5peek.studies.pruning.pruner import get_refit_step_name
from t5peek.tokenization.limits import DEFAULT_MAX_INPUT_TOKENS


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrunedRound:
    """One round of a stored curve.

    Attributes:
        directory: The pruning run's directory.
        index: The round. 0 is the unpruned model.
        unit_kind: What the curve masks.
        is_active: `[units]`, the units that remain after the round.
        is_refitted: Whether the round has refitted weights.
        ablation: What replaced the masked units' outputs.
    """

    directory: RunDirectory
    index: int
    unit_kind: UnitKind
    is_active: Bool[np.ndarray, " units"]
    is_refitted: bool
    ablation: Ablation

    def apply_to(self, model: Model) -> tuple[Model, Mask]:
        """Returns `model` with the round's refit, and the round's mask. Raises `UserError` if the refit is lost."""
        mask = build_mask(model.config, self.unit_kind, self.is_active)
        if not self.is_refitted:
            return model, mask
        columns = self._read_step(get_refit_step_name(self.unit_kind, self.is_active))
        return apply_refit(model, mask, columns), mask

    def build_ablated_model(self, model: Model) -> Model:
        """Returns `model` as the round evaluated it: refitted, and with the masked units ablated."""
        refitted, mask = self.apply_to(model)
        ablation = "zero" if self.is_active.all() else self.ablation  # a run that masks nothing stores no replacements
        ablator = Ablator(refitted, ablation, lambda unit_kind: self._read_step(get_replacement_step_name(unit_kind)))
        zero_mask, interventions = ablator.convert_mask(mask)
        return refitted.intervene(mask=zero_mask, interventions=interventions)

    def _read_step(self, name: str) -> Arrays:
        step_file = get_step_file(name)
        try:
            return parse_step(self.directory.read_file(step_file))
        except Exception as error:  # damage causes any error of the zip or array parser
            path = self.directory.path
            raise UserError(
                f"{path / step_file} is missing or damaged. Delete {path / SUMMARY_FILE}. {RERUN_HINT}"
            ) from error


@dataclasses.dataclass(frozen=True)
class PruningRun:
    """One curve of a finished pruning run. Of a random curve, it gives the first seed's masks and grades.

    Attributes:
        directory: The run's directory.
        macros: The run's settings.
        method: The curve's name.
        rounds: The curve's rows of `curve.csv`, indexed by round.
    """

    directory: RunDirectory
    macros: Macros
    method: str
    rounds: pd.DataFrame

    @classmethod
    def open(cls, path: str, method: str | None) -> Self:
        """Opens the run that the macro RUN names.

        Args:
            path: The run's directory.
            method: One of its curves, or None for the first that is not random.

        Returns:
            That curve.

        Raises:
            UserError: `path` is not a finished pruning run, or has no such curve.
        """
        directory = RunDirectory(path)
        summary = directory.load_completed_summary("RUN", "prune", "curve.csv")
        curve = read_table("curve.csv", directory.read_file("curve.csv"))
        methods = list(curve["method"].unique())
        method = method or get_primary_method(curve)
        if method not in methods:
            raise UserError(f"{path} has no METHOD {method!r}. Use one of {', '.join(methods)}.")
        return cls(directory, summary["settings"], method, curve[curve["method"] == method].set_index("round"))

    @property
    def metric(self) -> Metric:
        """The run's task metric."""
        return get_task_metric(self.rounds.columns)

    @property
    def ablation(self) -> Ablation:
        """The run's ABLATION. A run from before that macro existed used `zero`."""
        return self.macros.get("ABLATION", "zero")

    @property
    def last_round(self) -> int:
        """The index of the curve's last round."""
        return int(self.rounds.index[-1])

    def fill_model_options[OptionsT: Settings](self, options: OptionsT) -> OptionsT:
        """Returns `options` with this curve's `method`, and the run's value for each unset option of the model."""
        names = ("model", "vocabulary", "prompt", "dtype")
        values = {name: getattr(options, name) or self.macros[name.upper()] for name in names}
        # A run of release 0.1.0 has no such macro, and used seqio's ids.
        values["tokenization"] = getattr(options, "tokenization", None) or self.macros.get("TOKENIZATION", "seqio")
        run_limit = self.macros.get("MAX_INPUT_TOKENS", DEFAULT_MAX_INPUT_TOKENS)
        values["max_input_tokens"] = max(dict(options)["max_input_tokens"], run_limit)
        return options.replace_values(method=self.method, **values)

    def check_model(self, plan: ModelPlan) -> Identity:
        """Returns this run's identity entry. Raises `UserError` unless `plan` is of the model that it pruned."""
        stored = self.directory.read_identity()
        assert stored is not None
        if not digest_checkpoint(plan.checkpoint).matches(stored.entries["checkpoint_digest"]):
            raise UserError(
                f"{plan.checkpoint.source} is not the model that {self.directory.path} pruned. Set MODEL to it."
            )
        return {"pruning_run_digest": stored.digest}

    def get_round(self, index: int) -> PrunedRound:
        """Returns the round `index`. Raises `UserError` if the curve has no such round."""
        if index not in self.rounds.index:
            raise UserError(
                f"{self.method} has no ROUND {index} in {self.directory.path}. Use one from 0 to {self.last_round}."
            )
        unit_kind = UNIT_KINDS[self.rounds["unit"].iloc[0]]
        pruned_round = self._read_rows(f"{unit_kind.name}.csv")["pruned_round"]
        return PrunedRound(
            directory=self.directory,
            index=int(index),
            unit_kind=unit_kind,
            is_active=(pruned_round.isna() | (pruned_round > index)).to_numpy(bool),
            is_refitted=bool(self.rounds["refit"][index]),
            ablation=self.ablation,
        )

    def read_grades(self) -> pd.DataFrame:
        """Returns each answer's score: a row for each evaluated (example, question), and a column a round."""
        predictions = self._read_rows("predictions.jsonl")
        return predictions.pivot(index=["example", "question"], columns="round", values=get_score_column(self.metric))

    def _read_rows(self, name: str) -> pd.DataFrame:
        return select_first_seed(read_table(name, self.directory.read_file(name)), self.method)
