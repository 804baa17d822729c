"""Runs `studies.amnesic` from the command line."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.cli.shared_inputs import compute_spacy_identity
from t5peek.common.constants import DEFAULT_MODEL, DEMO_TASK
from t5peek.data import Treebank, load_treebanks
from t5peek.data.entities import has_types
from t5peek.engine.batching import get_lengths
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.digests import digest_treebanks
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.amnesic_probing.config import DEFAULT_SENTENCE_MODEL, AmnesicOptions
from t5peek.studies.amnesic_probing.datasets import build_word_examples, list_supported_modes
from t5peek.studies.amnesic_probing.layer_names import list_grid_layers
from t5peek.studies.amnesic_probing.measurements import Property
from t5peek.studies.amnesic_probing.report import build_report
from t5peek.studies.amnesic_probing.study import amnesic, check_words


class AmnesicCommand(Command[AmnesicOptions]):
    """`python -m t5peek.amnesic`."""

    def __init__(self, options: AmnesicOptions) -> None:
        if not (options.sentences or options.task):
            options = options.replace_values(sentences=DEMO_TASK, task=DEMO_TASK if options.model else None)
        # Flan-T5 cannot fill in a sentinel, and T5 cannot answer questions, so the default model follows the input.
        default_model = DEFAULT_SENTENCE_MODEL if options.sentences else DEFAULT_MODEL
        super().__init__(options.replace_values(model=options.model or default_model))
        self._files = None if options.sentences == (DEMO_TASK,) else options.sentences
        self._treebanks: list[Treebank] = []
        if options.sentences:
            self._treebanks = load_treebanks(
                self._files, properties=options.properties, limit=options.limit, grammar=options.grammar
            )

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Checks the layers and the sentences against `inputs.plan`. Returns the sentences' and spaCy's digests."""
        options = self.options
        plan = inputs.plan
        list_grid_layers(options, plan.config)
        for treebank in self._treebanks:
            tokenizer = plan.text.required_tokenizer
            check_words(tokenizer, treebank)
            for mode in options.modes or list_supported_modes(tokenizer):
                examples, items, labels = build_word_examples(
                    treebank, inputs.plan.text, mode, max_words=options.words, seed=options.seed
                )
                plan.memory_planner.check_fits_in_memory(int(get_lengths(examples).sum(axis=1).max()), gradients=False)
                for name in labels:
                    Property(labels[name], items)  # raises UserError if there are too few labels
        needs_types = inputs.optional_questions is not None and not has_types(inputs.questions)
        spacy_identity = compute_spacy_identity(options.spacy, is_needed=needs_types)
        return {"sentences_digest": digest_treebanks(self._treebanks)} | spacy_identity

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on which properties of the sentences and the questions of `inputs` `model` uses."""
        questions = inputs.optional_questions
        return build_report(amnesic(model, self._treebanks, questions, step_cache=step_cache, settings=self.options))

    def get_report_metadata(self) -> dict[str, str]:
        """Returns the number and the source of the sentences, if there are any."""
        count = sum(len(treebank.sentences) for treebank in self._treebanks)
        source = ", ".join(self._files or ["the built-in, model-written grammar"])
        return {"Sentences": f"{count:,} from {source}"} if count else {}
