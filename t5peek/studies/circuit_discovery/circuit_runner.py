"""Runs the network with only a circuit's edges. Every other edge carries its source's output in the corrupted run.

An input is the corrupted run's stream plus, for each circuit edge into it, its source's difference from that run.
The network's own sublayers run one at a time, because each needs the outputs of the nodes before it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from t5peek.engine.teacher_forcing import ForwardOutput
from t5peek.nn.compilation import jit_program
from t5peek.nn.config import STACKS, Stack
from t5peek.nn.hooks import Hook, HookSchedule, Interventions, Site
from t5peek.nn.layout import is_cpu_mesh
from t5peek.nn.network import CrossAttentionCache
from t5peek.nn.products import einsum_float32
from t5peek.studies.circuit_discovery.graph import EdgeBlock, GraphSublayer
from t5peek.studies.circuit_discovery.node_outputs import (
    LOGIT_STREAM,
    Differences,
    GraphModel,
    Metrics,
    Overwrite,
    get_embedding_site,
    get_output_site,
    project_head_inputs,
    repeat_for_targets,
)
from t5peek.studies.circuit_discovery.pair_batches import PairBatch

Circuit = Bool[np.ndarray, " edges"]
_NodeInputs = Float[Array, "groups nodes tokens d_model"]

_MAX_SPARSE_DENSITY = 1 / 16  # above this, a CPU multiplies all edges faster than it adds the circuit's


class CircuitRunner:
    """Runs circuits of `graph_model` on the pairs of `batch`.

    Attributes:
        clean_metrics: Of the ordinary run on the clean questions.
        corrupted_metrics: Of the ordinary run on the corrupted questions.
    """

    def __init__(self, graph_model: GraphModel, batch: PairBatch) -> None:
        self._graph_model = graph_model
        self._network = graph_model.model.network
        self._config = graph_model.model.config
        self._batch = batch.clean
        self.clean_metrics, clean = graph_model.record_run(batch.clean)
        self.corrupted_metrics, self._corrupted = graph_model.record_corrupted_run(batch)
        # All circuits share these buffers. An earlier circuit's entries have weight 0 until they are overwritten.
        self._differences = {stack: graph_model.create_differences(stack, self._corrupted) for stack in STACKS}
        for stack in STACKS:
            self._store_output(stack, None, clean[get_embedding_site(stack)])

    def run_circuit(self, circuit: Circuit) -> Metrics:
        """Returns each pair's metric when only the edges at which `circuit` is true carry the clean question."""
        graph = self._graph_model.graph
        for stack in STACKS:
            for sublayer in graph.sublayers[stack]:
                self._run_sublayer(sublayer, circuit)
        stream = self._build_stream(graph.logit_edges, LOGIT_STREAM, circuit)
        schedule = HookSchedule(self._config)
        states = self._network.apply_final_norm("decoder", stream, self._batch.decoder_layout, schedule)
        no_cache = CrossAttentionCache([], self._batch.inputs.layout.token_mask)
        return self._graph_model.compute_metrics(self._batch, ForwardOutput(no_cache, states))

    def _run_sublayer(self, sublayer: GraphSublayer, circuit: Circuit) -> None:
        kind, layer = sublayer.id
        stream_site = Site.in_sublayer(sublayer.id, "residual")
        hooks: Interventions = ()
        if sublayer.is_attention:
            stream = self._corrupted[stream_site]  # no head reads it, as `hooks` replace the projections
            hooks = self._build_head_hooks(sublayer, sublayer.stream_edges, circuit)
        else:
            stream = self._build_stream(sublayer.stream_edges, stream_site, circuit)
        block = self._network.blocks[kind.stack][layer].select_sublayers([kind])
        layout = self._batch.get_layout(kind.stack)
        cross_cache = self._build_cross_cache(sublayer, circuit)

        def run_block(schedule: HookSchedule) -> None:
            self._network.run_block(block, layer, stream, layout, schedule, cross_cache)

        _, outputs = self._graph_model.capture_outputs(run_block, [sublayer], hooks=hooks)
        self._store_output(kind.stack, sublayer, outputs[get_output_site(sublayer)])

    def _build_cross_cache(self, sublayer: GraphSublayer, circuit: Circuit) -> CrossAttentionCache | None:
        if sublayer.encoder_edges is None:
            return None
        layer = sublayer.id.layer
        layout = self._batch.inputs.layout
        schedule = HookSchedule(self._config, self._build_head_hooks(sublayer, sublayer.encoder_edges, circuit))
        unread_states = self._corrupted[get_embedding_site("encoder")]
        cache = self._network.project_encoder_states(layer, unread_states, layout, schedule)
        cache, token_mask = repeat_for_targets((cache, layout.token_mask))
        return CrossAttentionCache({layer: cache}, token_mask)

    def _build_head_hooks(self, sublayer: GraphSublayer, block: EdgeBlock, circuit: Circuit) -> Interventions:
        stream_site, norm, kernels = self._graph_model.get_head_inputs(sublayer, block)
        inputs = self._sum_inputs(block, stream_site, circuit, self._graph_model.count_stored_nodes(sublayer))
        hooks: list[tuple[Site, Hook]] = []
        for (site, kernel), head_inputs in zip(kernels.items(), inputs, strict=True):
            hooks.append((site, Overwrite(_project_head_inputs(self._config, head_inputs, norm, kernel))))
            hooks += self._graph_model.list_standing_hooks(site)
        return hooks

    def _build_stream(self, block: EdgeBlock, stream_site: Site, circuit: Circuit) -> Array:
        (inputs,) = self._sum_inputs(block, stream_site, circuit, 1)
        return inputs.squeeze(axis=1)

    def _sum_inputs(self, block: EdgeBlock, stream_site: Site, circuit: Circuit, node_count: int) -> list[_NodeInputs]:
        """Returns an array for each of `block.inputs`. Padding gives all layers one shape, and so one program."""
        stream = self._corrupted[stream_site]
        differences = self._differences[block.stack]
        input_count, destination_count, source_count = block.shape
        weights = np.zeros((input_count, node_count, differences.shape[2]), np.float32)
        weights[:, :destination_count, :source_count] = block.get_view(circuit)
        is_sparse = weights.sum() <= weights.shape[2] + weights.size * _MAX_SPARSE_DENSITY
        if is_sparse and is_cpu_mesh(self._graph_model.model.mesh):
            return [_sum_sparse_edges(stream, differences, input_weights) for input_weights in weights]
        return _sum_dense_edges(stream, differences, weights)

    def _store_output(self, stack: Stack, sublayer: GraphSublayer | None, value: Array) -> None:
        corrupted_value = self._corrupted[get_output_site(sublayer) if sublayer else get_embedding_site(stack)]
        differences = self._differences[stack]
        self._differences[stack] = self._graph_model.write_differences(differences, sublayer, value, corrupted_value)


