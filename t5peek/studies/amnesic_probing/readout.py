"""From the decoder's final states to tokens, and the selectivity control, which tunes that map. On one device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from t5peek.engine.batching import round_up_to_power_of_two
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host
from t5peek.methods.erasure import States
from t5peek.nn.products import einsum_float32

_BATCH_SIZE = 256
_EPOCHS = 3
_LABEL_WIDTH = 32
_FREQUENT_TOKEN_COUNT = 2000  # SentencePiece orders its ids by frequency

OutputMatrix = Float[Array, "vocab d_model"]
_Arrays = dict[str, Any]


class LabelledTokens(NamedTuple):
    """The input of the selectivity control.

    Attributes:
        states: `[tokens, d_model]`, the decoder's final states.
        targets: `[tokens]`, the ids to predict.
        labels: `[tokens]`, the label of each token's word, from 0.
    """

    states: States
    targets: Int[np.ndarray, " tokens"]
    labels: Int[np.ndarray, " tokens"]


def get_output_matrix(model: Model) -> OutputMatrix:
    """Returns the scaled output matrix of `model`, `[vocab, d_model]`, in float32."""
    unembedding = model.network.unembedding
    kernel = gather_to_host(unembedding.kernel[...], model.mesh)
    return jnp.asarray(kernel.astype(np.float32) * np.float32(unembedding.scale))


def grade_states(
    output_matrix: OutputMatrix, variants: Sequence[States], targets: Int[np.ndarray, " tokens"]
) -> tuple[Bool[np.ndarray, "variants tokens"], Float[np.ndarray, "variants tokens"]]:
    """Compares the token distributions of several variants of the decoder's final states.

    Args:
        output_matrix: `[vocab, d_model]`.
        variants: Each `[tokens, d_model]`.
        targets: `[tokens]`.

    Returns:
        Whether the likeliest token is the target, and KL(first variant || this variant), both `[variants, tokens]`.
    """
    is_correct = np.zeros((len(variants), len(targets)), bool)
    divergences = np.zeros(is_correct.shape, np.float32)
    for start in range(0, len(targets), _BATCH_SIZE):
        rows = np.minimum(np.arange(start, start + _BATCH_SIZE), len(targets) - 1)  # one shape for all batches
        for index, states in enumerate(variants):
            log_probs = _compute_log_probs(states[rows], output_matrix)
            if index == 0:
                reference = log_probs
            is_correct[index, rows], divergences[index, rows] = _grade_log_probs(log_probs, reference, targets[rows])
    return is_correct, divergences


def run_selectivity_control(
    output_matrix: OutputMatrix, train: LabelledTokens, test: LabelledTokens, *, step_count: int, seed: int
) -> Bool[np.ndarray, " tokens"]:
    """Appends a learned label embedding to each state, projects back, and tunes both and the output matrix with Adam.

    Args:
        output_matrix: `[vocab, d_model]`.
        train: The tokens to tune on, with a softmax over only the most frequent tokens and the targets.
        test: The tokens to grade, over the full vocabulary.
        step_count: The number of updates.
        seed: Of the initial embedding and the batches.

    Returns:
        `[test tokens]`, whether the likeliest token is the target.
    """
    generator = np.random.default_rng(seed)
    vocab_size, width = output_matrix.shape
    required_ids = list({*range(_FREQUENT_TOKEN_COUNT), *train.targets})
    required_first = np.argsort(~np.isin(np.arange(vocab_size), required_ids), kind="stable")
    tuned_ids = np.sort(required_first[: round_up_to_power_of_two(len(required_ids))])
    class_count = max(round_up_to_power_of_two(int(max(train.labels.max(), test.labels.max())) + 1), 64)
    mean = train.states.mean(axis=0)
    constants = {"mean": mean, "std": (train.states - mean).std() + np.float32(1e-9), "rows": output_matrix[tuned_ids]}
    parameters = {
        "label_embedding": generator.normal(size=(class_count, _LABEL_WIDTH)).astype(np.float32),
        "projection": np.zeros((width + _LABEL_WIDTH, width), np.float32),
        "row_offsets": np.zeros((len(tuned_ids), width), np.float32),
    }
    optimizer_state = _create_optimizer().init(parameters)
    # Few tokens get small batches, because more epochs would only overfit them.
    batch_size = int(np.clip(round_up_to_power_of_two(_EPOCHS * len(train.targets) // step_count), 32, _BATCH_SIZE))
    for rows in generator.integers(len(train.targets), size=(step_count, batch_size)):
        batch = LabelledTokens(train.states[rows], np.searchsorted(tuned_ids, train.targets[rows]), train.labels[rows])
        parameters, optimizer_state = _update_parameters(parameters, optimizer_state, constants, batch)
    states, tuned_rows = _apply_parameters(parameters, constants, test)
    is_correct, _ = grade_states(output_matrix.at[tuned_ids].set(tuned_rows), [np.asarray(states)], test.targets)
    return is_correct[0]


@jax.jit
def _compute_log_probs(states: Array, output_matrix: Array) -> Array:
    return jax.nn.log_softmax(einsum_float32("td,vd->tv", states, output_matrix))


@jax.jit
def _grade_log_probs(log_probs: Array, reference: Array, targets: Array) -> tuple[Array, Array]:
    target_log_probs = jnp.take_along_axis(log_probs, targets[:, None], axis=1)[:, 0]
    return target_log_probs >= log_probs.max(axis=1), (jnp.exp(reference) * (reference - log_probs)).sum(axis=1)


def _create_optimizer() -> Any:
    import optax

    return optax.adam(3e-3)


@jax.jit
def _apply_parameters(parameters: _Arrays, constants: _Arrays, tokens: LabelledTokens) -> tuple[Array, Array]:
    """Returns the states and the output rows. Both start unchanged, and are scaled so that one learning rate fits."""
    standardized = (tokens.states - constants["mean"]) / constants["std"] * _LABEL_WIDTH / tokens.states.shape[1]
    features = jnp.hstack([standardized, parameters["label_embedding"][tokens.labels]])
    states = tokens.states + constants["std"] * einsum_float32("ti,id->td", features, parameters["projection"])
    return states, constants["rows"] + constants["rows"].std() * parameters["row_offsets"]


@jax.jit
def _update_parameters(parameters: _Arrays, optimizer_state: Any, constants: _Arrays, batch: LabelledTokens) -> tuple:
    def compute_loss(parameters: _Arrays) -> Array:
        log_probs = _compute_log_probs(*_apply_parameters(parameters, constants, batch))
        return -jnp.take_along_axis(log_probs, batch.targets[:, None], axis=1).mean()

    updates, optimizer_state = _create_optimizer().update(jax.grad(compute_loss)(parameters), optimizer_state)
    return jax.tree.map(jnp.add, parameters, updates), optimizer_state
