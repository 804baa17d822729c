"""Reading, building and splitting pairs. No weights are run."""

import dataclasses

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5peek
from t5peek import UserError
from t5peek.common.input_warnings import InputWarning
from t5peek.data import Fact, Relation
from t5peek.studies.circuit_discovery.config import CircuitSettings
from t5peek.studies.circuit_discovery.pairs import PAIR_COLUMNS, load_pair_source, prepare_pairs
from tests.studies.circuit_discovery.cases import EQUAL_LENGTH_PAIRS, PAIRS


def build_pairs(model, source, **values):
    return prepare_pairs(model, load_pair_source(source), CircuitSettings(**values))


def test_file_frame_and_lists_give_the_same_pairs(tiny_model, tmp_path):
    frame = pd.DataFrame(PAIRS, columns=PAIR_COLUMNS)
    path = tmp_path / "pairs.csv"
    frame.rename(columns=lambda name: name.replace("_", " ").title()).iloc[:, ::-1].to_csv(path, sep=";", index=False)
    for source in (PAIRS, frame, frame.to_dict("records"), path, str(path), t5peek.questions(frame)):
        assert [pair.texts for pair in build_pairs(tiny_model, source)] == PAIRS


def test_corrupted_columns_fill_the_prompt(tiny_model):
    model = dataclasses.replace(tiny_model, text=tiny_model.text.replace_prompt("{context} {question} {hint}"))
    row = dict(zip(PAIR_COLUMNS, ("Who?", "is", "Who?", "in"), strict=True))
    (pair,) = build_pairs(
        model, [row | {"context": "the", "corrupted_context": "of", "hint": "a"}], held_out_fraction=0
    )
    assert [pair.tokens.clean, pair.tokens.corrupted] == model.text.encode(["the Who? a", "of Who? a"])


def test_cloze_row_has_the_tokens_of_the_same_fact_in_a_relation(tiny_model):
    relation = Relation("name", ("[X] is [Y].",), (Fact("the", "Lima"), Fact("of", "Rome")))
    (expected,) = build_pairs(tiny_model, relation, held_out_fraction=0)
    (actual,) = build_pairs(tiny_model, [expected.texts], held_out_fraction=0)
    assert actual.tokens == expected.tokens
    first, second, *_ = tiny_model.text.tokenizer.sentinel_ids
    assert (actual.tokens.answer[0], actual.tokens.answer[-1]) == (first, second)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([{"question": "Who?", "answer": "me"}], "item 1 of the list: there is no corrupted_question"),
        ([PAIRS[0], ("Who?", "me", "What?", " ")], "item 2 of the list: there is no corrupted_answer"),
        ([("Who?", ["me", "you"], "What?", "it")], "answer has 2 texts"),
        ([("Who?", "me", "Who?", "you")], "question and corrupted_question have the same tokens"),
        ([("Who?", "me", "What?", "me")], "answer and corrupted_answer have the same tokens"),
        ([("Who?", "me", "What? " * 2000, "it")], "max_input_tokens"),
        (PAIRS[:1], "held_out_fraction to 0"),
        (Relation("one", ("[X]?",), (Fact("the", "is"), Fact("of", "is"))), "no two facts with different objects"),
        ([], "no questions"),
        (3, "int"),
    ],
)
def test_invalid_pairs_are_rejected(tiny_model, source, message):
    with pytest.raises(UserError, match=message):
        build_pairs(tiny_model, source)


def test_unequal_token_counts_are_reported(tiny_model):
    with pytest.warns(InputWarning, match="1 of 9 pairs have questions of different token counts.* item 9"):
        build_pairs(tiny_model, [*EQUAL_LENGTH_PAIRS, ("the", "is", "of the", "in")])


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sets(st.tuples(st.integers(0, 7), st.integers(1, 7)), min_size=9), st.randoms(use_true_random=False))
def test_split_keeps_questions_and_mirrors_together_in_any_order(tiny_model, links, random):
    # Mirrors exist only among the first four questions, so that there are several groups.
    indices = {(first, (first + offset) % 8) for first, offset in links} | {(0, 1), (1, 0), (7, 0)}
    rows = [(*PAIRS[a][:2], *PAIRS[b][:2]) for a, b in sorted(indices) if a > b or b < 4]
    held_out = {pair.texts: pair.is_held_out for pair in build_pairs(tiny_model, rows)}
    assert set(held_out.values()) == {False, True}
    for first in rows:
        related = [other for other in rows if other[0] == first[0] or other == (*first[2:], *first[:2])]
        assert {held_out[other] for other in related} == {held_out[first]}
    random.shuffle(rows)
    assert {pair.texts: pair.is_held_out for pair in build_pairs(tiny_model, rows)} == held_out


@pytest.mark.parametrize("seed", range(3))
def test_relation_pairs_are_true_contrasts_and_hold_out_whole_facts(tiny_model, seed):
    (relation,) = t5peek.relations(names="continent")  # few objects, so that many matches are invalid
    ambiguous = Fact(relation.facts[0].subject, "Atlantis")
    relation = dataclasses.replace(relation, facts=(*relation.facts, ambiguous), patterns=("[X]", "[X]?", "[X]!"))
    pairs = build_pairs(tiny_model, relation, pair_count=30, seed=seed)
    assert len({pair.texts for pair in pairs}) == 30
    facts = {False: set(), True: set()}
    for pair in pairs:
        question, answer, corrupted_question, corrupted_answer = pair.texts
        facts[pair.is_held_out] |= {(question.strip("?!"), answer), (corrupted_question.strip("?!"), corrupted_answer)}
        assert answer != corrupted_answer
        assert len(pair.tokens.clean) == len(pair.tokens.corrupted)
    assert facts[False].isdisjoint(facts[True])
    assert facts[False] | facts[True] <= {fact for fact in relation.facts if fact.subject != ambiguous.subject}


def test_relations_take_turns(tiny_model):
    pairs = build_pairs(tiny_model, t5peek.relations(), pair_count=8)
    assert [pair.origin.partition(":")[0] for pair in pairs] == ["capital", "continent", "country", "language"] * 2
