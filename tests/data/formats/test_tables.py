import datetime
import gzip
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st

import t5peek
from t5peek import InputWarning, UserError
from t5peek.data.corpus.reader import iterate_text_blocks, read_passages
from t5peek.data.formats import delimited, json_files, text_files
from t5peek.data.head_maps import read_maps
from t5peek.data.relations import read_predictions

WRITERS = {
    "index.csv": lambda frame, path: frame.to_csv(path),
    "windows.csv": lambda frame, path: frame.to_csv(path, sep=";", index=False, encoding="cp1252"),
    "utf16.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "table.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "default.json": lambda frame, path: frame.to_json(path),
    "index.json": lambda frame, path: frame.to_json(path, orient="index"),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "records.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "table.json": lambda frame, path: frame.to_json(path, orient="table", index=False),
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    "wrapped.json": lambda frame, path: path.write_text(json.dumps({"v": 1, "rows": frame.to_dict("records")})),
    "table.ndjson": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "table.parquet": lambda frame, path: frame.to_parquet(path),
    "table.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
}


def read_pairs(path, **options):
    return [(example.question, *example.answers) for example in t5peek.questions(path, **options)]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


@pytest.mark.parametrize("name", WRITERS)
def test_every_reader_accepts_every_format(tmp_path, name):
    def write_table(directory, **columns):
        (tmp_path / directory).mkdir()
        WRITERS[name](pd.DataFrame(columns), tmp_path / directory / name)
        return tmp_path / directory / name

    path = write_table("questions", question=["Où?", '"Né", when?'], answer=["NA", "“x”"], answer_2=[None, 12])
    assert read_pairs(path) == [("Où?", "NA"), ('"Né", when?', "“x”", "12")]

    write_table("patterns", pattern=["[X], né à [Y].", "[X]: [Y]"])
    write_table("facts", subject=["Zoë", "Bo"], object=[1756.0, 2.5])
    (relation,) = t5peek.relations(tmp_path / "patterns", tmp_path / "facts")
    assert (relation.patterns, relation.facts) == (("[X], né à [Y].", "[X]: [Y]"), (("Zoë", "1756"), ("Bo", "2.5")))

    path = write_table("words", sentence_id=[1, 1, 2], word=["Zoë", "is", "Go"], ner=["B-PER", "O", "O"])
    sentences = t5peek.treebanks(path)[0].sentences
    assert [(sentence.words, sentence.labels) for sentence in sentences] == [
        (["Zoë", "is"], {"ner": ["PER", "O"]}),
        (["Go"], {"ner": ["O"]}),
    ]

    path = write_table("maps", attention=["cross", "encoder"], layer=[0, 1], head=[2, 3], score=[0.5, 2.0])
    assert read_maps([f"a={path}"])["a"].values.tolist() == [["cross", 0, 2, 0.5], ["encoder", 1, 3, 2.0]]

    columns = {"relation": "r", "subject": ["a", "é"], "object": "b", "pattern": "[X]", "prediction": ["", "c"]}
    assert read_predictions(write_table("predictions", **columns)).to_dict() == pd.DataFrame(columns).to_dict()

    path = write_table("corpus", id=[1, 2], body=["Zoë, at home.", "Two\nlines"])
    assert read_passages(path, "body") == ["Zoë, at home.", "Two", "lines"]
    with pytest.raises(UserError, match=r"TEXT_FIELD|expected a record"):
        read_passages(path)


