"""Changes or erases facts, and measures on other questions what else changed."""

import dataclasses
import os

import jax
import pandas as pd

from t5peek.common.constants import ModelFormat
from t5peek.common.errors import UserError
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.common.storage import make_path, write_atomically
from t5peek.data.edits import EditSource, load_edits
from t5peek.engine.model import Model, check_model
from t5peek.engine.saving import save
from t5peek.studies.knowledge_editing.config import EditSettings
from t5peek.studies.knowledge_editing.edit_log import LOG_FILE, EditLog, LogSource, load_log
from t5peek.studies.knowledge_editing.editing import apply_edits, choose_layer, remove_edits
from t5peek.studies.knowledge_editing.evaluation import answer_probes, grade_answers, tabulate_metrics
from t5peek.studies.knowledge_editing.plan import EditPlan, plan_edits
from t5peek.studies.knowledge_editing.probes import LOCALITY_KINDS


@dataclasses.dataclass(frozen=True)
class EditResult:
    """The result of `edit_facts`.

    Attributes:
        model: The model that the first method edited.
        log: Its edits, with the earlier ones. Pass it as `log` to edit `model` again.
        metrics: One row for each `method` and `metric`, with `count`, `successes`, and `value` from 0 to 100 with
            `value_low` and `value_high`.
        answers: One row for each `method` and `question`, with `edit`, `kind`, `built_in`, the answers `before`,
            `after` and `expected`, and the `metric` toward which its `success` counts.
    """

    model: Model
    log: EditLog
    metrics: pd.DataFrame
    answers: pd.DataFrame

    @property
    def failed(self) -> pd.DataFrame:
        """The rows of `answers` in which an edited question or a paraphrase does not get the intended answer."""
        return self._select_failures(is_locality=False)

    @property
    def changed(self) -> pd.DataFrame:
        """The rows of `answers` that changed by accident."""
        return self._select_failures(is_locality=True)

    def save(self, directory: str | os.PathLike, *, format: ModelFormat = "orbax") -> None:
        """Saves the model, as `t5peek.save` does, with its log beside it.

        Args:
            directory: A new or empty directory, local or `gs://`.
            format: `orbax` or `huggingface`.
        """
        save(self.model, directory, format=format)
        if jax.process_index() == 0:
            write_atomically(make_path(directory) / LOG_FILE, self.log.serialize())

    def _select_failures(self, *, is_locality: bool) -> pd.DataFrame:
        has_failed = ~self.answers["success"].fillna(True)
        is_selected = has_failed & (self.answers["kind"].isin(LOCALITY_KINDS) == is_locality)
        return self.answers[is_selected].drop(columns=["metric", "success"]).reset_index(drop=True)


@expand_settings(EditSettings)
def edit_facts(
    model: Model,
    edits: EditSource | None = None,
    *,
    log: LogSource = None,
    step_cache: StepCache | None = None,
    settings: EditSettings,
) -> EditResult:
    """Changes what a model answers to some questions and their paraphrases.

    Args:
        model: It is left unchanged.
        edits: A file, a DataFrame, or a list of dictionaries or of `(question, subject, new_answer)` tuples. An empty
            new answer erases the fact. By default a few built-in edits, or none with `remove`.
        log: If `model` was edited before, that result's `log` or the directory that it was saved in. Its edits are
            then protected, evaluated again, and can be removed.
        step_cache: Stores finished steps. The command line passes one.

    Returns:
        The edited model, its log and the evaluation.
    """
    check_model(model)
    if model.standing_interventions:
        raise UserError(
            "Edits change weights, so they cannot depend on the mask and interventions of model.intervene. Edit "
            "model.remove_interventions(), after t5peek.compact if it should lack the masked units."
        )
    new_edits = [] if edits is None and settings.remove else load_edits(edits)
    plan = plan_edits(model, new_edits, load_log(log), settings)
    return run_plan(model, plan, settings, step_cache or StepCache())


def run_plan(model: Model, plan: EditPlan, settings: EditSettings, step_cache: StepCache) -> EditResult:
    """Returns the result of `plan` on `model` under each method of `settings`, in steps that `step_cache` stores."""
    base_model = remove_edits(model, plan)
    before = answer_probes(model, plan, "before", step_cache)
    layer = choose_layer(base_model, plan, settings, step_cache) if plan.edits else None
    tables: list[pd.DataFrame] = []
    # The first method runs last, so that only one edited model is in memory at a time.
    for method in reversed(settings.methods if plan.edits else settings.methods[:1]):
        edited, log = base_model, plan.log
        if layer is not None:
            edited, log = apply_edits(base_model, plan, method, layer, settings, step_cache)
        table = grade_answers(plan, log, before, answer_probes(edited, plan, f"after-{method}", step_cache, before))
        table.insert(0, "method", method)
        tables.insert(0, table)
    answers = pd.concat(tables, ignore_index=True)
    return EditResult(edited, log, tabulate_metrics(answers), answers)
