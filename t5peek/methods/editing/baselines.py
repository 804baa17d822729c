"""Edits of existing weights: MEMIT (Meng et al. 2023) and constrained fine-tuning (Zhu et al. 2020)."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from t5peek.common.progress import create_progress_bar
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.engine.batching import Batch, TokenizedExample
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host
from t5peek.engine.teacher_forcing import run_forward, score_targets
from t5peek.methods.editing.examples import MAX_GRADIENT_SLOTS, SubjectExample, iterate_fixed_batches
from t5peek.methods.editing.states import get_site, get_weight_name, read_encoder_states, read_weight
from t5peek.methods.editing.statistics import Calibration, load_key_moments
from t5peek.methods.editing.values import EDITS_PER_STEP, TARGET_LOG_PROB, Adam, ValueProblem, optimize_values
from t5peek.methods.gram import GramAccumulator, solve_ridge
from t5peek.nn.hooks import HookSchedule

_RIDGE = 1e-2  # for the neurons that the general text rarely activates
_STEPS_TO_LIMIT = 5  # fine-tuning's learning rate is its limit over this


def apply_memit(
    model: Model,
    edits: Sequence[SubjectExample],
    layers: Sequence[int],
    *,
    calibration: Calibration,
    preservation_weight: float,
    max_steps: int,
    step_cache: StepCache,
) -> Model:
    """Updates the output matrices of several layers by least squares, keyed on all of each subject's tokens.

    Args:
        model: It is left unchanged.
        edits: The edits.
        layers: Encoder layers, ascending. The target states z are in the last, and each layer adds an equal share.
        calibration: The text whose outputs are preserved.
        preservation_weight: MEMIT's lambda: the number of edited tokens that `calibration` weighs as much as.
        max_steps: The most gradient steps for one edit's z.
        step_cache: Stores the target states and the updates.

    Returns:
        The edited model.
    """
    target_site = get_site(layers[-1], "after")
    chunks = {start: edits[start : start + EDITS_PER_STEP] for start in range(0, len(edits), EDITS_PER_STEP)}

    def compute_targets(chunk: Sequence[SubjectExample]) -> Arrays:
        states = read_encoder_states(model, [edit.inputs for edit in chunk], [target_site])[target_site]
        problems = [
            ValueProblem(edit, tokens, np.eye(len(tokens), dtype=np.float32)[:, edit.subject])
            for edit, tokens in zip(chunk, states, strict=True)
        ]
        values = optimize_values(model, layers[-1], problems, max_steps)
        return {"targets": _select_subject_tokens(chunk, states) + np.concatenate(values)}

    targets = {
        start: step_cache.get_or_compute(f"memit-{start}", functools.partial(compute_targets, chunk), phase="editing")
        for start, chunk in chunks.items()
    }
    load_moments = functools.cache(lambda: load_key_moments(model, calibration, layers))

    def compute_update(edited: Model, layer: int, remaining_count: int) -> Arrays:
        key_site = get_site(layer, "hidden")
        sums = GramAccumulator()
        for start, chunk in chunks.items():
            states = read_encoder_states(edited, [edit.inputs for edit in chunk], [key_site, target_site])
            residuals = targets[start]["targets"] - _select_subject_tokens(chunk, states[target_site])
            sums.add_rows(_select_subject_tokens(chunk, states[key_site]), residuals / remaining_count)
        gram, moments = sums.get_sums()
        update = solve_ridge(gram + preservation_weight * load_moments()[layer], moments, 0 * moments, _RIDGE)
        return {"update": update.T.astype(np.float32)}

    edited = model
    for index, layer in enumerate(layers):
        compute = functools.partial(compute_update, edited, layer, len(layers) - index)
        edited = _add_update(edited, layer, step_cache.get_or_compute(f"memit-layer{layer}", compute, phase="editing"))
    return edited


def apply_finetuning(
    model: Model,
    edits: Sequence[SubjectExample],
    layer: int,
    *,
    max_change: float,
    max_steps: int,
    step_cache: StepCache,
) -> Model:
    """Trains one output matrix on all edits with Adam, within a bound on the change of each weight.

    Args:
        model: It is left unchanged.
        edits: The edits.
        layer: The encoder layer.
        max_change: The bound, as a fraction of the matrix's root mean square.
        max_steps: Training stops earlier when every target has `TARGET_LOG_PROB`.
        step_cache: Stores the update.

    Returns:
        The edited model.
    """
    name = get_weight_name(layer, "wo")
    examples = [TokenizedExample(edit.inputs, edit.target) for edit in edits]

    def compute_loss(weight: Array, batch: Batch) -> tuple[Array, Array]:
        network = model.replace_params({name: weight}).network
        forward = run_forward(network, batch, HookSchedule(model.config))
        log_probs = score_targets(network, batch, forward).log_probs
        return -log_probs.sum(), log_probs

    def compute_update() -> Arrays:
        weight = read_weight(model, layer, "wo")
        limit = max_change * np.linalg.norm(weight) / np.sqrt(max(int(np.count_nonzero(weight)), 1))
        update = np.zeros_like(weight)
        optimizer = Adam()
        batches = list(iterate_fixed_batches(model, examples, MAX_GRADIENT_SLOTS))
        with create_progress_bar("fine-tuning", max_steps, "step") as progress:
            for _ in range(max_steps):
                current = model.replace_params({name: weight + update}).weights[name]
                gradient = np.zeros_like(weight)
                has_converged = True
                for batch in batches:
                    outputs = jax.grad(compute_loss, has_aux=True)(current, batch)
                    batch_gradient, log_probs = gather_to_host(outputs, model.mesh)
                    gradient += batch_gradient.astype(np.float32)
                    has_converged &= bool(log_probs.min() >= TARGET_LOG_PROB)
                if has_converged:
                    break
                update += limit / _STEPS_TO_LIMIT * optimizer.compute_direction(gradient)
                update = update.clip(-limit, limit)
                progress.update()
        return {"update": update}

    return _add_update(model, layer, step_cache.get_or_compute("finetune", compute_update, phase="editing"))


def _select_subject_tokens(edits: Sequence[SubjectExample], states: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([tokens[edit.subject] for edit, tokens in zip(edits, states, strict=True)])


def _add_update(model: Model, layer: int, step: Arrays) -> Model:
    return model.replace_params({get_weight_name(layer, "wo"): read_weight(model, layer, "wo") + step["update"]})
