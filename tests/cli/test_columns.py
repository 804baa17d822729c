import pandas as pd
import pytest

import t5peek
from t5peek import answer, export, prune
from tests.commands import run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


@pytest.fixture
def frame(macros):
    """One question with eight passages, which are the shared questions."""
    examples = t5peek.questions(macros["TASK"])
    return pd.DataFrame({"ask": "?", "passage": row.question[:-1], "gold": row.target, "note": ""} for row in examples)


@pytest.fixture
def open_book_macros(macros):
    return macros | {"TASK": "a.xlsx", "COLUMNS": "question=ask,answer=gold", "PROMPT": "{passage}{question}"}


def test_identity_has_only_the_columns_that_the_prompt_uses(frame, open_book_macros, tmp_path, capsys):
    def run_answer(table):
        table.to_excel("a.xlsx")
        return run_command(answer, **open_book_macros, OUTPUT_DIR="run")

    assert run_answer(frame) == 0
    assert pd.read_csv("run/metrics.csv").set_index("metric")["value"]["exact_match"] == 50
    assert "leaves out" not in (tmp_path / "run/report.html").read_text()
    assert run_answer(frame.assign(note="edited")) == 0
    assert run_answer(frame.assign(passage="Who")) == 2
    assert "the prompt columns changed" in capsys.readouterr().err

    assert run_command(answer, **open_book_macros | {"PROMPT": "{question}"}, OUTPUT_DIR="closed") == 0
    assert "have a passage that PROMPT leaves out" in (tmp_path / "closed/report.html").read_text()


@pytest.mark.slow
def test_export_follows_the_columns_and_the_split_of_its_run(frame, open_book_macros):
    frame.to_excel("a.xlsx")
    assert run_command(prune, **open_book_macros, METHODS="fisher", STEP=0.5, OUTPUT_DIR="pruned") == 0
    lost = pd.read_json("pruned/lost.jsonl", lines=True)
    assert set(lost["passage"]) <= set(frame["passage"])
    assert run_command(export, RUN="pruned", ROUND=1, MAX_ANSWER_TOKENS=4, OUTPUT_DIR="small") == 0
    exported = pd.read_csv("small/comparison.csv").iloc[1]
    assert exported["compared"] == 4
    assert exported["original_exact_match"] == pd.read_csv("pruned/curve.csv")["exact_match"][0]


def test_columns_without_a_file_is_rejected(macros, capsys):
    assert run_command(answer, MODEL=macros["MODEL"], COLUMNS="question=en") == 2
    assert "COLUMNS is for question files" in capsys.readouterr().err
