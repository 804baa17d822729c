import pandas as pd
import pytest

from t5peek import amnesic
from t5peek.studies.amnesic_probing.command import AmnesicCommand
from t5peek.studies.amnesic_probing.config import AmnesicOptions
from tests.commands import assert_resumes, run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")

MACROS = {
    "LIMIT": 24,
    "WORDS": 100,
    "PROPERTIES": "pos",
    "MODES": "masked",
    "GRID_LAYERS": "decoder/final",
    "MAX_ANSWER_TOKENS": 2,
    "SELECTIVITY_STEPS": 1,
}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, ("google-t5/t5-base", None, ("t5peek_demo",))),
        ({"task": "a.csv"}, ("google/flan-t5-base", "a.csv", None)),
        ({"model": "custom"}, ("custom", "t5peek_demo", ("t5peek_demo",))),
    ],
)
def test_default_model_and_inputs_follow_each_other(values, expected):
    options = AmnesicCommand(AmnesicOptions.parse_values(values)).options
    assert (options.model, options.task, options.sentences) == expected


@pytest.mark.parametrize(
    ("invalid_macros", "message"),
    [
        ({"LAYER": "decoder/3"}, "decoder/2"),
        ({"LAYER": "final"}, "There is no layer 'final'"),
        ({"QUESTION_LAYER": "decoder/0"}, "QUESTION_LAYER must be in the encoder"),
        ({"PROPERTIES": "tense"}, "fine_pos"),
        ({"LIMIT": 2}, "too few"),
        ({"WORDS": 19}, "WORDS must be an integer from 20 to 10,000,000"),
    ],
)
def test_invalid_input_is_rejected_before_writing(tiny_directory, tmp_path, capsys, invalid_macros, message):
    assert run_command(amnesic, **MACROS | invalid_macros, MODEL=tiny_directory, OUTPUT_DIR=tmp_path / "run") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_mode_that_cannot_give_verdict_is_skipped(tiny_directory, tmp_path, capsys):
    macros = {"MODEL": tiny_directory, "SENTENCES": "t5peek_demo", "LIMIT": 24, "PROPERTIES": "pos"}
    assert run_command(amnesic, **macros, OUTPUT_DIR=tmp_path) == 2
    assert "The masked mode is skipped for pos" in capsys.readouterr().err
    assert not list(tmp_path.glob("steps/erase-*"))


def test_inaccurate_model_gives_no_conclusion_and_resumes(tiny_directory, tmp_path):
    assert run_command(amnesic, **MACROS, MODEL=tiny_directory, OUTPUT_DIR=tmp_path / "run") == 0
    table = pd.read_csv(tmp_path / "run/amnesic.csv")
    assert table["property"].tolist() == ["answer_type"] * 2 + ["pos"] * 2
    assert table["verdict"].str.contains("accuracy is too low").all()
    assert_resumes(amnesic, tmp_path / "run", tmp_path / "resumed")
