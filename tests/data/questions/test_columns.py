import json

import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import InputWarning, UserError
from t5peek.data.questions.metrics import normalize_triviaqa

QUESTION = "Who founded New Town?"
SPANS = [{"text": "Ann", "answer_start": 0}, {"text": "Bo", "answer_start": 8}]
ROWS = {
    "squad": {"title": "New_Town", "question": QUESTION, "answers": {"text": ["Ann", "Bo"], "answer_start": [0, 8]}},
    "spans": {"title": "New Town", "question": QUESTION, "answers": SPANS},
    "popqa": {"subj": "New Town", "obj": "Ann", "question": QUESTION, "possible_answers": '["Ann", "Bo"]'},
    "zsre": {"subject": "New Town", "src": QUESTION, "pred": "Cy", "alt": "Di", "answers": ["Ann", "Bo"]},
    "counterfact": {"subject": "New Town", "prompt": QUESTION, "target_new": "Di", "ground_truth": ["Ann", "Bo"]},
    "kilt": {"subject": "New Town", "input": QUESTION, "output": [{"answer": "Ann"}, {"answer": "Bo"}]},
    "triviaqa": {"subject": "New Town", "question": QUESTION, "answer": {"value": "Ann", "aliases": ["Ann", "Bo"]}},
}


def write_json(directory, content):
    (directory / "a.json").write_text(json.dumps(content))
    return directory / "a.json"


def list_fields(questions):
    return [(example.question, example.answers, example.subject) for example in questions]


@pytest.mark.parametrize("layout", ROWS)
def test_published_layouts_in_every_export(tmp_path, layout):
    frame = pd.DataFrame([ROWS[layout]] * 2)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "lists.csv")
    array_frame = pd.read_parquet(tmp_path / "a.parquet")  # has NumPy arrays, as `datasets` writes them
    array_frame.to_csv(tmp_path / "arrays.csv", index=False)
    array_frame.to_json(tmp_path / "a.json")
    pd.json_normalize([ROWS[layout]] * 2).to_excel(tmp_path / "a.xlsx")
    for source in (*tmp_path.iterdir(), frame, array_frame):
        questions = t5peek.questions(source)
        assert list_fields(questions) == [(QUESTION, ("Ann", "Bo"), "New Town")] * 2, source
        assert (questions.normalize is normalize_triviaqa) == (layout == "triviaqa")
        assert not questions[0].is_target_fixed


def test_squad_leaves_out_unanswerable_questions(tmp_path):
    items = [{"question": "Why?", "answers": [], "is_impossible": True}, {"question": "Newest?", "answers": SPANS}]
    path = write_json(tmp_path, {"data": [{"title": "New", "paragraphs": [{"context": "Ann and Bo", "qas": items}]}]})
    with pytest.warns(InputWarning, match="1 unanswerable.*item 1, paragraph 1, question 1"):
        questions = t5peek.questions(path, limit=1)
    assert list_fields(questions) == [("Newest?", ("Ann", "Bo"), None)]
    assert questions[0].columns["context"] == "Ann and Bo"


def test_counterfact_template_gets_its_subject(tmp_path):
    rewrite = {"prompt": "{} is in", "subject": "Rome", "target_true": {"str": "Italy"}, "target_new": {"str": "Peru"}}
    path = write_json(tmp_path, [{"case_id": 0, "requested_rewrite": rewrite}])
    assert list_fields(t5peek.questions(path)) == [("Rome is in", ("Italy",), "Rome")]


