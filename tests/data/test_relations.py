import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5peek
from t5peek.data import Fact
from t5peek.data.relations import fill_pattern

NAMES = st.text("abÉ 1.,;|\"'=#[]", min_size=1, max_size=8).map(str.strip).filter(bool)


def write_relation(directory, facts, patterns="pattern\n[x], born in [y].\n", name="R.csv"):
    for part, file, text in (("facts", name, facts), ("patterns", "r.csv", patterns)):
        (directory / part).mkdir(exist_ok=True)
        (directory / part / file).write_text(text)
    return directory / "patterns", directory / "facts"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(NAMES, NAMES), min_size=1, max_size=5), st.sampled_from([",", ";", "\t", "json"]))
def test_facts_round_trip_in_every_format(tmp_path_factory, facts, file_format):
    text = io.StringIO()
    if file_format == "json":
        text.writelines(json.dumps({"sub_label": s, "obj_label": o, "uuid": 1}) + "\n\n" for s, o in facts)
    else:
        csv.writer(text, delimiter=file_format).writerows(
            [["My facts"], [], ["Object", "Subject "], *(fact[::-1] for fact in facts), ["", ""]]
        )
    (loaded,) = t5peek.relations(
        *write_relation(
            tmp_path_factory.mktemp("r"), text.getvalue(), name="R.jsonl" if file_format == "json" else "R.csv"
        )
    )
    assert (loaded.facts, loaded.patterns) == (tuple(dict.fromkeys(facts)), ("[X], born in [Y].",))


@pytest.mark.parametrize("patterns", ["pattern,,\n[X] is in [Y].,,\n", "Places;mine\npattern;\n[X] is\xa0in [Y].;\n"])
def test_empty_columns_stay_out_of_the_patterns(tmp_path, patterns):
    assert t5peek.relations(*write_relation(tmp_path, "subject,object\na,b\n", patterns))[0].patterns == (
        "[X] is in [Y].",
    )


def test_limit_keeps_all_objects_and_subject_is_never_a_placeholder(tmp_path):
    (loaded,) = t5peek.relations(*write_relation(tmp_path, "subject,object\na,y\nb,x\n"), limit=1)
    assert (loaded.facts, loaded.objects) == ((Fact("a", "y"),), ("x", "y"))
    assert fill_pattern("[X] in [Y]", "[Y]", "[X]") == "[Y] in [X]"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"facts": "subject,object\na,\n"}, "line 2: there is no object"),
        ({"facts": "name,place\na,b\n"}, "subject, object"),
        ({"facts": "subject,object\n"}, "no facts"),
        ({"patterns": "pattern\nBorn in [Y].\n"}, r"line 2.*one \[X\]"),
        ({"name": "other.csv"}, "matches a file name"),
    ],
)
def test_invalid_file_raises_user_error(tmp_path, files, message):
    with pytest.raises(t5peek.UserError, match=message):
        t5peek.relations(*write_relation(tmp_path, **{"facts": "subject,object\na,b\n"} | files))


def test_pararel_is_read_as_published(shared):
    loaded = t5peek.relations(
        *(shared / "data/pararel" / name for name in ("graphs_json", "trex_lms_vocab", "anti_patterns"))
    )
    assert (len(loaded), sum(len(relation.patterns) for relation in loaded)) == (35, 291)
    anti_patterns = {relation.name: relation.anti_patterns for relation in loaded}
    assert "[X] died in [Y]." in anti_patterns["P19"] and "[X] works for [Y]." not in anti_patterns["P108"]


def test_list_of_objects_gives_a_fact_for_each(tmp_path):
    (loaded,) = t5peek.relations(*write_relation(tmp_path, "subject,object\na,\"['x', 'y']\"\nb,[1]\n"))
    assert loaded.facts == (("a", "x"), ("a", "y"), ("b", "[1]"))


def test_source_workbook_and_readme_are_not_relations(tmp_path):
    directories = write_relation(tmp_path, "subject,object\na,b\n")
    for directory in directories:
        for name in ("R.xlsx", "~$S.xlsx", "README.txt"):
            (directory / name).write_text("invalid")
    assert [relation.facts for relation in t5peek.relations(*directories)] == [(("a", "b"),)]
