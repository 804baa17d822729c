import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5peek
from t5peek.common.step_cache import StepCache
from t5peek.evaluation.evaluator import Evaluator
from t5peek.evaluation.settings import LossSettings
from t5peek.evaluation.targets import list_letter_cases
from tests import reference_t5, tiny

EXAMPLES = [example for example in t5peek.questions() if len(example.answers) > 1 and len(example.question) < 40][:6]


def get_examples(model, rows):
    return Evaluator(model, t5peek.questions(rows), LossSettings(), StepCache(), "score").examples


def test_default_target_is_the_likeliest_letter_case_of_any_answer(tiny_model):
    weights, actual = tiny.make_weights(), get_examples(tiny_model, [(row.question, row.answers) for row in EXAMPLES])
    for example, (inputs, target) in zip(EXAMPLES, actual, strict=True):
        variants = tiny_model.text.encode([text for answer in example.answers for text in list_letter_cases(answer)])
        in_vocabulary = [ids for ids in variants if tiny_model.text.tokenizer.unknown_id not in ids]
        assert target == max(
            in_vocabulary, key=lambda ids: reference_t5.compute_log_prob(weights, tiny.ONES, inputs, ids, tiny.CONFIG)
        )


def test_target_field_is_used_as_written(tiny_model):
    rows = [{"question": "Who?", "answer": ["Rome", "it"], "target": "ROME"}]
    assert get_examples(tiny_model, rows)[0].target == tiny_model.text.encode(["ROME"])[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["new", "of", "the", "o'neill", "u.s.", "jean-paul", "é"]), min_size=1).map(" ".join))
def test_letter_cases_do_not_depend_on_the_written_case(answer):
    assert list_letter_cases(answer) == list_letter_cases(answer.upper()) == list_letter_cases(answer.title())


@pytest.mark.slow
def test_scores_do_not_depend_on_answer_spelling():
    model, questions = t5peek.load("google/flan-t5-small"), t5peek.questions(limit=24)
    respelt = [(example.question, [answer.lower() for answer in example.answers[::-1]]) for example in questions]

    def measure_change(target):
        before, after = (
            t5peek.studies.importance(model, source, methods="attn", target=target).table["score"]
            for source in (questions, respelt)
        )
        return np.abs(after - before).sum() / before.sum()

    assert measure_change("auto") == pytest.approx(0, abs=0.1) and measure_change("first") > 0.2
