import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.data.questions.metrics import (
    can_still_match,
    compute_answer_metrics,
    compute_f1,
    is_exact_match,
    normalize_squad,
    normalize_triviaqa,
    split_words,
)


@pytest.mark.parametrize(
    ("text", "squad", "triviaqa"),
    [
        ("  The  Theatre of an Ant ", "theatre of ant", "theatre of ant"),
        ("Spider-Man", "spiderman", "spider man"),
        ("U.S.A.", "usa", "u s"),
        ("1,000_000", "1000000", "1 000 000"),
        ("O\u2019Neill", "o\u2019neill", "o neill"),
        ("Röntgen\u00a0Prize", "röntgen prize", "röntgen prize"),
    ],
)
def test_normalization(text, squad, triviaqa):
    assert (normalize_squad(text), normalize_triviaqa(text)) == (squad, triviaqa)


@pytest.mark.parametrize(
    ("prediction", "answers", "match", "overlap"),
    [
        ("the Beatles!", ["Wings", "Beatles"], True, 1),
        ("new york", ["New York City", "York Minster Abbey"], False, 0.8),
        ("york new", ["New York"], False, 1),
        ("bora bora bora", ["Bora Bora"], False, 0.8),
        ("", ["Paris"], False, 0),
        ("Paris", [], False, 0),
        # Answers of which normalisation leaves nothing.
        ("", ["A+"], False, 0),
        ("the", ["*"], False, 0),
        ("a+", ["A+"], True, 1),
        ("", [""], False, 0),
        ("A).", ["A"], True, 1),
        ("(a)", ["A"], True, 1),
        ("A", ["(A)"], True, 1),
        ("The The.", ["The The"], True, 1),
        ("", ["A"], False, 0),
        ("the", ["A"], False, 0),
        ("A", ["A+"], False, 0),
        ("B).", ["A"], False, 0),
        ("!!!", ["!!!"], True, 1),
        (".", ["!!!"], False, 0),
        # Other Unicode forms of the same text.
        ("Z\u00fcrich", ["Zu\u0308rich"], True, 1),
        ("5 km2", ["5 km\u00b2"], True, 1),
        ("Zurich", ["Zu\u0308rich"], False, 0),
        ("la carte", ["a\u0300 la carte"], False, 0.8),
    ],
)
def test_exact_match_and_f1(prediction, answers, match, overlap):
    assert is_exact_match(prediction, answers, normalize_squad) is match
    assert compute_f1(prediction, answers, normalize_squad) == pytest.approx(overlap)


def test_seqio_metric_is_the_mean_in_percent():
    metrics = compute_answer_metrics([["New York City"], ["Rome", "Roma"]], ["new york", "roma"])
    assert metrics == pytest.approx({"exact_match": 50, "f1": 90})


texts = st.lists(st.sampled_from(["a", "The", "cat", "Cat-", "dog", ".", "é"]), min_size=1, max_size=5).map(" ".join)


@settings(derandomize=True, deadline=None)
@given(texts, texts, st.sampled_from([normalize_squad, normalize_triviaqa]))
def test_exact_match_is_reflexive_and_bounded_by_f1(prediction, answer, normalize):
    assert is_exact_match(answer, [prediction, answer], normalize)
    assert not is_exact_match("", [answer], normalize)
    assert is_exact_match(prediction, [answer], normalize) <= compute_f1(prediction, [answer], normalize) <= 1


PIECES = st.lists(
    st.sampled_from(["t", "h", "e", "a", "n", "T", "x", " ", ".", "\u2013", "\u03a3", "\u0130", "\u0301", "\ufb01"]),
    max_size=8,
).map("".join)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(PIECES, st.sampled_from([normalize_squad, normalize_triviaqa]))
def test_every_prefix_of_correct_answer_can_still_match(prediction, normalize):
    answers = ["zebra", " ".join(split_words(prediction, normalize)) or prediction]
    assert all(can_still_match(prediction[:end], answers, normalize) for end in range(len(prediction) + 1))


def test_incorrect_prefix_cannot_match():
    assert can_still_match("The Uni", ["United States"], normalize_squad)
    assert not can_still_match("The United K", ["United States"], normalize_squad)
