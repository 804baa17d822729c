"""Reading edits."""

import json

import pandas as pd
import pytest

from t5peek.common.errors import UserError
from t5peek.data import edits
from t5peek.data.edits import Edit, load_edits, load_subjects, load_templates

QUESTION = "Who wrote Emma?"


@pytest.mark.parametrize(
    "record",
    [
        {"Question": QUESTION, "Subject": "Emma", "New answer": 1984, "old_answer": "Austen"}
        | {"paraphrase 1": "Whose is Emma?", "paraphrase 2": None, "unrelated": "why"},
        {"src": QUESTION, "subject": "Emma", "alt": "1984", "answers": ["Austen"], "pred": "x"}
        | {"rephrase": "Whose is Emma?", "loc": "nq question: why", "loc_ans": "y"},
        {
            "requested_rewrite": {"prompt": "Who wrote {}?", "subject": "Emma"}
            | {"target_new": {"str": "1984", "id": "Q1"}, "target_true": {"str": "Austen", "id": "Q2"}},
            "paraphrase_prompts": ["Whose is Emma?"],
            "unrelated": ["why"],
        },
        {"prompt": QUESTION, "subject": "Emma", "target_new": "1984", "ground_truth": "Austen"}
        | {"rephrase_prompt": "Whose is Emma?", "unrelated": "why"},
    ],
    ids=["t5peek", "zsre", "counterfact", "flat counterfact"],
)
def test_layouts_give_the_same_edit(record, tmp_path):
    expected = [Edit(QUESTION, "Emma", "1984", ("Austen",), ("Whose is Emma?",), unrelated=("why",))]
    (tmp_path / "a.json").write_text(json.dumps([record]))
    pd.DataFrame([record]).to_csv(tmp_path / "a.csv", index=False)
    for source in (tmp_path / "a.json", tmp_path / "a.csv", [record], pd.DataFrame([record])):
        assert load_edits(source) == expected


def test_row_without_new_answer_erases():
    assert load_edits([(QUESTION, "Emma", None)]) == [Edit(QUESTION, "Emma", "")]
    assert load_edits([{"question": QUESTION, "subject": "Emma"}]) == [Edit(QUESTION, "Emma", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,subject,answer\nq,s,a\n", "has no column new_answer"),
        ("question,subject,replacement\nq,s,a\n", "has no column new_answer"),
        ("question,subject,new_answer\nq,s,a\nq,,a\n", "line 3: there is no subject"),
        ("question,subject,new_answer\nq,s,\"['a', 'b']\"\n", "line 2: there is more than one new_answer"),
        ("question,subject,new_answer\n", "has no edits"),
        ("a,b\n1,2\n", "no header with the columns question, subject and new_answer"),
    ],
)
def test_invalid_file_is_rejected(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        load_edits(tmp_path / "a.csv")


def test_too_many_edits_need_a_limit(monkeypatch):
    monkeypatch.setattr(edits, "MAX_EDITS", 2)
    rows = [(QUESTION, "Emma", "a")] * 3
    assert len(load_edits(rows, limit=2)) == 2
    with pytest.raises(UserError, match="more than 2 edits"):
        load_edits(rows)


def test_built_in_evaluation_questions_are_not_fitted():
    fitting = {pattern for relation in load_templates() for pattern in relation.fitting + relation.list_noun_wordings()}
    assert fitting.isdisjoint(pattern for relation in load_templates() for pattern in relation.evaluation)
    assert load_subjects("fitting").keys().isdisjoint(load_subjects("evaluation"))


@pytest.mark.parametrize(("name", "count"), [("zsre.json", 600), ("counterfact.json", 1500)])
def test_published_files_are_read(name, count, shared):
    rows = load_edits(shared / "data/edits" / name)
    assert len(rows) == count
    assert all(edit.old_answers and edit.paraphrases for edit in rows)
    assert sum(not edit.new_answer for edit in rows) <= 1  # one zsRE row has an empty `alt`
