"""The T5 network.

Axes:
    groups: Shards of the mesh's `data` axis.
    examples: Example slots in a group.
    length: Padded tokens of one example.
    tokens: Packed tokens of all examples in a group.
    heads, d_kv, d_ff, d_model, vocab: As in `T5Config`. A compact model has fewer heads or neurons.

Each block is its own jitted call. All blocks of a stack then share one small program, which compiles much faster than
the whole network would, and the weights are never stacked or copied. The calls compose under `jax.jit` and `jax.grad`.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from t5peek.nn.compilation import jit_program
from t5peek.nn.config import STACKS, Stack, T5Config
from t5peek.nn.hooks import HookRunner, HookSchedule, Interventions, LayerHooks, LayerOutputs
from t5peek.nn.layers import Attention, FeedForward, KVCache, ResidualStream, normalize_stream
from t5peek.nn.layout import Layout, is_cpu_mesh
from t5peek.nn.projection import project_filled_tokens
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, CROSS_ATTENTION, HEADS, Sublayer, SublayerId
from t5peek.nn.units import IDENTITY_INDEX_MAP, UnitIndexMap


class PackedSequences(NamedTuple):
    """The token ids that enter one stack, with their layout."""

    ids: Int[Array, "groups tokens"]
    layout: Layout


class CrossAttentionCache(NamedTuple):
    """What the decoder reads of the encoder: each layer's keys and values, and the encoder's token mask."""

    layers: Sequence[KVCache | None] | Mapping[int, KVCache | None]  # None where a block has no cross-attention
    token_mask: Bool[Array, "groups examples length"]


class Block(nnx.Module):
    """One layer of either stack. Each sublayer is optional; an absent one costs nothing and has no sites."""

    def __init__(self, stack: Stack, modules: Mapping[str, Any], *, ends_layer: bool = True) -> None:
        self.stack = stack
        self.ends_layer = ends_layer  # whether it has the site `after`
        self.self_attention: Attention | None = nnx.data(modules.get("self_attention"))
        self.cross_attention: Attention | None = nnx.data(modules.get("cross_attention"))
        self.feed_forward: FeedForward | None = nnx.data(modules.get("feed_forward"))

    def select_sublayers(self, sublayers: Collection[Sublayer]) -> "Block":
        """Returns a block that has only `sublayers`, with the same weights."""
        modules = {sublayer.module: getattr(self, sublayer.module) for sublayer in sublayers}
        return Block(self.stack, modules, ends_layer=BLOCK_SUBLAYERS[self.stack][-1] in sublayers)


class Unembedding(nnx.Module):
    """Projects the decoder's final states to logits."""

    def __init__(self, config: T5Config, kernel: nnx.Param) -> None:
        self.scale = config.d_model**-0.5 if config.scaled_output else 1.0
        self.kernel = kernel

    def __call__(
        self, x: ResidualStream, layout: Layout, token_ids: Array | None = None
    ) -> Float[Array, "groups tokens vocab"]:
        """Returns the logits of the states `x`, which have `layout`, for all tokens or only for `token_ids`."""
        kernel = self.kernel[...] if token_ids is None else self.kernel[...][token_ids]
        return project_filled_tokens(x * self.scale, kernel, layout)


class _CallHooks(NamedTuple):
    standing: LayerHooks
    scheduled: LayerHooks