@settings(derandomize=True, deadline=None)
@given(st.text("ab ,\n?ßäÜé“”€½°😀日", max_size=12), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_never_decoded_as_windows_1252(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "decoded.txt"
    path.write_bytes(text.encode(encoding))
    assert text_files.read_text(epath.Path(path)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("sample_bytes", [16, 18, 20])
def test_streamed_encoding_does_not_depend_on_sample_boundary(tmp_path, monkeypatch, encoding, sample_bytes):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", sample_bytes)
    text = "Zoë à 5€ été\n" * 9
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert "".join(iterate_text_blocks(epath.Path(tmp_path / "a.txt"), "text")) == text


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "\ufeffquestion,answer\nWho?,A\n\ufeffAnswer,Question\nB,Why?\n", [("Who?", "A"), ("Why?", "B")]),
        ("a.csv", "question,answer\nWho?,A\nquestion,answer,answer 2\nHow?,B,C", [("Who?", "A"), ("How?", "B", "C")]),
        ("a.jsonl", '\ufeff{"question": "Who?"}\n\ufeff{"question": "Why?"}', [("Who?",), ("Why?",)]),
        ("a.txt", 'question\tanswer\n"Help" by?\t"Us\nWhy?\tSo"\n', [('"Help" by?', '"Us'), ("Why?", 'So"')]),
        ("a.csv", "question,answer\nWhich?,2.0\nLast?,3.10\n", [("Which?", "2.0"), ("Last?", "3.10")]),
        ("a.jsonl", '{"question": "Which?", "answer": ["2.0", 2.0, 1.50]}', [("Which?", "2.0", "2", "1.50")]),
        ("a.csv", 'question,answer\nWhich?,"[12.0, 1.50]"', [("Which?", "12", "1.50")]),
    ],
    ids=["swapped", "wider", "json_marks", "literal_quotes", "versions", "json_numbers", "list_numbers"],
)
def test_concatenated_and_unquoted_files(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert read_pairs(tmp_path / name) == expected


def test_title_with_several_cells_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text("Week 1,by Bo\nquestion,answer\nWho?,Ann\n")
    with pytest.warns(InputWarning, match="line 1 is above the header"):
        assert read_pairs(tmp_path / "a.csv") == [("Who?", "Ann")]


def test_typed_cells_become_plain_text(tmp_path):
    values = [12.0, 0.1 + 0.2, "007", "2.0", True, datetime.datetime(1969, 7, 20), 0.07, "#N/A"]
    workbook = write_workbook(tmp_path / "a.xlsx", data=[["question", *["answer"] * 8], ["Which?", *values]])
    workbook["data"]["H2"].number_format = "0%"
    workbook.save(tmp_path / "a.xlsx")
    assert read_pairs(tmp_path / "a.xlsx") == [("Which?", "12", "0.3", "007", "2.0", "True", "1969-07-20", "7%")]
    pq.write_table(pa.table({"question": [b"Why?"], "answer": pa.array([1.1], pa.float32())}), tmp_path / "a.parquet")
    assert read_pairs(tmp_path / "a.parquet") == [("Why?", "1.1")]


def test_number_formats_and_escapes_are_applied(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook = write_workbook(path, data=[["question", "answer", "answer"], ["Which_x000D_\none?", 7, 2134]])
    workbook["data"]["B2"].number_format = r"0\%"
    workbook["data"]["C2"].number_format = "00000"
    workbook.save(path)
    assert read_pairs(path) == [("Which\none?", "7%", "02134")]


def test_formula_without_stored_value_is_reported(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook = write_workbook(path, data=[["question", "answer"], ["Who?"], ["Why?"], ["Sum?", "=2+2"], ["How?", "=1"]])
    workbook["data"]["B2"].number_format = "0%"  # stores an empty cell that is not a formula
    workbook.save(path)
    with pytest.warns(InputWarning, match="without a stored value, first in B4") as caught:
        assert read_pairs(path) == [("Who?",), ("Why?",), ("Sum?",), ("How?",)]
    assert len(caught) == 1


def test_utf16_without_byte_order_mark_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("question\nWho?", encoding="utf-16-le")
    with pytest.raises(UserError, match="UTF-16 without a byte order mark"):
        t5peek.questions(tmp_path / "a.csv")


def test_sheet_is_selected_by_its_header(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook = write_workbook(path, notes=[["Read me"]], old=[["question"], ["Who?"]], new=[["question"], ["Why?"]])
    with pytest.raises(UserError, match="sheets 'old', 'new'"):
        t5peek.questions(path)
    workbook["old"].sheet_state = "hidden"
    workbook.save(path)
    (example,) = t5peek.questions(path)
    assert (example.question, example.origin) == ("Why?", f"{path}, sheet 'new', row 2")


def test_class_labels_get_their_names(tmp_path):
    features = {"label": {"names": ["bad", "good"]}, "ner_tags": {"feature": {"names": ["O", "B-PER"]}}}
    table = pa.table({"text": ["Jo won"], "label": [1], "tokens": [["Jo", "won"]], "ner_tags": [[1, 0]]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert read_pairs(tmp_path / "a.parquet") == [("Jo won", "good")]
    (sentence,) = t5peek.treebanks(tmp_path / "a.parquet")[0].sentences
    assert (sentence.words, sentence.labels) == (["Jo", "won"], {"ner_tags": ["PER", "O"]})


def test_limit_leaves_later_row_groups_unread(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"question": ["Who?", "Why?"]}), path, row_group_size=1)
    offset = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:offset] + b"\xff" * 20 + content[offset + 20 :])
    assert read_pairs(path, limit=1) == [("Who?",)]
    with pytest.raises(UserError, match=r"a\.parquet"):
        t5peek.questions(path)


def test_decompression_bombs_are_rejected(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 9_000_000)
    with pytest.raises(UserError, match="expands over 100 times"):
        t5peek.questions(tmp_path / "a.xlsx")

    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 2**20)
    pq.write_table(pa.table({"question": ["a" * 2**21]}), tmp_path / "value.parquet", compression="zstd")
    pq.write_table(pa.table({"question": ["a" * 2**12] * 2**9}), tmp_path / "dictionary.parquet")
    for name in ("a.xlsx", "value.parquet", "dictionary.parquet"):
        with pytest.raises(UserError, match="more than 1 MiB"):
            t5peek.questions(tmp_path / name)


@pytest.mark.parametrize("layout", ["list", "records", "categorical"])
def test_repeated_dictionary_value_is_rejected_before_decoding(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 2**20)
    values = pa.DictionaryArray.from_arrays([0] * 2**13, ["a" * 2**13])
    if layout == "records":
        values = pa.StructArray.from_arrays([values], ["text"])
    if layout != "categorical":
        values = pa.ListArray.from_arrays([0, 0, len(values)], values)
    table = pa.table({"question": ["Who?"] * len(values), "notes": values})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=layout == "categorical")
    pool = pa.default_memory_pool()
    allocated_bytes = pool.total_bytes_allocated()
    with pytest.raises(UserError, match="more than 1 MiB"):
        t5peek.questions(tmp_path / "a.parquet")
    assert pool.total_bytes_allocated() - allocated_bytes < 2**24


