import collections
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import t5peek
from t5peek import export, prune
from t5peek.runs.run_directory import RunDirectory
from t5peek.studies.exporting.plots import plot_size_and_speed
from tests import tiny
from tests.commands import run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


@pytest.fixture
def macros(tiny_directory, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(example.question, example.target) for example in tiny.make_half_correct_questions(tiny_model, 8)]
    pd.DataFrame(rows, columns=["question", "answer"]).to_csv("questions.csv", index=False)
    return {"MODEL": tiny_directory, "TASK": "questions.csv", "MAX_ANSWER_TOKENS": 4, "OUTPUT_DIR": "pruned"}


def test_export_reports_held_out_quality_and_keeps_generation_settings(macros, tmp_path, monkeypatch, capsys):
    macros["MODEL"] = shutil.copytree(macros["MODEL"], tmp_path / "source")
    (tmp_path / "source/generation_config.json").write_text('{"num_beams": 2}')
    assert run_command(prune, **macros, METHODS="fisher", STEP=0.5) == 0
    assert "questions that the model knew" in (tmp_path / "pruned/report.html").read_text()
    assert "retained 0% of" in capsys.readouterr().err
    shutil.move("questions.csv", "moved.csv")

    read_counts = collections.Counter()
    read_file = RunDirectory.read_file
    monkeypatch.setattr(
        RunDirectory,
        "read_file",
        lambda self, name: read_counts.update([f"{self.path.name}/{name}"]) or read_file(self, name),
    )
    assert run_command(export, RUN="pruned", TASK="moved.csv", ROUND=1, MAX_ANSWER_TOKENS=4, OUTPUT_DIR="small") == 0
    assert read_counts["pruned/summary.json"] == 1
    output = capsys.readouterr().out
    assert "keeps 0% of the" in output
    assert "Too few known answers" in output
    exported = pd.read_csv("small/comparison.csv").iloc[1]
    assert exported[["same", "same_as_original", "retained", "compared"]].tolist() == [100, 0, 0, 4]
    assert exported["original_exact_match"] == pd.read_csv("pruned/curve.csv")["exact_match"][0]
    t5peek.save(t5peek.load("small"), "small_hf", format="huggingface")
    assert (tmp_path / "small_hf/generation_config.json").read_text() == '{"num_beams": 2}'


def test_export_requires_a_run(capsys):
    assert run_command(export) == 2
    assert "Set RUN to the directory of a prune run" in capsys.readouterr().err


@pytest.mark.slow
def test_failed_checkpoint_write_is_one_message(macros, pytestconfig):
    assert run_command(prune, **macros, METHODS="random", RANDOM_SEEDS=1, STEP=0.5) == 0
    flags = "--gin.RUN=pruned --gin.ROUND=1 --gin.MAX_ANSWER_TOKENS=4 --gin.OUTPUT_DIR=small"
    command = ["bash", "-c", f'ulimit -f 5; "$0" -m t5peek.export {flags}', sys.executable]
    python_path = os.pathsep.join([str(pytestconfig.rootpath), os.environ.get("PYTHONPATH", ".")])
    environment = os.environ | {"PYTHONPATH": python_path, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert "File too large. Fix that" in process.stderr.splitlines()[-1]


def test_plot_shows_size_and_speed():
    table = pd.DataFrame({"model": ["masked", "exported"], "parameters": [8e6, 6e6], "questions_per_second": [10, 15]})
    panels = plot_size_and_speed(table).panels
    assert [bar.get_width() for bar in panels["parameters"].patches] == pytest.approx([8, 6])
    assert [bar.get_width() for bar in panels["questions_per_second"].patches] == [10, 15]