def _jit_with_hooks(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Compiles `function(runner, *arguments)`, called as `(network, schedule, call, layer, layout, *arguments)`."""

    def run_with_hooks(hooks: _CallHooks, layout: Layout, *arguments: Any) -> tuple[Any, LayerOutputs]:
        runner = HookRunner(hooks.scheduled, layout, hooks.standing)
        return function(runner, *arguments), runner.outputs

    def run_checkpointed(hooks: _CallHooks, layout: Layout, *arguments: Any) -> tuple[Any, LayerOutputs]:
        # The backward pass stores only matrix products, and recomputes the cheap operations between them.
        return jax.checkpoint(
            run_with_hooks,
            policy=jax.checkpoint_policies.dots_saveable,
            prevent_cse=not is_cpu_mesh(layout.mesh),  # on accelerators, both passes are one program
            static_argnums=jit_options.get("static_argnums", ()),
        )(hooks, layout, *arguments)

    run_checkpointed.__name__ = function.__name__
    compiled = jit_program(run_checkpointed, **jit_options)

    def run_scheduled(
        network: "T5", schedule: HookSchedule, call: str, layer: int, layout: Layout, *arguments: Any
    ) -> Any:
        hooks = _CallHooks(network.standing_hooks.get((call, layer), {}), schedule.get_hooks(call, layer))
        is_traceable = all(hook.is_traceable for site_hooks in hooks.scheduled.values() for hook in site_hooks)
        result, outputs = (compiled if is_traceable else run_with_hooks)(hooks, layout, *arguments)
        schedule.add_outputs(layer, outputs)
        return result

    return run_scheduled


@functools.partial(_jit_with_hooks, static_argnums=2)
def _embed(runner: HookRunner, stack: Stack, table: Array, token_ids: Array) -> ResidualStream:
    return runner.apply_hooks(f"{stack}_embedding", "output", runner.layout.shard(table[token_ids].astype(jnp.float32)))


@functools.partial(_jit_with_hooks, donate_argnums=2)  # the cache is updated in place
def _run_block(
    runner: HookRunner,
    cache: KVCache | None,
    block: Block,
    x: ResidualStream,
    bias_table: Array,
    source: tuple[KVCache, Array],
) -> tuple[ResidualStream, KVCache | None]:
    is_decoder = block.stack == "decoder"
    if block.self_attention is not None:
        x, cache = block.self_attention.attend_to_self(x, bias_table, cache, runner, causal=is_decoder)
    if block.cross_attention is not None:
        x = block.cross_attention.attend_to_encoder(x, *source, runner)
    if block.feed_forward is not None:
        x = block.feed_forward(x, runner)
    if block.ends_layer:
        x = runner.apply_hooks(f"{block.stack}_ff", "after", x)
    return x, cache if is_decoder else None


@functools.partial(_jit_with_hooks, static_argnums=(2, 3))
def _apply_final_norm(
    runner: HookRunner, stack: Stack, config: T5Config, scale: Array, x: ResidualStream
) -> ResidualStream:
    x = runner.apply_hooks(f"{stack}_final", "residual", x)
    return runner.apply_hooks(f"{stack}_final", "output", normalize_stream(f"{stack}_final", x, scale, config, runner))


@_jit_with_hooks
def _project_encoder_states(runner: HookRunner, attention: Attention, states: ResidualStream) -> KVCache:
    return attention.project_keys_values(states, runner)


class T5(nnx.Module):
    """T5 1.0 and 1.1. `encode` and `decode` run a stack; the other methods are their steps.

    Every method takes the `HookSchedule` whose hooks it applies, and the `Layout` of its tokens.

    Args:
        config: The architecture.
        weights: Named as by `get_parameter_axes`. A sublayer that has none is left out of its block.
        index_maps: By weight prefix, for the sublayers that have lost units.
        interventions: Standing hooks, which every method applies before those of its schedule.
    """

    def __init__(
        self,
        config: T5Config,
        weights: Mapping[str, Array],
        index_maps: Mapping[str, UnitIndexMap] = {},
        interventions: Interventions = (),
    ) -> None:
        def build_block(stack: Stack, layer: int) -> Block:
            modules = {}
            for sublayer in BLOCK_SUBLAYERS[stack]:
                prefix = SublayerId(sublayer, layer).weight_prefix
                if f"{prefix}/norm" in weights:
                    names = ["norm", *sublayer.unit_kind.list_matrices(config)]
                    own_weights = {name: weights[f"{prefix}/{name}"] for name in names}
                    module_class = Attention if sublayer.unit_kind is HEADS else FeedForward
                    index_map = index_maps.get(prefix, IDENTITY_INDEX_MAP)
                    modules[sublayer.module] = module_class(config, sublayer, own_weights, index_map)
            return Block(stack, modules)

        self.config = config
        self.standing_hooks = nnx.data(dict(HookSchedule(config, interventions).hooks_by_call))
        self.embedding = nnx.Param(weights["embedding"])
        self.decoder_embedding = self.embedding if config.shared_embedding else nnx.Param(weights["decoder_embedding"])
        self.unembedding = Unembedding(config, self.embedding if config.tied_output else nnx.Param(weights["output"]))
        self.blocks = nnx.Dict(
            {
                stack: nnx.List([build_block(stack, layer) for layer in range(config.get_layer_count(stack))])
                for stack in STACKS
            }
        )
        self.final_norms = nnx.Dict({stack: nnx.Param(weights[f"{stack}/final_norm"]) for stack in STACKS})
        self.bias_tables = nnx.Dict(
            {name: nnx.Param(table) for name, table in weights.items() if name.endswith("/position_bias")}
        )

    def encode(self, inputs: PackedSequences, schedule: HookSchedule) -> CrossAttentionCache:
        """Returns every decoder layer's cross-attention keys and values of the encoded `inputs`."""
        states, _ = self._run_stack("encoder", inputs, schedule)
        layers = range(self.config.decoder_layers)
        caches = [self.project_encoder_states(layer, states, inputs.layout, schedule) for layer in layers]
        return CrossAttentionCache(caches, inputs.layout.token_mask)

    def decode(
        self,
        inputs: PackedSequences,
        schedule: HookSchedule,
        cross_cache: CrossAttentionCache,
        caches: Sequence[KVCache | None] | None = None,
    ) -> tuple[ResidualStream, list[KVCache | None]]:
        """Runs the decoder.

        Args:
            inputs: Whole sequences, or with `caches` one token for each example.
            schedule: The hooks.
            cross_cache: From `encode`.
            caches: Each layer's self-attention keys and values of the earlier tokens. Their buffers are donated.

        Returns:
            The states for `unembedding`, `[groups, tokens, d_model]`, and each layer's updated keys and values.
        """
        return self._run_stack("decoder", inputs, schedule, cross_cache, caches)

    def embed(self, stack: Stack, inputs: PackedSequences, schedule: HookSchedule) -> ResidualStream:
        """Returns the stream of `inputs` as it enters `stack`."""
        table = self.embedding if stack == "encoder" else self.decoder_embedding
        return _embed(self, schedule, f"{stack}_embedding", 0, inputs.layout, stack, table.get_value(), inputs.ids)

    def run_block(
        self,
        block: Block,
        layer: int,
        x: ResidualStream,
        layout: Layout,
        schedule: HookSchedule,
        cross_cache: CrossAttentionCache | None = None,
        cache: KVCache | None = None,
    ) -> tuple[ResidualStream, KVCache | None]:
        """Runs one block.

        Args:
            block: One of `blocks`, or a selection of its sublayers.
            layer: Its index in its stack.
            x: `[groups, tokens, d_model]`.
            layout: Of `x`.
            schedule: The hooks.
            cross_cache: Needed if the block has cross-attention.
            cache: As one entry of `caches` in `decode`.

        Returns:
            The stream after the block, and in the decoder its self-attention keys and values.
        """
        table_name = f"{block.stack}/{0 if self.config.shared_position_bias else layer}/position_bias"
        bias_table = self.bias_tables[table_name].get_value()
        source = None if cross_cache is None else (cross_cache.layers[layer], cross_cache.token_mask)
        return _run_block(self, schedule, f"{block.stack}_block", layer, layout, cache, block, x, bias_table, source)

    def apply_final_norm(
        self, stack: Stack, x: ResidualStream, layout: Layout, schedule: HookSchedule
    ) -> ResidualStream:
        """Returns the output of `stack`, from the stream `x` that leaves its last block."""
        scale = self.final_norms[stack].get_value()
        return _apply_final_norm(self, schedule, f"{stack}_final", 0, layout, stack, self.config, scale, x)

    def project_encoder_states(
        self, layer: int, states: ResidualStream, layout: Layout, schedule: HookSchedule
    ) -> KVCache | None:
        """Returns the keys and values of the encoder's output `states`, for the cross-attention of `layer`."""
        attention = self.blocks["decoder"][layer].cross_attention
        if attention is None:
            return None
        return _project_encoder_states(self, schedule, CROSS_ATTENTION.name, layer, layout, attention, states)

    def _run_stack(
        self,
        stack: Stack,
        inputs: PackedSequences,
        schedule: HookSchedule,
        cross_cache: CrossAttentionCache | None = None,
        caches: Sequence[KVCache | None] | None = None,
    ) -> tuple[ResidualStream, list[KVCache | None]]:
        x = self.embed(stack, inputs, schedule)
        updated_caches = []
        for layer, block in list(enumerate(self.blocks[stack]))[schedule.first_layers.get(stack, 0) :]:
            cache = caches[layer] if caches else None
            x, cache = self.run_block(block, layer, x, inputs.layout, schedule, cross_cache, cache)
            updated_caches.append(cache)
        return self.apply_final_norm(stack, x, inputs.layout, schedule), updated_caches
