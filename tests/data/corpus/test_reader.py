import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek import UserError
from t5peek.data.corpus import reader
from t5peek.data.corpus.reader import iterate_text_blocks, list_corpus_files, read_passages

FRAGMENTS = ["a", "é", " ", "\n", "\r", "\r\n", "\f", "\x85", "\u2028", "\0", "&amp;", "</doc>", '<doc id="1">']


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join), st.integers(1, 30))
def test_plain_text_gives_stripped_lines_verbatim(tmp_path_factory, text, block_characters):
    text += "end"
    path = tmp_path_factory.getbasetemp() / "passages.txt"
    path.write_bytes(text.encode("utf-8-sig"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_BLOCK_CHARACTERS", block_characters)
        assert read_passages(path) == [line.strip() for line in text.splitlines() if line.strip()]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "wiki_00"])
def test_json_lines_give_same_passages_as_text_blocks(tmp_path, name):
    content = "\n\n".join(json.dumps({"id": 1, "Body": text}) for text in ("AT&amp;T\n\n two ", "three")).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert read_passages(tmp_path / name, "body") == ["AT&T", "two", "three"]
    (path,) = list_corpus_files([tmp_path])
    assert "".join(iterate_text_blocks(path, "body")).split() == ["AT&T", "two", "three"]


def test_directories_and_globs_are_expanded_in_order(tmp_path):
    (tmp_path / "nested").mkdir()
    for name, content in {"b.txt": "two", "a.jsonl": '{"text": "one"}', "nested/c.txt": "three", ".d": "x"}.items():
        (tmp_path / name).write_text(content)
    assert read_passages(str(tmp_path)) == ["one", "two", "three"]
    assert read_passages([tmp_path / "*/*.txt", tmp_path / "*.txt", tmp_path / "b.txt"]) == ["three", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "is empty"),
        (b"a" * 100_001, "a line of over 100,000 characters"),
        (json.dumps({"text": "a" * 100_001}).encode(), "a line of over 100,000 characters"),
        ("Москва".encode("cp1251"), "not UTF-8"),
        (b'{"text": "a"}\n{"body": "b"}', "line 2.*text_field"),
    ],
    ids=range(5),
)
def test_invalid_corpus_raises_user_error(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_passages(tmp_path / "a.txt")


def test_size_limit_applies_to_decompressed_total(tmp_path, monkeypatch):
    for name in ("a.txt.gz", "b.txt.gz"):
        (tmp_path / name).write_bytes(gzip.compress(b"line\n" * 200))
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 1000)
    assert len(read_passages(tmp_path / "a.txt.gz")) == 200
    with pytest.raises(UserError, match="MiB"):
        read_passages(tmp_path)
