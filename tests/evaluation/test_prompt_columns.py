import dataclasses
import warnings

import pandas as pd
import pytest

import t5peek
from t5peek import InputWarning, UserError
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.examples import tokenize_questions
from t5peek.evaluation.settings import DecodingSettings
from t5peek.evaluation.splits import hold_out_questions
from t5peek.tokenization.prompts import TextCodec

OPEN_BOOK = "{question} in {context}"
ROWS = [{"question": "Who?", "Passage": passage, "answer": "Rome"} for passage in ("a", "b", "c", "d", "A.")]


def test_placeholders_are_filled_in_one_pass():
    text = TextCodec(None, '{"k": 1} {Answer  Choices}: {question} {question}', prefix="qa:")
    questions = t5peek.questions([{"question": "{answer choices}", "answer choices": ["{question}", 2.0]}])
    assert text.fill_prompt(*questions.list_prompt_values(text)) == (
        'qa: {"k": 1} {question}, 2: {answer choices} {answer choices}'
    )


def test_prompt_columns_reach_the_token_ids(tiny_model):
    model = dataclasses.replace(tiny_model, text=tiny_model.text.replace_prompt(OPEN_BOOK))
    expected = tiny_model.text.encode([f"Who? in {row['Passage']}" for row in ROWS])
    examples = tokenize_questions(model, t5peek.questions(pd.DataFrame(ROWS)), needs_answers=True)
    assert [example.inputs for example in examples] == expected
    assert model.text.encode_questions([{"question": "Who?", "context": "a"}]) == expected[:1]
    with pytest.raises(UserError, match=r"item 1 .*\{context\}.*The columns are 'question', 'answers'"):
        tokenize_questions(model, t5peek.questions([("Who?", "Ann")]), needs_answers=True)
    with pytest.raises(UserError, match=r"\{context\}.*dictionary"):
        model.answer(["Who?"])


def test_unused_and_empty_passages_are_reported(tiny_model):
    def list_warnings(prompt, rows):
        with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
            check_coverage(
                tiny_model.text.replace_prompt(prompt),
                t5peek.questions(rows),
                DecodingSettings(max_answer_tokens=32),
                needs_answers=True,
            )
        return " ".join(str(warning.message) for warning in caught)

    assert "5 of the 5 questions of list have a passage that prompt leaves out" in list_warnings("{question}", ROWS)
    assert not list_warnings(OPEN_BOOK, ROWS) + list_warnings("{passage}", ROWS)
    assert "1 of the 6 questions of list have no text" in list_warnings(OPEN_BOOK, [*ROWS, ROWS[0] | {"Passage": None}])


def test_duplicates_are_equal_in_every_column_of_the_prompt():
    questions = t5peek.questions(ROWS)
    open_book = TextCodec(None, OPEN_BOOK)
    for seed in range(5):
        halves = hold_out_questions(open_book, questions, None, seed=seed, setting="fit")
        assert sorted(map(len, halves)) == [2, 3]
        assert (0 in halves[0].source_indices) == (4 in halves[0].source_indices)
    assert hold_out_questions(open_book, questions[:2], questions, seed=0, setting="fit")[1].source_indices == (2, 3)
    with pytest.raises(UserError, match="at least two questions"):
        hold_out_questions(TextCodec(None), questions, None, seed=0, setting="fit")
