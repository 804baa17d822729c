import dataclasses
import functools

import numpy as np
import pytest
from scipy.special import softmax

import t5peek
from t5peek import Site, UserError
from tests import reference_t5, tiny

QUESTIONS = ["What is the capital of Peru?", "Who is it?"]
WEIGHTS = tiny.make_weights()
pytestmark = pytest.mark.filterwarnings("ignore:.*answers were cut off")


def test_text_is_put_in_the_prompt_and_ids_are_not(tiny_model):
    model = dataclasses.replace(tiny_model, text=tiny_model.text.replace_prompt("the {question}"))
    expected = model.text.encode([f"the {question}" for question in QUESTIONS])
    token_ids = model.to_tokens(QUESTIONS)
    assert token_ids.tolist() == [expected[0], expected[1] + [0] * (len(expected[0]) - len(expected[1]))]
    assert model.to_string(token_ids) == [f"the {question}" for question in QUESTIONS]
    assert model.to_string(model.to_tokens(QUESTIONS[1], apply_prompt=False)[0]) == QUESTIONS[1]
    labels = model.to_str_tokens(QUESTIONS[1])
    assert labels == model.to_str_tokens(expected[1]) == model.to_str_tokens(QUESTIONS)[1]
    assert (labels[0], labels[-1], len(labels)) == ("the", "</s>", len(expected[1]))

    from_text, cache = model.run_with_cache(QUESTIONS, ["the capital", "it"])
    np.testing.assert_array_equal(cache.input_ids, token_ids)
    assert cache.get_str_tokens("encoder", 1) == labels
    from_ids = model.run_with_hooks(token_ids, model.to_tokens(["the capital", "it"], apply_prompt=False))
    np.testing.assert_allclose(from_ids, from_text, atol=1e-5)


def test_unknown_tokens_are_reported_for_text_only(tiny_model, recwarn):
    tiny_model.predict_top_k(tiny_model.to_tokens("Who is \u732b?"))
    assert not [warning for warning in recwarn if warning.category is t5peek.InputWarning]
    with pytest.warns(t5peek.InputWarning, match="outside the model's vocabulary"):
        tiny_model.predict_top_k("Who is \u732b?")


def test_default_targets_are_the_answers_under_the_mask(tiny_model, examples):
    mask = tiny.make_head_mask()
    logits, cache = tiny_model.run_with_cache([example.inputs for example in examples[:2]], mask=mask)
    for row, example in enumerate(examples[:2]):
        expected = reference_t5.decode_greedily(WEIGHTS, mask.factors, example.inputs, tiny.CONFIG, 32)
        assert cache.target_ids[row].tolist() == expected[: cache.target_ids.shape[1]]
    np.testing.assert_array_equal(logits.argmax(axis=-1), cache.target_ids)


@pytest.mark.parametrize("prefix", ["", "the capital"])
def test_predict_top_k_equals_reference(tiny_model, prefix):
    inputs, target = tiny_model.text.encode([QUESTIONS[0], prefix])
    expected = softmax(reference_t5.run_forward(WEIGHTS, tiny.ONES, inputs, target, tiny.CONFIG)[0][-1])
    table = tiny_model.predict_top_k(QUESTIONS[0], prefix, k=4)
    assert table["token_id"].tolist() == np.argsort(-expected)[:4].tolist()
    assert table["token"].tolist() == tiny_model.to_str_tokens(table["token_id"])
    np.testing.assert_allclose(table["probability"], np.sort(expected)[:-5:-1], rtol=1e-3)
    assert table.equals(tiny_model.predict_top_k(inputs, target[:-1], k=4))


def test_hook_functions_see_cached_values_once_and_edit_them(tiny_model, examples, cache):
    seen = []

    def record(value, hook):
        seen.append(hook.site)
        np.testing.assert_allclose(value, cache[hook.name], atol=1e-4)
        return value * 1

    rows = list(zip(*examples, strict=True))
    tiny_model.run_with_hooks(*rows, fwd_hooks=[(lambda name: name.startswith("decoder_blocks.1."), record)])
    assert sorted(seen) == sorted(site for site in cache if site.stack == "decoder" and site.layer == 1)

    def set_to_zero(value, region, hook):  # TransformerLens passes `hook` by keyword
        return value.at[region].set(0)

    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    mask.cross[1, 3] = 0
    expected = tiny_model.run_with_hooks(*rows, mask=mask)
    for name, region in (("head", np.s_[:, :, 3]), ("result", np.s_[:, :, 3]), ("pattern", np.s_[:, 3])):
        hooks = [(Site("cross", 1, name), functools.partial(set_to_zero, region=region))]
        np.testing.assert_allclose(tiny_model.run_with_hooks(*rows, fwd_hooks=hooks), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.run_with_cache([]), "is empty"),
        (lambda model: model.run_with_cache([[5, 256]]), "from 0 to 255"),
        (lambda model: model.run_with_cache(["text", [5]]), "not token ids"),
        (lambda model: model.run_with_cache(None), "not token ids"),
        (lambda model: model.run_with_cache(QUESTIONS, "it"), "2 questions and 1 targets"),
        (lambda model: model.run_with_cache([5] * 2049), "2,049 tokens"),
        (lambda model: model.run_with_cache("it", names_filter=Site("cross", 3, "q")), "not in this model"),
        (lambda model: model.predict_top_k(QUESTIONS), "one question"),
        (lambda model: model.predict_top_k("it", k=0), "k must be"),
        (lambda model: model.to_string("it"), "not token ids"),
        (lambda model: model.run_with_hooks("it", "it", [Site("cross", 0, "q")]), "pairs"),
        (lambda model: model.run_with_hooks("it", "it", [("encoder_embed.hook_out", lambda x, hook: 0)]), "shape"),
    ],
)
def test_invalid_arguments_are_refused(tiny_model, call, message):
    with pytest.raises(UserError, match=message):
        call(tiny_model)
