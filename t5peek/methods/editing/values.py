"""Finds the vectors that, added to a question's encoder states, make the model give the new answer."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from t5peek.common.progress import create_progress_bar
from t5peek.engine.batching import Batch, TokenizedExample
from t5peek.engine.model import Model
from t5peek.engine.process import release_freed_memory
from t5peek.engine.sharding import gather_to_host, shard_batch
from t5peek.engine.teacher_forcing import run_forward, score_targets
from t5peek.methods.editing.examples import MAX_GRADIENT_SLOTS, BatchShape, SubjectExample, list_slots
from t5peek.methods.editing.states import States
from t5peek.nn.compilation import jit_program
from t5peek.nn.hooks import Hook, HookContext, HookSchedule, Site
from t5peek.nn.network import T5

TARGET_LOG_PROB = math.log(0.95)  # above one half the target is the greedy answer; the rest is a margin for paraphrases
EDITS_PER_STEP = 128  # the most work that a killed run loses
_LEARNING_RATE = 0.5  # as a fraction of the root mean square of the edited state
_ADAM_DECAYS = (0.8, 0.9)  # short, because most edits take under ten steps
_SHRINK_FACTOR = 4


class Adam:
    """Adam's update direction for one array of parameters, on the host."""

    def __init__(self) -> None:
        self.step_count = 0
        self._mean: np.ndarray | float = 0.0
        self._square: np.ndarray | float = 0.0

    def compute_direction(self, gradient: np.ndarray) -> np.ndarray:
        """Adds `gradient` to the moments, and returns the update at a learning rate of 1."""
        mean_decay, square_decay = _ADAM_DECAYS
        self.step_count += 1
        self._mean = mean_decay * self._mean + (1 - mean_decay) * gradient
        self._square = square_decay * self._square + (1 - square_decay) * np.square(gradient)
        mean = self._mean / (1 - mean_decay**self.step_count)
        square = self._square / (1 - square_decay**self.step_count)
        return -mean / (np.sqrt(square) + 1e-30)  # the gradients of T5's large states are far below the usual epsilon


@dataclasses.dataclass(frozen=True)
class ValueProblem:
    """One edit, whose states become `states + activations @ values`.

    Attributes:
        example: The question and its new answer.
        states: `[tokens, d_model]`, the residual stream that leaves the edited layer.
        activations: `[tokens, keys]`, the factor of each value at each token.
    """

    example: SubjectExample
    states: States
    activations: Float[np.ndarray, "tokens keys"]


class _ReplaceStates(Hook):
    states: Float[Array, "groups tokens d_model"]

    def edit(self, value: Array, context: HookContext) -> Array:
        return self.states


def optimize_values(
    model: Model, layer: int, problems: Sequence[ValueProblem], max_steps: int
) -> list[Float[np.ndarray, "keys d_model"]]:
    """Optimises each edit's values on its own, until its target has `TARGET_LOG_PROB`.

    Edits share batches, in which a waiting edit replaces one that has converged. Only the layers after `layer` run.

    Args:
        model: The model.
        layer: The encoder layer whose output is changed.
        problems: The edits.
        max_steps: The most updates of one edit.

    Returns:
        The values of each of `problems`.
    """
    examples = [TokenizedExample(problem.example.inputs, problem.example.target) for problem in problems]
    values = [np.zeros((problem.activations.shape[1], model.config.d_model), np.float32) for problem in problems]
    optimizers = [Adam() for _ in problems]
    compute = _compute_gradient_program if model.memory_planner.device.fuses_layers else _compute_gradient
    max_slots = MAX_GRADIENT_SLOTS * model.batcher.group_count
    queue = collections.deque(range(len(problems)))
    with create_progress_bar("editing", len(problems), "edit") as progress:
        while queue:
            while len(queue) * _SHRINK_FACTOR <= max_slots:
                max_slots //= _SHRINK_FACTOR
            shape = BatchShape.choose(model, examples, max_slots)
            batch = shape.take_batch(model, examples, queue)
            slots = list_slots(batch, examples)
            states = np.zeros((len(batch.indices), shape.token_counts[0], model.config.d_model), np.float32)
            for index, group, _, tokens in slots:
                states[group, tokens] = problems[index].states + problems[index].activations @ values[index]
            outputs = compute(model.network, batch, shard_batch(states, model.mesh), layer)
            gradient, log_probs = gather_to_host(outputs, model.mesh)
            for index, group, slot, tokens in slots:
                if log_probs[group, slot] >= TARGET_LOG_PROB or optimizers[index].step_count == max_steps:
                    progress.update()
                    continue
                weights = problems[index].activations.T
                scale = np.sqrt(np.mean(np.square(weights @ problems[index].states), axis=1, keepdims=True))
                direction = optimizers[index].compute_direction(weights @ gradient[group, tokens])
                values[index] += _LEARNING_RATE * scale * direction
                queue.appendleft(index)
    release_freed_memory()
    return values


def _compute_gradient(network: T5, batch: Batch, states: Array, layer: int) -> tuple[Array, Array]:
    def compute_loss(states: Array) -> tuple[Array, Array]:
        hooks = [(Site("encoder_embedding", 0, "output"), _ReplaceStates(states))]
        schedule = HookSchedule(network.config, hooks, first_layers={"encoder": layer + 1})
        log_probs = score_targets(network, batch, run_forward(network, batch, schedule)).log_probs
        return -log_probs.sum(), log_probs

    return jax.grad(compute_loss, has_aux=True)(states)


_compute_gradient_program = jit_program(_compute_gradient, static_argnums=3)
