"""`python -m t5peek.edit`."""

import pandas as pd
import pytest

import t5peek
from t5peek import edit
from tests.commands import assert_resumes, read_files, read_summary, run_command
from tests.studies.knowledge_editing.cases import EDITS, QUESTIONS, decode_with_reference


def write_edits(path, rows):
    pd.DataFrame(rows, columns=["question", "subject", "new_answer"]).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def finished_run(editable_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("edit")
    edits = write_edits(directory / "edits.csv", EDITS)
    source_files = read_files(editable_directory)
    assert run_command(edit, MODEL=editable_directory, EDITS=edits, LAYER=0, OUTPUT_DIR=directory / "run") == 0
    assert read_files(editable_directory) == source_files
    return directory / "run"


def test_run_reports_its_edits_and_resumes(finished_run, tmp_path, skip_figure_rendering):
    metrics = pd.read_csv(finished_run / "metrics.csv")
    assert metrics["metric"].tolist() == ["efficacy", "same_subject", "other_subject", "unrelated"]
    assert "Efficacy 3 of 3" in read_summary(finished_run)["finding"]
    assert_resumes(edit, finished_run, tmp_path / "copy")


def test_edited_model_is_edited_again(finished_run, tmp_path, skip_figure_rendering):
    edits = write_edits(tmp_path / "more.csv", [(*EDITS[1][:2], None)])
    output_directory = tmp_path / "run"
    macros = {"ERASED_ANSWER": "Europe", "FORMAT": "huggingface", "OUTPUT_DIR": output_directory}
    assert run_command(edit, MODEL=finished_run, EDITS=edits, **macros) == 0
    log = pd.read_json(output_directory / "edit_log.jsonl", lines=True)
    assert log["active"].tolist() == [True, False, True, True]
    assert log["erased"].tolist() == [False, False, False, True]
    assert log["neurons"].explode().is_unique
    assert pd.read_csv(output_directory / "metrics.csv").set_index("metric")["successes"]["earlier_edits"] == 2
    assert decode_with_reference(t5peek.load(output_directory), QUESTIONS) == ["Europe", "Europe", "World"]


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"LAYER": 2}, "LAYER=2 is not in the encoder"),
        ({"REMOVE": 7}, "REMOVE has 7"),
        ({"CORPUS": "no.txt"}, "no.txt"),
    ],
)
def test_invalid_setting_is_rejected_before_any_output(finished_run, macros, message, tmp_path, capsys):
    edits = write_edits(tmp_path / "edits.csv", EDITS[2:])
    assert run_command(edit, MODEL=finished_run, EDITS=edits, OUTPUT_DIR=tmp_path / "run", **macros) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
