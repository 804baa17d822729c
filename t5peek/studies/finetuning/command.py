"""Runs `studies.finetune` from the command line."""

from t5peek.checkpoints.native import CHECKPOINTS_DIRECTORY
from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs, QuestionSpec
from t5peek.cli.shared_inputs import RelationInputs, compute_spacy_identity
from t5peek.data.corpus.reader import read_passages
from t5peek.data.sources import is_task_name
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.digests import digest_texts
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.finetuning.config import FinetuneOptions
from t5peek.studies.finetuning.report import build_report
from t5peek.studies.finetuning.study import finetune


class FinetuneCommand(Command[FinetuneOptions]):
    """`python -m t5peek.finetune`."""

    trains = True
    writes_model = True

    def __init__(self, options: FinetuneOptions) -> None:
        if options.objective == "text_to_text" and is_task_name(options.train_task or options.task):
            options = options.replace_values(train_split=options.train_split or "train")
        super().__init__(options)
        self._passages = read_passages(options.corpus, options.text_field) if options.corpus else None
        self._relation_inputs = self._train_relation_inputs = None
        if options.objective == "consistency":
            self._relation_inputs = RelationInputs(options, names=options.relations, limit=options.limit)
        if options.train_relations:
            self._train_relation_inputs = RelationInputs(options, names=options.train_relations, limit=options.limit)

    def get_secondary_questions(self) -> QuestionSpec:
        """Returns the options that select the training questions."""
        return QuestionSpec(self.options.train_task, self.options.train_split, self.options.train_limit)

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Returns the identity entries of the corpus, the spaCy pipeline and the relations."""
        identity: Identity = {"corpus_digest": digest_texts(self._passages or ())}
        needs_spacy = self.options.objective == "salient_span_masking"
        identity |= compute_spacy_identity(self.options.spacy, is_needed=needs_spacy)
        if self._relation_inputs:
            identity |= self._relation_inputs.check_inputs(inputs)
        if self._train_relation_inputs:
            identity |= self._train_relation_inputs.check_inputs(inputs, "training_relations_digest")
        return identity

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Trains `model`, with checkpoints in the run directory, and returns the report."""
        result = finetune(
            model,
            inputs.questions,
            train_questions=inputs.secondary_questions,
            corpus=self._passages,
            relations=self._relation_inputs and self._relation_inputs.relations,
            train_relations=self._train_relation_inputs and self._train_relation_inputs.relations,
            checkpoints=step_cache.directory.path / CHECKPOINTS_DIRECTORY,
            step_cache=step_cache,
            settings=self.options,
        )
        return build_report(result, str(step_cache.directory.path))

    def get_report_metadata(self) -> dict[str, str]:
        """Returns the report's lines on the relations."""
        return self._relation_inputs.metadata if self._relation_inputs else {}
