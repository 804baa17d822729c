import ast
import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.common.errors import UserError
from t5peek.data import Example, load_questions
from t5peek.data.formats import text_files
from t5peek.data.questions import records
from t5peek.data.questions.metrics import normalize_squad, normalize_triviaqa

EXPECTED = [Example("When, exactly?", ("1972", "1.50"), "1972"), Example("Où?", ("NA", "None"), "NA")]
JSON_ROWS = '{"question": "When, exactly?", "answer": [1972, 1.50]}', '{"qText": "Où?", "answers": ["NA", "None"]}'
LAYOUTS = {
    "lines.jsonl": "\n\n".join(JSON_ROWS),
    "lines.json": "\n".join(JSON_ROWS),
    "array.json": f"[\n{', '.join(JSON_ROWS)}\n]",
    "wrapped.json": f'{{"version": 1, "data": [{", ".join(JSON_ROWS)}]}}',
    "dpr.tsv": "When, exactly?\t['1972', '1.50']\nOù?\t\"['NA', \"\"None\"\"]\"\n",
    "dpr.csv": "When, exactly?\t['1972', '1.50']\nOù?\t['NA', 'None']\n",
    "columns.csv": 'question,answer,answer\n"When, exactly?",1972,1.50\nOù?,NA,None\n',
    "reordered.csv": 'answer 10,answer 2,question\n1.50,1972,"When, exactly?"\nNone,NA,Où?\n',
    "SEMICOLONS.CSV": "sep=;\nID;Answer 1; QUESTION ;Answer_2;\n1;1972;When, exactly?;1.50;\n;;;;\n2;NA;Où?;None;",
    "title.tsv": "Questions\t\t\n\nQuestion\tAnswer\tAnswer 2\tAnswer 3\nWhen, exactly?\t1972\t1.50\nOù?\tNA\t\tNone",
    "pandas.csv": ",question,answers\n0,\"When, exactly?\",\"[1972, 1.50]\"\n1,Où?,['NA' 'None']\n",
    "joined.tsv": 'question\tanswer\nWhen, exactly?\t["1972","1.50"]\nquestion\tanswer\nOù?\t["NA","None"]\n',
}


def write_and_load(directory, name, content):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_questions(path)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_give_same_examples(tmp_path, name):
    text = LAYOUTS[name]
    assert list(write_and_load(tmp_path, name, text)) == EXPECTED
    assert list(write_and_load(tmp_path, name, text.replace("\n", "\r\n").encode("utf-8-sig"))) == EXPECTED
    assert list(write_and_load(tmp_path, f"{name}.gz", gzip.compress(text.encode()))) == EXPECTED


def test_target_type_and_origin(tmp_path):
    actual = write_and_load(tmp_path, "q.csv", 'question,answer,target,type\n"Two\nlines?",[sic],b,ORG\n\nNext?,c,,\n')
    assert list(actual) == [Example("Two\nlines?", ("[sic]",), "b", "ORG"), Example("Next?", ("c",), "c")]
    assert (actual.name, actual[1].origin) == ("q.csv", f"{tmp_path}/q.csv, line 5")


def test_questions_without_answers(tmp_path):
    assert list(write_and_load(tmp_path, "q.tsv", "Question\nWho, me?\n")) == [Example("Who, me?")]


def test_trivia_qa_layout(tmp_path):
    item = {"Question": "Who?", "Answer": {"Value": "Ann", "Aliases": ["Annie", "Ann"]}, "QuestionId": "1"}
    actual = write_and_load(tmp_path, "q.json", json.dumps({"Data": [item], "Version": 1.0}, indent=2))
    assert (list(actual), actual.normalize) == ([Example("Who?", ("Annie", "Ann"), "Ann")], normalize_triviaqa)
    assert load_questions(tmp_path / "q.json", normalization="squad").normalize is normalize_squad


