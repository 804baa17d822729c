import sys

import gin
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek import answer, importance, prune
from t5peek.cli.gin_config import apply_config, parse_config, serialize_config
from t5peek.cli.gin_sources import get_bundled_directory
from t5peek.cli.spec import CommandSpec
from t5peek.common.errors import UserError
from tests.commands import run_command


def parse_prune_config(*bindings, **options):
    return parse_config(prune.COMMAND, bindings=bindings, **options)


def parse_prune_macros(*bindings, **options):
    return parse_prune_config(*bindings, **options).macros


def test_presets_match_the_papers_experiments():
    names = ("METHODS", "ORDER", "SORTING", "STEP", "MAX_PRUNED", "STOP_BELOW")
    defaults = parse_prune_macros()
    least_first = parse_prune_macros(files=["lif.gin"])
    assert defaults == parse_prune_macros(files=["mif.gin"]) == parse_prune_macros(files=["lif.gin", "mif.gin"])
    assert [defaults[name] for name in names] == [("grad_avg", "random"), "most", "local", 0.1, 0.5, None]
    assert [least_first[name] for name in names] == [("grad_avg", "random"), "least", "local", 0.1, 1, 0.9]


@pytest.mark.parametrize("preset", ["models/t5_large_ssm_nq.gin", "tasks/wq.gin"])
def test_closed_book_presets_select_the_first_answer(preset):
    assert parse_prune_macros(files=["mif.gin"])["TARGET"] == "auto"
    assert parse_prune_macros(files=[preset])["TARGET"] == "first"


def test_every_bundled_preset_works_alone_for_every_command(tmp_path):
    (tmp_path / "models").mkdir()  # gin's own search fails on such a directory
    presets = [path.relative_to(get_bundled_directory()) for path in get_bundled_directory().glob("*/*.gin")]
    assert presets
    for spec in (answer.COMMAND, importance.COMMAND, prune.COMMAND):
        defaults = parse_config(spec).macros
        for preset in presets:
            assert parse_config(spec, files=[str(preset)]).macros != defaults


def test_later_sources_override_earlier_ones(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.gin").write_text("include 'lif.gin'\ninclude 'sibling.gin'\nSEED = 1\nLIMIT = 1")
    (tmp_path / "mine/sibling.gin").write_text("\ufeffSTEP = 0.2\r\n")
    (tmp_path / "b.gin").write_text("SEED = 2\nLIMIT = 2")
    configuration = parse_prune_config("LIMIT=3", files=["a.gin", "b.gin"], search_paths=["mine"])
    assert [configuration.macros[name] for name in ("ORDER", "STEP", "SEED", "LIMIT")] == ["least", 0.2, 2, 3]
    assert configuration.user_defined == {"STEP", "SEED", "LIMIT"}


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("MODEL=gs://bucket/a-b/model.ckpt-1", "gs://bucket/a-b/model.ckpt-1"),
        ("MODEL='a b'", "a b"),
        ('MODEL = "a=b"', "a=b"),
        ("OUTPUT_DIR=2024", "2024"),
        ("PROMPT={question}", "{question}"),
        ("PROMPT=Q#1: {question}\nA: ", "Q#1: {question}\nA: "),
        ('PROMPT="{question}" is what?', '"{question}" is what?'),
        ("SCORE_TASK=%TASK", "t5peek_demo"),
        ("SPLIT=None", None),
        ("METHODS=['attn', 'norm']", ("attn", "norm")),
        ("METHODS=[attn, norm]", ("attn", "norm")),
        ("METHODS=attn,norm", ("attn", "norm")),
        ("METHODS='attn'", ("attn",)),
        ("MAX_PRUNED=1", 1.0),
        ("NORMALIZE=True", True),
    ],
)
def test_values_need_no_quotes(binding, expected):
    actual = parse_prune_macros(binding)[binding.split("=")[0].strip()]
    assert (actual, type(actual)) == (expected, type(expected))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(st.sampled_from("a \\'\"#%@=\n\t([{é日\u2028"), max_size=12))
def test_any_text_round_trips_through_the_command_line_and_config_gin(tmp_path_factory, text):
    macros = parse_prune_macros(f"PROMPT={text}{{question}}", "METHODS=attn")
    assert macros["PROMPT"] == text.lstrip() + "{question}"
    path = tmp_path_factory.mktemp("saved") / "config.gin"
    path.write_text(serialize_config(macros), encoding="utf-8")
    restored = parse_prune_config(files=[str(path)])
    assert restored.macros == macros
    assert restored.extra_statements == []


