"""Runs `studies.edit_facts`, and writes the edited model and its log into the run directory."""

import dataclasses

from t5peek.checkpoints.huggingface import writer as huggingface_writer
from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.common.hashing import digest_json
from t5peek.common.multihost import broadcast_from_primary
from t5peek.common.storage import make_path
from t5peek.data.edits import load_edits
from t5peek.engine.model import Model
from t5peek.engine.process import release_freed_memory
from t5peek.reporting.content import ReportContent
from t5peek.runs.identity import Identity
from t5peek.runs.model_output import write_model_once
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.knowledge_editing.config import EditOptions
from t5peek.studies.knowledge_editing.edit_log import LOG_FILE, load_log
from t5peek.studies.knowledge_editing.plan import plan_edits
from t5peek.studies.knowledge_editing.report import build_report
from t5peek.studies.knowledge_editing.study import run_plan


class EditCommand(Command[EditOptions]):
    """`python -m t5peek.edit`."""

    writes_model = True

    def __init__(self, options: EditOptions) -> None:
        super().__init__(options)
        self._edits = [] if options.edits is None and options.remove else load_edits(options.edits, options.limit)

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Checks the edits against the model of `inputs`, and returns the digests of them, its log and the corpus."""
        if self.options.format == "huggingface":
            huggingface_writer.check_exportable(inputs.plan.config)
        log_path = make_path(inputs.plan.checkpoint.source) / LOG_FILE
        log = load_log(log_path if log_path.exists() else None)
        self._plan = plan_edits(inputs.plan, self._edits, log, self.options)
        edits = [dataclasses.astuple(dataclasses.replace(edit, origin="")) for edit in self._edits]
        return {
            "edits_digest": digest_json(edits),
            "edit_log_digest": digest_json(log.serialize().decode()),
            "corpus_digest": digest_json(self._plan.calibration.passages),
        }

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Edits `model`, writes the result, and returns the report on it."""
        result = run_plan(model, self._plan, self.options, step_cache)
        directory = step_cache.directory
        release_freed_memory()
        with step_cache.measure_time("writing"):
            # The log comes first, so that no interruption leaves a model without one.
            broadcast_from_primary(lambda: directory.write_file(LOG_FILE, result.log.serialize()))
            write_model_once(directory, lambda: result.model, self.options.format)
        return build_report(result, self._plan, str(directory.path))

    def get_report_metadata(self) -> dict[str, str]:
        """Returns the report's line on the edits."""
        source = self.options.edits or "the built-in ones"
        return {"Edits": f"{len(self._plan.edits):,} from {source}"} if self._edits else {}