def test_other_columns_do_not_change_the_digest():
    row = {"question": QUESTION, "answer": "Ann"}
    other_columns = {"title": "New Town", "subj": "New Town", "context": "Text", "input": "x", "ground_truth": "y"}
    assert t5peek.questions([row | other_columns]).digest == t5peek.questions([row]).digest


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "source,target\nHello,Hallo\n", None),
        ("a.csv", "id,Input,Output\n1,Hello,Hallo\n", None),
        ("a.csv", "article,highlights\nHello,Hallo\n", None),
        ("a.csv", "DE,EN,target\nHallo,Hello,x\n", "question=en, answer=de"),
        ("a.csv", "question,answer\nHallo,Hello\n", {"question": "answer", "answer": "question"}),
        ("a.csv", "question,answer,subject\nHello,Hallo,greetings\n", ["subject="]),
        ("a.tsv", "Hallo\tHello\tCC, BY\n", "question=column2,answer=column1"),
        ("a.jsonl", '{"translation": {"de": "Hallo", "en": "Hello"}}', "question=en,answer=translation.de"),
        ("a.csv", "translation\n\"{'de': 'Hallo', 'en': 'Hello'}\"\n", "question=en,answer=de"),
        ("a.csv", "question,answer\nHello,\"('Hallo',)\"\n", None),
        ("a.csv", "question,answer\nHello,[np.str_('Hallo')]\n", None),
        ("a.jsonl", '{"question": "Hello", "answer": "[\'Hallo\']"}', None),
    ],
    ids=range(12),
)
def test_named_and_paired_columns(tmp_path, name, text, columns):
    (tmp_path / name).write_text(text)
    questions = t5peek.questions(tmp_path / name, columns=columns)
    assert (list_fields(questions), questions[0].target) == ([("Hello", ("Hallo",), None)], "Hallo")


def test_text_without_a_header_is_split_only_at_tabs(tmp_path):
    (tmp_path / "a.txt").write_text("Who, me?\nWhy, now?\n")
    assert t5peek.questions(tmp_path / "a.txt", columns="question=column1")[0].question == "Who, me?"


def test_numbering_column_is_not_the_question():
    assert t5peek.questions([{"Question": 1, "Question text": "Who?"}])[0].question == "Who?"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (None, "no column for the question.*The columns are 'en', 'de'"),
        ("question=en,answer=de,answer=fr", "no column 'fr'"),
        ("question=en,anwser=de", "has 'anwser=de'"),
        ("en", "FIELD=COLUMN"),
        ({"question": 1}, "Expected a name"),
    ],
)
def test_invalid_columns_raise_user_error(columns, message):
    with pytest.raises(UserError, match=message):
        t5peek.questions([{"en": "Hello", "de": "Hallo"}], columns=columns)


@pytest.mark.parametrize("case", ["popqa", "squad", "nested_answers_csv", "float_answers"])
def test_layout_cases(shared, case):
    directory = shared / "cases" / case
    rows = json.loads((directory / "right.json").read_text())["questions"]
    for path in set(directory.iterdir()) - {directory / "right.json"}:
        expected = [(row["question"], tuple(row["answers"]), row["subject"]) for row in rows]
        assert list_fields(t5peek.questions(path)) == expected, path


def test_saved_file_cases(shared):
    directory = shared / "cases/saved_files"
    for name, expected in json.loads((directory / "right.json").read_text()).items():
        if "sentences" in expected:
            (treebank,) = t5peek.treebanks(directory / name)
            assert [sentence.words for sentence in treebank.sentences] == expected["sentences"]
            assert list(treebank.properties) == expected.get("properties", ["label"])
        elif "questions" in expected:
            questions = t5peek.questions(directory / name)
            actual = [{"question": example.question, "answers": list(example.answers)} for example in questions]
            assert actual == expected["questions"], name


def test_published_files(shared):
    def read_json(name):
        return json.loads((shared / "data" / name).read_text())

    for name, question, answer in (("zsre", "src", "answers"), ("counterfact", "prompt", "ground_truth")):
        rows = read_json(f"edits/{name}.json")
        expected = [(row[question].strip(), tuple(np.atleast_1d(row[answer])), row["subject"]) for row in rows]
        assert list_fields(t5peek.questions(shared / f"data/edits/{name}.json")) == expected
    paragraphs = [paragraph for item in read_json("qa/xquad/xquad.de.json")["data"] for paragraph in item["paragraphs"]]
    expected = [
        (item["question"].strip(), item["answers"][0]["text"], paragraph["context"])
        for paragraph in paragraphs
        for item in paragraph["qas"]
    ]
    questions = t5peek.questions(shared / "data/qa/xquad/xquad.de.json")
    assert [(example.question, example.target, example.columns["context"]) for example in questions] == expected


def test_multiple_choice_distractors_are_not_accepted(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text("question,Answer 1,Answer 2,Correct answer\nWho founded New Town?,Ann,Bo,Bo\n")
    with pytest.raises(UserError, match=r"the answer could be in .*'Correct answer'"):
        t5peek.questions(path)
    assert t5peek.questions(path, columns="answer=Correct answer")[0].answers == ("Bo",)
