import html
import json

import numpy as np
import pandas as pd
import pytest

from t5peek import answer
from t5peek.studies.answering.plots import plot_metrics
from tests import tiny
from tests.commands import read_summary, run_command

MARKUP = "<script>alert(1)</script> & $x^$ é?"


@pytest.fixture
def macros(tiny_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"MODEL": tiny_directory, "MAX_ANSWER_TOKENS": 4}


def test_command_writes_a_complete_run_directory(macros, tiny_model, tmp_path, capsys):
    expected = [
        (example.question, list(example.answers)) for example in tiny.make_half_correct_questions(tiny_model, 8)
    ]
    expected[-1] = (MARKUP, ["wrong"])
    pd.DataFrame(expected, columns=["question", "answer"]).to_json("questions.jsonl", orient="records", lines=True)
    assert run_command(answer, **macros, TASK="questions.jsonl") == 0
    (directory,) = (tmp_path / "runs").iterdir()
    rows = [json.loads(line) for line in (directory / "predictions.jsonl").read_text().splitlines()]
    assert [(row["question"], row["answers"]) for row in rows] == expected
    assert [row["correct"] for row in rows] == [True, False] * 4

    summary = read_summary(directory)
    assert summary["format_version"] == 1
    assert summary["headline"][0]["value"] == pytest.approx(50)
    assert {"inputs", "weights", "report"} < summary["seconds"].keys()
    assert sorted(path.suffix for path in (directory / "figures").iterdir()) == [".pdf", ".png"]
    page = (directory / "report.html").read_text()
    assert "<body>\n<h1>The model gets 4 of 8 right" in page
    assert "<script" not in page
    assert MARKUP in html.unescape(page)
    assert page.count("src=") == page.count('src="data:') == 1
    assert capsys.readouterr().out.endswith(f"Report: runs/{directory.name}/report.html\n")


@pytest.mark.usefixtures("skip_figure_rendering")
def test_questions_without_answers_are_answered_but_not_graded(macros, tmp_path):
    (tmp_path / "unlabeled.csv").write_text("question\nWho is it?\n")
    assert run_command(answer, **macros, TASK="unlabeled.csv", PROMPT="Q: {question}", OUTPUT_DIR="run") == 0
    assert json.loads((tmp_path / "run/predictions.jsonl").read_text())["correct"] is None
    assert "<dd>Q: Who is it?</dd>" in (tmp_path / "run/report.html").read_text()


def test_plot_shows_only_percentages():
    rows = [("exact_match", 25, 20, 30), ("f1", np.nan, np.nan, np.nan), ("empty", 0.1, 0, 0.2), ("task/bleu", 3, 3, 3)]
    sheet = plot_metrics(pd.DataFrame(rows, columns=["metric", "value", "low", "high"]))
    assert [bar.get_width() for bar in sheet.axes[0].patches] == [25, 10]
