import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5peek

CONLLU = """# text = I don't.
1\tI\tI\tPRON\tPRP\tNumber=Sing\t2\tnsubj\t_\t_
2-3\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
2\tdo\tdo\tAUX\tVBP\t_\t0\troot\t_\t_
3\tn't\tnot\tPART\t_\t_\t2\tadvmod\t_\t_
3.1\tgo\tgo\tVERB\tVB\t_\t_\t_\t_\t_
"""
WORDS = st.text("ab#é'\",;1-", min_size=1, max_size=4).filter(lambda word: word.count('"') < 2 and not word.isdigit())


def write_and_load(directory, name, text, **options):
    (directory / name).write_bytes(text.encode())
    (treebank,) = t5peek.treebanks(directory / name, **options)
    return [
        (list(sentence.words), {key: list(sentence.labels[key]) for key in treebank.properties})
        for sentence in treebank.sentences
    ]


def test_conllu_gives_the_syntactic_words_and_any_feature(tmp_path):
    actual = write_and_load(
        tmp_path, "a.conllu", "\ufeff" + CONLLU.replace("\n", "\r\n"), properties=["fine_pos", "Number"]
    )
    assert actual == [(["I", "do", "n't"], {"fine_pos": ["PRP", "VBP", None], "number": ["Sing", None, None]})]


def test_a_numbering_column_is_never_the_word(tmp_path):
    for text in ("id\tToken\tEntity\n7\tRome\tB-LOC\n", "0\tRome\tB-LOC\n", '"entity"\t"word"\n"B-LOC"\t"Rome"'):
        assert write_and_load(tmp_path, "a.tsv", text) == [(["Rome"], {"entity": ["LOC"]})]
    assert write_and_load(tmp_path, "a.conll", CONLLU) == write_and_load(tmp_path, "a.conllu", CONLLU)


def test_conllu_marks_attached_words(tmp_path):
    rows = [
        "1 ( SpaceAfter=No",
        "2-3 wanna _",
        "2 wan _",
        "3 na _",
        "4-5 du SpaceAfter=No",
        "4 de _",
        "5 le _",
        "6 x _",
    ]
    (tmp_path / "a.conllu").write_text(
        "".join("{}\t{}\t_\tX\t_\t_\t_\t_\t_\t{}\n".format(*row.split()) for row in rows)
    )
    (sentence,) = t5peek.treebanks(tmp_path / "a.conllu")[0].sentences
    assert (
        "".join(" " * (index not in sentence.attached) + word for index, word in enumerate(sentence.words))
        == " (wanna de lex"
    )


@pytest.mark.parametrize(
    ("name", "text", "words", "labels"),
    [
        ("a.csv", "Jo,B-PER\n;,O\n", ["Jo", ";"], {"entity": ["PER", "O"]}),
        ("a.csv", "word;pos;;\nYes;UH;;\n,;,;;\nword;pos;;\nhe;PRP;;", ["Yes", ",", "he"], {"pos": ["UH", ",", "PRP"]}),
        ("a.txt", "EU NNP B-NP B-ORG\nis VBZ B-VP _\n", ["EU", "is"], {"entity": ["ORG", None]}),
        ("a.tsv", "Tokens\tTags\nRome\tB-LOC\nis\tO\n", ["Rome", "is"], {"tags": ["LOC", "O"]}),
        ("a.tsv", "A\tDT\nword\tNN\nlist\tNN\n", ["A", "word", "list"], {"label": ["DT", "NN", "NN"]}),
        ("a.csv", "word,figure\nTime,plain\nflies,figure\n", ["Time", "flies"], {"figure": ["plain", "figure"]}),
        ("a.tsv", "Labelled words\t\nword\tpos\nform\tNN\ncat\tNN\n", ["form", "cat"], {"pos": ["NN", "NN"]}),
        ("a.csv", "Words,\nword,pos\ncat,NN\n", ["cat"], {"pos": ["NN"]}),
        ("a.csv", "Haus;0,5;NN\n", ["Haus"], {"label": ["NN"]}),
        ("a.tsv", "Text\tLabel\nA\tDT\n", ["A"], {"label": ["DT"]}),
        ("a.tsv", "Text\tNN\nis\tVB\n", ["Text", "is"], {"label": ["NN", "VB"]}),
        ("a.tsv", "Jo\tNNP\n's\tPOS\n", ["Jo", "'s"], {"label": ["NNP", "POS"]}),
        ("a.tsv", "good\tPOS\nbad\tNEG\n", ["good", "bad"], {"label": ["POS", "NEG"]}),
        ("a.csv", "Sentence #,Word,Tag\nSentence: 1,A,DT\n,cat,NN\n", ["A", "cat"], {"tag": ["DT", "NN"]}),
        ("a.csv", "sent_id,word,tag\n1,A,DT\n\n1,cat,NN\n", ["A", "cat"], {"tag": ["DT", "NN"]}),
        ("a.csv", "id,tokens,pos\n0,\"['A'\n 'cat']\",[3 7]\n", ["A", "cat"], {"pos": ["3", "7"]}),
    ],
    ids=range(16),
)
def test_words_and_tags_are_not_parsed_as_headers_or_delimiters(tmp_path, name, text, words, labels):
    assert write_and_load(tmp_path, name, text) == [(words, labels)]


