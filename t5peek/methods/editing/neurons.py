"""Edits by adding two ordinary feed-forward neurons for each edit, whose difference is a step function of its gate."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from t5peek.common.step_cache import Arrays, StepCache
from t5peek.engine.compaction import select_units
from t5peek.engine.model import Model
from t5peek.methods.editing.examples import SubjectExample
from t5peek.methods.editing.gates import Gate, GateFitter
from t5peek.methods.editing.states import (
    ENCODER_FF,
    States,
    get_site,
    get_weight_name,
    normalize_states,
    read_encoder_states,
    read_sublayer_inputs,
    read_weight,
)
from t5peek.methods.editing.statistics import Calibration, InputStatistics, load_input_statistics
from t5peek.methods.editing.values import EDITS_PER_STEP, ValueProblem, optimize_values
from t5peek.nn.sublayers import NEURONS, SublayerId, list_sublayers
from t5peek.nn.units import get_unit_indices

NEURONS_PER_EDIT = 2
RECTIFIERS = ("relu", "gelu", "gelu_exact", "quick_gelu", "silu", "mish", "hardswish")  # ReLU, far from zero

_GAIN = 16.0  # moves the neurons' inputs to where every one of `RECTIFIERS` is ReLU
_MARGIN = 0.15  # between the threshold and the score of a state that must be rejected
_OTHER_TOKEN_LIMIT = -0.55  # far below the threshold, because the sample must stand for all unseen tokens
_SAME_SUBJECT_SCORE = 0.7  # of `Gate.subject`
_WIDTH_MULTIPLE = 64
_STEP_KEYS = ("ramps", "subjects", "values")


@dataclasses.dataclass(frozen=True)
class NeuronFitter:
    """Fits the neurons of many edits. Each depends on the others only through the questions that it must reject.

    Attributes:
        model: The model to edit.
        layer: The encoder layer that gets the neurons.
        calibration: The text for that layer's statistics, and the reference questions.
        edits: The new edits.
        earlier_edits: Those that the model has already, which must keep their answers.
        threshold: The gate score above which an edit applies.
        max_steps: The most gradient steps for one edit.
    """

    model: Model
    layer: int
    calibration: Calibration
    edits: Sequence[SubjectExample]
    earlier_edits: Sequence[SubjectExample]
    threshold: float
    max_steps: int

    def fit_weights(self, step_cache: StepCache) -> dict[str, Float[np.ndarray, "neurons d_model"]]:
        """Returns, by matrix, a row for each new neuron in the order of the edits. `step_cache` stores the work."""
        steps = [
            step_cache.get_or_compute(f"neurons-{start}", functools.partial(self._fit_step, start), phase="editing")
            for start in range(0, len(self.edits), EDITS_PER_STEP)
        ]
        ramps, subjects, values = (np.concatenate([step[key] for step in steps]) for key in _STEP_KEYS)
        norm = read_weight(self.model, self.layer, "norm")
        inverse_norm = np.divide(1, norm, out=np.zeros_like(norm), where=norm != 0)
        weights = {"wi": _GAIN * ramps * inverse_norm, "wo": np.stack([values, -values], axis=1)}
        if self.model.config.gated:
            weights["wi_linear"] = np.stack([subjects, subjects], axis=1) * inverse_norm / _GAIN
        else:
            weights["wo"] /= _GAIN
        return {matrix: rows.reshape(-1, rows.shape[-1]) for matrix, rows in weights.items()}

    @functools.cached_property
    def _statistics(self) -> InputStatistics:
        return load_input_statistics(self.model, self.calibration, [self.layer])[self.layer]

    @functools.cached_property
    def _gate_fitter(self) -> GateFitter:
        return GateFitter(self._statistics)

    @functools.cached_property
    def _rejected_states(self) -> tuple[States, Int[np.ndarray, " tokens"]]:
        """The background sample and every edit's tokens, with the index of each one's edit, or -1."""
        inputs = [edit.inputs for edit in (*self.edits, *self.earlier_edits)]
        states = [self._statistics.background, *read_sublayer_inputs(self.model, inputs, [self.layer])[self.layer]]
        return np.concatenate(states), np.repeat(np.arange(-1, len(inputs)), list(map(len, states)))

    @functools.cached_property
    def _indices_by_fact(self) -> dict[tuple[tuple[int, ...], tuple[int, ...]], list[int]]:
        """The indices of the edits, by the token ids of their subject and their target."""
        indices = collections.defaultdict(list)
        for index, edit in enumerate((*self.edits, *self.earlier_edits)):
            indices[edit.subject_ids, edit.target].append(index)
        return indices

    def _fit_step(self, start: int) -> Arrays:
        edits = self.edits[start : start + EDITS_PER_STEP]
        before, after = get_site(self.layer, "residual"), get_site(self.layer, "after")
        related = [self._list_related_questions(edit) for edit in edits]
        inputs = [example.inputs for examples in related for example in examples]
        states = read_encoder_states(self.model, inputs, [before, after])
        normalized = normalize_states(self.model, self.layer, states[before])
        gates, problems = [], []
        first = 0
        for edit, examples in zip(edits, related, strict=True):
            gate = self._fit_gate(examples, normalized[first : first + len(examples)])
            rectified = np.maximum(normalized[first] @ gate.get_ramp_rows(self.threshold).T, 0)
            activations = rectified[:, 0] - rectified[:, 1]
            if self.model.config.gated:
                activations *= normalized[first] @ gate.subject
            gates.append(gate)
            problems.append(ValueProblem(edit, states[after][first], activations[:, None].astype(np.float32)))
            first += len(examples)
        arrays = (
            [gate.get_ramp_rows(self.threshold) for gate in gates],
            [gate.subject for gate in gates],
            np.concatenate(optimize_values(self.model, self.layer, problems, self.max_steps)),
        )
        return {key: np.array(rows, np.float32) for key, rows in zip(_STEP_KEYS, arrays, strict=True)}

    def _list_related_questions(self, edit: SubjectExample) -> list[SubjectExample]:
        """Returns `edit`, the reference questions about its subject, and its question about two similar names."""
        subject_ids = edit.subject_ids
        references = [reference.replace_subject(subject_ids) for reference in self.calibration.references]
        other_ids = self.calibration.references[0].subject_ids * len(subject_ids)
        half = len(subject_ids) // 2
        names = [other_ids[:half] + subject_ids[half:], subject_ids[:half] + other_ids[half : len(subject_ids)]]
        return [edit, *references, *(edit.replace_subject(name) for name in names if name != subject_ids)]

    def _fit_gate(self, examples: Sequence[SubjectExample], states: Sequence[States]) -> Gate:
        edit = examples[0]
        subject_states = [tokens[example.subject] for example, tokens in zip(examples, states, strict=True)]
        names_start = 1 + len(self.calibration.references)
        gate = self._gate_fitter.fit_gate(subject_states[0], np.mean(subject_states[1:names_start], axis=0))
        limit = self.threshold - _MARGIN
        if names := subject_states[names_start:]:
            name_states = np.concatenate(names)
            gate = self._gate_fitter.exclude_states(gate, name_states, np.full(len(name_states), limit))

        rejected, owners = self._rejected_states
        is_same_subject = rejected @ gate.subject.astype(np.float32) > _SAME_SUBJECT_SCORE
        limits = np.where(is_same_subject, limit, _OTHER_TOKEN_LIMIT)
        # The general text may state the edited fact itself, and so may an edit with this subject and answer.
        limits[is_same_subject & (owners < 0)] = np.inf
        limits[np.isin(owners, self._indices_by_fact[edit.subject_ids, edit.target])] = np.inf
        gate = self._gate_fitter.exclude_states(gate, rejected, limits)
        # If not all limits can be met, the other edits must still hold.
        start = len(self._statistics.background)
        return self._gate_fitter.exclude_states(gate, rejected[start:], np.maximum(limits[start:], limit))


def add_neurons(model: Model, layer: int, indices: Int[np.ndarray, " neurons"], weights: dict[str, States]) -> Model:
    """Adds neurons to an encoder layer.

    Args:
        model: It is left unchanged.
        layer: The layer.
        indices: Of the new neurons. If they exceed `d_ff`, it grows, and the other layers become compact.
        weights: From `NeuronFitter.fit_weights`.

    Returns:
        The model with the neurons.
    """
    config = model.config
    edited = SublayerId(ENCODER_FF, layer)
    retained_units = dict(model.retained_units)
    if indices.max() >= config.d_ff:
        for sublayer_id in list_sublayers(config, NEURONS.sublayers):
            retained_units[sublayer_id.weight_prefix] = get_unit_indices(config, retained_units, sublayer_id)
        # Few widths mean few compilations. The width must also divide among as many devices as before.
        multiple = math.lcm(_WIDTH_MULTIPLE, math.gcd(config.num_heads, config.d_ff))
        config = dataclasses.replace(config, d_ff=multiple * math.ceil((indices.max() + 1) / multiple))
    planner = dataclasses.replace(model.memory_planner, config=config, retained_units=dict(retained_units))
    units = np.union1d(get_unit_indices(config, retained_units, edited), indices)
    retained_units[edited.weight_prefix] = units
    widened = select_units(dataclasses.replace(model, memory_planner=planner), retained_units)
    positions = np.searchsorted(units, indices)
    replacements = {}
    for matrix, rows in weights.items():
        weight = read_weight(widened, layer, matrix)
        (weight.T if matrix == "wo" else weight)[positions] = rows
        replacements[get_weight_name(layer, matrix)] = weight
    return widened.replace_params(replacements)


def remove_neurons(model: Model, layer: int, indices: Sequence[int]) -> Model:
    """Returns `model` without the neurons `indices` of the encoder's `layer`."""
    sublayer_id = SublayerId(ENCODER_FF, layer)
    units = np.setdiff1d(get_unit_indices(model.config, model.retained_units, sublayer_id), indices)
    return select_units(model, {**model.retained_units, sublayer_id.weight_prefix: units})


def measure_output_norms(model: Model, layer: int) -> Float[np.ndarray, " d_ff"]:
    """Returns the norm of each neuron's output weights in the encoder's `layer` of `model`, and 0 if it is pruned."""
    units = get_unit_indices(model.config, model.retained_units, SublayerId(ENCODER_FF, layer))
    norms = np.zeros(model.config.d_ff)
    norms[units] = np.linalg.norm(read_weight(model, layer, "wo")[:, : len(units)], axis=0)
    return norms
