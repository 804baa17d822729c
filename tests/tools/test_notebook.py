import importlib.metadata
import importlib.util
import subprocess
import sys

import nbclient
import nbformat
import pytest

import t5peek
from tests.tiny import REPOSITORY


@pytest.mark.slow
@pytest.mark.exhaustive
def test_notebook_runs_on_tiny_model(tiny_directory, tiny_model):
    # The pruning cells need correct answers, so the model's own answers replace those of the built-in questions.
    texts = [example.question for example in t5peek.questions() if len(example.question) < 34]
    pairs = [(text, answer) for text, answer in zip(texts, tiny_model.answer(texts), strict=True) if answer.strip()]
    notebook = nbformat.read(REPOSITORY / "tools/t5peek.ipynb", as_version=4)
    notebook.cells[1].source += f"""
MODEL, QUESTION_COUNT, PAIR_COUNT = {str(tiny_directory)!r}, 8, 8
import functools, t5peek
t5peek.questions = functools.partial(t5peek.questions, {pairs!r})
"""
    nbclient.execute(notebook, cwd=str(REPOSITORY), kernel_name="python3")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 6
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert [sum(f'class="t5peek-{view}"' in page for page in pages) for view in ("attention", "tokens")] == [1, 3]
    assert any("matters most" in output.get("text", "") for output in outputs)
    [masking_cell] = [cell for cell in notebook.cells if "HeadMask" in cell.source]
    assert "Empty DataFrame" not in masking_cell.outputs[-1]["data"]["text/plain"]  # an answer changed


@pytest.mark.parametrize(("plugin", "extras"), [("libtpu", ["jax[tpu]"]), ("jax_cuda12_plugin", ["jax[cuda12]"])])
def test_notebook_upgrades_the_installed_jax_plugin(plugin, extras, tmp_path, monkeypatch):
    (tmp_path / f"{plugin}-0.7.2.dist-info").mkdir()
    (tmp_path / f"{plugin}-0.7.2.dist-info/METADATA").write_text(f"Name: {plugin}\nVersion: 0.7.2\n")
    source = nbformat.read(REPOSITORY / "tools/t5peek.ipynb", as_version=4).cells[2].source
    commands = []
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    exec(source, {"SOURCE": "t5peek.whl"})
    assert [command[5:] for command in commands] == [["t5peek.whl", *extras]]
