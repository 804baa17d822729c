import collections
import gzip
import itertools
import json
import re

import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek import UserError
from t5peek.data import Fact, Relation
from t5peek.data.corpus import counting, reader
from t5peek.data.corpus.counting import COUNT_KEYS, add_counts, count_corpus

FACTS = [Fact("Ann", "York"), Fact("Ann Lee", "New York"), Fact("Zoë", "C++"), Fact("York", "Ann")]
PATTERNS = ("[X] is in [Y].", "[Y] has [X].", "in [Y], [X] is", "the [X]'s [Y] .", "Where is [X]?")
RELATIONS = [Relation("r", PATTERNS, tuple(FACTS)), Relation("s", PATTERNS[:1], (Fact("Lee", "York"),))]
PHRASES = [
    "Ann",
    "Ann Lee",
    "Anna",
    "York",
    "New York",
    "Yorkshire",
    "Zoë",
    "C++",
    "C",
    "is in",
    "has",
    "in",
    "is",
    "the",
    ",",
    "'s",
]


def count_text(directory, text, name="corpus.txt", relations=RELATIONS):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return to_counter(count_corpus([epath.Path(directory / name)], relations))


def to_counter(counts):
    return collections.Counter({tuple(row[:-1]): row[-1] for row in counts.table[[*COUNT_KEYS, "count"]].to_numpy()})


def count_by_brute_force(sentences):
    def tokenize(text):
        return " " + "".join(f"{token} " for token in re.findall(r"\w+|\S", text))

    counts = collections.Counter()
    for sentence, relation in itertools.product((tokenize(f"{text} .") for text in sentences), RELATIONS):
        for name in relation.objects:
            for subject in relation.subjects:
                counts["subject_object", relation.name, subject, "", name] += any(
                    re.search(re.escape(a[:-1]) + "( .*)?" + re.escape(b), sentence)
                    for a, b in itertools.permutations(map(tokenize, (subject, name)))
                )
            for pattern in (text for text in relation.patterns if "[Y]" in text):
                left, right = map(tokenize, pattern.rstrip(" .").replace("[Y]", name).split("[X]"))
                counts["pattern_object", relation.name, "", pattern, name] += bool(
                    re.search(re.escape(left) + r"\S.*?" + re.escape(right), sentence)
                )
                for subject in relation.subjects:
                    phrase = tokenize(left + subject + right).split()
                    words = [".", *sentence.split()]
                    counts["sentence", relation.name, subject, pattern, name] += any(
                        words[start : start + len(phrase)] == phrase
                        and not (pattern[0] == "[" and words[start - 1][0].isupper())
                        and not (pattern.rstrip(" .")[-1] == "]" and words[start + len(phrase)][0].isupper())
                        for start in range(1, len(words))
                    )
    return +counts


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(PHRASES), min_size=1, max_size=9).map(" ".join), min_size=5, max_size=30))
def test_counts_match_brute_force_search(tmp_path_factory, sentences):
    sentences = [*sentences, "Ann Lee is in New York", "the Zoë's C++", "in York, Ann is", "York has Ann"]
    assert count_text(
        tmp_path_factory.getbasetemp(), "".join(f"{text} .\n" for text in sentences)
    ) == count_by_brute_force(sentences)


def test_sentences_end_at_a_full_stop_unless_it_is_in_a_name(tmp_path):
    relation = Relation("r", PATTERNS[:1], (Fact("Warner Bros. Records", "York"), Fact("Ann", "York")))
    text = 'Ann left. York slept. "Ann!" York is far.\n'
    text += "Ann met Dr. J. Smith in York. Warner Bros. Records is in York. Ann\nYork"
    counts = count_text(tmp_path, text, relations=[relation])
    assert counts["subject_object", "r", "Ann", "", "York"] == 1
    assert counts["sentence", "r", "Warner Bros. Records", PATTERNS[0], "York"] == 1


@pytest.mark.parametrize("separator", [". Łódź, ", '. " The ', ".[12] The ", ".\xa0The ", "! «Москва» ", '." (The '])
def test_every_sentence_terminator_separates_pair(tmp_path, separator):
    assert not count_text(tmp_path, f"Ann left{separator}York slept.")
    assert count_text(tmp_path, f"Ann left{separator.lower()}York slept.")


