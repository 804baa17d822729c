"""The runner that all commands share, on a tiny model with random weights."""

import shutil

import pandas as pd
import pytest

from t5peek import answer, prune
from t5peek.cli import run_plan
from t5peek.engine.loading import ModelPlan
from tests.commands import read_files, read_summary, run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")

TABLES = ("curve.csv", "differences.csv", "heads.csv", "predictions.jsonl")


def test_config_gin_repeats_the_run_from_another_directory(pruning_directory, tmp_path):
    assert run_command(prune, f"--gin_file={pruning_directory}/config.gin") == 0
    (directory,) = (tmp_path / "runs").iterdir()
    assert read_summary(directory)["steps_reused"] == 0
    assert read_files(directory, TABLES) == read_files(pruning_directory, TABLES)


def test_finished_run_loads_no_weights_after_a_move(pruning_directory, pruning_macros, tmp_path, monkeypatch, capsys):
    directory = shutil.copytree(pruning_directory, tmp_path / "moved")
    monkeypatch.setattr(ModelPlan, "load", None)
    assert run_command(prune, **pruning_macros, OUTPUT_DIR=directory, MODEL_PARALLEL=1, DTYPE="float32") == 0
    assert read_summary(pruning_directory)["finding"] in capsys.readouterr().out
    assert read_files(directory) == read_files(pruning_directory)


def test_changed_settings_and_inputs_are_rejected(pruning_directory, pruning_macros, tmp_path, capsys):
    expected = read_files(pruning_directory)
    edited_path = tmp_path / pruning_macros["TASK"].name
    edited_path.write_text(pruning_macros["TASK"].read_text().replace("wrong", "incorrect"))
    for change, message in [({"STEP": 0.5}, "STEP was 0.25, is 0.5"), ({"TASK": edited_path}, "the questions changed")]:
        assert run_command(prune, **pruning_macros | change, OUTPUT_DIR=pruning_directory) == 2
        assert message in capsys.readouterr().err
    assert read_files(pruning_directory) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"MODEL": "./no/model"}, "does not exist"),
        ({"MODEL": "./bert"}, "bert"),
        ({"METHODS": "grad_average"}, "grad_average"),
        ({"STEP": 10}, "STEP"),
        ({"DTYPE": "float16"}, "overflow"),
        ({"PROMPT": "no placeholder"}, "{question}"),
        ({"PROMPT": "{context} {question}"}, "placeholder {context}"),
        ({"ANSWER_MATCHING": "loose"}, "loose"),
        ({"TASK": "empty.jsonl"}, "empty.jsonl"),
        ({"TASK": "malformed.jsonl"}, "line 2"),
        ({"TASK": "long.jsonl"}, "2,048. Raise MAX_INPUT_TOKENS"),
        ({"SCORE_TASK": "unlabeled.jsonl"}, "unlabeled.jsonl"),
        ({"OUTPUT_DIR": "empty.jsonl/run"}, "Cannot write"),
    ],
)
def test_invalid_input_gives_one_message_before_loading(pruning_macros, tmp_path, monkeypatch, capsys, change, message):
    valid_line = '{"question": "Who?", "answer": ["x"]}\n'
    files = {
        "empty.jsonl": "",
        "malformed.jsonl": valid_line + "{oops\n",
        "long.jsonl": valid_line.replace("Who", "Who is " * 1100),
        "unlabeled.jsonl": '{"question": "Who?"}',
        "bert/config.json": '{"model_type": "bert"}',
    }
    (tmp_path / "bert").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(run_plan, "_load_in_background", None)
    assert run_command(prune, **pruning_macros | {"OUTPUT_DIR": "run"} | change) == 2
    stderr = capsys.readouterr().err
    assert stderr.startswith("error: ")
    assert message in stderr
    assert not (tmp_path / "run").exists()


def test_corrected_file_gets_its_own_default_directory(macros, tmp_path, capsys):
    original = macros["TASK"].read_text()
    for text in (original, original.replace("wrong", "incorrect"), original):
        capsys.readouterr()
        (tmp_path / "questions.jsonl").write_text(text)
        assert run_command(answer, **macros | {"TASK": "questions.jsonl"}) == 0
    assert "already finished" in capsys.readouterr().err
    directories = list(tmp_path.glob("runs/*"))
    assert len(directories) == 2
    assert read_summary(directories[0])["settings"]["TASK"] == str(tmp_path / "questions.jsonl")


def test_remedy_of_a_late_error_works_in_the_same_directory(macros, capsys):
    macros = macros | {"TASK": "t5peek_demo", "LIMIT": 3, "METHODS": "random", "STEP": 0.5, "OUTPUT_DIR": "out"}
    assert run_command(prune, **macros, STOP_BELOW=0.9) == 2
    assert "set STOP_BELOW=None" in capsys.readouterr().err
    assert run_command(prune, **macros, STOP_BELOW=None) == 0


def test_warning_says_that_its_remedy_needs_another_directory(macros, capsys):
    assert run_command(answer, **macros, OUTPUT_DIR="out") == 0
    stdout = capsys.readouterr().out
    assert "raise MAX_ANSWER_TOKENS" in stdout
    assert "also set another OUTPUT_DIR" in stdout


TASK_MODULE = """
import gin, seqio, tensorflow as tf

@gin.configurable
def count(targets, predictions, offset=0):
    return {"count": len(predictions) + offset}

seqio.TaskRegistry.add(
    "my_pairs",
    seqio.FunctionDataSource(
        lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices({"inputs": ["a", "c"], "targets": ["d", "e"]}),
        splits=["test"],
    ),
    preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
    output_features=dict.fromkeys(["inputs", "targets"], seqio.Feature(seqio.SentencePieceVocabulary(%r))),
    metric_fns=[lambda targets, predictions: count(targets, predictions)],
)
"""


def test_users_task_is_imported_configured_and_measured(macros, tmp_path, capsys):
    (tmp_path / "my_pairs.py").write_text(TASK_MODULE % str(macros["MODEL"] / "spiece.model"))
    (tmp_path / "mine.gin").write_text("import my_pairs\nmy_pairs.count.offset = 40")
    macros = macros | {"TASK": "my_pairs"}
    assert run_command(answer, "--gin_file=mine.gin", **macros, OUTPUT_DIR="run") == 0
    assert pd.read_csv("run/metrics.csv").iloc[-1].tolist()[:2] == ["task/count", 42]
    assert run_command(answer, "--gin_file=mine.gin", "--gin.count.offset=0", **macros, OUTPUT_DIR="run") == 2
    assert run_command(answer, "--gin_file=mine.gin", **macros, PROMPT="{question}", OUTPUT_DIR="other") == 2
    assert "PROMPT is for question files" in capsys.readouterr().err
