import numpy as np
import pandas as pd
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

import t5peek
from t5peek.evaluation.metric_values import MetricValues, measure_answers
from t5peek.evaluation.metrics import METRICS

WORDS = ["the", "The", "cat", "cats", "sat", "on", "mat.", "it's", "3.5", "well-known"]


def draw_texts(seed, count=40, min_words=1):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(min_words, 14))) for _ in range(count)]


def measure_texts(name, predictions, references, original_predictions=None):
    questions = t5peek.questions([("?", list(answers)) for answers in zip(*references, strict=True)])
    grades = pd.DataFrame({"prediction": predictions})
    original_grades = pd.DataFrame({"prediction": original_predictions or predictions})
    return measure_answers([METRICS[name]], questions, grades, original_grades)[name]


@pytest.mark.parametrize("reference_count", [1, 2])
@pytest.mark.parametrize("name", ["chrf", "bleu"])
def test_chrf_and_bleu_equal_sacrebleu(name, reference_count):
    predictions = draw_texts(0, min_words=0)
    references = [draw_texts(seed + 1) for seed in range(reference_count)]
    values = measure_texts(name, predictions, references)
    assert 100 * values.value == pytest.approx(getattr(sacrebleu, f"corpus_{name}")(predictions, references).score)
    score_sentence = getattr(sacrebleu, f"sentence_{name}")
    expected = [score_sentence(text, answers).score for text, *answers in zip(predictions, *references, strict=True)]
    np.testing.assert_allclose(100 * values.by_question, expected)
    assert values.estimate().value == pytest.approx(values.value)


@pytest.mark.parametrize(("name", "variant"), [("rouge", "rougeL"), ("rouge1", "rouge1"), ("rouge2", "rouge2")])
def test_rouge_equals_rouge_score_on_english(name, variant):
    predictions, references = draw_texts(0, min_words=0), draw_texts(1)
    scorer = RougeScorer([variant])
    expected = [scorer.score(*pair)[variant].fmeasure for pair in zip(references, predictions, strict=True)]
    assert measure_texts(name, predictions, [references]).value == pytest.approx(np.mean(expected))


def test_rouge_reads_other_alphabets():
    values = measure_texts("rouge1", ["Мы дома", "Bär", "东京大学"], [["мы здесь", "Bor r", "东京"]])
    np.testing.assert_allclose(values.by_question, [1 / 2, 0, 2 / 3])


def test_agreement_compares_with_the_original_predictions():
    arguments = ["a cat", "a dog", ""], [["x", "x", "x"]], ["a cat", "A dog", ""]
    assert measure_texts("agreement", *arguments).by_question.tolist() == [1, 0, 1]
    expected = sacrebleu.corpus_chrf(arguments[0], [arguments[2]]).score
    assert 100 * measure_texts("agreement_chrf", *arguments).value == pytest.approx(expected)


def test_intervals_of_a_graded_metric_are_paired():
    references = draw_texts(1)
    predictions = references[:20] + draw_texts(2, count=20)
    original = measure_texts("chrf", predictions, [references])
    assert original.estimate().high - original.estimate().low > 0.05
    assert original.estimate_retained(original) == pytest.approx((1, 1, 1))
    damaged = measure_texts("chrf", ["", "", *predictions[2:]], [references])
    value, low, high = damaged.estimate_retained(original)
    assert value == pytest.approx(damaged.value / original.value)
    assert low < value < high <= 1
    assert damaged.estimate_retained_difference(original, original) == pytest.approx((value - 1, low - 1, high - 1))
    assert damaged.value < MetricValues.average([damaged, original]).value < original.value


def test_retained_is_undefined_without_an_original_score():
    original = measure_texts("rouge", ["a", "b"], [["c", "d"]])
    assert np.isnan(original.estimate_retained(original)).all()
    assert np.isnan(original.select(np.zeros(2, bool)).estimate_retained(original.select(np.zeros(2, bool)))).all()
