"""Applies a plan to a model with one method, and extends the model's log."""

import math

import numpy as np

from t5peek.common.step_cache import Arrays, StepCache
from t5peek.engine.model import Model
from t5peek.methods.editing.baselines import apply_finetuning, apply_memit
from t5peek.methods.editing.gates import GateFitter
from t5peek.methods.editing.neurons import (
    NEURONS_PER_EDIT,
    NeuronFitter,
    add_neurons,
    measure_output_norms,
    remove_neurons,
)
from t5peek.methods.editing.statistics import load_input_statistics
from t5peek.studies.knowledge_editing.config import EditMethod, EditSettings
from t5peek.studies.knowledge_editing.edit_log import EditLog, LogEntry
from t5peek.studies.knowledge_editing.plan import EditPlan


def remove_edits(model: Model, plan: EditPlan) -> Model:
    """Returns `model` without the neurons of the edits that `plan` removes."""
    plan.log.check_neurons(model, plan.removed)
    for layer in sorted({entry.layer for entry in plan.removed if entry.neurons}):
        indices = [index for entry in plan.removed if entry.layer == layer for index in entry.neurons]
        model = remove_neurons(model, layer, indices)
    return model


def choose_layer(model: Model, plan: EditPlan, settings: EditSettings, step_cache: StepCache) -> int:
    """Returns the encoder layer to edit. Only the calibration questions of `plan` are used to choose it."""
    if settings.layer is not None:
        return settings.layer
    if plan.log.entries:  # an edit in an earlier layer would change the states that the existing gates read
        return min(plan.log.entries[-1].layer, model.config.encoder_layers - 1)
    layer_count = model.config.encoder_layers
    layers = range(layer_count - math.ceil(layer_count / 3), layer_count)

    def measure_separations() -> Arrays:
        statistics = load_input_statistics(model, plan.calibration, layers)
        return {"separations": np.array([GateFitter(statistics[layer]).relation_separation for layer in layers])}

    return layers[step_cache.get_or_compute("layer", measure_separations, phase="statistics")["separations"].argmax()]


def apply_edits(
    model: Model, plan: EditPlan, method: EditMethod, layer: int, settings: EditSettings, step_cache: StepCache
) -> tuple[Model, EditLog]:
    """Returns `model` with the new edits of `plan`, applied by `method` in `layer`, and the extended log."""
    # In order of content, so that the order of the file changes no weight.
    ids = sorted(plan.edits, key=lambda edit_id: plan.examples[edit_id].inputs)
    examples = [plan.examples[edit_id] for edit_id in ids]
    details: dict[int, dict] = {edit_id: {} for edit_id in ids}
    if method == "neurons":
        earlier_examples = [plan.examples[entry.id] for entry in plan.log.active_entries]
        fitter = NeuronFitter(
            model, layer, plan.calibration, examples, earlier_examples, settings.threshold, settings.max_steps
        )
        indices = _find_free_index(model, plan.log, layer) + np.arange(NEURONS_PER_EDIT * len(ids))
        edited = add_neurons(model, layer, indices, fitter.fit_weights(step_cache))
        norms = measure_output_norms(edited, layer)
        for edit_id, neurons in zip(ids, indices.reshape(len(ids), -1).tolist(), strict=True):
            details[edit_id] = {"neurons": neurons, "output_norm": float(norms[neurons[0]])}
    elif method == "memit":
        edited = apply_memit(
            model,
            examples,
            range(max(layer + 1 - settings.memit_layers, 0), layer + 1),
            calibration=plan.calibration,
            preservation_weight=settings.memit_weight,
            max_steps=settings.max_steps,
            step_cache=step_cache,
        )
    else:
        edited = apply_finetuning(
            model,
            examples,
            layer,
            max_change=settings.finetune_limit,
            max_steps=settings.max_steps,
            step_cache=step_cache,
        )
    entries = [
        LogEntry(
            id=edit_id,
            question=edit.question,
            subject=edit.subject,
            new_answer=edit.new_answer or settings.erased_answer,
            erased=not edit.new_answer,
            method=method,
            layer=layer,
            **details[edit_id],
        )
        for edit_id, edit in plan.edits.items()
    ]
    return edited, EditLog((*plan.log.entries, *entries))


def _find_free_index(model: Model, log: EditLog, layer: int) -> int:
    """Earlier edits leave unused neurons at the end of the layer, which are filled before it is widened again."""
    logged_indices = [index for entry in log.entries for index in entry.neurons]
    if not logged_indices:
        return model.config.d_ff
    last_used = np.flatnonzero(measure_output_norms(model, layer)).max(initial=0)
    return min(max(*logged_indices, int(last_used)) + 1, model.config.d_ff)
