import json
import os

import pytest

from tests import tiny
from tests.commands import run_command


@pytest.fixture(autouse=True)
def isolated_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does


@pytest.fixture(scope="session")
def subprocess_environment(pytestconfig):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), os.environ.get("PYTHONPATH", ".")])}


@pytest.fixture(scope="session")
def macros(tiny_directory, tiny_model, tmp_path_factory):
    """The tiny model, and a file of eight questions of which it answers four correctly."""
    examples = tiny.make_half_correct_questions(tiny_model, 8)
    path = tmp_path_factory.mktemp("questions") / "questions.jsonl"
    path.write_text("".join(json.dumps({"question": row.question, "answer": row.answers}) + "\n" for row in examples))
    return {"MODEL": tiny_directory, "TASK": path, "MAX_ANSWER_TOKENS": 4}


@pytest.fixture(scope="session")
def pruning_macros(macros):
    return macros | {"STEP": 0.25, "RANDOM_SEEDS": 2}


@pytest.fixture(scope="module")  # so that it runs with the batch shapes of the module that compares with it
def pruning_directory(pruning_macros, tmp_path_factory):
    """A finished run with several steps."""
    from t5peek import prune

    directory = tmp_path_factory.mktemp("pruned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("t5peek.reporting.canvas.render_figure", lambda figure, file_format: file_format.encode())
        assert run_command(prune, "--gin_file=mif.gin", **pruning_macros, OUTPUT_DIR=directory) == 0
    return directory
