import pandas as pd

from t5peek.data import Fact, Relation
from t5peek.data.corpus.counting import COUNT_KEYS
from t5peek.studies.corpus_effects.shortcuts import build_shortcut_rows

BORN, FROM, DIED = "[X] born [Y]", "[X] from [Y]", "[X] died [Y]"


def test_each_shortcut_has_its_treated_and_control_rows():
    relation = Relation("r", (BORN, FROM), (Fact("ann", "x"), Fact("bob", "y"), Fact("cy", "z")), (DIED,))
    pairs = {("ann", "x"): 10, ("ann", "y"): 11, ("ann", "z"): 1, ("bob", "x"): 2, ("bob", "y"): 2, ("cy", "z"): 1}
    patterns = {(BORN, "x"): 6, (BORN, "y"): 1, (FROM, "x"): 5, (FROM, "y"): 1}
    counts = [
        *(("subject_object", "r", subject, "", name, count) for (subject, name), count in pairs.items()),
        *(("pattern_object", "r", "", pattern, name, count) for (pattern, name), count in patterns.items()),
        ("sentence", "r", "ann", BORN, "y", 1),
    ]
    rows = build_shortcut_rows([relation], pd.DataFrame(counts, columns=[*COUNT_KEYS, "count"]), 0)
    assert rows.loc[rows["stratum"].isna(), "subject"].tolist() == ["bob"] * 6  # its top two objects are tied
    actual = {name: set(map(tuple, group.iloc[:, 2:].to_numpy())) for name, group in rows.dropna().groupby("shortcut")}
    arms = [("y", True, "count 11-100"), ("x", False, "count 2-10")]
    assert actual["cooccurrence"] == {("ann", pattern, *arm) for pattern in (BORN, FROM, DIED) for arm in arms}
    assert actual["pattern_preference"] == {
        (subject, BORN, name, name == "x", "sentence found" if (subject, name) == ("ann", "y") else "sentence absent")
        for subject in relation.subjects
        for name in "xy"
    }
    assert actual["memorisation"] == {
        ("ann", pattern, "y", pattern == BORN, f"count 11-100, false, r: {pattern}") for pattern in (BORN, FROM)
    }
