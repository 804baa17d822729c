import numpy as np
import pandas as pd
import pytest

from t5peek.studies.pruning.finding import describe_finding


def make_tables(retained_by_method, margin, known_count=100):
    rows = [
        (method, index, index / 10, retained, 40 * retained)
        for method, values in retained_by_method.items()
        for index, retained in enumerate(values)
    ]
    curve = pd.DataFrame(rows, columns=["method", "round", "fraction", "retained", "exact_match"])
    curve = curve.assign(
        unit="heads", known=known_count, retained_low=curve["retained"] - 0.05, retained_high=curve["retained"] + 0.05
    )
    pairs = zip(retained_by_method.get("attn", []), retained_by_method.get("random", []), strict=False)
    rows = [("attn", "random", index, "retained", value - baseline) for index, (value, baseline) in enumerate(pairs)]
    differences = pd.DataFrame(rows, columns=["method", "baseline", "round", "metric", "difference"])
    return curve, differences.assign(low=differences["difference"] - margin, high=differences["difference"] + margin)


@pytest.mark.parametrize(
    ("retained", "margin", "order", "phrases"),
    [
        (
            {"random": [1, 0.8, 0.5], "attn": [1, 0.2, 0]},
            0.1,
            "most",
            [
                "With 10%",
                "by attn, the model keeps 20% of the 100 answers",
                "15 to 25",
                "40.0 to 8.0",
                "keeps 80%, so attn loses more",
                "-70 to -50",
            ],
        ),
        ({"attn": [1, 1, 0.95, 0.8], "random": [1, 0.95, 0.5]}, 0.1, "least", ["With 20%", "attn keeps more (+45"]),
        ({"attn": [1, 0.7], "random": [1, 0.8]}, 0.2, "most", ["cannot tell the two apart"]),
        ({"attn": [1, 0.9], "random": [1, 0.5]}, 0.1, "most", ["attn keeps more"]),
        ({"random": [1, 0.8]}, 0, "most", ["masked, at random, the model keeps 80%"]),
        ({"attn": [np.nan] * 2}, 0, "least", ["none of these questions correctly"]),
    ],
)
def test_finding_matches_the_tables(retained, margin, order, phrases):
    finding = describe_finding(*make_tables(retained, margin), order=order, scored_counts={"attn": 100})
    assert [phrase for phrase in phrases if phrase not in finding] == [], finding


@pytest.mark.parametrize(
    ("known_count", "scored_count", "expected"),
    [
        (5, 100, "Too few known answers for a conclusion: 5,"),
        (100, 2, "Too few scoring questions for a conclusion: 2,"),
    ],
)
def test_small_sample_gives_no_conclusion(known_count, scored_count, expected):
    tables = make_tables({"random": [1, 0.8], "attn": [1, 0.2]}, 0.1, known_count)
    finding = describe_finding(*tables, order="most", scored_counts={"attn": scored_count})
    assert expected in finding
    assert "loses more" not in finding
