import pytest

from t5peek import studies
from tests import tiny


@pytest.fixture(scope="module")
def questions(tiny_model):
    return tiny.make_half_correct_questions(tiny_model, 8)


def test_answers_are_graded_in_input_order(tiny_model, questions):
    result = studies.answer(tiny_model, questions, max_answer_tokens=4)
    assert result.table["question"].tolist() == [example.question for example in questions]
    assert result.table["correct"].tolist() == [True, False] * 4
    assert result.metrics.set_index("metric").loc["exact_match", "value"] == 50


def test_truncated_answers_are_flagged(tiny_model, questions):
    prompts = [example.question for example in questions]
    assert studies.answer(tiny_model, prompts, max_answer_tokens=1).table["capped"].all()
    assert not studies.answer(tiny_model, prompts, max_answer_tokens=4).table["capped"].all()


def test_questions_without_answers_are_not_graded(tiny_model):
    result = studies.answer(tiny_model, ["Why?", "Who is it?"], max_answer_tokens=4)
    assert result.table["correct"].isna().all()
    assert result.metrics.set_index("metric").loc[["exact_match", "f1"], "value"].isna().all()
