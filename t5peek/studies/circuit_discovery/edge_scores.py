"""Edge attribution patching with integrated gradients (EAP-IG; Hanna, Pezzelle and Belinkov 2024).

An edge's score is its source's clean output minus its corrupted output, times the metric's gradient at its
destination's input. The gradient is averaged along the line from the corrupted to the clean input embeddings.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from t5peek.engine.batching import Batch
from t5peek.engine.sharding import block_on_cpu_mesh
from t5peek.nn.capture import capture_activations
from t5peek.nn.compilation import jit_program
from t5peek.nn.config import STACKS, T5Config
from t5peek.nn.hooks import Hook, HookContext, Site
from t5peek.nn.interventions import Shift
from t5peek.nn.layout import Layout
from t5peek.nn.products import einsum_float32, project_tokens
from t5peek.nn.sublayers import HEADS
from t5peek.studies.circuit_discovery.graph import EdgeBlock, GraphSublayer
from t5peek.studies.circuit_discovery.node_outputs import (
    LOGIT_STREAM,
    Activations,
    Differences,
    GraphModel,
    HeadInputs,
    Overwrite,
    get_embedding_site,
    get_output_site,
    project_head_inputs,
)
from t5peek.studies.circuit_discovery.pair_batches import PairBatch

InputGradients = Float[Array, "groups destinations tokens d_model"]


class BatchScores(NamedTuple):
    """The result of `score_edges`.

    Attributes:
        moments: Each edge's score, and its square, summed over the pairs.
        clean: Each pair's metric on its clean question.
        corrupted: The same on its corrupted question.
    """

    moments: Float[np.ndarray, "2 edges"]
    clean: Float[np.ndarray, "groups pairs"]
    corrupted: Float[np.ndarray, "groups pairs"]


def score_edges(graph_model: GraphModel, batch: PairBatch, step_count: int) -> BatchScores:
    """Scores every edge of `graph_model` on the pairs of `batch`, by the midpoint rule with `step_count` gradients."""
    graph = graph_model.graph
    corrupted_metrics, corrupted = graph_model.record_corrupted_run(batch)
    clean_metrics, clean = graph_model.record_run(batch.clean)

    integrator = _GradientIntegrator(graph_model, batch.clean)
    site = get_embedding_site("encoder")
    for step in range(step_count):
        fraction = (step + 0.5) / step_count
        integrator.add_gradients(corrupted[site] + fraction * (clean[site] - corrupted[site]))

    moments = np.zeros((2, graph.edge_count))
    for stack in STACKS:
        site = get_embedding_site(stack)
        differences = graph_model.create_differences(stack, corrupted)
        differences = graph_model.write_differences(differences, None, clean[site], corrupted[site])
        for sublayer in graph.sublayers[stack]:
            site = get_output_site(sublayer)
            differences = graph_model.write_differences(differences, sublayer, clean[site], corrupted[site])
        for block in [block for block in integrator.totals if block.stack == stack]:
            gradients = integrator.totals.pop(block)
            block_moments = _sum_scores(
                gradients, differences, batch.clean.get_layout(stack), batch.clean.indices.shape[1]
            )
            _, destination_count, source_count = block.shape
            for power, values in enumerate(np.asarray(block_moments), start=1):
                block.get_view(moments[power - 1])[:] = values[:, :destination_count, :source_count] / step_count**power
        del differences  # otherwise both stacks' would be in memory at once
    return BatchScores(moments, np.asarray(clean_metrics), np.asarray(corrupted_metrics))


class _Reproject(Hook):
    """Undoes the earlier hooks at the output of a projection."""

    def edit(self, value: Array, context: HookContext) -> Array:
        assert context.projection is not None
        return project_tokens(context.projection.inputs, context.projection.kernel, context.layout)


class _GradientIntegrator:
    """Sums the gradients of the metric at every node's inputs, over several values of the encoder's embeddings.

    Attributes:
        totals: The sums, for each of each block's `inputs`.
    """

    def __init__(self, graph_model: GraphModel, batch: Batch) -> None:
        self.totals: dict[EdgeBlock, list[InputGradients]] = {}
        self._graph_model = graph_model
        self._batch = batch
        self._head_inputs: dict[EdgeBlock, HeadInputs] = {}
        self._feed_forwards: list[GraphSublayer] = []
        self._offsets: Activations = {}  # all zero: the gradient with respect to one is the gradient at its site
        create_zeros = functools.cache(graph_model.create_zeros)
        width = graph_model.model.config.d_model
        assert batch.targets is not None
        token_shapes = {"encoder": batch.inputs.ids.shape, "decoder": batch.targets.shape}

        def add_offset(site: Site, *feature_shape: int) -> None:
            self._offsets[site] = create_zeros(*token_shapes[site.token_stack], *feature_shape)

        def add_totals(block: EdgeBlock, node_count: int) -> None:
            group_count, token_count = token_shapes[block.stack]
            shape = (group_count, node_count, token_count, width)
            self.totals[block] = [graph_model.create_zeros(*shape) for _ in block.inputs]

        for stack in STACKS:  # with these, the first layers use the programs that are compiled for the others
            add_offset(get_embedding_site(stack), width)
        add_offset(LOGIT_STREAM, width)
        add_totals(graph_model.graph.logit_edges, 1)
        for sublayer in itertools.chain.from_iterable(graph_model.graph.sublayers.values()):
            for block in sublayer.blocks:
                add_totals(block, graph_model.count_stored_nodes(sublayer))
                if sublayer.is_attention:
                    self._head_inputs[block] = graph_model.get_head_inputs(sublayer, block)
                    for site, kernel in self._head_inputs[block].kernels.items():
                        add_offset(site, *kernel.shape[:2])
                else:
                    self._feed_forwards.append(sublayer)
                    add_offset(Site.in_sublayer(sublayer.id, "residual"), width)
                    add_offset(Site.in_sublayer(sublayer.id, "after"), width)

    def add_gradients(self, embeddings: Float[Array, "groups tokens d_model"]) -> None:
        """Adds the gradients of a run on the encoder's `embeddings` to `totals`."""
        graph_model = self._graph_model
        config = graph_model.model.config
        gradients, streams = jax.grad(self._sum_metrics, has_aux=True)(self._offsets, embeddings)
        self._add_stream_gradient(graph_model.graph.logit_edges, gradients[LOGIT_STREAM])
        for sublayer in self._feed_forwards:
            # What passes through the skip connection is not the sublayer's.
            before, after = (gradients[Site.in_sublayer(sublayer.id, name)] for name in ("residual", "after"))
            self._add_stream_gradient(sublayer.stream_edges, before - after)
        for block, (stream_site, norm, kernels) in self._head_inputs.items():
            totals = self.totals[block]
            for index, (site, kernel) in enumerate(kernels.items()):
                total = _add_head_gradients(config, totals[index], streams[stream_site], norm, kernel, gradients[site])
                totals[index] = block_on_cpu_mesh(total, graph_model.model.mesh)

    def _add_stream_gradient(self, block: EdgeBlock, gradient: Float[Array, "groups tokens d_model"]) -> None:
        self.totals[block][0] += jnp.expand_dims(gradient, 1)

    def _sum_metrics(self, offsets: Activations, embeddings: Array) -> tuple[Array, Activations]:
        hooks: list[tuple[Site, Hook]] = []
        for site, offset in offsets.items():
            standing_hooks = self._graph_model.list_standing_hooks(site)
            if standing_hooks and site.name in HEADS.input_matrices:  # the gradient must pass through these
                hooks += [(site, _Reproject()), (site, Shift(offset)), *standing_hooks]
            else:
                hooks.append((site, Shift(offset)))
        metrics, streams = capture_activations(
            functools.partial(self._graph_model.run_pairs, self._batch),
            self._graph_model.model.config,
            [inputs.stream for inputs in self._head_inputs.values()],
            [(get_embedding_site("encoder"), Overwrite(embeddings)), *hooks],
            packed=True,
        )
        return metrics.sum(), streams


