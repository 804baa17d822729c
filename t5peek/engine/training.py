"""Adafactor steps, by default on the mean token cross-entropy, as T5 was trained."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from jaxtyping import Array

from t5peek.checkpoints import native, open_checkpoint, read_parameters
from t5peek.checkpoints.orbax_trees import read_tree, write_tree
from t5peek.common.arguments import spell_setting
from t5peek.common.errors import StorageError, UserError
from t5peek.engine.batching import (
    Batch,
    Batcher,
    Buckets,
    TokenizedExample,
    assign_round_robin,
    get_lengths,
    round_up_to_bucket,
    round_up_to_power_of_two,
)
from t5peek.engine.memory import MAX_PADDING_RATIO, MemoryPlanner
from t5peek.engine.model import Model
from t5peek.engine.saving import write_model
from t5peek.engine.sharding import block_on_cpu_mesh, build_abstract_weights
from t5peek.engine.teacher_forcing import run_forward, score_targets
from t5peek.nn.hooks import SITE_GROUPS, HookSchedule, Site
from t5peek.nn.interventions import Dropout, derive_site_seed
from t5peek.nn.layout import Layout, get_replicated_sharding
from t5peek.nn.network import T5
from t5peek.nn.parameters import Axes, fold_head_axes, get_parameter_axes, get_parameter_shapes

# From the encoder's and the decoder's layout to a schedule with their dropout.
DropoutHookFactory = Callable[[Layout, Layout], HookSchedule]
Loss = Callable[[T5, DropoutHookFactory], Array]
# From a step's examples to the terms of its loss, each of which fits the devices.
Objective = Callable[[Sequence[Any], Batcher, MemoryPlanner], Iterator[Loss]]

# A step's shapes do not depend on earlier steps, so a resumed run repeats them exactly.
_TRAINING_BUCKETS = Buckets(
    round_length=lambda length: max(round_up_to_power_of_two(length), 16),
    round_token_count=lambda count: round_up_to_bucket(count, per_doubling=4, multiple_of=32),
)
_add_in_place = jax.jit(jnp.add, donate_argnums=0)


def build_cross_entropy_losses(
    examples: Sequence[TokenizedExample], batcher: Batcher, planner: MemoryPlanner
) -> Iterator[Loss]:
    """An `Objective`: yields the mean token cross-entropy of `examples`, in as few batches as `planner` allows."""
    lengths = get_lengths(examples)
    length = sum(_TRAINING_BUCKETS.round_length(int(longest)) for longest in lengths.max(axis=0))
    planner.check_fits_in_memory(length)
    token_count = max(lengths.sum(), len(examples) * length / MAX_PADDING_RATIO)
    shard_count = min(token_count / planner.count_fitting_tokens(length, gradients=True), len(examples))
    batch_count = math.ceil(shard_count / batcher.group_count)
    slot_count = math.ceil(len(examples) / (batch_count * batcher.group_count))
    order = np.argsort(lengths.sum(axis=1), kind="stable")
    assignment = assign_round_robin(order, (batch_count, batcher.group_count, slot_count))
    token_weight = np.float32(1 / lengths[:, 1].sum())

    def compute_loss(batch: Batch, network: T5, create_dropout: DropoutHookFactory) -> Array:
        forward = run_forward(network, batch, create_dropout(batch.inputs.layout, batch.decoder_layout))
        return -token_weight * score_targets(network, batch, forward).log_probs.sum()

    for batch in batcher.build_batches(examples, assignment, _TRAINING_BUCKETS):
        yield functools.partial(compute_loss, batch)


@dataclasses.dataclass(frozen=True)
class _WeightOptimizer:
    """Adafactor for one weight, which it sees as the matrix that T5 stores: heads folded, and no padding."""

    shape: tuple[int, ...]
    axes: Axes
    sharding: Any  # a NamedSharding
    learning_rate: float

    @functools.partial(jax.jit, static_argnums=0)
    def initialize_state(self, weight: Array) -> Any:
        return self._replicate(optax.adafactor(self.learning_rate).init(self._to_matrix(weight)))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def apply_gradient(self, weight: Array, gradient: Array, state: Any) -> tuple[Array, Any]:
        optimizer = optax.adafactor(self.learning_rate)
        update, state = optimizer.update(self._to_matrix(gradient), state, self._to_matrix(weight))
        padding = [(0, padded_size - size) for padded_size, size in zip(weight.shape, self.shape, strict=True)]
        weight = weight + jnp.pad(update.reshape(self.shape), padding)
        return jax.lax.with_sharding_constraint(weight, self.sharding), self._replicate(state)

    def _to_matrix(self, padded: Array) -> Array:
        return padded[tuple(map(slice, self.shape))].reshape(fold_head_axes(self.shape, self.axes))

    def _replicate(self, state: Any) -> Any:
        return jax.lax.with_sharding_constraint(state, get_replicated_sharding(self.sharding.mesh))


class Trainer:
    """Trains float32 master weights, whatever dtype the model multiplies in.

    Args:
        model: The initial weights. It is left unchanged.
        learning_rate: Constant.
        dropout: The dropout rate.
        seed: Of the dropout masks.
        objective: Turns a step's examples into its loss.

    Attributes:
        step: The number of steps taken.
    """

    def __init__(
        self,
        model: Model,
        *,
        learning_rate: float,
        dropout: float,
        seed: int,
        objective: Objective = build_cross_entropy_losses,
    ) -> None:
        self.step = 0
        self._dropout = dropout
        self._seed = seed
        self._objective = objective
        self._planner = model.memory_planner.reserve_training_memory()
        self._planner.check_fits_in_memory()
        self._index_maps = model.index_maps
        self._dtypes = {name: weight.dtype for name, weight in model.weights.items()}
        self._master = model.replace_params({name: value.astype(jnp.float32) for name, value in model.weights.items()})
        shapes = get_parameter_shapes(model.config, model.retained_units)
        self._optimizers = {
            name: _WeightOptimizer(shapes[name], axes, model.weights[name].sharding, learning_rate)
            for name, axes in get_parameter_axes(model.config).items()
            if all(shapes[name])
        }
        self._states = {
            name: optimizer.initialize_state(self._master.weights[name]) for name, optimizer in self._optimizers.items()
        }

    @property
    def model(self) -> Model:
        """The model as trained so far, in its own dtype."""
        return self._master.replace_params(self._cast_weights(self._master.weights))

    def take_step(self, examples: Sequence[Any]) -> float:
        """Updates the weights on `examples`, and returns the loss before the update."""
        loss, gradients = self.compute_loss_and_gradients(examples)
        if not math.isfinite(loss):
            raise UserError(
                f"The loss is not finite at step {self.step + 1:,}. Lower {spell_setting('learning_rate')}."
            )
        weights = {}
        for name, optimizer in self._optimizers.items():
            updated = optimizer.apply_gradient(self._master.weights[name], gradients.pop(name), self._states[name])
            weights[name], self._states[name] = block_on_cpu_mesh(updated, self._master.mesh)
        self._master = self._master.replace_params(weights)
        self.step += 1
        return loss

    def compute_loss_and_gradients(self, examples: Sequence[Any]) -> tuple[float, dict[str, Array]]:
        """Returns the loss on `examples` at the current step, and its gradient for each weight."""
        master = self._master

        def evaluate_loss(weights: Mapping[str, Array], loss: Loss) -> Array:
            network = T5(master.config, self._cast_weights(weights), self._index_maps, master.standing_interventions)
            return loss(network, self._create_dropout)

        total: Any = None
        for loss in self._objective(examples, self._master.batcher, self._planner):
            term = jax.value_and_grad(evaluate_loss)(dict(self._master.weights), loss)
            term = block_on_cpu_mesh(term, self._master.mesh)
            total = term if total is None else jax.tree.map(_add_in_place, total, term)
        return float(total[0]), total[1]

    def save_checkpoint(self, directory: epath.Path) -> None:
        """Writes the weights and the optimiser's state to this step's subdirectory of `directory`."""
        path = native.get_step_directory(directory, self.step)
        try:
            write_tree(path / native.OPTIMIZER_DIRECTORY, jax.tree.leaves(self._states))
        except Exception as error:  # TensorStore and a bucket's client have their own error types
            raise StorageError(f"Cannot write to {path}", error) from error
        write_model(self._master, path)

    def restore_checkpoint(self, directory: epath.Path, step: int) -> None:
        """Continues from what `save_checkpoint` wrote to `directory` at `step`."""
        path = native.get_step_directory(directory, step)
        master = self._master
        targets = build_abstract_weights(master.config, master.mesh, "float32", master.retained_units)
        self._master = master.replace_params(read_parameters(open_checkpoint(path), targets))
        leaves, structure = jax.tree.flatten(self._states)
        self._states = jax.tree.unflatten(structure, read_tree(path / native.OPTIMIZER_DIRECTORY, leaves))
        self.step = step

    def _cast_weights(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        return {name: weight.astype(self._dtypes[name]) for name, weight in weights.items()}

    def _create_dropout(self, encoder_layout: Layout, decoder_layout: Layout) -> HookSchedule:
        config = self._master.config
        if not self._dropout:
            return HookSchedule(config)
        layouts = {"encoder": encoder_layout, "decoder": decoder_layout}
        length = max(layout.token_mask.shape[-1] for layout in layouts.values())
        feature_counts = {"pattern": length * config.num_heads, "hidden": config.d_ff, "output": config.d_model}
        sites = [
            Site(sublayer, layer, name)
            for sublayer, group in SITE_GROUPS.items()
            for layer in range(group.get_layer_count(config))
            for name in group.names
            if name in feature_counts
        ]

        def draw_dropout(site: Site) -> Dropout:
            seed = derive_site_seed(site, self._seed, self.step)
            return Dropout.draw_mask(layouts[site.stack], feature_counts[site.name], rate=self._dropout, seed=seed)

        return HookSchedule(config, [(site, draw_dropout(site)) for site in sites])