_project_head_inputs = jit_program(project_head_inputs, static_argnums=0)


@jit_program
def _sum_dense_edges(
    stream: Array, differences: Differences, weights: Float[Array, "inputs nodes sources"]
) -> list[_NodeInputs]:
    # With one product for each token, XLA does not transpose `differences`, which takes longer than multiplying.
    rows = weights.reshape(-1, weights.shape[-1])
    token_rows = jax.lax.optimization_barrier(jnp.broadcast_to(rows, (*stream.shape[:2], *rows.shape)))
    sums = jax.lax.optimization_barrier(einsum_float32("gtns,gtsd->gtnd", token_rows, differences))
    return [stream[:, None] + part.swapaxes(1, 2) for part in jnp.split(sums, len(weights), axis=2)]


@jit_program
def _sum_sparse_edges(stream: Array, differences: Differences, weights: Float[Array, "nodes sources"]) -> _NodeInputs:
    """Adds one edge at a time, so that a CPU reads only the differences that the circuit uses."""
    nodes, sources = jnp.nonzero(weights, size=weights.size)

    def add_edge(index: Array, inputs: _NodeInputs) -> _NodeInputs:
        total = inputs[:, nodes[index]] + differences[:, :, sources[index]]
        return jax.lax.dynamic_update_index_in_dim(inputs, total, nodes[index], axis=1)

    return jax.lax.fori_loop(0, jnp.count_nonzero(weights), add_edge, stream[:, None].repeat(len(weights), axis=1))
