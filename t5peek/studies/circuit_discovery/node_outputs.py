"""Runs a batch of pairs, and records how each node's output differs between the clean and the corrupted run."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from t5peek.common.errors import UserError
from t5peek.engine.batching import Batch
from t5peek.engine.model import Model
from t5peek.engine.sharding import block_on_cpu_mesh
from t5peek.engine.teacher_forcing import ForwardOutput, run_forward, score_targets
from t5peek.methods.contrast_pairs import compute_metric
from t5peek.nn.capture import capture_activations
from t5peek.nn.compilation import jit_program
from t5peek.nn.config import STACKS, Stack, T5Config
from t5peek.nn.hooks import Hook, HookContext, HookSchedule, Interventions, Site
from t5peek.nn.layers import apply_rms_norm
from t5peek.nn.layout import get_batch_sharding, take_rows
from t5peek.nn.products import einsum_float32
from t5peek.nn.sublayers import HEADS, SUBLAYERS, SublayerId
from t5peek.studies.circuit_discovery.graph import EdgeBlock, Graph, GraphSublayer
from t5peek.studies.circuit_discovery.pair_batches import PairBatch

Activations = dict[Site, Array]  # packed
Differences = Float[Array, "groups tokens sources d_model"]  # each node's output, minus that in the corrupted run
Metrics = Float[Array, "groups pairs"]

LOGIT_STREAM = Site("decoder_final", 0, "residual")
_ENCODER_STREAM = Site("encoder_final", 0, "residual")


class Overwrite(Hook):
    """Replaces the packed activation by `value`."""

    value: Array

    def edit(self, value: Array, context: HookContext) -> Array:
        return self.value


class HeadInputs(NamedTuple):
    """How the heads of one `EdgeBlock` read the residual stream.

    Attributes:
        stream: The site of the stream that they read.
        norm: The scale of the norm between the stream and the projections.
        kernels: `[heads, d_kv, d_model]`, by the site that each projection computes.
    """

    stream: Site
    norm: Array
    kernels: dict[Site, Array]


def project_head_inputs(
    config: T5Config, inputs: Float[Array, "groups heads tokens d_model"], norm: Array, kernel: Array
) -> Float[Array, "groups tokens heads d_kv"]:
    """Returns the queries, keys or values of heads that each have their own `inputs` to `norm` and `kernel`."""
    return einsum_float32("ghtd,hkd->gthk", apply_rms_norm(inputs, norm, config), kernel)


def get_embedding_site(stack: Stack) -> Site:
    """Returns the site of the first node of `stack`."""
    return Site(f"{stack}_embedding", 0, "output")


def get_output_site(sublayer: GraphSublayer) -> Site:
    """Returns the site that the outputs of the nodes of `sublayer` are computed from."""
    return Site.in_sublayer(sublayer.id, HEADS.site if sublayer.is_attention else "output")


@jax.jit
def repeat_for_targets[T](encoder_outputs: T) -> T:
    """Returns each `[groups, pairs, ...]` leaf of `encoder_outputs` twice: for the answers and for the contrasts."""
    return jax.tree.map(lambda values: jnp.concatenate([values, values], axis=1), encoder_outputs)


@dataclasses.dataclass(frozen=True)
class GraphModel:
    """A model, with the operations that scoring its graph's edges and running its circuits share."""

    model: Model
    graph: Graph

    def __post_init__(self) -> None:
        sublayers = {sublayer.id for stack in STACKS for sublayer in self.graph.sublayers[stack]}
        for site, _ in self.model.standing_interventions:
            if not _is_within_node(site, sublayers):
                raise UserError(
                    f"The intervention at {site} is not within one node of this model's graph, so edges are "
                    "undefined. Use an embedding, a head's q, k, v, scores, pattern or head, or a feed-forward "
                    "sublayer's hidden, output or after, which is the stream that leaves its layer."
                )

    def run_pairs(self, batch: Batch, schedule: HookSchedule) -> Metrics:
        """Returns the metric of one side, `batch`, of a `PairBatch`, under the hooks of `schedule`."""
        network = self.model.network
        cross_cache = repeat_for_targets(network.encode(batch.inputs, schedule))
        return self.compute_metrics(batch, run_forward(network, batch, schedule, cross_cache))

    def compute_metrics(self, batch: Batch, forward: ForwardOutput) -> Metrics:
        """Returns the metric of each pair of `batch`, from the decoder's final states in `forward`."""
        return compute_metric(jnp.split(score_targets(self.model.network, batch, forward).log_probs, 2, axis=1))

    def capture_outputs[T](
        self,
        run: Callable[[HookSchedule], T],
        sublayers: Sequence[GraphSublayer],
        sites: Sequence[Site] = (),
        hooks: Interventions = (),
    ) -> tuple[T, Activations]:
        """Calls `run` under `hooks`. Returns its result, and `sites` and `get_output_site` of each of `sublayers`."""
        # An intervention on the stream that leaves a layer counts as part of that layer's feed-forward node.
        edited = [site for site, _ in self.model.standing_interventions if site.name == "after"]
        output_sites = list(map(get_output_site, sublayers))
        edited = [site for site in edited if site._replace(name="output") in output_sites]
        all_sites = [*sites, *output_sites, *edited, *(site._replace(name="residual") for site in edited)]
        result, activations = capture_activations(run, self.model.config, all_sites, hooks, packed=True)
        for site in edited:
            activations[site._replace(name="output")] = activations[site] - activations[site._replace(name="residual")]
        return result, activations

    def record_run(self, batch: Batch) -> tuple[Metrics, Activations]:
        """Returns the metrics of `batch`, every node's output and every stream that a node reads."""
        sublayers = [sublayer for stack in STACKS for sublayer in self.graph.sublayers[stack]]
        sites = [LOGIT_STREAM, _ENCODER_STREAM, *map(get_embedding_site, STACKS)]
        sites += [Site.in_sublayer(sublayer.id, "residual") for sublayer in sublayers]
        return self.capture_outputs(functools.partial(self.run_pairs, batch), sublayers, sites)

    def list_standing_hooks(self, site: Site) -> Interventions:
        """Returns the model's own interventions at `site`, to repeat after a hook that replaces their result."""
        return [pair for pair in self.model.standing_interventions if pair[0] == site]

    def record_corrupted_run(self, batch: PairBatch) -> tuple[Metrics, Activations]:
        """Returns `record_run` of the corrupted questions of `batch`, at the positions of the clean ones."""
        metrics, activations = self.record_run(batch.corrupted)
        encoder_sites = [site for site in activations if site.stack == "encoder"]
        aligned = [take_rows(activations[site], batch.alignment) for site in encoder_sites]
        return metrics, activations | dict(zip(encoder_sites, aligned, strict=True))

    def get_head_inputs(self, sublayer: GraphSublayer, block: EdgeBlock) -> HeadInputs:
        """Returns how the heads of `sublayer` read the inputs of `block`, which is one of its blocks."""
        weights = self.model.weights
        prefix = sublayer.id.weight_prefix
        kernels = {Site.in_sublayer(sublayer.id, name): weights[f"{prefix}/{name}"] for name in block.inputs}
        if block is sublayer.encoder_edges:
            return HeadInputs(_ENCODER_STREAM, weights["encoder/final_norm"], kernels)
        return HeadInputs(Site.in_sublayer(sublayer.id, "residual"), weights[f"{prefix}/norm"], kernels)

    def count_stored_nodes(self, sublayer: GraphSublayer) -> int:
        """Returns the nodes of `sublayer` on the devices, where a compact model has all-zero heads after its own."""
        return self.model.weights[sublayer.id.output_matrix].shape[1] if sublayer.is_attention else 1

    def create_zeros(self, *shape: int) -> Array:
        """Returns float32 zeros of `shape`, which starts with the groups."""
        return jnp.zeros(shape, np.float32, device=get_batch_sharding(self.model.mesh))

    def create_differences(self, stack: Stack, corrupted: Activations) -> Differences:
        """Returns zeros for every source of `stack`, at the tokens of `corrupted`."""
        ends = (
            sublayer.first_source_index + self.count_stored_nodes(sublayer) for sublayer in self.graph.sublayers[stack]
        )
        group_count, token_count, width = corrupted[get_embedding_site(stack)].shape
        return self.create_zeros(group_count, token_count, max(ends, default=1), width)

    def write_differences(
        self, differences: Differences, sublayer: GraphSublayer | None, value: Array, corrupted_value: Array
    ) -> Differences:
        """Stores the differences of one sublayer's nodes. Call it in the order of the forward pass.

        Args:
            differences: From `create_differences`. Its buffer is donated.
            sublayer: None for the embedding.
            value: The activation at `get_output_site`, or at `get_embedding_site`.
            corrupted_value: The same in the corrupted run.

        Returns:
            The updated `differences`.
        """
        index = np.int32(sublayer.first_source_index if sublayer else 0)
        kernel = self.model.weights[sublayer.id.output_matrix] if sublayer and sublayer.is_attention else None
        return block_on_cpu_mesh(
            _write_differences(differences, index, value, corrupted_value, kernel), self.model.mesh
        )


def _is_within_node(site: Site, sublayers: Collection[SublayerId]) -> bool:
    if site.sublayer not in SUBLAYERS:
        return site.sublayer != _ENCODER_STREAM.sublayer and site != LOGIT_STREAM
    sublayer = SUBLAYERS[site.sublayer]
    if site.unit_kind is not None:
        return site.name != "result"
    return sublayer.unit_kind is not HEADS and site.name != "residual" and (sublayer, site.layer) in sublayers


@functools.partial(jit_program, donate_argnums=0)
def _write_differences(
    differences: Differences, index: Array, value: Array, corrupted_value: Array, kernel: Array | None
) -> Differences:
    difference = value - corrupted_value
    update = difference[:, :, None] if kernel is None else einsum_float32("gthk,dhk->gthd", difference, kernel)
    return jax.lax.dynamic_update_slice_in_dim(differences, update, index, axis=2)
