"""The manual's command lines, links and code, and the generated reference."""

import dataclasses
import functools
import importlib
import re
import runpy
import shlex
import sys

import pandas as pd
import pytest

import t5peek
from t5peek.cli import gin_config, main
from t5peek.methods.importance import registry
from tests import tiny
from tests.checkpoints.writers import write_hugging_face
from tests.commands import run_command
from tests.tiny import REPOSITORY

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
}
CONTRIBUTING_PAGE = REPOSITORY / "docs/contributing.md"
COMMAND_LINES = re.findall(r"^python -m t5peek\.(\w+)(.*)", "".join(PAGES.values()).replace("\\\n", ""), re.MULTILINE)


def get_page_id(page):
    return page.relative_to(REPOSITORY).as_posix()


def list_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


def test_every_command_line_has_known_flags_macros_and_gin_files():
    assert len(COMMAND_LINES) > 30
    for name, arguments in COMMAND_LINES:
        spec = importlib.import_module(f"t5peek.{name}").COMMAND
        flags = main._parse_flags(spec, shlex.split(arguments, comments=True))
        assert gin_config.parse_config(spec, files=flags.gin_file, bindings=flags.gin_bindings).spec is spec


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert path.exists(), target
        assert not anchor or anchor in anchors, (target, anchor)


def test_contributing_page_names_existing_modules():
    paths = set(re.findall(r"`((?:\w+/)+\w+\.pyi?)`", PAGES[CONTRIBUTING_PAGE]))
    assert len(paths) > 10
    assert not [path for path in paths if not ((REPOSITORY / path).exists() or (REPOSITORY / "t5peek" / path).exists())]


def test_generated_files_are_up_to_date():
    for path, expected in runpy.run_path(str(REPOSITORY / "tools/generate_reference.py"))["generate_files"]().items():
        assert path.read_text(encoding="utf-8") == expected, "run `python tools/generate_reference.py`"


def test_study_pages_share_one_template():
    pages = [page for page in PAGES if page.parent.name == "studies"]
    assert {page.stem for page in pages} >= {path.stem for path in (REPOSITORY / "t5peek").glob("[a-z]*.py")}
    for page in pages:
        headings = re.findall(r"^## (.*)", PAGES[page], re.MULTILINE)
        assert headings == ["Run it", "Method", "Result files", "Reading the result", "Settings"], page.name


@pytest.fixture(scope="module")
def twelve_layer_directory(tmp_path_factory):
    """Stands in for the default models, whose layer indices the examples use."""
    directory = tiny.write_model_directory(tmp_path_factory.mktemp("deep"))
    config = dataclasses.replace(tiny.CONFIG, encoder_layers=12, decoder_layers=12)
    write_hugging_face(directory, config, tiny.make_weights(config))
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_python_blocks(page) and page != CONTRIBUTING_PAGE], ids=get_page_id
)
@pytest.mark.exhaustive
def test_python_blocks_run(page, twelve_layer_directory, tiny_directory, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_directory = twelve_layer_directory if page.name in ("python.md", "tutorial.md") else tiny_directory
    if page.name == "causal.md":
        load_relations = functools.partial(t5peek.relations, names="capital", limit=3)
        monkeypatch.setattr("t5peek.studies.corpus_effects.study.load_relations", load_relations)
    if page.name == "tutorial.md":
        pytest.importorskip("torch")
        pytest.importorskip("transformers")
        t5peek.save(t5peek.load(model_directory), "small_hf", format="huggingface")
    if page.name == "roles.md":  # needs correct answers
        questions = [example.question for example in t5peek.questions(limit=4)]
        answered = [pair for pair in zip(questions, tiny_model.answer(questions), strict=True) if pair[1].strip()]
        monkeypatch.setattr(t5peek, "questions", lambda limit: answered)
    namespace = {"__name__": "__main__"}
    for block in list_python_blocks(page):
        source = re.sub("google/flan-t5-base|google-t5/t5-base", str(model_directory), block)
        exec(compile(re.sub(r"limit=\d+", "limit=4", source), page, "exec"), namespace)
    assert "t5peek" in namespace or "ids" in namespace


def get_example_files():
    return {block.split("\n")[0].removeprefix("# "): block for block in list_python_blocks(CONTRIBUTING_PAGE)}


def test_example_importance_method_runs(tiny_model, monkeypatch):
    namespace = vars(registry) | {"IMPORTANCE_METHODS": {}}
    exec(get_example_files()["t5peek/methods/importance/registry.py"], namespace)
    monkeypatch.setitem(registry.IMPORTANCE_METHODS, "gain", namespace["IMPORTANCE_METHODS"]["gain"])
    questions = tiny.to_questions(tiny.make_examples(1))
    table = t5peek.studies.importance(tiny_model, questions, methods=["gain", "attn"], reduction="signed").table
    scores = {method: rows["score"].to_numpy() for method, rows in table.groupby("method")}
    assert scores["gain"].any()
    assert scores["gain"] == pytest.approx((-scores["attn"]).clip(min=0))


def test_example_study_runs(tiny_directory, tmp_path, monkeypatch):
    for name, source in get_example_files().items():
        if "silenc" in name:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)
    (tmp_path / "silence.gin").touch()
    monkeypatch.setattr(t5peek, "__path__", [*t5peek.__path__, str(tmp_path / "t5peek")])
    monkeypatch.setattr(t5peek.studies, "__path__", [*t5peek.studies.__path__, str(tmp_path / "t5peek/studies")])
    monkeypatch.setattr(gin_config, "get_bundled_directory", lambda: tmp_path)
    monkeypatch.delitem(sys.modules, "t5peek.silence", raising=False)
    macros = {"MODEL": tiny_directory, "LIMIT": 2, "MAX_ANSWER_TOKENS": 4, "FACTOR": 0.5}
    assert run_command(importlib.import_module("t5peek.silence"), **macros, OUTPUT_DIR=tmp_path / "run") == 0
    assert pd.read_csv(tmp_path / "run/silence.csv")["layer"].tolist() == [0, 1, 2]