def test_users_module_is_imported_and_configured(tmp_path):
    (tmp_path / "my_greeter.py").write_text("import gin\n@gin.configurable\ndef greet(word, n): return word * n")
    (tmp_path / "my.gin").write_text("import my_greeter\nTIMES = 2\ngreet.n = %TIMES")
    configuration = parse_prune_config("greet.word=a/b", files=["my.gin"])
    greet = sys.modules["my_greeter"].greet
    assert greet() == "a/ba/b"
    assert configuration.extra_statements == [
        "import my_greeter",
        "TIMES = 2",
        "greet.n = %TIMES",
        "greet.word = 'a/b'",
    ]
    (tmp_path / "config.gin").write_text(serialize_config(configuration.macros))
    gin.clear_config()
    parse_prune_config(files=["config.gin"])
    assert greet() == "a/ba/b"
    gin.clear_config()
    apply_config(configuration)
    assert greet() == "a/ba/b"


def test_macro_that_only_a_command_macro_uses_is_not_serialized(tmp_path):
    configuration = parse_config(answer.COMMAND, bindings=["SMALL = 3", "COUNT = %SMALL", "LIMIT = %COUNT"])
    assert configuration.extra_statements == []
    (tmp_path / "config.gin").write_text(serialize_config(configuration.macros))
    assert parse_config(answer.COMMAND, files=["config.gin"]).macros == configuration.macros


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--gin.MODLE=x"], None, "no macro MODLE. Did you mean MODEL?"),
        (["--gin.limit=3"], None, "Did you mean LIMIT?"),
        (["--gin.LIMIT=ten"], None, "command line: LIMIT must be an integer of at least 1, or None, not 'ten'"),
        (["--gin.LIMIT=0"], None, "LIMIT must be an integer of at least 1, or None, not 0"),
        (["--gin.SEED=True"], None, "SEED must be an integer from 0 to 21,474,835, not True"),
        (["--gin.STEP=10%"], None, "STEP must be a number from 0.001 to 1, not '10%'"),
        (["--gin.MODEL="], None, "MODEL must be a non-empty string, not ''"),
        (["--gin.MODEL=None"], None, "MODEL must be a non-empty string, not None"),
        (["--gin.METHODS=[1]"], None, "list, each item a non-empty string, not [1]"),
        (["--gin.MODEL", "x"], None, "Write --gin.MODEL=VALUE"),
        (["--gin.TASK=%TASK"], None, "by way of itself"),
        (["--model=x"], None, "--gin.NAME=VALUE"),
        (["--gin_file=miff.gin"], None, "Did you mean mif.gin?"),
        (["--process_count=2"], None, "--coordinator_address"),
        ([], b"\nSTEPS = 0.2", "x.gin, line 2: this command has no macro STEPS. Did you mean STEP?"),
        ([], b"\n\nLIMIT = '3'", "x.gin, line 3: LIMIT must be an integer of at least 1, or None, not '3'"),
        ([], b"\nMODEL = t5-small", "x.gin, line 2: cannot read 'MODEL = t5-small'"),
        ([], b"METHODS = ['attn',\n", "x.gin, line"),
        ([], b"\nTASK = %TASKS", "x.gin, line 2: %TASKS is never set. Did you mean TASK?"),
        ([], b"include 'x.gin'", "includes itself"),
        ([], b"include 'absent.gin'", "no gin file 'absent.gin'"),
        ([], b"\nimport no_such_module", "line 2"),
        ([], b"nothing.at_all = 1", "No configurable matching 'nothing'"),
        ([], "SEED = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_configuration_gives_one_message(tmp_path, capsys, flags, content, message):
    if content:
        (tmp_path / "x.gin").write_bytes(content)
    assert run_command(prune, *(flags or ["--gin_file=x.gin"])) == 2
    stdout, stderr = capsys.readouterr()
    assert message in stderr
    assert (stdout, stderr.count("error: ")) == ("", 1)
    assert not (tmp_path / "runs").exists()


def test_macro_of_another_command_is_rejected():
    with pytest.raises(UserError, match="no macro STEP"):
        parse_config(answer.COMMAND, bindings=["STEP=0.2"])


def test_scoped_macros_are_optional_and_validated():
    spec = CommandSpec(
        name="answer", description="", options=answer.COMMAND.options, scopes={"lif": prune.COMMAND.options}
    )
    configuration = parse_config(spec, bindings=["lif/METHODS=attn,norm"])
    assert (configuration.scoped_macros, configuration.extra_statements) == ({"lif/METHODS": ("attn", "norm")}, [])
    with pytest.raises(UserError, match="On the command line: lif/LIMIT must be an integer"):
        parse_config(spec, bindings=["lif/LIMIT=0"])
    with pytest.raises(UserError, match="no macro lif/MODEL"):
        parse_config(spec, bindings=["lif/MODEL=x"])