def test_a_spreadsheets_empty_row_ends_a_sentence_however_it_is_quoted(tmp_path):
    expected = [([","], {"label": [","]})] * 3
    assert write_and_load(tmp_path, "a.csv", '",",","\n"",""\n",", ","\n, \n",",","\n') == expected


def test_trees_give_phrase_boundaries(tmp_path):
    tree = "( (S (NP (DT The) (NN cat)) (VP (VBD sat) (NP (-NONE- *)) (PP (IN on) (NP (-LRB- -LRB-)))) (. .)))"
    labels = {
        "phrase_start": ["yes", "no", "yes", "yes", "no", "no"],
        "phrase_end": ["no", "yes", "no", "no", "yes", "no"],
    }
    assert write_and_load(tmp_path, "a.mrg", f"{tree}\n{tree}") == [(["The", "cat", "sat", "on", "(", "."], labels)] * 2


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.tuples(WORDS, st.sampled_from(["O", "B-PER", "I-LOC"])), min_size=1, max_size=4),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["{word}\t{tag}", "{word} NN B-NP {tag}", "{word_id}\t{word}\t{tag}\t-\t-", "csv"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_iob_columns_round_trip_in_every_layout(tmp_path_factory, sentences, layout, newline):
    def format_row(word_id, word, tag):
        return (
            '"{}";{}'.format(word.replace('"', '""'), tag)
            if layout == "csv"
            else layout.format(word_id=word_id, word=word, tag=tag)
        )

    blocks = [newline.join(format_row(word_id, *pair) for word_id, pair in enumerate(rows, 1)) for rows in sentences]
    text = (
        f"My names{newline}Word;Entity{newline}" + f"{newline};{newline}".join(blocks)
        if layout == "csv"
        else f"# sent_id = 1{newline}" + f"{newline}\t{newline}{newline}".join(blocks)
    )
    expected = [([word for word, _ in rows], {"entity": [tag.split("-")[-1] for _, tag in rows]}) for rows in sentences]
    assert write_and_load(tmp_path_factory.getbasetemp(), "a.csv" if layout == "csv" else "a.iob", text) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conllu", CONLLU + "\n1\tI\n", "line 8"),
        ("a.ptb", "(S (NP a)", "brackets"),
        ("a.iob", "a\tO\n\nb\n", "line 3"),
        ("a.txt", "just\nwords\n", "its label"),
        ("a.txt", "", "no labelled words"),
        ("a.txt", "".join(f"a\t{n}\n" for n in range(501)), "500 different"),
        ("a.txt", "a B-NP B-PER\n" * 9 + "b B-NP 0\n", "line 10: '0' is not an IOB tag"),
        ("a.csv", "word,pos\n,NN\n", "line 2: there are labels but no word"),
        ("a.csv", "a" * 200_000 + ",NN", "a cell is too long"),
    ],
    ids=range(9),
)
def test_invalid_file_raises_user_error(tmp_path, name, text, message):
    with pytest.raises(t5peek.UserError, match=message):
        write_and_load(tmp_path, name, text)


def test_public_treebanks_are_read_completely(shared):
    sources = {"ewt/*dev.conllu": 2001, "uner/*dev.iob2": 2001, "wnut17/wnut17train.conll": 3394, "gum_const/dev": 341}
    for source, count in sources.items():
        assert [len(treebank.sentences) for treebank in t5peek.treebanks(shared / "data/ud" / source)] == [count]
    with pytest.raises(t5peek.UserError, match="entity types differently"):
        t5peek.treebanks([shared / "data/ud/uner", shared / "data/ud/wnut17"])
