import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5peek
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.decoding import scheduler
from t5peek.engine.decoding.state import DecodingState, allocate_caches
from t5peek.engine.decoding.step import decode_step
from t5peek.engine.sharding import create_mesh
from t5peek.engine.teacher_forcing import select_greedy_tokens
from t5peek.nn.hooks import HookSchedule
from t5peek.nn.layout import Layout
from t5peek.tokenization.tokenizer import SpecialIds
from tests import reference_t5, tiny

EXAMPLES = tiny.make_examples(21) + tiny.make_examples(4, seed=1, longest_input=30)
INPUTS = [TokenizedExample(example.inputs) for example in EXAMPLES]
MAX_TOKENS = 40  # above the cache's initial length
MASK = tiny.make_head_mask()
WEIGHTS = tiny.make_weights()


@pytest.fixture(scope="module")
def expected():
    answers = np.array(
        [reference_t5.decode_greedily(WEIGHTS, MASK.factors, inputs, tiny.CONFIG, MAX_TOKENS) for inputs, _ in INPUTS]
    )
    lengths = set((answers > 0).sum(axis=1))
    assert len(lengths) > 4 and MAX_TOKENS in lengths, "the answers must vary in length, up to the limit"
    return answers


@pytest.mark.parametrize(
    "sizes", [{}, {"decode_rows": 4, "batch_tokens": 64}, {"decode_rows": 4, "batch_tokens": 64, "fuses_layers": True}]
)
def test_answers_match_reference_for_any_device_profile(tiny_model, expected, sizes):
    actual = tiny.with_device_profile(tiny_model, **sizes).run(INPUTS, mask=MASK, max_answer_tokens=MAX_TOKENS).answers
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("max_tokens", [2, MAX_TOKENS])
def test_continuing_from_teacher_forcing_gives_same_answers(tiny_model, expected, max_tokens):
    # Targets that equal the model's answer, that share a prefix with it, and that are unrelated.
    targets = [
        [answer[answer > 0].tolist()[:7], [*answer[answer > 1].tolist()[:3], 9, 1], example.target][index % 3]
        for index, (answer, example) in enumerate(zip(expected, EXAMPLES, strict=True))
    ]
    examples = [TokenizedExample(example.inputs, target) for example, target in zip(EXAMPLES, targets, strict=True)]
    outputs = tiny.with_device_profile(tiny_model, decode_rows=4).run(examples, mask=MASK, max_answer_tokens=max_tokens)
    np.testing.assert_array_equal(outputs.answers, expected[:, :max_tokens])
    log_probs = [reference_t5.compute_log_prob(WEIGHTS, MASK.factors, *example, tiny.CONFIG) for example in examples]
    np.testing.assert_allclose(outputs.log_probs, log_probs, atol=1e-4)


def test_pool_shrinks_as_rows_finish(tiny_model, expected, monkeypatch):
    row_counts = []

    def count_rows(network, schedule, state):
        row_counts.append(state.tokens.shape[1])
        return decode_step(network, schedule, state)

    monkeypatch.setattr(scheduler, "decode_step", count_rows)
    tiny_model.run(INPUTS, mask=MASK, max_answer_tokens=MAX_TOKENS)
    assert sum(row_counts) <= 2 * (expected > 0).sum()
    assert len(row_counts) == MAX_TOKENS


def test_decode_step_under_while_loop_gives_scheduler_answers(tiny_model):
    network, schedule = tiny_model.network, HookSchedule(tiny.CONFIG, MASK.to_interventions(tiny.CONFIG))
    (batch,) = tiny_model.iterate_batches(INPUTS)
    is_filled = batch.indices >= 0
    zeros = jnp.zeros(is_filled.shape, jnp.int32)
    seeds = batch.inputs.layout.seeds
    layout = Layout(token_mask=is_filled[..., None], start_positions=zeros, seeds=seeds, mesh=tiny_model.mesh)
    attentions = [block.self_attention for block in network.blocks["decoder"]]
    caches = allocate_caches(attentions, is_filled.shape[1], MAX_TOKENS, tiny_model.mesh)
    state = DecodingState(zeros, layout, network.encode(batch.inputs, schedule), caches)

    def should_continue(carry):
        position, _, is_finished, _ = carry
        return (position < MAX_TOKENS) & ~is_finished.all()

    def run_step(carry):
        position, state, is_finished, answers = carry
        state, tokens = decode_step(network, schedule, state)
        answers = answers.at[..., position].set(jnp.where(is_finished, 0, tokens))
        return position + 1, state, is_finished | (tokens == tiny.EOS_ID), answers

    initial = 0, state, ~is_filled, jnp.zeros((*is_filled.shape, MAX_TOKENS), jnp.int32)
    *_, actual = jax.lax.while_loop(should_continue, run_step, initial)
    expected = tiny_model.run(INPUTS, mask=MASK, max_answer_tokens=MAX_TOKENS).answers
    np.testing.assert_array_equal(np.asarray(actual)[is_filled], expected[batch.indices[is_filled]])


