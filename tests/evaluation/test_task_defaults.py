import pytest

import t5peek
from t5peek.evaluation.settings import MetricSettings
from t5peek.evaluation.task_defaults import choose_answer_limit, choose_metrics, resolve_settings

SENTENCE = "der alte Mann geht heute in die Stadt"


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("Who?", "Ann"), ("Where?", "Washington, D.C."), ("Why?", SENTENCE)], "exact_match"),
        ([("Who?", ["Ann", SENTENCE])], "exact_match"),
        ([(f"Text {index}", "this claim is supported by the text") for index in range(4)], "exact_match"),
        (["Who?"], "exact_match"),
        ([("The old man goes to town today", SENTENCE)] * 3, "chrf"),
        ([("It is raining.", "Es regnet heute."), ("I am tired.", "Ich bin müde.")], "chrf"),
        ([("The old man goes to town today", "老人今天要去城里买一些东西")], "chrf"),
        ([("word " * 40, SENTENCE)], "rouge"),
    ],
)
def test_default_metric_follows_the_answers(tiny_model, pairs, expected):
    assert choose_metrics(tiny_model.text, t5peek.questions(pairs))[0] == expected


def test_answer_limit_follows_the_answers(tiny_model):
    text = tiny_model.text
    long_answer = " ".join([SENTENCE] * 3)
    length = len(text.encode([long_answer])[0])
    assert length > 48

    def choose_limit(*items):
        return choose_answer_limit(text, t5peek.questions(items))

    assert choose_answer_limit(text, t5peek.questions()) == 32
    assert choose_limit(("Who?", ["Ann", long_answer])) == 32
    assert length <= choose_limit(("Who?", "Ann"), ("Where?", "Rome"), ("Why?", long_answer)) < length + 16
    assert choose_limit(*[("Who?", "Ann")] * 100, ("Why?", long_answer)) == 32
    assert choose_limit(("Why?", long_answer)) >= 1.5 * length - 1
    assert choose_limit("Why?") == 32
    assert choose_limit(long_answer) >= 2 * length
    assert choose_limit(long_answer * 20) == 512


def test_explicit_settings_are_kept(tiny_model):
    settings = MetricSettings(metrics="bleu", max_answer_tokens=5)
    assert resolve_settings(settings, tiny_model.text, t5peek.questions([("Why?", SENTENCE)])) == settings
