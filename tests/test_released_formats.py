"""Run directories and models that commit f8643d4 wrote, in format version 1."""

import contextlib
import importlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import export
from t5peek.cli.main import main
from t5peek.engine.loading import ModelPlan
from t5peek.reporting import tables
from tests.commands import read_summary, run_command
from tests.tiny import REPOSITORY

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")

ARCHIVE = Path(__file__).parent / "fixtures/format_1.tar.xz"
FINISHED_RUNS = [
    *("answer", "importance", "prune", "transfer", "compress", "roles", "export_orbax", "export_huggingface", "trace"),
    *("gradients", "noise", "finetune", "finetune_consistency", "amnesic", "consistency", "consistency_rounds"),
    *("consistency_predictions", "counts", "causal"),
]
# Text that is derived from the numbers, timings, and a digest that is written in the current format.
VOLATILE_COLUMNS = ["finding", "questions_per_second", "terms"]


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory / "format_1"


@pytest.fixture(autouse=True)
def working_directory(archive_directory):
    with contextlib.chdir(archive_directory):
        yield


def rerun_command(name, output_directory, *overrides):
    command, *flags = json.loads(Path("commands.json").read_text())[name]
    module = importlib.import_module(f"t5peek.{command}")
    return main(module.COMMAND, [*flags, *overrides, f"--gin.OUTPUT_DIR={output_directory}"])


def read_table(directory, name):
    return tables.read_table(name, Path(directory, name).read_bytes())


def assert_tables_match(actual_directory, expected_directory):
    """Every stored value is reproduced. A table may have gained columns and rows."""
    for name in read_summary(Path(expected_directory))["files"]:
        if name.endswith((".csv", ".jsonl")) and Path(expected_directory, name).stat().st_size:
            expected = read_table(expected_directory, name).drop(columns=VOLATILE_COLUMNS, errors="ignore")
            actual = read_table(actual_directory, name).loc[expected.index, expected.columns]
            for baseline in {"round", "sigma"} & set(expected.columns) if "retained_low" in expected else ():
                expected.loc[expected[baseline] == 0, expected.filter(regex="retained.*_(low|high)").columns] = np.nan
                actual.loc[actual[baseline] == 0, actual.filter(regex="retained.*_(low|high)").columns] = np.nan
            pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-4, obj=name)


@pytest.mark.parametrize("name", [*FINISHED_RUNS, "batch"])
def test_finished_run_opens_without_loading_weights(name, tmp_path, monkeypatch, capsys):
    directory = shutil.copytree(name, tmp_path / name)
    monkeypatch.setattr(ModelPlan, "load", None)
    assert rerun_command(name, directory) == 0
    assert "already finished" in capsys.readouterr().err
    if name != "batch":
        assert read_summary(directory) == read_summary(Path(name))


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_run_without_results_reuses_every_step(name, tmp_path):
    directory = shutil.copytree(name, tmp_path / name)
    for file_name in ["summary.json", *read_summary(Path(name))["files"]]:
        (directory / file_name).unlink()
    assert rerun_command(name, directory) == 0
    assert read_summary(directory)["steps_reused"] >= len(list(Path(name).glob("steps/*.npz")))
    assert_tables_match(directory, name)


def test_killed_run_resumes(tmp_path):
    directory = shutil.copytree("prune_unfinished", tmp_path / "run")
    assert not (directory / "summary.json").exists()
    assert rerun_command("prune_unfinished", directory) == 0
    assert read_summary(directory)["steps_reused"] == 2
    assert_tables_match(directory, "prune")


def test_killed_run_resumes_from_its_config_file(tmp_path):
    directory = shutil.copytree("prune_unfinished", tmp_path / "run")
    flags = [f"--gin_file={directory}/config.gin", "--gin.MODEL=model", "--gin.TASK=questions.jsonl"]
    assert main(importlib.import_module("t5peek.prune").COMMAND, [*flags, f"--gin.OUTPUT_DIR={directory}"]) == 0
    assert read_summary(directory)["steps_reused"] == 2


def test_run_in_a_default_directory_is_found_again(capsys):
    directory = shutil.copytree("answer", "runs/answer-model-questions.jsonl-0123abcd")
    assert rerun_command("answer", None, "--gin.TOKENIZATION=seqio") == 0
    assert f"Report: {directory}/report.html" in capsys.readouterr().out


