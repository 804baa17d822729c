"""Writes a round of a pruning run into the run directory, and reads it back to check it."""

import dataclasses

from etils import epath

from t5peek.checkpoints import native
from t5peek.checkpoints.huggingface import writer as huggingface_writer
from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.cli.options import Macros
from t5peek.common.errors import UserError
from t5peek.common.multihost import synchronize_errors
from t5peek.data.questions.metrics import get_normalizer
from t5peek.engine.compaction import compact
from t5peek.engine.loading import load
from t5peek.engine.model import Model
from t5peek.evaluation.metrics import SHORT_ANSWER_METRICS
from t5peek.reporting.content import ReportContent
from t5peek.reporting.formatting import describe_small_sample
from t5peek.runs.identity import Identity
from t5peek.runs.model_output import write_model_once
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.exporting.config import ExportOptions
from t5peek.studies.exporting.report import build_report
from t5peek.studies.exporting.round_quality import RoundQuality
from t5peek.studies.exporting.study import compare_models
from t5peek.studies.pruning.stored_run import PruningRun
from t5peek.tokenization.prompts import PLACEHOLDER

_WEIGHTS_PATHS = {"orbax": native.WEIGHTS_DIRECTORY, "huggingface": huggingface_writer.WEIGHTS_FILE}


class ExportCommand(Command[ExportOptions]):
    """`python -m t5peek.export`."""

    needs_answers = False
    writes_model = True

    def __init__(self, options: ExportOptions) -> None:
        if options.run is None:
            raise UserError("Set RUN to the directory of a prune run, as in --gin.RUN=runs/prune-...")
        self._pruning_run = PruningRun.open(options.run, options.method)
        if (ablation := self._pruning_run.ablation) != "zero":
            raise UserError(
                f"{options.run} has ABLATION={ablation}, which a model without the masked units cannot reproduce. "
                "Export a prune run that has ABLATION=zero."
            )
        self._quality = RoundQuality(self._pruning_run)
        round_index = self._quality.choose_round() if options.round is None else options.round
        self._round = self._pruning_run.get_round(round_index)
        if options.task is None:
            macros = self._pruning_run.macros
            options = options.replace_values(
                task=macros["TASK"],
                split=options.split or macros["SPLIT"],
                columns=options.columns or macros.get("COLUMNS"),
                metrics=options.metrics or macros.get("METRICS", SHORT_ANSWER_METRICS),
                max_answer_tokens=options.max_answer_tokens or macros["MAX_ANSWER_TOKENS"],
            )
        super().__init__(self._pruning_run.fill_model_options(options).replace_values(round=round_index))

    def get_macros(self) -> Macros:
        """Returns the options, and ANSWER_MATCHING, which the stored format has although it is not a macro here."""
        return super().get_macros() | {"ANSWER_MATCHING": None}

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Returns the pruning run's identity entry, after checking the model of `inputs` against it and the format."""
        if self.options.format == "huggingface":
            huggingface_writer.check_exportable(inputs.plan.config)
        return self._pruning_run.check_model(inputs.plan)

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Exports the round of `model`, and returns the report on it with the questions of `inputs`."""
        path = step_cache.directory.path
        with step_cache.measure_time("writing"):
            with synchronize_errors():
                refitted, mask = self._round.apply_to(model)
            write_model_once(step_cache.directory, lambda: compact(refitted, mask), self.options.format)
        normalize = get_normalizer(self._pruning_run.macros["ANSWER_MATCHING"], inputs.questions.normalize)
        questions = dataclasses.replace(inputs.questions, normalize=normalize)
        run_prompt = self._pruning_run.macros["PROMPT"] or inputs.plan.checkpoint.prompt_metadata.prompt or PLACEHOLDER
        comparison = compare_models(
            questions,
            original=model,
            refitted=refitted,
            mask=mask,
            exported=load(path, dtype=model.dtype, model_parallel=model.mesh.shape["model"]),
            is_held_out=self._quality.find_held_out(
                questions, self.options.task, model.text.replace_prompt(run_prompt)
            ),
            settings=self.options,
            step_cache=step_cache,
        )
        file_bytes = _count_bytes(path / _WEIGHTS_PATHS[self.options.format])
        return build_report(
            comparison, round_description=self._describe_round(), directory=str(path), file_bytes=file_bytes
        )

    def _describe_round(self) -> str:
        index = self._round.index
        return (
            f"Round {index} of {self._pruning_run.method}, without {1 - self._round.is_active.mean():.0%} of the "
            f"{self._round.unit_kind.name}, {self._quality.describe_round(index)}. "
            f"{describe_small_sample(self._quality.known_count, 'known answers')}"
        ).strip()


def _count_bytes(path: epath.Path) -> int:
    return sum(map(_count_bytes, path.iterdir())) if path.is_dir() else path.stat().length