@functools.partial(jit_program, static_argnums=0, donate_argnums=1)
def _add_head_gradients(
    config: T5Config,
    total: InputGradients,
    stream: Float[Array, "groups tokens d_model"],
    norm: Array,
    kernel: Array,
    gradient: Float[Array, "groups tokens heads d_kv"],
) -> InputGradients:
    """Carries the `gradient` at `q`, `k` or `v` back through the norm, for each head separately."""
    inputs = jnp.broadcast_to(stream[:, None], total.shape)
    _, pull_back = jax.vjp(lambda values: project_head_inputs(config, values, norm, kernel), inputs)
    return total + pull_back(gradient)[0]


@functools.partial(jit_program, static_argnums=3)
def _sum_scores(
    gradients: Sequence[InputGradients], differences: Differences, layout: Layout, pair_count: int
) -> Float[Array, "2 inputs destinations sources"]:
    token_scores = layout.unpack_masked(einsum_float32("ightd,gtsd->gtihs", jnp.stack(gradients), differences))
    slot_scores = token_scores.sum(axis=2)
    # In the decoder, a pair's score is the sum over its two slots.
    scores = slot_scores.reshape(len(slot_scores), -1, pair_count, *slot_scores.shape[2:]).sum(axis=1)
    return layout.replicate(jnp.stack([scores, jnp.square(scores)]).sum(axis=(1, 2)))
