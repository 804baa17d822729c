import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import UserError, studies
from t5peek.data.questions.metrics import normalize_squad
from t5peek.studies.role_ablation.plots import plot_changes
from t5peek.studies.role_ablation.study import classify_change
from tests import tiny


@pytest.fixture(scope="module")
def questions(tiny_model):
    return tiny.make_half_correct_questions(tiny_model)


@pytest.fixture(scope="module")
def result(tiny_model, questions):
    return studies.roles(tiny_model, questions, roles=["decoder", "encoder_ff"], step=0.5, max_answer_tokens=4)


@pytest.mark.parametrize(
    ("name", "mask_class", "unit"),
    [("decoder", t5peek.HeadMask, "heads"), ("encoder_ff", t5peek.NeuronMask, "neurons")],
)
def test_sublayer_is_pruned_to_the_drop_and_changes_are_classified(
    tiny_model, questions, result, name, mask_class, unit
):
    row = result.table.set_index("part").loc[name]
    table = studies.importance(tiny_model, questions, unit=unit).primary_table
    scores = table.loc[table.iloc[:, 1] == name, "score"].to_numpy()
    assert row["reached"]
    assert 0 < row["pruned"] <= len(scores) / 2  # within the first step, so ranked by these scores
    mask = mask_class.ones(tiny.CONFIG)
    getattr(mask, name).flat[np.argsort(scores)[: row["pruned"]]] = 0
    predictions = result.predictions[result.predictions["part"] == name]
    expected = tiny_model.answer([example.question for example in questions], mask=mask, max_answer_tokens=4)
    assert predictions["after"].tolist() == expected
    assert row["same"] == pytest.approx(100 * (predictions["change"] == "same").mean())
    searched = result.search[result.search["part"] == name].set_index("pruned")["exact_match"]
    assert searched[row["pruned"]] == pytest.approx(row["exact_match"])  # early stopping changed no grade
    assert abs(row["exact_match"] - 100 / 3) < abs(searched.iloc[-1] - 100 / 3)


def test_unreachable_drop_is_a_result(tiny_model):
    zeros = {
        name: np.zeros(weight.shape) for name, weight in tiny_model.weights.items() if name.endswith("self_attention/o")
    }
    model = tiny_model.replace_params(zeros)
    questions = tiny.make_half_correct_questions(model)
    row = studies.roles(model, questions, roles=["decoder"], step=1, max_answer_tokens=4).table.iloc[0]
    assert (row["reached"], row["fraction"], row["same"]) == (False, 1, 100)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"roles": []}, "roles must be a non-empty list"),
        ({"roles": ["middle"]}, "one of encoder, decoder, cross, encoder_ff, decoder_ff"),
        ({"drop": 0}, "drop must be"),
        ({}, "answers none of these 12"),
    ],
)
def test_invalid_input_is_rejected(tiny_model, questions, settings, message):
    with pytest.raises(UserError, match=message):
        studies.roles(tiny_model, questions[1::2], max_answer_tokens=4, **settings)


@pytest.mark.parametrize(
    ("after", "expected"), [("the jason Flemyng.", "same"), ("Jason Fle", "overlapping"), ("The Jas", "different")]
)
def test_changes_are_classified_by_normalized_words(after, expected):
    assert classify_change("The Jason Flemyng", after, normalize_squad) == expected


def test_plot_stacks_the_changes():
    rows = [("cross", True, 0.25, 50, 20, 30), ("encoder_ff", False, 1, 98, 2, 0)]
    table = pd.DataFrame(rows, columns=["part", "reached", "fraction", "same", "overlapping", "different"])
    axes = plot_changes(table).panels["main"]
    assert [bar.get_x() for bar in axes.patches] == [0, 0, 50, 98, 70, 100]
    assert [bar.get_width() for bar in axes.patches] == [50, 98, 20, 2, 30, 0]
    assert axes.get_yticklabels()[1].get_text() == "Encoder feed-forward\n100% masked, drop never reached"
