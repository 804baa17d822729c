import shutil
from pathlib import Path

import pandas as pd
import pytest

import t5peek
from t5peek import causal
from t5peek.data.corpus import counting
from t5peek.data.corpus.reader import DEMO_CORPUS
from tests.commands import assert_resumes, read_summary, run_command

FACTS = {"RELATIONS": "continent", "LIMIT": 14}


@pytest.fixture(autouse=True)
def isolated_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_planted_cooccurrence_effect_is_estimated_and_reported(tiny_directory, tiny_model, tmp_path):
    # For 10 of every 12 subjects the most frequent object is the model's prediction, and the second is another one.
    # For the other 2 it is the reverse. The effect is therefore (10 - 2) / 12.
    Path("patterns").mkdir()
    Path("patterns/continent.csv").write_text("pattern\n[X] is in [Y].\n")
    inputs = {"PATTERNS": "patterns", "FACTS": DEMO_CORPUS.parent / "facts", "LIMIT": 24}
    (relation,) = t5peek.relations(inputs["PATTERNS"], inputs["FACTS"], limit=24)
    predictions = t5peek.studies.consistency(tiny_model, [relation]).predictions
    sentences = []
    for index, row in enumerate(predictions.itertuples()):
        other_object = next(name for name in relation.objects if name not in (row.prediction, row.object))
        first, second = (row.prediction, other_object) if index % 12 < 10 else (other_object, row.prediction)
        sentences += [f"She saw {row.subject} and {name}." for name in [first] * 3 + [second] * 2]
    Path("corpus.txt").write_text("\n".join(sentences))

    assert run_command(causal, MODEL=tiny_directory, CORPUS="corpus.txt", OUTPUT_DIR="run", **inputs) == 0
    effects = pd.read_csv("run/effects.csv").set_index(["shortcut", "predictor"]).loc["cooccurrence"]
    effect = effects.loc["model"]
    assert effect["ate"] == pytest.approx(100 * 8 / 12)
    assert 0 < effect["ate_low"] < effect["ate"] < effect["ate_high"] < 100
    assert effects.loc["always_right", "ate"] < effect["ate_low"]
    assert read_summary(tmp_path / "run")["finding"].startswith(
        f"Co-occurrence: 66.7 ({effect['ate_low']:.1f} to {effect['ate_high']:.1f}) points, over 24 subjects."
    )
    assert Path("run/figures/diagram.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("skip_figure_rendering")
def test_counts_of_other_runs_are_added_and_counting_resumes_by_file(tiny_directory, tmp_path, monkeypatch, capsys):
    lines = DEMO_CORPUS.read_text().splitlines(keepends=True)
    for name, part in zip("abc", (lines[:40], lines[40:90], lines[90:]), strict=True):
        Path(f"{name}.txt").write_text("".join(part))
    assert run_command(causal, MODEL=None, CORPUS="a.txt,b.txt", OUTPUT_DIR="first", **FACTS) == 0
    for name in ("summary.json", "steps/count-1.npz"):
        Path("first", name).unlink()
    counted_paths = []
    count_shard = counting._count_shard

    def record_path(path, *arguments):
        counted_paths.append(path)
        return count_shard(path, *arguments)

    monkeypatch.setattr(counting, "_count_shard", record_path)
    assert run_command(causal, MODEL=None, CORPUS="a.txt,b.txt", OUTPUT_DIR="first", **FACTS) == 0
    assert counted_paths == ["b.txt"]

    assert run_command(causal, MODEL=tiny_directory, CORPUS="c.txt", COUNTS="first", OUTPUT_DIR="all", **FACTS) == 0
    expected = counting.count_corpus([DEMO_CORPUS], t5peek.relations(names=["continent"], limit=14)).table
    actual = pd.read_json("all/counts.jsonl", lines=True)
    assert set(actual.itertuples(index=False)) == set(expected.itertuples(index=False))
    for text in ("c.txt", "only if the model was trained on", "no estimate is possible"):
        assert text in read_summary(tmp_path / "all")["finding"]
    assert len(pd.read_csv("all/effects.csv")) == 9
    assert_resumes(causal, tmp_path / "all", tmp_path / "resumed", exclude=["corpus.jsonl"])
    for invalid_macros, message in [({"CORPUS": "a.txt"}, "count twice"), ({"LIMIT": 3}, "other facts")]:
        assert run_command(causal, MODEL=None, COUNTS="first", **FACTS | invalid_macros) == 2
        assert message in capsys.readouterr().err


@pytest.mark.usefixtures("skip_figure_rendering")
def test_own_inputs_and_output_are_not_counted(tmp_path):
    shutil.copy(DEMO_CORPUS, "corpus.txt")
    for name in ("patterns", "facts"):
        shutil.copytree(DEMO_CORPUS.parent / name, name)
    macros = FACTS | {"MODEL": None, "PATTERNS": "patterns", "FACTS": "facts"}
    for corpus, output_directory in [(".", "out"), (".", "out"), (".", None), ("*", "other")]:
        assert run_command(causal, **macros, CORPUS=corpus, OUTPUT_DIR=output_directory) == 0
    listed_files = [pd.read_json(path, lines=True)["file"].tolist() for path in tmp_path.rglob("corpus.jsonl")]
    assert [[Path(name).name for name in names] for names in listed_files] == [["corpus.txt"]] * 3


@pytest.mark.usefixtures("skip_figure_rendering")
def test_corpus_without_the_facts_gives_no_estimate(tiny_directory):
    Path("other.txt").write_text("Nothing here.")
    assert run_command(causal, MODEL=tiny_directory, CORPUS="other.txt", OUTPUT_DIR="run", **FACTS) == 0
    assert set(pd.read_csv("run/effects.csv")["no_estimate"]) == {"the corpus gives no rows"}
