import dataclasses

import numpy as np
import pytest
import scipy.stats

import t5peek
from t5peek import UserError, studies
from t5peek.evaluation import passes
from t5peek.nn.sublayers import HEADS, NEURONS, list_sublayers
from tests import reference_t5, tiny

EXAMPLES = tiny.make_examples(3)
QUESTIONS = tiny.to_questions(EXAMPLES)
MASK = tiny.make_head_mask()
WEIGHTS = tiny.make_weights()


def compute_scores(model, questions, **settings):
    table = studies.importance(model, questions, **settings).table
    return {method: rows["score"].to_numpy() for method, rows in table.groupby("method")}


def list_weight_prefixes(unit_kind):
    return [f"{sublayer_id.weight_prefix}/" for sublayer_id in list_sublayers(tiny.CONFIG, unit_kind.sublayers)]


def stack_layers(values_by_sublayer):
    return [layer for name in ("encoder", "decoder", "cross") for layer in values_by_sublayer[name]]


@pytest.fixture(scope="module")
def reference_gradients():
    """Of the weights, [examples, layers, (q, k, v), heads, entries], and of the mask, [examples, layers, heads]."""
    weight_gradients, mask_gradients = [], []
    for example in EXAMPLES:
        by_weight, by_mask = reference_t5.compute_gradients(WEIGHTS, vars(MASK), *example, tiny.CONFIG)
        prefixes = list_weight_prefixes(HEADS)
        weight_gradients.append([[by_weight[prefix + name].reshape(8, -1) for name in "qkv"] for prefix in prefixes])
        mask_gradients.append(stack_layers(by_mask))
    return np.array(weight_gradients), np.array(mask_gradients)


@pytest.mark.parametrize(
    ("reduction", "reduce_gradients"),
    [
        ("absolute", lambda gradients: np.abs(gradients).mean(axis=-1)),
        ("signed", lambda gradients: gradients.mean(axis=-1)),
        ("absolute_mean", lambda gradients: np.abs(gradients.mean(axis=-1))),
        ("max", lambda gradients: np.abs(gradients).max(axis=-1)),
    ],
)
def test_gradient_scores_match_the_definition(tiny_model, reference_gradients, reduction, reduce_gradients):
    weight_gradients, mask_gradients = reference_gradients
    actual = compute_scores(tiny_model, QUESTIONS, methods=["grad_avg", "attn"], reduction=reduction, mask=MASK)
    expected = reduce_gradients(weight_gradients).sum(axis=2).mean(axis=0).ravel()
    np.testing.assert_allclose(actual["grad_avg"], expected, rtol=1e-4, atol=1e-7)
    expected = (mask_gradients if reduction == "signed" else np.abs(mask_gradients)).mean(axis=0).ravel()
    np.testing.assert_allclose(actual["attn"], expected, rtol=1e-4, atol=1e-6)


def test_norm_matches_the_definition(tiny_model):
    sums = []
    for example in EXAMPLES:
        head_outputs = reference_t5.run_forward(WEIGHTS, vars(MASK), *example, tiny.CONFIG)[1]
        sums.append([np.linalg.norm(layer, axis=-1).sum(axis=0) for layer in stack_layers(head_outputs)])
    actual = compute_scores(tiny_model, QUESTIONS, methods=["norm"], mask=MASK)["norm"]
    np.testing.assert_allclose(actual, np.mean(sums, axis=0).ravel(), rtol=1e-4)


def test_fisher_uses_the_unpruned_models_correct_answers(tiny_model):
    questions = tiny.make_half_correct_questions(tiny_model, 4)
    squares = []
    for inputs in tiny_model.text.encode([example.question for example in questions[::2]]):
        answer = np.trim_zeros(reference_t5.decode_greedily(WEIGHTS, tiny.ONES, inputs, tiny.CONFIG, 4), "b")
        _, mask_gradients = reference_t5.compute_gradients(WEIGHTS, vars(MASK), inputs, answer, tiny.CONFIG)
        squares.append(np.ravel(stack_layers(mask_gradients)) ** 2)
    actual = compute_scores(tiny_model, questions, methods=["fisher"], mask=MASK, max_answer_tokens=4)["fisher"]
    np.testing.assert_allclose(actual, np.mean(squares, axis=0), rtol=1e-3, atol=1e-9)
    with pytest.raises(UserError, match="none of the 2 scoring questions"):
        compute_scores(tiny_model, questions[1::2], methods=["fisher"], max_answer_tokens=4)


def test_scores_do_not_depend_on_batch_size_order_or_step_size(tiny_model, monkeypatch):
    questions = tiny.to_questions(tiny.make_examples(14) + tiny.make_examples(2, seed=1, longest_input=30))
    methods = ["attn", "grad_avg", "norm", "random"]
    expected = compute_scores(tiny_model, questions, methods=methods)
    for method, scores in compute_scores(tiny_model, questions[::-1], methods=methods).items():
        np.testing.assert_array_equal(scores, expected[method])
    monkeypatch.setattr(passes, "EXAMPLES_PER_STEP", 15)
    model = tiny.with_device_profile(tiny_model, batch_tokens=60, max_chunk_elements=1)
    for method, scores in compute_scores(model, questions, methods=methods).items():
        np.testing.assert_allclose(scores, expected[method], rtol=1e-4)