def test_training_resumes_from_stored_checkpoint(tmp_path):
    directory = shutil.copytree("finetune", tmp_path / "run")
    shutil.rmtree(directory / "checkpoints/step_2")
    for path in [directory / "summary.json", *directory.glob("steps/*-2.npz")]:
        path.unlink()
    assert rerun_command("finetune", directory) == 0
    description = "checkpoints/step_1/t5peek.json"
    assert (directory / description).read_bytes() == Path("finetune", description).read_bytes()
    actual, expected = t5peek.load(directory).weights, t5peek.load("finetune").weights
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("prune", "--gin.STEP=0.5", "STEP was 0.25"),
        ("prune", "--gin.TARGET=auto", "TARGET was 'first'"),
        ("prune", "--gin.MODEL=finetune", "the checkpoint changed"),
        ("consistency", "--gin.PATTERNS=changed/patterns", "the patterns and facts changed"),
    ],
)
def test_changed_setting_or_input_is_still_rejected(name, override, message, tmp_path, capsys):
    demo = shutil.copytree(REPOSITORY / "t5peek/data/demo", tmp_path / "changed")
    (demo / "patterns/continent.tsv").write_text("pattern\n[X] is in [Y].\n")
    overrides = [override.replace("changed/", f"{demo}/")]
    if name == "consistency":
        overrides.append(f"--gin.FACTS={demo}/facts")
    assert rerun_command(name, shutil.copytree(name, tmp_path / name), *overrides) == 2
    assert message in capsys.readouterr().err


def get_predictions(directory, query):
    rows = read_table(directory, "predictions.jsonl").query(query)
    return list(rows["question"]), list(rows["prediction"])


@pytest.mark.parametrize(
    ("name", "source", "query"),
    [
        ("export_orbax", "compress", "round == 2"),
        ("export_huggingface", "prune", "round == 2 and method == 'grad_avg'"),
        ("finetune", "finetune", "step == 2"),
        ("finetune/checkpoints/step_1", "finetune", "step == 1"),
    ],
)
def test_stored_model_gives_stored_predictions(name, source, query):
    questions, expected = get_predictions(source, query)
    assert t5peek.load(name).answer(questions, max_answer_tokens=4) == expected


def test_stored_pruning_run_exports(tmp_path):
    macros = {"RUN": "compress", "ROUND": 1, "MODEL": "model", "TASK": "questions.jsonl", "MAX_ANSWER_TOKENS": 4}
    assert run_command(export, **macros, OUTPUT_DIR=tmp_path) == 0
    questions, expected = get_predictions("compress", "round == 1")
    assert t5peek.load(tmp_path).answer(questions, max_answer_tokens=4) == expected


@pytest.mark.parametrize(
    ("name", "path"), [("export_orbax", "spiece.model"), ("finetune", "checkpoints/step_2/spiece.model")]
)
def test_truncated_vocabulary_is_repaired(name, path, tmp_path):
    directory = shutil.copytree(name, tmp_path / name)
    (directory / path).write_bytes(Path(name, path).read_bytes()[:-100])
    assert rerun_command(name, directory) == 0
    assert (directory / path).read_bytes() == Path(name, path).read_bytes()


def test_default_export_of_a_destroyed_model_is_rejected(tmp_path, capsys):
    assert run_command(export, RUN="prune", MODEL="model", OUTPUT_DIR=tmp_path / "run") == 2
    assert "round 1 keeps 0% of the 12 answers" in capsys.readouterr().err


def test_unfinished_run_in_a_default_directory_is_pointed_to(capsys):
    directory = shutil.copytree("prune_unfinished", "runs/prune-model-questions.jsonl-0123abcd")
    assert rerun_command("prune_unfinished", None) == 0
    assert f"To continue it, set OUTPUT_DIR={directory}" in capsys.readouterr().err


def test_run_with_a_repeated_list_item_opens(tmp_path, capsys):
    directory = shutil.copytree("noise", tmp_path / "run")
    identity = json.loads((directory / "run.json").read_text())
    sites = 2 * identity["SITES"]
    (directory / "run.json").write_text(json.dumps(identity | {"SITES": sites}))
    assert rerun_command("noise", directory, f"--gin.SITES={','.join(sites)}") == 0
    assert "already finished" in capsys.readouterr().err