def test_longer_name_does_not_match_filled_pattern(tmp_path):
    longer = ["Mary Ann is in York.", "Mary-Ann is in York.", "Ann is in York Minster.", "Ann is in York-on-Sea."]
    exact = [
        "It rains. Ann is in York. Lee is not.",
        "Now, Ann is in York for good.",
        "The Ann is in York.",
        "Jo Ann is in York, as Ann is in York",
    ]
    assert count_text(tmp_path, "\n".join(longer + exact))["sentence", "r", "Ann", PATTERNS[0], "York"] == len(exact)


def test_both_of_wikiextractors_layouts_count_as_their_text(tmp_path):
    relations = [Relation("r", PATTERNS[:1], (Fact("AT&T", "Zürich"), Fact("Ann", "York"), Fact("Ann", "Zürich")))]
    text = "AT&amp;T is in Zürich\nAnn is in York."
    (tmp_path / "AA").mkdir()
    (tmp_path / "AA/wiki_00").write_text(json.dumps({"id": "1", "title": "Ann, York", "text": text}))
    (tmp_path / "AA/wiki_01").write_text(f'<doc id="1" url="" title="Ann, York">\n{text}\n</doc>\n')
    expected = count_text(tmp_path, text.replace("&amp;", "&"), relations=relations)
    (tmp_path / "AA/wiki_02").write_text(f'<doc id="1">{text}</doc>')
    files = reader.list_corpus_files([tmp_path / "*/wiki_*"])
    assert [to_counter(count_corpus([path], relations)) for path in files] == [expected] * 3 and len(expected) == 6


LINES = ["Ann is in York.", "Zoë is in C++. York has Ann Lee.", "", "the Ann's York"] * 9


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.TXT", ("\ufeff" + "\r\n".join(LINES)).encode()),
        (
            "typeset.txt",
            "\n".join(LINES).replace("ë", "e\u0308").replace("'", "\u2019").replace(" in", "\xa0 in").encode(),
        ),
        ("packed.txt.gz", gzip.compress("\n".join(LINES).encode())),
        (
            "records.jsonl.gz",
            gzip.compress("\n\n".join(json.dumps({"id": 1, "Text": text}) for text in LINES).encode()),
        ),
    ],
    ids=["windows", "typeset", "gzip", "jsonl"],  # gzip's bytes hold the time, and workers must agree on ids
)
def test_every_corpus_format_gives_same_counts(tmp_path, name, content):
    assert count_text(tmp_path, content, name) == count_text(tmp_path, "\n".join(LINES)) != {}


def test_counts_are_additive_over_files_and_shards(tmp_path, monkeypatch):
    expected = count_text(tmp_path, "\n".join(LINES))
    paths = [epath.Path(tmp_path / name) for name in "ab"]
    for path, lines in zip(paths, (LINES[:7], LINES[7:]), strict=True):
        path.write_text("\n".join(lines))
    assert to_counter(add_counts([count_corpus([path], RELATIONS) for path in paths])) == expected
    monkeypatch.setattr(counting, "_MAX_SERIAL_BYTES", 0)
    assert to_counter(count_corpus(paths, RELATIONS)) == expected
    monkeypatch.setattr(reader, "_BLOCK_CHARACTERS", 20)
    blocks = [
        block
        for shard_index in range(3)
        for block in reader.iterate_text_blocks(paths[1], "text", shard_index=shard_index, shard_count=3)
    ]
    assert len(blocks) > 3 and sorted("\n".join(blocks).split()) == sorted(" ".join(LINES[7:]).split())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Москва".encode("cp1251"), "not UTF-8"),
        ("a.txt", "Ann".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("a.txt.gz", gzip.compress(b"Ann\n" * 999)[:-9], "complete"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2.*TEXT_FIELD"),
        ("a.txt", b"a" * (reader.MAX_LINE_CHARACTERS + 2**19), "a line of over"),
    ],
    ids=range(5),
)
def test_invalid_corpus_raises_user_error(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        count_text(tmp_path, content, name)