def test_likeliest_answer_can_be_the_target(tiny_model):
    question = "Who is it?"
    aliases = ["Rome", "Paris", "the", "Oslo"]
    [inputs] = tiny_model.text.encode([question])
    targets = tiny_model.text.encode(aliases)
    best = np.argmax([reference_t5.compute_log_prob(WEIGHTS, tiny.ONES, inputs, ids, tiny.CONFIG) for ids in targets])
    assert best != 0
    np.testing.assert_array_equal(
        compute_scores(tiny_model, [(question, aliases)], methods=["norm"], target="likeliest")["norm"],
        compute_scores(tiny_model, [(question, aliases[best])], methods=["norm"])["norm"],
    )


def test_non_finite_score_stops_the_study(tiny_model):
    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    mask.decoder[1, 1] = np.nan
    with pytest.raises(UserError, match="not finite"):
        compute_scores(tiny_model, QUESTIONS, methods=["norm"], mask=mask)


@pytest.mark.parametrize(
    ("questions", "settings", "message"),
    [
        (["Why?"], {}, "no answer"),
        ([("Why?", "no " * 2100)], {}, "item 1 of the list: the answer has .* limit is 2,048"),
        ([("Why?", "no")], {"methods": ["gradavg"]}, "one of attn, grad_avg, norm, fisher, unique, random"),
        ([("Why?", "no")], {"methods": []}, "methods must be a non-empty list"),
        ([("Why?", "no")], {"seed": -1}, "seed must be"),
        ([("Why?", "no")], {"by_type": True, "methods": ["fisher"]}, "one of attn, grad_avg, norm, on heads"),
        ([("Why?", "no")], {"by_type": None, "unit": "neurons"}, "by_type maps the first of methods"),
        ([("Why?", "no")], {"by_type": True, "reduction": "signed"}, "unsigned reduction"),
    ],
)
def test_invalid_input_is_rejected(tiny_model, questions, settings, message):
    with pytest.raises(UserError, match=message):
        studies.importance(tiny_model, questions, **settings)


def test_neuron_scores_match_the_definition(tiny_model):
    prefixes = list_weight_prefixes(NEURONS)
    expected = {"grad_avg": [], "attn": [], "norm": []}
    for example in EXAMPLES:
        gradients, _ = reference_t5.compute_gradients(WEIGHTS, tiny.ONES, *example, tiny.CONFIG)
        by_neuron = [
            [gradients[prefix + "wi"], gradients[prefix + "wi_linear"], gradients[prefix + "wo"].T]
            for prefix in prefixes
        ]
        expected["grad_avg"].append(np.abs(by_neuron).mean(axis=-1).sum(axis=1))
        # Scaling a neuron is scaling its column of W_o.
        products = [gradients[prefix + "wo"] * WEIGHTS[prefix + "wo"] for prefix in prefixes]
        expected["attn"].append(np.abs(np.sum(products, axis=1)))
        states = reference_t5.capture_states(WEIGHTS, tiny.ONES, *example, tiny.CONFIG)
        expected["norm"].append([np.abs(value).sum(axis=0) for site, value in states.items() if site[2] == "hidden"])
    table = studies.importance(tiny_model, QUESTIONS, methods=list(expected), unit="neurons").neurons
    assert set(table["method"]) == set(expected)
    for method, rows in table.groupby("method"):
        np.testing.assert_allclose(rows["score"], np.mean(expected[method], axis=0).ravel(), rtol=1e-3, atol=1e-6)


def test_type_maps_come_from_one_pass_and_equal_those_of_each_types_questions(tiny_model, monkeypatch):
    types = ["GPE"] * 6 + ["DATE"] * 5 + ["LAW"] * 2 + [None]
    untyped = tiny.to_questions(tiny.make_examples(14))
    questions = [dataclasses.replace(example, type=name) for example, name in zip(untyped, types, strict=True)]
    calls = []
    run_model = t5peek.Model.run
    monkeypatch.setattr(t5peek.Model, "run", lambda *args, **kwargs: calls.append(1) or run_model(*args, **kwargs))
    result = studies.importance(tiny_model, questions, methods=["norm", "attn"], by_type=True, min_type_count=3)
    assert len(calls) == 1
    counts = result.types.counts[["type", "count"]].values.tolist()
    assert counts == [["GPE", 6], ["DATE", 5], ["LAW", 2], ["(none)", 1]]

    sums = {}
    for name, rows in result.types.table.groupby("type"):
        members = [example for example in questions if example.type == name]
        expected = studies.importance(tiny_model, members, methods=["norm"]).table
        np.testing.assert_allclose(rows["score"], expected["score"], rtol=1e-5)
        sums[name] = expected.groupby("attention")["score"].sum()
    assert set(sums) == {"GPE", "DATE"}
    for name, other, divergence in result.types.divergences.itertuples(index=False):
        assert divergence == pytest.approx(scipy.stats.entropy(sums[name], sums[other]), rel=1e-3, abs=1e-9)
