import html

import pandas as pd
import pytest

from t5peek import circuit
from t5peek.studies.circuit_discovery.pairs import PAIR_COLUMNS
from tests.commands import assert_resumes, read_summary, run_command
from tests.studies.circuit_discovery.cases import PAIRS

MARKUP = "=<script>$x^$ &"


@pytest.fixture
def macros(tiny_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame([(MARKUP, *PAIRS[0][1:]), *PAIRS[1:]], columns=PAIR_COLUMNS).to_csv("pairs.csv", index=False)
    return {"MODEL": tiny_directory, "OUTPUT_DIR": "run", "INTEGRATION_STEPS": 1, "EDGE_FRACTIONS": 0.5}


def test_command_writes_tables_and_figures_and_keeps_text_as_text(macros, tmp_path):
    assert run_command(circuit, **macros, PAIRS="pairs.csv", DRAWN_EDGES=5) == 0
    edges = pd.read_csv("run/edges.csv")
    faithfulness = pd.read_csv("run/faithfulness.csv").set_index(["method", "edge_fraction"])
    assert edges["score"].abs().is_monotonic_decreasing
    assert edges["in_circuit"].sum() == faithfulness.loc[("edges", 0.05), "edges"] == round(0.05 * len(edges))
    assert faithfulness.loc["random"].index.tolist() == [0, 0.05, 0.5, 1]
    assert pd.read_csv("run/pairs.csv")["question"][0] == f"'{MARKUP}"
    finding = read_summary(tmp_path / "run")["finding"]
    assert f"faithfulness of {faithfulness.loc[('edges', 0.05), 'faithfulness']:z.2f} (" in finding
    assert "Too few independent groups of pairs for a conclusion: 4" in finding
    page = (tmp_path / "run/report.html").read_text()
    assert "<script" not in page
    assert MARKUP in html.unescape(page)
    assert page.count('src="data:image/png') == 3


@pytest.mark.usefixtures("skip_figure_rendering")
def test_built_in_relation_runs_and_resumes(macros, tmp_path):
    assert run_command(circuit, **macros, PAIR_COUNT=8, CIRCUIT_FRACTION=0, RANDOM_SEEDS=1) == 0
    assert pd.read_csv("run/pairs.csv")["question"].str.contains("capital").tolist() == [True] * 8
    assert_resumes(circuit, tmp_path / "run", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"PAIRS": "pairs.csv", "RELATIONS": "capital"}, "PAIRS and RELATIONS are both set"),
        ({"PAIRS": "pairs.csv", "LIMIT": 1}, "set HELD_OUT_FRACTION to 0"),
        ({"PATTERNS": "."}, "PATTERNS and FACTS go together"),
        ({"RELATIONS": "absent"}, "There is no relation 'absent'"),
        ({"CIRCUIT_FRACTION": 5}, "CIRCUIT_FRACTION must be a number from 0 to 1"),
    ],
)
def test_invalid_input_is_rejected_before_any_step(macros, values, message, tmp_path, capsys):
    assert run_command(circuit, **macros, **values) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run/steps").exists()
