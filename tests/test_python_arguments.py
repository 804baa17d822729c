"""Arguments in the forms that Python users write."""

import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import UserError, studies
from t5peek.tokenization.prompts import TextCodec

QUESTIONS = ["Who is it?", "Where is the capital of Spain?"]
NOISE = t5peek.Noise.at(t5peek.Site("encoder", 0, "q"), sigma=3)


@pytest.mark.parametrize("wrap", [iter, tuple, pd.Series, np.array])
def test_answer_takes_any_iterable_of_strings(tiny_model, wrap):
    assert tiny_model.answer(wrap(QUESTIONS), max_answer_tokens=4) == tiny_model.answer(QUESTIONS, max_answer_tokens=4)


@pytest.mark.parametrize("questions", ["Who?", {"question": "Who?"}, pd.DataFrame({"question": ["Who?"]}), [1], None])
def test_answer_rejects_other_containers(tiny_model, questions):
    with pytest.raises(UserError, match="list of strings"):
        tiny_model.answer(questions)


@pytest.mark.parametrize(
    ("study", "name"),
    [
        ("prune", "only_known"),
        ("prune", "refit_ff"),
        ("prune", "normalize"),
        ("noise", "only_known"),
        ("roles", "only_known"),
        ("importance", "by_type"),
        ("gradients", "type_shuffle"),
    ],
)
def test_text_is_not_a_boolean(tiny_model, study, name):
    with pytest.raises(UserError, match=f"{name} must be True"):
        getattr(studies, study)(tiny_model, QUESTIONS, **{name: "False"})


@pytest.mark.parametrize("read", [t5peek.questions, t5peek.relations, t5peek.treebanks])
@pytest.mark.parametrize("limit", [-1, 0, 1.5, True])
def test_limit_must_be_positive(read, limit):
    with pytest.raises(UserError, match="limit"):
        read(limit=limit)


def test_one_name_is_a_list_of_one():
    assert t5peek.relations(names="capital") == t5peek.relations(names=["capital"])
    assert t5peek.treebanks(properties="pos") == t5peek.treebanks(properties=["pos"])
    rows = [("born", "a", "b", pattern, "b") for pattern in ("one [X]", "two [X]")]
    predictions = pd.DataFrame(rows, columns=["relation", "subject", "object", "pattern", "prediction"])
    assert not studies.score_predictions(predictions, many_to_many="born").table["in_means"].any()


def test_logits_pads_rows_of_unequal_length(tiny_model):
    inputs, targets = tiny_model.text.encode(QUESTIONS), tiny_model.text.encode(["a long name", "it"])
    actual = tiny_model.logits(inputs, targets)
    for index, target in enumerate(targets):
        expected = tiny_model.logits([inputs[index]], [target])[0]
        np.testing.assert_allclose(actual[index, : len(target)], expected, atol=1e-4)
    with pytest.raises(UserError, match="token ids"):
        tiny_model.logits(QUESTIONS, targets)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, mask: model.answer(QUESTIONS, mask=mask),
        lambda model, mask: model.logits([[5, 1]], [[1]], mask=mask),
        lambda model, mask: studies.answer(model, QUESTIONS, mask=mask),
        t5peek.compact,
    ],
)
def test_array_as_mask_is_rejected(tiny_model, call):
    with pytest.raises(UserError, match=r"t5peek\.HeadMask"):
        call(tiny_model, np.ones((2, 8)))


def test_one_intervention_needs_no_list(tiny_model):
    actual, expected, clean = (tiny_model.logits([[5, 1]], [[1]], interventions=form) for form in (NOISE, [NOISE], ()))
    assert (actual == expected).all() and (actual != clean).any()
    for invalid_value in (NOISE[1], [NOISE[::-1]]):
        with pytest.raises(UserError, match="pair"):
            tiny_model.answer(QUESTIONS, interventions=invalid_value)


def test_decode_inverts_encode(tiny_model):
    assert tiny_model.text.decode(tiny_model.text.encode(QUESTIONS)) == QUESTIONS


@pytest.mark.parametrize(
    "prompt", ["{context} {question}", "{question} {answer choices}", "{} {question}", "{row.a!r} {question}"]
)
def test_unknown_placeholder_is_rejected(tiny_directory, prompt):
    with pytest.raises(UserError, match="placeholder"):
        t5peek.load(tiny_directory, prompt=prompt).answer(["Who?"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: studies.answer("google/flan-t5-small", QUESTIONS), "t5peek.load"),
        (lambda model: studies.prune(model, QUESTIONS, maps=[pd.DataFrame()]), "dictionary"),
        (lambda model: studies.score_predictions(pd.DataFrame({"relation": ["born"]})), "subject, object"),
        (lambda model: studies.finetune(model, QUESTIONS, checkpoints=__file__), "new directory"),
        (
            lambda model: studies.finetune(model, [("Who?", "me")], corpus="absent.txt", objective="span_corruption"),
            "absent.txt",
        ),
        (
            lambda model: model.logits(
                [[5, 1]], [[1]], interventions=(t5peek.Site("encoder", 0, "head"), t5peek.Scale(np.ones(3)))
            ),
            "3 factors",
        ),
        (t5peek.HeadMask.ones, "model.config"),
    ],
)
def test_wrong_argument_is_a_user_error(tiny_model, call, message):
    with pytest.raises(UserError, match=message):
        call(tiny_model)


def test_numpy_integer_is_a_length(tiny_model):
    expected = tiny_model.answer(QUESTIONS, max_answer_tokens=4)
    assert tiny_model.answer(QUESTIONS, max_answer_tokens=np.int64(4)) == expected


@pytest.mark.parametrize(
    ("prompt", "question", "expected"),
    [
        ("{question} [MASK].", "Who?", "Who? <extra_id_0>."),
        ("{question}", "[MASK] is in <mask>.", "<extra_id_0> is in <extra_id_1>."),
        ("{question} [mask]", "<extra_id_0> is", "<extra_id_0> is <extra_id_1>"),
    ],
)
def test_mask_tokens_become_sentinels(prompt, question, expected):
    assert TextCodec(None, prompt).fill_prompt(question) == expected
