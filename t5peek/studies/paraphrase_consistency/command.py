"""Runs `studies.consistency` on a model or on a pruning run's rounds, or scores a file of predictions."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.cli.shared_inputs import RelationInputs
from t5peek.common.constants import DEFAULT_MODEL
from t5peek.common.multihost import synchronize_errors
from t5peek.common.progress import logger
from t5peek.data.relations import read_predictions
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.digests import digest_predictions
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.paraphrase_consistency.config import ConsistencyOptions
from t5peek.studies.paraphrase_consistency.metrics import estimate_mean, tabulate_changes
from t5peek.studies.paraphrase_consistency.report import build_pruning_report, build_report
from t5peek.studies.paraphrase_consistency.study import consistency, score_predictions
from t5peek.studies.pruning.stored_run import PruningRun


class ConsistencyCommand(Command[ConsistencyOptions]):
    """`python -m t5peek.consistency`."""

    def __init__(self, options: ConsistencyOptions) -> None:
        self._pruning_run = PruningRun.open(options.run, options.method) if options.run else None
        if options.predictions:
            super().__init__(options.replace_values(model=None))
            self._file_result = score_predictions(read_predictions(options.predictions), settings=options)
            return
        if self._pruning_run:
            super().__init__(self._pruning_run.fill_model_options(options))
            round_indices = sorted({0, *(options.rounds or self._pruning_run.rounds.index)})
            self._rounds = [self._pruning_run.get_round(index) for index in round_indices]
        else:
            super().__init__(options.replace_values(model=options.model or DEFAULT_MODEL))
        self._relation_inputs = RelationInputs(options, names=options.relations, limit=options.limit)

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Returns the identity entries of the predictions, or of the relations and the pruning run."""
        if self.options.predictions:
            return {"predictions_digest": digest_predictions(self._file_result.predictions)}
        identity = self._relation_inputs.check_inputs(inputs)
        return identity | self._pruning_run.check_model(inputs.plan) if self._pruning_run else identity

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on the file of predictions, on `model`, or on each of its pruned rounds."""
        if self.options.predictions:
            return build_report(self._file_result)
        relations = self._relation_inputs.relations
        if not self._pruning_run:
            return build_report(consistency(model, relations, step_cache=step_cache, settings=self.options))
        facts_by_round = {}
        for pruned_round in self._rounds:
            with synchronize_errors():
                ablated = pruned_round.build_ablated_model(model)
            name = f"round{pruned_round.index}"
            result = consistency(ablated, relations, step_cache=step_cache, name=name, settings=self.options)
            facts_by_round[pruned_round.index] = result.facts
            mean = estimate_mean(result.facts, "consistency")
            logger.info(f"round {pruned_round.index}: consistency {mean.value:.1f}")
        rounds = tabulate_changes(facts_by_round, "round")
        rounds.insert(1, "fraction", [1 - pruned_round.is_active.mean() for pruned_round in self._rounds])
        return build_pruning_report(result, rounds)

    def get_report_metadata(self) -> dict[str, str]:
        """Returns the report's lines on the predictions, or on the relations and the pruning run."""
        if self.options.predictions:
            return {"Predictions": f"{len(self._file_result.predictions):,} from {self.options.predictions}"}
        if self._pruning_run:
            return self._relation_inputs.metadata | {"Pruning": f"{self._pruning_run.method} in {self.options.run}"}
        return self._relation_inputs.metadata