VALID_LINE = '{"question": "Who?", "answer": "Ann"}\n'
INVALID_FILES = [
    ("q.jsonl", "", "has no questions"),
    ("q.csv", "\n", "has no questions"),
    ("q.csv", "question,answer\n", "has no questions"),
    ("q.jsonl", VALID_LINE + '{"question": "Why?"\n' + VALID_LINE, "line 2: this is not valid JSON"),
    ("q.jsonl", VALID_LINE + "\n7\n", "line 3: expected a record"),
    ("q.jsonl", VALID_LINE + '{"query": "Why?"}', "line 2: there is no column for the question.*'query'"),
    ("q.jsonl", VALID_LINE + '{"question": "Why?", "answer": []}', "line 2: 'Why.' has no answer"),
    ("q.jsonl", '{"question": "Why?", "answer": {"en": "So"}}', "line 1: 'answer' holds"),
    ("q.jsonl", '{"question": "\\ud800"}', "unpaired surrogate"),
    ("q.jsonl", json.dumps({"question": "x" * 100_001}), "longer than 100,000 characters"),
    ("q.json", f'[{VALID_LINE}, {{"question": " "}}]', "item 2: the question is empty"),
    ("q.json", "[" * 100_000, "nested too deeply"),
    ("q.csv", "Who?,Ann\n", "no header with a column for the question.*'Who.', 'Ann'"),
    ("q.csv", "Who?,Ann\nquestion,answer\nWhy?,So\n", "line 1: this looks like a question above the header"),
    ("q.csv", "question,answer\nWhen?,May 18, 2018\n", "line 2: .*'2018' is in no named column"),
    ("q.csv", 'question,answer\nWho?,"Ann\nWhy?,So\n', "line 2: .* quotes do not pair up"),
    ("q.csv", "question,question,answer\nWho?,Why?,Ann\n", "line 2: there is more than one question"),
    ("q.tsv", "Who?\t['Ann']\nWhy?\t['So', print('x')]\n", "line 2: .* malformed list"),
    ("q.csv", "question,answer\n1,Москва\n".encode("cp1251"), "not UTF-8, UTF-16 or Windows-1252"),
    ("q.csv", "question,answer\nOù?,Été\n".encode() + "Où?,Là\n".encode("cp1252"), "or mixes them"),
    ("q.csv", "Question,Text,Answer\n1,Who?,Ann\n", "holds only numbers.*'text'"),
    ("q.csv", "instruction,input,output\nAdd,1 2,3\n", "could be in 'instruction' or 'input'"),
    ("q.csv", "problem,answer,source\nWho?,Ann,web\n", "The columns are 'problem', 'answer', 'source'"),
    ("q.csv", "Questions\nFrage,Antwort\nWer?,Ann\n", "line 2: there are more cells than columns"),
    ("q.csv", "question,answers\nWho?,\"{'text': open('x').read()}\"\n", "line 2: .* malformed list"),
    ("q.csv", "question" + ",x" * 1000, "more than 1,000 columns"),
    ("q.tsv", 'question\tanswer\nWho?\t"[""Ann""]"\nWhy?\t"[""So', "line 3: .* quotes do not pair up"),
    ("q.parquet", "PAR1", "not a readable Parquet file"),
    ("q.xls", "", "unsupported extension"),
    ("q.jsonl.gz", gzip.compress(VALID_LINE.encode())[:-9], "Cannot read"),
    ("q.jsonl.gz", VALID_LINE, "Cannot read"),
    ("q.xlsx", "PK", "not a readable Excel workbook"),
]


@pytest.mark.parametrize(("name", "content", "message"), INVALID_FILES, ids=[message for *_, message in INVALID_FILES])
def test_invalid_input_raises_user_error(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}|{message}.*{name}"):
        write_and_load(tmp_path, name, content)


def test_missing_file():
    with pytest.raises(UserError, match=r"Cannot read absent\.csv"):
        load_questions("absent.csv")


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (text_files, "MAX_FILE_BYTES", "MiB"),
        (records, "MAX_QUESTIONS", "100 questions"),
        (text_files, "MAX_LINES", "100 lines"),
    ],
)
def test_size_limits_raise_user_error(tmp_path, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(UserError, match=message):
        write_and_load(tmp_path, "q.csv.gz", gzip.compress(b"question\n" + b"Who?\n" * 101))


texts = st.text("ab1., ;|\t\n\"'\\/[]é😀", min_size=1, max_size=12).map(str.strip).filter(bool)
rows = st.lists(st.tuples(texts, st.lists(texts, min_size=1, max_size=3)), min_size=1, max_size=4)


@settings(derandomize=True, deadline=None)
@given(rows, st.sampled_from(",;\t"), st.sampled_from([repr, json.dumps]))
def test_arbitrary_text_round_trips(tmp_path_factory, rows, delimiter, write_list):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows(
        [("question", "answers"), *((text, write_list(answers)) for text, answers in rows)]
    )
    lines = "\n".join(json.dumps({"question": text, "answer": answers}) for text, answers in rows)
    for name, content in [("q.csv", table.getvalue()), ("q.jsonl", lines)]:
        assert [
            (example.question, list(example.answers))
            for example in write_and_load(tmp_path_factory.getbasetemp(), name, content)
        ] == rows


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(list(LAYOUTS)), st.integers(0, 120), st.integers(0, 9), st.text("\"',;\t\n[]{}\\\0x", max_size=3)
)
def test_corrupted_file_is_read_or_named_in_error(tmp_path_factory, name, start, length, noise):
    try:
        actual = write_and_load(
            tmp_path_factory.getbasetemp(), name, LAYOUTS[name][:start] + noise + LAYOUTS[name][start + length :]
        )
    except UserError as error:
        assert name in str(error)
    else:
        assert all(example.question for example in actual)


def test_public_files(shared):
    datasets = ("nq_open", "triviaqa", "webquestions")
    paths = sorted(path for name in datasets for path in (shared / "data" / "qa" / name).iterdir())
    assert paths
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            if path.suffix == ".tsv":
                rows = [(text, ast.literal_eval(answers)) for text, answers in csv.reader(file, delimiter="\t")]
            elif path.suffix == ".jsonl":
                rows = [(row["question"], row["answer"]) for row in map(json.loads, file)]
            elif path.parent.name == "triviaqa":
                rows = [(row["Question"], row["Answer"]["Aliases"]) for row in json.load(file)["Data"]]
            else:
                rows = [(row["qText"], row["answers"]) for row in json.load(file)]
        expected = [(text.strip(), tuple(filter(None, map(str.strip, answers)))) for text, answers in rows]
        assert [(example.question, example.answers) for example in load_questions(path)] == expected, path.name


def test_mask_token_and_sentinel_give_same_digest(tmp_path):
    masked = write_and_load(tmp_path, "q.csv", "question,answer\nRome is in [MASK].,Italy\n")
    assert masked.digest == load_questions([("Rome is in <extra_id_0>.", "Italy")]).digest