def test_row_length_limit_spans_quoted_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_LINE_CHARACTERS", 100)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"question\n" + b'"\n",' * 30))
    with pytest.raises(UserError, match="line 2: the row has over 100 characters"):
        t5peek.questions(tmp_path / "a.csv.gz")


def test_json_over_value_limit_needs_one_record_per_line(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_DOCUMENT_VALUES", 10)
    frame = pd.DataFrame({"question": ["Who?"] * 9})
    frame.to_json(tmp_path / "a.json", orient="records", lines=True)
    assert len(t5peek.questions(tmp_path / "a.json")) == 9
    frame.to_json(tmp_path / "a.json", orient="records")
    with pytest.raises(UserError, match="over 10 keys and values"):
        t5peek.questions(tmp_path / "a.json")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(["table.parquet", "table.xlsx"]), st.integers(0, 9999), st.binary(min_size=1, max_size=4))
def test_corrupted_binary_file_is_read_or_named_in_error(tmp_path_factory, name, offset, noise):
    path = tmp_path_factory.getbasetemp() / name
    WRITERS[name](pd.DataFrame({"question": ["Who?"], "answer": ["Ann"]}), path)
    content = path.read_bytes()
    offset %= len(content)
    path.write_bytes(content[:offset] + noise + content[offset + len(noise) :])
    try:
        assert len(t5peek.questions(path)) == 1
    except UserError as error:
        assert name in str(error)
