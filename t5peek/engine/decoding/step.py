"""One step of greedy decoding, and the loop that repeats it on the devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from t5peek.engine.decoding.state import DecodingState
from t5peek.engine.teacher_forcing import select_greedy_tokens
from t5peek.nn.compilation import jit_program
from t5peek.nn.hooks import HookList, HookSchedule
from t5peek.nn.layers import KVCache, ResidualStream
from t5peek.nn.layout import Layout
from t5peek.nn.network import T5, PackedSequences, Unembedding
from t5peek.tokenization.tokenizer import SpecialIds


def decode_step(
    network: T5, schedule: HookSchedule, state: DecodingState
) -> tuple[DecodingState, Int[Array, "groups rows"]]:
    """Decodes one token in every row.

    Args:
        network: The weights.
        schedule: The interventions.
        state: The buffers of its `caches` are donated.

    Returns:
        The next state, and its tokens replicated so that every host can read them. A token that equals the
        vocabulary's size means that the row's logits are not finite.
    """
    inputs = PackedSequences(state.tokens, state.layout)
    states, caches = network.decode(inputs, schedule, state.cross_cache, state.caches)
    tokens, replicated_tokens, positions = _select_next_tokens(network.unembedding, states, state.layout)
    layout = dataclasses.replace(state.layout, start_positions=positions)
    return DecodingState(tokens, layout, state.cross_cache, caches), replicated_tokens


@jit_program
def _select_next_tokens(unembedding: Unembedding, states: ResidualStream, layout: Layout) -> tuple[Array, Array, Array]:
    tokens = select_greedy_tokens(unembedding(states, layout), layout)
    return layout.shard(tokens), layout.replicate(tokens), layout.shard(layout.start_positions + 1)


@functools.partial(jit_program, donate_argnums=0, static_argnums=(7, 8))
def run_decoding_loop(
    caches: list[KVCache | None],
    state: DecodingState,
    network: T5,
    interventions: HookList,
    max_active_rows: Int[Array, ""],
    max_tokens: Int[Array, ""],
    max_steps: Int[Array, ""],
    length: int,
    special_ids: SpecialIds,
) -> tuple[list[KVCache | None], Int[Array, "groups rows length"], Int[Array, "groups rows"]]:
    """Repeats `decode_step` on the devices, as one program, until few rows are active or a row's cache is full.

    Args:
        caches: The `caches` of `state`, which are donated.
        state: The rows, without their `caches`.
        network: The weights.
        interventions: Applied at every step.
        max_active_rows: The loop ends once no group has more unfinished rows than this.
        max_tokens: The position at which a row finishes.
        max_steps: The loop ends after this many.
        length: Of `caches`.
        special_ids: The tokens that finish a row.

    Returns:
        The updated caches, the new tokens at their positions, and each row's length. Every host can read the last two.
    """

    def should_continue(carry: tuple) -> Array:
        _, _, lengths, is_active, _ = carry
        is_paused = (lengths == length) | (lengths - state.layout.start_positions == max_steps)
        return (is_active.sum(axis=1).max() > max_active_rows) & ~(is_active & is_paused).any()

    def run_step(carry: tuple) -> tuple:
        tokens, caches, lengths, is_active, answers = carry
        layout = dataclasses.replace(state.layout, start_positions=lengths)
        schedule = HookSchedule(network.config, interventions.pairs)
        following, _ = decode_step(network, schedule, DecodingState(tokens, layout, state.cross_cache, caches))
        is_written = is_active[..., None] & (jnp.arange(length) == lengths[..., None])
        answers = jnp.where(is_written, following.tokens[..., None], answers)
        lengths += is_active
        is_finite = following.tokens < network.config.vocab_size
        is_active &= is_finite & ~special_ids.is_eos(following.tokens) & (lengths < max_tokens)
        return following.tokens, following.caches, lengths, is_active, answers

    layout = state.layout
    answers = jnp.zeros((*state.tokens.shape, length), jnp.int32)
    carry = state.tokens, caches, layout.start_positions, layout.token_mask[..., 0], answers
    _, caches, lengths, _, answers = jax.lax.while_loop(should_continue, run_step, carry)
    return caches, layout.replicate(answers), layout.replicate(lengths)
