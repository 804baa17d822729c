"""What holds for every command."""

import inspect
import subprocess
import sys

import pytest

from t5peek import prune, studies
from t5peek.__main__ import COMMANDS
from t5peek.cli.gin_config import parse_config


def test_help_lists_the_defaults_and_imports_no_slow_library(subprocess_environment):
    def run_module(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", *arguments]
        process = subprocess.run(command, env=subprocess_environment, capture_output=True, text=True, check=True)
        imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
        assert not imported & {"jax", "numpy", "pandas", "tensorflow", "matplotlib"}
        return process.stdout

    text = run_module("t5peek.prune", "--help")
    assert "MODEL = 'google/flan-t5-base'" in text
    assert all(f"  {name} = " in text for name in prune.COMMAND.describe_macros())
    text = run_module("t5peek")
    assert all(f"python -m t5peek.{spec.name}" in text for spec in COMMANDS)


@pytest.mark.parametrize("spec", COMMANDS, ids=lambda spec: spec.name)
def test_every_macro_is_described_and_in_the_manual(spec, pytestconfig):
    manual = "".join(page.read_text(encoding="utf-8") for page in (pytestconfig.rootpath / "docs").rglob("*.md"))
    assert [name for name in spec.describe_macros() if f"`{name}`" not in manual] == []
    assert [name for name, field in spec.describe_macros().items() if not field.description] == []


@pytest.mark.parametrize("spec", [spec for spec in COMMANDS if spec.name in dir(studies)], ids=lambda spec: spec.name)
def test_python_function_has_the_commands_defaults(spec):
    parameters = inspect.signature(getattr(studies, spec.name)).parameters
    # `expand_settings` gives the settings' keywords a text as their annotation.
    defaults = {name: item.default for name, item in parameters.items() if isinstance(item.annotation, str)}
    options = dict(parse_config(spec).options)
    shared_names = defaults.keys() & options.keys()
    assert shared_names
    assert {name: options[name] for name in shared_names} == {name: defaults[name] for name in shared_names}
