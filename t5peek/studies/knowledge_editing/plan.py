"""Everything about an editing run that can be checked and decided without the weights."""

import dataclasses
from collections.abc import Sequence

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.data.edits import Edit
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model_spec import ModelSpec
from t5peek.evaluation.examples import check_examples_fit
from t5peek.methods.editing.examples import SubjectExample
from t5peek.methods.editing.neurons import RECTIFIERS
from t5peek.methods.editing.statistics import Calibration
from t5peek.studies.knowledge_editing.config import EditSettings
from t5peek.studies.knowledge_editing.edit_log import EditLog, LogEntry
from t5peek.studies.knowledge_editing.probes import Probe, build_probes
from t5peek.studies.knowledge_editing.tokens import (
    build_calibration,
    get_question_key,
    read_corpus_tokens,
    tokenize_edit,
    tokenize_edits,
)


@dataclasses.dataclass(frozen=True)
class EditPlan:
    """The result of `plan_edits`.

    Attributes:
        edits: The valid new edits, by the id that they get in the log.
        examples: The token ids of those and of the logged edits that stay in effect, by id.
        log: The model's log, in which `removed` are no longer active.
        removed: The logged edits that `remove` names or that a new edit of the same question replaces.
        probes: The questions to evaluate.
        calibration: The text for statistics.
    """

    edits: dict[int, Edit]
    examples: dict[int, SubjectExample]
    log: EditLog
    removed: list[LogEntry]
    probes: list[Probe]
    calibration: Calibration


def plan_edits(model: ModelSpec, edits: Sequence[Edit], log: EditLog, settings: EditSettings) -> EditPlan:
    """Checks `edits` and `settings` against `model` and its `log`, and raises `UserError` for the first problem."""
    config, text = model.config, model.text
    if settings.layer is not None and settings.layer >= config.encoder_layers:
        raise UserError(
            f"{spell_setting('layer')}={settings.layer} is not in the encoder. Use 0 to {config.encoder_layers - 1}."
        )
    if "neurons" in settings.methods and config.activation not in RECTIFIERS:
        raise UserError(
            f"Added neurons need an activation like ReLU, and this model has {config.activation}. "
            f"Set {spell_setting('methods')} to memit."
        )
    requested = log.select_removable(settings.remove)
    log = log.deactivate(requested)
    valid_edits = tokenize_edits(text, edits, settings)
    first_id = max((entry.id for entry in log.entries), default=0) + 1
    new_edits = dict(enumerate(valid_edits.values(), first_id))
    examples = dict(enumerate(valid_edits, first_id))
    if examples:
        tokenized = [TokenizedExample(example.inputs, example.target) for example in examples.values()]
        check_examples_fit(model, tokenized, gradients=True)

    new_keys = {get_question_key(text, example.inputs) for example in examples.values()}
    replaced = []
    for entry in log.active_entries:
        try:
            example = tokenize_edit(text, entry.question, entry.subject, entry.new_answer)
        except UserError as error:
            raise UserError(f"Edit {entry.id} of the model's log: {error}") from None
        if get_question_key(text, example.inputs) in new_keys:
            replaced.append(entry)
        else:
            examples[entry.id] = example
    log = log.deactivate(replaced)
    probes = build_probes(text, new_edits, log.active_entries, requested)
    calibration = build_calibration(text, read_corpus_tokens(text, settings))
    return EditPlan(new_edits, examples, log, requested + replaced, probes, calibration)