def test_special_ids_come_from_tokenizer(tiny_model):
    special_ids = SpecialIds(pad=200, eos=201, decoder_start=202, eos_ids=(201,))
    tokenizer = copy.copy(tiny_model.text.tokenizer)
    tokenizer.special_ids = special_ids
    weights = tiny.make_weights()
    weights["output"][[tiny.EOS_ID, special_ids.eos]] = weights["output"][[special_ids.eos, tiny.EOS_ID]]
    text = dataclasses.replace(tiny_model.text, tokenizer=tokenizer)
    model = dataclasses.replace(tiny.with_weights(tiny_model, weights), text=text)

    expected = np.array(
        [
            reference_t5.decode_greedily(weights, tiny.ONES, e.inputs, tiny.CONFIG, MAX_TOKENS, special_ids)
            for e in INPUTS
        ]
    )
    assert (expected[:, -1] == special_ids.pad).any(), "an answer must end before the limit"
    np.testing.assert_array_equal(model.run(INPUTS, max_answer_tokens=MAX_TOKENS).answers, expected)
    outputs = model.run(EXAMPLES, max_answer_tokens=MAX_TOKENS)
    np.testing.assert_array_equal(outputs.answers, expected)
    start_id = special_ids.decoder_start
    log_probs = [
        reference_t5.compute_log_prob(weights, tiny.ONES, *e, tiny.CONFIG, start_id=start_id) for e in EXAMPLES
    ]
    np.testing.assert_allclose(outputs.log_probs, log_probs, atol=1e-4)

    inputs, targets = [[0, 5, 201], [7, 0, 9, 4, 201]], [[0, 6, 201], [8, 201]]  # 0 is an ordinary token here
    for actual, *example in zip(model.logits(inputs, targets), inputs, targets, strict=True):
        logits, _ = reference_t5.run_forward(weights, tiny.ONES, *example, tiny.CONFIG, start_id=start_id)
        np.testing.assert_allclose(actual[: len(logits)], logits, atol=1e-4)
    (token_ids,) = text.encode(["Paris"])
    assert token_ids[-1] == special_ids.eos and text.decode([[*token_ids, 5, special_ids.pad]]) == ["Paris"]


def test_new_masks_and_noise_levels_need_no_compilation(tiny_model):
    compilations = []

    def record_event(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    def run_model(seed):
        noise = [t5peek.Noise.at(t5peek.Site("decoder", 1, "v"), sigma=seed + 1, seed=seed)]
        mask = tiny.make_head_mask(seed) if seed else None
        tiny_model.run(INPUTS[:1], mask=mask, interventions=noise, max_answer_tokens=5)
        t5peek.studies.importance(tiny_model, t5peek.questions()[:2], mask=mask)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        run_model(0)
        initial_count = len(compilations)
        run_model(1)
        run_model(2)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert 0 < initial_count == len(compilations) < 60


@settings(derandomize=True, deadline=None, max_examples=30)
@given(size=st.sampled_from([384, 100, 7]), seed=st.integers(0, 1000))
def test_greedy_token_is_first_of_equal_logits(size, seed):
    layout = Layout(token_mask=None, start_positions=None, seeds=None, mesh=create_mesh(1))
    logits = np.random.default_rng(seed).integers(0, 40, (5, size)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(select_greedy_tokens)(logits, layout), logits.argmax(axis=-1))


def test_non_finite_logits_stop_decoding(tiny_model):
    interventions = [(t5peek.Site("decoder_ff", 0, "output"), t5peek.Shift(np.float32("nan")))]
    with pytest.raises(t5peek.UserError, match="not finite"):
        tiny_model.answer(["Why?"], interventions=interventions)
