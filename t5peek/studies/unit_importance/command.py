"""Runs `studies.importance` from the command line."""

from collections.abc import Mapping

import pandas as pd

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.cli.shared_inputs import compute_spacy_identity
from t5peek.data.entities import has_types
from t5peek.data.head_maps import read_maps
from t5peek.engine.loading import ModelPlan
from t5peek.engine.model import Model
from t5peek.methods.importance.unit_vectors import align_saved_maps
from t5peek.reporting.content import ReportContent
from t5peek.runs.digests import digest_maps
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.unit_importance.config import ImportanceOptions
from t5peek.studies.unit_importance.report import build_report
from t5peek.studies.unit_importance.study import importance, should_map_types


def compute_maps_identity(plan: ModelPlan, maps: Mapping[str, pd.DataFrame]) -> Identity:
    """Returns the identity entry of the saved `maps`. Raises `UserError` if one does not fit the model of `plan`."""
    pairs = zip(maps, align_saved_maps(plan, maps).values(), strict=True)
    return {"maps_digest": digest_maps({label: scores.tolist() for label, scores in pairs})}


class ImportanceCommand(Command[ImportanceOptions]):
    """`python -m t5peek.importance`."""

    evaluates = False

    def __init__(self, options: ImportanceOptions) -> None:
        super().__init__(options)
        self._maps = read_maps(options.maps)

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Returns the identity entries of the saved maps, and of the spaCy pipeline if `inputs` need one."""
        maps_identity = compute_maps_identity(inputs.plan, self._maps)
        needs_spacy = should_map_types(inputs.questions, self.options) and not has_types(inputs.questions)
        return maps_identity | compute_spacy_identity(self.options.spacy, is_needed=needs_spacy)

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on the scores of `model` on the questions of `inputs`."""
        result = importance(model, inputs.questions, maps=self._maps, step_cache=step_cache, settings=self.options)
        return build_report(result)
