"""Runs `studies.prune` from the command line, or `studies.roles` if `ROLES` is set."""

from typing import Any

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.data.head_maps import read_maps
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.pruning.config import PruneOptions
from t5peek.studies.pruning.report import build_report
from t5peek.studies.pruning.study import prune
from t5peek.studies.role_ablation.report import build_report as build_roles_report
from t5peek.studies.role_ablation.study import roles
from t5peek.studies.unit_importance.command import compute_maps_identity


class PruneCommand(Command[PruneOptions]):
    """`python -m t5peek.prune`."""

    def __init__(self, options: PruneOptions) -> None:
        super().__init__(options)
        self._maps = read_maps(options.maps)

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Returns the identity entry of the saved maps, after checking them against the model of `inputs`."""
        return {} if self.options.roles else compute_maps_identity(inputs.plan, self._maps)

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on pruning `model` with the questions of `inputs`."""
        keywords: dict[str, Any] = {
            "score_questions": inputs.secondary_questions,
            "step_cache": step_cache,
            "settings": self.options,
        }
        if self.options.roles:
            return build_roles_report(roles(model, inputs.questions, **keywords))
        return build_report(prune(model, inputs.questions, maps=self._maps, **keywords))
